//go:build unix

package e2e_test

import (
	"context"
	"crypto/rand"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/e2e"
	"github.com/poolmgr/poolmgr/kube"
)

// parallel starts a test that harms no other.
func parallel(t *testing.T) *e2e.Namespace {
	t.Helper()
	e2e.Need(t, "POOLMGR_E2E_KUBECONFIG")
	t.Parallel()
	return e2e.NewNamespace(t)
}

// alone starts a test that disturbs the whole cluster, or needs all of it.
func alone(t *testing.T) *e2e.Namespace {
	t.Helper()
	e2e.Need(t, "POOLMGR_E2E_CLUSTER")
	return e2e.NewNamespace(t)
}

// bothWays runs a test with pod IPs and with Services.
func bothWays(t *testing.T, test func(t *testing.T, ns *e2e.Namespace, services bool)) {
	e2e.Need(t, "POOLMGR_E2E_KUBECONFIG")
	t.Parallel()
	t.Run("by pod IP", func(t *testing.T) { test(t, parallel(t), false) })
	t.Run("by Service name", func(t *testing.T) { test(t, parallel(t), true) })
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func patient(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), e2e.Patience)
	t.Cleanup(cancel)
	return ctx
}

func tiny(args ...string) kube.Template {
	return kube.Template{Pod: corev1.PodTemplateSpec{Spec: corev1.PodSpec{
		Containers: []corev1.Container{{Name: "runtime", Image: e2e.TinyImage, Args: args}},
	}}}
}

func newBackend(t testing.TB, ns *e2e.Namespace, services bool) backend.Backend {
	t.Helper()
	b, err := kube.New(kube.Config{REST: ns.REST, Namespace: ns.Name, Services: services})
	must(t, err)
	return b
}

func findPod(ns *e2e.Namespace, name string) (corev1.Pod, bool) {
	pods := ns.Pods("poolmgr.dev/pod=" + name)
	if len(pods) == 0 {
		return corev1.Pod{}, false
	}
	return pods[0], true
}

// living names the pods that match and are not being deleted.
func living(ns *e2e.Namespace, selectors ...string) []string {
	var names []string
	for _, pod := range ns.Pods(selectors...) {
		if pod.DeletionTimestamp == nil {
			names = append(names, pod.Name)
		}
	}
	return names
}

func waitGone(t testing.TB, ns *e2e.Namespace, name string) {
	t.Helper()
	e2e.Wait(t, "pod "+name+" and its Service to go", func() bool {
		_, found := findPod(ns, name)
		return !found && !slices.ContainsFunc(ns.Services(), func(s corev1.Service) bool { return s.Name == name })
	})
}

func forceDelete(ns *e2e.Namespace, name string) error {
	return ns.Do(http.MethodDelete, "pods/"+name, metav1.DeleteOptions{GracePeriodSeconds: new(int64(0))}, nil)
}

// tally counts requests by verb and resource, all but heartbeats.
func tally(requests []e2e.Request) map[string]int {
	counts := map[string]int{}
	for _, r := range requests {
		if r.String() != "patch leases" {
			counts[r.String()]++
		}
	}
	return counts
}

// An instance drives a backend with no Manager.
type instance struct {
	backend.Backend
	t         testing.TB
	heartbeat backend.Heartbeat
}

func newInstance(t testing.TB, b backend.Backend) *instance {
	t.Helper()
	in := &instance{b, t, backend.Heartbeat{Scope: "default", Instance: unique("instance"), Beat: 1}}
	must(t, b.CreateHeartbeat(patient(t), in.heartbeat))
	return in
}

func unique(prefix string) string { return prefix + "-" + strings.ToLower(rand.Text()[:8]) }

func (in *instance) record(function string) backend.Record {
	r := backend.Record{Owner: in.heartbeat.Instance, State: backend.StateWarm, Environment: "tiny", Fingerprint: "f"}
	if function != "" {
		r.State, r.Function = backend.StateServing, function
	}
	return r
}

func (in *instance) tryCreate(name string, template kube.Template) error {
	return in.CreatePod(patient(in.t), backend.CreateRequest{Scope: "default", Name: name, Template: template, Record: in.record("")})
}

func (in *instance) create(template kube.Template) string {
	in.t.Helper()
	return in.createWith(backend.CreateRequest{Template: template})
}

// createWith fills in the request's scope, name and record.
func (in *instance) createWith(req backend.CreateRequest) string {
	in.t.Helper()
	req.Scope, req.Name, req.Record = "default", unique("pod"), in.record("")
	must(in.t, in.CreatePod(patient(in.t), req))
	return req.Name
}

func (in *instance) delete(name string) {
	in.t.Helper()
	must(in.t, in.DeletePod(patient(in.t), backend.DeleteRequest{Scope: "default", Name: name, If: backend.Condition{Owner: in.heartbeat.Instance}}))
}

// claim takes a pod from its owner, who may be the same instance, for a function.
func (in *instance) claim(name string, owner *instance, function string) backend.Status {
	in.t.Helper()
	status, err := in.UpdatePod(patient(in.t), backend.UpdateRequest{
		Scope: "default", Name: name, If: backend.Condition{Owner: owner.heartbeat.Instance}, Record: in.record(function),
	})
	must(in.t, err)
	return status
}

// A view is one call of Watch.
type view struct {
	t     testing.TB
	stop  context.CancelFunc
	ended chan struct{}
	err   error // once ended

	mu      sync.Mutex
	history map[string][]backend.Status
	beats   map[string]backend.Heartbeat
	gone    []string
}

// watch returns once the view has synced. It calls each hook with every status.
func watch(t testing.TB, b backend.Backend, hooks ...func(backend.Status)) *view {
	t.Helper()
	ctx, stop := context.WithCancel(context.Background())
	v := &view{t: t, stop: stop, ended: make(chan struct{}), history: map[string][]backend.Status{}, beats: map[string]backend.Heartbeat{}}
	synced := make(chan struct{})
	go func() {
		defer close(v.ended)
		v.err = b.Watch(ctx, "default", backend.Watcher{
			Pod: func(s backend.Status) {
				for _, hook := range hooks {
					hook(s)
				}
				v.mu.Lock()
				defer v.mu.Unlock()
				v.history[s.Pod.Name] = append(v.history[s.Pod.Name], s)
			},
			Heartbeat: func(h backend.Heartbeat) {
				v.mu.Lock()
				defer v.mu.Unlock()
				v.beats[h.Instance] = h
			},
			PodGone: func(name string) {
				v.mu.Lock()
				defer v.mu.Unlock()
				v.gone = append(v.gone, name)
			},
			HeartbeatGone: func(string) {},
			Synced:        func() { close(synced) },
		})
	}()
	t.Cleanup(func() { stop(); <-v.ended })
	select {
	case <-synced:
	case <-v.ended:
		t.Fatal(v.err)
	}
	return v
}

func (v *view) reports(name string) []backend.Status {
	v.mu.Lock()
	defer v.mu.Unlock()
	return slices.Clone(v.history[name])
}

// await waits until the pod's latest status is in the phase, with a reason that holds the text.
func (v *view) await(name string, phase backend.Phase, text string) (latest backend.Status) {
	v.t.Helper()
	defer func() {
		if v.t.Failed() {
			v.t.Logf("pod %s was last %v: %s", name, latest.Phase, latest.Reason)
		}
	}()
	e2e.Wait(v.t, fmt.Sprintf("pod %s to be %v with %q", name, phase, text), func() bool {
		all := v.reports(name)
		if len(all) > 0 {
			latest = all[len(all)-1]
		}
		return len(all) > 0 && latest.Phase == phase && strings.Contains(latest.Reason, text)
	})
	return latest
}
