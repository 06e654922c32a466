package main

import (
	"context"
	"log"
	"slices"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"
)

const (
	firstNode = "node" // it has the control plane and the routers, so it is never cut off or lost
	// cutSeconds is longer than detectTime, and too short for Kubernetes to notice.
	cutSeconds = 15
)

var nodes = []string{firstNode, "worker-1", "worker-2"}

// drainNode drains a node on which requests are running. The ledger is not told, so none may fail.
func (s *soak) drainNode(ctx context.Context) error {
	pods, err := s.cluster.livePods(ctx, isSlow)
	if err != nil {
		return err
	}
	return s.drain(ctx, pick(s.random, pods).Spec.NodeName)
}

func (s *soak) drain(ctx context.Context, node string) error {
	log.Printf("draining %s", node)
	if err := s.cluster.run(ctx, "exec", "kubectl", "cordon", node); err != nil {
		return err
	}
	// A pod that is warm now may become a session's before its turn.
	pods, err := s.cluster.podsOn(ctx, node)
	if err != nil {
		return err
	}
	s.ledger.doom(pods...)
	if err := s.cluster.run(ctx, "exec", "kubectl", "drain", node, "--delete-emptydir-data",
		"--pod-selector="+instanceLabel, "--timeout=90s"); err != nil {
		return err
	}
	return s.cluster.run(ctx, "exec", "kubectl", "uncordon", node)
}

// cutNode drops a worker's packets for a while. Its sessions must survive.
func (s *soak) cutNode(ctx context.Context) error {
	return s.silence(ctx, func(string, []corev1.Pod) error { return nil }, "cut", strconv.Itoa(cutSeconds))
}

// loseNode powers a worker off, and once the routers have done without it, replaces it as a cloud would.
func (s *soak) loseNode(ctx context.Context) error {
	return s.silence(ctx, func(node string, pods []corev1.Pod) error {
		s.ledger.doom(pods...)
		if err := s.cluster.worker(ctx, "remove", node); err != nil {
			return err
		}
		return s.cluster.worker(ctx, "add", node)
	}, "off")
}

// silence cuts off or powers off a worker that is serving. It waits for all but the sessions to
// recover, calls mend, and waits until the node is back at work.
func (s *soak) silence(ctx context.Context, mend func(node string, pods []corev1.Pod) error, how string, args ...string) error {
	node, err := s.servingWorker(ctx)
	if err != nil {
		return err
	}
	log.Printf("%s: %s", node, how)
	from := time.Now()
	if err := s.cluster.worker(ctx, how, node, args...); err != nil {
		return err
	}
	silent := time.Now()
	// The list is whole, since a pod cannot go while its kubelet is out of reach.
	pods, err := s.cluster.podsOn(ctx, node)
	if err != nil {
		return err
	}
	defer func() {
		for _, pod := range pods {
			f := fault{kind: nodeSilent, function: functionOf(pod), from: from, to: silent}
			if isSession(f.function) { // it has no other pod to go to
				f.to = time.Now()
			}
			s.ledger.addFault(f)
		}
	}()
	if err := s.settle(ctx, func(function string) bool { return !isSession(function) }); err != nil {
		return err
	}
	if err := mend(node, pods); err != nil {
		return err
	}
	return s.cluster.awaitPodsStart(ctx, node)
}

// servingWorker picks a worker that has a steady function's pod. If none has, it moves them there.
func (s *soak) servingWorker(ctx context.Context) (string, error) {
	pods, err := s.cluster.livePods(ctx, isSteady)
	if err != nil {
		return "", err
	}
	if pods = slices.DeleteFunc(pods, func(pod corev1.Pod) bool { return pod.Spec.NodeName == firstNode }); len(pods) > 0 {
		return pick(s.random, pods).Spec.NodeName, nil
	}
	if err := s.drain(ctx, firstNode); err != nil {
		return "", err
	}
	return s.servingWorker(ctx)
}
