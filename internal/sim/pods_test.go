package sim

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/fake"
)

// This file is how pods behave: how they start, load a function, and die.

// Templates whose pods never work. Any other is good.
const (
	noImage = "noimage"
	exits   = "exits"
	deaf    = "deaf" // its pods turn ready and never listen
)

// typedNil is the fault of a Specializer that returns a nil *loadError, whose methods would panic.
const typedNil = "returns a typed nil"

type loadError struct{ cause error }

func (e *loadError) Error() string { return e.cause.Error() }
func (e *loadError) Unwrap() error { return e.cause }

// startPod runs inside CreatePod, which has the lock.
func (w *world) startPod(req backend.CreateRequest) fake.Start {
	p, start := w.named[req.Name], fake.Start{Delay: oneOf(w.luck, 0, w.luck.between(10*time.Millisecond, 2*time.Second))}
	start.Delay = cmp.Or(w.startTime, start.Delay)
	if w.under(newPodsDie, req.Record.Environment) {
		start.Delay += longestReprieve
		w.strike(p, 0, p.generic)
	} else if w.under(warmPodsDie, req.Record.Environment) {
		w.strike(p, start.Delay, p.generic)
	}
	fault := req.Template
	if w.rough && w.luck.chance(w.badPods) {
		fault = oneOf(w.luck, exits, deaf, "full", "stalls", "listens late")
	}
	switch fault {
	case noImage:
		start.Block = "no such image"
	case exits:
		start.Fail = "exit 1"
	case deaf:
		p.listensAt = 24 * time.Hour
	case "full":
		start.Block = "the cluster is full"
		w.stick(p, start.Delay+w.luck.between(time.Second, 20*time.Second))
	case "stalls":
		start.Delay = time.Hour
	case "listens late":
		p.listensAt = w.now() + start.Delay + w.luck.between(time.Millisecond, time.Second)
	}
	return start
}

// stick makes a pod that is not ready turn ready later.
func (w *world) stick(p *pod, d time.Duration) {
	p.stuck = true
	w.after(d, func() {
		p.stuck = false
		w.cluster.SetPhase(p.name, backend.Ready, "")
	})
}

// terminate deletes a pod with a grace period.
func (w *world) terminate(p *pod) {
	p.dying = true
	w.cluster.SetPhase(p.name, backend.Deleting, "")
	w.after(w.luck.between(time.Millisecond, 3*time.Second), func() {
		w.first(&p.gone)
		w.cluster.Remove(p.name)
	})
}

// harm does something to a pod behind its owner's back.
func (w *world) harm(p *pod, how string, d time.Duration) {
	w.log("%v %s (%v)", p, how, d)
	w.first(&p.told)
	switch how {
	case "crashes":
		p.dying = true
		w.cluster.SetPhase(p.name, backend.Failed, "out of memory")
	case "is evicted":
		w.terminate(p)
	case "is removed":
		p.gone = w.moment()
		w.cluster.Remove(p.name)
	case "vanishes":
		p.gone = w.moment()
		w.after(d, w.cluster.Vanish(p.name))
	case "turns unready":
		w.cluster.SetPhase(p.name, backend.Pending, "")
		w.stick(p, d)
	}
}

func (in *instance) Specialize(ctx context.Context, info backend.Pod, fn poolmgr.Function) error {
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.crashed {
		return errCrashed
	}
	p, f := in.named[info.Name], fn.Spec.(*function)
	in.checkSpecialize(p, f, fn)
	p.address = info.Address
	if !p.sound() || in.now() < p.listensAt {
		// A refusal takes a while, to spare the simulation a call every millisecond.
		in.pause(ctx, 50*time.Millisecond)
		return fmt.Errorf("%w: connection refused", poolmgr.ErrNotStarted)
	}

	p.touched = true
	defer in.beginLoad(ctx, f)()
	fault := f.fault
	if in.rough && in.luck.chance(in.badLoads) {
		fault = oneOf(in.luck, "resets", "resets", "is broken", "panics", "hangs", "ignores its context", typedNil)
	}
	in.log("%v loads %v into %v %s", in, f, p, fault)
	took := oneOf(in.luck, 0, in.luck.between(time.Millisecond, time.Second))
	took = cmp.Or(in.startTime/10, took)
	switch fault {
	case "hangs":
		took = time.Hour
	case "ignores its context":
		in.tasks++ // the Manager leaves it behind
		defer in.endTask()
		ctx, took = context.Background(), 5*time.Second
	}
	finished := in.pause(ctx, took)
	if fault != "" && fault == f.fault && p.sound() && (finished || errors.Is(ctx.Err(), context.DeadlineExceeded)) {
		in.checkFailedLoad(f)
	}
	switch {
	case !finished:
		return ctx.Err()
	case fault == "resets", !p.sound():
		return fmt.Errorf("%w: connection reset", poolmgr.ErrBadPod)
	case fault == "is broken":
		return errors.New("syntax error")
	case fault == "panics":
		panic("a bug in the Specializer")
	case fault == typedNil:
		in.reached[typedNilGiven]++
		return (*loadError)(nil)
	}
	p.loaded = true
	if fault == "" {
		in.noteLoaded(f)
	}
	if in.under(podsDieYoung, f.String()) {
		in.strike(p, 0, func() bool { return true })
	}
	in.awake()
	return nil
}
