package poolmgr_test

import (
	"context"
	"encoding/json"
	"log/slog"
	"math"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/fake"
)

type pickyBackend struct{ *fake.Backend }

func (pickyBackend) Fingerprint(any) (string, error) { return "", errInjected }

func TestBadConfigurationNamesTheField(t *testing.T) {
	env := func(e poolmgr.Environment) func(*poolmgr.Config) {
		e.Name = "env"
		return func(c *poolmgr.Config) { c.Environments = []poolmgr.Environment{e} }
	}
	for want, spoil := range map[string]func(*poolmgr.Config){
		"Config.Backend":                 func(c *poolmgr.Config) { c.Backend = (*fake.Backend)(nil) },
		"Config.Specializer":             func(c *poolmgr.Config) { c.Specializer = poolmgr.SpecializerFunc(nil); env(poolmgr.Environment{})(c) },
		"Config.Scope":                   func(c *poolmgr.Config) { c.Scope = "a,b=c" },
		"Config.IdleTimeout":             func(c *poolmgr.Config) { c.IdleTimeout = -1 },
		"Config.ReapInterval":            func(c *poolmgr.Config) { c.ReapInterval = 60 },
		"Config.MaxFunctionTimeout":      func(c *poolmgr.Config) { c.MaxFunctionTimeout = -1 },
		"Config.HeartbeatTimeout":        func(c *poolmgr.Config) { c.HeartbeatTimeout = 15 },
		"Config.MaxPods":                 func(c *poolmgr.Config) { c.MaxPods = -1 },
		"Config.MaxWaiters":              func(c *poolmgr.Config) { c.MaxWaiters = -1 },
		"Adaptive.Budget":                func(c *poolmgr.Config) { c.KeepAlive = poolmgr.Adaptive{Budget: -1} },
		"Adaptive.MaxFunctions":          func(c *poolmgr.Config) { c.KeepAlive = poolmgr.Adaptive{MaxFunctions: -1} },
		"Environment.Name is required":   func(c *poolmgr.Config) { c.Environments = []poolmgr.Environment{{}} },
		"used twice":                     func(c *poolmgr.Config) { c.Environments = []poolmgr.Environment{{Name: "a"}, {Name: "a"}} },
		"Environment.Specializer":        func(c *poolmgr.Config) { c.Specializer = nil; env(poolmgr.Environment{})(c) },
		"Environment.Template":           func(c *poolmgr.Config) { c.Backend = pickyBackend{}; env(poolmgr.Environment{})(c) },
		"Environment.MinWarm":            env(poolmgr.Environment{MinWarm: math.MaxInt}),
		"Environment.MaxWarm":            env(poolmgr.Environment{MinWarm: 5, MaxWarm: 4}),
		"Environment.MaxPods ":           env(poolmgr.Environment{MaxPods: -1}),
		"Environment.Reserve":            env(poolmgr.Environment{Reserve: -1}),
		"Environment.Concurrency":        env(poolmgr.Environment{Concurrency: -1}),
		"Environment.MaxPodsPerFunction": env(poolmgr.Environment{MaxPodsPerFunction: -1}),
		"Environment.StartTimeout":       env(poolmgr.Environment{StartTimeout: -1}),
		"Environment.SpecializeTimeout":  env(poolmgr.Environment{SpecializeTimeout: -1}),
	} {
		cfg := poolmgr.Config{Backend: fake.New(), Specializer: loadNothing}
		spoil(&cfg)
		m, err := poolmgr.New(t.Context(), cfg)
		wantError(t, err, poolmgr.ErrInvalid, want)
		if m != nil {
			t.Errorf("%s: got a Manager too", want)
		}
	}
}

func TestEnvironmentsThatComeLaterCanBringTheirOwnSpecializer(t *testing.T) {
	m, err := poolmgr.New(t.Context(), poolmgr.Config{Backend: fake.New()})
	must(t, err)
	defer m.Close(t.Context())
	wantError(t, m.SetEnvironment(poolmgr.Environment{Name: "env"}), poolmgr.ErrInvalid, "Specializer")
	own := poolmgr.SpecializerFunc(func(context.Context, backend.Pod, poolmgr.Function) error { return nil })
	must(t, m.SetEnvironment(poolmgr.Environment{Name: "env", Specializer: own}))
	lease, err := m.Acquire(t.Context(), poolmgr.Function{Name: "f", Environment: "env"})
	must(t, err)
	lease.Release()
}

func TestAModeIsItsNameInJSON(t *testing.T) {
	const names = `["shared","single-use","stateful"]`
	var modes []poolmgr.Mode
	must(t, json.Unmarshal([]byte(names), &modes))
	text, err := json.Marshal(modes)
	if err != nil || string(text) != names || modes[2] != poolmgr.Stateful {
		t.Errorf("got %v and %s, %v", modes, text, err)
	}
	wantError(t, json.Unmarshal([]byte(`["sticky"]`), &modes), poolmgr.ErrInvalid, "sticky")
}

func TestABadFunctionNamesTheField(t *testing.T) {
	inWorld(t, func(w *world) {
		m := w.start(poolmgr.Config{})
		m.call(fn("f"))
		for want, f := range map[string]poolmgr.Function{
			"Function.Name is required":        {Environment: "env"},
			"Function.Name has 1025 bytes":     fn(strings.Repeat("x", 1025)),
			"Function.Name is not valid UTF-8": fn("\xff"),
			"Function.Version contains":        {Name: "f", Version: "\n", Environment: "env"},
			"Function.Environment":             {Name: "f"},
			"Function.Concurrency is -1":       limited("f", -1, 0),
			"Function.MaxPods is -1":           limited("f", 0, -1),
			"Function.IdleTimeout":             {Name: "f", Environment: "env", IdleTimeout: -1},
			"Function.Mode is 7":               inMode("f", 7),
			"Function.Concurrency is 2":        {Name: "g", Environment: "env", Mode: poolmgr.SingleUse, Concurrency: 2},
			"Function.MaxPods is 2":            {Name: "g", Environment: "env", Mode: poolmgr.Stateful, MaxPods: 2},
		} {
			m.fails(f, poolmgr.ErrInvalid, want)
			wantError(w, m.SetMinPods(f, 1), poolmgr.ErrInvalid, want)
		}
		wantError(w, m.SetMinPods(fn("f"), -1), poolmgr.ErrInvalid)
		m.acquire(limited("g", 1, 0))
		second := m.call(limited("g", 1, 0))
		wantError(w, m.SetMinPods(limited("g", 1, 1), 2), poolmgr.ErrInvalid, "MaxPods")
		w.wantExists(second, true)
		wantError(w, m.SetMinPods(inMode("s", poolmgr.Stateful), 1), poolmgr.ErrInvalid, "Stateful")
		wantError(w, m.SetEnvironment(poolmgr.Environment{}), poolmgr.ErrInvalid, "Environment.Name")
	})
}

func TestAwkwardNamesAndHugeLimitsWork(t *testing.T) {
	inWorld(t, func(w *world) {
		m := w.start(poolmgr.Config{IdleTimeout: math.MaxInt64, MaxPods: math.MaxInt}, poolmgr.Environment{MaxWarm: math.MaxInt, StartTimeout: math.MaxInt64})
		long := strings.Repeat("x", 252)
		for _, name := range []string{long + "a", long + "b", "a/b", "A/B", "函数"} {
			m.call(limited(name, math.MaxInt, math.MaxInt))
			pass(time.Hour)
			w.wantPods(name, 1)
		}
	})
}

func TestMisuseDoesNothingOrGetsAnError(t *testing.T) {
	inWorld(t, func(w *world) {
		m := w.start(poolmgr.Config{})
		first, second := m.acquire(fn("f")), m.acquire(fn("f"))
		first.Release()
		first.Release()
		first.Discard()
		equal(w, "leases", m.env().Leases, 1)
		equal(w, "pod", m.call(fn("f")), second.Pod().Name)

		for _, l := range []*poolmgr.Lease{nil, {}} {
			l.Release()
			l.Discard()
			must(w, l.Err())
			equal(w, "address", l.Address()+l.Pod().Name, "")
			equal(w, "linger", l.Linger(), 0)
		}
		var noContext context.Context
		_, err := m.Acquire(noContext, fn("f"))
		wantError(w, err, poolmgr.ErrInvalid, "context")
		_, err = poolmgr.New(noContext, poolmgr.Config{})
		wantError(w, err, poolmgr.ErrInvalid, "context")
		wantError(w, m.Close(noContext), poolmgr.ErrInvalid, "context")
		ended, cancel := context.WithCancel(w.Context())
		cancel()
		_, err = m.Acquire(ended, fn("f"))
		wantError(w, err, context.Canceled)
	})
}

func TestAFailedStartLeavesNothing(t *testing.T) {
	for _, op := range []fake.Op{fake.OpCreateHeartbeat, fake.OpWatch} {
		for _, want := range []error{backend.ErrRefused, context.DeadlineExceeded} {
			inWorld(t, func(w *world) {
				w.cluster.SetHook(func(ctx context.Context, call fake.Call, do func() error) error {
					if call.Op != op {
						return do()
					}
					if want == context.DeadlineExceeded {
						<-ctx.Done()
						return errInjected
					}
					return want
				})
				ctx, cancel := context.WithTimeout(w.Context(), time.Second)
				defer cancel()
				_, err := poolmgr.New(ctx, poolmgr.Config{
					Backend: w.cluster, Specializer: loadNothing, Environments: []poolmgr.Environment{{Name: "env", Eager: true}},
				})
				wantError(w, err, want)
			})
		}
	}
}

func TestCloseRefusesNewCallsAndLetsLeasesFinish(t *testing.T) {
	inWorld(t, func(w *world) {
		m := w.start(poolmgr.Config{})
		held := m.acquire(limited("f", 1, 1))
		waiting := m.begin(limited("f", 1, 1))
		ctx, cancel := context.WithTimeout(w.Context(), time.Second)
		defer cancel()
		wantError(w, m.Close(ctx), context.DeadlineExceeded, "1 pods")
		waiting.wantError(poolmgr.ErrClosed)
		m.fails(fn("f"), poolmgr.ErrClosed)
		wantError(w, m.SetEnvironment(poolmgr.Environment{Name: "env"}), poolmgr.ErrClosed)
		equal(w, "pods", w.cluster.Pods(), []backend.Pod{held.Pod()})

		time.AfterFunc(time.Minute, held.Release)
		equal(w, "closing", timed(m.close), time.Minute)
		equal(w, "pods", len(w.cluster.Pods()), 0)
		must(w, m.Close(ctx))
	})
}

func TestCloseDuringAnOutageSaysWhatItLeft(t *testing.T) {
	inWorld(t, func(w *world) {
		m := w.start(poolmgr.Config{})
		m.call(fn("f"))
		m.crash()
		err := m.Close(w.Context())
		if err == nil {
			t.Fatal("Close succeeded")
		}
		contains(w, err.Error(), "4 pods are left", "heartbeat")
		w.start(poolmgr.Config{})
	})
}

func TestAColdStartIsReportedWithItsPhases(t *testing.T) {
	inWorld(t, func(w *world) {
		w.startsTake(time.Second)
		w.loadsTake(30 * time.Millisecond)
		var log strings.Builder
		m := w.start(poolmgr.Config{Logger: slog.New(slog.NewTextHandler(&log, &slog.HandlerOptions{Level: slog.LevelDebug}))})
		m.setHook(func(_ context.Context, call fake.Call, do func() error) error {
			if call.Op == fake.OpUpdatePod {
				time.Sleep(20 * time.Millisecond)
			}
			return do()
		})
		pod := m.call(fn("f"))
		equal(w, "events", eventsOf[poolmgr.Specialization](m), []poolmgr.Specialization{{
			Function: "f", Environment: "env", Pod: pod, ColdStart: true,
			Wait: time.Second, Load: 30 * time.Millisecond, Mark: 20 * time.Millisecond, Total: 1030 * time.Millisecond,
		}})
		contains(w, log.String(), "specialized", pod)
	})
}

func TestAHookThatHangsOrPanicsDoesNotStallTheManager(t *testing.T) {
	inWorld(t, func(w *world) {
		stuck := make(chan struct{})
		defer close(stuck)
		calls := 0
		m := w.start(poolmgr.Config{OnEvent: func(poolmgr.Event) {
			if calls++; calls == 1 {
				panic("boom")
			}
			<-stuck
		}})
		for i := range 2100 {
			m.acquire(numbered(i)).Discard()
		}
		synctest.Wait()
		equal(w, "dropped", m.Stats().DroppedEvents, 4200-4096-1)
		between(w, "closing", timed(m.close), 0, 2*time.Second)
	})
}
