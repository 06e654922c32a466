// This replaces the first release's examples/sandbox/main.go, which cannot run on Kubernetes. It
// has the same scope, environment and functions. POST /sessions/ID?open makes a session.
package main

import (
	"context"
	_ "embed"
	"flag"
	"fmt"
	"log"
	"log/slog"
	"net"
	"net/http"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/kube"
	"github.com/poolmgr/poolmgr/loader"
	"github.com/poolmgr/poolmgr/proxy"
)

//go:embed session.py
var sessionCode []byte

func main() {
	namespace, timeout := flag.String("namespace", "", ""), flag.Duration("run-timeout", 0, "")
	pythonImage, loaderImage := flag.String("python-image", "", ""), flag.String("loader-image", "", "")
	flag.Parse()
	spec := corev1.PodSpec{Containers: []corev1.Container{{Name: "runtime", Image: *pythonImage}}}
	template := kube.WithLoader(kube.Template{Pod: corev1.PodTemplateSpec{Spec: spec}}, *loaderImage)
	manager := must(poolmgr.New(context.Background(), poolmgr.Config{
		Backend: must(kube.New(kube.Config{Namespace: *namespace})),
		Specializer: must(loader.New(loader.Config{Source: func(context.Context, poolmgr.Function) (loader.Code, error) {
			return loader.Code{Bytes: sessionCode}, nil
		}})),
		Scope: "sandbox", Handover: true, MaxFunctionTimeout: *timeout, Logger: slog.Default(),
		Environments: []poolmgr.Environment{{Name: "python", Eager: true, MinWarm: 1, Template: template}},
	}))
	http.Handle("POST /sessions/{id}", &proxy.Handler{Manager: manager, Route: func(r *http.Request) (proxy.Target, error) {
		return proxy.Target{Function: poolmgr.Function{
			Name: r.PathValue("id"), Environment: "python", Mode: poolmgr.Stateful, IdleTimeout: time.Hour, ExistingOnly: !r.URL.Query().Has("open"),
		}}, nil
	}})
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	fmt.Printf("Serving sessions at http://%s\n", listener.Addr())
	log.Fatal(http.Serve(listener, nil))
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
