package proxy

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
)

// http2Window bounds what is held in memory of a response that its client is slow to read.
const http2Window = 1 << 20

var errNoHTTP2 = errors.New("the pod does not answer in cleartext HTTP/2, which gRPC and Target.HTTP2 need")

// startHTTP2 returns once the pod has answered in kind. Until then nothing of a request may go:
// an HTTP/1 server could find a request of the client's making in the frames, and bypass the guard.
func (c *conn) startHTTP2(ctx context.Context, transport *http.Transport, address string) error {
	transport.Protocols = new(http.Protocols)
	transport.Protocols.SetUnencryptedHTTP2(true)
	transport.HTTP2 = &http.HTTP2Config{MaxReceiveBufferPerStream: http2Window}
	greeting := make(chan error, 1)
	err := c.start(ctx, transport, address, &http2Wire{Conn: c.Conn, greeting: greeting})
	if err == nil {
		select {
		case err = <-greeting:
		case <-ctx.Done():
			err = ctx.Err()
		}
	}
	if err != nil {
		return fmt.Errorf("%w: %v", errNoHTTP2, err)
	}
	return nil
}

// An http2Wire tells whether the first that it reads is a frame.
type http2Wire struct {
	net.Conn
	greeting chan<- error // nil once it has told
}

func (w *http2Wire) Read(p []byte) (int, error) {
	n, err := w.Conn.Read(p)
	if w.greeting != nil {
		if n == 0 || p[0] != 0 { // a frame starts with its length, which cannot need three bytes yet
			n, err = 0, cmp.Or(err, fmt.Errorf("it said %.40q", p[:n]))
		}
		w.greeting <- err
		w.greeting = nil
	}
	return n, err
}
