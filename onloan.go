package poolmgr

import (
	"cmp"

	"github.com/poolmgr/poolmgr/internal/format"
	"github.com/poolmgr/poolmgr/internal/podlife"
)

// This file is what a function notes of the loans on its pods. Each is one of a pod's leases.

// calledBy notes a replica's call, and whether the function's pods must be counted across a crash.
func (f *function) calledBy(replica string, exact bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.lastCaller, f.exact = replica, exact
}

// heldBy notes a replica that has a loan from before, and so has the function's Spec.
func (f *function) heldBy(replica string) {
	f.lastCaller = cmp.Or(f.lastCaller, replica)
	f.setCalled(true)
}

// declinedBy notes that a replica no longer has the Spec.
func (f *function) declinedBy(replica string) {
	if f.lastCaller == replica {
		f.lastCaller = ""
	}
}

// setCalled says whether the function's Spec can be had, which at a home depends on its sponsors.
func (f *function) setCalled(called bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.called = called
}

// stand counts a loan in or out whose requests cannot be counted. It needs the lock.
func (f *function) stand(e *lent, n int) {
	if e.standing {
		f.serving.Stand(e.pod, n)
		e.pod.task.MarkDirty()
	}
}

// enterLoan counts a loan from before, which took no lease here.
func (f *function) enterLoan(e *lent) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.serving.Enter(e.pod)
	f.stand(e, +1)
}

// endLoan counts a loan out that was last used at a time.
func (f *function) endLoan(e *lent, usedAt instant) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if now := f.pool.now; !e.standing {
		f.outlook.Released(now, now-e.began)
	}
	f.stand(e, -1)
	f.serving.Release(e.pod, usedAt)
	f.lastUsed, e.pod.use.watched = max(f.lastUsed, usedAt), false
	f.task.MarkDirty()
}

// dropLoan counts a loan out that goes on with another home.
func (f *function) dropLoan(e *lent) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.stand(e, -1)
	f.serving.Release(e.pod, e.pod.Slot().LastUsed())
}

// usedElsewhere notes when a borrower last used a pod, and looked it up.
func (f *function) usedElsewhere(p *pod, at, lookedUp instant) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.serving.Used(p, at, lookedUp)
	f.lastUsed = max(f.lastUsed, at)
	p.task.MarkDirty()
}

// forgetUse takes a pod to be long unused, until its old home says otherwise.
func (f *function) forgetUse(p *pod) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.serving.Forget(p, f.pool.now-format.Longest)
}

// writeOff takes a draining pod out of the function's MaxPods.
func (f *function) writeOff(p *pod) {
	p.use.writtenOff = true
	f.follow(p, podlife.Draining)
}
