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

	"github.com/poolmgr/poolmgr/internal/format"
)

const outageSeconds = heartbeatSeconds + 1

// makeFaults makes every kind of fault, in shuffled rounds, until the first round is over and the
// deadline has passed.
func (s *soak) makeFaults(ctx context.Context, deadline time.Time) error {
	faults := []func(context.Context) error{
		s.deletePods, s.forcePods, s.killKubelet, s.killRouter, s.stallRouter, s.rollRouter, s.drainNode, s.cutNode, s.loseNode,
	}
	for _, part := range []string{"etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kube-proxy", "coredns", "containerd"} {
		faults = append(faults, func(ctx context.Context) error { return s.outage(ctx, "kill", part, nil) })
	}
	for _, part := range []string{"etcd", "kube-apiserver", "kubelet"} {
		faults = append(faults, func(ctx context.Context) error { return s.outage(ctx, "freeze", part, nil) })
	}
	for round := 0; ; round++ {
		for _, i := range s.random.Perm(len(faults)) {
			if round > 0 && time.Now().After(deadline) {
				return nil
			}
			if err := faults[i](ctx); err != nil {
				return err
			}
			if err := s.settle(ctx, isSteady); err != nil {
				return err
			}
			status, err := s.serving[0].stats(ctx)
			if err != nil {
				return err
			}
			s.vitals = append(s.vitals, status.vitals)
		}
	}
}

func isWarm(function string) bool    { return function == "" || function == format.ReservedFunction }
func isSlow(function string) bool    { return function == "slow" }
func isSession(function string) bool { return functionAt(function).Name == sessionName }
func isSteady(function string) bool  { _, ok := steadyCalls[function]; return ok }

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
	if s.ledger.doom(pod); force {
		s.ledger.addFault(fault{kind: podForced, function: functionOf(pod), from: from, to: time.Now()})
	}
	log.Printf("deleted pod %s on %s, function %q, force=%v", pod.Name, pod.Spec.NodeName, functionOf(pod), force)
	return nil
}

// killKubelet also deletes pods while the first node can start none in their place.
func (s *soak) killKubelet(ctx context.Context) error {
	return s.outage(ctx, "kill", "kubelet", pick(s.random, []func(context.Context) error{s.deletePods, s.forcePods}))
}

// outage kills or freezes one of the first node's parts, for longer than a heartbeat lasts.
func (s *soak) outage(ctx context.Context, how, part string, meanwhile func(context.Context) error) error {
	log.Printf("%s: %s for %d s", part, how, outageSeconds)
	from := time.Now()
	defer func() { s.ledger.addFault(fault{kind: noPods, from: from, to: time.Now()}) }()
	if err := s.cluster.run(ctx, how, part, strconv.Itoa(outageSeconds)); err != nil {
		return err
	}
	if meanwhile != nil {
		if err := meanwhile(ctx); err != nil {
			return err
		}
	}
	pause(ctx, time.Until(from.Add(outageSeconds*time.Second)))
	if err := s.cluster.awaitPodsStart(ctx, nodes...); err != nil {
		return fmt.Errorf("after the outage of %s: %w", part, err)
	}
	log.Print("pods can start again")
	return nil
}

// stallRouter silences the connections that a router has to the API server. It must make new ones in time.
func (s *soak) stallRouter(ctx context.Context) error {
	r, from := pick(s.random, s.serving[:]), time.Now()
	log.Printf("stalling %s for %d s", r.name, 2*outageSeconds)
	err := s.cluster.run(ctx, "stall", strconv.Itoa(r.process.Pid), strconv.Itoa(2*outageSeconds))
	pause(ctx, 2*outageSeconds*time.Second)
	s.ledger.addFault(fault{kind: noPods, from: from, to: time.Now()})
	return err
}

func (s *soak) killRouter(ctx context.Context) error {
	i := 1 + s.random.IntN(len(s.serving)-1)
	log.Printf("killing %s", s.serving[i].name)
	s.kill(s.serving[i])
	return s.replace(ctx, i, s.random.IntN(4) > 0)
}

func (s *soak) rollRouter(ctx context.Context) error {
	i := 1 + s.random.IntN(len(s.serving)-1)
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
