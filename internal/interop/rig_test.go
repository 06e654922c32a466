package interop

import (
	"context"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
)

// patience bounds a wait that only a failing test sits out.
const patience = 10 * time.Second

var (
	hello       = poolmgr.Function{Name: "hello", Environment: "env"}
	loadNothing = poolmgr.SpecializerFunc(func(context.Context, backend.Pod, poolmgr.Function) error { return nil })
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// newManager returns a Manager whose pods start only on demand.
func newManager(t *testing.T, pods backend.Backend, specializer poolmgr.Specializer) poolmgr.Manager {
	m, err := poolmgr.New(t.Context(), poolmgr.Config{
		Backend: pods, Specializer: specializer, Environments: []poolmgr.Environment{{Name: "env", MinWarm: -1, MaxWarm: -1}},
	})
	check(t, err)
	t.Cleanup(func() {
		ctx, cancel := context.WithTimeout(context.Background(), patience)
		defer cancel()
		if err := m.Close(ctx); err != nil {
			t.Errorf("a lease was never ended: %v", err)
		}
	})
	return m
}

func newServer(t *testing.T, handler http.Handler) *httptest.Server {
	server := &http.Server{Handler: handler, Protocols: new(http.Protocols)}
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetUnencryptedHTTP2(true)
	s := httptest.NewUnstartedServer(nil)
	s.Config = server
	s.Start()
	t.Cleanup(s.Close)
	return s
}

func receive[T any](t *testing.T, c <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-c:
	case <-time.After(patience):
		t.Fatalf("gave up waiting for a %T", value)
	}
	return value
}

func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !done(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("gave up waiting for " + what)
		}
	}
}
