// Command host is a router for tiny runtimes, which tests run as replicas in the cluster. It
// serves /KIND/NAME, where KIND sets the function's limits. With the tag "first" it builds
// against the first release.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"log"
	"log/slog"
	"net/http"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/kube"
	"github.com/poolmgr/poolmgr/loader"
	"github.com/poolmgr/poolmgr/proxy"
)

var kinds = map[string]poolmgr.Function{
	"shared":  {},
	"capped":  {Concurrency: 1, MaxPods: 2},
	"session": {Mode: poolmgr.Stateful, IdleTimeout: time.Hour},
}

func main() {
	cfg := poolmgr.Config{Handover: true, Logger: slog.Default()}
	flag.DurationVar(&cfg.HeartbeatTimeout, "heartbeat-timeout", 0, "")
	flag.DurationVar(&cfg.MaxFunctionTimeout, "max-function-timeout", 0, "")
	image := flag.String("image", "", "the tiny runtime's")
	flag.Parse()
	if err := run(cfg, *image); err != nil {
		log.Fatal(err)
	}
}

func run(cfg poolmgr.Config, image string) (err error) {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	template := kube.Template{Pod: corev1.PodTemplateSpec{Spec: corev1.PodSpec{Containers: []corev1.Container{{Name: "runtime", Image: image}}}}}
	cfg.Environments = []poolmgr.Environment{{Name: "tiny", Template: template, MinWarm: 1, MaxWarm: 1}}
	cfg.Specializer = loader.OnDisk{Locate: func(_ context.Context, fn poolmgr.Function) (string, string, error) { return os.DevNull, fn.Name, nil }}
	if cfg.Backend, err = kube.New(kube.Config{}); err != nil {
		return err
	}
	if err := addPeers(&cfg); err != nil {
		return err
	}
	manager, err := poolmgr.New(ctx, cfg)
	if err != nil {
		return err
	}

	http.Handle("/", &proxy.Handler{Manager: manager, Logger: cfg.Logger, Route: func(r *http.Request) (proxy.Target, error) {
		kind, name, _ := strings.Cut(r.URL.Path[1:], "/")
		fn, ok := kinds[kind]
		if fn.Name, fn.Environment = kind+"/"+name, "tiny"; !ok {
			return proxy.Target{}, proxy.ErrNotFound
		}
		return proxy.Target{Function: fn, Timeout: 2 * time.Minute}, nil
	}})
	http.HandleFunc("/stats", func(w http.ResponseWriter, _ *http.Request) { _ = json.NewEncoder(w).Encode(manager.Stats()) })
	http.HandleFunc("/kill", func(http.ResponseWriter, *http.Request) {
		self, _ := os.FindProcess(os.Getpid())
		_ = self.Kill()
	})
	server := &http.Server{Addr: ":8080"}
	go func() { _ = server.ListenAndServe() }()

	<-ctx.Done()
	time.Sleep(3 * time.Second) // the Service goes on sending requests for a moment
	return errors.Join(server.Shutdown(context.Background()), manager.Close(context.Background()))
}
