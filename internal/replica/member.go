package replica

import (
	"cmp"
	"slices"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/format"
	"github.com/poolmgr/poolmgr/internal/identity"
	"github.com/poolmgr/poolmgr/internal/shard"
)

// This file is what a Node learns from the backend: who takes part, and which pods a shard has.

// A Member is a live instance that takes part.
type Member struct {
	ID      string
	Beat    int64
	Closing bool
}

// Members returns the other instances that the watch has shown to take part, by id.
func (n *Node) Members() []Member { return n.members }

func (n *Node) find(id string) (int, bool) {
	return slices.BinarySearchFunc(n.members, id, func(m Member, id string) int { return cmp.Compare(m.ID, id) })
}

// stranger reports whether the watch has not shown an instance, or has shown it go.
func (n *Node) stranger(id string) bool {
	_, known := n.find(id)
	return !known && id != n.self
}

// Saw takes in the heartbeat of another live instance that takes part.
func (n *Node) Saw(m Member) {
	i, known := n.find(m.ID)
	if !known {
		n.members = slices.Insert(n.members, i, m)
		n.Borrower.Met(m.ID)
	} else if n.members[i].Beat != m.Beat {
		n.Borrower.Renewed(m.ID)
	}
	if !known || n.members[i].Closing != m.Closing {
		n.Keeper.Stir()
		n.replan = true
	}
	n.members[i] = m
}

// Gone notes that an instance takes part no more, and ends its streams. With clear, it has said
// that none of its requests is running.
func (n *Node) Gone(id string, clear bool) {
	i, known := n.find(id)
	if !known {
		return
	}
	n.members, n.left, n.replan = slices.Delete(n.members, i, i+1), append(n.left, id), true
	delete(n.told, Link{id, false})
	delete(n.told, Link{id, true})
	n.Borrower.Gone(id)
	n.Lender.Gone(id, clear)
	n.Keeper.Stir()
}

// A Listing is what the store held: first the pods and the members, and then the table.
type Listing struct {
	Pods    []backend.Status
	Members []Member // this instance too
	Table   shard.Table
}

// A Pod is one that belongs to a shard.
type Pod struct {
	backend.Status
	Details format.Pod
	Shard   int
	// Holder must account for its loans. It is empty for a pod that was offered, which has none.
	Holder string
	// Keep is false if it must drain: it was draining or loading, it has lost its address, it may
	// have had its one use, or it is a Stateful function's second.
	Keep bool
}

// Listed takes in the outcome of a List. It returns the shards whose pods must now be taken, and
// those pods: the ones to keep first. The Host calls Lender.Presume for each that it gets, and
// Keeper.Taken for each shard. Has reports whether it has a pod already.
func (n *Node) Listed(l Listing, fresh bool, has func(pod string) bool) (take shard.Set, pods []Pod) {
	var members []shard.Peer
	var ids []string
	for _, m := range l.Members {
		if !slices.Contains(n.left, m.ID) {
			members, ids = append(members, shard.Peer{ID: m.ID, Closing: m.Closing}), append(ids, m.ID)
		}
	}
	for _, id := range n.Lender.Borrowers() {
		if n.stranger(id) && !slices.Contains(ids, id) {
			n.Lender.Gone(id, false)
		}
	}
	take, audit := n.Keeper.Listed(l.Table, members, fresh)
	n.read = true
	n.followTable()
	for s := range shard.Count {
		if _, term := n.Keeper.State(s); take.Has(s) {
			n.Lender.Begin(s, term, ids)
		}
	}
	for _, status := range l.Pods {
		details, _ := format.DecodePod(status.Record.Details)
		r, s := status.Record, shard.For(identity.Of(status.Record, details))
		if r.Function == "" || !(take | audit).Has(s) || status.Phase == backend.Deleting {
			continue
		}
		switch here := has(status.Pod.Name); {
		case details.Term == 0 && !here, here && r.Owner == n.self:
		case audit.Has(s):
			n.Keeper.Retake(s)
		case !here:
			pods = append(pods, Pod{Status: status, Details: details, Shard: s})
		}
	}
	return take, choose(pods, ids)
}

// choose says which pods to keep. A dead holder may have loaded a second pod for a Stateful
// function as it was being replaced, so a live owner's comes first, and then the latest term's.
func choose(pods []Pod, alive []string) []Pod {
	slices.SortFunc(pods, func(a, b Pod) int {
		return cmp.Or(
			compareBools(slices.Contains(alive, b.Record.Owner), slices.Contains(alive, a.Record.Owner)),
			cmp.Compare(b.Details.Term, a.Details.Term), cmp.Compare(a.Pod.Name, b.Pod.Name))
	})
	sessions := map[identity.Key]bool{}
	for i := range pods {
		p := &pods[i]
		r, offered := p.Record, p.Record.State == backend.StateOffered
		if !offered {
			p.Holder = r.Owner
		}
		p.Keep = p.Phase < backend.Failed && p.Pod.Address != "" && (offered || r.State == backend.StateServing && p.Details.Mode != format.SingleUse)
		if session := identity.Of(r, p.Details); p.Keep && p.Details.Mode == format.Stateful {
			p.Keep, sessions[session] = !sessions[session], true
		}
	}
	slices.SortStableFunc(pods, func(a, b Pod) int { return compareBools(b.Keep, a.Keep) })
	return pods
}

func compareBools(a, b bool) int {
	switch {
	case a == b:
		return 0
	case a:
		return 1
	}
	return -1
}
