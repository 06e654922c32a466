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
)

func of(tenant string, f poolmgr.Function) poolmgr.Function {
	f.Tenant = tenant
	return f
}

// quotas is a host's table, in which every tenant has the same quota.
type quotas struct {
	atomic.Pointer[poolmgr.Quota]
	calls atomic.Int32
}

func newQuotas(q poolmgr.Quota) *quotas {
	table := new(quotas)
	table.Store(&q)
	return table
}

func (q *quotas) get(context.Context, string) (poolmgr.Quota, error) {
	q.calls.Add(1)
	return *q.Load(), nil
}

// aloneAndAsReplicas runs a test with one instance three times over, and with three replicas.
func aloneAndAsReplicas(t *testing.T, cfg func() poolmgr.Config, test func(w *world, a, b, c *instance)) {
	inSubworld(t, "alone", func(w *world) {
		m := w.start(cfg())
		test(w, m, m, m)
	})
	inSubworld(t, "replicas", func(w *world) {
		a, b, c := w.trio(cfg())
		test(w, a, b, c)
	})
}

func plain() poolmgr.Config { return poolmgr.Config{} }

func underQuota(t *testing.T, q poolmgr.Quota, test func(w *world, table *quotas, a, b, c *instance)) {
	var table *quotas
	aloneAndAsReplicas(t, func() poolmgr.Config {
		table = newQuotas(q)
		return poolmgr.Config{Quota: table.get, IdleTimeout: time.Hour}
	}, func(w *world, a, b, c *instance) { test(w, table, a, b, c) })
}

func (w *world) wantTenantPods(tenant string, want int) {
	w.Helper()
	pass(0)
	n := 0
	for _, p := range w.cluster.Pods() {
		if w.cluster.Labels(p.Name).Tenant == tenant {
			n++
		}
	}
	equal(w, "the pods of tenant "+tenant, n, want)
}

func TestNoTwoIdentitiesShareAPodHoweverAlikeTheyLook(t *testing.T) {
	aloneAndAsReplicas(t, plain, func(w *world, a, b, c *instance) {
		long := strings.Repeat(`"<`, 511)
		functions := []poolmgr.Function{
			session("f"), of("a", session("f")), of("A", session("f")), of("a/f", session("f")), of("a", session("f/f")), session("a/f"), session("a"), of("f", session("a")),
			of(long+"1", session("f")), of(long+"2", session("f")),
		}
		pods := map[string]bool{}
		for _, f := range functions {
			pod := a.call(f)
			pods[pod] = true
			equal(w, "the pod through another replica", b.call(existing(f)), pod)
			status, _ := w.status(pod)
			equal(w, "whether it has format 2", strings.Contains(status.Record.Details, `"format":2`), f.Tenant != "")
			between(w, "the size of its details", len(status.Record.Details), 1, 3000)
			equal(w, "its label", w.cluster.Labels(pod).Tenant, f.Tenant)
		}
		equal(w, "pods", len(pods), len(functions))
		a.fails(of("\n", fn("f")), poolmgr.ErrInvalid, "Function.Tenant")

		list := func(s poolmgr.Selector) (names []string) {
			pass(time.Second)
			listings, err := c.List(w.Context(), s)
			must(w, err)
			for _, l := range listings {
				names = append(names, fmt.Sprintf("%.3s:%s", l.Tenant, l.Name))
			}
			return names
		}
		equal(w, "a tenant's", list(poolmgr.Selector{Tenant: "a"}), []string{"a:f", "a:f/f"})
		equal(w, "all of one name", list(poolmgr.Selector{AnyTenant: true, Name: "a"}), []string{":a", "f:a"})
		b.Evict("f")
		b.Evict("")
		equal(w, "those with no tenant", list(poolmgr.Selector{}), []string{":a", ":a/f"})
		must(w, b.EvictAndWait(w.Context(), poolmgr.Selector{Tenant: "A", Name: "f"}))
		wantError(w, b.EvictAndWait(w.Context(), poolmgr.Selector{Tenant: "f"}), poolmgr.ErrInvalid)
		_, err := b.List(w.Context(), poolmgr.Selector{Tenant: "a", AnyTenant: true})
		wantError(w, err, poolmgr.ErrInvalid)
		must(w, b.EvictAndWait(w.Context(), poolmgr.Selector{Tenant: "a", AnyName: true}))
		wantError(w, b.EvictAndWait(w.Context(), poolmgr.Selector{AnyTenant: true, Name: "f"}), poolmgr.ErrInvalid)
		equal(w, "what is left", list(poolmgr.Selector{AnyTenant: true}), []string{":a", ":a/f", `"<":f`, `"<":f`, "a/f:f", "f:a"})
	})
}

func TestATenantsSessionsAreHandedOverToThatTenantAlone(t *testing.T) {
	withAndWithoutPeers(t, func(w *world, start starter) {
		old := start(poolmgr.Config{Handover: true})
		pod := old.call(of("a", session("s")))
		old.close()
		m := start(poolmgr.Config{Handover: true})
		m.fails(existing(session("s")), poolmgr.ErrNoPod)
		m.fails(existing(of("b", session("s"))), poolmgr.ErrNoPod)
		equal(w, "the pod", m.call(existing(of("a", session("s")))), pod)
		equal(w, "the tenant in Stats", m.Stats().Functions[0].Tenant, "a")
		equal(w, "the tenant in events", eventsOf[poolmgr.Specialization](old)[0].Tenant, "a")
	})
}

func TestAtItsQuotaOnlyATenantsOwnIdleSharedPodsMakeRoom(t *testing.T) {
	underQuota(t, poolmgr.Quota{MaxPods: 3}, func(w *world, _ *quotas, a, b, c *instance) {
		others := a.call(of("other", fn("f")))
		state, idle, busy := a.call(of("t", session("s"))), b.call(of("t", fn("idle"))), c.acquire(of("t", fn("busy")))
		next := a.acquire(of("t", fn("next")))
		w.wantExists(idle, false)

		waiting := b.begin(of("t", fn("waiting")))
		pass(time.Minute)
		waiting.wantWaiting()
		w.wantTenantPods("t", 3)
		a.atOnce(of("other", fn("g")))
		next.Release()
		waiting.get()
		for _, pod := range []string{others, state, busy.Pod().Name} {
			w.wantExists(pod, true)
		}
		w.wantTenantPods("t", 3)
		_, err := a.within(time.Second, of("t", fn("late")))
		wantError(w, err, context.DeadlineExceeded, `tenant "t"`)
		if a == b {
			contains(w, err.Error(), "quota")
			equal(w, "Stats", a.Stats().Tenants[1], poolmgr.TenantStats{Name: "t", Quota: poolmgr.Quota{MaxPods: 3}, Pods: 3})
		}
	})
}

func TestABurstThroughEveryReplicaGetsExactlyItsQuota(t *testing.T) {
	underQuota(t, poolmgr.Quota{MaxPods: 5, FailFast: true}, func(w *world, _ *quotas, a, b, c *instance) {
		w.startsTake(time.Second)
		w.loadsTake(time.Second)
		var calls []*pending
		for i := range 30 {
			calls = append(calls, []*instance{a, b, c}[i%3].begin(of("t", session(fmt.Sprint("s", i)))))
		}
		for _, call := range calls[:5] {
			call.get()
		}
		for _, call := range calls[5:] {
			call.wantError(poolmgr.ErrQuota, "Quota.MaxPods", `tenant "t"`)
			equal(w, "the time to fail", call.took, 0)
		}
		w.wantTenantPods("t", 5)
	})
}

func TestFailingFastStillMakesRoomWhereItCan(t *testing.T) {
	underQuota(t, poolmgr.Quota{MaxPods: 1, FailFast: true}, func(w *world, _ *quotas, a, b, _ *instance) {
		a.call(of("t", fn("f")))
		held := b.acquire(of("t", fn("g")))
		a.fails(of("t", fn("f")), poolmgr.ErrQuota)
		held.Release()
		pass(2 * time.Second)
		a.call(of("t", fn("f")))
	})
}

func TestCallersPastATenantsLimitOnWaitersAreRefused(t *testing.T) {
	underQuota(t, poolmgr.Quota{MaxPods: 1, MaxWaiters: 2}, func(w *world, _ *quotas, a, b, c *instance) {
		f := of("t", limited("f", 1, 0))
		held, first, second := a.acquire(f), b.begin(f), c.begin(of("t", fn("g")))
		a.fails(f, poolmgr.ErrQuota, "Quota.MaxWaiters")
		b.fails(of("t", fn("h")), poolmgr.ErrQuota, "Quota.MaxWaiters")
		a.call(of("other", fn("f")))
		second.cancel()
		second.wantError(context.Canceled)
		pass(0)
		third := a.begin(f)
		held.Release()
		first.get().Release()
		third.get()
	})
}

func TestAChangeOfQuotaTakesEffectWithNoRestart(t *testing.T) {
	underQuota(t, poolmgr.Quota{MaxPods: 5}, func(w *world, table *quotas, a, b, _ *instance) {
		state, busy := a.call(of("t", session("s"))), b.acquire(of("t", fn("busy")))
		for i := range 3 {
			a.call(of("t", numbered(i)))
		}
		pass(2 * time.Second)
		before := table.calls.Load()
		for range 100 {
			a.call(of("t", numbered(0)))
			pass(100 * time.Millisecond)
		}
		equal(w, "calls for warm requests", table.calls.Load(), before)

		table.Store(&poolmgr.Quota{MaxPods: 1})
		pass(time.Minute)
		w.wantTenantPods("t", 2)
		busy.Release()
		pass(2 * time.Second)
		w.wantTenantPods("t", 1)
		w.wantExists(state, true)

		waiting := a.begin(of("t", fn("f")))
		pass(10 * time.Second)
		waiting.wantWaiting()
		table.Store(&poolmgr.Quota{MaxPods: 2})
		between(w, "the wait for a raised quota", timed(func() { waiting.get() }), 0, time.Second)
	})
}

func TestFloorsAndRollsStayWithinAQuota(t *testing.T) {
	underQuota(t, poolmgr.Quota{MaxPods: 2}, func(w *world, _ *quotas, a, b, c *instance) {
		must(w, a.SetMinPods(of("t", fn("f")), 3))
		pass(time.Minute)
		w.wantTenantPods("t", 2)
		old := w.pods("f")
		for _, m := range []*instance{a, b, c} {
			must(w, m.SetEnvironment(poolmgr.Environment{Name: "env", Template: "new"}))
		}
		for range 120 {
			pass(time.Second)
			between(w, "pods", len(w.pods("f")), 1, 2)
		}
		w.wantExists(old[0], false)
		w.wantExists(old[1], false)
		w.wantTenantPods("t", 2)
	})
}

func TestACallbackThatFailsHangsOrPanicsHarmsOnlyItsTenant(t *testing.T) {
	inWorld(t, func(w *world) {
		var m *instance
		var down atomic.Bool
		m = w.start(poolmgr.Config{Logger: unlogged, Quota: func(ctx context.Context, tenant string) (poolmgr.Quota, error) {
			m.Stats() // it is under no lock
			switch {
			case tenant == "fails", down.Load():
				return poolmgr.Quota{}, errInjected
			case tenant == "hangs":
				<-ctx.Done()
				return poolmgr.Quota{}, ctx.Err()
			case tenant == "panics":
				panic("boom")
			case tenant == "negative":
				return poolmgr.Quota{MaxPods: -1}, nil
			}
			return poolmgr.Quota{MaxPods: 2, FailFast: true}, nil
		}})
		hanging := m.begin(of("hangs", fn("f")))
		m.atOnce(of("good", session("1")))
		m.fails(of("fails", fn("f")), poolmgr.ErrCannotStart, "Config.Quota", errInjected.Error())
		m.fails(of("panics", fn("f")), poolmgr.ErrCannotStart, "boom")
		m.fails(of("negative", fn("f")), poolmgr.ErrCannotStart, "Quota.MaxPods")
		hanging.wantError(poolmgr.ErrCannotStart, "longer than 5s")

		down.Store(true)
		m.atOnce(fn("no tenant"))
		m.atOnce(of("good", session("2")))
		m.fails(of("good", session("3")), poolmgr.ErrQuota)
	})
}

func TestAFloodFromOneTenantLeavesAnothersColdStartPrompt(t *testing.T) {
	const start = time.Second
	for name, load := range map[string]func(context.Context) error{
		"that load": func(context.Context) error { time.Sleep(10 * time.Millisecond); return nil },
		"that fail": func(context.Context) error { return errInjected },
		"that hang": func(ctx context.Context) error { <-ctx.Done(); return ctx.Err() },
	} {
		inSubworld(t, name, func(w *world) {
			w.startsTake(start)
			w.onLoad(func(ctx context.Context, _ backend.Pod, f poolmgr.Function) error {
				if f.Tenant == "flood" {
					return load(ctx)
				}
				return nil
			})
			m := w.start(poolmgr.Config{MaxPods: 20, Logger: unlogged})
			ctx, cancel := context.WithCancel(w.Context())
			var wg sync.WaitGroup
			var served atomic.Int32
			for i := range 1000 {
				wg.Go(func() {
					if l, err := m.Acquire(ctx, of("flood", numbered(i))); err == nil {
						time.Sleep(10 * time.Millisecond)
						served.Add(1)
						l.Release()
					} else if !errors.Is(err, poolmgr.ErrLoadFailed) && ctx.Err() == nil {
						w.Error(err)
					}
				})
			}
			for i := range 12 {
				pass(time.Duration(i) * 170 * time.Millisecond)
				between(w, "another tenant's cold start", timed(func() { m.call(of("other", numbered(i))) }), 0, 2*start)
			}
			if name == "that load" {
				pass(time.Minute)
				equal(w, "the flood's calls that were served", served.Load(), 1000)
			}
			cancel()
			wg.Wait()
		})
	}
}

func TestOneTenantsQueueDoesNotShutAnotherOut(t *testing.T) {
	inWorld(t, func(w *world) {
		w.startsTake(time.Second)
		m := w.start(poolmgr.Config{MaxWaiters: 2})
		m.begin(of("flood", numbered(1)))
		m.begin(of("flood", numbered(2)))
		m.fails(of("flood", numbered(3)), poolmgr.ErrOverloaded)
		m.call(of("other", fn("f")))
		pass(time.Minute)
	})
}

func TestRoomKeptForAPodThatDoesNotComeYieldsToACaller(t *testing.T) {
	underQuota(t, poolmgr.Quota{MaxPods: 2, FailFast: true}, func(w *world, _ *quotas, a, b, c *instance) {
		w.cluster.SetStart(func(req backend.CreateRequest) fake.Start {
			if req.Record.Environment == "slow" {
				return fake.Start{Delay: time.Minute}
			}
			return fake.Start{}
		})
		for _, m := range []*instance{a, b, c} {
			must(w, m.SetEnvironment(poolmgr.Environment{Name: "slow"}))
		}
		must(w, a.SetMinPods(poolmgr.Function{Tenant: "t", Name: "floor", Environment: "slow"}, 2))
		pass(time.Second)
		b.call(of("t", session("1")))
		c.call(of("t", session("2")))
		pass(2 * time.Minute)
		w.wantPods("floor", 0)
	})
}

func TestAnAdoptionTakesTheRoomOfAPodThatIsYetToBeClaimed(t *testing.T) {
	inWorld(t, func(w *world) {
		cfg := poolmgr.Config{Handover: true, Quota: newQuotas(poolmgr.Quota{MaxPods: 1}).get}
		old := w.start(cfg, poolmgr.Environment{MinWarm: none, MaxWarm: none})
		old.call(of("t", session("old")))
		w.startsTake(500 * time.Millisecond)
		waiting := w.start(cfg).begin(of("t", session("new")))
		old.close()
		pass(20 * time.Second)
		waiting.wantWaiting()
		w.wantTenantPods("t", 1)
	})
}

func TestFailingFastSparesCallersThatWantNoNewPod(t *testing.T) {
	underQuota(t, poolmgr.Quota{MaxPods: 1, FailFast: true}, func(w *world, _ *quotas, a, b, c *instance) {
		f := of("t", limited("f", 1, 0))
		held, waiting := a.acquire(f), b.begin(existing(f))
		c.fails(f, poolmgr.ErrQuota)
		held.Release()
		waiting.get()
	})
}

// A slowRedactor keeps a dead pod for a second.
type slowRedactor struct{ poolmgr.SpecializerFunc }

func (slowRedactor) Redact(_ context.Context, _ poolmgr.Function, output string) (string, error) {
	time.Sleep(time.Second)
	return output, nil
}

func TestFailingFastWaitsForADeadPodWhoseOutputIsBeingRead(t *testing.T) {
	inWorld(t, func(w *world) {
		cfg := poolmgr.Config{OutputLines: 1, Quota: newQuotas(poolmgr.Quota{MaxPods: 1, FailFast: true}).get}
		m := w.start(cfg, poolmgr.Environment{Specializer: slowRedactor{w.specialize}})
		pod := m.call(of("t", session("1")))
		w.cluster.Print(pod, "goodbye\n")
		w.cluster.Kill(pod, backend.Cause{Kind: backend.OutOfMemory})
		pass(0)
		m.call(of("t", session("2")))
	})
}

func TestTheFunctionsThatWaitForAQuotaAreBounded(t *testing.T) {
	inWorld(t, func(w *world) {
		m := w.start(poolmgr.Config{MaxWaiters: 2, Quota: newQuotas(poolmgr.Quota{MaxPods: 1}).get})
		m.call(of("t", session("s")))
		first, _ := m.begin(of("t", numbered(1))), m.begin(of("t", numbered(2)))
		m.fails(of("t", numbered(3)), poolmgr.ErrOverloaded, "Config.MaxWaiters")
		m.call(of("other", fn("f")))
		first.cancel()
		first.wantError(context.Canceled)
		m.begin(of("t", numbered(3))).wantWaiting()
	})
}

func TestACallThatEndsWhileAQuotaIsAskedForKeepsNoPoolAwake(t *testing.T) {
	inWorld(t, func(w *world) {
		m := w.start(poolmgr.Config{Quota: func(context.Context, string) (poolmgr.Quota, error) {
			time.Sleep(time.Second)
			return poolmgr.Quota{}, nil
		}})
		first := m.begin(of("t", fn("f")))
		m.fails(existing(of("t", fn("g"))), poolmgr.ErrNoPod)
		first.get().Release()
		pass(time.Hour)
		w.wantPods("", 0)
	})
}

func TestAnEvictionGoesOnThoughItsCallerHadLeftAlready(t *testing.T) {
	aloneAndAsReplicas(t, plain, func(w *world, a, b, _ *instance) {
		pod := a.call(of("t", session("s")))
		ctx, cancel := context.WithCancel(w.Context())
		cancel()
		if err := b.EvictAndWait(ctx, poolmgr.Selector{Tenant: "t", AnyName: true}); err != nil {
			wantError(w, err, context.Canceled)
		}
		w.wantExists(pod, false)
	})
}
