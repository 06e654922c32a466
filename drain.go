package poolmgr

import (
	"fmt"
	"time"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/podlife"
	"github.com/poolmgr/poolmgr/internal/writer"
)

// This file is how the fleet takes a pod from its last request to its deletion or its offer.

// deletePatience is how long a delete may take before it counts as hanging.
const deletePatience = time.Second

// drain takes a pod out of use. It goes as soon as no request can be running on it.
func (fl *fleet) drain(p *pod, reason Reason) {
	state := p.life.State()
	if p.reason == "" || p.reason == ReasonHandedOver && state <= podlife.Draining {
		p.reason = reason
	}
	fl.ends.note(p)
	switch p.task.MarkDirty(); {
	case state.Generic():
		fl.remove(p)
	case state == podlife.Specializing: // the end of its load moves it on
		p.cancel(errUnwanted)
		p.pool.cancelLoad(p)
		p.seat.Leave()
	case state == podlife.Serving:
		fl.move(p, podlife.Draining)
	}
}

// takeBack evicts a function's pod that was being handed over.
func (fl *fleet) takeBack(p *pod) {
	if state := p.life.State(); state == podlife.Offering || state == podlife.Offered {
		fl.move(p, podlife.Draining)
	}
	fl.drain(p, ReasonEvicted)
	p.loans.follow()
}

// discard drains a pod that the host has found bad.
func (fl *fleet) discard(p *pod) {
	fl.blame(p, nil)
	fl.drain(p, ReasonDiscarded)
}

// hung drains a pod that takes requests and does not answer, as often as its function may have that.
func (fl *fleet) hung(p *pod) {
	if p.life.State() == podlife.Serving && p.function.replaceHung() {
		fl.drain(p, ReasonHung)
	}
}

func (fl *fleet) drainAll(pods []*pod, reason Reason) {
	for _, p := range pods {
		fl.drain(p, reason)
	}
}

// finishDraining removes a draining pod whose time has come, unless it is being examined.
func (fl *fleet) finishDraining(p *pod, examined bool) {
	leases, until := p.function.running(p)
	if p.reason == ReasonIdle {
		until = 0
	}
	if p.status.Phase != backend.Deleting { // a crashed replica's requests hold up no node's drain
		until = max(until, p.loans.keptUntil())
	}
	// A successor inherits the wait for requests that no lease shows.
	if p.reason == ReasonHandedOver && leases == 0 && p.fitToOffer() || p.dead() {
		until = 0
	}
	if leases > 0 {
		until = max(until, p.loans.deadline(p.life.Since()+fl.cfg.MaxFunctionTimeout))
	}
	// What the host has rejected must not be adopted after a crash, however slow its delete is.
	rejected := p.reason == ReasonDiscarded || p.reason == ReasonEvicted || p.reason == ReasonHung
	switch served := p.template == nil; {
	case p.reason == ReasonHandedOver && fl.now < until:
		fl.write(p, backend.StateServing)
	case served && (rejected || fl.now < until):
		fl.write(p, backend.StateDraining)
	}
	if fl.now < until {
		p.task.MarkDirtyAt(until)
		return
	}
	if leases > 0 {
		end := p.end()
		end.Detail = fmt.Sprintf("it still had leases %v after it was told to drain (Config.MaxFunctionTimeout)", fl.cfg.MaxFunctionTimeout)
		if p.fail(leaseError(end)); p.loans != nil && fl.now < until+deletePatience { // its borrowers hear why before they see it go
			p.task.MarkDirtyAt(until + deletePatience)
			return
		}
	}
	if examined {
		p.seat.Leave()
	} else {
		fl.remove(p)
	}
}

// remove hands over or deletes a pod that runs no request.
func (fl *fleet) remove(p *pod) {
	if p.reason == ReasonHandedOver {
		if p.fitToOffer() {
			fl.move(p, podlife.Offering)
			fl.write(p, backend.StateOffered)
			return
		}
		p.reason = ReasonClosed
	}
	fl.move(p, podlife.Deleting)
	fl.writer.Delete(p.writes, backend.Condition{Owner: p.record.Owner})
}

// watchDeletion limits the harm of a delete that hangs. The pod's record stops saying that it could
// be adopted. Those who wait for room look to other environments, for one call's time or until
// another delete succeeds.
func (fl *fleet) watchDeletion(p *pod) {
	switch overdueAt := p.life.Since() + deletePatience; {
	case fl.now < overdueAt:
		p.task.MarkDirtyAt(overdueAt)
	case fl.now >= overdueAt+writer.Timeout:
		p.pool.share.account.SetStalled(false)
	default:
		p.seat.Overdue()
		p.task.MarkDirtyAt(overdueAt + writer.Timeout)
		if p.record.State == backend.StateServing {
			fl.write(p, backend.StateDraining)
		}
	}
}
