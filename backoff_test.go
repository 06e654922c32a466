package poolmgr_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/fake"
)

// longestPause outlasts a back-off of two minutes and its jitter.
const longestPause = 3 * time.Minute

// A podLoss is a way to lose a pod, and the reason that the backend gives for it, if any.
type podLoss struct {
	strike func(cluster *fake.Backend, pod string)
	reason string
}

var podLosses = map[string]podLoss{
	"fails":      {func(c *fake.Backend, pod string) { c.SetPhase(pod, backend.Failed, "OOMKilled") }, "OOMKilled"},
	"is deleted": {strike: (*fake.Backend).Remove},
	"terminates": {strike: func(c *fake.Backend, pod string) { c.SetPhase(pod, backend.Deleting, "") }},
}

// loseAfterLoading strikes each pod some time after it has loaded, until mend is called.
func (w *world) loseAfterLoading(loss podLoss, life time.Duration) (mend func()) {
	w.onLoad(func(_ context.Context, pod backend.Pod, _ poolmgr.Function) error {
		time.AfterFunc(life, func() { loss.strike(w.cluster, pod.Name) })
		return nil
	})
	return func() { w.onLoad(nil) }
}

func TestAFunctionWhosePodsDieYoungBacksOffTellsItsCallersAndRecovers(t *testing.T) {
	for way, loss := range podLosses {
		for _, life := range []time.Duration{100 * time.Millisecond, time.Second, 8 * time.Second} {
			inSubworld(t, fmt.Sprintf("each %s after %v", way, life), func(w *world) {
				mend := w.loseAfterLoading(loss, life)
				m := w.start(poolmgr.Config{Logger: unlogged})
				stop := m.keepCalling(130*time.Millisecond, fn("f"))
				defer stop()
				pass(time.Minute)
				between(w, "pods in the second minute", m.createsDuring(time.Minute), 0, 30)
				errs := stop()
				if !slices.ContainsFunc(errs, func(err error) bool { return strings.Contains(err.Error(), loss.reason) }) {
					w.Fatalf("no caller was told why, in %d errors", len(errs))
				}

				mend()
				pass(longestPause)
				stop = m.keepCalling(time.Second, fn("f"))
				defer stop()
				pass(time.Minute)
				w.wantNoErrors(stop())
			})
		}
	}
}

func TestANewTemplateEndsAFunctionsBackOff(t *testing.T) {
	inWorld(t, func(w *world) {
		w.breakLoads(loadFails)
		m := w.start(poolmgr.Config{Logger: unlogged}, poolmgr.Environment{Template: oldImage})
		for range 300 {
			pass(time.Second)
			m.fails(fn("bad"), errInjected)
		}
		w.onLoad(nil)
		m.fails(fn("bad"), errInjected) // it is in a pause
		must(w, m.SetEnvironment(poolmgr.Environment{Name: "env", Template: newImage}))
		must(w, m.callWithin(w.Context(), 5*time.Second, fn("bad")))
	})
}

func TestAFloorWhosePodsDieYoungBacksOffAndRecovers(t *testing.T) {
	for way, loss := range podLosses {
		for _, floor := range []int{1, 5} {
			inSubworld(t, fmt.Sprintf("each of %d %s", floor, way), func(w *world) {
				mend := w.loseAfterLoading(loss, 100*time.Millisecond)
				m := w.start(poolmgr.Config{Logger: unlogged})
				must(w, m.SetMinPods(limited("f", 1, 0), floor))
				pass(time.Minute)
				between(w, "pods in the second minute", m.createsDuring(time.Minute), 0, 30)
				mend()
				pass(longestPause + time.Minute)
				w.wantPods("f", floor)
			})
		}
	}
}

func TestDiscardingEveryYoungPodSlowsNewOnesAndFailsNoCall(t *testing.T) {
	for name, f := range map[string]poolmgr.Function{"shared": fn("f"), "limited": limited("f", 1, 0)} {
		for _, callers := range []int{1, 4} {
			inSubworld(t, fmt.Sprintf("%s, by %d", name, callers), func(w *world) {
				m := w.start(poolmgr.Config{Logger: unlogged})
				for range callers {
					defer inBackground(100*time.Millisecond, func(ctx context.Context, _ int) {
						if l, err := m.try(ctx, f); err == nil {
							l.Discard()
						} else if ctx.Err() == nil {
							w.Errorf("a call failed: %v", err)
						}
					})()
				}
				pass(time.Minute)
				before := w.loads()
				pass(time.Minute)
				between(w, "pods in the second minute", w.loads()-before, 0, 30)
				pass(longestPause)
				between(w, "pods in four minutes", w.loads()-before, 1, 4*30)
			})
		}
	}
}

// eachEnding runs a test for each way in which a pod can be taken from under a lease.
func eachEnding(t *testing.T, test func(w *world, end func(*poolmgr.Lease))) {
	inSubworld(t, "is discarded", func(w *world) { test(w, (*poolmgr.Lease).Discard) })
	for way, loss := range podLosses {
		inSubworld(t, way, func(w *world) {
			test(w, func(l *poolmgr.Lease) {
				loss.strike(w.cluster, l.Pod().Name)
				pass(0)
				l.Release()
			})
		})
	}
}

func TestOneYoungPodThatIsLostIsReplacedAtOnce(t *testing.T) {
	eachEnding(t, func(w *world, end func(*poolmgr.Lease)) {
		m := w.start(poolmgr.Config{})
		held := m.acquire(fn("f"))
		pass(100 * time.Millisecond)
		end(held)
		between(w, "the wait", timed(func() { differ(w, "pods", m.call(fn("f")), held.Pod().Name) }), 0, 100*time.Millisecond)
	})
}

func TestPodsThatServedForAWhileAreReplacedAtOnceHoweverOftenTheyAreLost(t *testing.T) {
	eachEnding(t, func(w *world, end func(*poolmgr.Lease)) {
		m := w.start(poolmgr.Config{Logger: unlogged})
		for range 20 {
			var held *poolmgr.Lease
			between(w, "the wait", timed(func() { held = m.acquire(fn("f")) }), 0, 100*time.Millisecond)
			pass(15 * time.Second)
			end(held)
		}
	})
}

func TestUsedSingleUsePodsCauseNoBackOff(t *testing.T) {
	test := func(w *world, end func(*poolmgr.Lease)) {
		m := w.start(poolmgr.Config{Logger: unlogged})
		for range 100 {
			var held *poolmgr.Lease
			between(w, "the wait", timed(func() { held = m.acquire(inMode("f", poolmgr.SingleUse)) }), 0, 100*time.Millisecond)
			pass(100 * time.Millisecond)
			end(held)
		}
	}
	inSubworld(t, "is released", func(w *world) { test(w, (*poolmgr.Lease).Release) })
	eachEnding(t, test)
}

func TestAPoolWhosePodsAreTakenAsTheyAppearBacksOffSaysWhyAndRecovers(t *testing.T) {
	const startTime = 50 * time.Millisecond
	for way, loss := range podLosses {
		for when, life := range map[string]time.Duration{
			"while starting": startTime / 2,
			"once ready":     startTime + 10*time.Millisecond,
			"a moment later": startTime + 500*time.Millisecond,
		} {
			inSubworld(t, "each "+way+" "+when, func(w *world) {
				w.cluster.SetStart(func(r backend.CreateRequest) fake.Start {
					time.AfterFunc(life, func() { loss.strike(w.cluster, r.Name) })
					return fake.Start{Delay: startTime}
				})
				m := w.start(poolmgr.Config{Logger: unlogged}, poolmgr.Environment{Eager: true})
				pass(time.Minute)
				creates, explained := 0, 0
				for range 60 {
					creates += m.createsDuring(time.Second)
					if why := m.env().LastError; why != "" && strings.Contains(why, loss.reason) {
						explained++
					}
				}
				between(w, "creates in the second minute", creates, 0, 60)
				between(w, "seconds of that minute in which LastError said why", explained, 45, 60)

				w.startsTake(startTime)
				pass(longestPause)
				w.wantPods("", 3)
				equal(w, "last error", m.env().LastError, "")
			})
		}
	}
}

func TestABurstOnATemplateThatExitsSpendsOneRoundOfPodsAndThenFew(t *testing.T) {
	inWorld(t, func(w *world) {
		w.startsBy()
		env := poolless("env")
		env.Template = fake.Start{Delay: time.Second, Fail: "exit 1"}
		m := w.start(poolmgr.Config{Logger: unlogged}, env)
		for _, call := range m.burst(series("env", "f", 100)) {
			call.wantError(poolmgr.ErrCannotStart, "exit 1")
		}
		between(w, "pods", m.count(fake.OpCreatePod), 100, 120)
	})
}

func TestOneWarmPodThatIsLostIsReplacedPromptly(t *testing.T) {
	for way, loss := range podLosses {
		inSubworld(t, way, func(w *world) {
			m := w.start(poolmgr.Config{}, poolmgr.Environment{Eager: true})
			pass(time.Second)
			loss.strike(w.cluster, w.pods("")[0])
			pass(2 * time.Second)
			equal(w, "warm pods", m.env().Pods.Warm, 3)
			between(w, "a cold start", timed(func() { m.call(fn("f")) }), 0, 0)
		})
	}
}

func TestATemplateThatCannotStartAtAFullCapFailsNoCallAndIsTriedRarely(t *testing.T) {
	for cause, start := range map[string]fake.Start{
		"is blocked":    {Delay: time.Second, Block: "no such image"},
		"exits":         {Delay: time.Second, Fail: "exit code 1"},
		"is refused":    {Delay: 2 * time.Second},
		"never listens": {Delay: 3 * time.Second},
	} {
		for _, caps := range [][2]int{{1, 0}, {2, 0}, {3, 0}, {0, 1}, {0, 3}} {
			inSubworld(t, fmt.Sprintf("it %s, with caps of %d and %d", cause, caps[0], caps[1]), func(w *world) {
				w.startsBy()
				env := poolmgr.Environment{Name: "env", Template: oldImage, MaxPods: caps[1], SpecializeTimeout: 6 * time.Second}
				m := w.start(poolmgr.Config{MaxPods: caps[0], Logger: unlogged}, env)
				bad, err := w.cluster.Fingerprint(start)
				must(w, err)
				var badPods sync.Map
				var made, tries atomic.Int64
				m.setHook(func(_ context.Context, call fake.Call, do func() error) error {
					if call.Op != fake.OpCreatePod {
						return do()
					}
					if call.Record.Fingerprint == bad {
						if cause == "is refused" {
							return fmt.Errorf("%w: by an admission rule", backend.ErrRefused)
						}
						badPods.Store(call.Name, true)
						tries.Add(1)
					}
					made.Add(1)
					return do()
				})
				w.onLoad(func(_ context.Context, pod backend.Pod, _ poolmgr.Function) error {
					if _, deaf := badPods.Load(pod.Name); deaf {
						return refused()
					}
					return nil
				})
				fns := series("env", "f", max(caps[0], caps[1]))
				m.callEach(fns)
				stop := m.keepCalling(2*time.Second, fns...)
				defer stop()

				env.Template = start
				must(w, m.SetEnvironment(env))
				pass(5 * time.Minute)
				made.Store(0)
				tries.Store(0)
				pass(5 * time.Minute)
				w.wantNoErrors(stop())
				between(w, "pods of the new template in the second five minutes", int(tries.Load()), 0, 12)
				between(w, "all pods in that time", int(made.Load()), 0, 30)

				stop = m.keepCalling(2*time.Second, fns...)
				defer stop()
				env.Template = newImage
				must(w, m.SetEnvironment(env))
				pass(2 * time.Minute)
				w.wantNoErrors(stop())
				w.wantAllOf(newImage)
			})
		}
	}
}

func TestATemplateThatStartsRollsOutAtACapOfOne(t *testing.T) {
	for use, callers := range map[string]func(*instance) (stop func()){
		"no calls": func(*instance) func() { return func() {} },
		"brief calls": func(m *instance) func() {
			stop := m.keepCalling(time.Second, fn("f"))
			return func() { m.w.wantNoErrors(stop()) }
		},
		"overlapping leases": func(m *instance) func() { return m.load(fn("f"), 3, 900*time.Millisecond) },
	} {
		for _, startTime := range []time.Duration{2 * time.Second, 90 * time.Second} {
			inSubworld(t, fmt.Sprintf("with %s and a start of %v", use, startTime), func(w *world) {
				w.startsBy()
				m := w.start(poolmgr.Config{MaxPods: 1, IdleTimeout: time.Hour}, poolmgr.Environment{Template: oldImage})
				m.call(fn("f"))
				defer callers(m)()
				pass(5 * time.Second)
				next := fake.Start{Delay: startTime}
				must(w, m.SetEnvironment(poolmgr.Environment{Name: "env", Template: next}))
				creates := m.createsDuring(2*startTime + time.Minute)
				w.wantAllOf(next)
				between(w, "creates", creates, 0, 5)
				between(w, "a call's wait", timed(func() { m.call(fn("f")) }), 0, 0)
			})
		}
	}
}

func TestAnOutageWhilePodsAreStartingFailsColdStartsAfterTenSeconds(t *testing.T) {
	for name, c := range map[string]struct {
		hang  bool
		calls time.Duration // how long after the outage begins
		most  time.Duration
	}{
		"calls fail, and the caller was waiting": {most: 15 * time.Second},
		"calls fail, and the caller comes later": {calls: 2 * time.Second, most: 17 * time.Second},
		// This outage shows only when a heartbeat has fallen due and timed out.
		"calls hang, and the caller was waiting": {hang: true, most: 25 * time.Second},
	} {
		for pool, env := range map[string]poolmgr.Environment{"a pool": {Eager: true}, "no pool": poolless("env")} {
			inSubworld(t, name+", with "+pool, func(w *world) {
				w.startsTake(5 * time.Second)
				m := w.start(poolmgr.Config{Logger: unlogged}, env)
				var call *pending
				if c.calls == 0 {
					call = m.begin(fn("f"))
				}
				pass(time.Second)
				if c.hang {
					m.conn.SetLag(24 * time.Hour)
					m.setHook(func(ctx context.Context, _ fake.Call, _ func() error) error { return loadHangs(ctx) })
				} else {
					m.conn.SetOutage(true)
				}
				mend := func() {
					m.setHook(nil)
					m.conn.SetLag(0)
					m.conn.SetOutage(false)
				}
				defer mend()
				between(w, "the time from the outage to the error", timed(func() {
					if call == nil {
						pass(c.calls)
						call = m.begin(fn("f"))
					}
					call.wantError(poolmgr.ErrCannotStart)
				}), 7*time.Second, c.most)

				mend()
				pass(time.Minute)
				m.call(fn("f"))
			})
		}
	}
}

func TestBriefOutagesWhileAPodIsStartingFailNoColdStart(t *testing.T) {
	inWorld(t, func(w *world) {
		w.startsTake(time.Minute)
		m := w.start(poolmgr.Config{Logger: unlogged})
		call := m.begin(fn("f"))
		for range 4 {
			pass(10 * time.Second)
			m.conn.SetOutage(true)
			pass(4 * time.Second)
			m.conn.SetOutage(false)
		}
		call.get()
		between(w, "the wait", call.took, time.Minute, time.Minute+5*time.Second)
	})
}
