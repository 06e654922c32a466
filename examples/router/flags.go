package main

import (
	"cmp"
	"flag"
	"fmt"
	"os"
	"time"
)

type options struct {
	addr, adminAddr, functions, backend, scope string
	peersAddr                                  string
	handover                                   bool

	idleTimeout, maxFunctionTimeout, heartbeatTimeout, shutdownDelay time.Duration

	namespace, pythonImage, nodeImage, shellImage, loaderImage string
	pythonTemplate, nodeTemplate, shellTemplate                string
	services                                                   bool
}

func parseFlags() options {
	const defaultMaxFunctionTimeout = 5 * time.Minute
	var o options
	flag.StringVar(&o.addr, "addr", "127.0.0.1:8080", "`address` for the functions")
	flag.StringVar(&o.adminAddr, "admin-addr", "127.0.0.1:0", "`address` for /metrics, /healthz and /stats; port 0 is any free one")
	flag.StringVar(&o.functions, "functions", "examples/functions", "`folder` whose .sh, .py, .js, .mjs and .cjs files are the functions")
	flag.StringVar(&o.backend, "backend", "local", "where functions run: local or kube")
	flag.StringVar(&o.scope, "scope", "default", "`name` of this installation")
	flag.BoolVar(&o.handover, "handover", false, "leave pods for the next router, and adopt those that others left")
	flag.StringVar(&o.peersAddr, "peers-addr", "", "`address` for the other replicas, such as :8082; with it, they act as one router")

	flag.DurationVar(&o.idleTimeout, "idle-timeout", 3*time.Minute, "how long an unused function keeps its pod")
	flag.DurationVar(&o.maxFunctionTimeout, "max-function-timeout", defaultMaxFunctionTimeout, "the longest that a request may take")
	flag.DurationVar(&o.heartbeatTimeout, "heartbeat-timeout", 15*time.Second, "the silence after which other routers take this one for dead")
	flag.DurationVar(&o.shutdownDelay, "shutdown-delay", 0, "how long to go on accepting requests after a signal, while a load balancer catches up")

	flag.StringVar(&o.namespace, "namespace", "", "kube: the pods' `namespace` (default: the router's own, or its kubeconfig's)")
	flag.BoolVar(&o.services, "services", false, "kube: give each pod a Service")
	flag.StringVar(&o.pythonImage, "python-image", "localhost/poolmgr-python:1", "kube: `image` that runs .py files; empty for none")
	flag.StringVar(&o.nodeImage, "node-image", "", "kube: `image` that runs .js, .mjs and .cjs files (default: none)")
	flag.StringVar(&o.shellImage, "shell-image", "localhost/poolmgr-router:1", "kube: `image` that runs .sh files, which is the router's own; empty for none")
	flag.StringVar(&o.loaderImage, "loader-image", "localhost/poolmgr-loader:1", "kube: `image` of the loader sidecar")
	flag.StringVar(&o.pythonTemplate, "python-template", "", "kube: YAML `file` with the template of Python's pods; an image in it replaces -python-image")
	flag.StringVar(&o.nodeTemplate, "node-template", "", "kube: the same `file` for Node's pods")
	flag.StringVar(&o.shellTemplate, "shell-template", "", "kube: the same `file` for the shell's pods")

	flag.Parse()
	if flag.NArg() > 0 {
		fmt.Fprintf(os.Stderr, "unexpected argument %q\n", flag.Arg(0))
		flag.Usage()
		os.Exit(2)
	}
	o.maxFunctionTimeout = cmp.Or(o.maxFunctionTimeout, defaultMaxFunctionTimeout)
	return o
}
