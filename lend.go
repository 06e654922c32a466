package poolmgr

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/format"
	"github.com/poolmgr/poolmgr/internal/identity"
	"github.com/poolmgr/poolmgr/internal/loan"
	"github.com/poolmgr/poolmgr/internal/podlife"
	"github.com/poolmgr/poolmgr/internal/shard"
)

// lending does what borrowers ask of a home. An ask becomes a waiter, and a loan a lease.
type lending struct {
	*replicas
	lingering identity.Index[*pod] // see loans.lingers
	count     int                  // of loans to other instances
	done      []loan.Event         // evictions that it has carried out as a home, and not yet confirmed
}

// A pendingCall is a borrower's call, which is done when some pods have got far enough.
type pendingCall struct {
	call    loan.Event
	lending *lending
	pods    int
}

func (c *pendingCall) podDone() {
	if c.pods--; c.pods == 0 && c.call.Message.Shard == loan.Own { // nobody can take the instance's place there
		c.lending.node.Lender.Done(c.call)
	} else if c.pods == 0 {
		c.lending.done = append(c.lending.done, c.call)
	}
}

// step confirms the evictions that are done, and reports whether it did. Only a sound heartbeat shows
// that the instance has not been replaced. Call it once the Node has no step left, so that the Lender
// knows of each term that has ended: it then drops the answer, and the borrower asks again.
func (ln *lending) step() bool {
	if !ln.healthy || len(ln.done) == 0 {
		return false
	}
	for _, call := range ln.done {
		ln.node.Lender.Done(call)
	}
	ln.done = nil
	return true
}

func (ln *lending) countRemote(n int) { ln.count += n }

func (ln *lending) event(e loan.Event) {
	switch e.Kind {
	case loan.Asked:
		ln.asked(e.Entry, &e.Message)
	case loan.Held:
		ln.held(e.Entry, e.Message.Function)
	case loan.Reported, loan.Ended, loan.WrittenOff:
		if l, ok := e.Entry.Owner.(*lent); ok {
			ln.changed(l, e)
		}
	case loan.Floored:
		ln.floored(e.From, &e.Message)
	case loan.Clocked:
		if p := ln.pod(e.Message.Pod.Name, e.Message.Shard); p != nil {
			p.loans.clocked(&e.Message)
		}
	case loan.Called, loan.Repeated:
		if e.Message.Kind == loan.Note {
			ln.noted(e)
		} else {
			ln.evict(e)
		}
	}
}

// pod returns a pod that can have loans in a shard, or nil.
func (ln *lending) pod(name string, s int) *pod {
	if p := ln.m.fleet.pods.Get(name); p != nil && p.loans != nil && p.loans.shard == s && p.life.State() >= podlife.Serving {
		return p
	}
	return nil
}

// admit returns a borrower's function, and makes the call's limits its own.
func (ln *lending) admit(borrower string, terms *loan.Function) (*function, error) {
	fn, err := lentFunction(terms)
	if err != nil {
		return nil, err
	}
	f, err := ln.m.admitTo(ln.m.anyPool(fn.Environment), &fn)
	if err == nil {
		f.calledBy(borrower, terms.Exact)
	}
	return f, err
}

func (ln *lending) asked(e *loan.Entry, ask *loan.Message) {
	l := &lent{entry: e, asked: limitsOf(ask.Function)}
	l.waiter = &waiter{ctx: context.Background(), existingOnly: ask.ExistingOnly, borrower: e.Borrower}
	if ask.Peek {
		l.waiter.use = peeking
	}
	if ask.Patience > 0 {
		l.waiter.deadline = ln.m.now + ask.Patience
	}
	l.waiter.notify = func(p *pod, err error) {
		switch l.waiter = nil; {
		case p != nil && ask.Peek:
			ln.node.Lender.Refuse(e, peeked(p.info.Name))
		case p != nil:
			ln.node.Lender.Grant(e, (*loan.Pod)(&p.info), p.function.limits.concurrency == 0)
			p.loans.add(l)
			p.function.stand(l, +1)
		case !errors.Is(err, errMoved): // or else the borrower asks the next holder
			ln.node.Lender.Refuse(e, failureOf(err))
		}
	}
	var err error
	if l.function, err = ln.admit(e.Borrower, ask.Function); err == nil {
		err = l.function.enqueue(l.waiter)
	}
	if e.Owner = l; err != nil {
		l.waiter.notify(nil, err)
	}
}

// held counts a loan from before the present term or stream. Terms is nil if it is only presumed.
func (ln *lending) held(e *loan.Entry, terms *loan.Function) {
	p := ln.pod(e.Pod, e.Shard)
	if p == nil {
		ln.node.Lender.Recall(e, nil)
		return
	}
	l := &lent{entry: e, function: p.function}
	if e.Owner = l; terms != nil {
		l.asked = limitsOf(terms)
		p.loans.unnamed--
		p.function.heldBy(e.Borrower)
	}
	p.loans.add(l)
	p.function.enterLoan(l)
	p.task.MarkDirty()
}

func (ln *lending) changed(l *lent, e loan.Event) {
	switch {
	case l.waiter != nil:
		l.function.giveUp(l.waiter, errMoved)
	case l.pod == nil:
	case e.Kind == loan.Reported:
		l.pod.loans.reported(l, &e.Message)
	case e.Kind == loan.WrittenOff:
		l.pod.loans.writeOff()
		l.pod.loans.end(l, 0)
	default:
		l.pod.loans.end(l, min(e.Message.IdleFor, format.Longest))
	}
}

// floored keeps a function's floor at the highest that a borrower has set.
func (ln *lending) floored(from string, m *loan.Message) {
	f := ln.m.cache.find(m.Function.Key)
	if m.Count > 0 && (!m.Again || f == nil || !f.inUse()) { // an old call must not bring its limits back
		var err error
		if f, err = ln.admit(from, m.Function); err != nil {
			ln.m.report.warn("a floor was not set", m.Function.Environment, "function", m.Function.Name, "instance", from, "error", err)
		}
	}
	if _, floor := ln.node.Lender.Sponsor(m.Function.Key); f != nil && f.limits.mode != Stateful && m.Shard != loan.Own {
		f.review(floor)
	}
}

// noted takes in what a borrower knows of a pod.
func (ln *lending) noted(call loan.Event) {
	m, note := ln.m, &call.Message
	defer ln.node.Lender.Done(call)
	if note.Pod == nil {
		return
	}
	switch p := ln.pod(note.Pod.Name, note.Shard); {
	case p == nil:
	case note.Discard:
		m.fleet.discard(p)
	case note.Hung:
		m.fleet.hung(p)
	case note.Failure != nil:
		end, _ := errors.AsType[*EndError](errorOf(note.Failure))
		m.fleet.lost(p, cmp.Or(end, lostPod(p.info.Name, backend.Cause{}, note.Failure.Text)))
	default:
		p.loans.lookedUp(note.BusyFor)
	}
}

// evict carries out an Evict or an Await: as the function's home, or in shard Own for what any instance has.
func (ln *lending) evict(call loan.Event) {
	m, request := ln.m, &call.Message
	which := request.Selection()
	if call.Kind == loan.Called && request.Kind == loan.Evict {
		if request.Shard == loan.Own {
			ln.callers.evict(which)
			m.leftovers.view.Evict(which)
		}
		if request.Shard != loan.Own || ln.homes.state(shard.For(request.Function.Key)) == shard.Away {
			m.drainSelected(which)
		}
		if request.Shard != loan.Own && m.closed {
			for _, p := range slices.Collect(ln.homes.shards[request.Shard].pods.Values()) {
				if p.reason == ReasonHandedOver && which.Covers(p.function.key) {
					m.fleet.takeBack(p)
				}
			}
		}
	}
	done := &pendingCall{call: call, lending: ln, pods: 1}
	for _, p := range ln.lingering.Get(which.Tenant, which.Name) {
		if p.loans.shard == request.Shard && which.Covers(p.function.key) {
			done.pods++
			p.loans.await(done)
		}
	}
	done.podDone()
}

// lingers reports whether one of a function's old pods could still be handed out.
func (ln *lending) lingers(f *function) bool {
	return slices.ContainsFunc(ln.lingering.Get(f.Tenant, f.Name), func(p *pod) bool { return p.function == f })
}
