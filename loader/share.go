package loader

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"sync"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/internal/identity"
)

// A sharedSource makes one call of a Source for all who want a function at the same time. Package
// singleflight would neither cancel a call that nobody waits for, nor survive its panic.
type sharedSource struct {
	source func(context.Context, poolmgr.Function) (Code, error)

	mu    sync.Mutex                   // Guards calls, and each one's waiters.
	calls map[identity.Key]*sourceCall // Those that may be joined.
}

type sourceCall struct {
	waiters int
	cancel  context.CancelFunc
	done    chan struct{} // Closed once code and err are set.
	code    Code
	err     error
}

func (s *sharedSource) get(ctx context.Context, fn poolmgr.Function) (Code, error) {
	id := identity.Key{Tenant: fn.Tenant, Name: fn.Name, Version: fn.Version, Environment: fn.Environment}
	s.mu.Lock()
	c := s.calls[id]
	if c == nil {
		shared, cancel := context.WithCancel(context.WithoutCancel(ctx))
		c = &sourceCall{cancel: cancel, done: make(chan struct{})}
		s.calls[id] = c
		go s.run(shared, id, c, fn)
	}
	c.waiters++
	s.mu.Unlock()

	select {
	case <-c.done:
		return c.code, c.err
	case <-ctx.Done():
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if c.waiters--; c.waiters == 0 {
		c.cancel()
	}
	// A call that has outlasted a whole load may hang, and loads that kept joining would keep it for ever.
	if c.waiters == 0 || errors.Is(ctx.Err(), context.DeadlineExceeded) {
		s.forget(id, c)
	}
	return Code{}, ctx.Err()
}

// run is on a goroutine of its own, where the Manager cannot catch a panic.
func (s *sharedSource) run(ctx context.Context, id identity.Key, c *sourceCall, fn poolmgr.Function) {
	defer func() {
		if value := recover(); value != nil {
			c.err = fmt.Errorf("it panicked: %v\n%s", value, debug.Stack())
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		s.forget(id, c)
		c.cancel()
		close(c.done)
	}()
	c.err = errors.New("it ended its goroutine")
	c.code, c.err = s.source(ctx, fn)
}

func (s *sharedSource) forget(id identity.Key, c *sourceCall) {
	if s.calls[id] == c {
		delete(s.calls, id)
	}
}
