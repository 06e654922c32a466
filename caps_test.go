package poolmgr_test

import (
	"context"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/fake"
)

func TestAtACapTheLeastRecentlyUsedIdlePodMakesRoom(t *testing.T) {
	for name, caps := range map[string][2]int{"instance": {4, 0}, "environment": {0, 4}} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, func(w *world) {
				m := w.start(poolmgr.Config{MaxPods: caps[0]}, poolmgr.Environment{MaxPods: caps[1]})
				m.setHook(func(_ context.Context, _ fake.Call, do func() error) error {
					err := do()
					if n := len(w.cluster.Pods()); n > 4 {
						t.Errorf("%d pods", n)
					}
					return err
				})
				m.acquire(fn("busy"))
				for _, name := range []string{"a", "b", "c", "a", "d", "c", "e"} {
					pass(time.Second)
					m.call(fn(name))
				}
				for name, n := range map[string]int{"busy": 1, "a": 0, "b": 0, "c": 1, "d": 1, "e": 1} {
					w.wantPods(name, n)
				}
				equal(w, "removals", m.removals(), map[poolmgr.Reason]int{poolmgr.ReasonCap: 2})
			})
		})
	}
}

func TestAtACapACallerWaitsForABusyPodToBeReleased(t *testing.T) {
	inWorld(t, func(w *world) {
		m := w.start(poolmgr.Config{MaxPods: 1})
		held := m.acquire(fn("f"))
		next := m.begin(fn("g"))
		pass(20 * time.Minute)
		next.wantWaiting()
		must(w, held.Err())
		held.Release()
		next.get()
		equal(w, "wait", next.took, 20*time.Minute)
	})
}

func TestAtACapWarmPodsGoFirstAndAFloorLast(t *testing.T) {
	inWorld(t, func(w *world) {
		m := w.start(poolmgr.Config{MaxPods: 3}, poolmgr.Environment{MinWarm: none}, poolmgr.Environment{Name: "other", MinWarm: 1, Eager: true})
		must(w, m.SetMinPods(fn("floor"), 1))
		pass(time.Second)
		m.call(fn("a"))
		m.acquire(fn("b"))
		w.wantPods("", 0)
		w.wantPods("a", 1)
		m.acquire(fn("c"))
		w.wantPods("floor", 1)
		last := m.acquire(fn("d"))
		w.wantPods("floor", 0)
		last.Discard()
		w.wantPods("floor", 1)
	})
}

func TestAHotFunctionCannotStarveAColdOne(t *testing.T) {
	for _, concurrency := range []int{1, 4} {
		for _, env := range []string{"env", "other"} {
			inWorld(t, func(w *world) {
				w.startsTake(time.Second)
				m := w.start(poolmgr.Config{MaxPods: 4}, poolmgr.Environment{}, poolmgr.Environment{Name: "other"})
				defer m.load(limited("hot", concurrency, 0), 40, 500*time.Millisecond)()
				pass(10 * time.Second)
				w.wantPods("hot", 4)
				between(w, "wait", timed(func() { m.call(poolmgr.Function{Name: "cold", Environment: env}) }), 0, 2*time.Second)
				pass(10 * time.Second)
				w.wantPods("hot", 4)
			})
		}
	}
}

func TestALookedUpPodMakesRoomOnlyAfterMaxFunctionTimeout(t *testing.T) {
	inWorld(t, func(w *world) {
		m := w.start(poolmgr.Config{MaxPods: 1, IdleTimeout: time.Hour})
		_, err := m.Lookup(w.Context(), fn("f"))
		must(w, err)
		between(w, "wait", timed(func() { m.call(fn("g")) }), 5*time.Minute, 6*time.Minute)
	})
}

func TestAtACapAnIdlePodGoesBeforeAnOlderOneThatWasLookedUp(t *testing.T) {
	inWorld(t, func(w *world) {
		m := w.start(poolmgr.Config{MaxPods: 2, IdleTimeout: time.Hour}, poolless("env"))
		lookedUp := m.call(fn("f"))
		_, err := m.Lookup(w.Context(), fn("f"))
		must(w, err)
		pass(time.Minute)
		idle := m.call(fn("g"))
		between(w, "wait", timed(func() { m.call(fn("h")) }), 0, time.Second)
		w.wantExists(idle, false)
		equal(w, "the looked-up function's pod", m.call(fn("f")), lookedUp)
	})
}

func TestLoweringACapGivesUpWarmPods(t *testing.T) {
	inWorld(t, func(w *world) {
		m := w.start(poolmgr.Config{})
		m.call(fn("f"))
		must(w, m.SetEnvironment(poolmgr.Environment{Name: "env", MaxPods: 2}))
		w.wantPods("", 1)
		w.wantPods("f", 1)
	})
}

func TestAHotFunctionSpreadsOntoIdlePodsAndLeavesThoseInUse(t *testing.T) {
	inWorld(t, func(w *world) {
		w.startsTake(time.Second)
		m := w.start(poolmgr.Config{MaxPods: 4}, poolless("env"))
		m.call(fn("stale"))
		used := map[string]string{"a": m.call(fn("a")), "b": m.call(fn("b"))}
		stop := m.keepCalling(500*time.Millisecond, fn("a"), fn("b"))
		defer m.load(limited("hot", 1, 0), 10, 300*time.Millisecond)()
		pass(time.Minute)
		w.wantNoErrors(stop())
		w.wantPods("hot", 2)
		between(w, "functions in use that lost their pods", w.countGone(used), 0, 0)
	})
}
