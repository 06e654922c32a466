package poolmgr

import (
	"context"
	"fmt"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/agenda"
	"github.com/poolmgr/poolmgr/internal/podlife"
	"github.com/poolmgr/poolmgr/internal/quota"
	"github.com/poolmgr/poolmgr/internal/ranked"
	"github.com/poolmgr/poolmgr/internal/scope"
	"github.com/poolmgr/poolmgr/internal/writer"
)

// A pod is one of the instance's own. The fleet owns it, but for the parts that name another owner.
type pod struct {
	fate
	pool     *pool
	function *function // set once, when it is claimed or adopted
	template *template // nil once it serves

	life     podlife.Life
	status   backend.Status // as last watched
	watch    uint64         // the latest during which it was known to exist, or zero
	record   backend.Record // as last given to the writer, or about to be
	recorded limits         // what that says
	writes   *writer.Pod
	reason   Reason    // why it is going
	death    *EndError // or nil
	autopsy  autopsy
	loadedAt instant
	cancel   context.CancelCauseFunc // ends its load

	placement *backend.Placement // that it was created with

	reserved bool // it is stored as that, and the writer has no later record
	doubtful bool // its create failed, but may have happened
	blamed   bool // its loss has been counted

	leftover    *scope.Pod // while it is being adopted
	adoptedFrom string
	inherited   instant // until when it may run an earlier owner's requests

	task  agenda.Task[*pod]
	place ranked.Item[*pod] // the pool's
	seat  quota.Seat        // the caps'
	use   usage             // the function's
	loans *loans            // its own; nil but for a function's pod with Config.Peers
}

func (p *pod) fingerprint() string { return p.record.Fingerprint }

func (p *pod) dead() bool { return p.status.Phase == backend.Failed }

// obstacle returns what a blocked pod waits on.
func (p *pod) obstacle() error {
	return fmt.Errorf("pod %s cannot start: %s", p.info.Name, p.status.Reason)
}

// busyUntil returns how long the pod may be running requests that no lease shows. It needs the function's lock.
func (p *pod) busyUntil() instant {
	if p.Slot().LookedUp() == 0 {
		return p.inherited
	}
	return max(p.inherited, p.Slot().LookedUp()+p.pool.cfg.MaxFunctionTimeout)
}

// lastUsed returns when the idle clock of a function's pod began. For a session, a caller
// that waited in vain counts, and so does a request that nobody will report the end of.
func (p *pod) lastUsed() instant {
	if p.stateful() {
		return max(p.Slot().LastUsed(), p.function.lastUsed, p.loans.keptUntil())
	}
	return p.Slot().LastUsed()
}

// fail takes the pod out of use before its leases hear, since their holders will ask for another.
func (p *pod) fail(err error) {
	if p.function != nil {
		p.function.withhold(p)
	}
	p.fate.fail(err)
}

// fitToOffer reports whether a successor could use a pod that is out of service. State is offered
// while there is any hope.
func (p *pod) fitToOffer() bool {
	if p.stateful() {
		return p.status.Phase < backend.Failed
	}
	return podlife.Ready(p.status) && !p.Slot().Spent() && p.err == nil && (p.function == nil || p.template == nil)
}

// moved reports whether a pod that had the first addresses now has others.
func moved(was, is backend.Pod) bool {
	return was.Address != "" && is.Address != "" && (was.Address != is.Address || was.DirectAddress != is.DirectAddress)
}

func (p *pod) stateful() bool { return p.function != nil && p.function.limits.mode == Stateful }

func (p *pod) removal() PodRemoved {
	end, k := p.end(), key{Environment: p.record.Environment}
	if p.function != nil {
		k = p.function.key
	}
	return PodRemoved{Tenant: k.Tenant, Function: k.Name, Version: k.Version, Environment: k.Environment, Pod: end.Pod, Reason: end.Reason, Cause: end.Cause, Output: end.Output}
}
