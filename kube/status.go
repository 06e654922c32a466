package kube

import (
	"cmp"
	"fmt"
	"iter"
	"net"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/poolmgr/poolmgr/backend"
)

// statusOf depends on the object alone, so every instance and every watch agrees about a pod.
func statusOf(pod *corev1.Pod) backend.Status {
	phase, reason := phaseOf(pod)
	if service, ok := pod.Annotations[keyService]; ok && phase < backend.Failed {
		if why, failed := strings.CutPrefix(service, serviceFailed); failed {
			phase, reason = backend.Failed, why
		} else if why, blocked := strings.CutPrefix(service, serviceBlocked); blocked && phase != backend.Blocked {
			phase, reason = backend.Blocked, why
		} else if service != serviceReady && phase == backend.Ready {
			phase = backend.Pending
		}
	}
	status := backend.Status{Pod: addressesOf(pod), Record: decodeRecord(pod), Phase: phase, Reason: reason}
	if phase < backend.Failed {
		status.Stale = isStale(pod)
	} else {
		status.Cause = causeOf(pod)
	}
	return status
}

func addressesOf(pod *corev1.Pod) backend.Pod {
	p := backend.Pod{Name: pod.Name, Node: pod.Spec.NodeName}
	ip, port := pod.Status.PodIP, pod.Annotations[keyPort]
	if ip == "" {
		return p
	}
	p.DirectAddress = net.JoinHostPort(ip, port)
	p.Address = p.DirectAddress
	if _, ok := pod.Annotations[keyService]; ok {
		p.Address = net.JoinHostPort(pod.Name+"."+pod.Namespace+".svc", port)
	}
	if sidecar := findLoader(&pod.Spec); sidecar != nil {
		p.LoaderAddress = net.JoinHostPort(ip, strconv.Itoa(int(loaderPort(sidecar))))
		if i := slices.IndexFunc(sidecar.Env, isToken); i >= 0 {
			p.Token = sidecar.Env[i].Value
		}
	}
	return p
}

// phaseOf is the pod's own health, whatever its Service's.
func phaseOf(pod *corev1.Pod) (backend.Phase, string) {
	status := &pod.Status
	if pod.DeletionTimestamp != nil {
		return backend.Deleting, ""
	}
	// An eviction ends the containers too, and is the better explanation.
	ended := status.Phase == corev1.PodFailed || status.Phase == corev1.PodSucceeded
	if ended && status.Reason != "" {
		return backend.Failed, explain(status.Reason, status.Message)
	}
	if why := endedContainer(pod); why != "" || ended {
		return backend.Failed, cmp.Or(why, "the pod has ended")
	}
	for _, c := range slices.Concat(status.InitContainerStatuses, status.ContainerStatuses) {
		if w := c.State.Waiting; w != nil && w.Reason != "" && w.Reason != "ContainerCreating" && w.Reason != "PodInitializing" {
			return backend.Blocked, "container " + c.Name + ": " + explain(w.Reason, w.Message)
		}
	}
	if c := condition(pod, corev1.PodScheduled); c.Status == corev1.ConditionFalse {
		return backend.Blocked, explain(cmp.Or(c.Reason, corev1.PodReasonUnschedulable), c.Message)
	}
	// With no probe, the kubelet sets Ready in the same write that shows the containers running.
	if status.PodIP != "" && (condition(pod, corev1.PodReady).Status == corev1.ConditionTrue || isStale(pod)) {
		return backend.Ready, ""
	}
	return mountPhase(pod)
}

// isStale reports whether the pod was ready when its kubelet was last heard from. The node controller
// then unsets Ready alone, which a kubelet does only for a readiness gate.
func isStale(pod *corev1.Pod) bool {
	ready := condition(pod, corev1.PodReady)
	return ready.Status == corev1.ConditionFalse && ready.Reason != "ReadinessGatesNotReady" &&
		condition(pod, corev1.ContainersReady).Status == corev1.ConditionTrue
}

func condition(pod *corev1.Pod, kind corev1.PodConditionType) corev1.PodCondition {
	for _, c := range pod.Status.Conditions {
		if c.Type == kind {
			return c
		}
	}
	return corev1.PodCondition{}
}

// isRestartable reports whether an init container is one that the kubelet keeps running beside the
// runtime, such as a mesh's proxy. The function loses nothing when that restarts.
func isRestartable(pod *corev1.Pod, name string) bool {
	return slices.ContainsFunc(pod.Spec.InitContainers, func(c corev1.Container) bool {
		return c.Name == name && c.RestartPolicy != nil && *c.RestartPolicy == corev1.ContainerRestartPolicyAlways
	})
}

// endedContainers yields the name of each container that the pod has lost, and its end. That is nil
// for one that restarted with no trace.
func endedContainers(pod *corev1.Pod) iter.Seq2[string, *corev1.ContainerStateTerminated] {
	return func(yield func(string, *corev1.ContainerStateTerminated) bool) {
		for i, c := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
			end := cmp.Or(c.State.Terminated, c.LastTerminationState.Terminated)
			isInit := i < len(pod.Status.InitContainerStatuses)
			switch {
			case isInit && isRestartable(pod, c.Name):
			case c.RestartCount == 0 && (end == nil || isInit && end.ExitCode == 0):
			case !yield(c.Name, end):
				return
			}
		}
	}
}

// endedContainer says which container ended or restarted and how, if any did.
func endedContainer(pod *corev1.Pod) string {
	for name, end := range endedContainers(pod) {
		if end == nil {
			return "container " + name + " restarted"
		}
		why := fmt.Sprintf("container %s ended with exit code %d (%s)", name, end.ExitCode, cmp.Or(end.Reason, "no reason given"))
		// Any other message is the container's own output, which could hold a secret.
		if end.Reason == "StartError" || end.Reason == "ContainerCannotRun" {
			why = explain(why, end.Message)
		} else if end.ExitCode == 137 && end.Reason == "Error" {
			// The container runtime can miss the kernel's notice. But a function can exit so too.
			why += ", which may mean that it ran out of memory"
		}
		return why
	}
	return ""
}

func explain(reason, message string) string {
	if message == "" {
		return reason
	}
	return fmt.Sprintf("%s: %.1000s", reason, message)
}
