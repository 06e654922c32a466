package poolmgr

import (
	"time"

	"github.com/poolmgr/poolmgr/internal/loan"
	"github.com/poolmgr/poolmgr/internal/podlife"
)

// loans is what a home knows of one function's pod beyond what a lone Manager does. It is nil
// without Config.Peers, and the methods that the rest of the Manager calls allow for that.
//
// Each loan is one of the pod's leases. A standing loan stands for any number of requests, or
// none, and its borrower returns it once it has been unused for as long as the home has said.
type loans struct {
	r     *replicas
	pod   *pod
	shard int   // loan.Own if it has failed open
	term  int64 // of that shard

	all             map[*lent]struct{}
	remote, handing int           // of those: to other instances, and that may yet give a lease
	grace           time.Duration // what standing loans have been told: how long they may be unused
	toldLimits      limits        // those that they were told under
	toldLost        bool
	writtenOff      instant // until when it may run requests of a replica that crashed or fell silent

	listed  bool   // it was taken with its shard
	holder  string // who must account for it then
	unnamed int    // the loans that were out then, less those that a borrower has named since

	drainingSince instant        // when its record was seen to say so
	auditAt       instant        // when to ask the store who owns it, or zero
	strayed       bool           // the store has said that another instance owns it
	advertised    bool           // a record that lets the next holder use it has been sent, and may have landed
	unsettled     bool           // its record would mislead the next holder
	lingers       bool           // it is out of service, but a borrower or the next holder could hand it out
	calls         []*pendingCall // that wait for that to end

	wantedAt instant // when a cap last asked for it, or zero
	promised bool    // that cap counts on its room
}

// A lent is a borrower's ask, and then its loan.
type lent struct {
	entry    *loan.Entry
	function *function
	waiter   *waiter // until it is answered
	pod      *pod    // from then until it ends
	asked    limits  // as its borrower gave them
	began    instant
	standing bool // its requests cannot be counted
	handing  bool
}

// enrol returns the loans of a pod that has just become a function's.
func (r *replicas) enrol(p *pod) *loans {
	if r == nil || p.function == nil {
		return nil
	}
	s, term := r.homes.enter(p)
	return &loans{r: r, pod: p, shard: s, term: term, grace: recalled}
}

// add counts a loan. The caller has the function count it too.
func (l *loans) add(e *lent) {
	if l.all == nil {
		l.all = map[*lent]struct{}{}
	}
	l.all[e], l.toldLost = struct{}{}, false
	e.pod, e.began, e.standing = l.pod, l.r.m.now, e.entry.Standing || e.entry.Presumed()
	l.count(e, +1)
	l.instruct(e)
}

func (l *loans) remove(e *lent) {
	l.count(e, -1)
	delete(l.all, e)
	e.pod = nil
}

func (l *loans) count(e *lent, n int) {
	if e.entry.Borrower != l.r.node.Self() {
		l.remote += n
		l.r.lending.countRemote(n)
	}
	l.setHanding(e, n > 0 && !e.entry.Stopped)
}

func (l *loans) setHanding(e *lent, handing bool) {
	if e.handing != handing {
		e.handing, l.handing = handing, l.handing+plusOrMinus(handing)
	}
}

// end counts a loan out.
func (l *loans) end(e *lent, idleFor time.Duration) {
	p := l.pod
	p.function.endLoan(e, l.r.m.now-idleFor)
	if l.remove(e); e.entry.Presumed() {
		l.closeSurvey()
	}
	if p.task.MarkDirty(); p.Slot().Spent() {
		l.r.m.fleet.drain(p, ReasonUsed)
	}
	l.r.m.offerFirst(p)
}

// reported takes in a borrower's word on a loan that stays.
func (l *loans) reported(e *lent, m *loan.Message) {
	l.setHanding(e, !e.entry.Stopped)
	if l.instruct(e); m.Kind == loan.Used {
		l.used(l.r.m.now-m.IdleFor, 0)
		l.stay()
	}
	l.pod.task.MarkDirty()
}

func (l *loans) used(at, lookedUp instant) { l.pod.function.usedElsewhere(l.pod, at, lookedUp) }

// lookedUp notes that the pod may run requests that no lease shows for so much longer.
func (l *loans) lookedUp(busyFor time.Duration) {
	if m := l.r.m; busyFor > 0 {
		l.used(l.pod.Slot().LastUsed(), max(m.now+busyFor-m.cfg.MaxFunctionTimeout, 1))
	}
}

// writeOff allows for requests that nobody will report the end of. They are not killed, and count
// against no limit, so a pod that has one is replaced, unless it holds state.
func (l *loans) writeOff() {
	p, f := l.pod, l.pod.function
	if l.writtenOff = l.r.m.now + l.r.roster.longest(); f.limits.concurrency != 0 && f.limits.mode != Stateful {
		l.r.m.fleet.drain(p, ReasonWrittenOff)
	}
}

// uncount takes a pod that drains for such requests out of its function's MaxPods, and out of the caps.
func (l *loans) uncount() {
	p, f, now := l.pod, l.pod.function, l.r.m.now
	if p.life.State() != podlife.Draining || p.use.writtenOff || now >= l.writtenOff {
		return
	}
	if leases, busyUntil := f.running(p); leases == 0 && now >= busyUntil || f.limits.concurrency != 0 && f.limits.mode != Stateful {
		f.writeOff(p)
		p.seat.Free()
		l.r.m.room.outside.Admit(&p.seat, p)
	}
}

// keptUntil returns how long the pod must not be deleted for such requests, or zero.
func (l *loans) keptUntil() instant {
	if l == nil {
		return 0
	}
	return l.writtenOff
}
