package poolmgr

import (
	"slices"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/format"
	"github.com/poolmgr/poolmgr/internal/loan"
	"github.com/poolmgr/poolmgr/internal/podlife"
	"github.com/poolmgr/poolmgr/internal/shard"
)

// This file is a pod's passage from one holder of its shard to the next: what the store and the old holder say of it.

// uncounted stands for a pod's loans until its old holder has said how many there are. It is more than can be named.
const uncounted = 1 << 30

// held reports whether the pod is one of a shard that is held here. If it then seems to have another
// owner, it is not lost: the news may be old, or an earlier holder's write has landed late.
func (l *loans) held() bool {
	if l == nil || l.shard == loan.Own || l.pod.life.State() == podlife.Offering || l.pod.life.State() == podlife.Offered {
		return false
	}
	state, term := l.r.node.Keeper.State(l.shard)
	return state != shard.Away && term == l.term
}

// followRecord compares the pod with what the store says of it.
func (l *loans) followRecord() {
	r, p := l.r, l.pod
	state, stored := p.life.State(), r.m.fleet.writer.Stored(p.writes)
	alive := state != podlife.Gone && p.status.Phase < backend.Failed
	if l.drainingSince == 0 && (stored.State == backend.StateDraining || !alive) {
		l.drainingSince = r.m.now
	}
	l.advertised = l.advertised || usable(stored) || usable(p.record)
	arriving, going := state < podlife.Serving, alive && state > podlife.Serving
	// The next holder would drain a pod that serves, overlook one, fail to take one, or put one back to use that is going.
	undersold := alive && (state == podlife.Serving && (stored.State != backend.StateServing || stored != p.record) ||
		state == podlife.Draining && stored.State == backend.StateReserved || state == podlife.Offering)
	oversold := going && l.advertised && stored.State != backend.StateDraining && p.reason != ReasonHandedOver
	l.setUnsettled(l.shard != loan.Own && (arriving || !l.strayed && (undersold || oversold)))
	l.setLingers(oversold || going && l.handing > 0)
	l.calls = slices.DeleteFunc(l.calls, func(c *pendingCall) bool {
		done := !l.lingers || c.call.Message.Kind == loan.Evict && !oversold
		if done {
			c.podDone()
		}
		return done
	})
	if state == podlife.Gone {
		r.homes.exit(p)
	}
}

func usable(r backend.Record) bool {
	return r.State == backend.StateServing || r.State == backend.StateOffered
}

// await has a call wait until the pod no longer lingers.
func (l *loans) await(c *pendingCall) {
	l.calls = append(l.calls, c)
	l.pod.task.MarkDirty()
}

func (l *loans) setUnsettled(unsettled bool) {
	if unsettled != l.unsettled {
		l.unsettled = unsettled
		l.r.homes.countUnsettled(l.shard, plusOrMinus(unsettled))
	}
}

func (l *loans) setLingers(lingers bool) {
	p, index := l.pod, &l.r.lending.lingering
	if lingers && !l.lingers {
		index.Add(p.function.key, p)
	} else if l.lingers && !lingers {
		index.Remove(p.function.key, p)
		p.function.task.MarkDirty()
	}
	l.lingers = lingers
}

// checkOwner asks the store about a pod that the watch has shown with another owner for some time.
func (l *loans) checkOwner() {
	p, now := l.pod, l.r.m.now
	switch {
	case p.status.Record.Owner == p.record.Owner || !l.held():
		l.auditAt = 0
	case l.auditAt != 0 && now >= l.auditAt:
		l.r.node.Keeper.Audit(l.shard)
		l.r.node.Replan()
		fallthrough
	case l.auditAt == 0:
		l.auditAt = now + 2*l.r.interval
	}
	p.task.MarkDirtyAt(l.auditAt)
}

// stray has the shard taken afresh, since the store has said that the pod has another owner.
func (l *loans) stray() {
	l.strayed = true
	l.r.node.Keeper.Retake(l.shard)
	l.r.node.Replan()
}

// clock returns what the pod's next holder must know, and false if this one has yet to learn that itself.
func (l *loans) clock() (loan.Message, bool) {
	p, now := l.pod, l.r.m.now
	_, busyUntil := p.function.running(p)
	m := loan.Message{
		Kind: loan.Clock, Pod: &loan.Pod{Name: p.info.Name}, Patience: max(l.writtenOff-now, 0), Count: max(l.unnamed, 0),
		IdleFor: min(max(now-p.lastUsed(), 0), format.Longest), BusyFor: max(busyUntil-now, 0),
	}
	for e := range l.all {
		if e.entry.Unaccounted() {
			return m, false
		}
		if !e.entry.Presumed() {
			m.Count++
		}
		if !slices.Contains(m.Borrowers, e.entry.Borrower) {
			m.Borrowers = append(m.Borrowers, e.entry.Borrower)
		}
	}
	return m, !l.strayed
}

// dropAll forgets the loans, which are another holder's business now.
func (l *loans) dropAll() {
	for e := range l.all {
		l.pod.function.dropLoan(e)
		l.remove(e)
	}
}

// listedUnder notes that the pod is being taken with its shard, and who must account for it.
func (l *loans) listedUnder(holder string) { l.listed, l.holder = true, holder }

// presume gives a pod that has just been taken a loan for each borrower that may have one.
func (l *loans) presume() {
	p, f := l.pod, l.pod.function
	if l.holder != "" {
		f.forgetUse(p)
		l.unnamed = uncounted
	}
	l.r.node.Lender.Presume(l.shard, p.info.Name, l.holder, f.limits.concurrency == 0)
}

// clocked takes in what the pod's old holder knew.
func (l *loans) clocked(m *loan.Message) {
	l.used(l.r.m.now-m.IdleFor, 0)
	l.r.m.fleet.inherit(l.pod, m.BusyFor)
	if l.unnamed += m.Count - uncounted; m.Patience > 0 {
		l.writtenOff = max(l.writtenOff, l.r.m.now+m.Patience)
	}
}

// closeSurvey takes the pod to be just used if every borrower has answered, and a loan may be missing.
// That was returned during the move, so neither holder has heard of its last use.
func (l *loans) closeSurvey() {
	for e := range l.all {
		if e.entry.Presumed() {
			return
		}
	}
	if l.unnamed > 0 {
		l.used(l.r.m.now, 0)
	}
	l.unnamed = 0
}
