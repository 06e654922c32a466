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
	// maxHeadBytes bounds the status lines and headers of one response.
	maxHeadBytes = 1 << 20
)

// A podKey has the pod's name in it because addresses are reused.
type podKey struct {
	name, address string
	http2         bool
}

// A conn is a connection to a pod that serves one exchange at a time, even with HTTP/2. Package
// http speaks on it, and it keeps track of what that does not tell: whether a request has left.
type conn struct {
	net.Conn
	client    *http.ClientConn
	pod       podKey
	idleSince time.Time
	answers   int             // the responses that have begun on it
	idled     time.Duration   // before its present exchange
	life      context.Context // ends when it is closed
	end       context.CancelFunc

	wrote     atomic.Bool // a byte of this exchange's request has left
	broke     atomic.Bool // the pod or the network has spoiled it
	hungUp    atomic.Bool // the pod closed it first
	blankLine atomic.Bool // the last bytes read may be the end of a head
}

func dial(ctx context.Context, pod podKey, address string) (c *conn, err error) {
	c, dialer := &conn{pod: pod}, net.Dialer{Timeout: dialTimeout}
	if c.Conn, err = dialer.DialContext(ctx, "tcp", address); err != nil {
		return nil, err
	}
	c.life, c.end = context.WithCancel(context.Background())
	transport := &http.Transport{DisableCompression: true, MaxResponseHeaderBytes: maxHeadBytes}
	if pod.http2 {
		err = c.startHTTP2(ctx, transport, address)
	} else {
		err = c.start(ctx, transport, address, c)
	}
	if err != nil {
		c.Close()
	}
	return c, err
}

// start has package http speak on wire.
func (c *conn) start(ctx context.Context, transport *http.Transport, address string, wire net.Conn) (err error) {
	transport.DialContext = func(context.Context, string, string) (net.Conn, error) { return wire, nil }
	c.client, err = transport.NewClientConn(ctx, "http", address)
	return err
}

// spoiled reports whether a request that failed before it left did so because of the connection.
// With HTTP/2, one that was closed before its first request still counts as available.
func (c *conn) spoiled() bool {
	return c.broke.Load() || c.pod.http2 && (c.client.Err() != nil || c.client.Available() == 0)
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
		c.hungUp.Store(err != nil)
	}
	c.blankLine.Store(n < 3 || string(p[n-3:n]) == "\n\r\n" || string(p[n-2:n]) == "\n\n")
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
	buf := copyBuffers.Get().(*[copyBufferSize]byte)
	defer copyBuffers.Put(buf)
	return io.CopyBuffer(struct{ io.Writer }{c}, r, buf[:])
}

func (c *conn) Close() error {
	c.end()
	return c.Conn.Close()
}

const copyBufferSize = 32 << 10

var copyBuffers = sync.Pool{New: func() any { return new([copyBufferSize]byte) }}
