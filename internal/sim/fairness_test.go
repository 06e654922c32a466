package sim

import (
	"slices"
	"time"

	"github.com/poolmgr/poolmgr"
)

// This file checks that callers take turns, and that nobody is crowded out at a cap.

// A caller is one call of Acquire or Lookup.
type caller struct {
	came, left   moment
	existingOnly bool
	overtaken    moment // when one who came later was served
}

func (in *instance) joinQueue(f *function, c call) *caller {
	me := &caller{came: in.moment(), existingOnly: c.existingOnly}
	in.callers[f] = append(in.queue(f), me)
	return me
}

// queue returns the function's callers, with those who left at this very time.
func (in *instance) queue(f *function) []*caller {
	in.callers[f] = slices.DeleteFunc(in.callers[f], func(c *caller) bool { return c.left.happened() && c.left.at < in.now() })
	return in.callers[f]
}

func (in *instance) longestWait(f *function) time.Duration {
	if queue := in.queue(f); len(queue) > 0 {
		return in.now() - queue[0].came.at
	}
	return 0
}

// checkOrder checks a call that has just returned. What happens at one virtual time has no order.
func (in *instance) checkOrder(f *function, me *caller, served bool) {
	if me.overtaken.happened() && me.overtaken.at < in.now() {
		in.fail("fairness", "%v kept a caller of %v waiting from %v, and served a later one at %v", in, f, me.came.at, me.overtaken.at)
	}
	for _, other := range in.queue(f) {
		switch {
		case !served || other.left.happened() || other.existingOnly != me.existingOnly:
		case other.came.at < me.came.at:
			in.first(&other.overtaken)
		case other.came.at > me.came.at:
			in.reached[servedInOrder]++
		}
	}
}

// The times of the fairness phase, in start times. A start takes one to two seconds.
const (
	phaseLength = 14
	// One for a hung delete to be given up on or a busy pod to fall idle, one to start, and one to spare.
	promptStart = 3
	// A turn may come after the other environment's start, and after a lease.
	longestStall = 5
)

// checkFairness runs one instance at its cap, with pods that start and load in a fixed time.
func (w *world) checkFairness() {
	w.startTime = w.plan.between(time.Second, 2*time.Second)
	w.log("the fairness phase begins, and pods start in %v", w.startTime)
	if n := w.plan.IntN(len(neighbours) + 1); n < len(neighbours) {
		w.checkNeighbour(neighbours[n])
	} else {
		w.checkContest()
	}
	w.startTime = 0
}

// startCapped starts an instance in which nothing idles out or times out during the phase.
func (w *world) startCapped(maxPods int, environments ...string) *instance {
	in := w.newInstance(w.plan)
	in.cfg.MaxPods, in.cfg.MaxWaiters, in.cfg.IdleTimeout = maxPods, 0, time.Hour
	in.cfg.Handover, in.cfg.KeepAlive, in.cfg.Environments = false, nil, nil
	for _, name := range environments {
		env := poolmgr.Environment{Name: name, Template: "v1", MinWarm: oneOf(w.plan, -1, 1, 3), MaxWarm: oneOf(w.plan, 0, 3)}
		in.cfg.Environments = append(in.cfg.Environments, in.define(env))
	}
	in.start(time.Second)
	return in
}

// A neighbour is trouble that lasts for a time. Room is how many pods the cap has to spare for it.
type neighbour struct {
	milestone string
	begin     func(in *instance, room int, d time.Duration)
}

var neighbours = []neighbour{
	{besideHot, func(in *instance, room int, d time.Duration) {
		// Its MaxPods keeps it to that room. Once it has filled the cap, a cold start takes any pod that is idle.
		in.overload(in.makeUp("noisy", "", 1+in.plan.IntN(2), room), room, d, func() {})
	}},
	{besideFlood, func(in *instance, _ int, d time.Duration) {
		in.flood(oneOf(in.plan, "noisy", "quiet"), oneOf(in.plan, "is broken", "hangs"), oneOf(in.plan, 2*time.Second, d), d)
	}},
	{besideBurst, func(in *instance, _ int, d time.Duration) {
		bad := in.makeUp("noisy", oneOf(in.plan, "is broken", "hangs"), 1, 0)
		for range 20 {
			in.soon(func() { _ = in.acquire(bad, call{patience: d}) })
		}
	}},
	{besideBroken, func(in *instance, _ int, d time.Duration) {
		in.setEnvironment(poolmgr.Environment{Name: "broken", Template: oneOf(in.plan, noImage, exits), Eager: true})
		in.flood("broken", "", oneOf(in.plan, 2*time.Second, d), d)
	}},
	{besideStuck, func(in *instance, _ int, d time.Duration) {
		in.cast(deletesHang, "noisy", d)
	}},
}

// checkNeighbour has a neighbour trouble an instance whose cap is full. The functions that are in
// use must keep their pods, and cold starts in another environment must be prompt.
func (w *world) checkNeighbour(n neighbour) {
	healthy, room, stale := make([]*function, 2+w.plan.IntN(4)), 1+w.plan.IntN(4), 2+w.plan.IntN(2)
	in, d := w.startCapped(len(healthy)+room+stale, "quiet", "noisy", "other"), phaseLength*w.startTime
	load := func(environment string) *function {
		f := w.makeUp(environment, "", 0, 0)
		w.after(0, func() { in.wantServed(f, d) })
		return f
	}
	// The noisy environment's pods are the least recently used, and so the first to be deleted.
	for range room {
		load("noisy")
	}
	w.awaitTasks()
	for range stale {
		load("quiet")
	}
	w.awaitTasks()
	for i := range healthy {
		healthy[i] = load("quiet")
	}
	w.awaitTasks()

	for _, f := range healthy {
		in.repeat(w.plan.between(500*time.Millisecond, time.Second), d, func() { in.wantServed(f, d) })
	}
	w.sleep(w.startTime)
	n.begin(in, room, d-w.startTime)
	for range 2 {
		w.sleep(w.plan.between(w.startTime, 4*w.startTime))
		f := w.makeUp("other", "", 0, 0)
		in.wantServed(f, promptStart*w.startTime)
		in.evict(f, nil) // so that the room is there for the next
		w.reached[n.milestone]++
	}
	w.awaitTasks()
	if lost := w.count(func(p *pod) bool { return !p.sound() && slices.Contains(healthy, p.function) }); lost > 1 {
		w.fail("fairness", "functions that were in use lost %d pods", lost)
	}
	in.close(time.Hour)
	w.awaitTasks()
}

func (in *instance) wantServed(f *function, patience time.Duration) {
	if err := in.acquire(f, call{patience: patience}); err != nil {
		in.fail("fairness", "%v did not serve %v within %v, where a pod starts in %v: %v", in, f, patience, in.startTime, err)
	}
}

// overload keeps a function with a concurrency limit more than busy on the given number of pods.
func (in *instance) overload(f *function, pods int, d time.Duration, served func()) {
	end := in.now() + d
	for range pods*f.Concurrency + 2 {
		c := call{hold: in.plan.between(in.startTime/2, in.startTime)}
		in.after(0, func() {
			for in.now() < end && in.violation == "" {
				if c.patience = end - in.now(); in.acquire(f, c) != nil {
					in.sleep(c.hold)
				} else {
					served()
				}
			}
		})
	}
}

// checkContest has two environments each want the whole cap, one with a head start. Neither may stall.
func (w *world) checkContest() {
	maxPods := 2 + w.plan.IntN(4)
	in, end := w.startCapped(maxPods, "early", "late"), w.now()+phaseLength*w.startTime
	for _, environment := range []string{"early", "late"} {
		f, servedAt := w.makeUp(environment, "", 1+w.plan.IntN(2), 0), w.now()
		if w.plan.chance(0.3) {
			f.Mode = poolmgr.SingleUse
			w.setLimits(f, 1, 0)
		}
		check := func() {
			if stall := w.now() - servedAt; stall > longestStall*w.startTime {
				w.fail("fairness", "at a cap of %d, environment %s finished no request for %v, where a pod starts in %v", maxPods, environment, stall, w.startTime)
			}
		}
		in.overload(f, maxPods, end-w.now(), func() {
			check()
			servedAt = w.now()
		})
		w.after(end-w.now(), check)
		w.sleep(w.plan.between(2*w.startTime, 6*w.startTime))
	}
	w.awaitTasks()
	w.reached[contestHeld]++
	in.close(time.Hour)
	w.awaitTasks()
}
