package poolmgr_test

import (
	"context"
	"errors"
	"math"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/fake"
)

var (
	oldImage = fake.Start{Delay: time.Second}
	newImage = fake.Start{Delay: time.Second + 1}
)

func (w *world) wantAllOf(template any) {
	w.Helper()
	synctest.Wait()
	want, err := w.cluster.Fingerprint(template)
	must(w.T, err)
	for _, s := range w.cluster.Statuses() {
		equal(w, "template of "+s.Pod.Name+" "+s.Record.Function, s.Record.Fingerprint, want)
	}
}

func TestANewTemplateRollsWithNoFailedRequestAndNoGapInWarmPods(t *testing.T) {
	inWorld(t, func(w *world) {
		w.startsBy()
		w.loadsTake(50 * time.Millisecond)
		m := w.start(poolmgr.Config{}, poolmgr.Environment{Template: oldImage, MaxWarm: 3})
		for i := range 10 {
			defer m.load(numbered(i), 2, 300*time.Millisecond)()
		}
		m.call(fn("idle"))
		pass(5 * time.Second)
		before := m.env()
		must(w, m.SetEnvironment(poolmgr.Environment{Name: "env", Template: newImage, MaxWarm: 3}))
		equal(w, "outdated", m.env().Outdated, 14)
		for range 200 {
			between(w, "warm pods", m.env().Pods.Warm, 3, 7)
			pass(50 * time.Millisecond)
		}
		w.wantAllOf(newImage)
		w.wantPods("idle", 1)
		equal(w, "cold starts", m.env().ColdStarts, before.ColdStarts)

		removed := m.removals()[poolmgr.ReasonOutdated]
		must(w, m.SetEnvironment(poolmgr.Environment{Name: "env", Template: newImage, MinWarm: 5, MaxWarm: 5}))
		pass(time.Minute)
		equal(w, "removals after a change of size", m.removals(), map[poolmgr.Reason]int{poolmgr.ReasonOutdated: removed})
	})
}

func TestARollFinishesAtACapAndAtMaxPods(t *testing.T) {
	for _, maxPods := range []int{2, 3, 5} {
		inWorld(t, func(w *world) {
			w.startsBy()
			m := w.start(poolmgr.Config{MaxPods: maxPods}, poolmgr.Environment{Template: oldImage})
			m.call(fn("idle"))
			defer m.load(limited("f", 1, 1), 3, 100*time.Millisecond)()
			pass(5 * time.Second)
			must(w, m.SetEnvironment(poolmgr.Environment{Name: "env", Template: newImage}))
			for range 300 {
				pass(100 * time.Millisecond)
				between(w, "pods", len(w.cluster.Pods()), 0, maxPods)
				between(w, "pods of f", len(w.pods("f")), 0, 1)
			}
			w.wantAllOf(newImage)
		})
	}
}

func TestOldPodsGoOnServingWhileANewTemplateCannotStart(t *testing.T) {
	for cause, bad := range map[string]fake.Start{
		"no such image":      {Delay: time.Second, Block: "no such image"},
		"exit code 1":        {Delay: time.Second, Fail: "exit code 1"},
		"connection refused": newImage,
	} {
		t.Run(cause, func(t *testing.T) {
			inWorld(t, func(w *world) {
				w.startsBy()
				deaf, _ := w.cluster.Fingerprint(newImage)
				w.onLoad(func(_ context.Context, pod backend.Pod, _ poolmgr.Function) error {
					if slices.ContainsFunc(w.cluster.Statuses(), func(s backend.Status) bool { return s.Pod == pod && s.Record.Fingerprint == deaf }) {
						return refused()
					}
					return nil
				})
				m := w.start(poolmgr.Config{IdleTimeout: time.Hour}, poolmgr.Environment{Template: oldImage})
				pod := m.call(fn("f"))
				must(w, m.SetEnvironment(poolmgr.Environment{Name: "env", Template: bad}))
				for i := range 8 {
					pass(3 * time.Second)
					equal(w, "pod", m.call(fn("f")), pod)
					m.call(numbered(i))
				}
				contains(w, m.env().LastError, cause)
				between(w, "creates", m.count(fake.OpCreatePod), 12, 35)

				must(w, m.SetEnvironment(poolmgr.Environment{Name: "env", Template: oldImage}))
				pass(30 * time.Second)
				w.wantAllOf(oldImage)
				equal(w, "pod after rolling back", m.call(fn("f")), pod)
				equal(w, "last error", m.env().LastError, "")
			})
		})
	}
}

func TestCreatesThatFailNowAndThenDoNotSwingARollBetweenItsTemplates(t *testing.T) {
	inWorld(t, func(w *world) {
		w.startsBy()
		m := w.start(poolmgr.Config{}, poolmgr.Environment{Template: oldImage, MinWarm: -1})
		m.call(fn("f"))
		must(w, m.SetEnvironment(poolmgr.Environment{Name: "env", Template: newImage, MinWarm: -1}))
		before := m.count(fake.OpCreatePod)
		var creates atomic.Int64
		m.setHook(func(_ context.Context, call fake.Call, do func() error) error {
			if call.Op != fake.OpCreatePod {
				return do()
			}
			n := creates.Add(1)
			if time.Sleep(time.Duration(n) * time.Millisecond); n%4 == 0 {
				return errors.New("connection reset")
			}
			return do()
		})
		var callers []*pending
		for i := range 12 {
			callers = append(callers, m.begin(numbered(i)))
		}
		for _, c := range callers {
			c.get().Release()
		}
		between(w, "creates", m.count(fake.OpCreatePod)-before, 15, 25)
	})
}

func TestAFunctionAtMaxPodsDoesNotChurnOnATemplateInDoubt(t *testing.T) {
	for name, failures := range map[string]int{"one bad pod": 1, "every pod bad": math.MaxInt} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, func(w *world) {
				w.startsBy()
				doubted, _ := w.cluster.Fingerprint(newImage)
				w.onLoad(func(_ context.Context, pod backend.Pod, _ poolmgr.Function) error {
					if failures > 0 && slices.ContainsFunc(w.cluster.Statuses(), func(s backend.Status) bool { return s.Pod == pod && s.Record.Fingerprint == doubted }) {
						failures--
						return poolmgr.ErrBadPod
					}
					return nil
				})
				m := w.start(poolmgr.Config{}, poolmgr.Environment{Template: oldImage})
				defer m.load(limited("f", 1, 1), 1, time.Second)()
				pass(5 * time.Second)
				must(w, m.SetEnvironment(poolmgr.Environment{Name: "env", Template: newImage}))
				pass(10 * time.Minute)
				between(w, "loads", w.loads(), 2, 8)
				if failures == 0 {
					w.wantAllOf(newImage)
				}
			})
		})
	}
}
