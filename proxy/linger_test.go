package proxy

import (
	"context"
	"errors"
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr"
)

var oneAtATime = poolmgr.Function{Name: "hello", Environment: "env", Concurrency: 1, MaxPods: 1}

func TestARequestWhoseClientHasLeftKeepsItsPlaceUntilTheFunctionAnswers(t *testing.T) {
	for name, target := range map[string]Target{"HTTP/1.1": {Function: oneAtATime}, "HTTP/2": {Function: oneAtATime, HTTP2: true}} {
		for _, request := range []string{plainGet, upgrade, "POST / HTTP/1.1\r\nHost: h\r\nContent-Length: 2\r\n\r\nhi"} {
			t.Run(name, func(t *testing.T) {
				arrived, answer := make(chan context.Context, 2), make(chan struct{})
				r := newRig(t, target, nil)
				r.podsAt(serve(t, func(_ http.ResponseWriter, req *http.Request) {
					_, _ = io.Copy(io.Discard, req.Body)
					arrived <- req.Context()
					select {
					case <-answer:
					case <-t.Context().Done():
					}
				}).Listener.Addr().String())
				results := r.results()
				first := r.send(request)
				running := receive(t, arrived)
				first.Close()
				if got := receive(t, results); got.Outcome != OutcomeCanceled {
					t.Errorf("the first request ended with %+v", got)
				}

				r.send(plainGet)
				r.expectWaiters(1)
				if running.Err() != nil || len(arrived) > 0 {
					t.Errorf("the first request has %v, and %d more have arrived", running.Err(), len(arrived))
				}
				close(answer)
				if got := receive(t, results); got.Outcome != OutcomeOK {
					t.Errorf("the second request ended with %+v", got)
				}
				r.expectLeases(0)
				r.expectLoads(1)
			})
		}
	}
}

func TestARequestThatTimesOutIsAnsweredAndKeepsItsPlace(t *testing.T) {
	var running atomic.Int32
	answer := make(chan struct{})
	r := newRig(t, Target{Function: oneAtATime, Timeout: 20 * time.Millisecond}, func(http.ResponseWriter, *http.Request) {
		running.Add(1)
		<-answer
	})
	for late := 0; late < 3; late += int(running.Load()) { // on a busy machine, some time out before they are sent
		r.expect("GET", "/", nil, 504, "Gateway Timeout\n")
	}
	if n := running.Load(); n != 1 || r.leases() != 1 {
		t.Errorf("%d requests run, under %d leases", n, r.leases())
	}
	close(answer)
	r.expectLeases(0)
	r.expectLoads(1)
}

func TestAPlaceIsKeptNoLongerThanMaxFunctionTimeoutOrThePod(t *testing.T) {
	stateful := oneAtATime
	stateful.Mode = poolmgr.Stateful
	for name, c := range map[string]struct {
		fn    poolmgr.Function
		limit time.Duration
		loads int32
	}{
		"a pod that hangs is replaced": {oneAtATime, 50 * time.Millisecond, 2},
		"unless it is stateful":        {stateful, 50 * time.Millisecond, 1},
		"the pod is lost":              {oneAtATime, time.Hour, 2},
	} {
		t.Run(name, func(t *testing.T) {
			arrived := make(chan context.Context, 1)
			r := newRig(t, Target{Function: c.fn}, nil, func(cfg *poolmgr.Config) { cfg.MaxFunctionTimeout = c.limit })
			r.podsAt(serve(t, func(_ http.ResponseWriter, req *http.Request) {
				if req.Method == "GET" {
					arrived <- req.Context()
					<-req.Context().Done()
				}
			}).Listener.Addr().String())
			results := r.results()
			client := r.send(plainGet)
			running := receive(t, arrived)
			client.Close()
			if receive(t, results); c.limit == time.Hour {
				r.backend.Remove(r.backend.Pods()[0].Name)
			}
			receive(t, running.Done())
			r.expect("POST", "/", nil, 200, "")
			r.expectLoads(c.loads)
		})
	}
}

func TestAHangUpIsPassedOnAtOnceWhereNoPlaceNeedsKeeping(t *testing.T) {
	for name, c := range map[string]struct {
		target  Target
		request string
	}{
		"no limit":            {Target{}, plainGet},
		"single use":          {Target{Function: poolmgr.Function{Name: "f", Environment: "env", Mode: poolmgr.SingleUse}}, plainGet},
		"a stream":            {Target{Function: oneAtATime}, "GET /stream HTTP/1.1\r\nHost: h\r\n\r\n"},
		"an unsent body":      {Target{Function: oneAtATime}, "POST / HTTP/1.1\r\nHost: h\r\nContent-Length: 9\r\n\r\nhi"},
		"a call of gRPC":      {Target{Function: oneAtATime, HTTP2: true}, "GET / HTTP/1.1\r\nHost: h\r\nContent-Type: application/grpc\r\n\r\n"},
		"a stream, by HTTP/2": {Target{Function: oneAtATime, HTTP2: true}, "GET /stream HTTP/1.1\r\nHost: h\r\n\r\n"},
	} {
		t.Run(name, func(t *testing.T) {
			arrived := make(chan context.Context, 1)
			r := newRig(t, c.target, nil)
			r.podsAt(serve(t, func(w http.ResponseWriter, req *http.Request) {
				if arrived <- req.Context(); req.URL.Path == "/stream" {
					_ = http.NewResponseController(w).Flush()
				}
				_, _ = io.Copy(io.Discard, req.Body)
				<-req.Context().Done()
			}).Listener.Addr().String())
			client := r.send(c.request)
			running := receive(t, arrived)
			if strings.Contains(c.request, "/stream") {
				_, _ = client.Read(make([]byte, 1))
			}
			client.Close()
			receive(t, running.Done())
			r.expectLeases(0)
		})
	}
}

func TestAClientThatLeavesTheQueueIsNeverServed(t *testing.T) {
	body := strings.Repeat("x", 64<<10)
	for name, rest := range map[string]string{
		"no body":       "\r\n",
		"a small body":  "Content-Length: 2\r\n\r\nhi",
		"half a body":   "Content-Length: 4\r\n\r\nhi",
		"64 KiB":        "Content-Length: 65536\r\n\r\n" + body,
		"64 KiB chunks": "Transfer-Encoding: chunked\r\n\r\n10000\r\n" + body + "\r\n0\r\n\r\n",
	} {
		t.Run(name, func(t *testing.T) {
			var calls atomic.Int32
			r := newRig(t, Target{Function: oneAtATime}, func(w http.ResponseWriter, req *http.Request) { calls.Add(1); echo(w, req) })
			results := r.results()
			lease, err := r.manager.Acquire(t.Context(), oneAtATime)
			if err != nil {
				t.Fatal(err)
			}
			defer lease.Release()
			client := r.send("POST / HTTP/1.1\r\nHost: h\r\n" + rest)
			r.expectWaiters(1)
			client.Close()
			if got := receive(t, results); !errors.Is(got.Err, context.Canceled) || got.Pod != "" {
				t.Errorf("the request ended with %+v", got)
			}
			lease.Release()
			if r.expect("POST", "/", strings.NewReader("x"), 200, "x"); calls.Load() != 1 {
				t.Errorf("the function ran %d times", calls.Load())
			}
		})
	}
}
