package poolmgr

import (
	"cmp"
	"time"

	"github.com/poolmgr/poolmgr/internal/agenda"
	"github.com/poolmgr/poolmgr/internal/claim"
	"github.com/poolmgr/poolmgr/internal/format"
	"github.com/poolmgr/poolmgr/internal/keepalive"
)

// Nothing searches for idle pods or pools. Each has a look on the agenda for the earliest time at
// which it could be idle. If it has been used since, the look finds that, and asks for another.

// reapTime returns the first multiple of ReapInterval at or after a time.
func (s *shared) reapTime(at instant) instant {
	interval := s.cfg.ReapInterval
	return startOfTime + (max(at-startOfTime, 0)+interval-1)/interval*interval
}

// idleTimeout returns how long a function's pod may be unused.
func (s *shared) idleTimeout(f *function) time.Duration {
	return min(cmp.Or(f.limits.idleTimeout, s.cfg.IdleTimeout), format.Longest)
}

// idle reports whether a serving pod has been unused for too long. It needs the lock.
func (f *function) idle(p *pod) bool {
	slot, now := p.Slot(), p.pool.now
	pods, timeout := f.serving.Counts(), p.pool.idleTimeout(f)
	planned := f.planned() && pods.Pods == 1 && slot.Ready()
	until, look := p.lastUsed()+timeout, instant(0)
	switch {
	case slot.Leases() > 0, f.waiters.len() > 0, slot.Ready() && pods.Usable <= f.floor:
		until, p.use.watched = now+timeout, p.use.watched || planned && f.floor == 0
	case planned:
		until = f.keepUntil()
		if slot.LookedUp() != 0 {
			until = max(until, slot.LookedUp()+timeout) // as Lookup promised
		}
		// A request after a long gap changes the plan, so from then on the Manager must hear of one.
		if look = f.lastUsed + keepalive.ShortGap; now >= look {
			look, p.use.watched = 0, true
		}
	}
	until = p.pool.reapTime(max(until, p.inherited))
	if now < until {
		p.task.MarkDirtyAt(p.pool.reapTime(agenda.Earliest(until, look)))
	}
	return now >= until
}

// planned reports whether the keep-alive policy decides on the function's last pod. It needs the lock.
func (f *function) planned() bool {
	return f.history != nil && f.called && f.lastUsed != 0 && f.limits.mode == Shared && f.limits.idleTimeout == 0
}

// sleep clears what lasts only while a function has pods, and reports whether a keep-alive plan
// remains. That may have a pod specialized ahead of the next call.
func (f *function) sleep() (planned bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.pool.used(f.lastUsed)
	f.coldStarts, f.warmedUp, f.outlook.Traffic = 0, false, claim.Traffic{}
	if f.outlook.Expect(0); !f.planned() {
		f.spec = nil
		return false
	}
	f.expectCall()
	return true
}

// idle reports whether the pool should give up its warm pods, since nothing has used its
// environment for IdleTimeout.
func (p *pool) idle() bool {
	if !p.active || p.env.Eager || p.awake+p.claims.Pods(claim.Retry) > 0 {
		return false
	}
	until := p.reapTime(p.lastUsed + p.cfg.IdleTimeout)
	if p.now < until {
		p.task.MarkDirtyAt(until)
	}
	return p.now >= until
}
