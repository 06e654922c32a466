package fake

import (
	"fmt"
	"net"
	"net/http"
	"os"
	"time"

	"github.com/poolmgr/poolmgr/backend"
)

// Serve makes each pod that is created from now on serve the handler that f returns for it, on a
// loopback port of its own; a nil handler answers 404. The port and its connections are closed when
// the pod fails or goes. Calls of f run concurrently, with no lock held. Nil turns serving off for
// later pods.
//
// These are real sockets, so do not use Serve inside testing/synctest. SetAddresses and
// ReuseAddresses do not apply to such pods.
func (b *Backend) Serve(f func(backend.Pod) http.Handler) {
	c := b.lock()
	defer c.mu.Unlock()
	c.serving = serving{handler: f}
}

// serving says what new pods serve.
type serving struct {
	handler func(backend.Pod) http.Handler // nil if nothing
	dir     string                         // where they have their folders, or empty if they have none
}

type server struct {
	address string
	dir     string
	http    http.Server
	done    chan struct{}
}

func (b *Backend) serve(p *pod, what serving) (*server, error) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, podError(p.name, fmt.Errorf("%w: %w", backend.ErrRefused, err))
	}
	s, info := &server{address: l.Addr().String(), done: make(chan struct{})}, backend.Pod{Name: p.name}
	setAddress(&info, s.address)
	if what.dir != "" {
		if s.dir, err = os.MkdirTemp(what.dir, "pod"); err != nil {
			_ = l.Close()
			return nil, podError(p.name, fmt.Errorf("%w: %w", backend.ErrRefused, err))
		}
		info.Dir, p.status.Pod.Dir = s.dir, s.dir
	}
	handler := what.handler(info)
	if handler == nil {
		handler = http.NotFoundHandler()
	}
	s.http.ReadHeaderTimeout = time.Minute
	s.http.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		c := b.lock()
		placed, silent := p.status.Pod, p.node.silent()
		if c.mu.Unlock(); !silent || b.Probe(r.Context(), placed) == nil {
			handler.ServeHTTP(w, r)
		}
	})
	go func() {
		defer close(s.done)
		_ = s.http.Serve(l) // ends at close, and closes l
	}()
	return s, nil
}

// close returns once the port is closed. It does not wait for handlers.
func (s *server) close() {
	if s != nil {
		_ = s.http.Close()
		<-s.done
		_ = os.RemoveAll(s.dir) // does nothing if there is none
	}
}
