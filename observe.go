package poolmgr

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/health"
	"github.com/poolmgr/poolmgr/internal/podlife"
	"github.com/poolmgr/poolmgr/internal/scope"
	"github.com/poolmgr/poolmgr/internal/writer"
)

// This file is what the fleet makes of the backend's reports and answers.

// sawPod takes in a report of the watch, and returns false if the pod is not the instance's.
func (fl *fleet) sawPod(status backend.Status, watch uint64) bool {
	p := fl.pods.Get(status.Pod.Name)
	if p == nil || p.life.State() == podlife.Adopting {
		return false
	}
	if owner := status.Record.Owner; owner != p.record.Owner && owner != p.adoptedFrom && !p.loans.held() {
		fl.vanished(p, takenPod(p.info.Name))
		return false
	}
	p.watch = watch
	p.task.MarkDirty()
	fl.observe(p, status)
	return true
}

func (fl *fleet) sawPodGo(name string) {
	if p := fl.pods.Get(name); p != nil && p.life.State() != podlife.Adopting {
		fl.blame(p, deletedPod(name))
		fl.vanished(p, deletedPod(name))
	}
}

// sawAll forgets the pods that went while no watch was running.
func (fl *fleet) sawAll(watch uint64) {
	for _, p := range slices.Collect(fl.pods.Values()) {
		if p.watch != 0 && p.watch < watch {
			fl.sawPodGo(p.info.Name)
		}
	}
}

// observe acts on a pod's new status.
func (fl *fleet) observe(p *pod, status backend.Status) {
	if p.status.Phase >= backend.Failed {
		p.status.Record = status.Record
		return
	}
	if moved(p.info, status.Pod) && status.Phase < backend.Failed {
		status.Phase, status.Reason = backend.Failed, movedPod(p.info.Name).Detail
	}
	if status.Pod.Node != p.status.Pod.Node {
		p.pool.task.MarkDirty() // the refill may have been waiting for one more node
	}
	state, wasReady := p.life.State(), podlife.Ready(p.status)
	if p.status = status; p.function != nil {
		p.function.follow(p, state)
	}
	unready := func() *EndError { return lostPod(p.info.Name, backend.Cause{}, "it stopped being ready") }
	switch to := podlife.After(state, status); {
	case status.Phase >= backend.Failed:
		if fl.lost(p, reportedEnd(status)); p.dead() { // while it is being deleted, its requests may yet finish
			p.fail(leaseError(reportedEnd(status)))
		}
	case to == podlife.Draining && state != to:
		fl.lost(p, unready())
	case to == podlife.Serving && wasReady && !podlife.Ready(status):
		fl.blame(p, unready())
	case to == state:
	case to == podlife.Warm:
		p.info = status.Pod
		fl.others.Displace(p.info)
		fl.move(p, to)
	default:
		if fl.move(p, to); to == podlife.Blocked {
			fl.report.warn("a pod cannot start", p.pool.env.Name, "pod", p.info.Name, "reason", status.Reason)
		}
	}
	if to := p.life.State(); podlife.Ready(status) && (to == podlife.Warm || to == podlife.Serving) {
		fl.claimAddress(p.info.Address, p)
	}
}

// lost drains a pod that has died or is being taken away.
func (fl *fleet) lost(p *pod, end *EndError) {
	p.died(end)
	fl.blame(p, end)
	fl.drain(p, ReasonLost)
}

// blame counts a pod that was lost against its template or its function, so that whatever keeps
// killing pods meets a back-off. The end is nil for a Discard. A load has its own accounting.
func (fl *fleet) blame(p *pod, end *EndError) {
	if p.blamed || p.reason != "" {
		return
	}
	switch state := p.life.State(); {
	case state == podlife.Serving:
		p.blamed = true
		p.function.lost(p, end)
	case state == podlife.Warm:
		p.pool.templates.failed(p, health.Staying, fmt.Errorf("warm pod %s was lost: %s", p.info.Name, end.Detail))
	case state.Generic():
		p.pool.templates.failed(p, health.Starting, fmt.Errorf("pod %s failed: %s", p.info.Name, end.Detail))
	}
}

// claimAddress notes that a pod, which is nil if it is a peer's, is ready at an address.
// Whoever had it before is dead, even if the news is still on its way.
func (fl *fleet) claimAddress(address string, p *pod) {
	if old := fl.addresses.Get(address); old != nil && old != p {
		fl.addresses.Delete(address)
		fl.takeForDead(old, lostPod(old.info.Name, backend.Cause{}, scope.AddressTaken))
	}
	if p != nil {
		fl.addresses.Set(address, p)
	}
}

// takeForDead acts as if the backend had said that a pod has failed.
func (fl *fleet) takeForDead(p *pod, end *EndError) {
	status := p.status
	status.Phase, status.Reason, status.Cause = backend.Failed, end.Detail, end.Cause
	p.status.Phase = backend.Pending // so that this counts even if it was being deleted
	fl.observe(p, status)
}

// vanished forgets a pod that is no longer the instance's to use or delete.
func (fl *fleet) vanished(p *pod, end *EndError) {
	p.died(end)
	p.fail(leaseError(cmp.Or(p.death, end)))
	if p.reason == "" || p.reason == ReasonHandedOver && p.life.State() < podlife.Offering {
		p.reason = ReasonLost
	}
	if p.cancel != nil {
		p.cancel(errUnwanted)
	}
	fl.forget(p)
}

// written takes in the answer to a write. It reports whether the pod exists although it has been
// forgotten: a create that was given up on landed after its delete, and the watch has shown it already.
func (fl *fleet) written(p *pod, result writer.Result, watch uint64) (leftOver bool) {
	strayed := errors.Is(result.Err, backend.ErrConflict) && p.loans.held()
	if strayed {
		p.loans.stray()
	}
	if p.loans != nil {
		p.task.MarkDirty()
	}
	switch err := result.Err; {
	case p.life.State() == podlife.Gone, strayed && result.Op == writer.Update:
	case result.Op == writer.Create:
		fl.created(p, err, watch)
	case result.Op == writer.Delete:
		if fl.forget(p); err == nil && p.reason == ReasonCap && p.watch != 0 {
			p.pool.share.room.deleted(p.info.Name, fl.now)
		}
		return p.doubtful && p.watch != 0 && errors.Is(err, backend.ErrNotFound)
	case result.Record.State == backend.StateOffered && err == nil && p.life.State() == podlife.Offering:
		fl.move(p, podlife.Offered)
	case result.Record.State == backend.StateReserved && err == nil:
		fl.endReserving(p)
	case errors.Is(err, backend.ErrConflict), err != nil && p.life.State() == podlife.Offering:
		fl.vanished(p, takenPod(p.info.Name))
	case err != nil: // it is going, but may still be finishing requests
		fl.lost(p, deletedPod(p.info.Name))
	}
	return false
}

func (fl *fleet) created(p *pod, err error, watch uint64) {
	switch {
	case err == nil || p.watch != 0:
		if p.watch = cmp.Or(p.watch, watch); p.template != nil {
			p.pool.templates.created(p)
		}
	case p.life.State() != podlife.Starting:
		p.pool.templates.mayExist(p)
	case errors.Is(err, backend.ErrRefused):
		fl.forget(p)
		p.pool.templates.failed(p, health.Creating, fmt.Errorf("creating pod %s: %w", p.info.Name, err))
	default:
		p.pool.templates.mayExist(p)
		p.pool.templates.failed(p, health.Creating, fmt.Errorf("creating pod %s: %w", p.info.Name, err))
		fl.drain(p, ReasonLost)
	}
}
