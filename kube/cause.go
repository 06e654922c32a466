package kube

import (
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/poolmgr/poolmgr/backend"
)

// causeByReason has the reasons that Kubernetes gives in a pod's status and in its DisruptionTarget condition.
var causeByReason = map[string]backend.CauseKind{
	"Evicted":               backend.Disrupted, // by its kubelet, for want of memory or disk
	"Preempting":            backend.Disrupted, // by its kubelet, for a critical pod
	"TerminationByKubelet":  backend.Disrupted,
	"EvictionByEvictionAPI": backend.Disrupted,
	"PreemptionByScheduler": backend.Disrupted,

	"Terminated":             backend.NodeLost, // in a node's graceful shutdown
	"NodeShutdown":           backend.NodeLost,
	"NodeLost":               backend.NodeLost,
	"DeletionByTaintManager": backend.NodeLost,
	"DeletionByPodGC":        backend.NodeLost,

	"DeadlineExceeded": backend.EndOfLife,
}

// causeOf is for a pod that is Failed or Deleting. What befalls a pod ends its containers too, so
// an exit is the last explanation.
func causeOf(pod *corev1.Pod) backend.Cause {
	var first *corev1.ContainerStateTerminated
	for _, end := range endedContainers(pod) {
		if end != nil && end.Reason == "OOMKilled" {
			return backend.Cause{Kind: backend.OutOfMemory}
		}
		if first == nil {
			first = end
		}
	}
	reasons := []string{pod.Status.Reason}
	if c := condition(pod, corev1.DisruptionTarget); c.Status == corev1.ConditionTrue {
		reasons = append(reasons, c.Reason)
	}
	if i := slices.IndexFunc(reasons, func(reason string) bool { return causeByReason[reason] != "" }); i >= 0 {
		return backend.Cause{Kind: causeByReason[reasons[i]]}
	}
	switch {
	case first == nil || pod.DeletionTimestamp != nil || first.Reason == "ContainerStatusUnknown": // whose code is made up
		return backend.Cause{}
	case pastDeadline(pod, first.FinishedAt.Time):
		return backend.Cause{Kind: backend.EndOfLife}
	}
	return backend.Cause{Kind: backend.Exited, ExitCode: int(first.ExitCode)}
}

// pastDeadline is needed because a kubelet gives its reason only once all containers have ended.
func pastDeadline(pod *corev1.Pod, at time.Time) bool {
	seconds, start := pod.Spec.ActiveDeadlineSeconds, pod.Status.StartTime
	return seconds != nil && start != nil && at.Unix()-start.Unix() >= *seconds
}
