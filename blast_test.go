package poolmgr_test

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/fake"
)

// burst begins a call to each function at the same moment.
func (m *instance) burst(fns []poolmgr.Function) (calls []*pending) {
	for _, f := range fns {
		calls = append(calls, m.begin(f))
	}
	return calls
}

func longestWait(calls []*pending) (longest time.Duration) {
	for _, call := range calls {
		call.get()
		longest = max(longest, call.took)
	}
	return longest
}

func TestABurstOnAFunctionThatNeverLoadsSpendsFewPodsAndEvictsNone(t *testing.T) {
	for name, c := range map[string]struct {
		load        badLoad
		mode        poolmgr.Mode
		environment bool // the cap is the environment's, not the instance's
	}{
		"it fails":                    {load: loadFails},
		"it fails slowly":             {load: func(context.Context) error { time.Sleep(5 * time.Second); return errInjected }},
		"it hangs":                    {load: loadHangs},
		"it panics":                   {load: func(context.Context) error { panic("injected") }},
		"it spoils its pods":          {load: func(context.Context) error { return poolmgr.ErrBadPod }},
		"it is single-use, and fails": {load: loadFails, mode: poolmgr.SingleUse},
		"it is single-use, and hangs": {load: loadHangs, mode: poolmgr.SingleUse},
		"under an environment's cap":  {load: loadHangs, environment: true},
	} {
		inSubworld(t, name, func(w *world) {
			w.startsTake(time.Second)
			w.breakLoads(c.load)
			cfg, env := poolmgr.Config{MaxPods: 50, Logger: unlogged}, poolmgr.Environment{}
			if c.environment {
				cfg.MaxPods, env.MaxPods = 0, 50
			}
			m := w.start(cfg, env)
			healthy := series("env", "healthy", 40)
			pods := m.callEach(healthy)
			defer m.keepInUse(healthy)()
			pass(time.Minute)

			bad := limited("bad", 1, 0)
			bad.Mode = c.mode
			before := m.count(fake.OpCreatePod)
			for _, call := range m.burst(slices.Repeat([]poolmgr.Function{bad}, 100)) {
				call.wantError(poolmgr.ErrLoadFailed)
			}
			pass(10 * time.Second)
			between(w, "healthy functions that lost their pods", w.countGone(pods), 0, 0)
			between(w, "pods spent", m.count(fake.OpCreatePod)-before, 0, 20)
		})
	}
}

func TestABurstOnAFunctionThatLoadsScalesOutWithinAFewStartTimes(t *testing.T) {
	for name, c := range map[string]struct {
		f             poolmgr.Function
		env           poolmgr.Environment
		maxPods, idle int
	}{
		"with a pool":           {f: limited("f", 1, 0)},
		"with no pool":          {f: limited("f", 1, 0), env: poolless("env")},
		"single-use":            {f: inMode("f", poolmgr.SingleUse)},
		"at a cap of idle pods": {f: limited("f", 1, 0), maxPods: 100, idle: 100},
	} {
		inSubworld(t, name, func(w *world) {
			const startTime = 2 * time.Second
			m := w.start(poolmgr.Config{MaxPods: c.maxPods, IdleTimeout: time.Hour}, c.env)
			m.callEach(series("env", "idle", c.idle))
			pass(2 * time.Minute)
			w.startsTake(startTime)
			w.loadsTake(100 * time.Millisecond)
			between(w, "the longest wait", longestWait(m.burst(slices.Repeat([]poolmgr.Function{c.f}, 100))), 0, 5*startTime)
			w.wantPods("f", 100)
		})
	}
}

// floodWithBadNames calls functions that do not load, each once: 100 now, and then five a second.
func (m *instance) floodWithBadNames(environment string, patience time.Duration) (stop func()) {
	return arrivals(200*time.Millisecond, func(ctx context.Context, i int) {
		n := 1
		if i == 0 {
			n = 100
		}
		var wg sync.WaitGroup
		for _, f := range series(environment, fmt.Sprint("bad-", i), n) {
			wg.Go(func() { _ = m.callWithin(ctx, patience, f) })
		}
		wg.Wait()
	})
}

// eachFlood runs a test for each kind of flood, once 20 functions are in use under the cap.
func eachFlood(t *testing.T, maxPods int, test func(w *world, m *instance, pods map[string]string)) {
	for name, c := range map[string]struct {
		load        badLoad
		environment string
		patience    time.Duration
	}{
		"loads fail":                           {loadFails, "env", time.Hour},
		"loads hang":                           {loadHangs, "env", time.Hour},
		"loads hang and callers give up":       {loadHangs, "env", 2 * time.Second},
		"loads fail in a separate environment": {loadFails, "flooded", time.Hour},
		"loads hang in a separate environment": {loadHangs, "flooded", time.Hour},
	} {
		inSubworld(t, name, func(w *world) {
			w.startsTake(time.Second)
			w.breakLoads(c.load)
			m := w.start(poolmgr.Config{MaxPods: maxPods, Logger: unlogged},
				poolmgr.Environment{}, poolmgr.Environment{Name: "flooded"}, poolmgr.Environment{Name: "other"})
			healthy := series("env", "healthy", 20)
			pods := m.callEach(healthy)
			defer m.keepInUse(healthy)()
			pass(10 * time.Second)
			defer m.floodWithBadNames(c.environment, c.patience)()
			test(w, m, pods)
		})
	}
}

func TestAFloodOfNamesThatNeverLoadTakesNoPodThatIsInUse(t *testing.T) {
	eachFlood(t, 30, func(w *world, _ *instance, pods map[string]string) {
		pass(150 * time.Second)
		between(w, "functions in use that lost their pods", w.countGone(pods), 0, 0)
	})
}

func TestAtAFullCapAFloodOfNamesThatNeverLoadTakesAtMostOnePod(t *testing.T) {
	eachFlood(t, 20, func(w *world, _ *instance, pods map[string]string) {
		pass(150 * time.Second)
		between(w, "functions in use that lost their pods", w.countGone(pods), 0, 1)
	})
}

func TestAfterOneNameFailsToLoadTheNextTakesNoPodInUseForAWhile(t *testing.T) {
	inWorld(t, func(w *world) {
		w.breakLoads(loadFails)
		m := w.start(poolmgr.Config{MaxPods: 5, Logger: unlogged}, poolless("env"))
		healthy := series("env", "healthy", 5)
		m.callEach(healthy)
		defer m.keepInUse(healthy)()
		m.fails(fn("bad-1"), errInjected)
		pods := m.callEach(healthy) // the one that lost its pod takes the room back

		wantError(w, m.callWithin(w.Context(), 5*time.Second, fn("bad-2")), context.DeadlineExceeded)
		between(w, "functions in use that lost their pods", w.countGone(pods), 0, 0)
		between(w, "a good newcomer's wait", timed(func() { m.call(fn("new")) }), 0, 10*time.Second)
	})
}

func TestAnEnvironmentThatCannotStartRarelyGetsRoomFromPodsInUse(t *testing.T) {
	for name, broken := range map[string]fake.Start{"blocked": {Block: "no such image"}, "exits": {Delay: time.Second, Fail: "exit 1"}} {
		inSubworld(t, name, func(w *world) {
			w.startsBy()
			healthy, env := series("env", "healthy", 5), poolless("env")
			env.Template = oldImage
			m := w.start(poolmgr.Config{MaxPods: 5, Logger: unlogged}, env, poolmgr.Environment{Name: "broken", Template: broken})
			m.callEach(healthy)
			for _, f := range healthy {
				defer m.keepCalling(500*time.Millisecond, f)()
			}
			defer m.keepCalling(time.Second, fnIn("broken", "f"))()
			var tries atomic.Int32
			m.setHook(func(_ context.Context, call fake.Call, do func() error) error {
				if call.Op == fake.OpCreatePod && call.Record.Environment == "broken" {
					tries.Add(1)
				}
				return do()
			})
			pass(10 * time.Minute)
			between(w, "its pods in ten minutes", int(tries.Load()), 5, 40)
		})
	}
}

func TestAFloodOfNamesThatNeverLoadDoesNotHoldUpAnotherEnvironment(t *testing.T) {
	eachFlood(t, 30, func(w *world, m *instance, pods map[string]string) {
		for _, f := range series("other", "new", 3) {
			pass(6 * time.Second)
			between(w, "the cold start of "+f.Name, timed(func() { m.call(f) }), 0, 8*time.Second)
		}
		between(w, "functions in use that lost their pods", w.countGone(pods), 0, 0)
	})
}

func TestManyNewFunctionsThatLoadGetRoomAtAFullCap(t *testing.T) {
	for _, environment := range []string{"env", "other"} {
		for _, unused := range []time.Duration{time.Second, 2 * time.Minute} {
			inSubworld(t, fmt.Sprintf("in %s, from pods unused for %v", environment, unused), func(w *world) {
				const startTime = 2 * time.Second
				m := w.start(poolmgr.Config{MaxPods: 50, IdleTimeout: time.Hour}, poolmgr.Environment{}, poolmgr.Environment{Name: "other"})
				m.callEach(series("env", "idle", 50))
				pass(unused)
				w.startsTake(startTime)
				w.loadsTake(100 * time.Millisecond)
				between(w, "the longest wait", longestWait(m.burst(series(environment, "new", 40))), 0, 12*startTime)
			})
		}
	}
}

func TestOneHungFunctionAtACapOfIdlePodsDoesNotHoldUpANewcomer(t *testing.T) {
	for _, environment := range []string{"env", "other"} {
		for _, unused := range []time.Duration{time.Second, 2 * time.Minute} {
			inSubworld(t, fmt.Sprintf("in %s, from pods unused for %v", environment, unused), func(w *world) {
				w.startsTake(time.Second)
				w.breakLoads(loadHangs)
				m := w.start(poolmgr.Config{MaxPods: 10, IdleTimeout: time.Hour}, poolmgr.Environment{}, poolmgr.Environment{Name: "other"})
				m.callEach(series("env", "idle", 10))
				pass(unused)
				defer m.begin(fn("bad")).cancel()
				pass(2 * time.Second)
				between(w, "the newcomer's wait", timed(func() { m.call(fnIn(environment, "new")) }), 0, 15*time.Second)
			})
		}
	}
}

func TestAnEnvironmentWhoseDeletesHangHoldsUpNoOther(t *testing.T) {
	// Each next call can be served only when the first call's pod has been deleted.
	for name, c := range map[string]struct {
		maxPods     int
		first, next poolmgr.Function
		end         func(*poolmgr.Lease)
	}{
		"a discarded pod's replacement": {0, limited("f", 1, 1), limited("f", 1, 1), (*poolmgr.Lease).Discard},
		"room under its own cap":        {1, fn("f"), fn("g"), (*poolmgr.Lease).Release},
		"the next single-use pod":       {1, inMode("f", poolmgr.SingleUse), inMode("f", poolmgr.SingleUse), (*poolmgr.Lease).Release},
	} {
		inSubworld(t, name, func(w *world) {
			m := w.start(poolmgr.Config{Logger: unlogged}, poolmgr.Environment{MaxPods: c.maxPods}, poolless("stuck"))
			held := m.acquire(c.first)
			m.callEach(series("stuck", "f", 100))
			pass(time.Minute)
			defer m.hangDeletes("stuck")()
			must(w, m.RemoveEnvironment("stuck"))
			pass(time.Second)
			c.end(held)
			between(w, "the wait", timed(func() { m.call(c.next) }), 0, time.Second)
		})
	}
}

func TestAtTheInstancesCapRoomIsMadeElsewhereWhenADeleteHangs(t *testing.T) {
	for name, c := range map[string]struct{ idle, warm int }{
		"of the least recently used pod":      {idle: 1},
		"of the ten least recently used pods": {idle: 10},
		"of a warm pod":                       {warm: 3},
	} {
		inSubworld(t, name, func(w *world) {
			stuck := poolless("stuck")
			if c.warm > 0 {
				stuck = poolmgr.Environment{Name: "stuck", MinWarm: c.warm, Eager: true}
			}
			maxPods := c.idle + c.warm + 5
			m := w.start(poolmgr.Config{MaxPods: maxPods, IdleTimeout: time.Hour, Logger: unlogged}, poolless("env"), stuck)
			m.callEach(series("stuck", "oldest", c.idle))
			pass(time.Second)
			m.callEach(series("env", "idle", 5))
			pass(2 * time.Minute)
			defer m.hangDeletes("stuck")()
			for _, f := range series("env", "new", 3) {
				must(w, m.callWithin(w.Context(), 4*time.Second, f))
				between(w, "pods", len(w.cluster.Pods()), 0, maxPods)
			}
		})
	}
}
