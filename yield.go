package poolmgr

import (
	"time"

	"github.com/poolmgr/poolmgr/internal/quota"
)

// This file is how a function gives up a serving pod: because it is idle, to make room under a
// cap, or to be swapped for one of a new template. The pod leaves service under the same lock as
// the decision, so no warm request can slip in between.

const (
	// holdInterval is how often a pod that is held back for a cold function checks that one still waits.
	holdInterval = time.Second
	// leastSwapWait is the least time that a busy pod is given to fall idle for a swap.
	leastSwapWait = 5 * time.Second
)

// tend looks at a serving pod, and returns why it must drain now, if it must.
func (f *function) tend(p *pod) (reason Reason) {
	f.mu.Lock()
	defer f.mu.Unlock()
	u, now := &p.use, f.pool.now
	if outdated := p.fingerprint != f.pool.fingerprint() && f.limits.mode != Stateful && !u.spent; outdated != u.outdated.Queued() {
		u.outdated.Remove()
		if u.swapping = false; outdated {
			f.outdated.Append(&u.outdated)
		}
		f.task.markDirty()
	}
	switch {
	case u.swapping && u.leases == 0 && now >= p.busyUntil():
		reason, f.prewarmAt = ReasonOutdated, now
		f.pool.swapped()
	case f.idle(p):
		reason = ReasonIdle
	case u.heldUntil == 0:
	case u.leases > 0 && now < u.heldUntil:
		f.holdBack(p, u.heldUntil)
	case u.leases > 0 && !u.swapping && f.pool.account.Starves():
		f.holdBack(p, now+holdInterval)
	default:
		f.holdBack(p, 0)
	}
	if reason != "" {
		u.inService = false
	} else {
		f.offer(p)
	}
	f.refresh(p)
	return reason
}

// offer tells the caps what it would cost to give the pod up. A warm request does not keep that up
// to date: it can only make the pod dearer, which yield finds out. It needs the lock.
func (f *function) offer(p *pod) (unchanged bool) {
	u, now := &p.use, f.pool.now
	tier, rank := quota.Idle, int64(u.lastUsed)
	switch {
	case f.limits.mode == Stateful:
		p.seat.Withdraw()
		return false
	case now < p.busyUntil():
		p.seat.Withdraw()
		p.task.markDirtyAt(p.busyUntil())
		return false
	case u.leases > 0:
		u.watched = true
		if f.limits.concurrency < 2 || f.serving.Len() < 2 || u.heldUntil != 0 {
			p.seat.Withdraw()
			return false
		}
		unchanged = p.seat.Tier() == quota.Busy
		p.seat.Set(quota.Busy, int64(now)) // to the back
		return unchanged
	case f.serving.Len() <= f.floor:
		tier = quota.Floor
	case f.waiters.Len() > 0:
		tier, u.watched = quota.Awaited, true
	}
	unchanged = p.seat.Is(tier, rank)
	p.seat.Set(tier, rank)
	return unchanged
}

// yield takes up a pod's offer if it is still true, and reports whether the pod must drain. A busy
// pod is held back instead, since one whose leases overlap would never fall idle.
func (f *function) yield(p *pod) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	switch u := &p.use; {
	case !f.offer(p):
	case u.leases == 0:
		u.inService = false
	case f.heldBack < f.serving.Len()/2:
		f.holdBack(p, f.pool.now+holdInterval)
		p.seat.Withdraw()
	}
	f.refresh(p)
	return !p.use.inService
}

// beginSwap has an outdated pod go as soon as it is idle, to make room for its own replacement.
func (f *function) beginSwap() {
	f.mu.Lock()
	defer f.mu.Unlock()
	p := f.outdated.Late()
	if p.use.swapping = f.pool.now >= p.busyUntil(); p.use.swapping { // a looked-up pod cannot be seen to fall idle
		f.holdBack(p, f.pool.now+max(2*f.traffic.LeaseTime(), leastSwapWait))
		f.refresh(p)
		p.task.markDirty()
	}
}

// holdBack keeps new leases off a pod until the given time, or with none ends that. It needs the lock.
func (f *function) holdBack(p *pod, until instant) {
	u := &p.use
	switch {
	case u.heldUntil == 0 && until != 0:
		f.heldBack++
		f.task.markDirty()
	case u.heldUntil != 0 && until == 0:
		f.heldBack--
		f.task.markDirty()
	}
	u.heldUntil, u.watched, u.swapping = until, u.watched || until != 0, u.swapping && until != 0
	p.task.markDirtyAt(until)
}
