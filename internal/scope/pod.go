package scope

import (
	"cmp"
	"errors"
	"slices"
	"time"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/format"
	"github.com/poolmgr/poolmgr/internal/identity"
	"github.com/poolmgr/poolmgr/internal/ranked"
)

// A Pod is one of the scope's that is not among this instance's own. Only the View changes it.
type Pod struct {
	Status  backend.Status
	Details format.Pod // zero if it has none that can be trusted

	owner     *peer // nil once it has gone
	watch     uint64
	addressed bool           // it has been ready
	displaced bool           // a later pod has its address, so it is dead whatever the backend says
	evicted   bool           // the host has evicted its function, so it is not to be adopted
	awaited   bool           // it will be adopted when there is room
	writing   bool           // it is being adopted or deleted
	stale     backend.Record // a record that the backend has said is out of date
	due       ranked.Item[*Pod]
}

// A Session identifies a Stateful function.
type Session = identity.Key

// Gone reports whether the pod has left the view.
func (p *Pod) Gone() bool { return p.owner == nil }

// Watch returns the number of the latest Watch call that showed the pod.
func (p *Pod) Watch() uint64 { return p.watch }

// Stateful reports whether the pod holds a session.
func (p *Pod) Stateful() bool { return p.Details.Mode == format.Stateful }

// Key returns the function that the pod serves.
func (p *Pod) Key() identity.Key { return identity.Of(p.Status.Record, p.Details) }

// sound reports whether the pod is worth having. State is worth waiting out a spell of unreadiness.
func (p *Pod) sound() bool {
	phase := p.Status.Phase
	return !p.evicted && p.Status.Pod.Address != "" && (phase == backend.Ready || p.Stateful() && phase < backend.Failed)
}

// Pod returns the pod of that name, or nil.
func (v *View) Pod(name string) *Pod { return v.pods.Get(name) }

// SawPod takes in a report of the watch, and reports whether a peer's pod has just got its address.
func (v *View) SawPod(status backend.Status) (addressed bool) {
	p := v.pods.Get(status.Pod.Name)
	if p == nil {
		p = new(Pod)
		p.due.Value = p
	} else if v.outdated(p, status) {
		return false
	}
	v.PodGone(status.Pod.Name)
	if p.Status = status; status.Phase == backend.Deleting {
		return false
	}
	p.watch, p.owner = v.watch, v.peer(status.Record.Owner)
	p.owner.pods.Set(p, p)
	v.pods.Set(status.Pod.Name, p)
	if status.Record.Function != "" {
		p.Details, _ = format.DecodePod(status.Record.Details)
		v.byFunction.Add(p.Key(), p)
	}
	v.duePeers.Set(&p.owner.due, 0)
	v.lookAt(p)
	addressed = status.Phase == backend.Ready && !p.addressed
	if p.addressed = p.addressed || addressed; p.displaced {
		p.displace()
	} else if address := status.Pod.Address; p.addressed && status.Phase < backend.Failed && address != "" && v.byAddress.Get(address) == nil {
		v.byAddress.Set(address, p)
	}
	return addressed && v.synced && v.member.joined && p.owner.id != v.member.id
}

// AddressTaken is the reason of a pod that has been displaced.
const AddressTaken = "its address was given to another pod"

// Displace notes that the watch has just shown a pod turn ready. Whoever had its address before has failed.
// A listing or a cached status is no such news: it may be of a pod that has died since.
func (v *View) Displace(by backend.Pod) {
	if old := v.byAddress.Get(by.Address); old != nil && old.Status.Pod.Name != by.Name {
		v.byAddress.Delete(by.Address)
		old.displace()
		v.lookAt(old)
	}
	if p := v.pods.Get(by.Name); p != nil && by.Address != "" {
		v.byAddress.Set(by.Address, p)
	}
}

func (p *Pod) displace() {
	p.displaced, p.Status.Phase, p.Status.Reason = true, backend.Failed, AddressTaken
}

// outdated reports whether a status is from before the term in which this instance let the pod go.
// A watch may lag behind the moves of a shard, and would then seem to show that a peer has taken the pod.
func (v *View) outdated(p *Pod, status backend.Status) bool {
	if !v.synced || p.owner.id != v.member.id || p.Status.Record.State == backend.StateOffered || status.Phase >= backend.Failed {
		return false
	}
	details, _ := format.DecodePod(status.Record.Details)
	return details.Term < p.Details.Term
}

// PodGone takes in a report of the watch.
func (v *View) PodGone(name string) {
	p := v.pods.Get(name)
	if p == nil {
		return
	}
	p.owner.pods.Delete(p)
	v.duePeers.Set(&p.owner.due, 0)
	v.pods.Delete(name)
	if address := p.Status.Pod.Address; v.byAddress.Get(address) == p {
		v.byAddress.Delete(address)
	}
	v.byFunction.Remove(p.Key(), p)
	p.owner = nil
	v.lookAt(p)
}

// byName puts pods from a map in an order, so that the same events lead to the same steps.
func byName(pods []*Pod) []*Pod {
	slices.SortFunc(pods, func(a, b *Pod) int { return cmp.Compare(a.Status.Pod.Name, b.Status.Pod.Name) })
	return pods
}

// lookAt makes the pod a step. For what room there is, state comes first, then a loaded function.
func (v *View) lookAt(p *Pod) {
	v.parked.Remove(p.Status.Record.Environment, p)
	p.awaited = false
	v.turns++
	switch {
	case p.Stateful():
		v.duePods.Set(&p.due, v.turns)
		v.sessions = append(v.sessions, p.Key())
	case p.Status.Record.Function != "":
		v.duePods.Set(&p.due, 1<<60+v.turns)
	default:
		v.duePods.Set(&p.due, 2<<60+v.turns)
	}
}

func (v *View) lookAtAll(owner *peer) {
	for _, p := range byName(slices.Collect(owner.pods.Values())) {
		v.lookAt(p)
	}
}

// Reconsider makes steps of an environment's parked pods.
func (v *View) Reconsider(environment string) {
	for _, p := range byName(v.parked.Get(environment)) {
		v.lookAt(p)
	}
}

// ReconsiderAll makes steps of all parked pods.
func (v *View) ReconsiderAll() {
	for _, environment := range slices.Sorted(v.parked.Keys()) {
		v.Reconsider(environment)
	}
}

// Evict keeps the pods that others have for some functions from being adopted.
func (v *View) Evict(which identity.Selection) {
	for _, p := range byName(v.byFunction.Get(which.Tenant, which.Name)) {
		if which.Covers(p.Key()) {
			p.evicted = true
			v.lookAt(p)
		}
	}
}

// A Verdict says what may be done with a pod now.
type Verdict struct {
	// Adopt is set for what its owner offered, and for what a dead owner had loaded with no
	// concurrency limit: there the requests that may still be running break no limit.
	Adopt bool
	// BusyUntil is when those requests are surely over.
	BusyUntil time.Duration
	// Delete is set once nobody has a right to the pod. Abandoned is set from its owner's end.
	Delete, Abandoned bool
}

// Verdict judges a pod that Next returned.
func (v *View) Verdict(p *Pod, now time.Duration) (verdict Verdict) {
	record := p.Status.Record
	offered, generic := record.State == backend.StateOffered, record.Function == ""
	switch {
	case !v.active(now):
		v.lookAt(p) // again, when it is
		return verdict
	case p.Gone() || p.writing || record == p.stale:
		return verdict
	case p.owner.id == v.member.id: // a create that landed after it was given up on, or old news
		return Verdict{Delete: !offered}
	}
	verdict.Abandoned = p.owner.deadAt != 0
	verdict.Delete = verdict.Abandoned && (generic || now >= p.owner.expiry())
	if verdict.BusyUntil = now + p.Details.BusyFor; !offered {
		verdict.BusyUntil = max(p.owner.expiry(), now)
	}
	crashed := verdict.Abandoned && !generic && record.State == backend.StateServing && p.Details.Concurrency == 0
	verdict.Adopt = v.own.Handover && p.sound() && (offered || crashed) && (generic || p.Details.Mode != "")
	return verdict
}

// Park leaves a pod that could be adopted as it is. Awaited says that it only lacks room.
func (v *View) Park(p *Pod, awaited bool) {
	if p.awaited && !awaited && p.Stateful() {
		v.sessions = append(v.sessions, p.Key())
	}
	p.awaited = awaited
	v.parked.Add(p.Status.Record.Environment, p)
}

// Writing notes a conditional write that adopts or deletes the pod.
func (v *View) Writing(p *Pod) { p.writing = true }

// Written takes in the answer to that write, which was based on the given record.
func (v *View) Written(p *Pod, basis backend.Record, err error) {
	p.writing = false
	if errors.Is(err, backend.ErrConflict) {
		p.stale = basis
		v.lookAt(p)
	} else if !p.Gone() {
		v.PodGone(p.Status.Pod.Name)
	}
}

// Elsewhere returns a pod that holds a session for another instance, or nil. With wait, its owner
// is closing or may have crashed, so callers should wait for a handover rather than get a blank
// pod. A step then names the session when that changes.
func (v *View) Elsewhere(s Session, now time.Duration) (found *Pod, wait bool) {
	for _, p := range byName(v.byFunction.Get(s.Tenant, s.Name)) {
		owner, state := p.owner, p.Status.Record.State
		if !p.Stateful() || p.Key() != s || !p.sound() || owner.id == v.member.id || p.Details.Term != 0 && v.own.Peers != nil { // its shard's holder has that
			continue
		}
		live := owner.deadAt == 0 && (state == backend.StateSpecializing || state == backend.StateServing)
		switch {
		case v.own.Handover && (p.writing || p.awaited || p.due.Queued()) && !live:
			return p, true
		case v.own.Handover && live && owner.leaving(now):
			if owner.awaited == nil {
				owner.awaited = map[Session]bool{}
			}
			owner.awaited[s] = true
			return p, true
		case live:
			found = p
		}
	}
	return found, false
}
