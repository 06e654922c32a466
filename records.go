package poolmgr

import (
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/format"
)

// This file is what the fleet has the backend store of each pod.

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

// placeholder returns the function and details of a generic pod's record.
func placeholder(state backend.State) (function, details string) {
	if state == backend.StateReserved {
		return format.ReservedFunction, format.ReservedDetails
	}
	return "", ""
}
