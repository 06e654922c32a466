package poolmgr

import (
	"cmp"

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

// idle reports whether a serving pod has been unused for too long. It needs the lock.
func (f *function) idle(p *pod) bool {
	u, now := &p.use, f.pool.now
	timeout := min(cmp.Or(f.limits.idleTimeout, f.pool.cfg.IdleTimeout), format.Longest)
	planned := f.planned() && f.serving.Len() == 1 && u.ready
	until, look := u.lastUsed+timeout, instant(0)
	switch {
	case u.leases > 0, f.waiters.Len() > 0, u.ready && f.usable <= f.floor:
		until, u.watched = now+timeout, u.watched || planned
	case f.limits.mode == Stateful:
		until = max(u.lastUsed, f.lastUsed) + timeout // a caller may have waited for it in vain
	case planned:
		until = f.lastUsed + f.history.Plan(timeout).KeepUntil(now-f.lastUsed)
		if u.lookedUp != 0 {
			until = max(until, u.lookedUp+timeout) // as Lookup promised
		}
		// A request after a long gap changes the plan, so from then on the Manager must hear of one.
		if look = f.lastUsed + keepalive.ShortGap; now >= look {
			look, u.watched = 0, true
		}
	}
	until = f.pool.reapTime(max(until, p.inherited))
	if now >= until {
		return true
	}
	p.task.markDirtyAt(f.pool.reapTime(earliest(until, look)))
	return false
}

// planned reports whether the keep-alive policy decides on the function's last pod. It needs the lock.
func (f *function) planned() bool {
	return f.history != nil && f.called && f.lastUsed != 0 && f.limits.mode == Shared && f.limits.idleTimeout == 0
}

// idle reports whether the pool should give up its warm pods, since nothing has used its
// environment for IdleTimeout.
func (p *pool) idle() bool {
	if !p.active || p.env.Eager || p.awake > 0 || p.claims.anyFor(forRetry) {
		return false
	}
	until := p.reapTime(p.lastUsed + p.cfg.IdleTimeout)
	if p.now < until {
		p.task.markDirtyAt(until)
	}
	return p.now >= until
}
