package proxy_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/fake"
	"github.com/poolmgr/poolmgr/proxy"
)

// newManager returns a Manager whose pods describe the request that they get.
func newManager() poolmgr.Manager {
	pods := fake.New()
	pods.Serve(func(backend.Pod) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			fmt.Fprintf(w, "path %s, function %q\n", r.URL.EscapedPath(), r.Header.Get("X-Function"))
		})
	})
	manager, err := poolmgr.New(context.Background(), poolmgr.Config{
		Backend:      pods,
		Specializer:  poolmgr.SpecializerFunc(func(context.Context, backend.Pod, poolmgr.Function) error { return nil }),
		Environments: []poolmgr.Environment{{Name: "python"}},
	})
	if err != nil {
		log.Fatal(err)
	}
	return manager
}

func ExampleHandler() {
	manager := newManager()
	defer manager.Close(context.Background())

	mux := http.NewServeMux()
	mux.Handle("/{name}/{rest...}", &proxy.Handler{
		Manager: manager,
		Route: func(r *http.Request) (proxy.Target, error) {
			return proxy.Target{
				Function:    poolmgr.Function{Name: r.PathValue("name"), Environment: "python"},
				StripPrefix: "/" + r.PathValue("name"),
				Timeout:     10 * time.Second,
				Rewrite: func(out *http.Request) {
					out.Header.Set("X-Function", r.PathValue("name"))
				},
			}, nil
		},
	})

	for _, path := range []string{"/hello/a%2Fb", "/hello/v2/specialize"} {
		w := httptest.NewRecorder()
		mux.ServeHTTP(w, httptest.NewRequest("POST", path, nil))
		fmt.Print(w.Code, " ", w.Body)
	}
	// Output:
	// 200 path /a%2Fb, function "hello"
	// 404 Not Found
}

func Example_grpc() {
	manager := newManager()
	defer manager.Close(context.Background())

	server := &http.Server{Addr: "localhost:8080", Protocols: new(http.Protocols), Handler: &proxy.Handler{
		Manager: manager,
		Route: func(r *http.Request) (proxy.Target, error) {
			return proxy.Target{
				Function:          poolmgr.Function{Name: r.Header.Get("Function"), Environment: "grpc"}, // from the call's metadata
				StreamIdleTimeout: 5 * time.Minute,
			}, nil
		},
	}}
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetHTTP2(true)
	server.Protocols.SetUnencryptedHTTP2(true) // for clients without TLS
	log.Print(server.ListenAndServe())
}

func ExampleWriteError() {
	manager := newManager()
	defer manager.Close(context.Background())

	errSignedOut := errors.New("not signed in")
	handler := &proxy.Handler{
		Manager: manager,
		Route:   func(*http.Request) (proxy.Target, error) { return proxy.Target{}, errSignedOut },
	}
	handler.ErrorHandler = func(w http.ResponseWriter, r *http.Request, err error) {
		if errors.Is(err, errSignedOut) {
			http.Error(w, "sign in first", http.StatusUnauthorized)
			return
		}
		proxy.WriteError(w, r, err)
	}

	w := httptest.NewRecorder()
	handler.ServeHTTP(w, httptest.NewRequest("GET", "/", nil))
	fmt.Print(w.Code, " ", w.Body)
	// Output: 401 sign in first
}

func ExampleTransport() {
	manager := newManager()
	defer manager.Close(context.Background())

	client := &http.Client{Transport: &proxy.Transport{
		Manager: manager,
		Route: func(r *http.Request) (proxy.Target, error) {
			return proxy.Target{Function: poolmgr.Function{Name: r.URL.Host, Environment: "python"}}, nil
		},
	}}
	res, err := client.Get("http://hello/world")
	if err != nil {
		log.Fatal(err)
	}
	defer res.Body.Close() // ends the lease

	_, _ = io.Copy(os.Stdout, res.Body)
	// Output: path /world, function ""
}
