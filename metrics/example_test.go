package metrics_test

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/fake"
	"github.com/poolmgr/poolmgr/metrics"
	"github.com/poolmgr/poolmgr/proxy"
)

func ExampleCollector() {
	ctx, registry := context.Background(), prometheus.NewRegistry()
	config := poolmgr.Config{
		Backend:     fake.New(),
		Specializer: poolmgr.SpecializerFunc(func(context.Context, backend.Pod, poolmgr.Function) error { return nil }),
	}
	route := func(*http.Request) (proxy.Target, error) { return proxy.Target{}, proxy.ErrNotFound }

	var collector metrics.Collector
	config.OnEvent = collector.OnEvent
	manager, err := poolmgr.New(ctx, config)
	if err != nil {
		log.Fatal(err)
	}
	collector.SetManager(manager)
	registry.MustRegister(&collector)
	handler := &proxy.Handler{Manager: manager, Route: route, OnResult: collector.OnResult}

	defer manager.Close(ctx)
	handler.ServeHTTP(httptest.NewRecorder(), httptest.NewRequest("GET", "/", nil))
	families, _ := registry.Gather()
	for _, family := range families {
		switch first := family.GetMetric()[0]; family.GetName() {
		case "poolmgr_backend_up":
			fmt.Println(family.GetName(), first.GetGauge().GetValue())
		case "poolmgr_requests_total":
			fmt.Println(family.GetName(), first.GetLabel()[1].GetValue(), first.GetCounter().GetValue())
		}
	}
	// Output:
	// poolmgr_backend_up 1
	// poolmgr_requests_total not-found 1
}
