package poolmgr_test

import (
	"context"
	"fmt"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/fake"
)

func TestALostPodLeavesTheCacheAndItsLeasesAreTold(t *testing.T) {
	for cause, lose := range map[string]func(*instance, string){
		"out of memory":  func(m *instance, pod string) { m.conn.SetPhase(pod, backend.Failed, "out of memory") },
		"it was deleted": func(m *instance, pod string) { m.conn.Remove(pod) },
		"deleted": func(m *instance, pod string) { // in a gap between watches
			m.conn.Vanish(pod)
			m.conn.BreakWatches()
			pass(time.Second)
		},
		"was deleted": func(m *instance, pod string) { // while the watch is silent
			m.conn.SetLag(24 * time.Hour)
			m.conn.Remove(pod)
			m.conn.SetLag(0)
			pass(25 * time.Second)
		},
	} {
		t.Run(cause, func(t *testing.T) {
			inWorld(t, func(w *world) {
				m := w.start(poolmgr.Config{})
				held := m.acquire(limited("f", 1, 1))
				synctest.Wait()
				lose(m, held.Pod().Name)
				equal(w, "done", isClosed(held.Done()), true)
				wantError(w, held.Err(), poolmgr.ErrPodLost, cause, held.Pod().Name, `"f"`)
				differ(w, "pods", m.call(limited("f", 1, 1)), held.Pod().Name)
				held.Release()
				w.wantExists(held.Pod().Name, false)
			})
		})
	}
}

func TestATerminatingPodGetsNoNewRequestButMayFinishItsOwn(t *testing.T) {
	inWorld(t, func(w *world) {
		m := w.start(poolmgr.Config{})
		held := m.acquire(fn("f"))
		w.cluster.SetPhase(held.Pod().Name, backend.Deleting, "")
		equal(w, "done", isClosed(held.Done()), false)
		differ(w, "pods", m.call(fn("f")), held.Pod().Name)
		w.cluster.Remove(held.Pod().Name)
		equal(w, "done", isClosed(held.Done()), true)
	})
}

func TestAReusedAddressBelongsToItsNewPodAlone(t *testing.T) {
	inWorld(t, func(w *world) {
		w.cluster.ReuseAddresses(true)
		m := w.start(poolmgr.Config{}, poolmgr.Environment{MinWarm: none, MaxWarm: none})
		old := m.acquire(fn("f"))
		old.Release()
		synctest.Wait()
		reveal := w.cluster.Vanish(old.Pod().Name)
		heir := m.acquire(fn("g"))
		heir.Release()
		equal(w, "address", heir.Address(), old.Address())
		equal(w, "touch", m.Touch(fn("f"), old.Address()), false)
		differ(w, "addresses", m.acquire(fn("f")).Address(), old.Address())

		pass(2 * time.Minute)
		reveal()
		w.wantExists(heir.Pod().Name, true)
		pass(time.Minute)
		w.wantExists(heir.Pod().Name, false)
	})
}

func TestAnAddressThatAPeersPodTookIsNotHandedOut(t *testing.T) {
	inWorld(t, func(w *world) {
		w.cluster.ReuseAddresses(true)
		lean := poolmgr.Environment{MinWarm: none, MaxWarm: none}
		a, b := w.start(poolmgr.Config{}, lean), w.start(poolmgr.Config{}, lean)
		old := a.acquire(fn("f"))
		synctest.Wait()
		w.cluster.Vanish(old.Pod().Name)
		equal(w, "address", b.acquire(fn("g")).Address(), old.Address())
		equal(w, "done", isClosed(old.Done()), true)
	})
}

func TestAPodThatWasAdoptedUnreadyLosesItsAddressLikeAnyOther(t *testing.T) {
	inWorld(t, func(w *world) {
		w.cluster.ReuseAddresses(true)
		lean := poolmgr.Environment{MinWarm: none, MaxWarm: none}
		a := w.start(poolmgr.Config{Handover: true}, lean)
		pod := a.call(session("f"))
		w.cluster.SetPhase(pod, backend.Pending, "")
		b := w.start(poolmgr.Config{Handover: true}, lean)
		a.close()
		w.cluster.SetPhase(pod, backend.Ready, "")
		old := b.acquire(session("f"))
		equal(w, "pod", old.Pod().Name, pod)
		w.cluster.Vanish(pod)
		equal(w, "address", b.acquire(fn("g")).Address(), old.Address())
		equal(w, "done", isClosed(old.Done()), true)
	})
}

func TestAPodWhoseAddressIsTakenDuringItsAdoptionIsNotUsed(t *testing.T) {
	for _, byPeer := range []bool{false, true} {
		inSubworld(t, fmt.Sprint("by a peer ", byPeer), func(w *world) {
			w.cluster.ReuseAddresses(true)
			lean := poolmgr.Environment{MinWarm: none, MaxWarm: none}
			a, b := w.start(poolmgr.Config{Handover: true}, lean), w.start(poolmgr.Config{Handover: true}, lean)
			taker := b
			if byPeer {
				taker = w.start(poolmgr.Config{}, lean)
			}
			old := a.acquire(fn("f"))
			old.Release()
			b.setHook(func(_ context.Context, call fake.Call, do func() error) error {
				err := do()
				if call.Op == fake.OpUpdatePod && call.Name == old.Pod().Name {
					time.Sleep(2 * time.Second) // the reply is slow
				}
				return err
			})
			go a.close()
			pass(time.Second)
			reveal := w.cluster.Vanish(old.Pod().Name)
			heir := taker.acquire(fn("g"))
			equal(w, "address", heir.Address(), old.Address())
			pass(2 * time.Second)
			differ(w, "addresses", b.acquire(fn("f")).Address(), old.Address())
			must(w, heir.Err())
			reveal()
		})
	}
}

func TestAnUnreadyPodGetsNoRequestsAndEndsUpInUseOrDeleted(t *testing.T) {
	inWorld(t, func(w *world) {
		m := w.start(poolmgr.Config{})
		first := m.call(fn("f"))
		w.cluster.SetPhase(first, backend.Pending, "")
		synctest.Wait()
		differ(w, "pods", m.call(fn("f")), first)
		w.cluster.SetPhase(first, backend.Ready, "")
		defer m.load(fn("f"), 1, time.Second)()
		pass(5 * time.Minute)
		w.wantPods("f", 1)

		only := m.call(limited("g", 1, 1))
		w.cluster.SetPhase(only, backend.Pending, "")
		synctest.Wait()
		differ(w, "pods", m.call(limited("g", 1, 1)), only)
		w.wantExists(only, false)
	})
}

func TestAWatchThatHangsBeforeItHasListedIsRestarted(t *testing.T) {
	inWorld(t, func(w *world) {
		m := w.start(poolmgr.Config{})
		var hung atomic.Bool
		m.setHook(func(ctx context.Context, call fake.Call, do func() error) error {
			if call.Op == fake.OpWatch && !hung.Swap(true) {
				<-ctx.Done()
				return ctx.Err()
			}
			return do()
		})
		m.conn.BreakWatches()
		between(w, "wait", timed(func() { m.call(fn("f")) }), 2*time.Minute, 3*time.Minute)
	})
}
