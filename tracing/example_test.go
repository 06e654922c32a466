package tracing_test

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/fake"
	"github.com/poolmgr/poolmgr/proxy"
	"github.com/poolmgr/poolmgr/tracing"
)

// The tests that need OpenTelemetry's SDK are in internal/interop.

func ExampleTracer() {
	ctx, mux, pods := context.Background(), http.NewServeMux(), fake.New()
	pods.Serve(func(backend.Pod) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			fmt.Fprintf(w, "the function is in trace %.32s", r.Header.Get("Traceparent")[3:])
		})
	})
	config := poolmgr.Config{
		Backend:      pods,
		Specializer:  poolmgr.SpecializerFunc(func(context.Context, backend.Pod, poolmgr.Function) error { return nil }),
		Environments: []poolmgr.Environment{{Name: "python"}},
	}
	route := func(*http.Request) (proxy.Target, error) {
		return proxy.Target{Function: poolmgr.Function{Name: "hello", Environment: "python"}}, nil
	}

	var tracer tracing.Tracer // uses the global TracerProvider
	config.Specializer = tracer.Specializer(config.Specializer)
	manager, err := poolmgr.New(ctx, config)
	if err != nil {
		log.Fatal(err)
	}
	mux.Handle("/", tracer.Handler(&proxy.Handler{Manager: manager, Route: route}))

	defer manager.Close(ctx)
	w, r := httptest.NewRecorder(), httptest.NewRequest("GET", "/", nil)
	r.Header.Set("Traceparent", "00-0123456789abcdef0123456789abcdef-0123456789abcdef-01")
	mux.ServeHTTP(w, r)
	fmt.Println(w.Body)
	// Output: the function is in trace 0123456789abcdef0123456789abcdef
}
