package poolmgr

import (
	"slices"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/agenda"
	"github.com/poolmgr/poolmgr/internal/format"
	"github.com/poolmgr/poolmgr/internal/loan"
	"github.com/poolmgr/poolmgr/internal/podlife"
	"github.com/poolmgr/poolmgr/internal/shrink"
	"github.com/poolmgr/poolmgr/internal/silence"
)

// This file is the life of a loan at its borrower, which watches the pod itself.

const (
	// unused is how long a loan that served no request has been idle.
	unused = format.Longest
	// badPods is how many pods that must not be used are remembered, against a grant that crosses the news.
	badPods = 4096
)

// borrowings is the loans that the instance has.
type borrowings struct {
	agenda           agenda.Agenda[*borrowed]
	every            shrink.Map[*borrowed, *borrowed]
	byPod, byAddress shrink.Index[string, *borrowed]
	bad              *simplelru.LRU[string, *EndError] // by the pod's name
	remote           int                               // those that another instance granted
}

// A borrowed is one loan.
type borrowed struct {
	fate
	client        *client
	loan          *loan.Loan
	task          agenda.Task[*borrowed]
	watch         uint64 // the latest that showed the pod, or zero
	remote, ended bool

	// Guarded by the client's lock.
	leases             int
	lastUsed, lookedUp instant
	grace              time.Duration // how long it may stand unused
}

// take notes a request. It needs the client's lock.
func (b *borrowed) take(lookup bool, now instant) *borrowed {
	if b.lastUsed = now; lookup {
		b.lookedUp = now
	} else {
		b.leases++
		b.client.leases++
	}
	return b
}

func (b *borrowed) withhold() {
	c := b.client
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.standing == b {
		c.standing = nil
	}
}

// granted gives a loan to the caller that asked for it, and a standing one to every caller that waits.
func (cs *callers) granted(w *caller, l *loan.Loan, from string) {
	m, c, borrower := cs.m, w.client, cs.node.Borrower
	end, bad := cs.unfit(l)
	if bad { // the home has not heard yet
		borrower.Note(l, loan.Message{Failure: failureOf(end)})
	}
	switch {
	case !w.place.Queued():
	case w.use == lookingUp && !l.Standing:
		cs.answer(w, nil, errLookupLimit)
	case bad || !m.presence.fresh(m.now):
		defer cs.ask(w)
	default:
		b := cs.begin(c, l, from != cs.node.Self())
		if !l.Standing || w.terms != c.terms {
			cs.answer(w, b, nil)
			cs.stop(b)
			return
		}
		cs.stop(c.standing)
		c.mu.Lock()
		c.standing = b // before a caller wakes, whose next call may be Touch
		c.mu.Unlock()
		for _, other := range slices.Collect(c.waiters.All()) {
			if other == w || other.terms == c.terms && other.use != peeking {
				cs.answer(other, b, nil)
			}
		}
		return
	}
	borrower.Return(l, unused)
}

// unfit reports whether this instance knows that a granted pod must not be used, and why.
func (cs *callers) unfit(l *loan.Loan) (end *EndError, bad bool) {
	if seen := cs.m.leftovers.view.Pod(l.Pod.Name); seen != nil && moved(backend.Pod(*l.Pod), seen.Status.Pod) {
		return movedPod(l.Pod.Name), true
	}
	if cs.m.nodes.detector.Verdict(l.Pod.Node) == silence.Suspect && !statefulLoan(l) {
		return silentPod(l.Pod.Name, l.Pod.Node), true
	}
	return cs.bad.Peek(l.Pod.Name)
}

func statefulLoan(l *loan.Loan) bool { return Mode(l.Function.Mode) == Stateful }

func (cs *callers) begin(c *client, l *loan.Loan, remote bool) *borrowed {
	b := &borrowed{fate: fate{info: backend.Pod(*l.Pod)}, client: c, loan: l, remote: remote, grace: unused}
	b.arm()
	if seen := cs.m.leftovers.view.Pod(b.info.Name); seen != nil {
		b.watch = seen.Watch()
	}
	l.Owner, c.served = b, true
	cs.agenda.Enrol(&b.task, b)
	cs.every.Set(b, b)
	cs.byPod.Add(b.info.Name, b)
	cs.byAddress.Add(b.info.Address, b)
	cs.countLoan(b, +1)
	return b
}

func (cs *callers) countLoan(b *borrowed, n int) {
	c := b.client
	if b.remote {
		cs.remote += n
	}
	c.loans += n
	cs.file(c)
}

// release ends a lease. Unless that leaves something to do, it takes the client's lock alone.
func (cs *callers) release(l *Lease, discard bool) {
	m, b, c := cs.m, l.loan, l.loan.client
	now := m.clock()
	c.mu.Lock()
	held := l.began != 0
	if held {
		l.began, b.lastUsed, b.leases, c.leases = 0, now, b.leases-1, c.leases-1
	}
	done := !held || !discard && (b.leases > 0 || c.standing == b && b.grace != 0)
	if c.mu.Unlock(); done {
		return
	}
	m.lock()
	defer m.unlock()
	if discard {
		cs.discard(b)
	}
	cs.tend(b)
}

// discard and hung are [fleet.discard] and [fleet.hung], at the pod's home.
func (cs *callers) discard(b *borrowed) {
	cs.node.Borrower.Note(b.loan, loan.Message{Discard: true})
	cs.bad.Add(b.info.Name, lostPod(b.info.Name, backend.Cause{}, "it was discarded"))
	cs.stopPod(b.info.Name)
}

func (cs *callers) hung(b *borrowed) { cs.node.Borrower.Note(b.loan, loan.Message{Hung: true}) }

// tend returns a loan whose time has come.
func (cs *callers) tend(b *borrowed) {
	c, now := b.client, cs.m.now
	c.mu.Lock()
	leases, lastUsed, lookedUp := b.leases, b.lastUsed, b.lookedUp
	if c.standing == b && leases == 0 && now >= lastUsed+b.grace {
		c.standing = nil
	}
	c.mu.Unlock()
	switch {
	case b.ended:
	case c.standing == b && leases == 0:
		b.task.MarkDirtyAt(lastUsed + b.grace)
	case c.standing == b && b.grace != 0:
		b.task.MarkDirtyAt(now + max(b.grace, cs.m.cfg.ReapInterval))
	case leases == 0 || b.err != nil:
		busyUntil := instant(0)
		if lookedUp != 0 {
			busyUntil = lookedUp + cs.m.cfg.MaxFunctionTimeout
		}
		if busyUntil != 0 && b.err == nil {
			cs.node.Borrower.Note(b.loan, loan.Message{BusyFor: max(busyUntil-now, 1)})
		}
		if leases > 0 {
			lastUsed = now
		}
		cs.node.Borrower.Return(b.loan, max(now-lastUsed, 0))
		b.ended = true
		b.task.End()
		cs.every.Delete(b)
		cs.byPod.Remove(b.info.Name, b)
		cs.byAddress.Remove(b.info.Address, b)
		cs.countLoan(b, -1)
		cs.m.holds.letGo(b.info.Name, busyUntil)
	}
}

// stop has a loan, which may be nil, give no new lease. It is returned after its last.
func (cs *callers) stop(b *borrowed) {
	if b == nil {
		return
	}
	b.withhold()
	if cs.tend(b); !b.ended && !b.loan.Stopped {
		cs.node.Borrower.Used(b.loan, 0, true)
	}
}

func (cs *callers) stopPod(name string) {
	for _, b := range cs.byPod.Get(name) {
		cs.stop(b)
	}
}

// failPod is stopPod for one that is lost. Its leases hear once their holders cannot get it again.
func (cs *callers) failPod(name string, err error) {
	loans := cs.byPod.Get(name)
	for _, b := range loans {
		b.withhold()
	}
	for _, b := range loans {
		b.fail(err)
		cs.stop(b)
	}
}

// interrupt ends the leases on a pod whose node does not answer. The home has the last word on the pod.
func (cs *callers) interrupt(name string, err error) {
	cs.stopPod(name)
	for _, b := range cs.byPod.Get(name) {
		b.interrupt(err)
	}
}

// instructed does what a loan's home asks.
func (cs *callers) instructed(b *borrowed, n loan.Notice) {
	switch {
	case n.Failure != nil:
		cs.failPod(b.info.Name, errorOf(n.Failure))
	case n.Kind == loan.Recalled:
		cs.stop(b)
	default:
		b.client.mu.Lock()
		b.grace = n.IdleFor
		b.client.mu.Unlock()
		if cs.tend(b); !b.ended && b.grace == 0 {
			cs.node.Borrower.Used(b.loan, 0, false)
		}
	}
}

// loseAll ends every loan under its leases.
func (cs *callers) loseAll(why string) {
	for _, b := range slices.Collect(cs.every.Values()) {
		cs.failPod(b.info.Name, leaseError(lostPod(b.info.Name, backend.Cause{}, why)))
	}
}

func (cs *callers) sawPod(status backend.Status) {
	name, record := status.Pod.Name, status.Record
	switch {
	case status.Phase == backend.Failed:
		cs.losePod(reportedEnd(status))
	case status.Phase == backend.Deleting:
		cs.bad.Add(name, reportedEnd(status))
	case record.State == backend.StateDraining:
		cs.bad.Add(name, lostPod(name, backend.Cause{}, "it is draining"))
	}
	watch, _ := cs.m.leftovers.view.Watch()
	for _, b := range cs.byPod.Get(name) {
		details, specialized := format.DecodePod(record.Details)
		unsharded := specialized && details.Term == 0 && !b.loan.Own() // an instance without Peers has adopted it
		if moved(b.info, status.Pod) {
			cs.losePod(movedPod(name))
		}
		if b.watch = watch; unsharded || !podlife.Ready(status) || cs.bad.Contains(name) {
			cs.stop(b)
		}
	}
	for _, b := range cs.byAddress.Get(status.Pod.Address) {
		if b.info.Name != name && podlife.Ready(status) { // one of the two is dead, and the home will know which
			cs.stop(b)
		}
	}
}

func (cs *callers) sawPodGo(name string) { cs.losePod(deletedPod(name)) }

func (cs *callers) losePod(end *EndError) {
	cs.bad.Add(end.Pod, end)
	cs.failPod(end.Pod, leaseError(end))
}

// sawAll ends the loans of pods that went while no watch was running.
func (cs *callers) sawAll(watch uint64) {
	for _, b := range slices.Collect(cs.every.Values()) {
		if b.watch != 0 && b.watch < watch {
			cs.sawPodGo(b.info.Name)
		}
	}
}
