package poolmgr_test

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/fake"
)

func TestAnUnreadyStatefulPodIsNotIdleWhileACallerWaitsForIt(t *testing.T) {
	for name, change := range map[string]func(*poolmgr.Function){
		"any call":                 func(*poolmgr.Function) {},
		"for an existing pod only": func(f *poolmgr.Function) { f.ExistingOnly = true },
		"with its own timeout":     func(f *poolmgr.Function) { f.IdleTimeout = 10 * time.Second },
		"with a concurrency limit": func(f *poolmgr.Function) { f.Concurrency = 1 },
	} {
		inSubworld(t, name, func(w *world) {
			m, f := w.start(poolmgr.Config{}), inMode("f", poolmgr.Stateful)
			pod := m.call(f)
			w.cluster.SetPhase(pod, backend.Pending, "")
			pass(time.Second)
			change(&f)
			call := m.begin(f)
			pass(10 * time.Minute)
			w.cluster.SetPhase(pod, backend.Ready, "")
			equal(w, "pod", call.get().Pod().Name, pod)
		})
	}
}

func TestAnUnreadyStatefulPodIdlesOutOnceItsCallersHaveGone(t *testing.T) {
	inWorld(t, func(w *world) {
		m, f := w.start(poolmgr.Config{}), inMode("f", poolmgr.Stateful)
		pod := m.call(f)
		w.cluster.SetPhase(pod, backend.Pending, "")
		pass(time.Second)
		wantError(w, m.callWithin(w.Context(), time.Minute, f), context.DeadlineExceeded)
		pass(5 * time.Minute)
		w.wantExists(pod, false)
	})
}

func TestLookedUpPodsCountTowardsMaxPodsUntilTheyAreDeleted(t *testing.T) {
	for way, giveUp := range map[string]func(*instance, poolmgr.Function){
		"evicted":   func(m *instance, f poolmgr.Function) { m.Evict(f.Name) },
		"discarded": func(m *instance, f poolmgr.Function) { m.acquire(f).Discard() },
	} {
		for whose, limits := range map[string][2]int{"function": {2, 0}, "environment": {0, 2}} {
			inSubworld(t, way+", under the limit of the "+whose, func(w *world) {
				m := w.start(poolmgr.Config{}, poolmgr.Environment{MaxPodsPerFunction: limits[1]})
				f := limited("f", 0, limits[0])
				served := 0
				for range 10 {
					ctx, cancel := context.WithTimeout(w.Context(), 15*time.Second)
					_, err := m.Lookup(ctx, f)
					cancel()
					if err == nil {
						served++
						giveUp(m, f)
					} else {
						wantError(w, err, context.DeadlineExceeded)
					}
					pass(time.Second)
				}
				between(w, "pods of the function", len(w.pods("f")), 2, 2)
				between(w, "lookups that were served", served, 2, 2)
				between(w, "the wait for a place", timed(func() { m.call(f) }), 2*time.Minute, 5*time.Minute)
			})
		}
	}
}

// listenAfter makes each runtime refuse connections until d after its pod was created.
func (w *world) listenAfter(startTime, d time.Duration) {
	var created sync.Map
	w.cluster.SetStart(func(r backend.CreateRequest) fake.Start {
		created.Store(r.Name, time.Now())
		return fake.Start{Delay: startTime}
	})
	w.onLoad(func(_ context.Context, pod backend.Pod, _ poolmgr.Function) error {
		if at, _ := created.Load(pod.Name); time.Since(at.(time.Time)) < d {
			return refused()
		}
		return nil
	})
}

// wantServedOnALaterTry calls with a second's patience and a pause between tries. It allows two
// more tries after the first that could have been served.
func (m *instance) wantServedOnALaterTry(f poolmgr.Function, needs, pause time.Duration) {
	m.w.Helper()
	tries := int(needs/pause) + 4
	var err error
	for range tries {
		if err = m.callWithin(context.Background(), time.Second, f); err == nil {
			return
		}
		pass(pause)
	}
	m.w.Fatalf("all of %d tries failed, the last with: %v", tries, err)
}

func TestACallerWhoGivesUpTooSoonIsServedOnALaterTry(t *testing.T) {
	for name, c := range map[string]struct {
		slow  func(*world, time.Duration)
		needs time.Duration
	}{
		"a slow start":                    {(*world).startsTake, 10 * time.Second},
		"a start longer than IdleTimeout": {(*world).startsTake, 4 * time.Minute},
		"a slow load":                     {(*world).loadsTake, 30 * time.Second},
		"a runtime that listens late":     {func(w *world, d time.Duration) { w.listenAfter(100*time.Millisecond, d) }, 15 * time.Second},
		"a slow start and a late runtime": {func(w *world, d time.Duration) { w.listenAfter(5*time.Second, d) }, 15 * time.Second},
	} {
		for pool, env := range map[string]poolmgr.Environment{"a pool": {}, "a pool that rests at zero": {MinWarm: none}, "no pool": poolless("env")} {
			for _, pause := range []time.Duration{5 * time.Second, 40 * time.Second, 170 * time.Second} {
				inSubworld(t, fmt.Sprintf("%s, %s, every %v", name, pool, pause), func(w *world) {
					c.slow(w, c.needs)
					w.start(poolmgr.Config{Logger: unlogged}, env).wantServedOnALaterTry(fn("f"), c.needs, pause)
				})
			}
		}
	}
}

func TestAtACapAnotherEnvironmentsColdStartsDoNotKeepALaterTryFromBeingServed(t *testing.T) {
	for pool, env := range map[string]poolmgr.Environment{"a pool": {}, "no pool": poolless("env")} {
		for _, pause := range []time.Duration{5 * time.Second, 40 * time.Second} {
			inSubworld(t, fmt.Sprintf("%s, every %v", pool, pause), func(w *world) {
				const startTime = 10 * time.Second
				w.startsBy()
				env.Template = fake.Start{Delay: startTime}
				m := w.start(poolmgr.Config{MaxPods: 4}, env, poolmgr.Environment{Name: "busy", Template: oldImage})
				stop := m.keepCalling(time.Second, series("busy", "new", 1000)...)
				defer stop()
				pass(30 * time.Second)
				m.wantServedOnALaterTry(fn("f"), startTime, pause)
				w.wantNoErrors(stop())
			})
		}
	}
}

func TestWorkForACallerWhoNeverComesBackIsNotKeptForEver(t *testing.T) {
	for name, start := range map[string]fake.Start{
		"a slow start":    {Delay: 10 * time.Second},
		"a blocked start": {Delay: 10 * time.Second, Block: "no such image"},
		"a failing start": {Delay: 10 * time.Second, Fail: "exit code 1"},
	} {
		for pool, env := range map[string]poolmgr.Environment{"a pool": {}, "no pool": poolless("env")} {
			inSubworld(t, name+", "+pool, func(w *world) {
				w.startsBy()
				env.Template = start
				m := w.start(poolmgr.Config{Logger: unlogged}, env)
				wantError(w, m.callWithin(w.Context(), time.Second, fn("f")), context.DeadlineExceeded)
				pass(15 * time.Minute)
				between(w, "pods", len(w.cluster.Pods()), 0, 0)
				between(w, "later creates", m.createsDuring(5*time.Minute), 0, 0)
			})
		}
	}
}

func TestASpecializationsWaitIsATimeThatSomeCallerWaited(t *testing.T) {
	const patience, delay = 2 * time.Second, 4 * time.Minute
	for cause, hinder := range map[string]func(*instance){
		"a slow start": func(m *instance) { m.w.startsTake(delay) },
		"a full cap":   func(m *instance) { time.AfterFunc(delay, m.acquire(fn("busy")).Release) },
	} {
		for how, interval := range map[string]time.Duration{"overlap": 700 * time.Millisecond, "leave gaps": 3300 * time.Millisecond} {
			inSubworld(t, cause+", and callers who "+how, func(w *world) {
				m := w.start(poolmgr.Config{MaxPods: 1})
				hinder(m)
				defer arrivals(interval, func(ctx context.Context, _ int) {
					if err := m.callWithin(ctx, patience, fn("f")); err != nil && ctx.Err() == nil && !errors.Is(err, context.DeadlineExceeded) {
						w.Errorf("a call failed: %v", err)
					}
				})()
				pass(delay + 30*time.Second)
				reported := 0
				for _, e := range eventsOf[poolmgr.Specialization](m) {
					if e.Function == "f" {
						reported++
						between(w, "Wait", e.Wait, 0, patience)
						between(w, "Total", e.Total, e.Wait, patience+max(e.Load, e.Mark))
					}
				}
				equal(w, "specializations", reported, 1)
			})
		}
	}
}
