//go:build unix

package e2e_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/internal/e2e"
)

const (
	heartbeatTimeout   = 6 * time.Second
	maxFunctionTimeout = 10 * time.Second
	// promptly is how late a deadline may be met. It is generous, since the machine may be busy: the
	// guarantee is that nothing is early.
	promptly = 30 * time.Second
)

// startRouter serves the Python functions /one and /two, which answer with their name and their pod's.
func startRouter(t *testing.T, ns *e2e.Namespace, flags ...string) *e2e.Router {
	t.Helper()
	const code = `import socket, time
def main(request):
    time.sleep(float(request.query.get("sleep", 0)))
    return "/%s " + socket.gethostname()
`
	dir := t.TempDir()
	for _, name := range []string{"one", "two"} {
		must(t, os.WriteFile(filepath.Join(dir, name+".py"), fmt.Appendf(nil, code, name), 0o600))
	}
	return ns.StartRouter(dir, append([]string{
		"-shell-image=", "-python-image=" + e2e.PythonImage, "-loader-image=" + e2e.LoaderImage,
		"-heartbeat-timeout=" + heartbeatTimeout.String(), "-max-function-timeout=" + maxFunctionTimeout.String(),
	}, flags...)...)
}

// call returns the pod that answered.
func call(t *testing.T, r *e2e.Router, path string) string {
	t.Helper()
	answer, err := e2e.Get(r.Address, path)
	must(t, err)
	name, pod, _ := strings.Cut(answer, " ")
	if !strings.HasPrefix(path, name) {
		t.Fatalf("%s answered %q", path, answer)
	}
	return pod
}

// settled is a router with a full pool and a pod for /one, all as their records say.
type settled struct {
	*e2e.Router
	instance, serving string
	warm              []string
}

func settle(t *testing.T, ns *e2e.Namespace, flags ...string) settled {
	t.Helper()
	r := startRouter(t, ns, flags...)
	waitWarm(t, r, 3)
	s := settled{Router: r, serving: call(t, r, "/one"), instance: r.Stats().Instance}
	waitWarm(t, r, 3)
	e2e.Wait(t, "the pod's record", func() bool { return slices.Contains(living(ns, "poolmgr.dev/state=serving"), s.serving) })
	s.warm = living(ns, "poolmgr.dev/state=warm", "poolmgr.dev/instance="+s.instance)
	return s
}

// crash kills the router, and returns when the last heartbeat that was stored reached the API server.
// One that the kill cut short is in the audit log too.
func (s settled) crash(ns *e2e.Namespace) (lastBeat time.Time) {
	_ = s.Stop(os.Kill)
	for _, r := range ns.Requests() {
		if r.Resource == "leases" && strings.HasSuffix(r.Name, s.instance) && r.Code < 300 {
			lastBeat = r.Received
		}
	}
	return lastBeat
}

// waitCleanedUp returns when each of an instance's objects was first deleted, by name.
func (s settled) waitCleanedUp(t *testing.T, ns *e2e.Namespace) map[string]time.Time {
	t.Helper()
	e2e.Wait(t, "all of instance "+s.instance+" to go", func() bool {
		return len(ns.Pods("poolmgr.dev/instance="+s.instance)) == 0 && !slices.Contains(instances(ns), s.instance)
	})
	deleted := map[string]time.Time{}
	for _, r := range slices.Backward(ns.Requests()) {
		if r.Verb == "delete" {
			deleted[r.Name] = r.Received
		}
	}
	return deleted
}

// instances lists those that have a heartbeat and match the value of its dead label, if one is given.
func instances(ns *e2e.Namespace, dead ...string) (ids []string) {
	for _, lease := range ns.Leases() {
		if len(dead) == 0 || lease.Labels["poolmgr.dev/dead"] == dead[0] {
			ids = append(ids, lease.Labels["poolmgr.dev/instance"])
		}
	}
	return slices.Sorted(slices.Values(ids))
}

func wantBetween(t *testing.T, what string, got, earliest, latest time.Time) {
	t.Helper()
	if got.IsZero() {
		t.Errorf("%s was never deleted by an instance", what)
	} else if got.Before(earliest) || got.After(latest) {
		t.Errorf("%s was deleted %v after its earliest time, want 0 to %v", what, got.Sub(earliest), latest.Sub(earliest))
	}
}

func TestTheRouterColdStartsPythonFromAWarmPodReusesItAndReapsIt(t *testing.T) {
	const idleTimeout = 4 * time.Second
	bothWays(t, func(t *testing.T, ns *e2e.Namespace, services bool) {
		r := startRouter(t, ns, fmt.Sprint("-services=", services), "-idle-timeout="+idleTimeout.String())
		waitWarm(t, r, 3)
		warm := living(ns)
		ns.Requests()

		pod := call(t, r, "/one")
		answered := time.Now()
		if !slices.Contains(warm, pod) {
			t.Errorf("pod %s answered, want one of the warm %v", pod, warm)
		}
		e2e.Wait(t, "the record and the refill that follow", func() bool {
			pods := r.Stats().Environments[0].Pods
			return call(t, r, "/one") == pod && pods.Warm >= 3 && pods.Starting == 0 && len(living(ns, "poolmgr.dev/state=serving")) == 1
		})
		var own []e2e.Request
		for _, r := range ns.Requests() {
			switch {
			case r.Name == pod:
				own = append(own, r)
			case r.Verb == "get" || r.Verb == "list" || r.Verb != "delete" && slices.Contains(warm, r.Name):
				t.Errorf("the cold start also made %v of %q, which is no part of a refill", r, r.Name)
			}
		}
		if len(own) != 2 || tally(own)["patch pods"] != 2 || !own[0].Received.Before(answered) {
			t.Errorf("want the mark before the answer and one write after it, got %+v", own)
		}

		var lastUse time.Time
		for range 20 {
			lastUse = time.Now()
			if got := call(t, r, "/one"); got != pod {
				t.Fatalf("pod %s answered, want %s again", got, pod)
			}
		}
		// The pool may have grown for the cold start, and shrinks in its own time.
		made := tally(slices.DeleteFunc(ns.Requests(), func(r e2e.Request) bool { return r.Verb == "delete" && r.Name != pod }))
		if len(made) > 0 {
			t.Errorf("warm requests made %v", made)
		}

		waitGone(t, ns, pod)
		var deleted time.Time
		for _, r := range ns.Requests() {
			if r.Verb == "delete" && r.Name == pod {
				deleted = r.Received
			}
		}
		wantBetween(t, "the idle pod", deleted, lastUse.Add(idleTimeout), lastUse.Add(idleTimeout*4/3+promptly))

		must(t, r.Stop(syscall.SIGTERM))
		ns.WaitEmpty()
	})
}

func TestAfterACrashAndARestartWarmPodsGoWithTheHeartbeatAndBusyOnesAfterTheFunctionTimeout(t *testing.T) {
	ns := parallel(t)
	old := settle(t, ns)
	lastBeat := old.crash(ns)
	r := startRouter(t, ns)
	restarted := time.Now()
	waitWarm(t, r, 1)
	if call(t, r, "/one") == old.serving {
		t.Error("the old pod was adopted without -handover")
	}
	deleted := old.waitCleanedUp(t, ns)
	earliest, latest := lastBeat.Add(heartbeatTimeout), restarted.Add(heartbeatTimeout+promptly)
	for _, name := range old.warm {
		wantBetween(t, "a warm pod", deleted[name], earliest, latest)
	}
	wantBetween(t, "the specialized pod", deleted[old.serving], earliest.Add(maxFunctionTimeout), latest.Add(maxFunctionTimeout))
	wantBetween(t, "the heartbeat", deleted["poolmgr.default."+old.instance], deleted[old.serving], deleted[old.serving].Add(promptly))
}

func TestAPeerLeavesALiveInstanceAloneAndCleansUpOnceItIsKilled(t *testing.T) {
	ns := parallel(t)
	a := settle(t, ns)
	startRouter(t, ns)
	// The leases outlast the heartbeat's timeout, which is when a mistaken peer would act.
	for range 2 {
		if got := call(t, a.Router, "/one?sleep=4"); got != a.serving {
			t.Errorf("pod %s answered, want %s", got, a.serving)
		}
	}
	// Where pods start slowly a pool grows, and then gives up what it has beyond its 3.
	got := living(ns, "poolmgr.dev/instance="+a.instance)
	a.warm = slices.DeleteFunc(a.warm, func(name string) bool { return !slices.Contains(got, name) })
	if len(a.warm) < 3 || !slices.Contains(got, a.serving) || len(instances(ns, "false")) != 2 {
		t.Fatalf("the first instance has the pods %v, and the live instances are %v", got, instances(ns, "false"))
	}
	lastBeat := a.crash(ns)
	deleted := a.waitCleanedUp(t, ns)
	due := lastBeat.Add(heartbeatTimeout)
	wantBetween(t, "a warm pod", deleted[a.warm[0]], due, due.Add(promptly))
	wantBetween(t, "the specialized pod", deleted[a.serving], due.Add(maxFunctionTimeout), due.Add(maxFunctionTimeout+promptly))
}

func TestAThirdInstanceFinishesTheCleanUpThatASecondWasKilledIn(t *testing.T) {
	ns := parallel(t)
	a := settle(t, ns)
	lastBeat := a.crash(ns)
	b := settled{Router: startRouter(t, ns)}
	b.instance = b.Stats().Instance
	e2e.Wait(t, "the second to begin", func() bool { return len(living(ns, "poolmgr.dev/instance="+a.instance)) == 1 })
	_ = b.Stop(os.Kill)

	startRouter(t, ns)
	latest := time.Now().Add(maxFunctionTimeout + promptly)
	wantBetween(t, "the specialized pod", a.waitCleanedUp(t, ns)[a.serving], lastBeat.Add(heartbeatTimeout+maxFunctionTimeout), latest)
	b.waitCleanedUp(t, ns)
}

func TestAnInstanceThatWakesAfterItWasGivenUpDropsItsPodsAndRejoins(t *testing.T) {
	ns := parallel(t)
	a := settle(t, ns)
	startRouter(t, ns)
	must(t, a.Process.Signal(syscall.SIGSTOP))
	// It wakes while its specialized pod still runs, so nothing but its own care keeps it from that pod.
	e2e.Wait(t, "the peer to give it up", func() bool { return slices.Contains(instances(ns, "true"), a.instance) })
	must(t, a.Process.Signal(syscall.SIGCONT))

	// The router gives this request no more than its function timeout to find a pod.
	if answer, _ := e2e.Get(a.Address, "/one"); strings.Contains(answer, a.serving) {
		t.Error("the woken instance used a pod that it had lost")
	}
	waitWarm(t, a, 1)
	if id := a.Stats().Instance; id == a.instance || !slices.Contains(instances(ns, "false"), id) {
		t.Errorf("it is instance %s now, and the live ones are %v", id, instances(ns, "false"))
	}
	a.waitCleanedUp(t, ns)
	call(t, a.Router, "/one")
}

func TestASuccessorAdoptsThePodsAndTheirServicesAndTokens(t *testing.T) {
	ns := parallel(t)
	old := settle(t, ns, "-handover", "-services")
	must(t, old.Stop(syscall.SIGTERM))
	r := startRouter(t, ns, "-handover", "-services")
	if got := call(t, r, "/one"); got != old.serving {
		t.Errorf("pod %s answered, want the adopted %s", got, old.serving)
	}
	old.waitCleanedUp(t, ns)
	if got := call(t, r, "/two"); !slices.Contains(old.warm, got) {
		t.Errorf("pod %s answered, want one of the adopted %v", got, old.warm)
	}
	if got := call(t, r, "/one"); got != old.serving {
		t.Errorf("the adopted pod went with the old heartbeat: %s answered", got)
	}
}

func TestOneCommandRemovesAWholeInstallationAndNoOther(t *testing.T) {
	ns := parallel(t)
	other := newHost(t, poolmgr.Config{Backend: newBackend(t, ns, true), Environments: pool(tiny(), -1), Scope: "other"})
	kept := other.call("f")
	_ = settle(t, ns, "-services").Stop(os.Kill)

	ns.Kubectl(strings.Fields("kubectl delete leases -l poolmgr.dev/scope=default")[1:]...)
	e2e.Wait(t, "all but the other scope to go", func() bool { return len(ns.Pods())+len(ns.Services())+len(ns.Leases()) == 3 })
	if got := other.call("f"); got != kept {
		t.Errorf("the other installation lost pod %s", kept)
	}
}
