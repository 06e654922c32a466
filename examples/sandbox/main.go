// Command sandbox gives each user a Python session in a stateful pod of its own.
//
//	POST   /sessions             opens a session, and answers with its id
//	GET    /sessions             lists the ids
//	POST   /sessions/ID          runs the body in it, and answers with what that printed
//	GET    /sessions/ID/output   reads all that it has printed; takes ?lines=N and ?follow=true
//	DELETE /sessions/ID          ends it
//
// With -keys, each request belongs to the tenant of its API key. docs/guides/sandbox.md shows it.
//
// Sessions outlive the service: the next run with the same -dir adopts their pods. So the pods
// go on running after Ctrl-C; docs/local.md says how to remove them.
//
// The local backend isolates nothing, and whoever can open a session runs code as you. For other
// people's code, use -keys and -backend=kube, with a runtime class such as gVisor.
package main

import (
	"context"
	_ "embed"
	"errors"
	"flag"
	"fmt"
	"log"
	"log/slog"
	"net"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/loader"
	"github.com/poolmgr/poolmgr/peers"
)

//go:embed session.py
var sessionCode []byte

type options struct {
	addr, keys, backend, dir, peersAddr               string
	warm, maxPods                                     int
	runTimeout, idleTimeout, maxLife                  time.Duration
	namespace, pythonImage, loaderImage, runtimeClass string
}

func parseFlags(args []string) (o options) {
	flags := flag.NewFlagSet("sandbox", flag.ExitOnError)
	flags.StringVar(&o.addr, "addr", "127.0.0.1:8080", "where to listen")
	flags.StringVar(&o.keys, "keys", "", "`file` of tenants, with their keys and quotas; without it, requests need no key and have no tenant")
	flags.StringVar(&o.backend, "backend", "local", "where sessions run: local or kube")
	flags.StringVar(&o.dir, "dir", "", "the local backend's state folder")
	flags.StringVar(&o.peersAddr, "peers-addr", "", "`address` for the other replicas, such as :8082; with it, they act as one service")
	flags.IntVar(&o.warm, "warm", 3, "how many pods this replica keeps ready")
	flags.IntVar(&o.maxPods, "max-pods", 50, "the most pods that this replica may have")
	flags.DurationVar(&o.runTimeout, "run-timeout", time.Minute, "the longest that a run may take")
	flags.DurationVar(&o.idleTimeout, "idle-timeout", time.Hour, "how long an unused session is kept")
	flags.DurationVar(&o.maxLife, "max-life", 0, "how long any session is kept; 0 for no limit")
	flags.StringVar(&o.namespace, "namespace", "", "kube: the pods' `namespace` (default: the service's own, or its kubeconfig's)")
	flags.StringVar(&o.pythonImage, "python-image", "localhost/poolmgr-python:1", "kube: `image` of the Python runtime")
	flags.StringVar(&o.loaderImage, "loader-image", "localhost/poolmgr-loader:1", "kube: `image` of the loader sidecar")
	flags.StringVar(&o.runtimeClass, "runtime-class", "", "kube: the pods' RuntimeClass, such as gvisor")
	_ = flags.Parse(args) // it exits on an error
	return o
}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second Ctrl-C ends the process at once
	if err := run(ctx, parseFlags(os.Args[1:])); err != nil {
		log.Fatal(err)
	}
}

// run serves until ctx ends.
func run(ctx context.Context, opts options) error {
	s, err := newService(ctx, opts)
	if err != nil {
		return err
	}
	listener, err := net.Listen("tcp", opts.addr)
	if err != nil {
		return errors.Join(err, s.manager.Close(context.Background()))
	}
	fmt.Printf("Serving sessions at http://%s\n", listener.Addr())
	server := &http.Server{Handler: s.routes(), ReadHeaderTimeout: 10 * time.Second, IdleTimeout: 2 * time.Minute}
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(listener) }()
	select {
	case err = <-failed:
	case <-ctx.Done():
	}
	finishing, cancel := context.WithTimeout(context.Background(), max(opts.runTimeout, patience))
	defer cancel()
	if server.Shutdown(finishing) != nil {
		server.Close() // only clients that have stopped reading are left
	}
	return errors.Join(err, s.manager.Close(context.Background()))
}

// newService starts the Manager. When ctx ends, so do the requests that follow output.
func newService(ctx context.Context, opts options) (*service, error) {
	if opts.runTimeout <= 0 || opts.idleTimeout <= 0 || opts.maxLife != 0 && opts.maxLife < time.Second {
		return nil, errors.New("-run-timeout and -idle-timeout must be positive, and -max-life 0 or at least 1s")
	}
	pods, template, err := newBackend(opts)
	if err != nil {
		return nil, err
	}
	load, err := loader.New(loader.Config{Source: func(context.Context, poolmgr.Function) (loader.Code, error) {
		return loader.Code{Bytes: sessionCode}, nil
	}})
	if err != nil {
		return nil, err
	}
	s := &service{opts: opts, running: ctx}
	config := poolmgr.Config{
		Backend: pods, Specializer: load, Scope: "sandbox", Handover: true, MaxPods: opts.maxPods, Logger: slog.Default(),
		MaxFunctionTimeout: opts.runTimeout, ReapInterval: min(opts.idleTimeout/3, time.Minute), OutputLines: 20,
		Environments: []poolmgr.Environment{{Name: "python", Eager: true, MinWarm: opts.warm, Template: template}},
	}
	if opts.keys != "" {
		if s.tenants, err = watchTenants(ctx, opts.keys); err != nil {
			return nil, fmt.Errorf("-keys: %w", err)
		}
		config.Quota = s.tenants.quota
	}
	if opts.peersAddr != "" {
		if config.Peers, err = peers.New(peers.Config{Listen: opts.peersAddr}); err != nil {
			return nil, fmt.Errorf("-peers-addr: %w", err)
		}
	}
	s.manager, err = poolmgr.New(ctx, config)
	return s, err
}
