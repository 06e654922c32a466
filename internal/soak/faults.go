package main

import (
	"context"
	"fmt"
	"log"
	"math/rand/v2"
	"net/http"
	"strconv"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const heartbeatSeconds = 8

// makeFaults makes every kind of fault, in shuffled rounds, until the first round is over and the
// deadline has passed.
func (s *soak) makeFaults(ctx context.Context, deadline time.Time) error {
	faults := []func(context.Context) error{
		s.deletePods, s.forcePods, s.killAPIServer, s.killKubelet, s.killRouter, s.rollRouter, s.drainNode, s.cutNode, s.loseNode,
	}
	for round := 0; ; round++ {
		for _, i := range s.random.Perm(len(faults)) {
			if round > 0 && time.Now().After(deadline) {
				return nil
			}
			if err := faults[i](ctx); err != nil {
				return err
			}
			if err := s.settle(ctx); err != nil {
				return err
			}
		}
	}
}

func isWarm(function string) bool   { return function == "" }
func isSlow(function string) bool   { return function == "slow" }
func isSteady(function string) bool { _, ok := steadyCalls[function]; return ok }

// pick draws one number however many there are, so that a seed gives the same order of faults.
func pick[T any](random *rand.Rand, from []T) T { return from[random.Int()%len(from)] }

// deletePods deletes a warm pod and one with requests running. The ledger is not told, so none may fail.
func (s *soak) deletePods(ctx context.Context) error { return s.deleteEach(ctx, false, isWarm, isSlow) }

// forcePods deletes a warm pod and a serving one, with no grace.
func (s *soak) forcePods(ctx context.Context) error { return s.deleteEach(ctx, true, isWarm, isSteady) }

func (s *soak) deleteEach(ctx context.Context, force bool, kinds ...func(function string) bool) error {
	for _, wanted := range kinds {
		choice := s.random.Int()
		if err := await(ctx, "a pod to be deleted", func() error { return s.deletePod(ctx, wanted, choice, force) }); err != nil {
			return err
		}
	}
	return nil
}

func (s *soak) deletePod(ctx context.Context, wanted func(function string) bool, choice int, force bool) error {
	pods, err := s.cluster.livePods(ctx, wanted)
	if err != nil {
		return err
	}
	pod := pods[choice%len(pods)]
	// With the precondition, the labels say for certain whose requests the pod had.
	options := metav1.DeleteOptions{Preconditions: &metav1.Preconditions{ResourceVersion: &pod.ResourceVersion}}
	if force {
		options.GracePeriodSeconds = new(int64(0))
	}
	from := time.Now()
	if err := s.cluster.pods(http.MethodDelete).Name(pod.Name).Body(&options).Do(ctx).Error(); err != nil {
		return err
	}
	if force {
		s.ledger.addFault(fault{kind: podForced, function: pod.Labels[functionLabel], from: from, to: time.Now()})
	}
	log.Printf("deleted pod %s on %s, function %q, force=%v", pod.Name, pod.Spec.NodeName, pod.Labels[functionLabel], force)
	return nil
}

// killAPIServer keeps it away for longer than a heartbeat lasts.
func (s *soak) killAPIServer(ctx context.Context) error {
	return s.outage(ctx, "kube-apiserver", heartbeatSeconds+1, nil)
}

// killKubelet also deletes pods while the first node can start none in their place.
func (s *soak) killKubelet(ctx context.Context) error {
	return s.outage(ctx, "kubelet", 5, pick(s.random, []func(context.Context) error{s.deletePods, s.forcePods}))
}

func (s *soak) outage(ctx context.Context, part string, seconds int, meanwhile func(context.Context) error) error {
	log.Printf("killing %s for %d s", part, seconds)
	from := time.Now()
	defer func() { s.ledger.addFault(fault{kind: noPods, from: from, to: time.Now()}) }()
	if err := s.cluster.run(ctx, "kill", part, strconv.Itoa(seconds)); err != nil {
		return err
	}
	if meanwhile != nil {
		if err := meanwhile(ctx); err != nil {
			return err
		}
	}
	if err := s.cluster.awaitPodsStart(ctx, s.cluster.nodes...); err != nil {
		return fmt.Errorf("after killing %s: %w", part, err)
	}
	log.Print("pods can start again")
	return nil
}

func (s *soak) killRouter(ctx context.Context) error {
	i := s.random.IntN(len(s.serving))
	log.Printf("killing %s", s.serving[i].name)
	s.kill(s.serving[i])
	return s.replace(ctx, i, s.random.IntN(4) > 0)
}

func (s *soak) rollRouter(ctx context.Context) error {
	i := s.random.IntN(len(s.serving))
	old := s.serving[i]
	log.Printf("rolling %s", old.name)
	if err := s.replace(ctx, i, s.random.IntN(4) > 0); err != nil {
		return err
	}
	return old.stop()
}

// replace puts a new router in service.
func (s *soak) replace(ctx context.Context, i int, handover bool) error {
	r, err := s.startRouter(ctx, handover)
	if err != nil {
		return err
	}
	s.serving[i] = r
	s.load(r)
	return nil
}
