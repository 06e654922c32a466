package poolmgr

import (
	"cmp"
	"time"

	"github.com/poolmgr/poolmgr/internal/keepalive"
	"github.com/poolmgr/poolmgr/internal/loan"
	"github.com/poolmgr/poolmgr/internal/podlife"
	"github.com/poolmgr/poolmgr/internal/shard"
)

// This file is how a home gets a pod back from its borrowers: as it goes unused, drains, or is wanted by a cap.

// Graces that are no time: the pod's standing loans are recalled, or all of them.
const recalled, allRecalled time.Duration = -1, -2

// tend drains a pod that has no place here any more.
func (l *loans) tend() {
	if l == nil {
		return
	}
	r, p := l.r, l.pod
	s := shard.For(p.function.key)
	switch state := p.life.State(); {
	case p.reason != "", state == podlife.Adopting:
	case l.shard == loan.Own:
		_, answering := r.node.Borrower.Home(s)
		if r.m.closed {
			r.m.fleet.drain(p, ReasonClosed)
		} else if r.homes.state(s) != shard.Away || answering && !r.node.Borrower.Stranded(s) {
			r.m.fleet.drain(p, ReasonFailedOpen)
		}
		p.task.MarkDirtyAt(r.tickAt)
	case r.node.Keeper.Last() && r.homes.state(s) != shard.Frozen: // that one may have an heir already
		r.m.fleet.drain(p, r.catalog.closeReason(p.pool))
	case state == podlife.Specializing && (r.m.closed || r.homes.state(s) == shard.Frozen):
		r.m.fleet.drain(p, ReasonSurplus)
	}
	l.uncount()
	l.checkOwner()
	l.follow()
}

// follow tells borrowers, and those who wait on the pod, what has become of it.
func (l *loans) follow() {
	if l == nil {
		return
	}
	p, now := l.pod, l.r.m.now
	if l.wantedAt != 0 && (len(l.all) == 0 || now >= l.wantedAt+holdInterval || p.life.State() != podlife.Serving) {
		if l.wantedAt = 0; len(l.all) > 0 {
			l.used(now, 0)
		}
		l.stay()
	} else if l.wantedAt != 0 {
		p.task.MarkDirtyAt(l.wantedAt + holdInterval)
	}
	if grace := l.newGrace(); grace != l.grace || p.function.limits != l.toldLimits || p.err != nil && !l.toldLost {
		l.grace, l.toldLimits, l.toldLost = grace, p.function.limits, p.err != nil
		for e := range l.all {
			l.instruct(e)
		}
	}
	l.followRecord()
}

func (l *loans) newGrace() time.Duration {
	p, f := l.pod, l.pod.function
	grace := l.r.m.idleTimeout(f)
	switch {
	case !p.Slot().InService():
		return allRecalled
	case !p.Slot().Ready(), p.Slot().HeldUntil() != 0, f.limits.concurrency != 0:
		return recalled
	case l.wantedAt != 0:
		return 0
	case f.history != nil: // the keep-alive policy must hear of every long gap
		return min(grace, keepalive.ShortGap)
	}
	return grace
}

func (l *loans) instruct(e *lent) {
	switch lender, f := l.r.node.Lender, l.pod.function; {
	case l.pod.err != nil:
		lender.Recall(e.entry, failureOf(l.pod.err))
	case l.grace == allRecalled:
		lender.Recall(e.entry, nil)
	case !e.entry.Standing || e.entry.Presumed():
	case l.grace == recalled, e.asked.within(f.pool.env) != f.limits: // its next call must set the limits again
		lender.Recall(e.entry, nil)
	default:
		lender.Probe(e.entry, l.grace)
	}
}

// deadline returns when a draining pod may go although it has leases, given when it may for the instance's own.
func (l *loans) deadline(own instant) instant {
	if l == nil || l.remote == 0 {
		return own
	}
	return max(own, cmp.Or(l.drainingSince, l.r.m.now)+l.r.roster.longest())
}

// mayBeIdle reports whether the pod has only standing loans, which have not been asked about lately.
func (l *loans) mayBeIdle() bool {
	return l != nil && l.wantedAt == 0 && l.pod.Slot().Leases() == l.pod.Slot().Standing()
}

// want asks for the loans back, for a cap. That waits for the answer, unless a borrower is silent.
func (l *loans) want() {
	l.wantedAt, l.promised = l.r.m.now, true
	for e := range l.all {
		l.promised = l.promised && !e.entry.Presumed() && l.r.node.Lender.Hears(e.entry.Borrower)
	}
	if l.pod.task.MarkDirty(); l.promised {
		l.pod.seat.Leave()
	} else {
		l.pod.seat.Withdraw()
	}
}

// isPromised reports whether a cap waits to hear if the pod is idle.
func (l *loans) isPromised() bool { return l != nil && l.promised }

func (l *loans) stay() {
	if l.promised {
		l.promised = false
		l.pod.seat.Stay()
		l.pod.task.MarkDirty()
	}
}
