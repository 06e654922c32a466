package proxy

import (
	"bufio"
	"context"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/fake"
)

// patience bounds a wait that only a failing test sits out.
const patience = 10 * time.Second

var hello = poolmgr.Function{Name: "hello", Environment: "env"}

// A rig is a Handler in front of a Manager whose pods start only on demand.
type rig struct {
	testing.TB
	backend *fake.Backend
	manager poolmgr.Manager
	handler *Handler
	server  *httptest.Server
	loads   atomic.Int32
}

func newRig(t testing.TB, target Target, function http.HandlerFunc, options ...func(*poolmgr.Config)) *rig {
	r := &rig{TB: t, backend: fake.New()}
	if function != nil {
		r.backend.Serve(func(backend.Pod) http.Handler { return function })
	}
	config := poolmgr.Config{
		Backend: r.backend,
		Specializer: poolmgr.SpecializerFunc(func(context.Context, backend.Pod, poolmgr.Function) error {
			r.loads.Add(1)
			return nil
		}),
		Environments: []poolmgr.Environment{{Name: "env", MinWarm: -1, MaxWarm: -1}},
	}
	for _, option := range options {
		option(&config)
	}
	var err error
	if r.manager, err = poolmgr.New(t.Context(), config); err != nil {
		t.Fatal(err)
	}
	if target.Function.Name == "" {
		target.Function = hello
	}
	r.handler = &Handler{Manager: r.manager, Route: func(*http.Request) (Target, error) { return target, nil }}
	r.server = serve(t, r.handler.ServeHTTP)
	t.Cleanup(func() {
		r.server.CloseClientConnections()
		r.server.Close()
		ctx, cancel := context.WithTimeout(context.Background(), patience)
		defer cancel()
		if err := r.manager.Close(ctx); err != nil {
			t.Errorf("a lease was never ended: %v", err)
		}
	})
	return r
}

func (r *rig) start(method, path string, body io.Reader) *http.Response {
	r.Helper()
	req, err := http.NewRequestWithContext(r.Context(), method, r.server.URL+path, body)
	if err != nil {
		r.Fatal(err)
	}
	res, err := r.server.Client().Do(req)
	if err != nil {
		r.Fatal(err)
	}
	r.Cleanup(func() { res.Body.Close() })
	return res
}

// expect sends a request and checks the answer.
func (r *rig) expect(method, path string, body io.Reader, status int, text string) {
	r.Helper()
	res := r.start(method, path, body)
	got, err := io.ReadAll(res.Body)
	if err != nil || res.StatusCode != status || string(got) != text {
		r.Fatalf("%s %s = %d %.80q, %v; want %d %.80q", method, path, res.StatusCode, got, err, status, text)
	}
}

// raw sends a request exactly as written.
func (r *rig) raw(request string) (*http.Response, *bufio.Reader, net.Conn) {
	r.Helper()
	c := r.send(request)
	in := bufio.NewReader(c)
	res, err := http.ReadResponse(in, nil)
	if err != nil {
		r.Fatal(err)
	}
	return res, in, c
}

// send is raw without the wait for an answer.
func (r *rig) send(request string) net.Conn {
	r.Helper()
	c, err := net.Dial("tcp", r.server.Listener.Addr().String())
	if err != nil {
		r.Fatal(err)
	}
	r.Cleanup(func() { c.Close() })
	_ = c.SetDeadline(time.Now().Add(patience))
	_, _ = io.WriteString(c, request)
	return c
}

// results has the Handler report to the channel.
func (r *rig) results() <-chan Result {
	results := make(chan Result, 100)
	r.handler.OnResult = func(_ context.Context, result Result) { results <- result }
	return results
}

func receive[T any](t testing.TB, c <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-c:
	case <-time.After(patience):
		t.Fatalf("gave up waiting for a %T", value)
	}
	return value
}

func (r *rig) expectWaiters(n int) {
	r.Helper()
	eventually(r, "the queue to settle", func() bool { return r.manager.Stats().Environments[0].Waiters == n })
}

func (r *rig) leases() int { return r.manager.Stats().Environments[0].Leases }

func (r *rig) expectLeases(n int) {
	r.Helper()
	eventually(r, "the number of leases to settle", func() bool { return r.leases() == n })
}

func (r *rig) expectLoads(n int32) {
	r.Helper()
	if got := r.loads.Load(); got != n {
		r.Fatalf("%d pods were specialized; want %d", got, n)
	}
}

func eventually(t testing.TB, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !done(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("gave up waiting for " + what)
		}
	}
}

func echo(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	_, _ = w.Write(body)
}

// serve starts a server of the test's own, of HTTP/1 and HTTP/2, for a pod to point at.
func serve(t testing.TB, h http.HandlerFunc) *httptest.Server {
	s := httptest.NewUnstartedServer(h)
	s.Config.Protocols = new(http.Protocols)
	s.Config.Protocols.SetHTTP1(true)
	s.Config.Protocols.SetUnencryptedHTTP2(true)
	s.Start()
	t.Cleanup(s.Close)
	return s
}

// deadAddress returns an address that refuses connections. It is the near end of an open
// connection, so no other process can start to listen there.
func deadAddress(t testing.TB) string {
	c, err := net.Dial("tcp", serve(t, echo).Listener.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { c.Close() })
	return c.LocalAddr().String()
}

// podsAt gives the pods these addresses in turn, and then the last one again.
func (r *rig) podsAt(addresses ...string) {
	r.backend.SetAddresses(func(n int) string { return addresses[min(n, len(addresses))-1] })
}
