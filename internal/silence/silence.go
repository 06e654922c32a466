// Package silence finds a node that has stopped answering, long before the backend does.
//
// A request or a load that hears nothing for a while is only a hint, since the function may be
// slow. So its pod is probed. If that fails, a second round probes several of the node's pods,
// and a pod on each of several other nodes. The node is blamed only if all of its own are silent
// while most of the others answer. It is then probed until one does, or until the blame lapses.
package silence

import (
	"slices"
	"time"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/ranked"
	"github.com/poolmgr/poolmgr/internal/shrink"
)

const (
	// Patience is how long a probe may take: long enough for a connection to be tried twice.
	Patience = 1500 * time.Millisecond
	// rest is the least time between an answer of a node, or a verdict on it, and its next probe.
	rest = time.Second
	// lapse is how long a verdict lasts at most. By then the backend knows of a dead node itself.
	lapse = 5 * time.Minute
	// A round probes so many of a node's pods, and so many other nodes.
	ownProbes, otherProbes = 3, 4
)

// A Verdict is what is thought of a node.
type Verdict int

// The verdicts.
const (
	Sound   Verdict = iota
	Unclear         // several pods are silent, but too few others answer: the fault may be on this side
	Avoided         // its only pod is silent while others answer, so new pods should go elsewhere
	Suspect         // the same for several pods, so it is taken for dead
)

// A Detector knows the scope's pods by node. Its zero value knows none.
type Detector struct {
	nodes     shrink.Map[string, *node]
	pods      shrink.Map[string, *pod]
	due       ranked.Heap[*node] // by the time of their next round
	others    ranked.Heap[*node] // those that should answer, which take turns as a comparison
	placement *backend.Placement
}

type node struct {
	name               string
	unstarted          ranked.Heap[*pod] // pods that cannot be probed
	running, leaving   ranked.Heap[*pod] // those that can, which take turns
	hinted             *pod              // the one to probe first
	doubted, probing   bool
	verdict            Verdict
	restUntil, lapseAt time.Duration
	due, other         ranked.Item[*node]
}

type pod struct {
	backend.Pod
	node  *node
	watch uint64
	place ranked.Item[*pod]
}

// Saw takes in a report of the watch that has the given number.
func (d *Detector) Saw(status backend.Status, watch uint64) {
	p := d.pods.Get(status.Pod.Name)
	if p == nil {
		if status.Pod.Node == "" {
			return
		}
		p = &pod{node: d.node(status.Pod.Node)}
		p.place.Value = p
		d.pods.Set(status.Pod.Name, p)
	}
	// A pod that is being deleted stays for as long as its node is away, and so can show its return.
	switch p.Pod, p.watch = status.Pod, watch; {
	case status.Pod.Address == "", status.Phase == backend.Failed:
		p.node.unstarted.Append(&p.place)
	case status.Phase == backend.Deleting:
		p.node.leaving.Append(&p.place)
	default:
		p.node.running.Append(&p.place)
	}
	d.file(p.node)
}

func (d *Detector) node(name string) *node {
	n := d.nodes.Get(name)
	if n == nil {
		n = &node{name: name}
		n.due.Value, n.other.Value = n, n
		d.nodes.Set(name, n)
	}
	return n
}

// Nodes returns how many nodes it knows of.
func (d *Detector) Nodes() int { return d.nodes.Len() }

// Gone takes in a report of the watch.
func (d *Detector) Gone(name string) {
	if p := d.pods.Get(name); p != nil {
		d.pods.Delete(name)
		p.place.Remove()
		d.file(p.node)
	}
}

// Synced forgets the pods that the watch with that number has not shown.
func (d *Detector) Synced(watch uint64) {
	for _, p := range slices.Collect(d.pods.Values()) {
		if p.watch < watch {
			d.Gone(p.Name)
		}
	}
}

// file keeps a node among the others while it can be one, and forgets it once nothing is known of it.
func (d *Detector) file(n *node) {
	if n.running.Len() == 0 || n.verdict >= Avoided {
		n.other.Remove()
	} else if !n.other.Queued() {
		d.others.Append(&n.other)
	}
	if n.unstarted.Len()+n.running.Len()+n.leaving.Len() == 0 && !n.probing && !n.due.Queued() {
		d.nodes.Delete(n.name)
	}
}

// Hint notes that a pod has been silent. Doubted says that a probe of another instance's has failed.
func (d *Detector) Hint(now time.Duration, name string, doubted bool) {
	if p := d.pods.Get(name); p != nil && p.Address != "" && !p.node.probing && p.node.verdict == Sound {
		n := p.node
		n.hinted, n.doubted = p, n.doubted || doubted
		d.due.Set(&n.due, int64(max(now, n.restUntil)))
	}
}

// Deadline returns when the next round is due, or zero.
func (d *Detector) Deadline() time.Duration {
	at, _ := d.due.FirstRank()
	return time.Duration(at)
}

// A Round is some pods to probe at once.
type Round struct {
	Node string
	Pods []backend.Pod
	own  int // how many of them, from the first, are the node's
}

// Next returns a round that is due, and false if there is none. Call Done for each.
func (d *Detector) Next(now time.Duration) (Round, bool) {
	if at := d.Deadline(); at == 0 || at > now {
		return Round{}, false
	}
	n := d.due.First()
	n.due.Remove()
	n.probing = true
	if !n.doubted {
		return Round{n.name, []backend.Pod{n.hinted.Pod}, 1}, true
	}
	r := Round{Node: n.name}
	for _, pods := range []*ranked.Heap[*pod]{&n.running, &n.leaving} {
		for range min(pods.Len(), ownProbes-len(r.Pods)) {
			r.Pods = append(r.Pods, takeTurn(pods))
		}
	}
	if r.own = len(r.Pods); n.verdict >= Avoided {
		return r, true
	}
	for left := d.others.Len(); left > 0 && len(r.Pods) < r.own+otherProbes; left-- {
		other := d.others.First()
		if d.others.Append(&other.other); other != n {
			r.Pods = append(r.Pods, takeTurn(&other.running))
		}
	}
	return r, true
}

func takeTurn(pods *ranked.Heap[*pod]) backend.Pod {
	p := pods.First()
	pods.Append(&p.place)
	return p.Pod
}

// Done takes in which of a round's pods answered. It reports whether the node has just come into
// doubt, which other instances may like to know, and whether its verdict has changed.
func (d *Detector) Done(now time.Duration, r Round, answered []bool) (doubted, changed bool) {
	n := d.nodes.Get(r.Node)
	defer d.file(n)
	before := n.verdict
	n.probing, n.hinted, n.restUntil = false, nil, now+rest
	silent := r.own > 0 && !slices.Contains(answered[:r.own], true)
	switch {
	case !silent, before != Sound && now >= n.lapseAt:
		n.verdict = Sound
	case !n.doubted:
		n.doubted = true
		d.due.Set(&n.due, int64(now))
		return true, false
	case before < Avoided:
		n.verdict = d.judge(r.own, answered[r.own:])
	}
	if n.doubted = n.verdict != Sound; n.doubted {
		d.due.Set(&n.due, int64(n.restUntil))
	}
	if n.verdict == before {
		return false, false
	}
	n.lapseAt = now + lapse
	if blamed := n.verdict >= Avoided; blamed != (before >= Avoided) {
		d.setAvoided(n.name, blamed)
	}
	return false, true
}

// judge weighs a node's silent pods against the answers of other nodes. At most half of the nodes are blamed.
func (d *Detector) judge(silent int, others []bool) Verdict {
	answers := len(slices.DeleteFunc(slices.Clone(others), func(answered bool) bool { return !answered }))
	blame := 2*answers > len(others) && 2*(len(d.Avoided())+1) <= d.nodes.Len()
	switch {
	case blame && silent > 1:
		return Suspect
	case blame:
		return Avoided
	case silent+len(others)-answers > 1:
		return Unclear
	}
	return Sound
}

func (d *Detector) setAvoided(name string, avoided bool) {
	names := slices.DeleteFunc(slices.Clone(d.Avoided()), func(other string) bool { return other == name })
	if avoided {
		names = append(names, name)
	}
	if d.placement = nil; len(names) > 0 {
		d.placement = &backend.Placement{Avoid: slices.Sorted(slices.Values(names))}
	}
}

// Verdict returns what is thought of a node.
func (d *Detector) Verdict(name string) Verdict {
	if n := d.nodes.Get(name); n != nil {
		return n.verdict
	}
	return Sound
}

// Placement returns where new pods must not go, or nil. It is the same pointer until that changes.
func (d *Detector) Placement() *backend.Placement { return d.placement }

// Avoided returns the nodes that are blamed, sorted. Do not change it.
func (d *Detector) Avoided() []string {
	if d.placement == nil {
		return nil
	}
	return d.placement.Avoid
}

// Pods names the pods on a node.
func (d *Detector) Pods(node string) (names []string) {
	if n := d.nodes.Get(node); n != nil {
		for _, pods := range []*ranked.Heap[*pod]{&n.unstarted, &n.running, &n.leaving} {
			for p := range pods.All() {
				names = append(names, p.Name)
			}
		}
	}
	return names
}
