package poolmgr

import (
	"context"
	"fmt"
	"slices"

	"github.com/poolmgr/poolmgr/internal/claim"
	"github.com/poolmgr/poolmgr/internal/podlife"
	"github.com/poolmgr/poolmgr/internal/ranked"
)

// This file is a function's waiters, and the pods that it asks its pool for.

// A use is what a call wants a pod for.
type use uint8

const (
	leasing use = iota
	lookingUp
	peeking // only to hear that there is one
)

// A waiter is a call in a function's queue.
type waiter struct {
	ctx             context.Context
	use             use
	existingOnly    bool
	since, deadline instant
	place           ranked.Item[*waiter]
	answered        chan struct{} // closed when pod or err is set
	pod             *pod
	err             error

	// With Config.Peers: whose call it is, and what takes the place of answered. That has the function's lock.
	borrower string
	notify   func(*pod, error)
}

// A queue is a function's waiters, in the order in which they came.
type queue struct {
	waiters               ranked.Heap[*waiter]
	existingOnly, peeking int
}

func (q *queue) len() int       { return q.waiters.Len() }
func (q *queue) first() *waiter { return q.waiters.First() }

// forNewPod counts the waiters that would have a new pod.
func (q *queue) forNewPod() int { return q.len() - q.existingOnly }

func (q *queue) add(w *waiter) {
	w.place.Value = w
	q.waiters.Append(&w.place)
	q.count(w, +1)
}

func (q *queue) count(w *waiter, n int) {
	if w.existingOnly {
		q.existingOnly += n
	}
	if w.use == peeking {
		q.peeking += n
	}
}

// answer ends a wait, with a pod or an error.
func (q *queue) answer(w *waiter, p *pod, err error) {
	w.place.Remove()
	q.count(w, -1)
	if w.pod, w.err = p, err; w.notify != nil {
		w.notify(p, err)
	} else {
		close(w.answered)
	}
}

// answerAll answers the waiters that match, or all if matches is nil.
func (q *queue) answerAll(p *pod, err error, matches func(*waiter) bool) {
	for _, w := range slices.Collect(q.waiters.All()) {
		if matches == nil || matches(w) {
			q.answer(w, p, err)
		}
	}
}

func (q *queue) fail(err error, matches func(*waiter) bool) { q.answerAll(nil, err, matches) }

func (f *function) enqueue(w *waiter) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	most := f.pool.cfg.MaxWaiters
	if n := f.waiters.len(); n >= most {
		return fmt.Errorf("%w: %d callers are waiting for the function (Config.MaxWaiters)", ErrOverloaded, n)
	}
	switch {
	case f.waiters.len() > 0, f.serving.Counts().Open > 0, w.existingOnly:
	case f.pool.claims.Full(f.Tenant, most):
		return fmt.Errorf("%w: %d functions are waiting for the pool (Config.MaxWaiters)", ErrOverloaded, f.pool.claims.Waiting())
	case f.tenancy.full(most):
		return fmt.Errorf("%w: %d of the tenant's functions are waiting (Config.MaxWaiters)", ErrOverloaded, most)
	}
	w.since = f.pool.now
	f.arrive(w.since)
	f.waiters.add(w)
	return nil
}

func (f *function) giveUp(w *waiter, err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.lastUsed = f.pool.now; f.claim.Pods > 0 && f.claim.Line <= claim.Spread {
		f.outlook.GaveUp(f.pool.now)
	}
	f.waiters.answer(w, nil, err)
	f.task.MarkDirty()
}

// refuse fails the waiters, unless one of the function's own pods can still serve them.
func (f *function) refuse(err error) {
	f.mu.Lock()
	hopeless := f.serving.Counts().Usable+f.loading.Len() == 0
	if f.mu.Unlock(); hopeless {
		f.refuseAll(err)
	}
}

func (f *function) refuseAll(err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.waiters.len() > 0 {
		f.waiters.fail(err, nil)
		f.task.MarkDirty()
	}
}

// refuseNew fails the waiters that would have a new pod.
func (f *function) refuseNew(err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.waiters.fail(err, func(w *waiter) bool { return !w.existingOnly })
	f.task.MarkDirty()
}

// trimWaiters fails the latest waiters, until so many are left.
func (f *function) trimWaiters(most int, err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for f.waiters.len() > most {
		f.waiters.answer(f.waiters.waiters.Late(), nil, err)
	}
	f.task.MarkDirty()
}

// serve gives pods to waiters, in order, and returns what the function then asks of its pool: more
// pods, and a new one in place of an outdated one. With no pod to come, waiters that set
// ExistingOnly get noPod.
func (f *function) serve(noPod error) (more, roll claim.Demand) {
	f.mu.Lock()
	defer f.mu.Unlock()
	now := f.pool.now
	for p := range f.serving.All() {
		if f.waiters.peeking == 0 {
			break
		} else if p.Slot().Ready() && !p.Slot().Spent() {
			f.waiters.answerAll(p, nil, func(w *waiter) bool { return w.use == peeking })
		}
	}
	for w := f.waiters.first(); w != nil && f.serving.Counts().Open > 0; w = f.waiters.first() {
		f.lastUsed = now
		f.waiters.answer(w, f.serving.Take(now, w.use == lookingUp), nil)
	}
	pods := f.serving.Counts()
	if f.waiters.existingOnly > 0 && pods.Pods == 0 && f.counts[podlife.Adopting] == 0 {
		f.waiters.fail(noPod, func(w *waiter) bool { return w.existingOnly })
	}
	if f.fingerprint != f.pool.fingerprint() {
		f.fingerprint = f.pool.fingerprint()
		f.health.Forgive() // a new template deserves a new try
	}
	allowance := f.health.Allowance(now, pods.Usable > 0)
	if allowance.Refusal != nil && pods.Usable+f.loading.Len() == 0 {
		f.waiters.fail(allowance.Refusal, nil)
	}

	room := f.limits.maxPods - f.counted
	if f.limits.mode == Stateful {
		room = min(room, 1-f.live())
	}
	more, again := f.outlook.Demand(now, claim.Function{
		Counts: pods, Loading: f.loading.Len(), Room: room, Concurrency: f.limits.concurrency, Floor: f.floor,
		SingleUse: f.limits.mode == SingleUse, Waiters: f.waiters.forNewPod(),
		Allowance: allowance.Pods, Proven: f.health.Proven(now), WarmedUp: f.warmedUp,
		StartTime: f.pool.waitForWarm(), Patience: f.pool.cfg.IdleTimeout, SlowStart: f.pool.slowStart(),
	})
	f.task.MarkDirtyAt(again)
	f.task.MarkDirtyAt(allowance.Until)
	switch {
	case f.outdated.Len() == 0 || allowance.Pods == 0 || f.loading.Len()+pods.Held > 0: // it rolls one pod at a time
	case room > 0 || !f.called:
		roll = claim.Demand{Pods: 1, Line: claim.Roll}
	case f.counted == pods.Pods:
		roll = claim.Demand{Pods: 1, Line: claim.Swap}
	}
	return more, roll
}
