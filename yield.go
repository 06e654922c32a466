package poolmgr

import (
	"time"

	"github.com/poolmgr/poolmgr/internal/format"
	"github.com/poolmgr/poolmgr/internal/quota"
)

// This file is how a function gives up a serving pod: because it is idle or one too many, to make
// room under a cap, or to be swapped for one of a new template. The pod leaves service under the
// same lock as the decision, so no warm request can slip in between.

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
	u, slot, now := &p.use, p.Slot(), f.pool.now
	aging, expired := f.age(p)
	// A pod whose node has stopped reporting is rolled too, since nothing would tell of its end.
	if outdated := (p.fingerprint() != f.pool.fingerprint() || p.status.Stale || aging) && !f.pool.removed && f.limits.mode != Stateful && !slot.Spent(); outdated != u.place.Queued() {
		if u.place.Remove(); outdated {
			f.outdated.Append(&u.place)
		}
		u.swapping = false
		f.task.MarkDirty()
	}
	switch busy := slot.Leases() > 0; {
	case expired:
		reason = ReasonEndOfLife
	case u.swapping && !busy && now >= p.busyUntil():
		// The next pod needs a Spec, and has a new idle clock, which must not keep an unused function for ever.
		if reason = f.whyReplaced(p); f.called && (reason != ReasonEndOfLife || now < f.lastUsed+f.pool.idleTimeout(f)) {
			f.outlook.Expect(now)
		}
		f.pool.templates.current.health.Swapped()
	case f.idle(p):
		reason = ReasonIdle
	case slot.HeldUntil() == 0:
	case busy && now < slot.HeldUntil():
		f.holdBack(p, slot.HeldUntil())
	case busy && !u.swapping && f.pool.share.account.Starves():
		f.holdBack(p, now+holdInterval)
	default:
		f.holdBack(p, 0)
	}
	if reason != "" {
		f.serving.Remove(p)
	} else {
		f.offer(p)
	}
	return reason
}

// age reports whether a pod is so near its function's MaxLife that it should be replaced, and
// whether it has reached that. It needs the lock.
func (f *function) age(p *pod) (aging, expired bool) {
	life, now := min(f.limits.maxLife, format.Longest), f.pool.now
	if life == 0 {
		return false, false
	}
	end := p.loadedAt + life
	warning := end - min(life/2, leastSwapWait+2*(f.pool.size.StartTime()+f.outlook.LoadTime()))
	if now < warning {
		p.task.MarkDirtyAt(warning)
	} else if now < end {
		p.task.MarkDirtyAt(end)
	}
	return now >= warning, now >= end
}

// whyReplaced returns the reason for which a roll takes a pod. It needs the lock.
func (f *function) whyReplaced(p *pod) Reason {
	if aging, _ := f.age(p); aging {
		return ReasonEndOfLife
	}
	return ReasonOutdated
}

// replaced is whyReplaced, with the lock taken.
func (f *function) replaced(p *pod) Reason {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.whyReplaced(p)
}

// surplus returns a pod that the function is better off without, or nil.
func (f *function) surplus() (*pod, Reason) {
	f.mu.Lock()
	defer f.mu.Unlock()
	pods := f.serving.Counts()
	if pods.Pods > f.limits.maxPods {
		return f.serving.Young(), ReasonSurplus
	}
	// An unready pod must not keep the last place from a sound one.
	if pods.Unready > 0 && pods.Open == 0 && f.waiters.forNewPod() > 0 && f.limits.mode != Stateful &&
		pods.Pods == f.limits.maxPods && f.counted == pods.Pods {
		for p := range f.serving.All() {
			if !p.Slot().Ready() && p.Slot().Leases() == 0 {
				return p, ReasonLost
			}
		}
	}
	return nil, ""
}

// offer tells the caps what it would cost to give the pod up. A warm request does not keep that up
// to date: it can only make the pod dearer, which yield finds out. It needs the lock.
func (f *function) offer(p *pod) (unchanged bool) {
	slot, pods, now := p.Slot(), f.serving.Counts().Pods, f.pool.now
	tier, rank := quota.Idle, int64(slot.LastUsed())
	switch {
	case p.loans.isPromised():
		return false
	case f.limits.mode == Stateful:
		p.seat.Withdraw()
		return false
	case now < p.busyUntil():
		p.seat.Withdraw()
		p.task.MarkDirtyAt(p.busyUntil())
		return false
	case slot.Leases() > 0 && !p.loans.mayBeIdle():
		p.use.watched = true
		if f.limits.concurrency < 2 || pods < 2 || slot.HeldUntil() != 0 {
			p.seat.Withdraw()
			return false
		}
		unchanged = p.seat.Tier() == quota.Busy
		p.seat.Set(quota.Busy, int64(now)) // to the back
		return unchanged
	case pods <= f.floor:
		tier = quota.Floor
	case f.waiters.len() > 0:
		tier, p.use.watched = quota.Awaited, true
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
	switch pods := f.serving.Counts(); {
	case !f.offer(p):
	case p.Slot().Leases() == 0:
		f.serving.Remove(p)
	case p.loans.mayBeIdle():
		p.loans.want()
	case pods.Held < pods.Pods/2:
		f.holdBack(p, f.pool.now+holdInterval)
		p.seat.Withdraw()
	}
	return !p.Slot().InService()
}

// beginSwap has an outdated pod go as soon as it is idle, to make room for its own replacement.
func (f *function) beginSwap() {
	f.mu.Lock()
	defer f.mu.Unlock()
	// A looked-up pod cannot be seen to fall idle. And where one node is silent, no pod may start at all.
	if p := f.outdated.Late(); f.pool.now >= p.busyUntil() && (!p.status.Stale || f.pool.templates.current.warm.Len() > 0) {
		p.use.swapping = true
		f.holdBack(p, f.pool.now+max(2*f.outlook.LeaseTime(), leastSwapWait))
		p.task.MarkDirty()
	}
}

// holdBack keeps new leases off a pod until the given time, or with none ends that. It needs the lock.
func (f *function) holdBack(p *pod, until instant) {
	f.serving.Hold(p, until)
	p.use.watched, p.use.swapping = p.use.watched || until != 0, p.use.swapping && until != 0
	p.task.MarkDirtyAt(until)
	f.task.MarkDirty()
}
