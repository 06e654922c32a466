package poolmgr

import (
	"context"
	"strconv"
	"time"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/format"
	"github.com/poolmgr/poolmgr/internal/podlife"
	"github.com/poolmgr/poolmgr/internal/scope"
	"github.com/poolmgr/poolmgr/internal/shrink"
	"github.com/poolmgr/poolmgr/internal/writer"
)

// fleet is the instance's own pods. It alone changes a pod's state, in move, and its record. This
// file has how pods come and go, drain.go their way out, records.go what is stored, and observe.go
// what the backend reports.
type fleet struct {
	*shared
	writer    *writer.Writer
	pods      shrink.Map[string, *pod] // by name
	addresses shrink.Map[string, *pod] // those that hold one
	others    *scope.View              // the scope's other pods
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
	if p.function != nil && from <= podlife.Draining && to > podlife.Draining {
		_, busyUntil := p.function.running(p)
		if to == podlife.Deleting {
			busyUntil = 0
		}
		fl.holds.letGo(p.info.Name, busyUntil)
	}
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
	fl.writer.Adopt(p.writes, fl.newRecord(p, state))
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
	fl.observe(p, status)
}

// inherit notes that an adopted pod may run an earlier owner's requests for so much longer.
func (fl *fleet) inherit(p *pod, busyFor time.Duration) {
	p.inherited = max(p.inherited, fl.now+busyFor)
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
		p.pool.died(p.end().Cause)
	}
	fl.move(p, podlife.Gone)
	p.task.End()
	if fl.addresses.Get(p.info.Address) == p {
		fl.addresses.Delete(p.info.Address)
	}
	fl.pods.Delete(p.info.Name)
}
