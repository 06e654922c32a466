package fake_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/fake"
	"github.com/poolmgr/poolmgr/loader"
	"github.com/poolmgr/poolmgr/proxy"
)

var functions = map[string]loader.Code{
	"hello":  {Bytes: []byte("hello's code")},
	"old":    {Bytes: []byte("old code"), Protocol: loader.V1},
	"broken": {Bytes: []byte("(")},
	"whole": {
		Bytes: []byte("all of it"), FileName: "f.py", EntryPoint: "f.main",
		Env: map[string]string{"MODE": "test"}, Secrets: map[string][]byte{"key": []byte("hush")},
	},
}

// newHost is a host's own wiring.
func newHost(t *testing.T, pods backend.Backend) (poolmgr.Manager, http.Handler) {
	load, err := loader.New(loader.Config{
		Source: func(_ context.Context, fn poolmgr.Function) (loader.Code, error) { return functions[fn.Name], nil },
	})
	if err != nil {
		t.Fatal(err)
	}
	m, err := poolmgr.New(t.Context(), poolmgr.Config{Backend: pods, Specializer: load, Environments: []poolmgr.Environment{{Name: "python"}}})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = m.Close(context.Background()) })
	return m, &proxy.Handler{Manager: m, Route: func(r *http.Request) (proxy.Target, error) {
		return proxy.Target{Function: poolmgr.Function{Name: r.URL.Path[1:], Environment: "python"}}, nil
	}}
}

func get(h http.Handler, path string) *httptest.ResponseRecorder {
	w := httptest.NewRecorder()
	h.ServeHTTP(w, httptest.NewRequest(http.MethodGet, path, nil))
	return w
}

func TestTheHostServesItsCodeAndAgainAfterACrash(t *testing.T) {
	cluster := fake.New()
	cluster.ServeCode(t.TempDir(), func(code fake.Code) (http.Handler, error) {
		text, err := os.ReadFile(code.Path)
		return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintf(w, "ran %s", text) }), err
	})
	for range 2 {
		manager, handler := newHost(t, cluster) // with loader.New and proxy.Handler, as in production
		if got := get(handler, "/hello").Body.String(); got != "ran hello's code" {
			t.Errorf("got %q", got)
		}
		fake.Crash(manager)
	}
}

func TestServeCodeSeesAllThatTheLoaderSendsAndLeavesNoFile(t *testing.T) {
	cluster, dir := fake.New(), t.TempDir()
	cluster.ServeCode(dir, func(code fake.Code) (http.Handler, error) {
		text, _ := os.ReadFile(code.Path)
		if string(text) == "(" {
			return nil, errors.New("SyntaxError")
		}
		secret, _ := os.ReadFile(filepath.Join(code.Pod.Dir, "secrets", "key"))
		return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			fmt.Fprintf(w, "%s|%s|%s|%s|%s", filepath.Base(code.Path), text, code.EntryPoint, code.Env["MODE"], secret)
		}), nil
	})
	m, handler := newHost(t, cluster)
	for path, want := range map[string]string{"/whole": "f.py|all of it|f.main|test|hush", "/old": "user|old code|||"} {
		if got := get(handler, path).Body.String(); got != want {
			t.Errorf("%s: got %q, want %q", path, got, want)
		}
	}
	err := m.Load(t.Context(), poolmgr.Function{Name: "broken", Environment: "python"})
	if !errors.Is(err, poolmgr.ErrLoadFailed) || !strings.Contains(err.Error(), "SyntaxError") {
		t.Errorf("got %v, want a failed load with its cause", err)
	}
	if err := m.Close(t.Context()); err != nil {
		t.Fatal(err)
	}
	if left, err := os.ReadDir(dir); len(left) > 0 || err != nil {
		t.Errorf("left %v: %v", left, err)
	}
}

func TestAPodOfServeCodeServesNothingUntilItHasLoadedAndLoadsOnce(t *testing.T) {
	cluster := fake.New()
	cluster.ServeCode(t.TempDir(), func(fake.Code) (http.Handler, error) { return nil, nil })
	if err := cluster.CreatePod(t.Context(), backend.CreateRequest{Scope: "default", Name: "a"}); err != nil {
		t.Fatal(err)
	}
	defer cluster.Remove("a")
	var got []int
	for _, path := range []string{"/", "/v2/specialize", "/specialize", "/specialize", "/"} {
		resp, err := http.Post("http://"+cluster.Pods()[0].Address+path, "", nil)
		if err != nil {
			t.Fatal(err)
		}
		resp.Body.Close()
		got = append(got, resp.StatusCode)
	}
	if want := "[500 400 200 400 404]"; fmt.Sprint(got) != want {
		t.Errorf("got %v, want %s", got, want)
	}
}
