package main

import (
	"context"
	"log"
	"net/http"
	"slices"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const (
	firstNode = "node" // it has the control plane and the routers, so it is never cut off or lost
	spareNode = "worker-3"
	// cutSeconds is longer than detectTime, and too short for Kubernetes to notice.
	cutSeconds = 15
)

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
	if err := s.cluster.run(ctx, "exec", "kubectl", "drain", node, "--delete-emptydir-data",
		"--pod-selector="+instanceLabel, "--timeout=90s"); err != nil {
		return err
	}
	return s.cluster.run(ctx, "exec", "kubectl", "uncordon", node)
}

// cutNode drops a worker's packets for a while, and waits until it is back at work.
func (s *soak) cutNode(ctx context.Context) error {
	node, err := s.silence(ctx, "cut", strconv.Itoa(cutSeconds))
	if err != nil {
		return err
	}
	return s.cluster.awaitPodsStart(ctx, node)
}

// loseNode powers a worker off and adds the spare one, so it acts only once in a run.
func (s *soak) loseNode(ctx context.Context) error {
	if slices.Contains(s.cluster.nodes, spareNode) {
		return nil
	}
	node, err := s.silence(ctx, "off")
	if err != nil {
		return err
	}
	s.cluster.nodes[slices.Index(s.cluster.nodes, node)], s.cluster.lost = spareNode, node
	return s.cluster.worker(ctx, "add", spareNode)
}

// silence cuts off or powers off a worker that is serving, and waits for the functions to recover.
func (s *soak) silence(ctx context.Context, how string, args ...string) (node string, err error) {
	if node, err = s.servingWorker(ctx); err != nil {
		return "", err
	}
	log.Printf("%s: %s", node, how)
	from := time.Now()
	if err := s.cluster.worker(ctx, how, node, args...); err != nil {
		return "", err
	}
	to := time.Now()
	// The list is whole, since a pod cannot go while its kubelet is out of reach.
	pods, err := s.cluster.podsOn(ctx, node)
	if err != nil {
		return "", err
	}
	for _, pod := range pods {
		s.ledger.addFault(fault{kind: nodeSilent, function: pod.Labels[functionLabel], from: from, to: to})
	}
	return node, s.settle(ctx)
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

// buryLostPods finishes the deletes that the lost node's kubelet cannot, as Kubernetes does once a
// cloud has removed the node. A pod that nobody has deleted stays, and fails the run.
func (c *cluster) buryLostPods(ctx context.Context) error {
	pods, err := c.podsOn(ctx, c.lost)
	if err != nil {
		return err
	}
	for _, pod := range pods {
		if pod.DeletionTimestamp != nil {
			options := &metav1.DeleteOptions{GracePeriodSeconds: new(int64(0))}
			if err := c.pods(http.MethodDelete).Name(pod.Name).Body(options).Do(ctx).Error(); err != nil {
				return err
			}
		}
	}
	return nil
}
