//go:build unix

package e2e_test

import (
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/sync/errgroup"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/internal/e2e"
	"github.com/poolmgr/poolmgr/kube"
)

// These tests disturb the whole cluster, so they run one at a time, before the parallel ones.

func TestTwoInstancesServeThroughAnOutageAndNeitherTakesTheOtherForDead(t *testing.T) {
	const outage = heartbeatTimeout + 3*time.Second
	ns := alone(t)
	routers := []settled{settle(t, ns), settle(t, ns)}
	ids, pods := instances(ns), living(ns)
	serveUntil := func(what string, done func() bool) {
		t.Helper()
		e2e.Wait(t, what, func() bool {
			for _, r := range routers {
				if got := call(t, r.Router, "/one"); got != r.serving {
					t.Fatalf("pod %s answered, want %s", got, r.serving)
				}
			}
			return done()
		})
	}
	troubled := func() (n int) {
		for _, r := range routers {
			n += min(len(r.Stats().BackendError), 1)
		}
		return n
	}
	for _, fault := range []string{"freeze", "kill"} {
		e2e.Cluster(t, fault, "kube-apiserver", fmt.Sprint(outage.Seconds()))
		serveUntil("both to notice the "+fault, func() bool { return troubled() == 2 })
		serveUntil("both to recover", func() bool { return troubled() == 0 })
		recovered := time.Now()
		serveUntil("a mistake to show", func() bool { return time.Since(recovered) > heartbeatTimeout+time.Second })
		if diff := cmp.Diff([][]string{ids, pods}, [][]string{instances(ns, "false"), living(ns)}); diff != "" {
			t.Fatalf("the live instances and their pods after the %s (-before +after):\n%s", fault, diff)
		}
	}
	e2e.Cluster(t, "kill", "coredns", "1") // or it would lag into the next tests
	for _, r := range routers {
		call(t, r.Router, "/two")
		waitWarm(t, r, 3)
	}
}

func TestANodeDrainsWithoutForceAndTheFunctionComesBack(t *testing.T) {
	ns := alone(t)
	scope := unique("drain")
	h := newHost(t, poolmgr.Config{Backend: newBackend(t, ns, false), Scope: scope, Environments: pool(kube.WithLoader(tiny(), e2e.LoaderImage), 1)})
	old := h.call("f")
	waitWarm(t, h, 1)
	pod, _ := findPod(ns, old.Name)
	before := living(ns)

	uncordon := func() { ns.Kubectl("uncordon", pod.Spec.NodeName) }
	defer uncordon()
	out := ns.Kubectl("drain", pod.Spec.NodeName, "--delete-emptydir-data", "--pod-selector", "poolmgr.dev/scope="+scope)
	for _, name := range before {
		if !strings.Contains(out, "pod/"+name+" evicted") {
			t.Errorf("pod %s was not evicted:\n%s", name, out)
		}
	}
	uncordon()
	waitWarm(t, h, 1)
	if h.call("f").Name == old.Name {
		t.Error("the evicted pod is still in use")
	}
}

func TestColdStartsDoNotQueueBehindAHundredDeletes(t *testing.T) {
	const idle, cold = 100, 5
	ns := alone(t)
	reaping, served := make(chan struct{}), make(chan struct{})
	began := sync.OnceFunc(func() { close(reaping) })
	h := newHost(t, poolmgr.Config{
		Environments: pool(tiny(), cold), IdleTimeout: time.Second, ReapInterval: time.Second,
		Backend: tappedBackend(t, ns, func(r *http.Request) error {
			if r.Method == http.MethodDelete {
				began()
				select { // so a cold start that waited for a delete would never end
				case <-served:
				case <-r.Context().Done():
				}
			}
			return r.Context().Err()
		}),
	})
	hold := func(prefix string, n int) (release func()) {
		leases := make([]*poolmgr.Lease, n)
		release = func() {
			for _, lease := range leases {
				lease.Release()
			}
		}
		t.Cleanup(release)
		var all errgroup.Group
		for i := range leases {
			all.Go(func() (err error) {
				leases[i], err = h.Acquire(patient(t), function(fmt.Sprint(prefix, i)))
				return err
			})
		}
		must(t, all.Wait())
		return release
	}
	release := hold("idle", idle)
	waitWarm(t, h, cold)
	release()
	<-reaping
	hold("cold", cold)
	close(served)
	e2e.Wait(t, "the idle pods to go", func() bool { return len(ns.Pods("poolmgr.dev/state=serving")) == cold })
}
