package poolmgr_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/fake"
)

func TestALivePeerIsLeftAloneAndACrashedOneCleanedUpOnTime(t *testing.T) {
	inWorld(t, func(w *world) {
		a := w.start(poolmgr.Config{MaxFunctionTimeout: 10 * time.Minute})
		a.acquire(fn("f"))
		b := w.start(poolmgr.Config{})
		pass(time.Hour)
		w.wantPods("", 3)
		a.crash()
		pass(14 * time.Second)
		w.wantPods("", 3)
		pass(time.Second)
		w.wantPods("", 0)
		pass(10*time.Minute - time.Second)
		w.wantPods("f", 1)
		pass(2 * time.Second)
		w.wantPods("f", 0)
		equal(w, "heartbeats", len(w.cluster.Heartbeats()), 1)
		equal(w, "removals", b.removals(), map[poolmgr.Reason]int{poolmgr.ReasonLeftover: 4})
	})
}

func TestAThirdInstanceFinishesACleanUpNoEarlierThanItsDeadline(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b := w.start(poolmgr.Config{}), w.start(poolmgr.Config{})
		a.acquire(fn("f"))
		a.crash()
		pass(2 * time.Minute)
		b.crash()
		w.start(poolmgr.Config{MaxFunctionTimeout: time.Second})
		pass(3*time.Minute + 15*time.Second)
		w.wantPods("f", 1)
		pass(2 * time.Minute)
		w.wantPods("f", 0)
		equal(w, "heartbeats", len(w.cluster.Heartbeats()), 1)
	})
}

func TestAnotherScopeIsNeverTouched(t *testing.T) {
	inWorld(t, func(w *world) {
		a := w.start(poolmgr.Config{})
		a.acquire(fn("f"))
		a.crash()
		w.start(poolmgr.Config{Scope: "other", Handover: true})
		pass(time.Hour)
		equal(w, "pods", len(w.cluster.Pods()), 4)
	})
}

func TestPodsWhoseOwnerHasNoHeartbeatAreCleanedUp(t *testing.T) {
	inWorld(t, func(w *world) {
		for name, record := range map[string]backend.Record{
			"warm": {Owner: "gone", State: backend.StateWarm},
			"busy": {Owner: "gone", State: "from-a-later-release", Function: "f", Details: "?"},
		} {
			must(w, w.cluster.CreatePod(w.Context(), backend.CreateRequest{Scope: "default", Name: name, Record: record}))
		}
		w.start(poolmgr.Config{})
		w.wantExists("warm", false)
		pass(5*time.Minute - time.Second)
		w.wantExists("busy", true)
		pass(time.Second)
		w.wantExists("busy", false)
	})
}

func TestAfterALongOutageNobodyIsTakenForDeadAndWarmFunctionsWereServed(t *testing.T) {
	for name, hang := range map[string]bool{"calls fail": false, "calls hang": true} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, func(w *world) {
				a, b := w.start(poolmgr.Config{}), w.start(poolmgr.Config{})
				both, pods, ids := []*instance{a, b}, map[*instance]string{}, map[*instance]string{}
				for _, m := range both {
					pods[m], ids[m] = m.call(fn("f")), m.Stats().Instance
					synctest.Wait()
					if m.conn.SetOutage(!hang); hang {
						m.setHook(func(ctx context.Context, _ fake.Call, _ func() error) error { <-ctx.Done(); return ctx.Err() })
					}
				}
				for range 120 {
					for _, m := range both {
						equal(w, "wait", timed(func() { equal(w, "pod", m.call(fn("f")), pods[m]) }), 0)
					}
					pass(time.Second)
				}
				contains(w, a.Stats().BackendError, "heartbeat")
				for _, m := range both {
					m.conn.SetOutage(false)
					m.setHook(nil)
					pass(7 * time.Second)
				}
				pass(time.Minute)
				for _, m := range both {
					equal(w, "id", m.Stats().Instance, ids[m])
					equal(w, "pod", m.call(fn("f")), pods[m])
					equal(w, "error", m.Stats().BackendError, "")
				}
			})
		})
	}
}

func TestALaggingWatchKillsNoPeer(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b := w.start(poolmgr.Config{HeartbeatTimeout: time.Second}), w.start(poolmgr.Config{})
		held := a.acquire(fn("f"))
		b.conn.SetLag(10 * time.Second)
		pass(time.Minute)
		between(w, "suspicions", b.count(fake.OpMarkDead), 1, 60)
		must(w, held.Err())
	})
}

// A heartbeat holds no time, so there is nothing for clocks to disagree on: instances whose
// clocks start ten minutes apart, and whose beats are far apart, see only change or silence.
func TestInstancesWhoseClocksDifferDoNotTakeEachOtherForDead(t *testing.T) {
	inWorld(t, func(w *world) {
		a := w.start(poolmgr.Config{})
		first := w.cluster.Heartbeats()[0]
		pass(10 * time.Minute)
		b := w.start(poolmgr.Config{})
		for _, h := range w.cluster.Heartbeats() {
			if h.Instance == b.Stats().Instance {
				h.Instance = first.Instance
				equal(w, "a first heartbeat ten minutes later", h, first)
			}
		}
		pass(time.Hour)
		equal(w, "suspicions", a.count(fake.OpMarkDead)+b.count(fake.OpMarkDead), 0)
	})
}

// freeze holds the instance's calls and events, whatever their context, until thaw is called.
func (m *instance) freeze() (thaw func()) {
	synctest.Wait()
	thawed := make(chan struct{})
	m.conn.SetLag(24 * time.Hour)
	m.setHook(func(_ context.Context, _ fake.Call, do func() error) error { <-thawed; return do() })
	return func() {
		m.conn.SetLag(0)
		close(thawed)
		m.conn.BreakWatches()
	}
}

func TestAFrozenInstanceTriesAHeartbeatBeforeItHandsOutAnAddressAndRejoins(t *testing.T) {
	inWorld(t, func(w *world) {
		a := w.start(poolmgr.Config{})
		w.start(poolmgr.Config{})
		held, id := a.acquire(fn("f")), a.Stats().Instance
		thaw := a.freeze()
		pass(time.Minute)
		equal(w, "touch", a.Touch(fn("f"), held.Address()), false)
		next := a.begin(fn("f"))
		next.wantWaiting()
		thaw()
		differ(w, "pods", next.get().Pod().Name, held.Pod().Name)
		differ(w, "ids", a.Stats().Instance, id)
		wantError(w, held.Err(), poolmgr.ErrPodLost, "taken for dead")
		w.wantExists(held.Pod().Name, true)
		pass(6 * time.Minute)
		w.wantExists(held.Pod().Name, false)
	})
}

func TestWarmRequestsDoNotWaitForTheFirstRenewalAfterASlowStart(t *testing.T) {
	for _, slow := range []fake.Op{fake.OpCreateHeartbeat, fake.OpWatch} {
		inSubworld(t, string(slow), func(w *world) {
			conn := w.cluster.Connect()
			conn.SetHook(func(ctx context.Context, call fake.Call, do func() error) error {
				switch call.Op {
				case slow:
					time.Sleep(12 * time.Second)
				case fake.OpRenewHeartbeat:
					<-ctx.Done()
					return ctx.Err()
				}
				return do()
			})
			m, err := poolmgr.New(w.Context(), poolmgr.Config{
				Backend: conn, Specializer: poolmgr.SpecializerFunc(w.specialize), Logger: unlogged,
				Environments: []poolmgr.Environment{{Name: "env"}}, HeartbeatTimeout: 15 * time.Second,
			})
			must(w, err)
			defer func() { must(w, m.Close(w.Context())) }()
			must(w, m.Load(w.Context(), fn("f")))
			for range 20 {
				equal(w, "wait", timed(func() {
					lease, err := m.Acquire(w.Context(), fn("f"))
					must(w, err)
					lease.Release()
				}), 0)
				pass(500 * time.Millisecond)
			}
		})
	}
}

func TestAFrozenInstanceThatNobodyGaveUpOnKeepsItsPods(t *testing.T) {
	inWorld(t, func(w *world) {
		m := w.start(poolmgr.Config{})
		pod := m.call(fn("f"))
		thaw := m.freeze()
		pass(time.Minute)
		next := m.begin(fn("f"))
		thaw()
		equal(w, "pod", next.get().Pod().Name, pod)
	})
}
