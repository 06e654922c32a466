package poolmgr_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/fake"
)

// This file is the calls that reach every replica.

func TestEvictReachesEveryReplica(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, c := w.trio(poolmgr.Config{})
		f, other := a.homed(fn("f")), a.homed(fn("f"))
		other.Version = "2"
		must(w, b.SetMinPods(f, 2))
		held, kept := b.acquire(f), b.call(other)
		b.peers.SetDelay(100 * time.Millisecond)
		b.conn.SetLag(5 * time.Second)
		must(w, c.EvictAndWait(w.Context(), poolmgr.Selector{Name: f.Name, Versions: []string{""}}))
		differ(w, "pods", b.call(f), held.Pod().Name)
		equal(w, "the other version", b.atOnce(other), kept)
		pass(time.Minute)
		w.wantExists(held.Pod().Name, true)
		held.Release()
		pass(time.Second)
		w.wantPods(f.Name, 2)
		c.Evict(f.Name)
		pass(time.Second)
		w.wantPods(f.Name, 0)
	})
}

func TestAnEvictionOutlivesItsCallersPatienceAndTheHome(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, _ := w.trio(poolmgr.Config{Logger: unlogged})
		f := a.homed(session("f"))
		pod, home := b.call(f), a.id()
		a.crash()
		ctx, cancel := context.WithTimeout(w.Context(), 5*time.Second)
		defer cancel()
		wantError(w, b.EvictAndWait(ctx, poolmgr.Selector{Name: f.Name}), context.DeadlineExceeded, home, "does not answer")
		differ(w, "pods", b.call(f), pod)
	})
}

func TestAHomeThatWasTakenForDeadLeavesAnEvictionToItsSuccessor(t *testing.T) {
	for name, c := range map[string]struct {
		before func(*instance, poolmgr.Function)
		first  fake.Op // the call that brings it the news
	}{
		"it never had the pod": {func(*instance, poolmgr.Function) {}, fake.OpRenewHeartbeat},
		"the pod is idle":      {func(a *instance, f poolmgr.Function) { a.call(f) }, fake.OpDeletePod},
		"the pod has a lease":  {func(a *instance, f poolmgr.Function) { a.acquire(f) }, fake.OpWatchTable},
	} {
		inSubworld(t, name, func(w *world) {
			a, b, _ := w.trio(poolmgr.Config{Logger: unlogged})
			f := a.homed(session("f"))
			f.IdleTimeout = time.Hour
			c.before(a, f)
			pass(time.Second)
			a.conn.SetOutage(true)
			a.peers.SetCut(true)
			pass(time.Minute)
			pod, evicted := b.call(f), make(chan error, 1)
			go func() { evicted <- a.EvictAndWait(w.Context(), poolmgr.Selector{Name: f.Name}) }()
			pass(time.Second)
			a.setHook(func(_ context.Context, call fake.Call, do func() error) error {
				if call.Op != c.first {
					return errors.New("out of reach")
				}
				return do()
			})
			a.conn.SetOutage(false)
			pass(time.Minute)
			a.setHook(nil)
			a.peers.SetCut(false)
			must(w, <-evicted)
			differ(w, "pods", b.call(f), pod)
		})
	}
}

func TestAnEvictionWaitsForARecordThatMaySayThatThePodServes(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, _ := w.trio(poolmgr.Config{Logger: unlogged})
		f := a.homed(fn("f"))
		f.IdleTimeout = time.Hour
		a.setHook(func(ctx context.Context, call fake.Call, do func() error) error {
			if call.Record.State == backend.StateServing {
				_ = do() // it lands, and is not answered
			} else if call.Op != fake.OpDeletePod {
				return do()
			}
			<-ctx.Done()
			return ctx.Err()
		})
		pod, evicted := b.call(f), make(chan error, 1)
		pass(time.Second)
		go func() { evicted <- b.EvictAndWait(w.Context(), poolmgr.Selector{Name: f.Name}) }()
		pass(time.Second)
		a.crash()
		must(w, <-evicted)
		pass(time.Minute)
		differ(w, "pods", b.call(f), pod)
	})
}

func TestAnEvictionTakesAPodBackFromAHandover(t *testing.T) {
	cfg, f := poolmgr.Config{Handover: true, Logger: unlogged}, session("f")
	for name, busy := range map[string]poolmgr.Function{"it drains": f, "it is on offer": fn("other")} {
		inSubworld(t, name, func(w *world) {
			a := w.replica(cfg)
			pod, held, closed := a.call(f), a.acquire(busy), make(chan error, 1)
			go func() { closed <- a.Close(w.Context()) }()
			pass(5 * time.Second)
			a.Evict(f.Name)
			pass(time.Second)
			held.Release()
			must(w, <-closed)
			w.wantExists(pod, false)
		})
	}
	inSubworld(t, "its shard comes from a crashed home", func(w *world) {
		a, b, c := w.trio(cfg)
		f := a.homed(f)
		pod, evicted := a.call(f), make(chan error, 1)
		time.AfterFunc(30*time.Second, b.acquire(b.homed(fn("other"))).Release) // so that its Close outlasts the home's heartbeat
		c.close()
		a.crash()
		go func() { evicted <- b.EvictAndWait(w.Context(), poolmgr.Selector{Name: f.Name}) }()
		pass(time.Second)
		b.close()
		must(w, <-evicted)
		differ(w, "pods", w.replica(cfg).call(f), pod)
	})
}

func TestEvictAndWaitAndListWorkWithAndWithoutPeers(t *testing.T) {
	for _, peers := range []bool{false, true} {
		inSubworld(t, fmt.Sprint("peers ", peers), func(w *world) {
			start := w.start
			if peers {
				start = w.replica
			}
			a, b := start(poolmgr.Config{}), start(poolmgr.Config{})
			pass(10 * time.Second)
			f, g := session("f"), fn("g")
			if peers {
				f, g = b.homed(f), a.homed(g)
			}
			held, other := a.acquire(g), b.acquire(f)
			pass(time.Second)
			listing := func(f poolmgr.Function, home *instance, l *poolmgr.Lease, state backend.State) poolmgr.Listing {
				return poolmgr.Listing{Name: f.Name, Environment: "env", Mode: f.Mode, Home: home.id(), Pods: []poolmgr.ListedPod{{Name: l.Pod().Name, Instance: home.id(), State: state}}}
			}
			must(w, a.EvictAndWait(w.Context(), poolmgr.Selector{Name: g.Name}))
			want := []poolmgr.Listing{listing(f, b, other, backend.StateServing), listing(g, a, held, backend.StateDraining)}
			if !peers {
				want = want[1:]
			}
			got, err := a.List(w.Context(), poolmgr.Selector{})
			must(w, err)
			equal(w, "listing", got, want)

			wantError(w, a.EvictAndWait(w.Context(), poolmgr.Selector{Name: ""}), poolmgr.ErrInvalid, "Name")
			wantError(w, a.EvictAndWait(nil, poolmgr.Selector{Name: "f"}), poolmgr.ErrInvalid, "context") //nolint:staticcheck // that is the test
			held.Release()
			a.close()
			wantError(w, a.EvictAndWait(w.Context(), poolmgr.Selector{Name: "f"}), poolmgr.ErrClosed)
			_, err = a.List(w.Context(), poolmgr.Selector{})
			wantError(w, err, poolmgr.ErrClosed)
		})
	}
}

func TestAFloorIsTheHighestThatALiveReplicaHasSet(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, c := w.trio(poolmgr.Config{})
		f := a.homed(fn("f"))
		must(w, b.SetMinPods(f, 2))
		must(w, c.SetMinPods(f, 3))
		pass(10 * time.Minute)
		w.wantPods(f.Name, 3)
		c.crash()
		pass(10 * time.Minute)
		w.wantPods(f.Name, 2)
		a.close()
		pass(10 * time.Minute)
		w.wantPods(f.Name, 2)
		equal(w, "loads", w.loads(), 3)
		must(w, b.SetMinPods(f, 0))
		pass(10 * time.Minute)
		w.wantPods(f.Name, 0)
	})
}

func TestAFloorThatIsSentAgainBringsNoOldLimitsBack(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, c := w.trio(poolmgr.Config{})
		f := a.homed(limited("f", 0, 5))
		must(w, b.SetMinPods(f, 1))
		w.wantPods(f.Name, 1) // it does not wait for the home, which must hear of it first
		f.Concurrency, f.MaxPods = 1, 1
		c.acquire(f)
		call := c.begin(f)
		b.peers.BreakStreams()
		pass(5 * time.Second)
		defer call.cancel()
		call.wantWaiting()
	})
}

func TestSetMinPodsInTheWrongModeIsRefused(t *testing.T) {
	withAndWithoutPeers(t, func(w *world, start starter) {
		a := start(poolmgr.Config{Logger: unlogged})
		a.call(session("f"))
		wantError(w, a.SetMinPods(fn("f"), 2), poolmgr.ErrInvalid)
	})
}
