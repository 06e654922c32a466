//go:build unix

package e2e_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/e2e"
	"github.com/poolmgr/poolmgr/kube"
)

func reserving(template kube.Template, size, reserve int) []poolmgr.Environment {
	environments := pool(template, size)
	environments[0].Reserve = reserve
	return environments
}

func (h *host) waitReserved(n int) {
	h.t.Helper()
	e2e.Wait(h.t, "pods to be reserved", func() bool { return h.Stats().Environments[0].Reserved == n })
}

func TestAReservedPodPinsNoNodeUntilItsTrueRecordFollows(t *testing.T) {
	const safeToEvict = "cluster-autoscaler.kubernetes.io/safe-to-evict"
	ns := parallel(t)
	cfg := recordedConfig(t, ns, false)
	cfg.Environments[0].Reserve = 1
	h := newHost(t, cfg)
	h.waitReserved(1)
	checkRecording(t, ns, "reserved/crashed")
	reserved := ns.Pods("poolmgr.dev/state=reserved")[0]

	fn := function("f")
	fn.Tenant = "acme"
	pod, err := h.try(fn)
	must(t, err)
	e2e.Wait(t, "the true record", func() bool {
		return slices.Contains(living(ns, "poolmgr.dev/state=serving,poolmgr.dev/function=f,poolmgr.dev/tenant=acme"), reserved.Name)
	})
	serving, _ := findPod(ns, pod.Name)
	if before, after := reserved.Annotations[safeToEvict], serving.Annotations[safeToEvict]; before != "true" || after != "false" {
		t.Errorf("safe-to-evict went from %q to %q", before, after)
	}
}

func TestSlowColdStartsGoOnWhileTheAPIServerIsDownAsFarAsReservedPodsLast(t *testing.T) {
	ns := alone(t)
	h := newHost(t, poolmgr.Config{Backend: newBackend(t, ns, false), Environments: reserving(kube.WithLoader(tiny(), e2e.LoaderImage), 3, 2)})
	waitWarm(t, h, 3)
	h.waitReserved(2)

	e2e.Cluster(t, "kill", "kube-apiserver", "30")
	e2e.Wait(t, "the outage to be noticed", func() bool { return h.Stats().BackendError != "" })
	pods := []string{h.call("f0").Name, h.call("f1").Name}
	if _, err := h.try(function("f2")); !errors.Is(err, poolmgr.ErrCannotStart) {
		t.Errorf("with no reserved pod left, a cold start got %v", err)
	}

	e2e.Wait(t, "the outage to end", func() bool { return h.Stats().BackendError == "" })
	e2e.Cluster(t, "kill", "coredns", "1") // or it would lag into the next tests
	for i, pod := range pods {
		name := fmt.Sprint("f", i)
		e2e.Wait(t, "the true record", func() bool { return slices.Contains(living(ns, "poolmgr.dev/function="+name), pod) })
		if got := h.call(name).Name; got != pod {
			t.Errorf("function %s went from pod %s to %s", name, pod, got)
		}
	}
}

func TestSlowTheFirstReleaseAdoptsNoReservedPodAndDeletesItOnlyAfterItsRequests(t *testing.T) {
	const longestRequest = 15 * time.Second
	s := newSandboxes(t, nil)
	first := s.buildFirstRelease()
	python := tiny()
	python.Pod.Spec.Containers[0].Image = e2e.PythonImage
	environments := reserving(kube.WithLoader(python, e2e.LoaderImage), 2, 2)
	environments[0].Name = "python" // as the first release's host has it, so that it has a use for the pods

	var crashed atomic.Bool
	h := newHost(t, poolmgr.Config{
		Scope: "sandbox", Handover: true, Environments: environments, HeartbeatTimeout: heartbeatTimeout, MaxFunctionTimeout: longestRequest,
		Specializer: poolmgr.SpecializerFunc(func(context.Context, backend.Pod, poolmgr.Function) error { return nil }),
		Backend: tappedBackend(t, s.ns, func(*http.Request) error {
			if crashed.Load() {
				return errors.New("the host has crashed")
			}
			return nil
		}),
	})
	h.waitReserved(2)
	reserved, id := s.ns.Pods(), h.Stats().Instance
	crashed.Store(true)
	defer crashed.Store(false)
	lease, err := h.Acquire(patient(t), poolmgr.Function{Name: "f", Environment: "python"})
	must(t, err)
	defer lease.Release()

	began := time.Now()
	s.start(first)
	e2e.Wait(t, "the first release to delete a reserved pod", func() bool {
		return len(living(s.ns, "poolmgr.dev/state=reserved,poolmgr.dev/instance="+id)) < len(reserved)
	})
	if took := time.Since(began); took < longestRequest {
		t.Errorf("it took or deleted one after %v", took)
	}
	for _, pod := range reserved {
		waitGone(t, s.ns, pod.Name)
	}
	own := s.ns.Pods()[0]
	if key := "poolmgr.dev/fingerprint"; own.Annotations[key] != reserved[0].Annotations[key] {
		t.Error("the two hosts have different templates, so this shows nothing about adoption")
	}
}
