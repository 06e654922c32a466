package poolmgr_test

import (
	"context"
	"flag"
	"fmt"
	"math"
	"math/rand/v2"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/fake"
)

func TestOnlyAReadyPodIsClaimed(t *testing.T) {
	inWorld(t, func(w *world) {
		w.startsTake(time.Minute)
		m := w.start(poolmgr.Config{}, poolmgr.Environment{Eager: true, MinWarm: 4})
		pods := w.pods("")
		for _, pod := range pods[1:] {
			w.cluster.SetPhase(pod, backend.Ready, "")
		}
		w.cluster.SetPhase(pods[1], backend.Pending, "")
		w.cluster.SetPhase(pods[2], backend.Deleting, "")
		synctest.Wait()
		equal(w, "pod", m.call(fn("f")), pods[3])
	})
}

func TestAPoolFillsWithExactlyItsSizeWhileTheWatchLags(t *testing.T) {
	inWorld(t, func(w *world) {
		m := w.start(poolmgr.Config{})
		m.conn.SetLag(3 * time.Second)
		must(w, m.SetEnvironment(poolmgr.Environment{Name: "env", MinWarm: 25, Eager: true}))
		pass(time.Minute)
		equal(w, "creates", m.count(fake.OpCreatePod), 25)
		equal(w, "pods", m.env().Pods, poolmgr.PodCounts{Warm: 25})
	})
}

func TestChangingThePoolDuringColdStartsDeletesNoPodThatACallerGot(t *testing.T) {
	for name, env := range map[string]poolmgr.Environment{
		"shrunk to nothing": {Name: "env", MinWarm: none, MaxWarm: none},
		"a new image":       {Name: "env", MinWarm: 20, Template: "v2"},
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, func(w *world) {
				m := w.start(poolmgr.Config{}, poolmgr.Environment{MinWarm: 20, Eager: true})
				w.loadsTake(time.Second)
				var calls []*pending
				for i := range 20 {
					calls = append(calls, m.begin(numbered(i)))
				}
				must(w, m.SetEnvironment(env))
				pass(time.Minute)
				for _, call := range calls {
					w.wantExists(call.get().Pod().Name, true)
				}
				w.wantPods("", max(env.MinWarm, 0))
			})
		})
	}
}

func TestABurstStartsItsPodsSideBySideAndThePoolSettles(t *testing.T) {
	inWorld(t, func(w *world) {
		w.startsTake(time.Second)
		m := w.start(poolmgr.Config{}, poolmgr.Environment{MinWarm: 2, Eager: true})
		pass(time.Second)
		var calls []*pending
		for i := range 100 {
			calls = append(calls, m.begin(numbered(i)))
		}
		for _, call := range calls {
			call.get()
			between(w, "wait", call.took, 0, time.Second)
		}
		pass(2 * time.Second)
		w.wantPods("", 8)
		equal(w, "waits on an empty pool", m.env().EmptyPoolWaits, 98)
		pass(10 * time.Minute)
		w.wantPods("", 2)
	})
}

func TestAPoolIsRefilledOnceABurstIsServedOrAfterThreeStartTimes(t *testing.T) {
	const startTime, minWarm, callers = 2 * time.Second, 3, 10
	for _, load := range []time.Duration{time.Second, 20 * time.Second} {
		inWorld(t, func(w *world) {
			w.startsTake(startTime)
			w.loadsTake(load)
			m := w.start(poolmgr.Config{}, poolmgr.Environment{MinWarm: minWarm, MaxWarm: 100, Eager: true})
			pass(time.Minute)
			var calls []*pending
			for i := range callers {
				calls = append(calls, m.begin(numbered(i)))
			}
			size := func() int { return m.env().Pods.Warm + m.env().Pods.Starting }
			pass(min(startTime+load, 3*startTime) - time.Millisecond)
			equal(w, "pool while the late callers' functions load", size(), 0)
			pass(2 * time.Millisecond)
			between(w, "pool just after", size(), 2*minWarm, 100)
			for _, call := range calls {
				call.get().Release()
			}
		})
	}
}

func TestInABurstTheRefillTakesOnlyNodesThatCallersLeaveFree(t *testing.T) {
	for nodes, refill := range map[int]int{1: 0, 4: 0, 8: 2, 40: 3} {
		inWorld(t, func(w *world) {
			var names []string
			for i := range nodes {
				names = append(names, fmt.Sprint("node", i))
			}
			w.cluster.SetNodes(names...)
			w.startsTake(2 * time.Second)
			m := w.start(poolmgr.Config{}, poolmgr.Environment{MinWarm: 3, MaxWarm: 3, Eager: true})
			pass(time.Minute)
			m.conn.SetLag(100 * time.Millisecond) // the pods are seen on their nodes after the refill is due
			var calls []*pending
			for i := range 10 {
				calls = append(calls, m.begin(numbered(i)))
			}
			pass(300 * time.Millisecond)
			equal(w, fmt.Sprintf("pods starting on %d nodes", nodes), m.env().Pods.Starting, 7+refill)
			for _, call := range calls {
				call.get().Release()
			}
		})
	}
}

func TestBatchesThatFollowEachOtherDoNotStarveTheRefill(t *testing.T) {
	inWorld(t, func(w *world) {
		const startTime = 2 * time.Second
		w.startsTake(startTime)
		m := w.start(poolmgr.Config{}, poolmgr.Environment{MinWarm: 3, MaxWarm: 40, Eager: true})
		pass(time.Minute)
		took := timed(func() {
			for batch := range 10 {
				var calls []*pending
				for i := range 10 {
					calls = append(calls, m.begin(numbered(10*batch+i)))
				}
				for _, call := range calls {
					call.get().Release()
				}
			}
		})
		between(w, "the time of 10 batches", took, startTime, 6*startTime)
	})
}

func TestABurstHearsAsSoonAsOneCallerThatPodsCannotStart(t *testing.T) {
	inWorld(t, func(w *world) {
		w.startsTake(time.Minute)
		m := w.start(poolmgr.Config{Logger: unlogged}, poolmgr.Environment{Eager: true})
		pass(2 * time.Minute)
		w.cluster.SetStart(func(backend.CreateRequest) fake.Start { return fake.Start{Block: "no such image"} })
		var calls []*pending
		for i := range 6 {
			calls = append(calls, m.begin(numbered(i)))
		}
		for _, call := range calls[3:] {
			call.wantError(poolmgr.ErrCannotStart, "no such image")
			between(w, "the wait", call.took, 3*time.Second, 4*time.Second)
		}
	})
}

func TestThePoolFollowsDemand(t *testing.T) {
	const startTime, minWarm = 2 * time.Second, 3
	inWorld(t, func(w *world) {
		w.startsTake(startTime)
		m := w.start(poolmgr.Config{IdleTimeout: time.Second, ReapInterval: 10 * time.Second},
			poolmgr.Environment{MinWarm: minWarm, MaxWarm: 10_000, Eager: true})
		random, next := rand.New(rand.NewPCG(*demandSeed, 0)), 0
		var calls sync.WaitGroup
		defer calls.Wait()
		arrivals := func(rate float64, d time.Duration) (largest int) {
			for end := time.Now().Add(d); time.Now().Before(end); next++ {
				time.Sleep(time.Duration(random.ExpFloat64() / rate * float64(time.Second)))
				if next%int(rate) == 0 {
					pods := m.env().Pods
					largest = max(largest, pods.Warm+pods.Starting)
				}
				f := numbered(next)
				calls.Go(func() {
					l, err := m.Acquire(w.Context(), f)
					if err != nil {
						t.Error(err)
					}
					l.Release()
				})
			}
			return largest
		}
		for _, rate := range []float64{1, 10, 50} {
			arrivals(rate, 30*time.Second)
			before := m.env()
			largest := arrivals(rate, max(time.Duration(1000/rate), 40)*time.Second)
			after := m.env()
			starts, waits := after.ColdStarts-before.ColdStarts, after.EmptyPoolWaits-before.EmptyPoolWaits
			bound := int(3*rate*startTime.Seconds()) + minWarm
			t.Logf("%2.0f a second: %.2f%% of %d cold starts found a warm pod; largest pool %d, bound %d",
				rate, 100-100*float64(waits)/float64(starts), starts, largest, bound)
			if waits*100 > starts || largest > bound {
				t.Error("want at least 99%, within the bound")
			}
		}
		pass(15 * time.Second)
		between(w, "pool soon after", len(w.pods("")), 50, 303)
		pass(15 * time.Minute)
		w.wantPods("", minWarm)
	})
}

var demandSeed = flag.Uint64("demand-seed", 1, "seed of the arrivals in TestThePoolFollowsDemand")

func TestAPoolCanRestAtZeroAndGivesUpUnreadyPodsFirst(t *testing.T) {
	inWorld(t, func(w *world) {
		w.startsTake(4 * time.Minute)
		m := w.start(poolmgr.Config{}, poolmgr.Environment{MinWarm: 4, Eager: true})
		pods := w.pods("")
		w.cluster.SetPhase(pods[3], backend.Ready, "")
		must(w, m.SetEnvironment(poolmgr.Environment{Name: "env", MinWarm: 1, Eager: true}))
		pass(time.Minute)
		equal(w, "pods", w.pods(""), pods[3:])
		must(w, m.SetEnvironment(poolmgr.Environment{Name: "env", MinWarm: none, Eager: true}))
		pass(time.Minute)
		w.wantPods("", 0)
	})
}

// startsBy makes each pod start as its template, a fake.Start, says.
func (w *world) startsBy() {
	w.cluster.SetStart(func(r backend.CreateRequest) fake.Start { return r.Template.(fake.Start) })
}

func TestPodsThatCannotStartAreReportedSoonAndDoNotChurn(t *testing.T) {
	for cause, bad := range map[string]fake.Start{
		"no such image": {Delay: time.Second, Block: "no such image"},
		"exit code 1":   {Delay: time.Second, Fail: "exit code 1"},
	} {
		t.Run(cause, func(t *testing.T) {
			inWorld(t, func(w *world) {
				w.startsBy()
				m := w.start(poolmgr.Config{}, poolmgr.Environment{Template: bad})
				for i := range 300 {
					between(w, "wait", timed(func() { m.fails(numbered(i), poolmgr.ErrCannotStart, cause) }), 0, 6*time.Second)
					pass(200 * time.Millisecond)
				}
				between(w, "creates", m.count(fake.OpCreatePod), 4, 20)
				contains(w, m.env().LastError, cause)

				must(w, m.SetEnvironment(poolmgr.Environment{Name: "env", Template: fake.Start{Delay: time.Second}}))
				equal(w, "wait once fixed", timed(func() { m.call(fn("f")) }), time.Second)
				equal(w, "last error", m.env().LastError, "")
			})
		})
	}
}

func TestRefusedCreatesBackOffAndThePoolFillsAfterwards(t *testing.T) {
	inWorld(t, func(w *world) {
		m := w.start(poolmgr.Config{})
		m.failNext(fake.OpCreatePod, math.MaxInt, fmt.Errorf("%w: exceeded quota", backend.ErrRefused), false)
		for range 300 {
			between(w, "wait", timed(func() { m.fails(fn("f"), poolmgr.ErrCannotStart, "exceeded quota") }), 0, 3*time.Second)
			pass(200 * time.Millisecond)
		}
		between(w, "creates", m.count(fake.OpCreatePod), 4, 30)
		m.setHook(nil)
		pass(4 * time.Second)
		w.wantPods("", 3)
		m.call(fn("f"))
	})
}

func TestABlockedPodIsHeldASlowOneWaitedForAndAFailedOneReplaced(t *testing.T) {
	inWorld(t, func(w *world) {
		w.startsTake(4 * time.Minute)
		m := w.start(poolmgr.Config{}, poolmgr.Environment{Eager: true})
		pods := w.pods("")
		w.startsTake(time.Second)
		w.cluster.SetPhase(pods[0], backend.Blocked, "unschedulable")
		w.cluster.SetPhase(pods[2], backend.Failed, "killed")
		pass(time.Hour)
		w.wantExists(pods[0], true)
		w.wantExists(pods[1], true)
		w.wantExists(pods[2], false)
		equal(w, "pods", m.env().Pods, poolmgr.PodCounts{Starting: 1, Warm: 2})
		contains(w, m.env().LastError, "unschedulable")
		for i := range 5 {
			m.call(numbered(i))
		}
		w.cluster.SetPhase(pods[0], backend.Pending, "")
		equal(w, "last error", m.env().LastError, "")
	})
}

func TestAPodThatNeverStartsIsReplacedAfterStartTimeout(t *testing.T) {
	inWorld(t, func(w *world) {
		w.startsTake(24 * time.Hour)
		m := w.start(poolmgr.Config{}, poolmgr.Environment{StartTimeout: 10 * time.Second})
		call := m.begin(fn("f"))
		first := w.pods("")[0]
		pass(11 * time.Second)
		w.wantExists(first, false)
		ctx, cancel := context.WithTimeout(w.Context(), time.Second)
		defer cancel()
		_, err := m.try(ctx, fn("g"))
		wantError(w, err, context.DeadlineExceeded, "StartTimeout")
		call.wantError(poolmgr.ErrCannotStart, "StartTimeout")
	})
}

func TestRemovingAnEnvironmentDrainsIt(t *testing.T) {
	inWorld(t, func(w *world) {
		m := w.start(poolmgr.Config{})
		held := m.acquire(limited("f", 1, 1))
		waiting := m.begin(limited("f", 1, 1))
		must(w, m.RemoveEnvironment("env"))
		waiting.wantError(poolmgr.ErrUnknownEnvironment)
		m.fails(fn("f"), poolmgr.ErrUnknownEnvironment, `"env"`)
		wantError(w, m.RemoveEnvironment("env"), poolmgr.ErrUnknownEnvironment)
		w.wantPods("", 0)
		w.wantPods("f", 1)

		must(w, m.SetEnvironment(poolmgr.Environment{Name: "env"}))
		again := m.begin(limited("f", 1, 1))
		again.wantWaiting()
		held.Release()
		again.get().Release()
		must(w, m.RemoveEnvironment("env"))
		synctest.Wait()
		equal(w, "environments", m.Stats().Environments, nil)
	})
}

func TestAPodThatLooksReadyAndExitsIsNotTheFunctionsFault(t *testing.T) {
	inWorld(t, func(w *world) {
		w.cluster.SetStart(func(r backend.CreateRequest) fake.Start {
			time.AfterFunc(1100*time.Millisecond, func() { w.cluster.SetPhase(r.Name, backend.Failed, "exit code 7") })
			return fake.Start{Delay: time.Second}
		})
		w.onLoad(func(context.Context, backend.Pod, poolmgr.Function) error { return refused() })
		m := w.start(poolmgr.Config{}, poolmgr.Environment{MinWarm: none, MaxWarm: none})
		for began := time.Now(); time.Since(began) < time.Minute; pass(time.Second) {
			m.fails(fn("f"), poolmgr.ErrCannotStart, "exit code 7")
		}
		between(w, "creates", m.count(fake.OpCreatePod), 3, 12)
	})
}
