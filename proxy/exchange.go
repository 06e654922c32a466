package proxy

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptrace"
	"net/textproto"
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

	watcher   *time.Timer
	linger    time.Duration // how long it may outlast its caller; see linger.go
	body      io.Reader
	headAlone bool        // none of the response's body is known to have come with its head
	invites   bool        // the first read of the response lets the request's body go
	silent    atomic.Bool // the pod has kept the request waiting

	mu    sync.Mutex // guards the rest
	begun bool       // the response has been handed out
	err   error      // why the exchange is over: io.EOF after a whole response
}

// start sends the request and reads the head of the response.
func (x *exchange) start(out *http.Request) (*http.Response, error) {
	if !x.call.grpc && x.call.target.Function.Mode != poolmgr.SingleUse { // those stop when they are told to
		x.linger = x.lease.Linger()
	}
	x.mu.Lock() // the timer may fire before it is stored
	x.watcher = time.AfterFunc(watchAfter, x.watch)
	x.mu.Unlock()
	if x.call.grpc {
		x.call.watchIdleness() // a stream's head may come only with its first message
	}
	body := &x.call.body
	res, err := x.roundTrip(x.attempt(out))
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
		if res == nil && !unsent && !body.pending() { // a client that was slow to send does not count
			x.call.giveUp(x.lease, x.silent.Load())
		}
		if x.call.lingering {
			return nil, x.call.interruption()
		}
		x.end(x.call.interruption())
	case body.failure() != nil:
		x.end(err) // which blames the body
	case unsent && !x.conn.spoiled():
		x.end(fmt.Errorf("%w: %w", errHost, err))
	default:
		if res == nil && !unsent {
			x.call.awaitCause(x.lease, causePatience)
		}
		x.end(cmp.Or(x.lease.Err(), fmt.Errorf("reading the response: %w", err)))
	}
	if err = x.result(); unsent && x.call.ctx.Err() == nil && !errors.Is(err, errHost) {
		x.call.setIdle(nil) // the wait for another pod is no silence
		return nil, fmt.Errorf("%w: %w", errNotSent, err)
	}
	return nil, err
}

// attempt returns the request as it goes on this connection.
func (x *exchange) attempt(out *http.Request) *http.Request {
	c, ctx := x.call, x.call.caller
	if x.linger > 0 {
		ctx = context.WithoutCancel(ctx)
	}
	if c.interim != nil || c.body.invited != nil || c.http2 {
		trace := &httptrace.ClientTrace{Got1xxResponse: func(status int, h textproto.MIMEHeader) error {
			if status == http.StatusContinue {
				c.body.invite()
			} else if c.interim != nil {
				c.interim(status, http.Header(h))
			}
			return nil
		}}
		if c.http2 {
			trace.WroteHeaders = func() { x.conn.wrote.Store(true) }
		}
		ctx = httptrace.WithClientTrace(ctx, trace)
	}
	if out = out.WithContext(ctx); c.body.source != nil {
		out.Body = c.body.reader(x.conn.life)
	}
	return out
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
	c := x.call
	if upgraded || mediaType(res.Header) == "text/event-stream" || c.grpc && isGRPC(res.Header) {
		c.liftTimeout()
	}
	x.headAlone = c.http2 || x.conn.blankLine.Load()
	c.watchIdleness()
	c.body.answered.Store(true)
	x.invites = res.StatusCode < 300
	x.mu.Lock()
	err := cmp.Or(x.err, c.ctx.Err())
	if x.begun = err == nil; x.begun {
		x.conn.answers++
		c.exchange, c.result.Status = x, res.StatusCode
	}
	x.mu.Unlock()
	if err == nil && empty && !upgraded {
		x.end(io.EOF)
	}
	return err
}

// watch returns at the latest when the call ends.
func (x *exchange) watch() {
	await(x.call.ctx, x.lease, func() {
		if x.waiting() {
			x.silent.Store(true)
			x.lease.Report(poolmgr.Silent)
		}
	})
	if x.call.ctx.Err() == nil {
		x.end(x.lease.Err())
	} else if x.linger == 0 || !x.waiting() { // otherwise roundTrip decides
		x.end(x.call.interruption())
	}
}

// waiting reports whether the response is still to begin.
func (x *exchange) waiting() bool {
	x.mu.Lock()
	defer x.mu.Unlock()
	return !x.begun && x.err == nil
}

// end ends the exchange, once. The first cause given is its result.
func (x *exchange) end(cause error) {
	c := x.call
	x.mu.Lock()
	if x.err != nil {
		x.mu.Unlock()
		return
	}
	var failure error
	if cause != io.EOF {
		// Either of these explains whatever else has failed.
		if c.ctx.Err() != nil {
			cause = c.interruption()
		} else if err := c.body.failure(); err != nil {
			cause = fmt.Errorf("%w: %w", errRequestBody, err)
		}
		if cause = c.blameDeadline(cause); x.begun {
			cause = c.wrap(x.conn.pod.name, cause)
		}
		if !errors.Is(cause, http.ErrBodyReadAfterClose) { // a caller need not read to the end
			failure = cause
		}
	}
	x.err = cause
	x.watcher.Stop()
	begun := x.begun
	x.mu.Unlock()

	if begun && cause == io.EOF && !c.body.pending() && x.conn.client.Available() > 0 {
		c.conns.put(x.conn)
	} else {
		c.conns.drop(x.conn)
	}
	if begun {
		x.lease.Release()
		c.end(failure)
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
	if x.invites {
		x.invites = false
		x.call.body.invite()
	}
	n, err := x.body.Read(p)
	if x.call.moved(); err != nil {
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
