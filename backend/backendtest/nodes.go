package backendtest

import (
	"context"
	"time"

	"github.com/poolmgr/poolmgr/backend"
)

var nodeChecks = []check{
	{"a pod names its node and answers a probe and another avoids that node", checkPlacement},
	{"an evicted pod stays while it is held", checkHold},
}

func (s *suite) nodes() backend.Nodes { return s.Backend.(backend.Nodes) }

func checkPlacement(s *suite) {
	v, owner := s.watch(), s.newInstance()
	first, record := s.newPod(owner)
	pod := v.awaitPhase(first, backend.Ready).Pod
	s.want(nil, bounded(s, s.nodes().Probe, pod), "Probe")
	if pod.Node == "" {
		return // it has only one
	}
	second, placement := unique("pod"), &backend.Placement{Avoid: []string{pod.Node}}
	s.want(nil, bounded(s, s.Backend.CreatePod, backend.CreateRequest{Scope: s.scope, Name: second, Template: s.Template, Record: record, Placement: placement}), "CreatePod")
	v.await("the second pod to be Blocked, or on a node", func() bool {
		return v.pods[second].Phase == backend.Blocked || v.pods[second].Pod.Node != ""
	})
	if pods, _ := v.all(); pods[second].Pod.Node == pod.Node {
		s.Errorf("the second pod is on node %s, which it was to avoid", pod.Node)
	}
}

func checkHold(s *suite) {
	if s.Evict == nil {
		s.Skip("Config.Evict is nil")
	}
	// Long enough that a pod which was not held would have gone.
	const holdFor = 6 * time.Second
	v, name := s.watch(), unique("pod")
	request := backend.CreateRequest{Scope: s.scope, Name: name, Template: s.Template, Record: s.warmRecord(s.newInstance()), MaxFunctionTimeout: time.Hour}
	s.want(nil, bounded(s, s.Backend.CreatePod, request), "CreatePod")
	pod := v.awaitPhase(name, backend.Ready).Pod
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	held := make(chan error, 1)
	go func() { held <- s.nodes().Hold(ctx, pod) }()

	s.Evict(pod)
	if got := v.awaitPhase(name, backend.Deleting).Cause; s.CrashCause.Kind != "" && got.Kind != backend.Disrupted {
		s.Errorf("an evicted pod has the cause %+v", got)
	}
	time.Sleep(holdFor)
	if pods, _ := s.snapshot(); pods[name].Phase != backend.Deleting {
		s.Errorf("the pod went while it was held")
	}
	cancel()
	s.want(context.Canceled, <-held, "Hold")
	v.awaitPodGone(name)
}
