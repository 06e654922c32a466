// Package local runs pods as operating-system processes, for laptops and single machines. It
// works on Linux and macOS.
//
// Each pod is one command in a process group of its own, with a loopback port and a private
// folder. Records and heartbeats are files in a state folder that several hosts can share, so a
// pod outlives its host, and the next host adopts it or cleans it up.
//
// It is no sandbox. A function runs as the host's user and can do all that the host can,
// including reading other pods' folders, and every user of the machine can reach a pod's port.
package local

import (
	"fmt"
	"log/slog"
	"os"
	"path/filepath"

	"github.com/poolmgr/poolmgr/backend"
)

// Config sets up the backend. The zero value works.
type Config struct {
	// Dir is the state folder, which is made if need be. It must be on a local disk, belong to
	// the host's user and be writable by nobody else. Hosts adopt and clean up each other's pods
	// only if they share it. The default is poolmgr-UID in [os.TempDir].
	Dir string
	// Logger receives each line that a pod prints, at level Info. The default is silence.
	Logger *slog.Logger
}

// New returns a backend whose environments take a [Template]. It needs no closing: it holds one
// goroutine for each process that it started, until that process ends. On a system other than
// Linux and macOS, the error wraps [errors.ErrUnsupported].
//
// The backend is also a [backend.Replicated], a [backend.OutputReader] and a [backend.Labeler],
// though it stores no labels.
func New(cfg Config) (backend.Backend, error) {
	if cfg.Dir == "" {
		cfg.Dir = filepath.Join(os.TempDir(), fmt.Sprintf("poolmgr-%d", os.Geteuid()))
	}
	if cfg.Logger == nil {
		cfg.Logger = slog.New(slog.DiscardHandler)
	}
	return open(cfg)
}
