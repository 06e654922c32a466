package poolmgr_test

import (
	"context"
	"fmt"
	"net"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/fake"
)

func TestAColdStartUsesAWarmPodAndAWarmRequestTouchesNoBackend(t *testing.T) {
	inWorld(t, func(w *world) {
		w.startsTake(time.Second)
		m := w.start(poolmgr.Config{}, poolmgr.Environment{Eager: true, MaxWarm: 3})
		pass(time.Second)
		warm := w.pods("")
		var first string
		equal(w, "cold start", timed(func() { first = m.call(fn("f")) }), 0)
		equal(w, "it was warm", slices.Contains(warm, first), true)
		equal(w, "writes", m.count(fake.OpUpdatePod), 1)
		pass(2 * time.Second)
		w.wantPods("", 3)

		m.setHook(func(_ context.Context, call fake.Call, do func() error) error {
			t.Errorf("a warm request called %s", call.Op)
			return do()
		})
		equal(w, "second pod", m.call(fn("f")), first)
		synctest.Wait()
	})
}

func TestConcurrentFirstRequestsShareOneSpecializationThoughEventsLag(t *testing.T) {
	inWorld(t, func(w *world) {
		m := w.start(poolmgr.Config{})
		m.conn.SetLag(2 * time.Second)
		w.loadsTake(time.Second)
		var calls []*pending
		for range 10 {
			calls = append(calls, m.begin(fn("f")))
		}
		pod := calls[0].get().Pod().Name
		for _, c := range calls {
			equal(w, "pod", c.get().Pod().Name, pod)
		}
		pass(5 * time.Second)
		equal(w, "pod", m.call(fn("f")), pod)
		equal(w, "loads", w.loads(), 1)
	})
}

func TestACallerWhoGivesUpFailsNoOtherAndStopsNoSpecialization(t *testing.T) {
	inWorld(t, func(w *world) {
		m := w.start(poolmgr.Config{})
		w.loadsTake(time.Second)
		first, second := m.begin(fn("f")), m.begin(fn("f"))
		pass(500 * time.Millisecond)
		first.cancel()
		first.wantError(context.Canceled, `"f"`)
		second.get()
		equal(w, "wait", second.took, time.Second)

		alone := m.begin(fn("g"))
		alone.cancel()
		pass(time.Second)
		equal(w, "next call", timed(func() { m.call(fn("g")) }), 0)
	})
}

func TestAHerdGetsExactlyMaxPodsAndTheRestWaitInOrder(t *testing.T) {
	inWorld(t, func(w *world) {
		m := w.start(poolmgr.Config{})
		w.loadsTake(100 * time.Millisecond)
		var calls []*pending
		for range 100 {
			calls = append(calls, m.begin(limited("f", 25, 3)))
		}
		pass(time.Minute)
		equal(w, "loads", w.loads(), 3)
		perPod := map[string]int{}
		for _, c := range calls[:75] {
			perPod[c.get().Pod().Name]++
		}
		for pod, n := range perPod {
			equal(w, "leases on "+pod, n, 25)
		}
		equal(w, "stats", m.Stats().Functions, []poolmgr.FunctionStats{{
			Name: "f", Environment: "env", Pods: poolmgr.PodCounts{Serving: 3}, Leases: 75, Waiters: 25, ColdStarts: 3,
		}})
		for i, c := range calls[75:] {
			c.wantWaiting()
			calls[i].get().Release()
			c.get()
		}
	})
}

func TestAFullQueueIsOverloadedAtOnce(t *testing.T) {
	inWorld(t, func(w *world) {
		w.startsTake(time.Minute)
		m := w.start(poolmgr.Config{MaxWaiters: 2})
		calls := []*pending{m.begin(fn("f")), m.begin(fn("f")), m.begin(fn("g"))}
		equal(w, "wait", timed(func() {
			m.fails(fn("f"), poolmgr.ErrOverloaded, "callers", "MaxWaiters")
			m.fails(fn("h"), poolmgr.ErrOverloaded, "functions", "MaxWaiters")
		}), 0)
		for _, c := range calls {
			c.get()
		}
	})
}

func TestAFunctionSpreadsUnderLoadAndPacksAfterIt(t *testing.T) {
	inWorld(t, func(w *world) {
		m := w.start(poolmgr.Config{}, poolmgr.Environment{Concurrency: 2})
		w.loadsTake(100 * time.Millisecond)
		stop := m.load(fn("f"), 10, 20*time.Millisecond)
		pass(2 * time.Second)
		w.wantPods("f", 5)
		stop()
		defer m.load(fn("f"), 2, time.Second)()
		pass(5 * time.Minute)
		w.wantPods("f", 1)
	})
}

func TestABriefOverlapSpendsNoPodButALastingOneDoes(t *testing.T) {
	inWorld(t, func(w *world) {
		m := w.start(poolmgr.Config{})
		w.loadsTake(200 * time.Millisecond)
		f := limited("f", 1, 0)
		for range 20 {
			held := m.acquire(f)
			for _, next := range []*pending{m.begin(f), m.begin(f)} {
				pass(5 * time.Millisecond)
				held.Release()
				held = next.get()
			}
			held.Release()
			pass(time.Second)
			if w.loads() > 1 {
				break
			}
		}
		equal(w, "loads", w.loads(), 1)

		m.acquire(f)
		between(w, "wait behind a long lease", timed(func() { m.acquire(f) }), 200*time.Millisecond, 350*time.Millisecond)
	})
}

func TestAWaiterTakesAReleasedPodWhileANewOneIsLoading(t *testing.T) {
	inWorld(t, func(w *world) {
		m := w.start(poolmgr.Config{})
		held := m.acquire(limited("f", 1, 2))
		w.loadsTake(10 * time.Second)
		next := m.begin(limited("f", 1, 2))
		pass(time.Second)
		held.Release()
		equal(w, "pod", next.get().Pod(), held.Pod())
	})
}

func TestTheLatestCallsLimitsApply(t *testing.T) {
	inWorld(t, func(w *world) {
		m := w.start(poolmgr.Config{})
		first := m.acquire(limited("f", 1, 1))
		second := m.begin(limited("f", 1, 1))
		second.wantWaiting()
		third := m.acquire(limited("f", 2, 2))
		equal(w, "pod", second.get().Pod(), first.Pod())
		differ(w, "pods", third.Pod().Name, first.Pod().Name)

		first.Release()
		equal(w, "pod", m.acquire(limited("f", 2, 1)).Pod(), first.Pod())
		w.wantPods("f", 2)
		third.Release()
		w.wantPods("f", 1)
	})
}

func TestALoweredLimitHoldsForCallsThatComeTogether(t *testing.T) {
	inWorld(t, func(w *world) {
		m := w.start(poolmgr.Config{})
		m.acquire(limited("f", 2, 1))
		for range 1000 {
			m.call(limited("f", 2, 1))
			ctx, cancel := context.WithTimeout(context.Background(), time.Millisecond)
			var calls sync.WaitGroup
			for range 4 {
				calls.Go(func() {
					if l, err := m.Acquire(ctx, limited("f", 1, 1)); err == nil {
						w.Error("a second lease, with a concurrency of 1")
						l.Release()
					}
				})
			}
			calls.Wait()
			cancel()
		}
	})
}

func TestASingleUsePodServesOneLease(t *testing.T) {
	inWorld(t, func(w *world) {
		m := w.start(poolmgr.Config{})
		f := inMode("f", poolmgr.SingleUse)
		f.MaxPods = 2
		a, b, c := m.acquire(f), m.acquire(f), m.begin(f)
		differ(w, "pods", a.Pod().Name, b.Pod().Name)
		pass(time.Minute * 30)
		c.wantWaiting()
		equal(w, "a long lease is lost", isClosed(a.Done()), false)
		a.Release()
		w.wantExists(a.Pod().Name, false)
		differ(w, "pods", c.get().Pod().Name, a.Pod().Name)
		equal(w, "removals", m.removals(), map[poolmgr.Reason]int{poolmgr.ReasonUsed: 1})

		_, err := m.Lookup(w.Context(), f)
		wantError(w, err, poolmgr.ErrInvalid, "Acquire")
		m.fails(fn("f"), poolmgr.ErrInvalid, "Function.Mode", "single-use")
	})
}

func TestAStatefulPodOutlastsCapsAndTemplatesAndIsNeverSilentlyReplaced(t *testing.T) {
	inWorld(t, func(w *world) {
		m := w.start(poolmgr.Config{MaxPods: 1}, poolmgr.Environment{Template: "v1"})
		f := inMode("f", poolmgr.Stateful)
		existing := f
		existing.ExistingOnly = true
		m.fails(existing, poolmgr.ErrNoPod)
		w.wantPods("", 0)

		pod := m.call(f)
		other := m.begin(fn("g"))
		must(w, m.SetEnvironment(poolmgr.Environment{Name: "env", Template: "v2"}))
		pass(2 * time.Minute)
		other.wantWaiting()
		other.cancel()
		equal(w, "pod", m.call(existing), pod)

		w.cluster.SetPhase(pod, backend.Pending, "")
		synctest.Wait()
		waiting := m.begin(existing)
		waiting.wantWaiting()
		blank := m.begin(f)
		w.cluster.SetPhase(pod, backend.Failed, "out of memory")
		waiting.wantError(poolmgr.ErrNoPod)
		differ(w, "pods", blank.get().Pod().Name, pod)
	})
}

func TestAFloorIsKeptAheadOfRequestsUntilItIsCleared(t *testing.T) {
	inWorld(t, func(w *world) {
		m := w.start(poolmgr.Config{})
		f := limited("f", 1, 0)
		f.Spec = "spec"
		must(w, m.SetMinPods(f, 2))
		pass(time.Hour)
		w.wantPods("f", 2)
		equal(w, "what the Specializer got", w.loaded[w.pods("f")[0]], f)
		w.cluster.Remove(w.pods("f")[0])
		w.wantPods("f", 2)
		m.acquire(f).Release()
		equal(w, "cold starts", m.env().ColdStarts, 0)

		must(w, m.SetMinPods(f, 0))
		pass(4 * time.Minute)
		w.wantPods("f", 0)

		once := inMode("g", poolmgr.SingleUse)
		must(w, m.SetMinPods(once, 1))
		synctest.Wait()
		m.acquire(once)
		w.wantPods("g", 2)
	})
}

func TestVersionsRunSideBySideAndAreEvictedApart(t *testing.T) {
	inWorld(t, func(w *world) {
		m := w.start(poolmgr.Config{})
		version := func(v string) poolmgr.Function { return poolmgr.Function{Name: "f", Version: v, Environment: "env"} }
		v1, v2, v3 := m.acquire(version("1")), m.call(version("2")), m.call(version("3"))
		must(w, m.SetMinPods(version("3"), 1))
		m.Evict("f", "1", "2")
		w.wantExists(v2, false)
		w.wantExists(v1.Pod().Name, true)
		differ(w, "pods", m.call(version("1")), v1.Pod().Name)
		equal(w, "pod", m.call(version("3")), v3)
		m.Evict("f")
		v1.Release()
		w.wantPods("f", 0)
		equal(w, "functions", m.Stats().Functions, nil)
	})
}

func TestEvictDuringASpecializationLoadsTheFunctionAfresh(t *testing.T) {
	inWorld(t, func(w *world) {
		m := w.start(poolmgr.Config{})
		w.loadsTake(time.Second)
		call := m.begin(fn("f"))
		first := w.pods("f")[0]
		m.Evict("f")
		differ(w, "pods", call.get().Pod().Name, first)
		w.wantExists(first, false)
		events := eventsOf[poolmgr.Specialization](m)
		equal(w, "canceled", []bool{events[0].Canceled, events[1].Canceled}, []bool{true, false})
	})
}

func TestADiscardedPodDrainsUntilMaxFunctionTimeout(t *testing.T) {
	inWorld(t, func(w *world) {
		m := w.start(poolmgr.Config{})
		bad, held := m.acquire(fn("f")), m.acquire(fn("f"))
		bad.Discard()
		differ(w, "pods", m.call(fn("f")), bad.Pod().Name)
		pass(5*time.Minute - time.Second)
		status, _ := w.status(held.Pod().Name)
		equal(w, "state", status.Record.State, backend.StateDraining)
		must(w, held.Err())
		pass(time.Second)
		w.wantExists(held.Pod().Name, false)
		wantError(w, held.Err(), poolmgr.ErrPodLost, "MaxFunctionTimeout")
	})
}

func TestALookedUpPodIsKeptWhileTouchedAndOutlivesEvict(t *testing.T) {
	inWorld(t, func(w *world) {
		w.cluster.SetAddresses(func(n int) string { return net.JoinHostPort(fmt.Sprintf("::%x", n), "8888") })
		m := w.start(poolmgr.Config{})
		address, err := m.Lookup(w.Context(), fn("f"))
		must(w, err)
		if host, port, err := net.SplitHostPort(address); err != nil || port != "8888" || net.ParseIP(host) == nil {
			t.Fatalf("address %q is not an IPv6 host and port", address)
		}
		for range 10 {
			pass(2 * time.Minute)
			equal(w, "touch", m.Touch(fn("f"), address), true)
		}
		equal(w, "touch of another function", m.Touch(fn("g"), address), false)
		equal(w, "touch of another address", m.Touch(fn("f"), "[::ff]:8888"), false)
		m.Evict("f")
		equal(w, "touch after Evict", m.Touch(fn("f"), address), false)
		pass(5*time.Minute - time.Second)
		w.wantPods("f", 1)
		pass(time.Second)
		w.wantPods("f", 0)

		_, err = m.Lookup(w.Context(), fn("f"))
		must(w, err)
		pass(4 * time.Minute)
		w.wantPods("f", 0)
	})
}

func TestACallerWhoGivesUpIsToldWhatItWasWaitingFor(t *testing.T) {
	inWorld(t, func(w *world) {
		m := w.start(poolmgr.Config{MaxPods: 2})
		m.acquire(limited("full", 1, 1))
		w.loadsTake(30 * time.Second)
		for _, test := range []struct {
			fn   poolmgr.Function
			want string
		}{{limited("full", 1, 1), "1 held leases"}, {fn("slow"), "to load"}, {fn("third"), "Config.MaxPods"}} {
			call := m.begin(test.fn)
			call.cancel()
			call.wantError(context.Canceled, test.want)
		}
	})
}
