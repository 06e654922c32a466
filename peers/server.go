package peers

import (
	"context"
	"crypto/tls"
	"io"
	"log"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// linger is how long a closed stream's connection may take to send what was written.
	linger = 250 * time.Millisecond
	// acceptPause follows a failed accept, which usually means that file descriptors ran out.
	acceptPause = 50 * time.Millisecond
)

// A server accepts streams. It does each handshake itself, so net/http never sees a stranger.
type server struct {
	tls      *tls.Config
	serve    func(key string, stream io.ReadWriteCloser)
	patience time.Duration

	lobby lobby
	peers handoff
}

// A caller is an accepted connection, under TLS, where closing never blocks.
type caller struct {
	net.Conn
	stream   chan *served  // from the handler of its request
	finished atomic.Bool   // that handler has returned
	released chan struct{} // closed once net/http is done with it
}

func callerOf(c net.Conn) *caller { return c.(*tls.Conn).NetConn().(*caller) }

type callerKey struct{}

// run serves until ctx ends, and returns after every connection has.
func (s *server) run(ctx context.Context, listener net.Listener) {
	s.peers = handoff{addr: listener.Addr(), conns: make(chan net.Conn), done: ctx.Done()}
	web := &http.Server{
		Handler:   http.HandlerFunc(handle),
		Protocols: onlyHTTP2(),
		HTTP2:     &http.HTTP2Config{MaxConcurrentStreams: 1},
		ErrorLog:  log.New(io.Discard, "", 0), // a stream's reader gets its errors
		ConnContext: func(ctx context.Context, c net.Conn) context.Context {
			return context.WithValue(ctx, callerKey{}, callerOf(c))
		},
		ConnState: func(conn net.Conn, state http.ConnState) {
			switch c := callerOf(conn); {
			case state == http.StateIdle && c.finished.Load():
				c.Close() // its one stream has been sent
			case state == http.StateClosed:
				close(c.released)
			}
		},
	}

	var wg sync.WaitGroup
	defer wg.Wait()
	wg.Go(func() { _ = web.Serve(s.peers) }) // fails only when ctx ends
	wg.Go(func() {
		<-ctx.Done()
		listener.Close()
	})
	for ctx.Err() == nil {
		conn, err := listener.Accept()
		if err != nil {
			select {
			case <-ctx.Done():
			case <-time.After(acceptPause):
			}
			continue
		}
		c := &caller{Conn: conn, stream: make(chan *served), released: make(chan struct{})}
		s.lobby.enter(c)
		wg.Go(func() { s.attend(ctx, c) })
	}
}

// attend takes a connection from its handshake to its end. It calls serve here and not in the
// handler, so that a stream can end before serve does, and net/http cannot swallow a panic.
func (s *server) attend(ctx context.Context, c *caller) {
	defer c.Close()
	opening, cancel := context.WithTimeout(ctx, s.patience)
	defer cancel()

	secure := tls.Server(c, s.tls)
	err := secure.HandshakeContext(opening)
	s.lobby.leave(c)
	if err != nil {
		return
	}
	key := keyOf(secure.ConnectionState())
	select {
	case s.peers.conns <- secure:
	case <-opening.Done():
		return
	}

	select {
	case stream := <-c.stream:
		stop := context.AfterFunc(ctx, func() { stream.Close() })
		s.serve(key, stream)
		stop()
		stream.Close()
		select {
		case <-c.released:
		case <-time.After(linger):
		}
	case <-c.released:
	case <-opening.Done():
	}
	c.Close()
	<-c.released
}

// handle turns a peer's request into a stream, and holds it open.
func handle(w http.ResponseWriter, r *http.Request) {
	if r.Method != http.MethodPost || r.URL.Path != streamPath {
		http.NotFound(w, r)
		return
	}
	c := r.Context().Value(callerKey{}).(*caller)
	defer c.finished.Store(true)
	s := &served{conn: c, request: r.Body, response: w, control: http.NewResponseController(w), closed: make(chan struct{})}
	if s.control.Flush() != nil {
		return
	}
	select {
	case c.stream <- s:
		<-s.closed
	case <-r.Context().Done():
	}
}

// A served is the listener's end of a stream: it reads a request's body, and writes the response's.
type served struct {
	conn    net.Conn
	request io.ReadCloser

	mu       sync.Mutex          // guards the two below, for the whole of a Write
	response http.ResponseWriter // nil once closed: it must not be used after the handler returns
	control  *http.ResponseController

	once   sync.Once
	closed chan struct{} // lets the handler return
}

func (s *served) Read(b []byte) (int, error) { return s.request.Read(b) }

func (s *served) Write(b []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.response == nil {
		return 0, net.ErrClosed
	}
	n, err := s.response.Write(b)
	if err == nil {
		err = s.control.Flush()
	}
	return n, err
}

// Close leaves the connection open if it can, since a flushed Write may not have reached it yet.
func (s *served) Close() error {
	s.once.Do(func() {
		if !s.mu.TryLock() {
			s.conn.Close() // the Write may be waiting for an other end that no longer reads
			s.mu.Lock()
		}
		s.response = nil
		s.mu.Unlock()
		s.request.Close()
		close(s.closed)
	})
	return nil
}

// A handoff is a net.Listener of connections that are already open.
type handoff struct {
	addr  net.Addr
	conns chan net.Conn
	done  <-chan struct{}
}

func (h handoff) Accept() (net.Conn, error) {
	select {
	case c := <-h.conns:
		return c, nil
	case <-h.done:
		return nil, net.ErrClosed
	}
}

func (h handoff) Addr() net.Addr { return h.addr }

// Close has nothing to do: http.Server calls it only after Accept has failed.
func (handoff) Close() error { return nil }
