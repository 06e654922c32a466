package poolmgr_test

import (
	"context"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/fake"
)

var handover = poolmgr.Config{Handover: true}

func (m *instance) close() {
	m.w.Helper()
	must(m.w.T, m.Close(context.Background()))
}

func TestASuccessorAdoptsWhatAClosingInstanceLeaves(t *testing.T) {
	for name, overlap := range map[string]bool{"started later": false, "running already": true} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, func(w *world) {
				a := w.start(handover)
				functions, pods := []poolmgr.Function{fn("f"), limited("g", 2, 0), inMode("h", poolmgr.Stateful)}, []string{}
				for _, f := range functions {
					pods = append(pods, a.call(f))
				}
				used := a.acquire(inMode("once", poolmgr.SingleUse))
				time.AfterFunc(time.Second, used.Release)
				warm := w.pods("")
				var b *instance
				if overlap {
					b = w.start(handover)
				}
				a.close()
				if !overlap {
					b = w.start(handover)
				}
				for i, f := range functions {
					equal(w, "adopted", b.Stats().Functions[i].Adopted, 1)
					equal(w, "pod", b.call(f), pods[i])
				}
				equal(w, "warm pods", w.pods(""), warm)
				equal(w, "creates", b.count(fake.OpCreatePod), 0)
				equal(w, "adoptions", len(eventsOf[poolmgr.PodAdopted](b)), 6)
				w.wantPods("once", 0)
				equal(w, "heartbeats", len(w.cluster.Heartbeats()), 1)
			})
		})
	}
}

func TestTheHeartbeatGoesOnWhileASuccessorAdoptsManyPods(t *testing.T) {
	for name, c := range map[string]struct {
		adoption, least, most time.Duration
		beats                 int
	}{
		"slowly":     {adoption: time.Second, least: 20 * time.Second, most: 22 * time.Second, beats: 4},
		"not at all": {adoption: 5 * time.Second, least: 2 * time.Second, most: 3 * time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, func(w *world) {
				a, b := w.start(handover), w.start(handover)
				for i := range 640 {
					a.call(numbered(i))
				}
				b.setHook(func(_ context.Context, call fake.Call, do func() error) error {
					if call.Op == fake.OpUpdatePod {
						time.Sleep(c.adoption)
					}
					return do()
				})
				pass(time.Minute) // a young instance beats more often
				before := a.count(fake.OpRenewHeartbeat)
				between(w, "closing", timed(a.close), c.least, c.most)
				between(w, "heartbeats", a.count(fake.OpRenewHeartbeat)-before, c.beats, 7)
				b.setHook(nil)
				pass(time.Minute)
			})
		})
	}
}

func TestTwoInstancesNeverAdoptTheSamePod(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, c := w.start(handover), w.start(handover), w.start(handover)
		for i := range 20 {
			a.call(numbered(i))
		}
		synctest.Wait()
		b.failNext(fake.OpUpdatePod, 5, errInjected, true)
		a.close()
		pass(time.Minute)
		owners := map[string]int{}
		for _, e := range slices.Concat(eventsOf[poolmgr.PodAdopted](b), eventsOf[poolmgr.PodAdopted](c)) {
			if owners[e.Pod]++; owners[e.Pod] > 1 {
				t.Errorf("pod %s was adopted twice", e.Pod)
			}
		}
		equal(w, "adopted", len(owners), 23)
	})
}

func TestOutdatedPodsAreDeletedRatherThanAdoptedUnlessTheyHoldState(t *testing.T) {
	inWorld(t, func(w *world) {
		a := w.start(handover, poolmgr.Environment{Template: "v1"})
		a.call(fn("f"))
		state := a.call(inMode("s", poolmgr.Stateful))
		w.loadsTake(time.Minute / 2)
		half := a.begin(fn("half"))
		a.close()
		half.wantError(poolmgr.ErrClosed)
		w.wantPods("half", 0)
		old := w.pods("")

		b := w.start(handover, poolmgr.Environment{Template: "v2"})
		w.wantPods("f", 0)
		for _, pod := range old {
			w.wantExists(pod, false)
		}
		equal(w, "pod", b.call(inMode("s", poolmgr.Stateful)), state)
	})
}

func TestAfterACrashOnlySoundUnlimitedPodsAreAdopted(t *testing.T) {
	inWorld(t, func(w *world) {
		a := w.start(poolmgr.Config{})
		sound := a.call(fn("sound"))
		a.call(limited("limited", 5, 0))
		a.call(fn("limited later"))
		a.call(limited("limited later", 5, 0))
		a.acquire(fn("evicted"))
		a.Evict("evicted")
		w.loadsTake(time.Minute / 2)
		defer a.begin(fn("half")).cancel()
		a.crash()

		b := w.start(poolmgr.Config{Handover: true, IdleTimeout: time.Second, ReapInterval: time.Second})
		pass(15 * time.Second)
		equal(w, "adopted", eventsOf[poolmgr.PodAdopted](b), []poolmgr.PodAdopted{{Function: "sound", Environment: "env", Pod: sound}})
		pass(5*time.Minute - time.Second)
		for _, name := range []string{"sound", "limited", "limited later", "evicted", "half"} {
			w.wantPods(name, 1)
		}
		pass(2 * time.Second)
		for _, name := range []string{"sound", "limited", "limited later", "evicted", "half"} {
			w.wantPods(name, 0)
		}
	})
}

func TestAStatefulCallWaitsForItsPodToBeHandedOver(t *testing.T) {
	for name, leave := range map[string]func(*instance, *poolmgr.Lease){
		"by a crashed instance": func(a *instance, _ *poolmgr.Lease) { a.crash() },
		"by a closing one": func(a *instance, held *poolmgr.Lease) {
			go func() { _ = a.Close(context.Background()) }()
			time.AfterFunc(time.Minute, held.Release)
		},
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, func(w *world) {
				f := inMode("f", poolmgr.Stateful)
				a := w.start(handover)
				held := a.acquire(f)
				leave(a, held)
				equal(w, "pod", w.start(handover).call(f), held.Pod().Name)
			})
		})
	}
}

func TestALivePeersStatefulPodDelaysACallByAtMostOneRenewal(t *testing.T) {
	inWorld(t, func(w *world) {
		f := inMode("f", poolmgr.Stateful)
		theirs := w.start(handover).call(f)
		b := w.start(handover)
		between(w, "wait", timed(func() { differ(w, "pods", b.call(f), theirs) }), 0, 5*time.Second)
	})
}

func TestWarmPodsMakeWayForAnAdoptionAtACap(t *testing.T) {
	inWorld(t, func(w *world) {
		a := w.start(handover)
		b := w.start(poolmgr.Config{Handover: true, MaxPods: 3}, poolmgr.Environment{Eager: true})
		pod := a.call(fn("f"))
		a.close()
		equal(w, "pod", b.call(fn("f")), pod)
	})
}

func TestAnAdoptedPodThatWasLookedUpKeepsItsGrace(t *testing.T) {
	inWorld(t, func(w *world) {
		a := w.start(handover)
		_, err := a.Lookup(w.Context(), fn("f"))
		must(w, err)
		pass(time.Minute)
		equal(w, "closing", timed(a.close), 0)
		w.start(handover).Evict("f")
		pass(4*time.Minute - time.Second)
		w.wantPods("f", 1)
		pass(time.Second)
		w.wantPods("f", 0)
	})
}

func TestAnAdoptedPodGivesWayToAnotherMode(t *testing.T) {
	inWorld(t, func(w *world) {
		a := w.start(handover)
		shared := a.call(fn("f"))
		a.close()
		differ(w, "pods", w.start(handover).call(inMode("f", poolmgr.SingleUse)), shared)
		w.wantExists(shared, false)
	})
}

func TestWithoutHandoverOfferedPodsGetTheCleanUpRule(t *testing.T) {
	inWorld(t, func(w *world) {
		a := w.start(handover)
		pod := a.call(fn("f"))
		a.close()
		w.start(poolmgr.Config{})
		w.wantPods("", 0)
		pass(5*time.Minute - time.Second)
		w.wantExists(pod, true)
		pass(time.Second)
		w.wantExists(pod, false)
	})
}

// These strings are format version 1. They must never change; a new format adds its own.
const (
	storedHeartbeat = `{"format":1,"heartbeatTimeout":15000000000,"maxFunctionTimeout":600000000000,"handover":true,"closing":true}`
	storedOffer     = `{"format":1,"mode":"stateful","maxPods":100,"idleTimeout":3600000000000,"busyFor":600000000000}`
	storedLimited   = `{"format":1,"mode":"shared","concurrency":2,"maxPods":7}`
)

func TestDetailsAreWrittenAndReadInFormatVersion1(t *testing.T) {
	inWorld(t, func(w *world) {
		a := w.start(poolmgr.Config{Handover: true, MaxFunctionTimeout: 10 * time.Minute})
		stateful := poolmgr.Function{Name: "s", Environment: "env", Mode: poolmgr.Stateful, IdleTimeout: time.Hour}
		_, err := a.Lookup(w.Context(), stateful)
		must(w, err)
		pod := a.call(limited("f", 2, 7))
		a.close()
		equal(w, "heartbeat", w.cluster.Heartbeats()[0].Details, storedHeartbeat)
		for function, want := range map[string]string{"s": storedOffer, "f": storedLimited} {
			status, _ := w.status(w.pods(function)[0])
			equal(w, "details", status.Record.Details, want)
		}
		b := w.start(handover)
		equal(w, "mode", b.Stats().Functions[1].Mode, poolmgr.Stateful)
		equal(w, "pod", b.call(limited("f", 2, 7)), pod)
		pass(59 * time.Minute)
		w.wantPods("s", 1)
	})
}

func TestStateIsHandedOverDespiteACapAnEndlessLeaseOrUnreadiness(t *testing.T) {
	for name, hinder := range map[string]func(w *world, held *poolmgr.Lease){
		"a cap":            func(_ *world, held *poolmgr.Lease) { held.Release() },
		"an endless lease": func(*world, *poolmgr.Lease) {},
		"unreadiness": func(w *world, held *poolmgr.Lease) {
			held.Release()
			w.cluster.SetPhase(held.Pod().Name, backend.Pending, "")
			time.AfterFunc(time.Minute, func() { w.cluster.SetPhase(held.Pod().Name, backend.Ready, "") })
		},
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, func(w *world) {
				f := inMode("f", poolmgr.Stateful)
				a, b := w.start(handover), w.start(poolmgr.Config{Handover: true, MaxPods: 1, IdleTimeout: time.Hour})
				b.call(fn("idle"))
				held := a.acquire(f)
				hinder(w, held)
				synctest.Wait()
				a.close()
				f.ExistingOnly = true
				equal(w, "pod", b.call(f), held.Pod().Name)
			})
		})
	}
}

func TestStateThatALivePeerHoldsIsNotReportedLost(t *testing.T) {
	inWorld(t, func(w *world) {
		f := inMode("f", poolmgr.Stateful)
		a, b := w.start(handover), w.start(handover)
		pod := a.call(f)
		f.ExistingOnly = true
		synctest.Wait()
		b.fails(f, poolmgr.ErrPodElsewhere, a.Stats().Instance, pod)
		a.Evict("f")
		synctest.Wait()
		b.fails(f, poolmgr.ErrNoPod)
	})
}

func TestAPodThatWasEvictedBeforeItsHandoverIsNotAdopted(t *testing.T) {
	inWorld(t, func(w *world) {
		f := inMode("f", poolmgr.Stateful)
		a := w.start(handover)
		a.call(f)
		a.crash()
		b := w.start(handover)
		b.Evict("f")
		pass(time.Minute)
		f.ExistingOnly = true
		b.fails(f, poolmgr.ErrNoPod)
	})
}

func TestRemovingTheEnvironmentsFirstHandsNothingOver(t *testing.T) {
	inWorld(t, func(w *world) {
		m := w.start(handover)
		m.call(inMode("f", poolmgr.Stateful))
		must(w, m.RemoveEnvironment("env"))
		m.close()
		equal(w, "left", len(w.cluster.Pods())+len(w.cluster.Heartbeats()), 0)
	})
}
