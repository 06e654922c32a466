package poolmgr_test

import (
	"context"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/fake"
)

var quickReaper = poolmgr.Config{IdleTimeout: time.Second, ReapInterval: 100 * time.Millisecond}

func TestAPodInSteadyUseIsKeptAndThenReapedWithItsPool(t *testing.T) {
	inWorld(t, func(w *world) {
		m := w.start(quickReaper, poolmgr.Environment{}, poolmgr.Environment{Name: "eager", Eager: true, MinWarm: 1})
		w.wantPods("", 1)
		pod := m.call(fn("f"))
		for range 50 {
			pass(200 * time.Millisecond)
			equal(w, "pod", m.call(fn("f")), pod)
		}
		pass(900 * time.Millisecond)
		w.wantPods("", 4)
		w.wantExists(pod, true)
		pass(200 * time.Millisecond)
		w.wantPods("", 1)
		w.wantExists(pod, false)
		differ(w, "pods", m.call(fn("f")), pod)
	})
}

func TestTheIdleClockStartsAtRelease(t *testing.T) {
	inWorld(t, func(w *world) {
		m := w.start(quickReaper)
		held := m.acquire(fn("f"))
		pass(5 * time.Second)
		held.Release()
		pass(900 * time.Millisecond)
		w.wantPods("f", 1)
		pass(200 * time.Millisecond)
		w.wantPods("f", 0)
	})
}

func TestTheIdleClockOfAFunctionInARushNeverStartsEarly(t *testing.T) {
	inWorld(t, func(w *world) {
		m := w.start(poolmgr.Config{IdleTimeout: 20 * time.Millisecond, ReapInterval: time.Millisecond})
		for range 1000 {
			m.call(fn("f"))
		}
		held := m.acquire(fn("f"))
		pass(50 * time.Millisecond)
		held.Release()
		held.Release()
		equal(w, "leases", m.env().Leases, 0)
		pass(19 * time.Millisecond)
		w.wantPods("f", 1)
		pass(100 * time.Millisecond)
		w.wantPods("f", 0)
	})
}

func TestRequestsThatRaceTheReaperNeverGetAPodThatIsBeingDeleted(t *testing.T) {
	inWorld(t, func(w *world) {
		m := w.start(quickReaper)
		for range 200 {
			l := m.acquire(fn("f"))
			w.wantExists(l.Pod().Name, true)
			l.Release()
			time.Sleep(time.Second) // ends at the very instant of a reap
		}
	})
}

func TestAFunctionCanSetItsOwnIdleTimeout(t *testing.T) {
	inWorld(t, func(w *world) {
		m := w.start(quickReaper)
		f := fn("f")
		f.IdleTimeout = time.Minute
		m.call(f)
		pass(59 * time.Second)
		w.wantPods("f", 1)
		pass(2 * time.Second)
		w.wantPods("f", 0)
	})
}

func TestAPodIsGoneInTheEndThoughDeletesFail(t *testing.T) {
	for _, lost := range []bool{false, true} {
		inWorld(t, func(w *world) {
			m := w.start(quickReaper, poolmgr.Environment{Eager: true})
			m.call(fn("f"))
			m.failNext(fake.OpDeletePod, 3, errInjected, lost)
			pass(time.Minute)
			w.wantPods("f", 0)
			equal(w, "deletes", m.count(fake.OpDeletePod), 4)
			equal(w, "removals", m.removals(), map[poolmgr.Reason]int{poolmgr.ReasonIdle: 1})
		})
	}
}

func TestColdStartsDoNotQueueBehindDeletes(t *testing.T) {
	inWorld(t, func(w *world) {
		m := w.start(quickReaper, poolmgr.Environment{Eager: true})
		for i := range 100 {
			m.call(numbered(i))
		}
		m.setHook(func(_ context.Context, call fake.Call, do func() error) error {
			if call.Op == fake.OpDeletePod {
				time.Sleep(5 * time.Second)
			}
			return do()
		})
		pass(2 * time.Second)
		equal(w, "draining", m.env().Pods.Draining, 100)
		equal(w, "wait", timed(func() { m.call(fn("new")) }), 0)
	})
}
