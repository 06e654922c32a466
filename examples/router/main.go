// Command router serves each shell, Python and Node file of a folder as a function at /NAME, from
// warm processes on this machine or from warm pods on Kubernetes. From the root of the repository:
//
//	go run ./examples/router
//
// Read run below for the wiring, functions.go for how a request finds its function, and
// backends.go for all that differs between a laptop and a cluster.
package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/loader"
	"github.com/poolmgr/poolmgr/metrics"
	"github.com/poolmgr/poolmgr/peers"
	"github.com/poolmgr/poolmgr/proxy"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second signal ends the process at once

	var err error
	if len(os.Args) == 2 && os.Args[1] == shellRuntimeArg {
		err = runShellRuntime(ctx)
	} else {
		err = run(ctx, parseFlags(), slog.Default())
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "router:", err)
		os.Exit(1)
	}
}

// run serves until ctx ends.
func run(ctx context.Context, opts options, log *slog.Logger) error {
	pods, environments, err := newBackend(opts, log)
	if err != nil {
		return err
	}
	functions := newFolder(opts.functions, environments, opts.maxFunctionTimeout)
	names, err := functions.list(log)
	if err != nil {
		return fmt.Errorf("-functions: %w", err)
	}
	public, err := net.Listen("tcp", opts.addr)
	if err != nil {
		return fmt.Errorf("-addr: %w", err)
	}
	admin, err := net.Listen("tcp", opts.adminAddr)
	if err != nil {
		return fmt.Errorf("-admin-addr: %w", err)
	}

	specializer, err := loader.New(loader.Config{Source: source})
	if err != nil {
		return err
	}
	var replicas backend.Peers
	if opts.peersAddr != "" {
		if replicas, err = peers.New(peers.Config{Listen: opts.peersAddr}); err != nil {
			return fmt.Errorf("-peers-addr: %w", err)
		}
	}
	var collector metrics.Collector
	manager, err := poolmgr.New(ctx, poolmgr.Config{
		Backend:            pods,
		Specializer:        specializer,
		Environments:       environments,
		Scope:              opts.scope,
		Handover:           opts.handover,
		Peers:              replicas,
		IdleTimeout:        opts.idleTimeout,
		ReapInterval:       min(opts.idleTimeout/3, time.Minute),
		MaxFunctionTimeout: opts.maxFunctionTimeout,
		HeartbeatTimeout:   opts.heartbeatTimeout,
		Logger:             log,
		OnEvent: func(event poolmgr.Event) {
			collector.OnEvent(event)
			if e, ok := event.(poolmgr.Specialization); ok && e.ColdStart && e.Err == nil {
				log.Info("cold start", "function", e.Function, "version", e.Version, "pod", e.Pod,
					"took", e.Total.Round(10*time.Microsecond), "waited", e.Wait.Round(10*time.Microsecond))
			}
		},
	})
	if err != nil {
		return err
	}
	collector.SetManager(manager)

	printWelcome(public.Addr(), admin.Addr(), opts.functions, names)
	adminServer := newServer(adminHandler(ctx, manager, &collector))
	go func() { _ = adminServer.Serve(admin) }()
	defer adminServer.Close()
	// The server stops first, so that no request meets a closed Manager.
	err = serve(ctx, public, &proxy.Handler{Manager: manager, Route: functions.route, Logger: log, OnResult: collector.OnResult}, opts)

	closing, cancel := context.WithTimeout(context.Background(), opts.maxFunctionTimeout+30*time.Second)
	defer cancel()
	return errors.Join(err, manager.Close(closing))
}

func printWelcome(public, admin net.Addr, dir string, names []string) {
	fmt.Printf("Serving the functions in %s at http://%s\n", dir, public)
	fmt.Printf("Serving /metrics, /healthz and /stats at http://%s\n\nTry:\n", admin)
	for _, name := range names {
		fmt.Printf("  curl http://%s/%s\n", public, name)
	}
	fmt.Printf("  curl http://%s/stats\n\nAdd or edit a file, and call it again. Ctrl-C stops.\n", admin)
}
