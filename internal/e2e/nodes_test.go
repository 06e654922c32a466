//go:build unix

package e2e_test

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/internal/e2e"
	"github.com/poolmgr/poolmgr/kube"
	"github.com/poolmgr/poolmgr/peers"
	"github.com/poolmgr/poolmgr/proxy"
)

// A service is some replicas in the test's own process, each behind package proxy. Functions whose
// names begin with "session" are Stateful.
type service struct {
	*testing.T
	ns        *e2e.Namespace
	hosts     []*host
	addresses []string
}

func newService(t *testing.T, ns *e2e.Namespace, replicas int, environments []poolmgr.Environment) *service {
	s := &service{T: t, ns: ns}
	for range replicas {
		cfg := poolmgr.Config{Backend: newBackend(t, ns, false), Environments: environments, ReapInterval: 5 * time.Second}
		if replicas > 1 {
			var err error
			cfg.Peers, err = peers.New(peers.Config{Listen: "127.0.0.1:0"})
			must(t, err)
		}
		h := newHost(t, cfg)
		server := httptest.NewServer(&proxy.Handler{Manager: h, Route: func(r *http.Request) (proxy.Target, error) {
			fn := function(r.URL.Path[1:])
			if strings.HasPrefix(fn.Name, "session") {
				fn.Mode, fn.IdleTimeout = poolmgr.Stateful, time.Hour
			} else if strings.HasPrefix(fn.Name, "new") {
				fn.IdleTimeout = time.Second
			}
			return proxy.Target{Function: fn}, nil
		}})
		t.Cleanup(server.Close)
		s.hosts, s.addresses = append(s.hosts, h), append(s.addresses, server.Listener.Addr().String())
	}
	e2e.Wait(t, "the shards to spread", func() bool {
		return replicas == 1 || !slices.ContainsFunc(s.hosts, func(h *host) bool { return h.Stats().Shards < 64/replicas })
	})
	return s
}

func (s *service) pod(function string) string {
	s.Helper()
	r, err := ask(s.addresses[0], function, 0)
	must(s, err)
	return r.Pod
}

func (s *service) nodeOf(pod string) string {
	found, _ := findPod(s.ns, pod)
	return found.Spec.NodeName
}

// loadedOn is the node of the first pod that loaded a function, while that pod exists.
func (s *service) loadedOn(function string) string {
	for _, h := range s.hosts {
		for _, e := range events[poolmgr.Specialization](h) {
			if e.Function == function && e.Err == nil {
				return s.nodeOf(e.Pod)
			}
		}
	}
	return ""
}

// begin starts a request of 8 s through each replica, and returns once all are running.
func (s *service) begin(function string) (finish func()) {
	before, err := ask(s.addresses[0], function, 0)
	must(s, err)
	var wg sync.WaitGroup
	for _, address := range s.addresses {
		wg.Go(func() {
			if r, err := ask(address, function, 8*time.Second); err != nil || r.Pod != before.Pod {
				s.Errorf("the long request was answered by %q, not %s: %v", r.Pod, before.Pod, err)
			}
		})
	}
	s.Cleanup(wg.Wait)
	e2e.Wait(s, "the pod to have the long requests", func() bool {
		r, err := ask(s.addresses[0], function, 0)
		must(s, err)
		before.Count++
		return r.Count >= before.Count+len(s.addresses)
	})
	return wg.Wait
}

// The tiny runtime ends at once on SIGTERM, so only the hold keeps these requests alive.
func TestAnEvictedPodFinishesItsRequestsAndThenGoes(t *testing.T) {
	e2e.Need(t, "POOLMGR_E2E_KUBECONFIG")
	t.Parallel()
	for _, replicas := range []int{1, 2} {
		t.Run(fmt.Sprint(replicas, " replicas"), func(t *testing.T) {
			s := newService(t, parallel(t), replicas, pool(kube.WithLoader(tiny(), e2e.LoaderImage), -1))
			old, finish := s.pod("f"), s.begin("f")
			must(t, tryEvict(s.ns, old))
			e2e.Wait(t, "requests to go elsewhere", func() bool { return s.pod("f") != old })
			finish()
			waitGone(t, s.ns, old) // in much less than its grace of five minutes
		})
	}
}

func TestAnEvictedPodFinishesARequestAfterLookupThoughItsHomeCloses(t *testing.T) {
	e2e.Need(t, "POOLMGR_E2E_KUBECONFIG")
	t.Parallel()
	for name, fromHome := range map[string]int{"looked up at home": 0, "looked up by a borrower": 1} {
		t.Run(name, func(t *testing.T) {
			s := newService(t, parallel(t), 2, pool(kube.WithLoader(tiny(), e2e.LoaderImage), -1))
			pod := s.pod("f")
			home := slices.IndexFunc(s.hosts, func(h *host) bool { return len(h.Stats().Functions) > 0 })
			user := s.hosts[(home+fromHome)%2]
			address, err := user.Lookup(patient(t), function("f"))
			must(t, err)
			must(t, tryEvict(s.ns, pod))
			e2e.Wait(t, "the eviction to be seen", func() bool { return !user.Touch(function("f"), address) })
			closed := make(chan error, 1)
			go func() { closed <- s.hosts[home].Close(patient(t)) }()
			if _, err := e2e.Get(address, "/?sleep=6s"); err != nil {
				t.Errorf("the request was cut: %v", err)
			} else {
				must(t, forceDelete(s.ns, pod)) // or it is held for five minutes
			}
			must(t, <-closed)
		})
	}
}

func TestAnIdleEvictedPodGoesThoughItsRuntimeIgnoresSIGTERM(t *testing.T) {
	s := newService(t, parallel(t), 1, pool(tiny("-ignore-sigterm"), -1))
	idle := s.pod("f")
	must(t, tryEvict(s.ns, idle))
	waitGone(t, s.ns, idle) // in much less than its grace
}

// An outcome is one call of a load.
type outcome struct {
	function     string
	node         string // of a new function whose call failed
	began, ended time.Time
	err          error
}

// during calls each function through each replica, and a new one every 2 s, from before an event
// until it is over. It logs the trouble, and returns the calls that failed.
func (s *service) during(functions []string, event func()) (failed []outcome, at time.Time) {
	var (
		mu       sync.Mutex
		outcomes []outcome
		wg       sync.WaitGroup
	)
	ctx, cancel := context.WithCancel(s.Context())
	call := func(address, function string) {
		o := outcome{function: function, began: time.Now()}
		_, o.err = ask(address, function, 20*time.Millisecond)
		o.ended = time.Now()
		if o.err != nil && !slices.Contains(functions, function) {
			o.node = s.loadedOn(function)
		}
		mu.Lock()
		defer mu.Unlock()
		outcomes = append(outcomes, o)
	}
	for _, address := range s.addresses {
		for _, function := range functions {
			wg.Go(func() {
				for ; ctx.Err() == nil; time.Sleep(200 * time.Millisecond) {
					call(address, function)
				}
			})
		}
	}
	wg.Go(func() {
		for i := 0; ctx.Err() == nil; i++ {
			wg.Go(func() { call(s.addresses[i%len(s.addresses)], unique("new")) })
			time.Sleep(2 * time.Second)
		}
	})
	func() {
		defer wg.Wait()
		defer cancel()
		time.Sleep(2 * time.Second)
		at = time.Now()
		event()
	}()

	trouble, failures := map[bool]time.Duration{}, map[bool]int{}
	for _, o := range outcomes {
		session := strings.HasPrefix(o.function, "session")
		if o.err != nil {
			failed = append(failed, o)
			failures[session]++
		}
		if o.err != nil || o.ended.Sub(o.began) > time.Second {
			trouble[session] = max(trouble[session], o.ended.Sub(at).Round(100*time.Millisecond))
		}
	}
	s.Logf("of %d calls, %d failed for Shared functions and %d for sessions; the last to fail or take over 1 s ended after %v and %v",
		len(outcomes), failures[false], failures[true], trouble[false], trouble[true])
	return failed, at
}

// silentNodes is what the replicas say between them.
func (s *service) silentNodes() (nodes []string) {
	for _, h := range s.hosts {
		nodes = append(nodes, h.Stats().SilentNodes...)
	}
	return nodes
}

// A scene is a service with a session and a Shared function on each of three nodes.
type scene struct {
	*service
	functions []string
	pods      map[string]string // by function, at the start
	nodes     map[string]string // the same
}

func newScene(t *testing.T, replicas int) *scene {
	environments := []poolmgr.Environment{{Name: "tiny", Template: kube.WithLoader(tiny(), e2e.LoaderImage), Eager: true}}
	s := &scene{service: newService(t, alone(t), replicas, environments), pods: map[string]string{}, nodes: map[string]string{}}
	for _, kind := range []string{"session", "shared"} {
		for covered := map[string]bool{}; len(covered) < 3; {
			name := unique(kind)
			pod := s.pod(name)
			if node := s.nodeOf(pod); covered[node] {
				s.hosts[0].Evict(name)
			} else {
				covered[node], s.pods[name], s.nodes[name], s.functions = true, pod, node, append(s.functions, name)
			}
			if len(events[poolmgr.Specialization](s.hosts[0])) > 40 {
				t.Fatalf("pods do not spread: only %v have one", covered)
			}
		}
	}
	for _, h := range s.hosts {
		waitWarm(t, h, 3)
	}
	return s
}

// wantOnlyWritten allows a call to fail only if its function had a pod on one of the nodes, and
// it is a session's or could have been written to a connection that was open.
func (s *scene) wantOnlyWritten(failed []outcome, silentFrom time.Time, nodes ...string) {
	for _, o := range failed {
		written := o.began.Before(silentFrom.Add(2 * time.Second)) // no connection is idle for over a second
		if !slices.Contains(nodes, cmp.Or(s.nodes[o.function], o.node)) || !written && !strings.HasPrefix(o.function, "session") {
			s.Errorf("a call that began %v after the silence failed: %v", o.began.Sub(silentFrom), o.err)
		}
	}
}

// wantKept checks that the functions whose names begin so have the pods that they had.
func (s *scene) wantKept(prefix string) {
	for function, pod := range s.pods {
		if strings.HasPrefix(function, prefix) && s.pod(function) != pod {
			s.Errorf("%s, on %s, has lost its pod", function, s.nodes[function])
		}
	}
}

func (s *scene) on(node, kind string) string {
	return s.functions[slices.IndexFunc(s.functions, func(f string) bool { return s.nodes[f] == node && strings.HasPrefix(f, kind) })]
}

func (s *scene) wantNone(failed []outcome, _ time.Time) {
	for _, o := range failed {
		s.Errorf("a call failed: %v", o.err)
	}
}

func TestSlowNodes(t *testing.T) {
	admin := alone(t)
	for _, worker := range []string{"1", "2"} {
		e2e.Cluster(t, "worker", "add", worker)
		t.Cleanup(func() { e2e.Cluster(t, "worker", "remove", worker) })
	}

	t.Run("a drain cuts nothing", func(t *testing.T) {
		s := newScene(t, 3)
		defer admin.Kubectl("uncordon", "worker-1")
		s.wantNone(s.during(s.functions, func() {
			finish := s.begin(s.on("worker-1", "shared"))
			began := time.Now()
			admin.Kubectl("drain", "worker-1", "--delete-emptydir-data")
			t.Logf("the drain took %v", time.Since(began).Round(100*time.Millisecond))
			finish()
		}))
	})

	t.Run("a node that is cut off keeps its sessions and is trusted again", func(t *testing.T) {
		s := newScene(t, 3)
		var cut time.Time
		failed, _ := s.during(s.functions, func() {
			e2e.Cluster(t, "worker", "cut", "1", "30")
			cut = time.Now()
			e2e.Wait(t, "every replica to suspect it", func() bool { return slices.Equal(s.silentNodes(), []string{"worker-1", "worker-1", "worker-1"}) })
			e2e.Wait(t, "that to end", func() bool { return len(s.silentNodes()) == 0 })
			t.Logf("it was trusted again %v after the cut began", time.Since(cut).Round(100*time.Millisecond))
		})
		s.wantOnlyWritten(failed, cut, "worker-1")
		s.wantKept("session")
	})

	t.Run("a host that is cut off from every other node blames none", func(t *testing.T) {
		s := newScene(t, 1)
		s.during(s.functions, func() {
			var both sync.WaitGroup
			for _, worker := range []string{"1", "2"} {
				both.Go(func() { e2e.Cluster(t, "worker", "cut", worker, "30") })
			}
			both.Wait()
			for began := time.Now(); time.Since(began) < 30*time.Second; time.Sleep(200 * time.Millisecond) {
				if nodes := s.silentNodes(); len(nodes) > 0 {
					t.Fatalf("it blames %v", nodes)
				}
			}
		})
		s.wantKept("")
	})

	t.Run("pods serve while their kubelet is away", func(t *testing.T) {
		s := newScene(t, 3)
		ready := func(want string) func() bool {
			return func() bool {
				time.Sleep(time.Second) // kubectl is costly to start
				return s.ns.Kubectl("get", "pod", s.pods[s.on("node", "session")], `--output=jsonpath={.status.conditions[?(@.type=="Ready")].status}`) == want
			}
		}
		shared := s.on("node", "shared")
		failed, _ := s.during(s.functions, func() {
			e2e.Cluster(t, "kill", "kubelet", "75")
			e2e.Wait(t, "Kubernetes to mark the session's pod unready", ready("False"))
			e2e.Wait(t, "the Shared pod to be replaced", func() bool { return s.pod(shared) != s.pods[shared] })
			e2e.Wait(t, "the kubelet to be back", ready("True"))
		})
		s.wantNone(failed, time.Time{})
		s.wantKept("session")
	})

	t.Run("a node that loses power is found before Kubernetes finds it", func(t *testing.T) {
		s := newScene(t, 3)
		var off time.Time
		failed, at := s.during(s.functions, func() {
			began := time.Now()
			e2e.Cluster(t, "worker", "off", "2")
			off = time.Now()
			e2e.Wait(t, "every replica to suspect it", func() bool { return len(s.silentNodes()) == 3 })
			t.Logf("every replica suspected it after %v", time.Since(began).Round(100*time.Millisecond))
			time.Sleep(15 * time.Second) // for new functions to meet it
			for _, pod := range s.ns.Pods() {
				if pod.Spec.NodeName == "worker-2" && pod.DeletionTimestamp == nil && pod.Name != s.pods[s.on("worker-2", "session")] {
					t.Errorf("pod %s is still on the dead node", pod.Name)
				}
			}
		})
		s.wantOnlyWritten(failed, off, "worker-2")
		for _, o := range failed {
			if took := o.ended.Sub(o.began); took > 30*time.Second {
				t.Errorf("a call that began %v after the loss hung for %v", o.began.Sub(at), took)
			}
		}
	})
}
