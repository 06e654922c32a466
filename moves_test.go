package poolmgr_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/fake"
	"github.com/poolmgr/poolmgr/internal/shard"
)

// This file is shards that move: when replicas start, close and crash.

func sessions(n int) (fns []poolmgr.Function) {
	for i := range n {
		fns = append(fns, session(fmt.Sprint("s", i)))
	}
	return fns
}

func (m *instance) wantSessions(pods map[string]string) {
	m.w.Helper()
	for name, pod := range pods {
		equal(m.w, name, m.call(existing(session(name))), pod)
	}
}

func TestARollingRestartUnderLoadFailsNoCallAndLosesNoState(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, c := w.trio(poolmgr.Config{})
		pods, f := a.callEach(sessions(50)), a.homed(limited("f", 1, 2))
		long := a.acquire(f)
		var (
			target  atomic.Pointer[instance]
			running gauge
			wg      sync.WaitGroup
		)
		target.Store(b)
		running.add(1)
		ctx, stop := context.WithCancel(w.Context())
		for range 5 {
			wg.Go(func() {
				for ctx.Err() == nil {
					began := time.Now()
					l, err := target.Load().Acquire(context.Background(), f)
					if errors.Is(err, poolmgr.ErrClosed) {
						continue
					} else if err != nil || time.Since(began) > 2*time.Second {
						w.Errorf("a call took %v, and got %v", time.Since(began), err)
						return
					}
					running.add(1)
					time.Sleep(50 * time.Millisecond)
					running.add(-1)
					l.Release()
				}
			})
		}
		for _, old := range []*instance{a, b, c} {
			target.Store(w.replica(poolmgr.Config{}))
			wg.Go(old.close)
			pass(1500 * time.Millisecond)
			target.Load().wantSessions(pods)
		}
		pass(45 * time.Second)
		equal(w, "the shards of a replica that waits for its lease", a.Stats().Shards, 0)
		must(w, long.Err())
		running.add(-1)
		long.Release()
		stop()
		wg.Wait()
		equal(w, "most at once", running.most, 2)
		equal(w, "loads", w.loads(), 52)
		equal(w, "heartbeats", len(w.cluster.Heartbeats()), 3)
	})
}

func TestAMoveKeepsLoansAndIdleClocks(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, c := w.trio(poolmgr.Config{ReapInterval: time.Second})
		idle, looked, standing, full := a.homed(limited("idle", 1, 1)), a.homed(fn("looked")), a.homed(fn("standing")), a.homed(limited("full", 1, 1))
		b.call(idle)
		_, err := a.Lookup(w.Context(), looked)
		must(w, err)
		pod, held := b.call(standing), b.acquire(full)
		pass(time.Minute)
		b.peers.SetDelay(10 * time.Millisecond)
		waiting := c.begin(full)
		between(w, "closing", timed(a.close), 0, time.Second)
		equal(w, "pod", b.atOnce(standing), pod)
		c.Evict(looked.Name)
		pass(2*time.Minute - time.Second)
		w.wantPods(idle.Name, 1)
		pass(3 * time.Second)
		w.wantPods(idle.Name, 0)
		waiting.wantWaiting()
		held.Release()
		equal(w, "pod", waiting.get().Pod(), held.Pod())
		pass(2*time.Minute - 3*time.Second)
		w.wantPods(looked.Name, 1)
		pass(3 * time.Second)
		w.wantPods(looked.Name, 0)
	})
}

// wantReapedIn checks that a function's one pod goes after so long, to within five seconds.
func (w *world) wantReapedIn(function string, d time.Duration) {
	w.Helper()
	pass(d - 5*time.Second)
	w.wantPods(function, 1)
	pass(10 * time.Second)
	w.wantPods(function, 0)
}

func TestALoanThatIsReturnedDuringAMoveRestartsTheIdleClock(t *testing.T) {
	for _, concurrency := range []int{0, 1} {
		inSubworld(t, fmt.Sprint("concurrency ", concurrency), func(w *world) {
			a, b, _ := w.trio(poolmgr.Config{ReapInterval: time.Second})
			f := a.homed(session("f"))
			f.Concurrency, f.IdleTimeout = concurrency, time.Minute
			lease := b.acquire(f)
			pass(2 * time.Minute)
			b.peers.SetDelay(100 * time.Millisecond)
			go a.close()
			lease.Release()
			b.close()
			w.wantReapedIn(f.Name, time.Minute)
		})
	}
}

func TestASessionIsNotIdleWhileAReplicaThatIsCutOffUsesIt(t *testing.T) {
	inSubworld(t, "under a lease that is written off", func(w *world) {
		a, b, _ := w.trio(poolmgr.Config{Logger: unlogged})
		f := a.homed(session("f"))
		f.Concurrency, f.IdleTimeout = 1, time.Minute
		lease := b.acquire(f)
		b.peers.SetCut(true)
		pass(4 * time.Minute)
		lease.Release()
		b.peers.SetCut(false)
		pass(30 * time.Second)
		equal(w, "pod", b.call(f), lease.Pod().Name)
		pass(10 * time.Minute)
		w.wantPods(f.Name, 0)
	})
	inSubworld(t, "on a loan from a home that has crashed", func(w *world) {
		a, b, c := w.trio(poolmgr.Config{Logger: unlogged, KeepAlive: poolmgr.Adaptive{}})
		pods := map[*instance]string{}
		fns := map[*instance]poolmgr.Function{}
		for name, m := range map[string]*instance{"f": b, "g": c} {
			f := a.homed(session(name))
			f.IdleTimeout = 5 * time.Minute
			fns[m], pods[m] = f, m.call(f)
		}
		b.peers.SetCutFrom(c.peers, true) // so whichever takes the shards cannot hear the other
		a.crash()
		for range 40 {
			pass(30 * time.Second)
			for m, f := range fns {
				m.atOnce(f)
			}
		}
		pass(2 * time.Minute)
		b.peers.SetCutFrom(c.peers, false)
		pass(time.Minute)
		for m, f := range fns {
			equal(w, "pod", m.call(f), pods[m])
		}
	})
}

func TestAMoveKeepsTheClockOfASessionThatWasOnlyLoaded(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, _ := w.trio(poolmgr.Config{ReapInterval: time.Second})
		f := a.homed(session("f"))
		f.IdleTimeout = time.Minute
		for range 4 {
			must(w, b.Load(w.Context(), f))
			pass(30 * time.Second)
		}
		a.close()
		w.wantReapedIn(f.Name, 30*time.Second)
	})
}

func TestAPodThatHasNoAddressWhenItsShardMovesIsReplaced(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, _ := w.trio(poolmgr.Config{})
		f := a.homed(session("f"))
		pod := a.call(f)
		w.cluster.SetPhase(pod, backend.Pending, "")
		w.cluster.ChangeAddress(pod, "")
		pass(time.Second)
		a.close()
		w.cluster.ChangeAddress(pod, "240.9.9.9:8888")
		w.cluster.SetPhase(pod, backend.Ready, "")
		pass(time.Second)
		lease := b.acquire(f)
		differ(w, "the address", lease.Address(), "")
		differ(w, "the pod", lease.Pod().Name, pod)
	})
}

func TestTheLastReplicaClosesAsALoneOneDoes(t *testing.T) {
	for _, together := range []bool{false, true} {
		for _, handover := range []bool{false, true} {
			inSubworld(t, fmt.Sprintf("together %t, handover %t", together, handover), func(w *world) {
				a, b, c := w.trio(poolmgr.Config{Handover: handover})
				pods, held := a.callEach(sessions(20)), c.acquire(a.homed(fn("held")))
				var wg sync.WaitGroup
				for _, m := range []*instance{a, b, c} {
					if wg.Go(m.close); !together {
						pass(5 * time.Second)
					}
				}
				pass(time.Minute)
				w.wantExists(held.Pod().Name, true)
				held.Release()
				between(w, "closing", timed(wg.Wait), 0, 3*time.Second)
				if handover {
					w.replica(poolmgr.Config{}).wantSessions(pods)
				} else {
					equal(w, "left", len(w.cluster.Pods())+len(w.cluster.Heartbeats()), 0)
				}
			})
		}
	}
}

func TestAReplicaAsksTheStoreBeforeItTakesItselfForTheLast(t *testing.T) {
	inWorld(t, func(w *world) {
		a := w.replica(poolmgr.Config{})
		pods := a.callEach(sessions(5))
		a.conn.SetLag(3 * time.Second)
		b := w.replica(poolmgr.Config{Logger: unlogged})
		a.close()
		b.wantSessions(pods)
	})
}

func TestCloseWaitsForALeaseOnAnotherReplicasPodOnlyForMaxFunctionTimeout(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, _ := w.trio(poolmgr.Config{})
		held := b.acquire(a.homed(fn("f")))
		between(w, "closing", timed(b.close), maxFunctionTimeout, maxFunctionTimeout+2*time.Second)
		wantError(w, held.Err(), poolmgr.ErrPodLost, "MaxFunctionTimeout")
		pass(time.Minute)
		w.wantExists(held.Pod().Name, true) // it was in use until then
	})
}

func TestStateIsNeverLostToACapAtAMove(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b := w.replica(poolmgr.Config{}), w.replica(poolmgr.Config{MaxPods: 3}, poolless("env"))
		pass(10 * time.Second)
		b.call(b.homed(fn("idle")))
		var fns []poolmgr.Function
		for _, name := range strings.Fields("p q r s t") {
			fns = append(fns, a.homed(session(name)))
		}
		pods, shared := a.callEach(fns), a.call(a.homed(fn("shared")))
		a.close()
		pass(time.Second)
		b.wantSessions(pods)
		w.wantExists(shared, false)
		equal(w, "pods", len(w.cluster.Pods()), 5)
	})
}

func TestAfterAMoveTheNewHomeRollsPodsAndLeavesState(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b := w.replica(poolmgr.Config{}, poolmgr.Environment{Template: "old"}), w.replica(poolmgr.Config{}, poolmgr.Environment{Template: "new"})
		pass(10 * time.Second)
		f, s := a.homed(fn("f")), a.homed(session("s"))
		old, state := b.call(f), b.call(s)
		equal(w, "template", w.recordOf(old).Fingerprint, w.recordOf(a.call(a.homed(fn("g")))).Fingerprint)
		w.loadsTake(time.Second)
		a.close()
		pass(10 * time.Second)
		w.wantExists(old, false)
		differ(w, "pods", b.atOnce(f), old)
		equal(w, "state", b.call(s), state)
	})
}

func TestWhenAHomeCrashes(t *testing.T) {
	for name, crash := range map[string]func(*instance){
		"its process": (*instance).crash,
		"its machine": func(m *instance) { m.crashed = true; m.conn.SetOutage(true); m.peers.SetCut(true) },
	} {
		inSubworld(t, name, func(w *world) {
			a, b, c := w.trio(poolmgr.Config{Logger: unlogged})
			standing, cold, s := a.homed(fn("standing")), a.homed(fn("cold")), a.homed(session("s"))
			capped, once := a.homed(limited("capped", 1, 1)), a.homed(inMode("once", poolmgr.SingleUse))
			must(w, b.SetMinPods(once, 1))
			pod, state, busy, spare := b.call(standing), b.call(s), a.acquire(capped), w.pods(once.Name)[0]
			pass(time.Second)
			crash(a)
			calls := []*pending{c.begin(existing(s)), c.begin(capped)}
			between(w, "a cold start that fails open", timed(func() { c.call(cold) }), 0, 2*time.Second)
			equal(w, "failed open", c.Stats().FailedOpen, 1)
			for range 400 {
				equal(w, "pod", b.atOnce(standing), pod)
				pass(100 * time.Millisecond)
			}
			equal(w, "state", calls[0].get().Pod().Name, state)
			differ(w, "pods", calls[1].get().Pod().Name, busy.Pod().Name)
			between(w, "the wait", max(calls[0].took, calls[1].took), time.Second, heartbeatTimeout+time.Second)
			differ(w, "pods", b.call(once), spare)
			equal(w, "failed open", c.Stats().FailedOpen, 0)
			pass(maxFunctionTimeout - 40*time.Second)
			w.wantExists(busy.Pod().Name, true)
			pass(time.Minute)
			w.wantExists(busy.Pod().Name, false)
			a.peers.SetCut(false)
		})
	}
}

func TestAStatefulPodIsHandedOutOnlyOnceItIsRecordedAsServing(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, _ := w.trio(poolmgr.Config{Logger: unlogged})
		f := a.homed(session("f"))
		pod := b.call(f)
		equal(w, "state", w.recordOf(pod).State, backend.StateServing)
		a.crash()
		pass(time.Minute)
		equal(w, "pod", b.call(existing(f)), pod)
	})
}

func TestATableWriteThatFailsOrLandsLateLeavesEveryShardOneHolder(t *testing.T) {
	for name, fault := range map[string]func(do func() error) error{
		"dropped": func(func() error) error { return errInjected },
		"refused": func(func() error) error { return backend.ErrRefused },
		"lost":    func(do func() error) error { _ = do(); return errInjected },
		"late": func(do func() error) error {
			time.AfterFunc(1500*time.Millisecond, func() { _ = do() })
			return errInjected
		},
	} {
		inSubworld(t, name, func(w *world) {
			a := w.replica(poolmgr.Config{Logger: unlogged})
			pods := a.callEach(sessions(64))
			var faults atomic.Int32
			a.setHook(func(_ context.Context, call fake.Call, do func() error) error {
				if call.Op == fake.OpReplaceTable && faults.Add(1) <= 5 {
					return fault(do)
				}
				return do()
			})
			b := w.replica(poolmgr.Config{})
			for range 40 {
				a.wantSessions(pods)
				b.wantSessions(pods)
				pass(500 * time.Millisecond)
			}
			equal(w, "shards", []int{a.Stats().Shards, b.Stats().Shards}, []int{32, 32})
		})
	}
}

func TestADiscardThatCrossesAMoveReachesTheNewHome(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, _ := w.trio(poolmgr.Config{IdleTimeout: time.Hour})
		f := a.homed(fn("f"))
		held := b.acquire(f)
		pass(time.Second)
		a.setHook(func(_ context.Context, call fake.Call, do func() error) error {
			time.Sleep(map[fake.Op]time.Duration{fake.OpReplaceTable: time.Second, fake.OpUpdatePod: 2 * time.Second, fake.OpDeletePod: 2 * time.Second}[call.Op])
			return do()
		})
		go a.close()
		pass(500 * time.Millisecond)
		held.Discard()
		pass(time.Minute)
		w.wantExists(held.Pod().Name, false)
	})
}

func TestAFrozenHomeThatWakesAfterItWasReplacedLendsNothingOfItsOwn(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, c := w.trio(poolmgr.Config{Logger: unlogged})
		f := a.homed(session("f"))
		f.Concurrency = 1
		pod := a.call(f)
		thaw := a.freeze()
		a.peers.SetCut(true)
		pass(time.Minute)
		held, call := b.acquire(f), a.begin(f)
		equal(w, "pod", held.Pod().Name, pod)
		a.peers.SetCut(false)
		pass(10 * time.Second)
		thaw()
		pass(time.Minute)
		call.wantWaiting()
		held.Release()
		equal(w, "pod", call.get().Pod().Name, pod)
		between(w, "shards", c.Stats().Shards, 21, 22)
	})
}

// overwrite changes a pod's record behind its owner's back.
func (w *world) overwrite(pod string, record backend.Record) {
	w.Helper()
	when := backend.Condition{Owner: w.recordOf(pod).Owner}
	_, err := w.cluster.UpdatePod(w.Context(), backend.UpdateRequest{Scope: "default", Name: pod, If: when, Record: record})
	must(w, err)
}

func TestAPodThatAnOldHolderPatchesLateIsTakenAgain(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, c := w.trio(poolmgr.Config{})
		f := a.homed(session("f"))
		held := b.acquire(f)
		record := w.recordOf(held.Pod().Name)
		a.close()
		pass(time.Second)
		w.overwrite(held.Pod().Name, record)
		pass(3 * time.Second)
		equal(w, "owner", w.recordOf(held.Pod().Name).Owner, w.table().Shards[shard.Of(f.Name)].Holder)
		equal(w, "pod", c.call(existing(f)), held.Pod().Name)
		must(w, held.Err())
	})
}

// siblings starts two replicas, and returns two versions of a function whose home is the first.
func (w *world) siblings(like poolmgr.Function) (a, b *instance, f, sibling poolmgr.Function) {
	a, b = w.replica(poolmgr.Config{}), w.replica(poolmgr.Config{})
	pass(10 * time.Second)
	f = a.homed(like)
	sibling = f
	sibling.Version = "2"
	return a, b, f, sibling
}

func TestAPodThatChangesWhileItsShardIsTakenCostsNoOtherPod(t *testing.T) {
	for name, take := range map[string]func(w *world, pod string, write func() error) error{
		"its old home drains it": func(w *world, pod string, write func() error) error {
			record := w.recordOf(pod)
			record.State = backend.StateDraining
			w.overwrite(pod, record)
			return write()
		},
		"it is evicted": func(w *world, pod string, write func() error) error {
			defer time.Sleep(time.Millisecond) // the watch tells of that before the write is answered
			defer w.cluster.Evict(pod)
			return write()
		},
	} {
		inSubworld(t, name, func(w *world) {
			a, b, f, sibling := w.siblings(limited("f", 1, 1))
			changed, kept := b.call(f), b.call(sibling)
			b.setHook(func(_ context.Context, call fake.Call, do func() error) error {
				if call.Op != fake.OpUpdatePod || call.Name != changed {
					return do()
				}
				time.Sleep(time.Millisecond) // the sibling is taken first
				return take(w, changed, do)
			})
			a.close()
			pass(3 * time.Second)
			w.wantExists(changed, false)
			equal(w, "the sibling's pod", b.call(sibling), kept)
		})
	}
}

func TestAShardOpensThoughAPodThatWasTakenGoesDuringTheSecondListing(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, f, sibling := w.siblings(fn("f"))
		changed, taken := b.call(f), b.call(sibling)
		var refused atomic.Bool
		b.setHook(func(_ context.Context, call fake.Call, do func() error) error {
			if call.Op == fake.OpUpdatePod && call.Name == changed && !refused.Swap(true) {
				return backend.ErrConflict
			}
			if call.Op == fake.OpReadTable && refused.Load() {
				w.cluster.Remove(taken)
				time.Sleep(time.Millisecond) // the watch is ahead of the listing
			}
			return do()
		})
		a.close()
		w.wantExists(taken, false)
		differ(w, "the sibling's pod", b.call(sibling), taken)
		equal(w, "the other pod", b.call(f), changed)
	})
}

func TestASessionsSecondPodDrainsThoughItIsTakenOnlyAtTheSecondTry(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b := w.replica(poolmgr.Config{}), w.replica(poolmgr.Config{})
		pass(10 * time.Second)
		f := a.homed(session("f"))
		one, other := a.call(f), a.call(a.homed(session("g")))
		pass(time.Second)
		a.crash()
		w.overwrite(other, w.recordOf(one))
		var refused atomic.Bool
		b.setHook(func(_ context.Context, call fake.Call, do func() error) error {
			if call.Op == fake.OpUpdatePod && call.Record.State == backend.StateDraining && !refused.Swap(true) {
				return backend.ErrConflict
			}
			return do()
		})
		pass(time.Minute)
		equal(w, "a write was refused", refused.Load(), true)
		equal(w, "the first pod", w.recordOf(min(one, other)).State, backend.StateServing)
		equal(w, "the second pod", w.recordOf(max(one, other)).State, backend.StateDraining)
	})
}

func TestReplicasLiveBesideAnInstanceThatHasNoPeers(t *testing.T) {
	inWorld(t, func(w *world) {
		old := w.start(handover)
		pods, own := old.callEach(sessions(20)), old.call(fn("f"))
		a, b, c := w.trio(handover)
		differ(w, "pods", a.call(fn("f")), own)
		a.fails(session("s0"), poolmgr.ErrPodElsewhere, old.id())
		old.close()
		b.wantSessions(pods)

		back := w.start(handover)
		for _, m := range []*instance{a, b, c} {
			m.close()
		}
		back.wantSessions(pods)
	})
}

func TestTheHeartbeatCoversThePeersLongestRequests(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b := w.replica(poolmgr.Config{MaxFunctionTimeout: time.Minute}), w.replica(poolmgr.Config{MaxFunctionTimeout: time.Hour})
		pass(10 * time.Second)
		for _, h := range w.cluster.Heartbeats() {
			contains(w, h.Details, fmt.Sprintf(`"maxFunctionTimeout":%d,"handover":true`, time.Hour+heartbeatTimeout))
		}
		f := a.homed(fn("f"))
		held := b.acquire(f)
		a.Evict(f.Name)
		pass(time.Hour + heartbeatTimeout - time.Second)
		must(w, held.Err())
		pass(time.Second)
		wantError(w, held.Err(), poolmgr.ErrPodLost)
		w.wantPods(f.Name, 0)
	})
}

// The old holder sees the pod's new owner before it hears that its own table write landed.
func TestCloseEndsWhenThePodsNewsOvertakesTheTables(t *testing.T) {
	inWorld(t, func(w *world) {
		cfg := poolmgr.Config{Logger: unlogged, IdleTimeout: time.Hour}
		a, b := w.replica(cfg), w.replica(cfg)
		pass(10 * time.Second)
		pod := b.call(a.homed(session("f")))
		a.setHook(func(_ context.Context, call fake.Call, do func() error) error {
			if call.Op == fake.OpWatchTable {
				return errInjected
			}
			err := do()
			if call.Op == fake.OpReplaceTable {
				time.Sleep(20 * time.Millisecond)
			}
			return err
		})
		a.conn.BreakWatches()
		a.peers.SetDelay(5 * time.Millisecond)
		pass(5 * time.Second)
		between(w, "closing", timed(a.close), 0, time.Second)
		equal(w, "owner", w.recordOf(pod).Owner, b.id())
	})
}

func TestOldNewsOfAPodDoesNotLetItsHomeCloseBeforeItIsTaken(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, c := w.trio(poolmgr.Config{Logger: unlogged})
		b.conn.SetLag(4 * time.Second)
		for i := range 20 {
			a.call(a.homed(fn(fmt.Sprint("f", i, "-"))))
		}
		pass(3 * time.Second)
		a.close()
		// b leaves its shards to c, which closes just before that write.
		var once sync.Once
		b.setHook(func(ctx context.Context, call fake.Call, do func() error) error {
			if call.Op == fake.OpReplaceTable {
				once.Do(func() { _ = c.Close(ctx) })
			}
			return do()
		})
		b.close()
		equal(w, "pods left", len(w.cluster.Pods()), 0)
	})
}

func TestReplicasThatPassAShardToAndFroAsTheyCloseWriteNothingOff(t *testing.T) {
	inWorld(t, func(w *world) {
		cfg := poolmgr.Config{Logger: unlogged, Handover: true}
		a, b := w.replica(cfg), w.replica(cfg)
		pass(10 * time.Second)
		a.call(a.homed(limited("f", 1, 1)))
		lease := a.acquire(b.homed(fn("held")))
		// While its write is on the way, a learns that b is closing too. Then neither has any more news.
		b.conn.SetLag(2 * time.Second)
		for m, delay := range map[*instance]time.Duration{a: 100 * time.Millisecond, b: 200 * time.Millisecond} {
			m.setHook(func(_ context.Context, call fake.Call, do func() error) error {
				if call.Op == fake.OpReplaceTable {
					time.Sleep(delay)
					m.conn.SetLag(2 * time.Second)
				}
				return do()
			})
		}
		var wg sync.WaitGroup
		wg.Go(a.close)
		time.AfterFunc(time.Second, lease.Release)
		between(w, "closing", timed(b.close), 0, 10*time.Second)
		wg.Wait()
	})
}

func TestAnEvictionIsNotCarriedOutAgainAfterAMove(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, c := w.trio(poolmgr.Config{Logger: unlogged})
		f := a.homed(session("f"))
		next := f
		next.Version = "2"
		c.call(f)
		c.peers.SetCutFrom(a.peers, true)
		b.Evict(f.Name)
		pass(time.Minute)
		pod := b.call(next)
		pass(time.Minute)
		equal(w, "before the move", b.call(next), pod)
		a.close()
		pass(5 * time.Second)
		equal(w, "after the move", b.call(next), pod)
	})
}

func TestReplicasThatRemoveTheirEnvironmentsAndCloseTogetherLeaveNothing(t *testing.T) {
	for _, delay := range []time.Duration{0, 5 * time.Millisecond} {
		inSubworld(t, fmt.Sprint(delay), func(w *world) {
			a, b, c := w.trio(poolmgr.Config{Handover: true, Logger: unlogged})
			a.callEach(sessions(10))
			a.peers.SetDelay(delay)
			pass(time.Second)
			var wg sync.WaitGroup
			for _, m := range []*instance{a, b, c} {
				wg.Go(func() {
					if err := errors.Join(m.RemoveEnvironment("env"), m.Close(context.Background())); err != nil {
						w.Error(err)
					}
				})
			}
			wg.Wait()
			equal(w, "pods left", len(w.cluster.Pods()), 0)
		})
	}
}

func TestARefusedCallDoesNotCostAFloorAtAMove(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b := w.replica(poolmgr.Config{Logger: unlogged}), w.replica(poolmgr.Config{Logger: unlogged})
		pass(10 * time.Second)
		f := a.homed(fn("f"))
		must(w, b.SetMinPods(f, 2))
		pass(time.Minute)
		b.fails(inMode(f.Name, poolmgr.Stateful), poolmgr.ErrInvalid)
		a.close()
		pass(time.Minute)
		w.wantPods(f.Name, 2)
	})
}

func TestTheModeHoldsAfterAMove(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b := w.replica(poolmgr.Config{}), w.replica(poolmgr.Config{})
		pass(10 * time.Second)
		f := a.homed(limited("f", 4, 0))
		b.call(f)
		pass(time.Second)
		b.fails(inMode(f.Name, poolmgr.Stateful), poolmgr.ErrInvalid)
		b.call(f)
		a.close()
		pass(time.Second)
		b.fails(inMode(f.Name, poolmgr.Stateful), poolmgr.ErrInvalid)
	})
}

// Nobody has crashed, so the pod must not be kept, outside the limits, for requests that it cannot have.
func TestAPodThatItsOldHomeIsSlowToDeleteGoesWithTheMove(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, _ := w.trio(poolmgr.Config{})
		f := a.homed(fn("f"))
		w.loadsTake(time.Second)
		call := b.begin(f)
		abandoned := w.pods(f.Name)[0]
		a.setHook(func(_ context.Context, call fake.Call, do func() error) error {
			if call.Op == fake.OpDeletePod && call.Name == abandoned {
				time.Sleep(time.Second)
			}
			return do()
		})
		must(w, a.Close(w.Context()))
		call.get().Release()
		w.wantExists(abandoned, false)
	})
}
