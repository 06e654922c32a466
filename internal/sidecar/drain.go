package sidecar

import (
	"context"
	"io"
	"net/http"
	"sync"
	"time"
)

const (
	// noticeTime is how long managers get to see that the pod is being deleted, and open a hold.
	noticeTime = 2 * time.Second
	// mendTime is how long a hold counts after its end, so that one that broke can be made again.
	mendTime = 600 * time.Millisecond
)

// A drain decides when the pod may stop.
type drain struct {
	mu       sync.Mutex // Guards all below.
	loaded   bool
	stopping bool // A hook came before the load had succeeded, so none ever does.
	holds    int
	released chan struct{} // Closed when holds is back at zero; nil before the first.
}

// isStopping reports whether a hook was answered at once.
func (d *drain) isStopping() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.stopping
}

// endLoad takes the outcome of a load, and returns what its caller is to be told.
func (d *drain) endLoad(err error) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.stopping {
		return errStopping
	}
	d.loaded = d.loaded || err == nil
	return err
}

func (d *drain) serveHook(w http.ResponseWriter, r *http.Request) {
	d.mu.Lock()
	loaded := d.loaded
	d.stopping = !loaded
	d.mu.Unlock()
	if !loaded {
		return
	}
	ctx := untilHangUp(w, r)
	select {
	case <-time.After(noticeTime):
	case <-ctx.Done():
		return
	}
	d.mu.Lock()
	released := d.released
	d.mu.Unlock()
	if released != nil {
		select {
		case <-released:
		case <-ctx.Done():
		}
	}
}

func (d *drain) serveHold(w http.ResponseWriter, r *http.Request) {
	ctx := untilHangUp(w, r)
	d.mu.Lock()
	if d.holds++; d.holds == 1 {
		d.released = make(chan struct{})
	}
	d.mu.Unlock()
	_ = http.NewResponseController(w).Flush()
	<-ctx.Done()
	time.AfterFunc(mendTime, func() {
		d.mu.Lock()
		defer d.mu.Unlock()
		if d.holds--; d.holds == 0 {
			close(d.released)
		}
	})
}

// untilHangUp lifts the request's deadline, and returns a context that ends when its caller has gone.
func untilHangUp(w http.ResponseWriter, r *http.Request) context.Context {
	_, _ = io.Copy(io.Discard, r.Body) // The server notices a hang-up only from the body's end.
	_ = http.NewResponseController(w).SetReadDeadline(time.Time{})
	return r.Context()
}
