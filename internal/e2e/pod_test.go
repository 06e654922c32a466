//go:build unix

package e2e_test

import (
	"context"
	"errors"
	"net/http"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/e2e"
	"github.com/poolmgr/poolmgr/kube"
)

// These tests are about where a pod runs, and what does and does not end it.

func TestASessionOutlivesTheRestartOfAMeshsProxy(t *testing.T) {
	ns := parallel(t)
	template := tiny()
	template.Pod.Spec.InitContainers = []corev1.Container{{
		Name: "mesh", Image: e2e.TinyImage, RestartPolicy: new(corev1.ContainerRestartPolicyAlways),
		Env: []corev1.EnvVar{{Name: "RUNTIME_PORT", Value: "9000"}},
	}}
	h := newHost(t, poolmgr.Config{Backend: newBackend(t, ns, false), Environments: pool(template, -1)})
	session := poolmgr.Function{Name: "session", Environment: "tiny", Mode: poolmgr.Stateful}
	before, err := h.try(session)
	must(t, err)
	mesh := strings.Replace(before.DirectAddress, ":8888", ":9000", 1)
	e2e.Wait(t, "the proxy to listen", func() bool { return e2e.LoadName(mesh, "mesh") == nil })
	_, _ = e2e.Get(mesh, "/?exit=1") // it ends instead of answering
	e2e.Wait(t, "the proxy to restart", func() bool {
		pod, found := findPod(ns, before.Name)
		return !found || pod.Status.InitContainerStatuses[0].RestartCount > 0
	})
	h.call("later") // the Manager hears of this one's pod after the restart
	if after, err := h.try(session); after != before || err != nil {
		t.Errorf("the session had pod %s, and now has %s and %v", before, after, err)
	}
}

func TestAPodKeepsOffTheNodesToAvoid(t *testing.T) {
	ns := parallel(t)
	b := newBackend(t, ns, false)
	in, v := newInstance(t, b), watch(t, b)
	avoiding := func(template kube.Template, nodes ...string) string {
		return in.createWith(backend.CreateRequest{Template: template, Placement: &backend.Placement{Avoid: nodes}})
	}
	name := avoiding(tiny(), "one", "other")
	node := v.await(name, backend.Ready, "").Pod.Node
	if pod, _ := findPod(ns, name); node != pod.Spec.NodeName {
		t.Errorf("the pod is reported on node %q, and is on %q", node, pod.Spec.NodeName)
	}
	named, selected := tiny(), tiny()
	named.Pod.Spec.NodeName = node
	selected.Pod.Spec.Affinity = &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{
		RequiredDuringSchedulingIgnoredDuringExecution: &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{
			{MatchExpressions: []corev1.NodeSelectorRequirement{{Key: "absent", Operator: "Exists"}}},
			{MatchExpressions: []corev1.NodeSelectorRequirement{{Key: corev1.LabelHostname, Operator: "In", Values: []string{node}}}},
		}},
	}}
	for _, template := range []kube.Template{named, selected} {
		v.await(avoiding(template, "one", node), backend.Blocked, "affinity")
	}
}

func tryEvict(ns *e2e.Namespace, name string, dryRun ...string) error {
	return ns.Do(http.MethodPost, "pods/"+name+"/eviction", policyv1.Eviction{
		TypeMeta:   metav1.TypeMeta{APIVersion: "policy/v1", Kind: "Eviction"},
		ObjectMeta: metav1.ObjectMeta{Name: name}, DeleteOptions: &metav1.DeleteOptions{DryRun: dryRun},
	}, nil)
}

func TestAnEvictedPodLivesAsLongAsItIsHeld(t *testing.T) {
	ns := parallel(t)
	b := newBackend(t, ns, false)
	in, v := newInstance(t, b), watch(t, b)
	name := in.createWith(backend.CreateRequest{Template: kube.WithLoader(tiny(), e2e.LoaderImage), MaxFunctionTimeout: time.Hour})
	pod := v.await(name, backend.Ready, "").Pod
	must(t, byName.Specialize(patient(t), pod, function("f")))

	holding, release := context.WithCancel(t.Context())
	held := make(chan error, 1)
	go func() { held <- b.(backend.Nodes).Hold(holding, pod) }()
	must(t, tryEvict(ns, name))
	// This is longer than both the hook's own wait and the grace of a pod that has drained.
	if _, err := e2e.Get(pod.Address, "/?sleep=6s"); err != nil {
		t.Errorf("the request was cut: %v", err)
	}
	if release(); !errors.Is(<-held, context.Canceled) {
		t.Error("the hold ended by itself")
	}
	waitGone(t, ns, name)
}

func TestADeleteShortensTheDefaultGraceAndNotATemplatesOwn(t *testing.T) {
	ns := parallel(t)
	in := newInstance(t, newBackend(t, ns, false))
	for _, c := range []struct {
		own              *int64
		evicted, deleted int64 // with no eviction if that is 0
	}{{nil, 0, 5}, {nil, 65, 0}, {new(int64(30)), 0, 30}, {new(int64(30)), 30, 30}} {
		template := tiny()
		template.Pod.Spec.NodeName = "absent" // so no kubelet ends the grace
		template.Pod.Spec.TerminationGracePeriodSeconds = c.own
		name := in.createWith(backend.CreateRequest{Template: template, MaxFunctionTimeout: time.Minute})
		wantGrace := func(after string, want int64) {
			pod, found := findPod(ns, name)
			if !found || want == 0 {
				if found != (want > 0) {
					t.Errorf("after %s the pod exists: %v", after, found)
				}
				return
			}
			overdue := time.Since(pod.CreationTimestamp.Time).Seconds() >= float64(want) // the API server may then make it 1
			if got := *pod.DeletionGracePeriodSeconds; got != want && (got != 1 || !overdue) {
				t.Errorf("after %s the pod has %d s, want %d", after, got, want)
			}
		}
		if c.evicted > 0 {
			must(t, tryEvict(ns, name))
			wantGrace("an eviction", c.evicted)
		}
		in.delete(name)
		if wantGrace("a delete", c.deleted); c.deleted > 0 {
			must(t, forceDelete(ns, name))
		}
	}
}

func TestOnlyABudgetWithANumberOfPodsToKeepLetsAnEvictionThrough(t *testing.T) {
	ns := parallel(t)
	b := newBackend(t, ns, false)
	in, v := newInstance(t, b), watch(t, b)
	names := []string{in.create(tiny()), in.create(tiny())}
	for _, name := range names {
		v.await(name, backend.Ready, "")
	}
	path := "/apis/policy/v1/namespaces/" + ns.Name + "/poddisruptionbudgets"
	for _, c := range []struct {
		spec   policyv1.PodDisruptionBudgetSpec
		reason string
	}{
		{policyv1.PodDisruptionBudgetSpec{MinAvailable: new(intstr.FromInt32(1))}, policyv1.SufficientPodsReason},
		{policyv1.PodDisruptionBudgetSpec{MinAvailable: new(intstr.FromInt32(2))}, policyv1.InsufficientPodsReason},
		{policyv1.PodDisruptionBudgetSpec{MinAvailable: new(intstr.FromString("1%"))}, policyv1.SyncFailedReason},
		{policyv1.PodDisruptionBudgetSpec{MaxUnavailable: new(intstr.FromInt32(1))}, policyv1.SyncFailedReason},
		{policyv1.PodDisruptionBudgetSpec{MaxUnavailable: new(intstr.FromString("100%"))}, policyv1.SyncFailedReason},
	} {
		c.spec.Selector = &metav1.LabelSelector{MatchLabels: map[string]string{"poolmgr.dev/scope": "default"}}
		must(t, ns.Do(http.MethodPost, path, policyv1.PodDisruptionBudget{ObjectMeta: metav1.ObjectMeta{Name: "budget"}, Spec: c.spec}, nil))
		e2e.Wait(t, "the budget to be "+c.reason, func() bool {
			var budget policyv1.PodDisruptionBudget
			must(t, ns.Do(http.MethodGet, path+"/budget", nil, &budget))
			return len(budget.Status.Conditions) > 0 && budget.Status.Conditions[0].Reason == c.reason
		})
		err := tryEvict(ns, names[0], metav1.DryRunAll)
		if blocked := err != nil && strings.Contains(err.Error(), "disruption budget"); blocked == (c.reason == policyv1.SufficientPodsReason) || !blocked && err != nil {
			t.Errorf("with minAvailable %v and maxUnavailable %v, an eviction gave %v", c.spec.MinAvailable, c.spec.MaxUnavailable, err)
		}
		must(t, ns.Do(http.MethodDelete, path+"/budget", nil, nil))
	}
}
