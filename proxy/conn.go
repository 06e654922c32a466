package proxy

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

const (
	// dialTimeout lets a connection be attempted three times before a pod counts as unreachable.
	dialTimeout = 5 * time.Second
	// maxIdle is less than common servers keep an idle connection, which is 2 seconds or more. A
	// request that crossed the server's goodbye on the wire could not be sent again.
	maxIdle = time.Second
	// maxHeadBytes bounds the status lines and headers of one response.
	maxHeadBytes = 1 << 20
)

// A podKey has the pod's name in it because addresses are reused.
type podKey struct{ name, address string }

// A conn is a connection to a pod that serves one exchange at a time. Package http speaks on it,
// and it keeps track of what that does not tell: whether a request has left.
type conn struct {
	net.Conn
	client    *http.ClientConn
	pod       podKey
	idleSince time.Time
	life      context.Context // ends when it is closed
	end       context.CancelFunc

	wrote atomic.Bool // a byte of this exchange's request has left
	broke atomic.Bool // the pod or the network has spoiled it
}

func dial(ctx context.Context, pod podKey, address string) (c *conn, err error) {
	c, dialer := &conn{pod: pod}, net.Dialer{Timeout: dialTimeout}
	if c.Conn, err = dialer.DialContext(ctx, "tcp", address); err != nil {
		return nil, err
	}
	c.life, c.end = context.WithCancel(context.Background())
	transport := &http.Transport{
		DialContext:        func(context.Context, string, string) (net.Conn, error) { return c, nil },
		DisableCompression: true, MaxResponseHeaderBytes: maxHeadBytes,
	}
	if c.client, err = transport.NewClientConn(ctx, "http", address); err != nil {
		c.Close()
	}
	return c, err
}

// ourFault reports whether a dial failed for want of something on this side.
func ourFault(err error) bool {
	var errno syscall.Errno
	if errors.As(err, &errno) {
		return slices.Contains([]syscall.Errno{syscall.EMFILE, syscall.ENFILE, syscall.EADDRNOTAVAIL, syscall.ENOBUFS, syscall.ENOMEM}, errno)
	}
	_, isDNS := errors.AsType[*net.DNSError](err)
	return isDNS
}

func (c *conn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if c.life.Err() == nil && (err != nil || !c.wrote.Load()) {
		c.broke.Store(true)
	}
	return n, err
}

// Write leaves the verdict on a failure to the reader, since the function may have answered before it hung up.
func (c *conn) Write(p []byte) (int, error) {
	n, err := c.Conn.Write(p)
	if n > 0 {
		c.wrote.Store(true)
	}
	if err != nil {
		c.broke.Store(true)
		<-c.life.Done()
	}
	return n, err
}

// ReadFrom passes a request's body on with a buffer from the pool.
func (c *conn) ReadFrom(r io.Reader) (int64, error) {
	buf := copyBuffers.Get()
	defer copyBuffers.Put(buf)
	return io.CopyBuffer(struct{ io.Writer }{c}, r, buf)
}

func (c *conn) Close() error {
	c.end()
	return c.Conn.Close()
}

// A connPool keeps idle connections. It has no limit on their number: there are never more than
// were in use at once a moment ago. The zero value is ready.
type connPool struct {
	mu       sync.Mutex
	idle     map[podKey][]*conn // oldest first
	sweeping bool               // a sweep is due
}

// take returns the pod's most recently used connection that is still sound, or nil.
func (p *connPool) take(pod podKey) *conn {
	for {
		p.mu.Lock()
		idle := p.idle[pod]
		if len(idle) == 0 {
			p.mu.Unlock()
			return nil
		}
		c := idle[len(idle)-1]
		p.idle[pod] = slices.Delete(idle, len(idle)-1, len(idle))
		p.mu.Unlock()
		if time.Since(c.idleSince) < maxIdle && c.client.Available() > 0 {
			return c
		}
		c.Close()
	}
}

func (p *connPool) put(c *conn) {
	c.wrote.Store(false)
	c.broke.Store(false)
	c.idleSince = time.Now()
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.idle == nil {
		p.idle = map[podKey][]*conn{}
	}
	p.idle[c.pod] = append(p.idle[c.pod], c)
	if !p.sweeping {
		p.sweeping = true
		time.AfterFunc(maxIdle, p.sweep)
	}
}

// sweep closes the connections that have been idle too long, and comes back while any are left.
func (p *connPool) sweep() {
	var old []*conn
	p.mu.Lock()
	for pod, idle := range p.idle {
		n := 0
		for n < len(idle) && time.Since(idle[n].idleSince) >= maxIdle {
			n++
		}
		old = append(old, idle[:n]...)
		if p.idle[pod] = slices.Delete(idle, 0, n); n == len(idle) {
			delete(p.idle, pod)
		}
	}
	if p.sweeping = len(p.idle) > 0; p.sweeping {
		time.AfterFunc(maxIdle, p.sweep)
	}
	p.mu.Unlock()
	for _, c := range old {
		c.Close()
	}
}
