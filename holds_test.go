package poolmgr_test

import (
	"context"
	"fmt"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/fake"
)

// lookUp returns the function's pod, and until when a request may run on it.
func (m *instance) lookUp(f poolmgr.Function) (pod string, until time.Time) {
	m.w.Helper()
	_, err := m.Lookup(m.w.Context(), f)
	must(m.w, err)
	return m.w.pods(f.Name)[0], time.Now().Add(maxFunctionTimeout)
}

func (w *world) wantHeld(pod string, until time.Time) {
	w.Helper()
	pass(time.Until(until) - time.Second)
	w.wantExists(pod, true)
	pass(time.Second)
	w.wantExists(pod, false)
}

func TestAnEvictedPodIsHeldForItsRequests(t *testing.T) {
	onNodes(t, func(w *world, all []*instance) {
		m := all[0]
		for _, f := range []poolmgr.Function{fn("f"), limited("g", 1, 2), session("s")} {
			l := m.acquire(f)
			w.cluster.Evict(l.Pod().Name)
			pass(0)
			differ(w, "the next request's pod", m.call(f), l.Pod().Name)
			pass(8 * time.Second)
			must(w, l.Err())
			w.wantExists(l.Pod().Name, true)
			l.Release()
			w.wantExists(l.Pod().Name, false)
		}

		idle := m.call(fn("idle"))
		w.cluster.Evict(idle)
		w.wantExists(idle, false)

		unseen, until := m.lookUp(fn("unseen"))
		w.cluster.Evict(unseen)
		w.wantHeld(unseen, until)
	})
}

func TestABorrowerHoldsAnEvictedPodThoughItsHomeHasGone(t *testing.T) {
	for name, leave := range map[string]func(*instance){"crashed": (*instance).crash, "closed": func(m *instance) { go m.Close(context.Background()) }} {
		inSubworld(t, name, func(w *world) {
			a, b, _ := w.trio(poolmgr.Config{})
			l := b.acquire(a.homed(fn("f")))
			pass(time.Second)
			leave(a)
			w.cluster.Evict(l.Pod().Name)
			pass(time.Minute)
			must(w, l.Err())
			w.wantExists(l.Pod().Name, true)
			l.Release()
			pass(2 * time.Second)
			w.wantExists(l.Pod().Name, false)
		})
	}
}

func TestAnEvictedPodThatWasLookedUpIsHeldWhoeverLeaves(t *testing.T) {
	closes := func(m *instance) { go m.Close(context.Background()) }
	leavings := map[string]func(home, user *instance){
		"its home crashes":   func(home, _ *instance) { home.crash(); fake.Crash(home) },
		"its home closes":    func(home, _ *instance) { closes(home) },
		"its user crashes":   func(_, user *instance) { user.crash(); fake.Crash(user) },
		"both of them close": func(home, user *instance) { closes(home); closes(user) },
	}
	for name, leave := range leavings {
		for _, after := range []time.Duration{0, 10 * time.Second} {
			inSubworld(t, fmt.Sprint(name, " after ", after), func(w *world) {
				a, b, _ := w.trio(poolmgr.Config{})
				pod, until := b.lookUp(a.homed(fn("f")))
				w.cluster.Evict(pod)
				pass(after)
				leave(a, b)
				w.wantHeld(pod, until)
			})
		}
	}
}

func TestCloseWaitsForAnEvictedPodThatOnlyItsInstanceHolds(t *testing.T) {
	inWorld(t, func(w *world) {
		a, _, _ := w.trio(poolmgr.Config{})
		pod, until := a.lookUp(a.homed(fn("f")))
		w.cluster.Evict(pod)
		pass(time.Second)
		ctx, cancel := context.WithTimeout(w.Context(), 10*time.Second)
		defer cancel()
		wantError(w, a.Close(ctx), context.DeadlineExceeded, "1 evicted")
		w.wantHeld(pod, until)
		equal(w, "the rest of Close", timed(a.close), 0)
	})
}

func TestAReplicaThatClosesSlowlyForAHoldTakesNoMoreShards(t *testing.T) {
	inWorld(t, func(w *world) {
		var log strings.Builder
		a := w.replica(poolmgr.Config{Logger: slog.New(slog.NewTextHandler(&log, &slog.HandlerOptions{Level: slog.LevelWarn}))})
		b := w.replica(poolmgr.Config{})
		pass(10 * time.Second)
		kept := b.call(b.homed(session("s")))
		pod, until := a.lookUp(a.homed(fn("f")))
		w.cluster.Evict(pod)
		go a.Close(context.Background())
		pass(time.Minute)
		equal(w, "warnings", log.String(), "")
		b.crash()
		w.wantHeld(pod, until)
		w.wantExists(kept, true)
	})
}

// unheld is a backend whose pods are of a kind that is never held.
type unheld struct{ *fake.Backend }

func (unheld) Hold(context.Context, backend.Pod) error { return nil }

func TestCloseWaitsForNoEvictedPodThatCannotBeHeld(t *testing.T) {
	inWorld(t, func(w *world) {
		a := w.replica(poolmgr.Config{})
		b, err := poolmgr.New(w.Context(), poolmgr.Config{
			Backend: unheld{w.cluster.Connect()}, Peers: w.cluster.Peers(),
			Specializer: poolmgr.SpecializerFunc(w.specialize), Environments: []poolmgr.Environment{{Name: "env"}},
		})
		must(w, err)
		pass(10 * time.Second)
		f := a.homed(fn("f"))
		_, err = b.Lookup(w.Context(), f)
		must(w, err)
		w.cluster.Evict(w.pods(f.Name)[0])
		pass(0)
		between(w, "Close", timed(func() { must(w, b.Close(w.Context())) }), 0, 5*time.Second)
	})
}

func TestCloseWaitsForNoEvictedPodThatHasGone(t *testing.T) {
	for _, watched := range []bool{true, false} {
		inSubworld(t, fmt.Sprint("watched ", watched), func(w *world) {
			a, b, _ := w.trio(poolmgr.Config{})
			pod, _ := b.lookUp(a.homed(fn("f")))
			w.cluster.Evict(pod)
			pass(time.Second)
			b.conn.SetOutage(!watched)
			pass(0)
			w.cluster.Remove(pod)
			b.conn.SetOutage(false)
			between(w, "Close", timed(b.close), 0, 5*time.Second)
		})
	}
}

func TestAPodThatIsEvictedAsItIsAdoptedIsHeldForTheOldOwnersLookup(t *testing.T) {
	inWorld(t, func(w *world) {
		old := w.start(poolmgr.Config{Handover: true})
		pod, until := old.lookUp(fn("f"))
		next := w.start(poolmgr.Config{Handover: true})
		next.setHook(func(_ context.Context, call fake.Call, do func() error) error {
			if call.Op == fake.OpUpdatePod && call.Name == pod {
				fake.Crash(old)
				w.cluster.Evict(pod)
				time.Sleep(time.Millisecond) // the watch tells of that first
			}
			return do()
		})
		old.crashed = true
		go old.Close(context.Background())
		w.wantHeld(pod, until)
	})
}

func TestAnIdlePodThatWasLookedUpIsNotHeldAgainstItsHome(t *testing.T) {
	inWorld(t, func(w *world) {
		w.cluster.SetNodes("n1")
		a, b, _ := w.trio(poolmgr.Config{})
		f := a.homed(fn("f"))
		f.IdleTimeout = time.Second
		pod, _ := b.lookUp(f)
		w.silence(true, "n1") // so that the pod is seen on its way out
		defer w.silence(false, "n1")
		pass(time.Minute)
		status, _ := w.status(pod)
		equal(w, "the idle pod's phase", status.Phase, backend.Deleting)
		between(w, "Close", timed(b.close), 0, 5*time.Second)
	})
}
