package poolmgr_test

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/fake"
)

// setQuota refuses a pod that would take the cluster past n. One of environment "large" counts as three.
func (m *instance) setQuota(n int) {
	size := func(r backend.Record) int {
		if r.Environment == "large" {
			return 3
		}
		return 1
	}
	var mu sync.Mutex // makes one step of counting and creating
	m.setHook(func(_ context.Context, call fake.Call, do func() error) error {
		if call.Op == fake.OpCreatePod {
			time.Sleep(time.Millisecond) // or a loop of refused creates would stop the clock, and hang the test
			mu.Lock()
			defer mu.Unlock()
			used := size(call.Record)
			for _, s := range m.w.cluster.Statuses() {
				used += size(s.Record)
			}
			if used > n {
				return fmt.Errorf("%w: exceeded quota", backend.ErrRefused)
			}
		}
		return do()
	})
}

func TestGenericPodsMakeRoomUnderAQuota(t *testing.T) {
	for name, c := range map[string]struct {
		start   fake.Start
		minWarm int
	}{
		"warm pods":                         {oldImage, 6},
		"warm pods of a pool short of more": {oldImage, 10},
		"blocked pods":                      {fake.Start{Delay: time.Second, Block: "no such image"}, 6},
	} {
		for pool, env := range map[string]poolmgr.Environment{"a pool": {}, "no pool": poolless("env")} {
			inSubworld(t, name+", for an environment with "+pool, func(w *world) {
				w.startsBy()
				env.Template = oldImage
				m := w.start(poolmgr.Config{Logger: unlogged}, env)
				m.setQuota(6)
				must(w, m.SetEnvironment(poolmgr.Environment{Name: "unused", Template: c.start, MinWarm: c.minWarm, Eager: true}))
				pass(time.Minute)
				w.wantPods("", 6)
				for i := range 20 {
					must(w, m.callWithin(w.Context(), 10*time.Second, numbered(i%4)))
					pass(time.Second)
				}
				between(w, "loads", w.loads(), 4, 4)
			})
		}
	}
}

func TestSeveralSmallPodsMakeRoomForALargeOneUnderAQuota(t *testing.T) {
	for _, lag := range []time.Duration{0, 50 * time.Millisecond, time.Second} {
		inSubworld(t, fmt.Sprint("with events late by ", lag), func(w *world) {
			w.startsTake(time.Second)
			m := w.start(poolmgr.Config{Logger: unlogged}, poolmgr.Environment{MinWarm: 6, Eager: true}, poolless("large"))
			m.setQuota(6)
			m.conn.SetLag(lag)
			pass(time.Minute)
			must(w, m.callWithin(w.Context(), 15*time.Second, fnIn("large", "f")))
		})
	}
}

func TestSpecializedPodsDoNotMakeRoomUnderAQuota(t *testing.T) {
	inWorld(t, func(w *world) {
		m := w.start(poolmgr.Config{IdleTimeout: time.Hour, Logger: unlogged}, poolless("env"), poolless("other"))
		m.setQuota(4)
		pods := m.callEach(series("env", "idle", 4))
		pass(2 * time.Minute)
		for _, environment := range []string{"env", "other"} {
			m.fails(fnIn(environment, "new"), poolmgr.ErrCannotStart, "exceeded quota")
		}
		between(w, "functions that lost their pods", w.countGone(pods), 0, 0)
	})
}

// forbid refuses every pod of an environment.
func (m *instance) forbid(environment string) {
	m.setHook(func(_ context.Context, call fake.Call, do func() error) error {
		if call.Op == fake.OpCreatePod && call.Record.Environment == environment {
			return fmt.Errorf("%w: privileged containers are not allowed", backend.ErrRefused)
		}
		return do()
	})
}

func TestARuleThatRefusesOneTemplateCostsOtherEnvironmentsNoPodAndNoWait(t *testing.T) {
	for pool, env := range map[string]poolmgr.Environment{"a pool": {}, "no pool": poolless("env")} {
		inSubworld(t, "with "+pool, func(w *world) {
			const startTime = time.Second
			w.startsTake(startTime)
			m := w.start(poolmgr.Config{IdleTimeout: time.Hour, Logger: unlogged}, env, poolmgr.Environment{Name: "forbidden"})
			m.forbid("forbidden")
			pods := m.callEach(series("env", "idle", 5))
			stop := m.keepCalling(500*time.Millisecond, fnIn("forbidden", "f"))
			defer stop()
			for _, f := range series("env", "new", 20) {
				pass(4700 * time.Millisecond)
				between(w, "the cold start of "+f.Name, timed(func() { pods[f.Name] = m.call(f) }), 0, 2*startTime)
			}
			between(w, "functions that lost their pods", w.countGone(pods), 0, 0)
			errs := stop()
			if len(errs) == 0 {
				w.Fatal("the refused environment's callers got no error")
			}
			wantError(w, errs[len(errs)-1], poolmgr.ErrCannotStart, "privileged containers")
		})
	}
}

func TestWarmPodsAreGivenUpEverMoreRarelyForATemplateThatIsRefused(t *testing.T) {
	inWorld(t, func(w *world) {
		w.startsTake(time.Second)
		m := w.start(poolmgr.Config{Logger: unlogged}, poolmgr.Environment{MinWarm: 100, Eager: true}, poolless("forbidden"))
		m.forbid("forbidden")
		defer m.keepCalling(500*time.Millisecond, fnIn("forbidden", "f"))()
		pass(20 * time.Minute)
		before := m.count(fake.OpDeletePod)
		pass(20 * time.Minute)
		between(w, "warm pods given up in the second 20 minutes", m.count(fake.OpDeletePod)-before, 1, 40)
	})
}

func TestRoomForARefusedTemplateIsNotMadeFromPodsThatCallersWaitFor(t *testing.T) {
	inWorld(t, func(w *world) {
		const startTime = 4 * time.Second
		w.startsTake(startTime)
		m := w.start(poolmgr.Config{Logger: unlogged}, poolless("env"), poolless("forbidden"), poolmgr.Environment{Name: "unused", MinWarm: 1, Eager: true})
		m.forbid("forbidden")
		pass(time.Minute)
		calls := m.burst(series("env", "new", 5))
		defer m.keepCalling(500*time.Millisecond, fnIn("forbidden", "f"))()
		between(w, "the longest wait", longestWait(calls), 0, startTime)
	})
}
