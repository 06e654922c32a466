package poolmgr_test

import (
	"context"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/fake"
)

const writeTime = time.Second

func reserving(n int) poolmgr.Environment { return poolmgr.Environment{Eager: true, Reserve: n} }

func (m *instance) updatesTake(d time.Duration) {
	m.setHook(func(_ context.Context, call fake.Call, do func() error) error {
		if call.Op == fake.OpUpdatePod {
			time.Sleep(d)
		}
		return do()
	})
}

func (w *world) inState(state backend.State) (n int) {
	pass(0)
	for _, s := range w.cluster.Statuses() {
		if s.Record.State == state {
			n++
		}
	}
	return n
}

func (w *world) record(pod string) backend.Record {
	s, _ := w.status(pod)
	return s.Record
}

func TestAColdStartOnAReservedPodWaitsForNoWrite(t *testing.T) {
	inWorld(t, func(w *world) {
		m := w.start(poolmgr.Config{}, reserving(1))
		m.updatesTake(writeTime)
		for i := range 5 {
			equal(w, "reserved", []int{m.env().Reserved, w.inState(backend.StateReserved), m.env().Pods.Warm}, []int{1, 1, 3})
			f, pod := numbered(i), ""
			f.Tenant = "acme"
			equal(w, "the cold start", timed(func() { pod = m.call(f) }), 0)
			listed, err := m.List(w.Context(), poolmgr.Selector{AnyTenant: true})
			must(w, err)
			equal(w, "functions listed", len(listed), i+1)

			pass(time.Minute / 6)
			record := w.record(pod)
			equal(w, "what followed", []string{string(record.State), record.Function, w.cluster.Labels(pod).Tenant}, []string{"serving", f.Name, "acme"})
		}
	})
}

func TestReservingCostsNoMoreWrites(t *testing.T) {
	inWorld(t, func(w *world) {
		w.startsTake(time.Second)
		m := w.start(poolmgr.Config{}, reserving(3))
		pass(time.Minute)
		before := m.count(fake.OpUpdatePod)
		m.call(fn("f"))
		pass(10 * time.Second)
		equal(w, "updates, for the pod and its replacement", m.count(fake.OpUpdatePod)-before, 2)
	})
}

func TestALongLoadIsRecordedWhileItRuns(t *testing.T) {
	inWorld(t, func(w *world) {
		m := w.start(poolmgr.Config{}, reserving(3))
		w.loadsTake(10 * time.Second)
		call := m.begin(fn("f"))
		pass(time.Second)
		w.wantPods("f", 1)
		equal(w, "specializing", w.inState(backend.StateSpecializing), 1)
		call.get()
	})
}

func TestStateAndLabelsStillWaitForTheirRecord(t *testing.T) {
	labelled := fn("labelled")
	labelled.Labels = "egress=none"
	for _, f := range []poolmgr.Function{session("s"), labelled} {
		inWorld(t, func(w *world) {
			m := w.start(poolmgr.Config{}, reserving(3))
			m.updatesTake(writeTime)
			pod := ""
			equal(w, f.Name, timed(func() { pod = m.call(f) }), writeTime)
			equal(w, "its record", w.record(pod).Function, f.Name)
		})
	}
}

func TestColdStartsGoOnInAnOutageAsFarAsReservedPodsLast(t *testing.T) {
	withAndWithoutPeers(t, func(w *world, start starter) {
		m := start(poolmgr.Config{IdleTimeout: time.Hour}, reserving(2))
		pass(time.Minute)
		m.conn.SetOutage(true)
		pass(time.Minute)
		pods := []string{m.atOnce(fn("f0")), m.atOnce(fn("f1"))}
		m.fails(fn("f2"), poolmgr.ErrCannotStart)

		m.conn.SetOutage(false)
		pass(time.Minute)
		for i, pod := range pods {
			equal(w, "the function in its record", w.record(pod).Function, numbered(i).Name)
			equal(w, "its pod", m.atOnce(numbered(i)), pod)
		}
		equal(w, "reserved", m.env().Reserved, 2)
	})
}

func TestACrashAfterAnyWriteDeletesNoPodUnderARequestAndReusesNone(t *testing.T) {
	for writes := range int32(8) {
		for _, load := range []time.Duration{0, time.Second} {
			inWorld(t, func(w *world) {
				w.startsTake(time.Second)
				w.loadsTake(load)
				m := w.start(poolmgr.Config{Handover: true}, reserving(2))
				var made atomic.Int32
				m.setHook(func(_ context.Context, call fake.Call, do func() error) error {
					if call.Op == fake.OpUpdatePod && made.Add(1) > writes {
						return errInjected
					}
					return do()
				})
				pass(10 * time.Second)
				var inUse []string
				for i := range 2 {
					if l, err := m.within(5*time.Second, numbered(i)); err == nil {
						inUse = append(inUse, l.Pod().Name)
					}
					pass(100 * time.Millisecond)
				}
				between(w, "requests", len(inUse), min(int(writes), 2), 2)
				m.crash()

				next := w.start(poolmgr.Config{Handover: true, IdleTimeout: time.Hour}, reserving(2))
				pass(2 * heartbeatTimeout)
				for i := range 6 {
					next.call(numbered(i)) // the world checks that no pod is loaded twice
				}
				pass(maxFunctionTimeout - time.Minute)
				for _, pod := range inUse {
					w.wantExists(pod, true)
				}
				pass(2 * time.Minute)
				for _, s := range w.cluster.Statuses() {
					equal(w, fmt.Sprint("after ", writes, " writes, the owner of ", s.Pod), s.Record.Owner, next.id())
				}
				for _, e := range eventsOf[poolmgr.PodRemoved](next) {
					differ(w, "a removed pod's function", e.Function, "poolmgr-reserved")
				}
			})
		}
	}
}

func TestAPodWhoseTrueRecordIsRefusedDrains(t *testing.T) {
	inWorld(t, func(w *world) {
		m := w.start(poolmgr.Config{Logger: unlogged}, reserving(1))
		m.setHook(func(_ context.Context, call fake.Call, do func() error) error {
			if call.Op == fake.OpUpdatePod && call.Record.Function == "f" {
				return fmt.Errorf("a webhook says no: %w", backend.ErrRefused)
			}
			return do()
		})
		w.loadsTake(time.Second)
		l := m.acquire(fn("f"))
		pass(10 * time.Second)
		equal(w, "draining", m.env().Pods.Draining, 1)
		must(w, l.Err())
		w.wantExists(l.Pod().Name, true)

		l.Release()
		pass(10 * time.Second)
		w.wantExists(l.Pod().Name, false)
		before := m.count(fake.OpUpdatePod)
		pass(time.Minute)
		equal(w, "updates of a pod that has gone", m.count(fake.OpUpdatePod)-before, 0)

		for range 4 { // one lost pod starts no back-off
			if l, err := m.try(w.Context(), fn("f")); err == nil {
				pass(2 * time.Second)
				l.Release()
			}
		}
		contains(w, m.Stats().Functions[0].LastError, "did not record the claim", "a webhook says no")
	})
}

// withReservationsOnTheirWay gives a test a function that has an instance begin three which do not end.
func withReservationsOnTheirWay(t *testing.T, test func(w *world, reserve func(*instance))) {
	for name, write := range map[string]func(do func() error) error{
		"refused":      func(func() error) error { return backend.ErrRefused },
		"landing late": func(do func() error) error { time.Sleep(time.Minute); return do() },
		"slow to end":  func(do func() error) error { defer time.Sleep(time.Minute); return do() },
	} {
		inSubworld(t, name, func(w *world) {
			w.startsTake(time.Second)
			test(w, func(m *instance) {
				m.setHook(func(_ context.Context, call fake.Call, do func() error) error {
					if call.Record.State == backend.StateReserved {
						return write(do)
					}
					return do()
				})
				must(w, m.SetEnvironment(poolmgr.Environment{Name: "env", Eager: true, Reserve: 3}))
				pass(2 * time.Second)
			})
		})
	}
}

func TestAClaimDoesNotWaitForAReservationThatIsOnItsWay(t *testing.T) {
	withReservationsOnTheirWay(t, func(w *world, reserve func(*instance)) {
		m := w.start(poolmgr.Config{IdleTimeout: time.Hour})
		reserve(m)
		pod := m.atOnce(fn("f"))
		equal(w, "the function", w.record(pod).Function, "f")
		pass(2 * time.Minute)
		equal(w, "its state", w.record(pod).State, backend.StateServing)
		equal(w, "its pod", m.atOnce(fn("f")), pod)
	})
}

func TestAnOfferDoesNotWaitForAReservationThatIsOnItsWay(t *testing.T) {
	withReservationsOnTheirWay(t, func(w *world, reserve func(*instance)) {
		m := w.start(poolmgr.Config{Handover: true})
		reserve(m)
		must(w, m.Close(w.Context()))
		equal(w, "offered", w.inState(backend.StateOffered), 3)
	})
}

func TestAGiftIsNotLostToAReservationThatIsOnItsWay(t *testing.T) {
	withReservationsOnTheirWay(t, func(w *world, reserve func(*instance)) {
		home, giver := w.replica(poolmgr.Config{}, poolmgr.Environment{Name: "other"}), w.replica(poolmgr.Config{})
		pass(time.Minute)
		reserve(giver)
		pod := giver.atOnce(home.homed(fn("f")))
		pass(2 * time.Minute)
		equal(w, "its owner", w.record(pod).Owner, home.id())
		equal(w, "pods given", giver.removals()[poolmgr.ReasonHandedOver], 1)
	})
}

func TestReservedPodsAreHandedOverAsWarmOnes(t *testing.T) {
	inWorld(t, func(w *world) {
		w.startsTake(time.Second)
		m := w.start(poolmgr.Config{Handover: true}, reserving(3))
		pass(time.Minute)
		pod := m.call(fn("f")) // its record is still the reserved one
		must(w, m.Close(w.Context()))
		equal(w, "offered", w.inState(backend.StateOffered), 3)
		w.wantPods("", 2)

		next := w.start(poolmgr.Config{Handover: true}, reserving(1))
		equal(w, "its pod", next.atOnce(fn("f")), pod)
		equal(w, "adopted, and reserved", []int{len(eventsOf[poolmgr.PodAdopted](next)), next.env().Reserved}, []int{3, 1})
	})
}

func TestABorrowerUsesAReservedPodUnlessANewHomeWouldHaveToCountIt(t *testing.T) {
	inWorld(t, func(w *world) {
		w.startsTake(time.Second)
		home, borrower, _ := w.trio(poolmgr.Config{}, reserving(3))
		home.updatesTake(writeTime)
		f := home.homed(fn("f"))
		var l *poolmgr.Lease
		equal(w, "a cold start", timed(func() { l = borrower.acquire(f) }), 0)
		output, err := borrower.ReadOutput(w.Context(), f, poolmgr.OutputOptions{Pod: l.Pod().Name})
		must(w, err)
		must(w, output.Close())
		equal(w, "one under a MaxPods", timed(func() { borrower.call(home.homed(limited("g", 1, 2))) }), writeTime)

		home.setHook(nil)
		must(w, home.Close(w.Context()))
		equal(w, "its pod at the next home", borrower.call(f), l.Pod().Name)
	})
}

func TestAReservedPodOutlivesItsHomeForABorrowersRequest(t *testing.T) {
	inWorld(t, func(w *world) {
		w.startsTake(time.Second)
		home, borrower, _ := w.trio(poolmgr.Config{}, reserving(3))
		f := home.homed(fn("f"))
		l := borrower.acquire(f)
		home.crash()
		pass(maxFunctionTimeout)
		equal(w, "its state", w.record(l.Pod().Name).State, backend.StateReserved)
		differ(w, "the function's pod", borrower.call(f), l.Pod().Name)
		l.Release()
		pass(2 * time.Minute)
		w.wantExists(l.Pod().Name, false)
	})
}

func TestAPoolThatFallsBackOnItsOldTemplateGoesOnReserving(t *testing.T) {
	inWorld(t, func(w *world) {
		w.startsBy()
		env := poolmgr.Environment{Name: "env", Eager: true, Reserve: 2, Template: oldImage}
		m := w.start(poolmgr.Config{Logger: unlogged}, env)
		pass(time.Minute)
		env.Template = fake.Start{Block: "no such image"}
		must(w, m.SetEnvironment(env))
		for i := range 4 {
			m.call(numbered(i))
			pass(10 * time.Second)
			equal(w, "reserved", m.env().Reserved, 2)
		}
	})
}

func TestANewHomeRecordsAnExactFunctionsPodFirstBeforeItHasHadACall(t *testing.T) {
	inWorld(t, func(w *world) {
		w.startsTake(time.Second)
		home, next := w.replica(poolmgr.Config{}, reserving(3)), w.replica(poolmgr.Config{}, reserving(3))
		pass(10 * time.Second)
		f := home.homed(limited("f", 1, 1))
		must(w, next.SetMinPods(f, 1))
		pass(time.Minute)
		must(w, home.Close(w.Context()))
		pass(time.Minute)

		next.updatesTake(writeTime)
		w.cluster.Remove(w.pods(f.Name)[0])
		pass(time.Minute)
		loads := eventsOf[poolmgr.Specialization](next)
		equal(w, "loads", len(loads), 1)
		equal(w, "the wait for its record", loads[0].Mark, writeTime)
	})
}
