package poolmgr_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/fake"
)

// This file is replicas whose environments differ or change.

func TestAHomeThatLacksTheEnvironmentIsGivenAPod(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, c := w.trio(poolmgr.Config{})
		must(w, b.SetEnvironment(poolless("new")))
		must(w, c.SetEnvironment(poolless("new")))
		w.startsTake(2500 * time.Millisecond)
		f := a.homed(limited("f", 1, 2))
		f.Environment = "new"
		first, second, third := b.acquire(f), c.acquire(f), b.begin(f)
		equal(w, "owner", w.recordOf(first.Pod().Name).Owner, a.id())
		a.fails(f, poolmgr.ErrUnknownEnvironment)
		pass(time.Minute)
		second.Release()
		equal(w, "pod", third.get().Pod(), second.Pod())
		w.wantPods(f.Name, 2)

		w.cluster.SetStart(func(backend.CreateRequest) fake.Start { return fake.Start{Block: "no such image"} })
		f.Version = "2"
		b.fails(f, poolmgr.ErrCannotStart, "no such image")
	})
}

func TestGivenPodsCountAgainstTheHomesCaps(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b := w.replica(poolmgr.Config{MaxPods: 2}), w.replica(poolmgr.Config{MaxPods: 2})
		pass(10 * time.Second)
		env := poolless("new")
		env.MaxPods = 2
		must(w, b.SetEnvironment(env))
		for i := range 20 {
			f := a.homed(fn(fmt.Sprint("f", i, "-")))
			f.Environment = "new"
			_, _ = b.within(5*time.Second, f)
		}
		between(w, "pods of two instances with MaxPods 2", len(w.cluster.Pods()), 2, 4)
	})
}

func TestAHomeThatLacksTheEnvironmentScalesOutAsFast(t *testing.T) {
	for _, homeHas := range []bool{true, false} {
		inSubworld(t, fmt.Sprint(homeHas), func(w *world) {
			a, b := w.replica(poolmgr.Config{}), w.replica(poolmgr.Config{})
			pass(10 * time.Second)
			must(w, b.SetEnvironment(poolless("new")))
			if homeHas {
				must(w, a.SetEnvironment(poolless("new")))
			}
			w.startsTake(2 * time.Second)
			f := a.homed(limited("f", 1, 0))
			f.Environment = "new"
			var calls []*pending
			for range 50 {
				calls = append(calls, b.begin(f))
			}
			between(w, "50 callers", timed(func() {
				for _, c := range calls {
					c.get()
				}
			}), 0, 30*time.Second)
		})
	}
}

func TestAnEnvironmentsPodsDrainOnlyOnceNoReplicaHasIt(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, c := w.trio(poolmgr.Config{})
		f := a.homed(session("f"))
		pod := a.call(f)
		must(w, a.RemoveEnvironment("env"))
		must(w, c.RemoveEnvironment("env"))
		a.fails(f, poolmgr.ErrUnknownEnvironment)
		pass(time.Minute)
		equal(w, "pod", b.call(f), pod)
		must(w, b.RemoveEnvironment("env"))
		pass(0)
		equal(w, "pods", w.cluster.Pods(), nil)
		equal(w, "environments", a.Stats().Environments, nil)
	})
}

func TestRaisingAnEnvironmentsLimitServesTheCallersThatWait(t *testing.T) {
	withAndWithoutPeers(t, func(w *world, start starter) {
		a := start(poolmgr.Config{}, poolmgr.Environment{Concurrency: 1, MaxPodsPerFunction: 1})
		a.acquire(fn("f"))
		call := a.begin(fn("f"))
		must(w, a.SetEnvironment(poolmgr.Environment{Name: "env", Concurrency: 1, MaxPodsPerFunction: 5}))
		pass(time.Minute)
		done := isClosed(call.done)
		call.cancel()
		equal(w, "served", done, true)
	})
}

func TestARollReplacesALentPodBeforeItDrains(t *testing.T) {
	for _, closes := range []bool{false, true} {
		inSubworld(t, fmt.Sprint("the latest asker closes ", closes), func(w *world) {
			a, b, c := w.trio(poolmgr.Config{})
			f := a.homed(fn("f"))
			pod := b.call(f)
			c.call(f)
			if closes {
				c.close()
			}
			pass(time.Second)
			w.loadsTake(time.Second)
			must(w, a.SetEnvironment(poolmgr.Environment{Name: "env", Template: "new"}))
			for range 600 {
				pass(100 * time.Millisecond)
				b.atOnce(f)
			}
			differ(w, "the pod after the roll", b.call(f), pod)
		})
	}
}
