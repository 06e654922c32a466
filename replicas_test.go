package poolmgr_test

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/fake"
	"github.com/poolmgr/poolmgr/internal/format"
	"github.com/poolmgr/poolmgr/internal/shard"
)

const (
	heartbeatTimeout   = 15 * time.Second // the defaults
	maxFunctionTimeout = 5 * time.Minute
)

// replica starts an instance with Peers.
func (w *world) replica(cfg poolmgr.Config, envs ...poolmgr.Environment) *instance {
	w.Helper()
	cfg.Peers = w.cluster.Peers()
	return w.start(cfg, slices.Clone(envs)...)
}

// trio starts three replicas, and lets the shards settle.
func (w *world) trio(cfg poolmgr.Config, envs ...poolmgr.Environment) (a, b, c *instance) {
	w.Helper()
	a, b, c = w.replica(cfg, envs...), w.replica(cfg, envs...), w.replica(cfg, envs...)
	pass(10 * time.Second)
	return a, b, c
}

func (m *instance) id() string { return m.Stats().Instance }

func (w *world) table() shard.Table {
	stored := w.cluster.Tables()[0]
	table, err := shard.Decode(stored.Revision, stored.Details)
	must(w, err)
	return table
}

// homed renames a function, so that the instance is its home.
func (m *instance) homed(f poolmgr.Function) poolmgr.Function {
	m.w.Helper()
	table, id := m.w.table(), m.id()
	for i := range 10_000 {
		if name := fmt.Sprint(f.Name, i); table.Shards[shard.Of(name)].Holder == id {
			f.Name = name
			return f
		}
	}
	m.w.Fatalf("instance %s holds no shard", id)
	return f
}

func (m *instance) atOnce(f poolmgr.Function) (pod string) {
	m.w.Helper()
	equal(m.w, "the time of a call", timed(func() { pod = m.call(f) }), 0)
	return pod
}

func (m *instance) within(patience time.Duration, f poolmgr.Function) (*poolmgr.Lease, error) {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	return m.try(ctx, f)
}

type starter func(poolmgr.Config, ...poolmgr.Environment) *instance

func withAndWithoutPeers(t *testing.T, test func(*world, starter)) {
	inSubworld(t, "without Peers", func(w *world) { test(w, w.start) })
	inSubworld(t, "with Peers", func(w *world) { test(w, w.replica) })
}

func session(name string) poolmgr.Function { return inMode(name, poolmgr.Stateful) }

func existing(f poolmgr.Function) poolmgr.Function {
	f.ExistingOnly = true
	return f
}

func TestReplicasShareTheShardsEvenly(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, c := w.trio(poolmgr.Config{})
		for _, m := range []*instance{a, b, c} {
			stats := m.Stats()
			between(w, "shards", stats.Shards, 21, 22)
			equal(w, "peers", len(stats.Peers), 2)
			equal(w, "all shards", stats.Shards+stats.Peers[0].Shards+stats.Peers[1].Shards, shard.Count)
			equal(w, "trouble", stats.Peers[0].Unreachable+stats.Peers[1].Unreachable+stats.BackendError, "")
		}
		revision := w.table().Revision
		for i := range 100 {
			a.call(numbered(i))
		}
		pass(5 * time.Minute)
		equal(w, "the table's revision at rest", w.table().Revision, revision)
	})
}

func TestCallsThroughEveryReplicaAtOnceLoadOnePod(t *testing.T) {
	for name, f := range map[string]poolmgr.Function{"shared": fn("f"), "stateful": session("f"), "limited": limited("f", 100, 1)} {
		inSubworld(t, name, func(w *world) {
			a, b, c := w.trio(poolmgr.Config{})
			w.loadsTake(time.Second)
			var calls []*pending
			for range 10 {
				calls = append(calls, a.begin(f), b.begin(f), c.begin(f))
			}
			for _, call := range calls {
				equal(w, "pod", call.get().Pod(), calls[0].get().Pod())
			}
			equal(w, "loads", w.loads(), 1)
		})
	}
}

func TestAWarmCallWithNoLimitSendsNoMessage(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, _ := w.trio(poolmgr.Config{})
		f, g := a.homed(fn("f")), a.homed(limited("g", 1, 1))
		b.peers.SetDelay(10 * time.Millisecond)
		pod := b.call(f)
		equal(w, "pod", b.atOnce(f), pod)
		b.call(g)
		equal(w, "a call with a limit, and its release", timed(func() { b.call(g) }), 20*time.Millisecond)
		pass(time.Second)
		equal(w, "lent", a.Stats().Lent, 1)
		equal(w, "borrowed", b.Stats().Borrowed, 1)
		held := b.acquire(f)
		equal(w, "the borrower's view", b.Stats().Functions, []poolmgr.FunctionStats{{Name: f.Name, Environment: "env", Leases: 1}})
		held.Release()
	})
}

func TestLimitsHoldForTheWholeScopeInOneQueue(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, c := w.trio(poolmgr.Config{})
		f := limited("f", 1, 2)
		first, second := a.acquire(f), b.acquire(f)
		third, gaveUp, fourth := c.begin(f), b.begin(f), a.begin(f)
		pass(time.Minute)
		third.wantWaiting()
		gaveUp.cancel()
		gaveUp.wantError(context.Canceled)
		second.Release()
		equal(w, "pod", third.get().Pod(), second.Pod())
		fourth.wantWaiting()
		first.Release()
		equal(w, "pod", fourth.get().Pod(), first.Pod())
		w.wantPods("f", 2)
	})
}

func TestAGrantThatCrossesItsCallerGivingUpLeaksNoSlot(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, _ := w.trio(poolmgr.Config{})
		f := a.homed(limited("f", 1, 1))
		a.call(f)
		b.peers.SetDelay(100 * time.Millisecond)
		for _, fault := range []func(){func() {}, b.peers.BreakStreams} {
			call := b.begin(f)
			pass(150 * time.Millisecond)
			fault()
			call.cancel()
			call.wantError(context.Canceled, a.id())
			between(w, "the wait for the slot", timed(func() { a.call(f) }), time.Millisecond, time.Second)
			pass(time.Second)
		}
		equal(w, "loads", w.loads(), 1)
	})
}

func TestASingleUsePodServesOneLeaseOfAnyReplica(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, c := w.trio(poolmgr.Config{})
		f := inMode("f", poolmgr.SingleUse)
		pods := []string{a.call(f), b.call(f), c.call(f), b.call(f)}
		equal(w, "different pods", len(slices.Compact(slices.Sorted(slices.Values(pods)))), 4)
		w.wantPods("f", 0)
	})
}

func TestANewLimitWaitsForTheStandingLoans(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, c := w.trio(poolmgr.Config{})
		f := a.homed(limited("f", 0, 1))
		one, two := b.acquire(f), b.acquire(f)
		f.Concurrency = 2
		call := c.begin(f)
		one.Release()
		call.wantWaiting()
		two.Release()
		equal(w, "pod", call.get().Pod(), one.Pod())
		f.Concurrency, f.Mode = 0, poolmgr.Stateful
		b.fails(f, poolmgr.ErrInvalid, "running as shared")
	})
}

func TestTheIdleClockCountsEveryReplicasUse(t *testing.T) {
	for name, use := range map[string]func(*instance, poolmgr.Function){
		"leases": func(m *instance, f poolmgr.Function) { m.call(f) },
		"lookups": func(m *instance, f poolmgr.Function) {
			address, err := m.Lookup(m.w.Context(), f)
			must(m.w, err)
			equal(m.w, "touch", m.Touch(f, address), true)
		},
	} {
		inSubworld(t, name, func(w *world) {
			a, b, _ := w.trio(poolmgr.Config{IdleTimeout: time.Minute, ReapInterval: time.Second})
			f := a.homed(fn("f"))
			a.call(f)
			for range 10 {
				pass(50 * time.Second)
				use(b, f)
			}
			pass(59 * time.Second)
			w.wantPods(f.Name, 1)
			pass(2 * time.Second)
			w.wantPods(f.Name, 0)
			equal(w, "loads", w.loads(), 1)
		})
	}
}

func TestTouchKnowsAnAddressAsSoonAsLookupHasReturnedIt(t *testing.T) {
	inWorld(t, func(w *world) {
		_, b, _ := w.trio(poolmgr.Config{})
		for _, f := range sessions(200) {
			address, err := b.Lookup(w.Context(), f)
			must(w, err)
			equal(w, "touch", b.Touch(f, address), true)
		}
	})
}

func TestWhoeverHearsThatAPodIsLostGetsAnother(t *testing.T) {
	for name, start := range map[string]func(*world) *instance{
		"alone":   func(w *world) *instance { return w.start(poolmgr.Config{}) },
		"replica": func(w *world) *instance { return w.replica(poolmgr.Config{}) },
	} {
		inSubworld(t, name, func(w *world) {
			m := start(w)
			for i := range 200 {
				f := fn(fmt.Sprint("f", i))
				lease := m.acquire(f)
				lost, done := lease.Pod().Name, lease.Done()
				w.cluster.Remove(lost)
				for waiting := true; waiting; runtime.Gosched() { // a goroutine that slept would wake too late to show a fault
					select {
					case <-done:
						waiting = false
						next, err := m.Acquire(w.Context(), f)
						must(w, err)
						equal(w, "the lost pod", next.Pod().Name == lost, false)
						next.Release()
					default:
					}
				}
				lease.Release()
			}
		})
	}
}

func TestAKeepAlivePolicyLearnsFromABorrowersCalls(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b := w.replica(poolmgr.Config{KeepAlive: poolmgr.Adaptive{}}), w.replica(poolmgr.Config{KeepAlive: poolmgr.Adaptive{}})
		pass(10 * time.Second)
		f := a.homed(fn("f"))
		f.Spec = "the borrower's"
		w.loadsTake(time.Second)
		for range 6 {
			b.call(f)
			pass(20 * time.Minute)
		}
		equal(w, "spec", w.loaded[b.atOnce(f)].Spec, f.Spec)
		pass(10 * time.Minute)
		w.wantPods(f.Name, 0)
	})
}

func TestACapTakesTheLeastRecentlyUsedOfTheLentPods(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, _ := w.trio(poolmgr.Config{MaxPods: 3}, poolless("env"))
		busy, recent, old, fresh := a.homed(fn("busy")), a.homed(fn("recent")), a.homed(fn("old")), a.homed(fn("fresh"))
		held := b.acquire(busy)
		for _, f := range []poolmgr.Function{recent, old, recent} {
			pass(time.Second)
			b.call(f)
		}
		a.atOnce(fresh)
		equal(w, "given up", a.removedFor(poolmgr.ReasonCap), []string{old.Name})
		must(w, held.Err())
	})
}

func TestTheSpecializerRunsWhereTheCallWasMade(t *testing.T) {
	type contextKey struct{}
	inWorld(t, func(w *world) {
		a, b, c := w.trio(poolmgr.Config{})
		f := a.homed(fn("f"))
		f.Spec = make(chan int)
		w.onLoad(func(ctx context.Context, _ backend.Pod, got poolmgr.Function) error {
			if _, timed := ctx.Deadline(); got.Spec != f.Spec || ctx.Value(contextKey{}) != "mine" || !timed {
				w.Errorf("the Specializer got %+v and %v", got, ctx)
			}
			return errInjected
		})
		_, err := b.try(context.WithValue(w.Context(), contextKey{}, "mine"), f)
		wantError(w, err, poolmgr.ErrLoadFailed)
		wantError(w, err, errInjected)
		c.fails(f, poolmgr.ErrLoadFailed, errInjected.Error())
		c.fails(existing(a.homed(session("none"))), poolmgr.ErrNoPod)
	})
}

func TestALoadWhoseOutcomeIsUnknownCostsItsPodAndFailsNobodyElse(t *testing.T) {
	for name, fault := range map[string]func(*instance){
		"a crash":       (*instance).crash,
		"a close":       (*instance).close,
		"a cut":         func(m *instance) { m.peers.SetCut(true) },
		"a lost stream": func(m *instance) { m.peers.BreakStreams() },
	} {
		inSubworld(t, name, func(w *world) {
			a, b, c := w.trio(poolmgr.Config{Logger: unlogged})
			f := a.homed(session("f"))
			w.loadsTake(10 * time.Second)
			first, second := b.begin(f), c.begin(f)
			doubtful := w.pods(f.Name)[0]
			fault(b)
			differ(w, "pods", second.get().Pod().Name, doubtful)
			between(w, "the wait", second.took, 10*time.Second, 14*time.Second)
			w.wantPods(f.Name, 1)
			b.peers.SetCut(false)
			first.cancel()
		})
	}
}

func TestADiscardOrALookupOnABorrowerCountsAtTheHome(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, c := w.trio(poolmgr.Config{})
		f := a.homed(fn("f"))
		pod := c.call(f)
		b.acquire(f).Discard()
		w.wantExists(pod, false)
		pod = c.call(f)
		address, err := b.Lookup(w.Context(), f)
		must(w, err)
		pass(time.Minute)
		must(w, a.EvictAndWait(w.Context(), poolmgr.Selector{Name: f.Name}))
		equal(w, "touch", b.Touch(f, address), false)
		pass(maxFunctionTimeout - time.Minute - time.Second)
		w.wantExists(pod, true)
		pass(time.Second)
		w.wantExists(pod, false)
	})
}

func TestABorrowerWatchesThePodItself(t *testing.T) {
	for name, harm := range map[string]func(*world, string){
		"failed":  func(w *world, pod string) { w.cluster.SetPhase(pod, backend.Failed, "OOMKilled") },
		"removed": func(w *world, pod string) { w.cluster.Remove(pod) },
	} {
		inSubworld(t, name, func(w *world) {
			a, b, _ := w.trio(poolmgr.Config{})
			f := a.homed(fn("f"))
			held := b.acquire(f)
			pass(time.Minute)
			a.conn.SetLag(10 * time.Second)
			harm(w, held.Pod().Name)
			equal(w, "done", isClosed(held.Done()), true)
			wantError(w, held.Err(), poolmgr.ErrPodLost, f.Name)
			differ(w, "pods", b.call(f), held.Pod().Name)
		})
	}
}

func TestCallersOfAHomeThatDoesNotAnswerAreBounded(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, _ := w.trio(poolmgr.Config{MaxWaiters: 2, Logger: unlogged})
		f, g, h := a.homed(session("f")), a.homed(session("g")), a.homed(session("h"))
		a.crash()
		pass(0)
		calls := []*pending{b.begin(f), b.begin(f), b.begin(g)}
		b.fails(f, poolmgr.ErrOverloaded, "2 callers")
		b.fails(h, poolmgr.ErrOverloaded, "2 functions")
		for _, call := range calls {
			call.get()
		}
	})
}

func TestPeersThatCannotWorkFailNewWithTheCause(t *testing.T) {
	inWorld(t, func(w *world) {
		start := func(b backend.Backend, peers backend.Peers) error {
			_, err := poolmgr.New(w.Context(), poolmgr.Config{Backend: b, Peers: peers})
			return err
		}
		wantError(w, start(struct{ backend.Backend }{w.cluster}, w.cluster.Peers()), poolmgr.ErrInvalid, "backend.Replicated")

		refusing := w.cluster.Connect()
		for _, op := range []fake.Op{fake.OpReadTable, fake.OpReplaceTable} {
			refusing.SetHook(func(_ context.Context, call fake.Call, do func() error) error {
				if call.Op == op {
					return errors.Join(backend.ErrRefused, errInjected)
				}
				return do()
			})
			wantError(w, start(refusing, w.cluster.Peers()), errInjected, "table")
		}

		a := w.replica(poolmgr.Config{})
		contains(w, fmt.Sprint(start(w.cluster, a.peers)), "Config.Peers")
		b := w.replica(poolmgr.Config{})
		pass(10 * time.Second)
		b.atOnce(a.homed(session("f"))) // the value's first Manager is unharmed

		must(w, w.cluster.ReplaceTable(w.Context(), backend.Table{Scope: "other", Revision: 1, Details: `{"format":2}`}))
		_, err := poolmgr.New(w.Context(), poolmgr.Config{Backend: w.cluster, Peers: w.cluster.Peers(), Scope: "other"})
		contains(w, fmt.Sprint(err), "format 2")
	})
}

// A gauge counts the leases on each pod of a function, as the pods themselves would.
type gauge struct {
	mu        sync.Mutex
	now, most int
}

func (g *gauge) add(n int) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.now += n
	g.most = max(g.most, g.now)
}

// These strings are what replicas add to format version 1. They must never change.
const (
	storedReplica = `{"format":1,"heartbeatTimeout":15000000000,"maxFunctionTimeout":315000000000,"handover":true,"peers":{"address":"peer-1.invalid:8082","key":"KEY","maxFunctionTimeout":300000000000}}`
	storedLeft    = `{"format":1,"heartbeatTimeout":15000000000,"maxFunctionTimeout":315000000000,"handover":true,"closing":true,"left":true}`
	storedSharded = `{"format":1,"mode":"stateful","maxPods":100,"term":1}`
)

func TestWhatAReplicaStores(t *testing.T) {
	inWorld(t, func(w *world) {
		m := w.replica(handover)
		equal(w, "pod", w.recordOf(m.call(session("s"))).Details, storedSharded)
		details := w.cluster.Heartbeats()[0].Details
		equal(w, "heartbeat", details, strings.Replace(storedReplica, "KEY", format.DecodeHeartbeat(details, format.Heartbeat{}).Peers.Key, 1))
		equal(w, "table", w.cluster.Tables()[0].Details, `{"format":1,"holders":["`+m.id()+`"],"shards":[`+strings.Repeat("[0,1],", 63)+`[0,1]]}`)
		m.close()
		equal(w, "heartbeat", w.cluster.Heartbeats()[0].Details, storedLeft)
	})
}

// Two replicas disagree about Concurrency for one moment, as in a rollout.
func TestACallWithNoLimitDoesNotLiftAnotherReplicasLaterLimit(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, c := w.trio(poolmgr.Config{})
		w.loadsTake(time.Second)
		f := a.homed(limited("f", 1, 1))
		old := f
		old.Concurrency = 0
		first, second := b.begin(f), c.begin(old)
		first.get().Release()
		second.get().Release()
		c.close()
		pass(time.Minute)
		held := 0
		for range 10 {
			if _, err := b.within(time.Second, f); err == nil {
				held++
			}
		}
		equal(w, "leases held at once with Concurrency 1 and MaxPods 1", held, 1)
	})
}

func TestTheLatestCallsLimitsHoldThoughItHadAStandingLoan(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b, c := w.trio(poolmgr.Config{})
		f := a.homed(session("f"))
		f.IdleTimeout = time.Hour
		old := f
		old.IdleTimeout = time.Minute
		pod := b.call(f)
		c.call(old)
		for range 20 {
			pass(30 * time.Second)
			b.call(f)
		}
		pass(10 * time.Minute)
		w.wantExists(pod, true)
	})
}

// The race detector is half of this test.
func TestALoadsErrorIsSafeToShareBetweenCallers(t *testing.T) {
	inWorld(t, func(w *world) {
		a, b := w.replica(poolmgr.Config{Logger: unlogged}), w.replica(poolmgr.Config{Logger: unlogged})
		pass(10 * time.Second)
		f := a.homed(fn("f"))
		w.onLoad(func(context.Context, backend.Pod, poolmgr.Function) error { return errInjected })
		a.fails(f, poolmgr.ErrLoadFailed)
		pass(time.Minute)
		b.fails(f, poolmgr.ErrLoadFailed)
		var wg sync.WaitGroup
		for range 4 {
			wg.Go(func() {
				for range 200 {
					_, err := a.Acquire(context.Background(), f)
					if !errors.Is(err, poolmgr.ErrLoadFailed) || errors.Is(err, poolmgr.ErrNoPod) {
						w.Errorf("got %v", err)
					}
				}
			})
		}
		wg.Wait()
	})
}

func TestAFloodOfNamesDoesNotCostAFunctionItsKeepAlivePlan(t *testing.T) {
	withAndWithoutPeers(t, func(w *world, start starter) {
		a := start(poolmgr.Config{KeepAlive: poolmgr.Adaptive{MaxFunctions: 10}})
		w.loadsTake(time.Second)
		for range 6 {
			a.call(fn("f"))
			pass(time.Hour)
		}
		a.atOnce(fn("f"))
		pass(30 * time.Minute)
		for i := range 11_000 {
			_, _ = a.Acquire(context.Background(), existing(numbered(i)))
		}
		pass(30 * time.Minute)
		a.atOnce(fn("f"))
	})
}
