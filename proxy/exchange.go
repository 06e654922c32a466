package proxy

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/poolmgr/poolmgr"
)

// watchAfter is how long an exchange runs before a goroutine watches it. Most are over by then, and
// the rest notice a lost pod or a timeout at most this late.
const watchAfter = 10 * time.Millisecond

// An exchange is one request and its response on one connection. Once the response has begun, the
// exchange is its body, and ends the lease and the call.
//
// It does not use http.Transport, which sends a request again when a reused connection breaks, and
// knows a pod only by its reusable address.
type exchange struct {
	call  *call
	lease *poolmgr.Lease
	conn  *conn

	watcher *time.Timer
	body    io.Reader
	silent  atomic.Bool // the pod has kept the request waiting

	mu    sync.Mutex // guards the rest
	begun bool       // the response has been handed out
	err   error      // why the exchange is over: io.EOF after a whole response
}

// start sends the request and reads the head of the response.
func (x *exchange) start(out *http.Request) (*http.Response, error) {
	x.mu.Lock() // the timer may fire before it is stored
	x.watcher = time.AfterFunc(watchAfter, x.watch)
	x.mu.Unlock()
	body := &x.call.body
	body.wanted = x.conn.life
	res, err := x.conn.client.RoundTrip(out)
	if err == nil {
		x.lease.Report(poolmgr.Answered)
		if err = x.begin(res); err == nil {
			return res, nil
		}
	}
	// A RoundTrip that fails has stopped writing.
	unsent := !x.conn.wrote.Load() && !body.touched.Load()
	switch {
	case x.call.ctx.Err() != nil:
		why := x.call.interruption()
		// A client with less patience than the timeout counts too, but not one that was slow to send.
		if res == nil && !unsent && !body.pending() && (x.silent.Load() || errors.Is(why, context.DeadlineExceeded)) {
			x.lease.Report(poolmgr.TimedOut)
		}
		x.end(why)
	case body.failure() != nil:
		x.end(fmt.Errorf("%w: %w", errRequestBody, body.failure()))
	case unsent && !x.conn.broke.Load():
		x.end(fmt.Errorf("%w: %w", errHost, err))
	default:
		if res == nil && !unsent {
			x.call.awaitCause(x.lease, causePatience)
		}
		x.end(cmp.Or(x.lease.Err(), fmt.Errorf("reading the response: %w", err)))
	}
	if err = x.result(); unsent && x.call.ctx.Err() == nil && !errors.Is(err, errHost) {
		return nil, fmt.Errorf("%w: %w", errNotSent, err)
	}
	return nil, err
}

// begin makes the exchange the body of res, unless it was ended meanwhile.
func (x *exchange) begin(res *http.Response) error {
	_, tunnel := res.Body.(io.Writer)
	upgraded, empty := tunnel && wantsUpgrade(res.Request), res.Body == http.NoBody
	if res.StatusCode < 200 && !upgraded {
		return fmt.Errorf("the function answered with status %03d", res.StatusCode)
	}
	if x.body, res.Body = res.Body, x; upgraded {
		res.Body = webSocket{x}
	}
	if upgraded || isEventStream(res.Header) {
		x.call.liftTimeout()
	}
	x.mu.Lock()
	err := x.err
	x.begun = err == nil
	x.mu.Unlock()
	if err == nil && empty && !upgraded {
		x.end(io.EOF)
	}
	return err
}

func isEventStream(h http.Header) bool {
	mediaType, _, _ := strings.Cut(h.Get("Content-Type"), ";")
	return strings.EqualFold(strings.TrimSpace(mediaType), "text/event-stream")
}

// watch returns at the latest when the call ends.
func (x *exchange) watch() {
	await(x.call.ctx, x.lease, func() {
		x.mu.Lock()
		waiting := !x.begun && x.err == nil
		if x.mu.Unlock(); waiting {
			x.silent.Store(true)
			x.lease.Report(poolmgr.Silent)
		}
	})
	if x.call.ctx.Err() != nil {
		x.end(x.call.interruption())
	} else {
		x.end(x.lease.Err())
	}
}

// end ends the exchange, once. The first cause given is its result.
func (x *exchange) end(cause error) {
	x.mu.Lock()
	if x.err != nil {
		x.mu.Unlock()
		return
	}
	if x.begun && cause != io.EOF {
		cause = x.call.wrap(x.conn.pod.name, cause)
	}
	x.err = cause
	x.watcher.Stop()
	begun := x.begun
	x.mu.Unlock()

	if begun && cause == io.EOF && x.conn.client.Available() > 0 {
		x.call.conns.put(x.conn)
	} else {
		x.conn.Close()
		x.conn.client.Close() // which ends its goroutines
	}
	if begun {
		x.lease.Release()
		x.call.end()
	}
}

func (x *exchange) result() error {
	x.mu.Lock()
	defer x.mu.Unlock()
	return x.err
}

func (x *exchange) Read(p []byte) (int, error) {
	if err := x.result(); err != nil {
		return 0, err // the connection may be another request's by now
	}
	n, err := x.body.Read(p)
	if err != nil {
		x.end(err)
		err = x.result()
	}
	return n, err
}

func (x *exchange) Close() error {
	if x.result() == nil {
		x.end(http.ErrBodyReadAfterClose)
	}
	return nil
}

// A webSocket is the body of a response that switched protocols. Each direction ends by itself.
type webSocket struct{ *exchange }

func (s webSocket) Read(p []byte) (int, error) {
	n, err := s.body.Read(p)
	if err != nil && err != io.EOF {
		s.end(err)
		err = s.result()
	}
	return n, err
}

func (s webSocket) Write(p []byte) (int, error) { return s.conn.Conn.Write(p) }

func (s webSocket) CloseWrite() error { return s.conn.Conn.(*net.TCPConn).CloseWrite() }
