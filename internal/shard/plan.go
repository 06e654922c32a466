package shard

import (
	"cmp"
	"slices"
)

const (
	// batch is how many shards move to a newcomer between two ticks.
	batch = 8
	// closingPatience is how many ticks a closing instance waits for a peer that it can reach.
	closingPatience = 5
	// restTicks is how long an instance keeps shards that it has been given. The giver may be closing,
	// which its heartbeat has yet to say, and would get some back.
	restTicks = 2
)

// A Peer is another live instance that takes part.
type Peer struct {
	ID                 string
	Closing, Reachable bool
}

// Facts are what Plan needs to know of the instance.
type Facts struct {
	Peers   []Peer // in a fixed order
	Healthy bool   // its heartbeat is fresh, and the latest got through
	Closing bool
	Busy    Set // shards with a load or a write that has not ended
}

func (f *Facts) knows(id string) bool {
	return slices.ContainsFunc(f.Peers, func(p Peer) bool { return p.ID == id })
}

// deserted reports whether the instance is closing, and knows of nobody to leave its shards to.
func (f *Facts) deserted() bool {
	return f.Closing && !slices.ContainsFunc(f.Peers, func(p Peer) bool { return !p.Closing })
}

// Plan works out the next steps. Call it whenever the Keeper or the facts may have changed.
func (k *Keeper) Plan(f Facts) {
	if f.Closing && k.closingTicks == 0 {
		k.closingTicks, k.listed = 1, false
	}
	k.alone = k.alone && f.deserted()
	k.orphans = !f.Closing && slices.ContainsFunc(k.table.Shards[:], func(h Holding) bool { return h.Holder != k.self && !f.knows(h.Holder) })
	if k.write == nil && !k.writing {
		k.choose(&f)
	}
	if !f.Healthy || k.failed {
		return
	}
	if k.listing == nil && k.needsList(&f) {
		k.listing, k.listingToClose, k.suspicious = new(k.table), f.Closing, false
		k.steps = append(k.steps, Step{Kind: List})
	}
	if k.write == nil && !k.writing && k.read {
		k.write = k.compose(&f)
	}
	// After a doubt it is the same write again, so whichever of the two lands means the same.
	if k.write != nil && !k.writing && !k.conflicted {
		k.writing = true
		k.steps = append(k.steps, Step{Kind: Write, Table: k.write})
	}
}

func (k *Keeper) needsList(f *Facts) bool {
	for i, s := range k.shards {
		holder := k.table.Shards[i].Holder
		suspect := holder != "" && holder != k.self && !k.dead[holder] && !f.knows(holder)
		if s.state == Taking && !s.patching || !k.listed && (suspect || s.state == Open && s.audit) {
			return true
		}
	}
	return !k.read || k.conflicted || !k.listed && (k.suspicious || f.deserted() && !k.alone)
}

// choose freezes the shards that should move, and thaws those that cannot.
func (k *Keeper) choose(f *Facts) {
	load := map[string]int{}
	for i, holding := range k.table.Shards {
		load[cmp.Or(k.shards[i].to, holding.Holder)]++
	}
	var heirs []string
	for _, p := range f.Peers {
		if !p.Closing && (p.Reachable || k.closingTicks > closingPatience) && f.Healthy && !k.failed {
			heirs = append(heirs, p.ID)
		}
	}
	moves, rebalancing := 0, k.restingTicks == 0
	for i := range k.shards {
		s := &k.shards[i]
		if s.state == Frozen && s.to != k.self && !slices.Contains(heirs, s.to) {
			k.set(i, Open, Thaw)
		}
		if s.state != Open || len(heirs) == 0 {
			continue
		}
		heir := slices.MinFunc(heirs, func(a, b string) int { return load[a] - load[b] })
		if f.Closing || rebalancing && moves < batch && !f.Busy.Has(i) && load[k.self] > load[heir]+1 {
			k.set(i, Frozen, Freeze)
			s.to, k.restingTicks = heir, max(k.restingTicks, 1)
			load[k.self]--
			load[heir]++
			moves++
		}
	}
}

// compose returns the table to write, or nil if it would change nothing. It gives away the frozen
// shards that are quiet, and takes those whose holder is dead, to share them out later.
func (k *Keeper) compose(f *Facts) *Table {
	next := k.table
	next.Revision++
	for i, s := range k.shards {
		switch holder := next.Shards[i].Holder; {
		case s.state == Frozen && !f.Busy.Has(i):
			next.Shards[i] = Holding{s.to, next.Revision}
		case (holder == "" || k.dead[holder]) && (!f.Closing || k.alone):
			next.Shards[i] = Holding{k.self, next.Revision}
		}
	}
	if next.Shards == k.table.Shards {
		return nil
	}
	return &next
}
