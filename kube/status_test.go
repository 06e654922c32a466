package kube

import (
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/poolmgr/poolmgr/backend"
)

// The end-to-end tests have the states that a one-node IPv4 cluster can be brought to. These are the rest.

func readyPod(ip string) *corev1.Pod {
	template := WithLoader(plain(), "poolmgr-loader:1")
	template.Port = defaultPort
	pod := new(cluster).newPod(template, backend.CreateRequest{Name: "pod"})
	running := corev1.ContainerState{Running: &corev1.ContainerStateRunning{}}
	pod.Status = corev1.PodStatus{
		Phase:             corev1.PodRunning,
		PodIP:             ip,
		Conditions:        []corev1.PodCondition{{Type: corev1.PodReady, Status: corev1.ConditionTrue}},
		ContainerStatuses: []corev1.ContainerStatus{{Name: "poolmgr-loader", State: running}, {Name: "runtime", State: running}},
	}
	return pod
}

func TestAnIPv6AddressHasBrackets(t *testing.T) {
	p := statusOf(readyPod("fd00::1")).Pod
	want := []string{"[fd00::1]:8888", "[fd00::1]:8888", "[fd00::1]:8889"}
	if diff := cmp.Diff(want, []string{p.Address, p.DirectAddress, p.LoaderAddress}); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}

func TestAPodsPhaseFollowsItsState(t *testing.T) {
	crashed := corev1.ContainerState{Terminated: &corev1.ContainerStateTerminated{ExitCode: 1, Reason: "Error", Message: "password=hunter2"}}
	for name, c := range map[string]struct {
		change func(*corev1.Pod)
		phase  backend.Phase
		reason string
	}{
		"nothing is wrong":  {func(*corev1.Pod) {}, backend.Ready, ""},
		"it has no IP":      {func(p *corev1.Pod) { p.Status.PodIP = "" }, backend.Pending, ""},
		"it is terminating": {func(p *corev1.Pod) { p.DeletionTimestamp = new(metav1.Now()) }, backend.Deleting, ""},
		"its sidecar ended": {
			func(p *corev1.Pod) { p.Status.ContainerStatuses[0].State = crashed },
			backend.Failed, "container poolmgr-loader ended with exit code 1 (Error)",
		},
		"its runtime was killed": {
			func(p *corev1.Pod) {
				p.Status.ContainerStatuses[1].State = corev1.ContainerState{Terminated: &corev1.ContainerStateTerminated{ExitCode: 137, Reason: "Error"}}
			},
			backend.Failed, "container runtime ended with exit code 137 (Error), which may mean that it ran out of memory",
		},
		"its runtime restarted": {
			func(p *corev1.Pod) { p.Status.ContainerStatuses[1].RestartCount = 1 },
			backend.Failed, "container runtime restarted",
		},
		"an init container failed": {
			func(p *corev1.Pod) { withMesh(p, corev1.ContainerStatus{Name: "setup", State: crashed}) },
			backend.Failed, "container setup ended with exit code 1 (Error)",
		},
		"a restartable one ended": {
			func(p *corev1.Pod) { withMesh(p, corev1.ContainerStatus{Name: "mesh", State: crashed}) },
			backend.Ready, "",
		},
		"a restartable one restarted": {
			func(p *corev1.Pod) {
				withMesh(p, corev1.ContainerStatus{Name: "mesh", RestartCount: 1, LastTerminationState: crashed})
			},
			backend.Ready, "",
		},
		"its node evicted it": {
			func(p *corev1.Pod) {
				p.Status.Phase, p.Status.Reason, p.Status.Message = corev1.PodFailed, "Evicted", "The node was low on memory."
				p.Status.ContainerStatuses[1].State = crashed
			},
			backend.Failed, "Evicted: The node was low on memory.",
		},
		"its Service is untried":  {func(p *corev1.Pod) { p.Annotations[keyService] = "pending" }, backend.Pending, ""},
		"its Service is given up": {func(p *corev1.Pod) { p.Annotations[keyService] = "failed: no route" }, backend.Failed, "no route"},
	} {
		pod := readyPod("10.0.0.1")
		c.change(pod)
		if got := statusOf(pod); got.Phase != c.phase || got.Reason != c.reason {
			t.Errorf("when %s, the pod is %v (%q), want %v (%q)", name, got.Phase, got.Reason, c.phase, c.reason)
		}
	}
}

func withMesh(p *corev1.Pod, status corev1.ContainerStatus) {
	p.Spec.InitContainers = []corev1.Container{{Name: "setup"}, {Name: "mesh", RestartPolicy: new(corev1.ContainerRestartPolicyAlways)}}
	p.Status.InitContainerStatuses = []corev1.ContainerStatus{status}
}

func TestOnlyTheNodeControllersUnreadinessIsStale(t *testing.T) {
	const yes, no = corev1.ConditionTrue, corev1.ConditionFalse
	for name, c := range map[string]struct {
		ready, containers corev1.ConditionStatus
		reason            string
		phase             backend.Phase
		stale             bool
	}{
		"all is well":         {yes, yes, "", backend.Ready, false},
		"its kubelet is away": {no, yes, "", backend.Ready, true},
		"its probe fails":     {no, no, "ContainersNotReady", backend.Pending, false},
		"its gate is shut":    {no, yes, "ReadinessGatesNotReady", backend.Pending, false},
	} {
		pod := readyPod("10.0.0.1")
		pod.Status.Conditions = []corev1.PodCondition{
			{Type: corev1.PodReady, Status: c.ready, Reason: c.reason}, {Type: corev1.ContainersReady, Status: c.containers},
		}
		if got := statusOf(pod); got.Phase != c.phase || got.Stale != c.stale {
			t.Errorf("when %s, the pod is %v and stale is %t, want %v and %t", name, got.Phase, got.Stale, c.phase, c.stale)
		}
	}
}
