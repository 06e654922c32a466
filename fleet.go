package poolmgr

import (
	"context"
	"fmt"
	"strconv"
	"time"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/format"
	"github.com/poolmgr/poolmgr/internal/podlife"
	"github.com/poolmgr/poolmgr/internal/scope"
	"github.com/poolmgr/poolmgr/internal/shrink"
	"github.com/poolmgr/poolmgr/internal/writer"
)

// deletePatience is how long a delete may take before it counts as hanging.
const deletePatience = time.Second

// fleet is the instance's own pods. It alone changes a pod's state, in move, and its record. This
// file has what the Manager decides, and observe.go what the backend reports.
type fleet struct {
	*shared
	writer    *writer.Writer
	pods      shrink.Map[string, *pod] // by name
	addresses shrink.Map[string, *pod] // those that hold one
	counts    podlife.Counts
	ends      ends
	serial    uint64 // numbers the pods
}

// remaining counts the pods that are neither gone nor left for a successor.
func (fl *fleet) remaining() int { return fl.counts.Total() - int(fl.counts[podlife.Offered]) }

// move changes a pod's state, and tells the others who keep count.
func (fl *fleet) move(p *pod, to podlife.State) {
	from := p.life.State()
	p.life.Move(to, fl.now)
	p.task.MarkDirty()
	fl.counts.Move(from, to)
	p.pool.moved(p, from, to)
	fl.holds.review(p.info.Name)
	if from == podlife.Warm && p.function != nil {
		from = podlife.Unborn // it is new to the function
	}
	if p.function != nil {
		p.function.follow(p, from)
	}
	switch p.loans.follow(); {
	case to == podlife.Gone:
		p.seat.Free()
	case to == podlife.Deleting:
		p.seat.Leave()
	case from == podlife.Serving:
		p.seat.Withdraw()
	}
}

// add makes a pod that has, or will have, the given status.
func (fl *fleet) add(pool *pool, status backend.Status) *pod {
	p := &pod{pool: pool, fate: fate{info: status.Pod}, status: status, record: status.Record}
	p.arm()
	p.place.Value, p.writes = p, writer.NewPod(p, p.info.Name, p.record)
	fl.podAgenda.Enrol(&p.task, p)
	fl.pods.Set(p.info.Name, p)
	pool.share.account.Admit(&p.seat, p)
	return p
}

// start creates a generic pod.
func (fl *fleet) start(pool *pool, t *template, owner string, placement *backend.Placement) {
	fl.serial++
	p := fl.add(pool, backend.Status{
		Pod:    backend.Pod{Name: owner + "-" + strconv.FormatUint(fl.serial, 36)},
		Record: backend.Record{Owner: owner, State: backend.StateWarm, Environment: pool.env.Name, Fingerprint: t.fingerprint},
	})
	p.template, p.placement = t, placement
	fl.move(p, podlife.Starting)
	fl.writer.Create(p.writes, backend.CreateRequest{Template: t.value, MaxFunctionTimeout: fl.cfg.MaxFunctionTimeout, Placement: placement})
}

// adopt starts to take over another instance's pod, on the condition of a status. The function is
// nil for a warm one. With a reason, the pod is taken only to drain.
func (fl *fleet) adopt(leftover *scope.Pod, status backend.Status, pool *pool, f *function, owner string, busyUntil instant, reason Reason) *pod {
	p, state := fl.add(pool, status), backend.StateServing
	p.leftover, p.adoptedFrom, p.record.Owner, p.reason = leftover, p.record.Owner, owner, reason
	if p.function, p.inherited = f, busyUntil; f == nil {
		state, p.template, p.inherited = backend.StateWarm, pool.templates.current, 0
	} else if reason != "" {
		state = backend.StateDraining
	}
	if p.loadedAt = fl.now; f != nil {
		if details, _ := format.DecodePod(status.Record.Details); details.LoadedAt != 0 {
			p.loadedAt = min(time.UnixMilli(details.LoadedAt).Sub(fl.epoch), fl.now)
		}
		f.tenancy.seat(p)
	}
	p.loans = fl.replicas.enrol(p)
	fl.move(p, podlife.Adopting)
	fl.writer.Update(p.writes, fl.newRecord(p, state))
	return p
}

// endAdoption puts an adopted pod to use, as far as its latest status allows.
func (fl *fleet) endAdoption(p *pod, status backend.Status) {
	p.leftover, p.watch = nil, p.leftover.Watch()
	if p.function == nil {
		fl.move(p, podlife.Warm)
	} else {
		fl.move(p, podlife.Serving)
		p.function.loaded(p, nil)
	}
	if fl.observe(p, status); podlife.Ready(p.status) {
		fl.claimAddress(p.info.Address, p)
	}
}

// claim gives a warm pod to a function. It returns the record that marks it so, or nil if the
// pod is reserved and can be used without waiting for that.
func (fl *fleet) claim(p *pod, f *function, cancel context.CancelCauseFunc) *backend.Record {
	p.function, p.cancel, p.loadedAt = f, cancel, fl.now
	f.tenancy.seat(p)
	p.loans = fl.replicas.enrol(p)
	fl.move(p, podlife.Specializing)
	if _, ok := fl.cfg.Backend.(backend.Labeler); ok && f.Tenant+string(f.limits.labels) != "" {
		own, _ := f.limits.labels.parse() // they have been checked
		fl.writer.Label(p.writes, backend.Labels{Tenant: f.Tenant, Own: own})
	}
	mark := fl.newRecord(p, backend.StateSpecializing)
	if p.reserved = p.reserved && !f.needsMark(); p.reserved {
		return nil
	}
	return &mark
}

// endLoad puts a pod to use, or with a reason has it go.
func (fl *fleet) endLoad(p *pod, failed Reason) {
	switch p.cancel = nil; {
	case p.life.State() == podlife.Gone:
	case failed == "":
		p.template, p.loadedAt = nil, fl.now
		fl.move(p, podlife.Serving)
	default:
		p.reason = failed
		fl.move(p, podlife.Draining)
	}
}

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
		if p.lose(end); p.loans != nil && fl.now < until+deletePatience { // its borrowers hear why before they see it go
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

// keepRecord keeps the record of a function's pod current. A successor may adopt the pod only once
// that says that the load succeeded. A write that nobody waits for stands aside for the first request.
func (fl *fleet) keepRecord(p *pod, state backend.State) {
	if at := p.life.Since() + p.pool.size.Quiet(); fl.now < at && p.record.State != backend.StateServing && p.recorded == p.function.limits {
		p.task.MarkDirtyAt(at)
	} else {
		fl.write(p, state)
	}
}

func (fl *fleet) write(p *pod, state backend.State) {
	if p.reserved || state != p.record.State || p.function != nil && p.recorded != p.function.limits {
		p.reserved = false
		fl.writer.Update(p.writes, fl.newRecord(p, state))
	}
}

func (fl *fleet) newRecord(p *pod, state backend.State) backend.Record {
	p.record.State = state
	if f := p.function; f == nil {
		p.record.Function, p.record.Details = placeholder(state)
	} else {
		l := f.limits
		details := format.Pod{
			Tenant: f.Tenant, Mode: l.mode.String(), Concurrency: l.concurrency, MaxPods: l.maxPods, IdleTimeout: l.idleTimeout, MaxLife: l.maxLife, Labels: string(l.labels),
		}
		if l.maxLife != 0 {
			details.LoadedAt = fl.epoch.Add(p.loadedAt).UnixMilli()
		}
		if p.loans != nil {
			details.Term = p.loans.term
		}
		if _, until := f.running(p); state == backend.StateOffered {
			details.BusyFor = max(until, p.loans.keptUntil(), fl.now) - fl.now
		}
		p.record.Function, p.record.Version, p.record.Details, p.recorded = f.Name, f.Version, details.Encode(), f.limits
	}
	return p.record
}

// endOffer forgets a pod that has been left for another instance.
func (fl *fleet) endOffer(p *pod, reason Reason) {
	p.reason = reason
	fl.forget(p)
}

// forget ends a pod's life, and reports it if it was ever the instance's.
func (fl *fleet) forget(p *pod) {
	state := p.life.State()
	if state == podlife.Gone {
		return
	}
	if state != podlife.Adopting && p.reason != "" {
		fl.ends.note(p)
		fl.report.removed(p.removal())
		p.pool.deaths.add(p.end().Cause)
	}
	fl.move(p, podlife.Gone)
	p.task.End()
	if p.doubtful {
		p.template.doubtful--
	}
	if fl.addresses.Get(p.info.Address) == p {
		fl.addresses.Delete(p.info.Address)
	}
	fl.pods.Delete(p.info.Name)
}
