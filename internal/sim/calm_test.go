package sim

import (
	"context"
	"slices"
	"time"

	"github.com/poolmgr/poolmgr"
)

const (
	// cleanUpTime is enough for a live instance to notice an old one and wait out its pods.
	cleanUpTime = longestLag + 2*longestSilence + longestDrain + 10*time.Second
	// recoveryTime is longer than a function's longest back-off and an idle pod's life together.
	recoveryTime = 4 * time.Minute
)

// calm ends the faults. Then every good function must be served, and in the end nothing may be left.
func (w *world) calm() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.log("the faults end")
	w.rough = false
	for _, in := range w.instances {
		in.podFeed.SetLag(0)
		in.beatFeed.SetLag(0)
	}
	w.awaitTasks()

	survivors := w.those((*instance).running)
	for _, in := range survivors {
		w.after(0, func() { in.checkRecovery() })
	}
	w.awaitTasks()
	if len(survivors) > 0 {
		w.sleep(max(cleanUpTime, 2*longestIdle+10*time.Second))
		w.checkLeft("after all had been idle", survivors)
	}
	for _, in := range survivors {
		w.after(0, func() { in.close(time.Hour) })
	}
	w.awaitTasks()
	w.cleanUp()
}

// aftermath tries what needs a scope with no faults and no other instance: fairness, and now and
// then a crash loop that must clean up after itself.
func (w *world) aftermath() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.checkFairness(); w.plan.chance(0.3) {
		w.checkTurns()
	}
	if w.plan.chance(0.08) {
		w.checkCrashLoop()
	}
	w.cleanUp()
}

// cleanUp has one last instance remove whatever the others have left.
func (w *world) cleanUp() {
	if len(w.cluster.Heartbeats()) > 0 || len(w.cluster.Pods()) > 1 {
		last := w.newInstance(w.plan)
		last.cfg.Handover, last.cfg.Environments = false, nil
		last.cfg.HeartbeatTimeout, last.cfg.ReapInterval = time.Minute, time.Minute
		last.start(time.Second)
		w.sleep(cleanUpTime)
		last.close(time.Hour)
		w.awaitTasks()
	}
	w.checkLeft("at the end", nil)
}

// checkRecovery has the instance serve each good function, while a broken environment is in demand.
// It leaves the instance with no reason to keep a pod.
func (in *instance) checkRecovery() {
	for _, name := range environments {
		env := in.envs[name]
		env.Template, env.Eager = "v1", false
		in.setEnvironment(env)
	}
	for _, f := range in.functions {
		in.setFloor(f, 0)
	}
	// A pod is kept for a caller who gave up, for up to StartTimeout beyond IdleTimeout.
	in.setEnvironment(poolmgr.Environment{Name: "broken", Template: noImage, MinWarm: 1, StartTimeout: startTimeout})
	doomed := &function{Function: poolmgr.Function{Name: "doomed", Environment: "broken"}}
	in.after(0, func() { _ = in.acquire(doomed, call{patience: time.Minute}) })

	for _, f := range in.functions {
		if f.fault != "" {
			in.after(0, func() { _ = in.acquire(f, call{patience: time.Minute}) })
			continue
		}
		for deadline := in.now() + recoveryTime; ; in.sleep(5 * time.Second) {
			err := in.acquire(f, call{patience: recoveryTime})
			if err == nil {
				break
			}
			if in.now() > deadline {
				in.violate(8, "%v cannot serve %v long after the faults have ended: %v\n%+v", in, f, err, in.stats())
				return
			}
		}
	}
	if in.cfg.KeepAlive != nil { // it would keep pods for a long time
		in.drainBy(in.owns, func() {
			in.manager.Evict("f")
			in.manager.Evict("g")
			for _, tenant := range tenants {
				_ = in.manager.EvictAndWait(context.Background(), poolmgr.Selector{Tenant: tenant, AnyName: true}) // checkLeft would notice
			}
		})
		in.forgive(func(t topic) bool { return t.function != nil })
	}
}

// checkLeft checks that the scope holds only the heartbeats of the given instances.
func (w *world) checkLeft(when string, alive []*instance) {
	spared := false
	for _, s := range w.cluster.Statuses() {
		if s.Pod.Name == bystander.Name {
			spared = true
		} else {
			w.violate(5, "%s, %v is left: %v, %+v", when, s.Pod, s.Phase, s.Record)
		}
	}
	if !spared {
		w.violate(6, "a pod of another scope is gone")
	}
	for _, h := range w.cluster.Heartbeats() {
		if h.Dead || !slices.ContainsFunc(alive, func(in *instance) bool { return in.id == h.Instance }) {
			w.violate(5, "%s, the heartbeat %+v is left", when, h)
		}
	}
	for _, in := range alive {
		s := in.stats()
		for _, env := range s.Environments {
			if env.Pods != (poolmgr.PodCounts{}) || env.Leases+env.Waiters+len(s.Tenants) > 0 || s.BackendError != "" {
				w.violate(5, "%s, %v still has %+v", when, in, s)
			}
		}
	}
}
