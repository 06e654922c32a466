package proxy

import (
	"context"
	"net/http"
	"time"

	"github.com/poolmgr/poolmgr"
)

// roundTrip sends the request and waits for the head of the response. If the exchange may linger,
// and the call is interrupted first, it returns and leaves the connection and the lease to outwait.
func (x *exchange) roundTrip(out *http.Request) (*http.Response, error) {
	if x.linger == 0 {
		return x.conn.client.RoundTrip(out)
	}
	var res *http.Response
	var err error
	deadline := time.Now().Add(x.linger)
	running, done := context.WithCancel(context.Background())
	go func() {
		defer done()
		if res, err = x.conn.client.RoundTrip(out); err == nil {
			x.lease.Report(poolmgr.Answered)
		}
	}()
	select {
	case <-running.Done():
	case <-x.call.ctx.Done():
		if !x.call.body.pending() && running.Err() == nil {
			x.call.lingering = true
			go x.outwait(running, deadline)
			return nil, x.call.interruption()
		}
		x.end(x.call.interruption()) // the function would wait for the rest of the body
		<-running.Done()
	}
	return res, err
}

// outwait holds a request's place in its pod for as long as the function works on it.
func (x *exchange) outwait(running context.Context, deadline time.Time) {
	ctx, cancel := context.WithDeadline(running, deadline)
	defer cancel()
	await(ctx, x.lease, func() { x.lease.Report(poolmgr.Silent) })
	// No request takes so long, so the pod hangs. Each further one would hold a place as long again.
	if ctx.Err() == context.DeadlineExceeded && x.call.target.Function.Mode == poolmgr.Shared {
		x.lease.Discard()
	}
	x.end(x.call.interruption())
	x.lease.Release()
}
