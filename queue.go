package poolmgr

import (
	"context"
	"fmt"
	"slices"

	"github.com/poolmgr/poolmgr/internal/plan"
	"github.com/poolmgr/poolmgr/internal/podlife"
	"github.com/poolmgr/poolmgr/internal/ranked"
)

// This file is a function's waiters, and the pods that it asks its pool for.

// maxUntried bounds the pods that load a function at once before any has succeeded, so that a
// burst on a broken one spends few.
const maxUntried = 4

// A waiter is a call in a function's queue.
type waiter struct {
	ctx                  context.Context
	lookup, existingOnly bool
	since                instant
	place                ranked.Item[*waiter]
	answered             chan struct{} // closed when pod or err is set
	pod                  *pod
	err                  error
}

func (f *function) enqueue(w *waiter) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	most := f.pool.cfg.MaxWaiters
	if n := f.waiters.Len(); n >= most {
		return fmt.Errorf("%w: %d callers are waiting for the function (Config.MaxWaiters)", ErrOverloaded, n)
	}
	if n := f.pool.claims.waiting(); n >= most && f.waiters.Len() == 0 && f.open.Len() == 0 && !w.existingOnly {
		return fmt.Errorf("%w: %d functions are waiting for the pool (Config.MaxWaiters)", ErrOverloaded, n)
	}
	f.arrive(f.pool.now)
	w.since, w.place.Value = f.pool.now, w
	f.waiters.Append(&w.place)
	if w.existingOnly {
		f.existingOnly++
	}
	return nil
}

// serve gives pods to waiters, in order. With no pod to come, those that set ExistingOnly get noPod.
func (f *function) serve(noPod error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for f.waiters.Len() > 0 && f.open.Len() > 0 {
		w := f.waiters.First()
		f.answer(w, f.take(w.lookup, f.pool.now), nil)
	}
	if f.existingOnly > 0 && f.serving.Len() == 0 && f.counts[podlife.Adopting] == 0 {
		f.answerAll(noPod, func(w *waiter) bool { return w.existingOnly })
	}
}

func (f *function) giveUp(w *waiter, err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.lastUsed = f.pool.now; f.claim.pods > 0 && f.claim.line <= forSpread {
		f.gaveUpAt = f.pool.now
	}
	f.answer(w, nil, err)
}

// refuse fails the waiters, unless one of the function's own pods can still serve them.
func (f *function) refuse(err error) {
	f.mu.Lock()
	hopeless := f.usable+f.pending.Len() == 0
	f.mu.Unlock()
	if hopeless {
		f.dismiss(err)
	}
}

// dismiss fails the waiters.
func (f *function) dismiss(err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.answerAll(err, func(*waiter) bool { return true })
}

// answer ends a wait, with a pod or an error. It needs the lock.
func (f *function) answer(w *waiter, p *pod, err error) {
	w.place.Remove()
	if w.existingOnly {
		f.existingOnly--
	}
	if w.pod, w.err = p, err; err != nil {
		f.task.markDirty()
	}
	close(w.answered)
}

// answerAll needs the lock.
func (f *function) answerAll(err error, matches func(*waiter) bool) {
	for _, w := range slices.Collect(f.waiters.All()) {
		if matches(w) {
			f.answer(w, nil, err)
		}
	}
}

// surplus returns a pod that the function is better off without, or nil.
func (f *function) surplus() (*pod, Reason) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.serving.Len() > f.limits.maxPods {
		return f.serving.Late(), ReasonSurplus
	}
	// An unready pod must not keep the last place from a sound one.
	if f.waiters.Len() > f.existingOnly && f.open.Len() == 0 && f.limits.mode != Stateful &&
		f.serving.Len() == f.limits.maxPods && f.counted == f.serving.Len() && f.usable+f.spentPods() < f.serving.Len() {
		for p := range f.serving.All() {
			if !p.use.ready && p.use.leases == 0 && f.pool.now >= p.busyUntil() {
				return p, ReasonLost
			}
		}
	}
	return nil, ""
}

// spentPods needs the lock.
func (f *function) spentPods() int {
	if f.limits.mode != SingleUse {
		return 0
	}
	return f.leases
}

// A demand is what a function asks of its pool: more pods, and a new one in place of an outdated one.
type demand struct {
	pods     int
	line     line
	roll     bool
	rollLine line
}

// demand works out what the function wants now, within what its record of failures allows.
func (f *function) demand() (d demand) {
	f.mu.Lock()
	defer f.mu.Unlock()
	now, pending := f.pool.now, f.pending.Len()
	if f.fingerprint != f.pool.fingerprint() {
		f.fingerprint = f.pool.fingerprint()
		f.health.Forgive() // a new template deserves a new try
	}
	allowance := f.health.Allowance(now, f.usable > 0)
	f.task.markDirtyAt(allowance.Until)
	if allowance.Refusal != nil && f.usable+pending == 0 {
		f.answerAll(allowance.Refusal, func(*waiter) bool { return true })
	}
	f.traffic.Waiting(now, f.waiters.Len() > 0)

	room := f.limits.maxPods - f.counted
	if f.limits.mode == Stateful {
		room = min(room, 1-f.serving.Len()-pending)
	}
	d.pods, d.line = f.lacking(room)
	switch {
	case f.warmedUp:
	case pending == 0:
		d.pods = min(d.pods, 1)
	default: // its first pod is still loading, so the others take only what is free
		d.pods, d.line = min(d.pods, maxUntried-pending), forAhead
	}
	d.pods = max(min(d.pods, room, allowance.Pods-pending), 0)
	if allowance.Pods > 0 && f.outdated.Len() > 0 && pending+f.heldBack == 0 {
		if d.roll, d.rollLine = true, forRoll; room <= 0 && f.called {
			d.roll, d.rollLine = f.counted == f.serving.Len(), forSwap
		}
	}
	return d
}

// lacking returns how many more pods the function could use, and why. It needs the lock.
func (f *function) lacking(room int) (int, line) {
	now, pending := f.pool.now, f.pending.Len()
	if n := f.forWaiters(room) - pending; n > 0 {
		switch {
		case f.usable+pending+f.spentPods() > 0:
			return n, forSpread
		case f.health.Proven(now):
			return n, forCold
		}
		return n, forTrial
	}
	if n := f.floor - f.usable - pending; n > 0 || f.usable+pending > 0 {
		return n, forAhead
	}
	// With no pod and no caller, it may still expect one: by its keep-alive plan or after a swap,
	// or because one gave up, and the pod that was begun for it should be there for the next try.
	patience := f.pool.cfg.IdleTimeout
	switch retryUntil := f.gaveUpAt + patience + f.pool.longestStart(); {
	case now < f.prewarmAt:
		f.task.markDirtyAt(f.prewarmAt)
	case f.prewarmAt != 0 && now < f.prewarmAt+patience:
		f.task.markDirtyAt(f.prewarmAt + patience)
		return 1, forAhead
	case f.gaveUpAt != 0 && now < retryUntil:
		f.task.markDirtyAt(min(retryUntil, now+patience))
		return 1, forRetry
	}
	return 0, forAhead
}

// forWaiters returns how many pods, pending ones included, the queue is worth. It needs the lock.
func (f *function) forWaiters(room int) int {
	waiting := f.waiters.Len() - f.existingOnly
	switch {
	case waiting == 0 || f.heldBack > 0:
		return 0
	case f.limits.mode == SingleUse:
		return waiting
	case f.limits.concurrency == 0:
		return 1
	}
	n, again := f.traffic.PodsWorthAdding(f.pool.now, plan.Queue{
		Waiters: waiting, Pods: f.usable, Concurrency: f.limits.concurrency, StartTime: f.pool.waitForWarm(),
	})
	if room > 0 {
		f.task.markDirtyAt(again)
	}
	return n
}

// dormant reports whether the function has nothing but what it remembers.
func (f *function) dormant() bool {
	return f.counts.Total()+f.waiters.Len()+f.floor == 0 && (f.claim.pods == 0 || f.claim.line == forRetry)
}

// sleep clears what lasts only while the function has pods, and reports whether a keep-alive plan remains.
func (f *function) sleep() (planned bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.pool.used(f.lastUsed)
	f.coldStarts, f.warmedUp, f.traffic, f.prewarmAt = 0, false, plan.Traffic{}, 0
	if !f.planned() {
		f.spec = nil
		return false
	}
	if at := f.lastUsed + f.history.Plan(f.pool.cfg.IdleTimeout).WarmAt; at > f.pool.now && f.health.Err(f.pool.now) == nil {
		f.prewarmAt = at
		f.task.markDirtyAt(at)
	}
	return true
}

func (f *function) worthRemembering() bool {
	return !f.pool.removed && (f.health.Known() || f.claim.pods > 0)
}
