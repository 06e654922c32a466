package e2e

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/poolmgr/poolmgr"
)

// A Router is a process of examples/router.
type Router struct {
	// Address serves the functions, and Admin serves /stats and /metrics.
	Address, Admin string
	// Process is for signals.
	Process *os.Process

	t     testing.TB
	ended chan struct{}
	err   error // once ended
}

// StartRouter starts this release's router for the functions in a folder, with its pods in the namespace.
func (ns *Namespace) StartRouter(functions string, flags ...string) *Router {
	ns.t.Helper()
	return ns.StartRouterFrom(exec.Command(Need(ns.t, "POOLMGR_E2E_ROUTER")), functions, flags...)
}

// StartRouterFrom adds to a router's arguments and variables, starts it, and returns once it serves.
// It is killed when the test ends, and its output is logged if the test failed.
func (ns *Namespace) StartRouterFrom(cmd *exec.Cmd, functions string, flags ...string) *Router {
	t := ns.t
	t.Helper()
	cmd.Args = append(cmd.Args, "-backend=kube", "-namespace="+ns.Name, "-functions="+functions, "-addr=127.0.0.1:0", "-admin-addr=127.0.0.1:0")
	cmd.Args = append(cmd.Args, flags...)
	log, err := os.Create(filepath.Join(t.TempDir(), "router.log"))
	ns.must(err)
	defer log.Close()
	output := func() string {
		text, _ := os.ReadFile(log.Name())
		return string(text)
	}
	// Nothing listens at that proxy, so a call to a pod that went through it would fail.
	cmd.Env, cmd.Stdout, cmd.Stderr = append(cmd.Env, "KUBECONFIG="+ns.Kubeconfig, "HTTP_PROXY=http://127.0.0.1:1"), log, log
	ns.must(cmd.Start())
	r := &Router{Process: cmd.Process, t: t, ended: make(chan struct{})}
	go func() {
		defer close(r.ended)
		r.err = cmd.Wait()
	}()
	t.Cleanup(func() {
		_ = r.Stop(os.Kill)
		if t.Failed() {
			t.Logf("router %d said:\n%s", r.Process.Pid, output())
		}
	})
	announced := regexp.MustCompile(`(?s)at http://(\S+)\n.*?at http://(\S+)\n`)
	Wait(t, "the router to serve", func() bool {
		select {
		case <-r.ended:
			t.Fatalf("the router ended: %v", r.err)
		default:
		}
		if found := announced.FindStringSubmatch(output()); found != nil {
			r.Address, r.Admin = found[1], found[2]
		}
		return r.Address != ""
	})
	return r
}

// Stop sends a signal, and returns how the process ended.
func (r *Router) Stop(signal os.Signal) error {
	_ = r.Process.Signal(signal) // it may have ended already
	<-r.ended
	return r.err
}

// Stats returns the router's statistics.
func (r *Router) Stats() (stats poolmgr.Stats) {
	r.t.Helper()
	text, err := Get(r.Admin, "/stats")
	if err == nil {
		err = json.Unmarshal([]byte(text), &stats)
	}
	if err != nil {
		r.t.Fatal(err)
	}
	return stats
}
