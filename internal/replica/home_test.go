package replica_test

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/loan"
	"github.com/poolmgr/poolmgr/internal/replica"
	"github.com/poolmgr/poolmgr/internal/shard"
)

// This file is the least that an instance does as a home. It trusts what its Node says.

type home struct {
	owned     []*owned
	asks      []*ask
	evictions []eviction
	taking    [shard.Count]int
}

type owned struct {
	*pod
	want, stored             record
	writing, taking, strayed bool
	holder                   string
	loans                    []*loan.Entry
	drainingSince, busyUntil int
	writtenOff               bool
}

type ask struct {
	entry    *loan.Entry
	function *function
}

type eviction struct {
	call loan.Event
	pods []*owned
}

func (p *owned) draining() bool { return p.want.state == backend.StateDraining }

// lingers reports whether a pod that drains could still be handed out.
func (p *owned) lingers() bool {
	return p.stored.state != backend.StateDraining || slices.ContainsFunc(p.loans, func(e *loan.Entry) bool { return !e.Stopped })
}

func (in *instance) find(name string) *owned {
	if i := slices.IndexFunc(in.owned, func(p *owned) bool { return p.name == name }); i >= 0 {
		return in.owned[i]
	}
	return nil
}

func (in *instance) forget(p *owned) {
	in.owned = slices.DeleteFunc(in.owned, func(q *owned) bool { return q == p })
	in.node.Replan()
}

func (in *instance) ownsPods() bool {
	return slices.ContainsFunc(in.pods, func(p *pod) bool { return !p.gone && p.owner == in.id() })
}

func (in *instance) busy() (busy shard.Set) {
	for _, p := range in.owned {
		if p.want != p.stored && !p.strayed {
			busy |= 1 << p.function.shard()
		}
	}
	return busy
}

func (in *instance) auditStrays() {
	for _, p := range in.pods {
		if state, _ := in.node.Keeper.State(p.function.shard()); !p.gone && state == shard.Open && (p.owner != in.id() || in.find(p.name) == nil) {
			in.node.Keeper.Audit(p.function.shard())
		}
	}
}

func (in *instance) Move(step shard.Step) {
	switch step.Kind {
	case shard.List:
		in.list()
	case shard.Write:
		in.call(func() error { return in.replaceTable(*step.Table) }, func(err error) { in.node.Written(step.Table, err) })
	case shard.Opened:
		_, term := in.node.Keeper.State(step.Shard)
		in.checkTerm(in.id(), step.Shard, term)
	case shard.Drop:
		in.drop(step.Shard)
	}
}

func (in *instance) list() {
	var l replica.Listing
	then := func(next func()) func(error) {
		return func(err error) {
			if in.node.Replan(); err != nil {
				in.node.Keeper.ListFailed()
			} else {
				next()
			}
		}
	}
	in.call(func() error { l = in.world.list(); return nil }, then(func() {
		in.call(func() error { l.Table = in.table; return nil }, then(func() { in.listed(l) }))
	}))
}

func (in *instance) listed(l replica.Listing) {
	shards, pods := in.node.Listed(l, in.fresh(), func(name string) bool { return in.find(name) != nil })
	if len(pods) > 0 && in.chance(8) {
		in.freeze(timeout + in.upTo(timeout)) // with its patches on their way
	}
	for _, listed := range pods {
		_, term := in.node.Keeper.State(listed.Shard)
		p := &owned{pod: in.pod(listed.Pod.Name), taking: true, holder: listed.Holder}
		p.stored, p.want = record{listed.Record.Owner, listed.Record.State, listed.Details.Term}, record{in.id(), backend.StateDraining, term}
		second := p.function.stateful && slices.ContainsFunc(in.owned, func(q *owned) bool { return q.function == p.function && !q.taking && !q.draining() })
		if listed.Keep && !second {
			p.want.state = backend.StateServing
		}
		in.owned = append(in.owned, p)
		in.taking[listed.Shard]++
	}
	for s := range shard.Count {
		if shards.Has(s) && in.taking[s] == 0 {
			in.node.Keeper.Taken(s)
		}
	}
}

func (in *instance) drop(s int) {
	var clocks []loan.Message
	for _, p := range slices.Clone(in.owned) {
		if p.function.shard() != s {
			continue
		}
		clock := loan.Message{Kind: loan.Clock, Pod: &loan.Pod{Name: p.name}, BusyFor: time.Duration(max(p.busyUntil-in.now, 0))}
		if p.writtenOff {
			clock.Patience = 1
		}
		for _, e := range p.loans {
			clock.Borrowers = append(clock.Borrowers, e.Borrower)
		}
		if in.forget(p); !p.taking && !p.strayed && !slices.ContainsFunc(p.loans, (*loan.Entry).Unaccounted) {
			clocks = append(clocks, clock)
		}
	}
	in.asks = slices.DeleteFunc(in.asks, func(a *ask) bool { return a.entry.Shard == s })
	in.taking[s] = 0
	in.node.Borrower.Bequeath(s, clocks)
}

func (in *instance) Event(e loan.Event) {
	lender, m := in.node.Lender, &e.Message
	switch e.Kind {
	case loan.Asked:
		if e.Entry.Shard == loan.Own {
			lender.Grant(e.Entry, &loan.Pod{Name: "own"}, false)
		} else {
			in.asks = append(in.asks, &ask{e.Entry, functionNamed(m.Function.Name)})
		}
	case loan.Held:
		if p := in.find(e.Entry.Pod); p == nil {
			lender.Recall(e.Entry, nil)
		} else if p.loans = append(p.loans, e.Entry); !e.Entry.Presumed() && m.Kind == loan.Hold {
			in.reach("loans that outlived a move or a stream")
		}
	case loan.Ended, loan.WrittenOff:
		in.asks = slices.DeleteFunc(in.asks, func(a *ask) bool { return a.entry == e.Entry })
		if p := in.find(e.Entry.Pod); p != nil && slices.Contains(p.loans, e.Entry) {
			if p.loans = slices.DeleteFunc(p.loans, func(other *loan.Entry) bool { return other == e.Entry }); e.Kind == loan.WrittenOff {
				in.log("%s writes off what %s has on %s", in.id(), e.Entry.Borrower, p.name)
				in.reach("loans that were written off")
				if p.busyUntil = in.now + longest; p.function.Concurrency != 0 && !p.function.stateful {
					p.want.state = backend.StateDraining
				}
				p.writtenOff = p.draining()
			}
		}
	case loan.Clocked:
		if p := in.find(m.Pod.Name); p != nil {
			p.busyUntil, p.writtenOff = max(p.busyUntil, in.now+int(m.BusyFor)), p.writtenOff || m.Patience > 0
		}
	case loan.Called, loan.Repeated:
		call := eviction{call: e}
		for _, p := range in.owned {
			if m.Kind != loan.Note && p.function.Name == m.Function.Name && (p.draining() || m.Kind == loan.Evict && e.Kind == loan.Called) {
				p.want.state, call.pods = backend.StateDraining, append(call.pods, p)
			}
		}
		in.evictions = append(in.evictions, call)
	}
}

// tendPods does one thing for the pods, the evictions or the asks, and reports whether there was one.
func (in *instance) tendPods() bool {
	for _, p := range in.owned {
		for _, e := range p.loans {
			if p.draining() {
				in.node.Lender.Recall(e, nil)
			}
		}
		if !p.writing && !p.strayed && in.write(p) {
			return true
		}
	}
	for i, e := range in.evictions {
		if !slices.ContainsFunc(e.pods, func(p *owned) bool {
			return in.find(p.name) == p && (p.stored != p.want || e.call.Message.Kind == loan.Await && p.lingers())
		}) {
			in.evictions = slices.Delete(in.evictions, i, i+1)
			in.node.Lender.Done(e.call)
			return true
		}
	}
	return in.fresh() && slices.ContainsFunc(in.asks, in.serve)
}

func (in *instance) write(p *owned) bool {
	from, to, s := p.stored, p.want, p.function.shard()
	land := func() error { return in.updatePod(p.pod, from, to) }
	deleting := from == to && !p.taking
	if deleting {
		if !p.draining() || in.now < p.busyUntil || len(p.loans) > 0 && in.now < p.drainingSince+longest {
			return false
		}
		land = func() error { return in.deletePod(p.pod, to.owner) }
	}
	p.writing = true
	var answered func(error)
	answered = func(err error) {
		switch {
		case in.find(p.name) != p:
			return
		case errors.Is(err, errUnknown):
			in.call(land, answered)
			return
		case errors.Is(err, backend.ErrConflict):
			if in.reach("pods that had moved on when they were written"); p.taking {
				in.forget(p)
				in.node.Keeper.Relist(s)
			} else {
				p.strayed = true
				in.node.Keeper.Retake(s)
			}
		case err != nil, deleting:
			in.forget(p)
		default:
			if p.stored, p.drainingSince = to, in.now; p.taking {
				in.node.Lender.Presume(s, p.name, p.holder, p.function.Concurrency == 0)
			}
		}
		if p.writing = false; p.taking {
			if p.taking, in.taking[s] = false, in.taking[s]-1; in.taking[s] == 0 {
				in.node.Keeper.Taken(s)
			}
		}
		in.node.Replan()
	}
	in.call(land, answered)
	return true
}

// serve grants an ask or starts a pod for it, and reports whether it did.
func (in *instance) serve(a *ask) bool {
	f := a.function
	state, term := in.node.Keeper.State(f.shard())
	if state == shard.Frozen && f.Concurrency != 0 {
		return false
	}
	room := f.MaxPods
	for _, p := range in.owned {
		switch {
		case p.function != f:
		case p.draining():
			if f.stateful && p.lingers() || !f.stateful && f.Concurrency != 0 && !p.writtenOff {
				room--
			}
		case p.stored == p.want && (f.Concurrency == 0 || len(p.loans) < f.Concurrency && !slices.ContainsFunc(p.loans, (*loan.Entry).Presumed)):
			in.log("%s lends %s to %s", in.id(), p.name, a.entry.Borrower)
			in.node.Lender.Grant(a.entry, &loan.Pod{Name: p.name}, f.Concurrency == 0)
			p.loans, in.asks = append(p.loans, a.entry), slices.DeleteFunc(in.asks, func(other *ask) bool { return other == a })
			return true
		default:
			room--
		}
	}
	if room <= 0 || state != shard.Open {
		return false
	}
	p := &pod{name: fmt.Sprint(f.Name, "-", len(in.pods)), function: f, loadedBy: in.member, loadedAt: in.now, record: record{in.id(), backend.StateSpecializing, term}}
	in.log("%s loads %s", in.id(), p.name)
	in.pods, in.owned = append(in.pods, p), append(in.owned, &owned{pod: p, stored: p.record, want: record{in.id(), backend.StateServing, term}})
	return true
}
