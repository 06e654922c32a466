package proxy

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
)

func TestARefusedRequestGoesWholeToAnotherPod(t *testing.T) {
	text := strings.Repeat("0123456789", 100_000)
	for name, body := range map[string]io.Reader{
		"with a length": strings.NewReader(text),
		"chunked":       io.MultiReader(strings.NewReader(text)),
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, Target{}, nil)
			r.podsAt(deadAddress(t), deadAddress(t), serve(t, echo).Listener.Addr().String())
			r.expect("POST", "/", body, 200, text)
			r.expectLoads(3)
			eventually(t, "the bad pods to go", func() bool { return len(r.backend.Pods()) == 1 })
		})
	}
}

func TestARequestSpendsAtMostThreePods(t *testing.T) {
	r := newRig(t, Target{}, nil)
	r.podsAt(deadAddress(t))
	r.expect("GET", "/", nil, 502, "Bad Gateway\n")
	r.expectLoads(3)
}

func TestARequestThatMayHaveArrivedIsNotSentAgain(t *testing.T) {
	// These are the requests that http.Transport sends again when a reused connection breaks.
	for _, head := range []string{"GET /crash HTTP/1.1\r\n", "POST /crash HTTP/1.1\r\nIdempotency-Key: 1\r\n"} {
		var crashes atomic.Int32
		r := newRig(t, Target{}, func(_ http.ResponseWriter, req *http.Request) {
			if req.URL.Path == "/crash" {
				crashes.Add(1)
				panic(http.ErrAbortHandler)
			}
		})
		r.expect("GET", "/", nil, 200, "")
		if res, _, _ := r.raw(head + "Host: h\r\n\r\n"); res.StatusCode != 502 || crashes.Load() != 1 {
			t.Errorf("%q: status %d after %d deliveries; want 502 after 1", head, res.StatusCode, crashes.Load())
		}
	}
}

func (r *rig) idleConns() (all []*conn) {
	r.handler.conns.mu.Lock()
	defer r.handler.conns.mu.Unlock()
	for _, idle := range r.handler.conns.idle {
		all = append(all, idle...)
	}
	return all
}

func TestAStaleConnectionCostsNeitherTheRequestNorThePod(t *testing.T) {
	pod := serve(t, echo)
	for name, spoil := range map[string]func(*conn){
		"the pod hung up": func(c *conn) {
			pod.CloseClientConnections()
			<-c.life.Done() // until the news has come
		},
		"the first write fails": func(c *conn) { _ = c.Conn.(*net.TCPConn).CloseWrite() },
	} {
		for _, body := range []string{"", "body"} {
			t.Run(name+" "+body, func(t *testing.T) {
				r := newRig(t, Target{}, nil)
				r.podsAt(pod.Listener.Addr().String())
				r.expect("GET", "/", nil, 200, "")
				r.expectLeases(0)
				idle := r.idleConns()
				r.handler.conns.mu.Lock()
				for _, c := range idle {
					spoil(c)
				}
				r.handler.conns.mu.Unlock()
				r.expect("POST", "/", strings.NewReader(body), 200, body)
				r.expectLoads(1)
			})
		}
	}
}

func TestConnectionsAreReusedAndThenClosed(t *testing.T) {
	t.Parallel()
	const clients = 50
	var peers sync.Map
	var arrived sync.WaitGroup
	r := newRig(t, Target{}, func(_ http.ResponseWriter, req *http.Request) {
		peers.Store(req.RemoteAddr, true)
		_, _ = io.Copy(io.Discard, req.Body)
		arrived.Done()
		arrived.Wait()
	})
	for range 2 {
		arrived.Add(clients)
		var all sync.WaitGroup
		for range clients {
			all.Go(func() { r.expect("POST", "/", strings.NewReader("x"), 200, "") })
		}
		all.Wait()
	}
	n := 0
	for range peers.Range {
		n++
	}
	if n >= 2*clients {
		t.Errorf("two rounds of %d requests used %d connections", clients, n)
	}
	eventually(t, "idle connections to close", func() bool { return len(r.idleConns()) == 0 })
}

func TestANewPodAtAnOldAddressGetsNewConnections(t *testing.T) {
	r := newRig(t, Target{}, nil)
	r.podsAt(serve(t, func(w http.ResponseWriter, req *http.Request) { _, _ = io.WriteString(w, req.RemoteAddr) }).Listener.Addr().String())
	first, _ := io.ReadAll(r.start("GET", "/", nil).Body)
	r.manager.Evict("hello")
	if second, _ := io.ReadAll(r.start("GET", "/", nil).Body); string(first) == string(second) {
		t.Errorf("both pods were called from %s", first)
	}
}

// fronted is a backend whose pods stand behind one address.
type fronted struct {
	backend.Backend
	front string
}

func (f fronted) Watch(ctx context.Context, scope string, w backend.Watcher) error {
	report := w.Pod
	w.Pod = func(s backend.Status) { s.Pod.Address = f.front; report(s) }
	return f.Backend.Watch(ctx, scope, w)
}

func (f fronted) UpdatePod(ctx context.Context, req backend.UpdateRequest) (backend.Status, error) {
	s, err := f.Backend.UpdatePod(ctx, req)
	s.Pod.Address = f.front
	return s, err
}

func TestAPodIsCalledDirectlyWhileItsServiceRefuses(t *testing.T) {
	r := newRig(t, Target{}, echo)
	m, err := poolmgr.New(t.Context(), poolmgr.Config{
		Backend: fronted{r.backend, deadAddress(t)}, Scope: "fronted",
		Environments: []poolmgr.Environment{{Name: "env", MinWarm: -1, MaxWarm: -1}}, // one address, so one pod
		Specializer:  poolmgr.SpecializerFunc(func(context.Context, backend.Pod, poolmgr.Function) error { return nil }),
	})
	if err != nil {
		t.Fatal(err)
	}
	defer m.Close(t.Context())
	r.handler.Manager = m
	r.expect("POST", "/", strings.NewReader("hi"), 200, "hi")
}

func TestASlowPodAnErrorAndAClientThatLeavesKeepThePod(t *testing.T) {
	arrived := make(chan struct{}, 2)
	r := newRig(t, Target{}, func(w http.ResponseWriter, req *http.Request) {
		if req.URL.Path == "/500" {
			http.Error(w, "mine", 500)
			return
		}
		arrived <- struct{}{}
		<-req.Context().Done()
	})
	r.handler.Route = func(req *http.Request) (Target, error) {
		if req.URL.Path == "/slow" {
			return Target{Function: hello, Timeout: 20 * time.Millisecond}, nil
		}
		return Target{Function: hello}, nil
	}
	r.expect("GET", "/500", nil, 500, "mine\n")

	ctx, hangUp := context.WithCancel(t.Context())
	go func() { <-arrived; hangUp() }()
	req, _ := http.NewRequestWithContext(ctx, "GET", r.server.URL, nil)
	if _, err := r.server.Client().Do(req); err == nil {
		t.Fatal("a cancelled request succeeded")
	}
	r.expectLeases(0)

	r.expect("GET", "/slow", nil, 504, "Gateway Timeout\n")
	r.expect("GET", "/500", nil, 500, "mine\n")
	r.expectLoads(1)
}

func TestALostPodEndsItsRequest(t *testing.T) {
	r := newRig(t, Target{}, nil)
	var calls atomic.Int32
	// The server outlives the pod, as a connection to a dead node does.
	r.podsAt(serve(t, func(_ http.ResponseWriter, req *http.Request) {
		calls.Add(1)
		r.backend.Remove(r.backend.Pods()[0].Name)
		<-req.Context().Done()
	}).Listener.Addr().String())
	r.expect("GET", "/", nil, 502, "Bad Gateway\n")
	if calls.Load() != 1 {
		t.Errorf("the request arrived %d times", calls.Load())
	}
}

func TestOnlyThePodsOwnDialErrorsBlameIt(t *testing.T) {
	for cause, want := range map[error]bool{
		os.NewSyscallError("socket", syscall.EMFILE):         true,
		os.NewSyscallError("connect", syscall.EADDRNOTAVAIL): true,
		&net.DNSError{Err: "server misbehaving"}:             true,
		os.NewSyscallError("connect", syscall.ECONNREFUSED):  false,
		os.NewSyscallError("connect", syscall.EHOSTUNREACH):  false,
		os.ErrDeadlineExceeded:                               false,
	} {
		if got := ourFault(&net.OpError{Op: "dial", Err: cause}); got != want {
			t.Errorf("ourFault(%v) = %v", cause, got)
		}
	}
}

func TestAStatefulPodIsBlamedOnlyWhenItRefuses(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := &call{ctx: t.Context(), target: Target{Function: poolmgr.Function{Mode: poolmgr.Stateful}}}
		for cause, blamed := range map[error]bool{syscall.ECONNREFUSED: true, syscall.ECONNRESET: false, context.DeadlineExceeded: false} {
			if err := c.unsent(nil, cause); errors.Is(err, errBadPod) != blamed || Status(err) != 502 {
				t.Errorf("%v: got %v and status %d; want blamed=%v and 502", cause, err, Status(err), blamed)
			}
		}
	})
}

func TestAStatefulPodThatHangsUpAtOnceKeepsItsState(t *testing.T) {
	t.Parallel()
	fn := hello
	fn.Mode = poolmgr.Stateful
	r := newRig(t, Target{Function: fn}, nil)
	pod := httptest.NewUnstartedServer(nil)
	pod.Config.ConnState = func(c net.Conn, _ http.ConnState) {
		_ = c.(*net.TCPConn).SetLinger(0)
		c.Close()
	}
	pod.Start()
	defer pod.Close()
	r.podsAt(pod.Listener.Addr().String())
	var all sync.WaitGroup // at once, since many wait for the backend to name a cause
	for range 200 {        // only sometimes does the reset come before the first byte has left
		all.Go(func() { r.expect("GET", "/", nil, 502, "Bad Gateway\n") })
	}
	all.Wait()
	r.expectLoads(1)
}
