package sim

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/poolmgr/poolmgr"
)

// This file is the steps of a storm that last: one function, environment or host keeps going wrong.

// troubles are costly and drown out the other steps, so a seed has only a few kinds.
var troubles = []func(*world, *instance, *function){
	(*world).burstOnBadFunction,
	(*world).floodWithBadNames,
	(*world).killLoadedPods,
	(*world).killWarmPods,
	(*world).hangDeletes,
	(*world).imposeQuota,
	(*world).crashLoop,
	(*world).lookUpAndEvict,
}

// A spell is a time in which something goes wrong with a function, an environment or the scope.
type spell struct{ kind, target string }

// The kinds of spell.
const (
	podsDieYoung = "pods die just after they load"
	warmPodsDie  = "warm pods are killed"
	newPodsDie   = "starting pods are killed"
	deletesHang  = "deletes hang"
	quotaHolds   = "there is a quota"
)

func (w *world) cast(kind, target string, d time.Duration) {
	w.log("for %v in %s, %s", d, target, kind)
	w.spells[spell{kind, target}]++
	w.after(d, func() { w.spells[spell{kind, target}]-- })
}

func (w *world) under(kind, target string) bool { return w.spells[spell{kind, target}] > 0 }

func (w *world) spellTime() time.Duration { return w.plan.between(5*time.Second, 70*time.Second) }

const longestReprieve = 300 * time.Millisecond

// strike kills a pod a moment after the given time, if it is still the kind that the spell is for.
func (w *world) strike(p *pod, d time.Duration, matches func() bool) {
	w.after(d+w.luck.between(10*time.Millisecond, longestReprieve), func() {
		if p.sound() && !p.stuck && matches() {
			p.struck = true
			w.harm(p, oneOf(w.luck, "crashes", "is evicted", "is removed"), 0)
		}
	})
}

// repeat runs f now and at intervals for a time, alongside itself, whenever the instance is running.
func (in *instance) repeat(interval, d time.Duration, f func()) {
	in.after(0, func() {
		for end := in.now() + d; in.now() < end && !in.closing; in.sleep(interval) {
			if in.running() {
				in.soon(f)
			}
		}
	})
}

// makeUp returns a function with a new name. With a fault, it never loads.
func (w *world) makeUp(environment, fault string, concurrency, maxPods int) *function {
	w.madeUp++
	f := &function{fault: fault}
	f.Name, f.Environment, f.Spec = fmt.Sprint("n", w.madeUp), environment, f
	w.setLimits(f, concurrency, maxPods)
	return f
}

// burstOnBadFunction calls a function that could use many pods and never loads, and goes on trying.
func (w *world) burstOnBadFunction(in *instance, f *function) {
	bad := w.makeUp(f.Environment, oneOf(w.plan, "is broken", "hangs", "hangs", typedNil), 1, 0)
	calls, d := 8+w.plan.IntN(25), w.spellTime()
	// A large pool and no cap, so that only the Manager holds the burst back.
	for _, other := range w.those((*instance).running) {
		if other.cfg.MaxPods == 0 {
			in = other
		}
	}
	env := in.envs[f.Environment]
	env.MinWarm, env.MaxWarm, env.MaxPods, env.Eager = mostUntried+2, 0, 0, true
	in.setEnvironment(env)
	w.after(2*time.Second, func() {
		for i := 0; i < calls && in.running(); i++ {
			in.soon(func() { _ = in.acquire(bad, call{patience: 30 * time.Second}) })
		}
		in.repeat(700*time.Millisecond, d, func() { _ = in.acquire(bad, call{patience: 2 * time.Second}) })
	})
}

func (w *world) floodWithBadNames(in *instance, f *function) {
	fault, patience := oneOf(w.plan, "is broken", "hangs"), w.plan.between(time.Second, 30*time.Second)
	in.flood(f.Environment, fault, patience, w.plan.between(time.Millisecond, 5*time.Second))
}

// flood calls names that never load, each once: ten now, and then two a second.
func (in *instance) flood(environment, fault string, patience, d time.Duration) {
	callOne := func() {
		f := in.makeUp(environment, fault, 0, 0)
		_ = in.acquire(f, call{patience: patience})
		if len(in.tallies[topic{what: failedLoads, function: f}]) > 0 {
			in.reached[madeUpLoaded]++
		}
	}
	for range 10 {
		in.soon(callOne)
	}
	in.repeat(500*time.Millisecond, d, callOne)
}

func (w *world) killLoadedPods(in *instance, f *function) {
	d := w.spellTime()
	w.cast(podsDieYoung, f.String(), d)
	in.evict(f, []string{f.Version}) // or a pod that it has would serve throughout
	if f.Mode != poolmgr.Stateful && w.plan.chance(0.5) {
		in.setFloor(f, 1)
	} else {
		in.repeat(400*time.Millisecond, d, func() { _ = in.acquire(f, call{patience: 2 * time.Second}) })
	}
}

func (w *world) killWarmPods(in *instance, f *function) {
	w.cast(oneOf(w.plan, warmPodsDie, warmPodsDie, newPodsDie), f.Environment, w.spellTime())
	for _, p := range w.pods {
		if p.sound() && p.record.Environment == f.Environment {
			w.strike(p, 0, p.generic)
		}
	}
	env := in.envs[f.Environment]
	env.MinWarm, env.MaxWarm, env.Eager = 2, 0, true
	in.setEnvironment(env)
}

// hangDeletes sometimes has the instance evict a function and then crash, with the pods still there.
func (w *world) hangDeletes(in *instance, f *function) {
	for _, p := range w.pods {
		if p.loaded && p.sound() && p.record.Owner == in.id {
			f = p.function // one that has a pod to leave
		}
	}
	w.cast(deletesHang, f.Environment, w.spellTime())
	if w.plan.chance(0.5) {
		in.evict(f, nil)
		w.after(timeToRecord+time.Millisecond, func() { in.soon(in.crash) })
	}
}

func (w *world) imposeQuota(*instance, *function) {
	w.quota = 1 + w.plan.IntN(8)
	w.log("the quota is %d pods", w.quota)
	w.cast(quotaHolds, scope, w.spellTime())
}

func (w *world) overQuota() bool {
	return w.under(quotaHolds, scope) && w.count(func(p *pod) bool { return !p.gone.happened() }) >= w.quota
}

// crashLoop runs one more host, whose lives are each shorter than its HeartbeatTimeout.
func (w *world) crashLoop(_ *instance, f *function) {
	lives := 2 + w.plan.IntN(3)
	w.after(0, func() {
		for ; lives > 0 && w.rough; lives-- {
			in := w.newInstance(w.luck)
			in.liveBriefly(f, w.luck.between(in.cfg.HeartbeatTimeout/5, in.cfg.HeartbeatTimeout*9/10))
		}
	})
}

// liveBriefly starts the instance, and crashes it under a request.
func (in *instance) liveBriefly(f *function, life time.Duration) {
	if in.start(life); in.manager == nil {
		return
	}
	in.soon(func() { _ = in.acquire(f, call{patience: life, hold: in.cfg.MaxFunctionTimeout}) })
	in.sleep(life)
	in.reached[lifeCutShort]++
	in.soon(in.crash)
}

// lookUpAndEvict leaves pod after pod draining for requests that no lease shows.
func (w *world) lookUpAndEvict(in *instance, f *function) {
	if f.Concurrency != 0 {
		return
	}
	in.soon(func() {
		for served, turn := 0, 0; turn < 5 && in.running(); turn++ {
			switch err := in.lookup(f, call{patience: 3 * time.Second}); {
			case err == nil && in.running():
				served++
				in.evict(f, []string{f.Version})
			case served >= f.MaxPods && served > 0 && errors.Is(err, context.DeadlineExceeded):
				in.reached[lookupHeldUp]++
			}
		}
	})
}
