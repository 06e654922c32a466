package main

import (
	"context"
	"math"
	"net/http"
	"runtime"
	"runtime/debug"
	"sync"

	"github.com/poolmgr/poolmgr/internal/sidecar"
)

const (
	// smallLimit is less than the Go runtime needs, so it collects and returns memory at every chance.
	smallLimit = 4 << 20

	// Code of more than largeCode bytes is unpacked on up to largeCores cores. With largeLimit the
	// process stays within 64 MB, even while it holds the index of a zip of 100,000 files.
	largeCode  = 256 << 10
	largeCores = 4
	largeLimit = 48 << 20
)

// saveMemory tunes the process to stay within about 10 MB, of which the program itself is 6.5, since
// every pod has a sidecar. It takes more only to unpack large code, and gives that back.
//
// Holding to smallLimit all the time would make a small function's load ten times slower. It
// applies only from a request's first garbage collection, which a small one never reaches.
func saveMemory(h *sidecar.Handler) http.Handler {
	t := &tuner{cores: min(runtime.GOMAXPROCS(0), largeCores)}
	beSmall()
	h.Received = t.received
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		garbage := new([32]byte)
		onCollection := runtime.AddCleanup(garbage, t.limit, smallLimit)
		defer t.limit(math.MaxInt64)
		defer onCollection.Stop()
		h.ServeHTTP(w, r)
	})
}

func beSmall() {
	runtime.GOMAXPROCS(1)
	debug.SetGCPercent(20)
}

// A tuner owns the Go runtime's settings.
type tuner struct {
	cores int

	mu    sync.Mutex // Guards large, and the memory limit.
	large bool
}

// limit sets the memory limit, unless large code is being unpacked.
func (t *tuner) limit(bytes int64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.large {
		debug.SetMemoryLimit(bytes)
	}
}

// received makes room for large code, until ctx ends with the request.
func (t *tuner) received(ctx context.Context, size int64) {
	if size <= largeCode {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.large = true
	runtime.GOMAXPROCS(t.cores)
	debug.SetGCPercent(100)
	debug.SetMemoryLimit(largeLimit)
	context.AfterFunc(ctx, func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.large = false
		beSmall()
		debug.SetMemoryLimit(math.MaxInt64)
		debug.FreeOSMemory()
	})
}
