package peers

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"sync"
)

// streamPath is the one request that instances make of each other.
const streamPath = "/v1/stream"

func onlyHTTP2() *http.Protocols {
	var p http.Protocols
	p.SetHTTP2(true)
	return &p
}

// A dialed is the caller's end of a stream: it writes a request's body, and reads the response's.
type dialed struct {
	conn     net.Conn // under TLS, where closing never blocks
	client   *http.ClientConn
	request  *io.PipeWriter
	response io.ReadCloser

	once   sync.Once
	closed chan struct{}
}

func dial(ctx context.Context, address string, config *tls.Config) (*dialed, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", address)
	if err != nil {
		return nil, err
	}
	s := &dialed{conn: conn, closed: make(chan struct{})}
	// The request outlives ctx, so it cannot carry it.
	stop := context.AfterFunc(ctx, func() { conn.Close() })
	err = s.open(tls.Client(conn, config))
	if !stop() {
		err = context.Cause(ctx)
		if !errors.Is(err, ctx.Err()) {
			err = fmt.Errorf("%w: %w", ctx.Err(), err)
		}
	}
	if err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

func (s *dialed) open(secure *tls.Conn) error {
	if err := secure.Handshake(); err != nil {
		return err
	}
	transport := &http.Transport{
		Protocols:          onlyHTTP2(),
		DisableCompression: true,
		DialTLSContext:     func(context.Context, string, string) (net.Conn, error) { return secure, nil },
	}
	// In TLS 1.3 a client finishes its handshake before the server has judged its key, so a
	// refusal shows only from here on, and not always as an alert.
	const refused = "no stream was granted (the instance there may not know this one's key yet): %w"
	var err error
	if s.client, err = transport.NewClientConn(context.Background(), "https", "peer.invalid:443"); err != nil {
		return fmt.Errorf(refused, err)
	}
	var body *io.PipeReader
	body, s.request = io.Pipe()
	request, err := http.NewRequest(http.MethodPost, "https://peer.invalid"+streamPath, body)
	if err != nil {
		return err
	}
	response, err := s.client.RoundTrip(request)
	if err != nil {
		return fmt.Errorf(refused, err)
	}
	s.response = response.Body
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("the instance there answered %s", response.Status)
	}
	return nil
}

func (s *dialed) Read(b []byte) (int, error) { return s.response.Read(b) }

func (s *dialed) Write(b []byte) (int, error) {
	n, err := s.request.Write(b)
	if err == nil {
		// The transport comes back for more once it has flushed. Wait for that, or a Close that
		// follows would overtake these bytes. If the stream ends first, the next call says so.
		_, _ = s.request.Write(nil)
	}
	return n, err
}

// Close also undoes an open that failed part of the way.
func (s *dialed) Close() error {
	s.once.Do(func() {
		s.conn.Close() // first, so that nothing below waits for the other end
		if s.request != nil {
			s.request.CloseWithError(net.ErrClosed)
		}
		if s.response != nil {
			s.response.Close()
		}
		if s.client != nil {
			s.client.Close()
		}
		close(s.closed)
	})
	return nil
}
