package kube

import (
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/poolmgr/poolmgr/backend"
)

func TestACauseIsTheBestExplanation(t *testing.T) {
	type change = func(*corev1.Pod)
	start := metav1.Now()
	ends := func(container int, code int32, reason string) change {
		return func(p *corev1.Pod) {
			end := &corev1.ContainerStateTerminated{ExitCode: code, Reason: reason, FinishedAt: metav1.NewTime(start.Add(time.Minute))}
			p.Status.ContainerStatuses[container].State = corev1.ContainerState{Terminated: end}
		}
	}
	fails := func(reason string) change {
		return func(p *corev1.Pod) { p.Status.Phase, p.Status.Reason = corev1.PodFailed, reason }
	}
	target := func(is corev1.ConditionStatus, reason string) change {
		return func(p *corev1.Pod) {
			p.Status.Conditions = append(p.Status.Conditions, corev1.PodCondition{Type: corev1.DisruptionTarget, Status: is, Reason: reason})
		}
	}
	deadline := func(seconds int64) change {
		return func(p *corev1.Pod) { p.Spec.ActiveDeadlineSeconds, p.Status.StartTime = &seconds, &start }
	}
	deleted := func(p *corev1.Pod) { p.DeletionTimestamp = &start }
	const sidecar, runtime, yes = 0, 1, corev1.ConditionTrue
	for name, c := range map[string]struct {
		changes []change
		kind    backend.CauseKind
		code    int
	}{
		"it exits":                     {[]change{ends(runtime, 3, "Error")}, backend.Exited, 3},
		"its sidecar exits":            {[]change{ends(sidecar, 0, "Completed")}, backend.Exited, 0},
		"it is killed":                 {[]change{ends(runtime, 137, "Error")}, backend.Exited, 137},
		"both end, one for memory":     {[]change{ends(sidecar, 0, "Completed"), ends(runtime, 137, "OOMKilled")}, backend.OutOfMemory, 0},
		"it is deleted after that":     {[]change{ends(runtime, 137, "OOMKilled"), deleted}, backend.OutOfMemory, 0},
		"a delete ends it":             {[]change{deleted, ends(runtime, 143, "Error")}, "", 0},
		"its container is mislaid":     {[]change{ends(runtime, 137, "ContainerStatusUnknown")}, "", 0},
		"its kubelet evicts it":        {[]change{ends(runtime, 137, "Error"), fails("Evicted")}, backend.Disrupted, 0},
		"it is preempted":              {[]change{target(yes, "PreemptionByScheduler"), deleted}, backend.Disrupted, 0},
		"an eviction has only begun":   {[]change{target(yes, "EvictionByEvictionAPI")}, "", 0},
		"an eviction was given up":     {[]change{target(corev1.ConditionFalse, "EvictionByEvictionAPI"), deleted}, "", 0},
		"its node shuts down":          {[]change{target(yes, "TerminationByKubelet"), fails("Terminated")}, backend.NodeLost, 0},
		"its node is unreachable":      {[]change{target(yes, "DeletionByTaintManager"), deleted}, backend.NodeLost, 0},
		"its node is deleted":          {[]change{target(yes, "DeletionByPodGC"), fails("")}, backend.NodeLost, 0},
		"its deadline has passed":      {[]change{fails("DeadlineExceeded")}, backend.EndOfLife, 0},
		"its deadline ends a part":     {[]change{deadline(60), ends(runtime, 0, "Completed")}, backend.EndOfLife, 0},
		"it exits before its deadline": {[]change{deadline(61), ends(runtime, 1, "Error")}, backend.Exited, 1},
	} {
		pod := readyPod("10.0.0.1")
		for _, change := range c.changes {
			change(pod)
		}
		if got, want := statusOf(pod).Cause, (backend.Cause{Kind: c.kind, ExitCode: c.code}); got != want {
			t.Errorf("when %s, the cause is %+v, want %+v", name, got, want)
		}
	}
}
