package poolmgr

import (
	"errors"
	"fmt"
	"log/slog"
	"slices"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/format"
	"github.com/poolmgr/poolmgr/internal/identity"
	"github.com/poolmgr/poolmgr/internal/podlife"
	"github.com/poolmgr/poolmgr/internal/quota"
	"github.com/poolmgr/poolmgr/internal/scope"
	"github.com/poolmgr/poolmgr/internal/shrink"
	"github.com/poolmgr/poolmgr/internal/writer"
)

// leftovers adopts and deletes the pods that other instances leave. Package scope says which may
// be, and this decides which are worth having.
type leftovers struct {
	m       *manager
	view    *scope.View
	wants   shrink.Map[*scope.Pod, *quota.Want] // of those that wait for room
	deletes int                                 // in flight

	abandoned int              // this instance's own pods that were dropped while it was closing
	dropped   []backend.Status // the Stateful ones that were dropped at any time
}

func newLeftovers(m *manager, view *scope.View) *leftovers { return &leftovers{m: m, view: view} }

func (l *leftovers) deadline() instant {
	if at, ok := l.view.Deadline(l.m.now); ok {
		return at
	}
	return 0
}

// take carries out a step.
func (l *leftovers) take(step scope.Step) {
	switch {
	case step.Pod != nil:
		l.decide(step.Pod)
	case step.Session == nil:
		l.m.presence.call(step)
	default:
		if f := l.m.cache.find(*step.Session); f != nil {
			f.task.MarkDirty()
		}
	}
}

// decide adopts a pod, asks for room to do so, deletes it, or leaves it alone.
func (l *leftovers) decide(p *scope.Pod) {
	if want := l.wants.Get(p); want != nil {
		want.Set(quota.Request{})
		l.wants.Delete(p)
	}
	verdict, record := l.view.Verdict(p, l.m.now), p.Status.Record
	pool, _ := l.m.pool(record.Environment)
	if r := l.m.replicas; r != nil {
		verdict, pool = r.homes.judge(p, verdict, pool)
	}
	known := verdict.Adopt && pool != nil && l.m.fleet.pods.Get(p.Status.Pod.Name) == nil
	outdated := known && record.Fingerprint != pool.fingerprint() && !p.Stateful()
	fn, welcome := Function{}, known && !outdated
	if welcome {
		fn, welcome = l.welcome(pool, p)
	}
	switch {
	case welcome && pool.share.account.HasRoom():
		var f *function
		if fn.Name != "" {
			if f = l.m.cache.get(pool, fn.key()); !f.called || !f.inUse() {
				f.configure(&fn, false)
			}
		}
		l.adopt(p, p.Status, pool, f, verdict.BusyUntil, "")
	case verdict.Delete, verdict.Abandoned && outdated && record.State == backend.StateOffered && p.Details.BusyFor == 0:
		l.deletes++
		l.view.Writing(p)
		l.m.fleet.writer.Delete(writer.NewPod(p, p.Status.Pod.Name, record), backend.Condition{Owner: record.Owner, State: record.State})
	case welcome && fn.Name != "":
		want, class := pool.share.account.NewWant(p), quota.Adopt
		if p.Stateful() {
			class = quota.Session
		}
		want.Set(quota.Request{Class: class, Pods: 1})
		l.wants.Set(p, want)
		l.view.Park(p, true)
	case verdict.Adopt:
		l.view.Park(p, false)
	}
}

// welcome reports whether this instance has a use for the pod, and returns its function, if any.
func (l *leftovers) welcome(pool *pool, p *scope.Pod) (fn Function, ok bool) {
	if p.Status.Record.Function == "" {
		return fn, l.m.cfg.Handover && pool.templates.current.warm.Len()+pool.adoptingWarm < pool.env.MaxWarm
	}
	if fn, ok = recordedFunction(p.Status.Record, p.Details); !ok {
		return fn, false
	}
	f := l.m.cache.find(fn.key())
	if f == nil {
		return fn, true
	}
	single := fn.Mode == Stateful || f.limits.concurrency == 0
	return fn, (!f.inUse() || f.limits.mode == fn.Mode) && (f.counted == 0 || f.counted < f.limits.maxPods) &&
		(!single || f.live() < max(f.floor, 1))
}

// adopt is [fleet.adopt] for a pod of the view.
func (l *leftovers) adopt(p *scope.Pod, status backend.Status, pool *pool, f *function, busyUntil instant, reason Reason) *pod {
	l.view.Writing(p)
	return l.m.fleet.adopt(p, status, pool, f, l.m.presence.member.ID(), busyUntil, reason)
}

// adopted takes in the answer to the conditional write that only one instance can win.
func (l *leftovers) adopted(p *pod, result writer.Result) {
	m, leftover, err := l.m, p.leftover, result.Err
	latest, listed := leftover.Status.Record.Owner, p.loans != nil && p.loans.listed // a listing may be ahead of the watch
	if listed {
		defer func() { m.replicas.homes.taken(p, err) }()
	}
	// This instance may have been taken for dead meanwhile, or the watch may know better.
	if err == nil && (p.life.State() == podlife.Gone || leftover.Gone() || !listed && latest != p.adoptedFrom && latest != p.record.Owner) {
		err = backend.ErrConflict
	}
	l.view.Written(leftover, p.status.Record, err)
	if err != nil {
		m.fleet.forget(p)
		return
	}
	record, status := p.record, result.Status
	if p.reason != ReasonLeftover {
		m.report.emit(PodAdopted{Tenant: leftover.Details.Tenant, Function: record.Function, Version: record.Version, Environment: record.Environment, Pod: p.info.Name})
		m.report.log(slog.LevelInfo, "adopted a pod", "pod", p.info.Name, "from", p.adoptedFrom, "function", record.Function, "environment", record.Environment)
	}
	if status.Phase < backend.Failed {
		status = leftover.Status
	}
	m.fleet.endAdoption(p, status)
	switch {
	case p.reason != "":
		m.fleet.drain(p, p.reason)
	case m.closed && p.loans == nil:
		m.fleet.drain(p, m.closeReason())
	case p.function == nil && p.template != p.pool.templates.current:
		m.fleet.drain(p, ReasonOutdated)
	}
}

func (l *leftovers) deleted(p *scope.Pod, result writer.Result) {
	l.deletes--
	if r := result.Record; result.Err == nil && r.Owner != l.m.presence.member.ID() {
		if r.State == backend.StateReserved {
			r.Function = ""
		}
		l.m.report.removed(PodRemoved{Tenant: p.Details.Tenant, Function: r.Function, Version: r.Version, Environment: r.Environment, Pod: result.Pod, Reason: ReasonLeftover})
	}
	l.view.Written(p, result.Record, result.Err)
}

// session returns the pod that another instance has for a Stateful function with none here, or
// nil, and whether callers should wait for it.
func (l *leftovers) session(f *function) (other *scope.Pod, wait bool) {
	if f.limits.mode != Stateful || f.live() > 0 {
		return nil, false
	}
	return l.view.Elsewhere(f.key, l.m.now)
}

// elsewhere is session, with the error for a call that sets ExistingOnly.
func (l *leftovers) elsewhere(f *function) (wait bool, noPod error) {
	other, wait := l.session(f)
	if other == nil && f.waiters.existingOnly > 0 {
		return wait, l.m.fleet.ends.noPod(f.key)
	} else if other == nil {
		return wait, ErrNoPod
	}
	return wait, fmt.Errorf("%w: instance %s has pod %s", ErrPodElsewhere, other.Status.Record.Owner, other.Status.Pod.Name)
}

// abandon makes the instance's own pods an old instance's like any other, to be cleaned up or adopted.
func (l *leftovers) abandon() {
	fleet := l.m.fleet
	l.dropped = slices.DeleteFunc(l.dropped, func(s backend.Status) bool { return !l.stillThere(s) })
	for _, p := range slices.Collect(fleet.pods.Values()) {
		state := p.life.State()
		if state == podlife.Offering || state == podlife.Offered {
			continue // an old instance's offer is as good as any
		}
		if l.m.closed {
			l.abandoned++
		}
		if p.stateful() && (state == podlife.Serving || p.reason == ReasonHandedOver) {
			l.dropped = append(l.dropped, backend.Status{Pod: p.info, Record: p.record})
		}
		if fleet.vanished(p, lostPod(p.info.Name, backend.Cause{}, "this instance was taken for dead")); state != podlife.Adopting && p.watch != 0 {
			l.view.SawPod(p.status)
		}
	}
}

func (l *leftovers) stillThere(s backend.Status) bool {
	p := l.view.Pod(s.Pod.Name)
	return p != nil && p.Status.Record.Owner == s.Record.Owner
}

// endHandover reports the pods that are still on offer as closing ends, and returns an error that
// names each session that nobody has taken. Clean says that the backend knows of none on offer.
// With no successor running, they wait for a later one, which is no error.
func (l *leftovers) endHandover(clean bool) error {
	var errs []error
	lost := func(r backend.Record, pod, why string) bool {
		details, _ := format.DecodePod(r.Details)
		k := identity.Of(r, details)
		if other, _ := l.view.Elsewhere(k, l.m.now); other == nil || other.Status.Pod.Name == pod {
			errs = append(errs, fmt.Errorf("%s: pod %s %s", k.Describe(), pod, why))
			return true
		}
		return false // the function lives on in another instance
	}
	successor := l.view.HasSuccessor()
	for _, p := range slices.Collect(l.m.fleet.pods.Values()) {
		if p.life.State() == podlife.Offered {
			reason := ReasonHandedOver
			if p.stateful() && successor && !clean && lost(p.record, p.info.Name, "was not adopted; do the other instances have room under their caps, and are they of a release that knows its format?") {
				reason = ReasonUnadopted
			}
			l.m.fleet.endOffer(p, reason)
		}
	}
	for _, s := range l.dropped {
		if l.m.cfg.Handover && l.stillThere(s) {
			lost(s.Record, s.Pod.Name, "was dropped when this instance was taken for dead, and has not been adopted")
		}
	}
	return errors.Join(errs...)
}
