//go:build unix

package e2e_test

import (
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr/internal/e2e"
)

func TestReplicasServeThroughAKilledHomeAndAnOutage(t *testing.T) {
	f := newFleet(t, alone(t), e2e.HostImage, time.Minute)
	all := f.settle()
	home, borrowers := all[0], all[1:]
	homed := map[string]string{}
	for _, kind := range []string{"shared", "capped", "session"} {
		for i := 0; homed[kind] == ""; i++ {
			if name := fmt.Sprint(kind, "/", i); f.homeOf(name) == home.Instance {
				homed[kind] = name
			}
		}
		for _, r := range all {
			f.ask(r.address, homed[kind])
		}
	}
	e2e.Wait(t, "the records", func() bool { return len(f.ns.Pods("poolmgr.dev/state=serving")) >= len(homed) })

	stop := f.load(borrowers[0].address, homed["shared"], 1, 10*time.Millisecond)
	killed := time.Now()
	_, _ = e2e.Get(home.address, "/kill")
	f.ask(borrowers[1].address, homed["capped"])
	took := time.Since(killed)
	if got := f.ask(borrowers[0].address, homed["session"]).Count; got != len(all)+1 {
		t.Errorf("the session has counted %d calls, want %d", got, len(all)+1)
	}
	shared := stop()
	_, gap := crowding(shared)
	t.Logf("a limited function was served %v after the kill; one with no limit paused for at most %v", took, gap)
	if took > heartbeatTimeout+3*time.Second || gap > time.Second || shared[0].Pod != shared[len(shared)-1].Pod {
		t.Errorf("that is too long, or the function went from pod %s to %s", shared[0].Pod, shared[len(shared)-1].Pod)
	}

	f.await(3) // the killed one has been restarted
	all = f.settle()
	pods := map[string]string{}
	serve := func() (troubled int) {
		for _, r := range all {
			for _, name := range homed {
				if pod := f.ask(r.address, name).Pod; pods[name] != "" && pod != pods[name] {
					t.Fatalf("%s went from pod %s to %s", name, pods[name], pod)
				} else {
					pods[name] = pod
				}
			}
			troubled += min(len(f.replicaAt(r.address).BackendError), 1)
		}
		return troubled
	}
	serve()
	e2e.Cluster(t, "freeze", "kube-apiserver", fmt.Sprint((heartbeatTimeout + 3*time.Second).Seconds()))
	e2e.Wait(t, "all to notice the outage", func() bool { return serve() == len(all) })
	e2e.Wait(t, "all to recover", func() bool { return serve() == 0 })
	for _, r := range all {
		if now := f.replicaAt(r.address); now.Instance != r.Instance || now.Shards != r.Shards {
			t.Errorf("instance %s with %d shards has become %s with %d", r.Instance, r.Shards, now.Instance, now.Shards)
		}
	}
}

// This test has the machine to itself: beside the others, each step of its roll can take most of a minute.
func TestSlowReplicasBehindAServiceActAsOneThroughRestartsAndScaling(t *testing.T) {
	const sessions, calls = 50, 200
	f := newFleet(t, alone(t), e2e.HostImage, time.Minute)
	session := func(i int) string { return fmt.Sprint("session/", i) }

	// Four callers of each session begin at the same moment.
	var callers sync.WaitGroup
	for i := range 4 * sessions {
		callers.Go(func() {
			for range calls / 4 {
				if _, err := ask(f.service, session(i/4), 0); err != nil {
					t.Error(err)
					return
				}
			}
		})
	}
	callers.Wait()
	loads := 0
	for _, r := range f.replicas() {
		loads += int(r.Environments[0].Specializations)
	}
	if loads != sessions || t.Failed() {
		t.Fatalf("%d sessions took %d loads", sessions, loads)
	}
	wantCounts := func(calls int) {
		t.Helper()
		for i := range sessions {
			if got := f.ask(f.service, session(i)).Count - 1; got != calls {
				t.Fatalf("%s has counted %d calls, want %d", session(i), got, calls)
			}
		}
	}
	wantCounts(calls)

	stopCapped, stopSession := f.load(f.service, "capped/f", 4, 100*time.Millisecond), f.load(f.service, "session/busy", 1, 100*time.Millisecond)
	e2e.Wait(t, "the capped function's pods", func() bool { return len(f.ns.Pods("poolmgr.dev/state=serving")) == sessions+3 })
	var long report
	callers.Go(func() {
		var err error
		if long, err = ask(f.service, "capped/f", 45*time.Second); err != nil {
			t.Errorf("the long request: %v", err)
		}
	})
	f.change(3, `{"template":{"metadata":{"annotations":{"restarted":"yes"}}}}`)
	wantCounts(calls + 1)
	f.change(1, `{"replicas":1}`)
	e2e.Wait(t, "one replica to have the shards of all that have closed", func() bool { r := f.replicas()[0]; return r.Shards == 64 || len(r.Peers) == 1 })
	f.change(4, `{"replicas":4}`)
	callers.Wait()
	f.settle()
	wantCounts(calls + 2)

	capped, busy := stopCapped(), stopSession()
	if last := busy[len(busy)-1]; last.Count != len(busy) {
		t.Errorf("the busy session has counted %d of its %d calls", last.Count, len(busy))
	}
	all := slices.SortedFunc(slices.Values(append(capped, long)), func(a, b report) int { return a.Began.Compare(b.Began) })
	most, gap := crowding(all)
	t.Logf("%d capped calls, at most %d at once; the longest gap between two was %v", len(all), most, gap)
	if most != 2 || gap > 15*time.Second {
		t.Errorf("the pods saw %d requests at once, want 2; and none began for %v", most, gap)
	}
}

func TestSlowARollFromTheFirstReleaseAndBackHarmsNoRequestAndLeavesNoPod(t *testing.T) {
	f := newFleet(t, parallel(t), e2e.FirstHostImage, 8*time.Second)
	stops := []func() []report{
		f.load(f.service, "shared/quick", 2, 100*time.Millisecond), f.load(f.service, "shared/slow", 2, 4*time.Second), f.load(f.service, "capped/f", 2, 300*time.Millisecond),
	}
	for _, image := range []string{e2e.HostImage, e2e.FirstHostImage} {
		f.ns.Kubectl("set", "image", "deployment/host", "host="+image)
		f.await(3)
		e2e.Wait(t, "all that the old replicas had to be adopted or deleted", func() bool {
			var ids []string
			for _, r := range f.replicas() {
				ids = append(ids, r.Instance)
			}
			for _, pod := range f.ns.Pods("poolmgr.dev/instance") {
				ids = append(ids, pod.Labels["poolmgr.dev/instance"])
			}
			ids = append(ids, slices.DeleteFunc(instances(f.ns), func(id string) bool { return id == "" })...) // the table has none
			return len(slices.Compact(slices.Sorted(slices.Values(ids)))) == 3
		})
		if image == e2e.HostImage {
			f.settle()
		}
	}
	for _, stop := range stops {
		if len(stop()) == 0 {
			t.Error("a function was never served")
		}
	}
}
