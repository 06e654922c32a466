package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"runtime"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/kube"
	"github.com/poolmgr/poolmgr/loader"
	"github.com/poolmgr/poolmgr/peers"
	"github.com/poolmgr/poolmgr/proxy"
)

// This file is what a router's process runs.

const (
	heartbeatSeconds = 8
	// The names of the functions that are Stateful, and that take one request at a time on at most two pods.
	sessionName, cappedName = "session", "capped"
)

// functionAt returns the function that is served at /NAME or /TENANT.NAME.
func functionAt(path string) poolmgr.Function {
	fn := poolmgr.Function{Name: path, Environment: "tiny"}
	if tenant, name, ok := strings.Cut(path, "."); ok {
		fn.Tenant, fn.Name = tenant, name
	}
	switch fn.Name {
	case sessionName:
		fn.Mode, fn.IdleTimeout = poolmgr.Stateful, time.Hour
	case cappedName:
		fn.Concurrency, fn.MaxPods = 1, 2
	}
	return fn
}

// pathOf is the reverse of functionAt.
func pathOf(tenant, name string) string { return strings.TrimPrefix(tenant+"."+name, ".") }

// A status is what a router says of itself.
type status struct {
	poolmgr.Stats
	vitals
}

func hostConfig(namespace string) (cfg poolmgr.Config, err error) {
	var template kube.Template
	template.Pod.Spec.Containers = []corev1.Container{{Name: "runtime", Image: tinyImage}}
	cfg = poolmgr.Config{
		Environments: []poolmgr.Environment{{Name: "tiny", Template: kube.WithLoader(template, loaderImage), Eager: true, Reserve: 2}},
		IdleTimeout:  10 * time.Second, ReapInterval: 3 * time.Second, MaxFunctionTimeout: 30 * time.Second, HeartbeatTimeout: heartbeatSeconds * time.Second,
		Quota:  func(context.Context, string) (poolmgr.Quota, error) { return poolmgr.Quota{MaxPods: 3}, nil },
		Logger: slog.Default(),
	}
	var errs [3]error
	cfg.Backend, errs[0] = kube.New(kube.Config{Namespace: namespace, Services: true})
	cfg.Peers, errs[1] = peers.New(peers.Config{Listen: "127.0.0.1:0"})
	cfg.Specializer, errs[2] = loader.New(loader.Config{Source: func(_ context.Context, fn poolmgr.Function) (loader.Code, error) {
		return loader.Code{Bytes: []byte(pathOf(fn.Tenant, fn.Name))}, nil
	}})
	return cfg, errors.Join(errs[:]...)
}

// host serves until ctx ends.
func host(ctx context.Context, namespace string, handover bool) error {
	cfg, err := hostConfig(namespace)
	if err != nil {
		return err
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	cfg.Handover = handover
	manager, err := poolmgr.New(ctx, cfg)
	if err != nil {
		return err
	}
	http.Handle("POST /{function}", &proxy.Handler{Manager: manager, Logger: cfg.Logger, Route: func(r *http.Request) (proxy.Target, error) {
		return proxy.Target{Function: functionAt(r.PathValue("function")), Timeout: cfg.MaxFunctionTimeout}, nil
	}})
	http.HandleFunc("GET /status", func(w http.ResponseWriter, _ *http.Request) {
		var memory runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&memory)
		_ = json.NewEncoder(w).Encode(status{manager.Stats(), vitals{int(memory.HeapAlloc), runtime.NumGoroutine()}})
	})
	var server http.Server
	go func() { _ = server.Serve(listener) }()
	fmt.Printf("serving at http://%s\n", listener.Addr())

	<-ctx.Done()
	time.Sleep(time.Second) // for the requests that are on their way
	return errors.Join(server.Shutdown(context.Background()), manager.Close(context.Background()))
}
