package specialize

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"time"
)

const (
	// dialTimeout is short because a new pod's first packets may be dropped, and a fresh dial is
	// quicker than the kernel's ever slower retransmissions.
	dialTimeout = time.Second
	// maxAnswer bounds all that is read from a connection, headers included.
	maxAnswer = 64 << 10
)

// A Conn carries one HTTP/1.1 request. It is used in place of an http.Transport because it tells
// exactly whether a request may have arrived, and never repeats one, follows a redirect, goes
// through a proxy or leaves a goroutine behind.
type Conn struct {
	net.Conn
	answers *bufio.Reader
	stop    func() bool
}

// Dial connects to peer at address. The connection closes when ctx ends.
func Dial(ctx context.Context, peer, address string) (*Conn, error) {
	if _, _, err := net.SplitHostPort(address); err != nil {
		return nil, BadPod.Errorf("%s has no usable address: %w", peer, err)
	}
	dialer := net.Dialer{Timeout: dialTimeout, KeepAlive: -1}
	conn, err := dialer.DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, NotStarted.Errorf("%s is not listening: %w", peer, err)
	}
	return &Conn{
		Conn:    conn,
		answers: bufio.NewReader(io.LimitReader(conn, maxAnswer)),
		stop:    context.AfterFunc(ctx, func() { _ = conn.Close() }),
	}, nil
}

// ReadResponse reads the head of the next answer, which may be an interim one. Its body needs no closing.
func (c *Conn) ReadResponse() (*http.Response, error) {
	resp, err := http.ReadResponse(c.answers, nil)
	if err == nil {
		return resp, nil
	}
	if _, ok := errors.AsType[net.Error](err); !ok && !errors.Is(err, io.ErrUnexpectedEOF) {
		// The parser's errors quote what the peer sent, which may be a secret.
		err = errors.New("the answer is not HTTP")
	}
	return nil, err
}

// ReadVerdict is ReadResponse for the final answer.
func (c *Conn) ReadVerdict() (*http.Response, error) {
	for {
		if resp, err := c.ReadResponse(); err != nil || resp.StatusCode >= http.StatusOK {
			return resp, err
		}
	}
}

// Close closes the connection. It may be called more than once.
func (c *Conn) Close() {
	c.stop()
	_ = c.Conn.Close()
}
