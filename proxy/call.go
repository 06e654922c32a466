package proxy

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/poolmgr/poolmgr"
)

const (
	defaultTimeout = time.Minute
	// maxPods bounds the pods that one request can spend on a function that never listens.
	maxPods = 3
	// causePatience allows for a kubelet, which looks at its containers once a second.
	causePatience = 3 * time.Second
)

var (
	// errNotSent marks a failure after which the request is surely undelivered and its body unread.
	errNotSent = errors.New("the request was not sent")
	// errBadPod marks such a failure that is the pod's fault.
	errBadPod = errors.New("the pod cannot be reached")
)

// A call is one request's way to a response, through as many pods as it takes.
type call struct {
	manager  poolmgr.Manager
	conns    *connPool
	onResult func(context.Context, Result)   // may be nil
	interim  func(status int, h http.Header) // passes on a 1xx answer; may be nil
	target   Target

	url          url.URL
	body         requestBody
	http2, grpc  bool
	grpcDeadline time.Time // zero if there is none

	caller  context.Context
	ctx     context.Context // ends with the caller's, at a timeout, and when the call does
	cancel  context.CancelCauseFunc
	timeout *time.Timer                // nil if there is none
	idle    atomic.Pointer[time.Timer] // nil unless Target.StreamIdleTimeout is running

	began     time.Time
	result    Result
	exchange  *exchange // set once the response has begun
	lingering bool      // an exchange has kept the lease
}

// route finds the call's Target. If it fails, the call is over.
func (c *call) route(route func(*http.Request) (Target, error), r *http.Request) (err error) {
	c.caller, c.began = r.Context(), time.Now()
	if c.manager == nil || route == nil {
		err = errors.New("both Manager and Route are required")
	} else {
		c.target, err = route(r)
	}
	if err != nil {
		err = fmt.Errorf("%w: %w", errHost, err)
		c.report(err)
	}
	return err
}

// do sends out, which it may change. If it succeeds, the response's body ends the call.
func (c *call) do(out *http.Request) (res *http.Response, err error) {
	c.ctx, c.cancel = context.WithCancelCause(c.caller)
	defer func() {
		if res == nil {
			c.end(err)
		}
	}()
	if err := c.prepare(out); err != nil {
		return nil, err
	}
	if timeout := cmp.Or(c.target.Timeout, defaultTimeout); timeout > 0 {
		c.timeout = time.AfterFunc(timeout, func() { c.cancel(errTimeout) })
	}
	for pods := 1; ; pods++ {
		lease, err := c.acquire(out)
		if err != nil {
			return nil, err
		}
		pod := lease.Pod()
		c.result.Pod = pod.Name
		res, err := c.send(lease, podKey{pod.Name, pod.Address, c.http2}, out)
		if err == nil {
			return res, nil
		}
		if !c.lingering {
			lease.Release()
		}
		if !errors.Is(err, errBadPod) || c.ctx.Err() != nil || pods == maxPods {
			return nil, c.wrap(pod.Name, err)
		}
	}
}

func (c *call) acquire(out *http.Request) (*poolmgr.Lease, error) {
	// An HTTP/1 server notices that its client has left only once the body has been read.
	if c.body.source != nil && c.body.invited == nil && out.ProtoMajor < 2 {
		defer time.AfterFunc(watchAfter, c.body.start).Stop()
	}
	asked := time.Since(c.began)
	lease, err := c.manager.Acquire(c.ctx, c.target.Function)
	c.result.Wait += time.Since(c.began) - asked
	if err != nil && c.ctx.Err() != nil {
		return nil, fmt.Errorf("proxy: %w (%v)", c.interruption(), err) // err says what it was waiting for
	}
	return lease, err
}

// send tries the pod's idle connections and then a new one, until the request may have left.
func (c *call) send(lease *poolmgr.Lease, pod podKey, out *http.Request) (*http.Response, error) {
	for {
		if c.ctx.Err() != nil {
			return nil, c.interruption()
		}
		if err := c.passDeadline(out.Header); err != nil {
			return nil, err
		}
		conn := c.conns.take(pod)
		reused := conn != nil
		if !reused {
			var err error
			if conn, err = c.connect(lease, pod); err != nil {
				return nil, err
			}
		}
		x := &exchange{call: c, lease: lease, conn: conn}
		res, err := x.start(out)
		if !errors.Is(err, errNotSent) {
			return res, err
		}
		if !reused {
			return nil, c.unsent(lease, err)
		}
	}
}

func (c *call) connect(lease *poolmgr.Lease, pod podKey) (*conn, error) {
	ctx, cancel := context.WithCancel(c.ctx)
	defer cancel()
	began := time.Now()
	go func() {
		await(ctx, lease, func() { lease.Report(poolmgr.Silent) })
		cancel()
	}()
	conn, err := dial(ctx, pod, pod.address)
	// A Service that is new, or whose name does not resolve, says nothing about its pod.
	if direct := lease.Pod().DirectAddress; err != nil && direct != "" && direct != pod.address {
		conn, err = dial(ctx, pod, direct)
	}
	switch {
	case err == nil:
		return conn, nil
	case c.ctx.Err() != nil:
		if errors.Is(err, errNoHTTP2) { // it took the connection, and said nothing
			c.giveUp(lease, time.Since(began) >= poolmgr.SilentAfter)
		}
		return nil, c.interruption()
	case errors.Is(err, errNoHTTP2) && lease.Err() == nil:
		return nil, err // any client can ask for gRPC, so this must cost no pod
	}
	return nil, c.unsent(lease, err)
}

// await returns when the context ends or the pod is lost. Meanwhile it calls silent at intervals.
func await(ctx context.Context, lease *poolmgr.Lease, silent func()) {
	for ticks := time.Tick(poolmgr.SilentAfter); ; silent() {
		select {
		case <-ctx.Done():
			return
		case <-lease.Done():
			return
		case <-ticks:
		}
	}
}

// giveUp tells the Manager that the call was interrupted while its pod owed it an answer. A client
// with less patience than the timeout counts too, if the pod was silent for a while.
func (c *call) giveUp(lease *poolmgr.Lease, silent bool) {
	if silent || errors.Is(c.interruption(), context.DeadlineExceeded) {
		lease.Report(poolmgr.TimedOut)
	}
}

// unsent tells the Manager of a new connection's failure, and marks it with errBadPod if another
// pod may do. It does not wrap the failure, since the timeout of a dial is not the request's.
func (c *call) unsent(lease *poolmgr.Lease, err error) error {
	refused := errors.Is(err, syscall.ECONNREFUSED)
	if refused {
		c.awaitCause(lease, 3*causePatience) // a Discard would get in first
	}
	switch {
	case lease.Err() != nil:
		return fmt.Errorf("%w: %w", errBadPod, lease.Err())
	case ourFault(err), !refused && c.target.Function.Mode == poolmgr.Stateful:
		// A busy pod or a brief network fault looks the same, and state is not given up on a guess.
		return errors.New(err.Error())
	case refused && c.ctx.Err() != nil:
		return c.interruption()
	case refused:
		lease.Discard()
	default:
		lease.Report(poolmgr.Unreachable)
	}
	return fmt.Errorf("%w: %v", errBadPod, err)
}

// awaitCause gives the backend time to say what a session's pod has died of, if it has.
func (c *call) awaitCause(lease *poolmgr.Lease, patience time.Duration) {
	if c.target.Function.Mode == poolmgr.Stateful {
		select {
		case <-lease.Done():
		case <-time.After(patience):
		case <-c.ctx.Done():
		}
	}
}

func (c *call) wrap(pod string, err error) error {
	return fmt.Errorf("proxy: function %.256q in pod %s: %w", c.target.Function.Name, pod, err)
}

// end is called once, with nil if all went well.
func (c *call) end(err error) {
	c.liftTimeout()
	c.setIdle(nil)
	c.cancel(nil)
	if c.body.pending() {
		go c.body.source.Close() // a server's body waits for its client
	} else if c.body.source != nil {
		c.body.source.Close()
	}
	c.report(err)
}
