package fake

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/poolmgr/poolmgr/backend"
)

var _ backend.Nodes = (*Backend)(nil)

// An evicted pod stops after leastEviction if it is not held, and after its longest request and extraGrace if it is.
const leastEviction, extraGrace = 2 * time.Second, 5 * time.Second

type node struct {
	name string
	pods int
	back chan struct{} // nil unless it is silent; closed when that ends
}

// SetNodes gives the cluster nodes, in place of any that it had. Each pod that is created from now
// on goes to the one with the fewest that its request allows, and is Blocked if there is none. By
// default pods have no node.
func (b *Backend) SetNodes(names ...string) {
	c := b.lock()
	defer c.mu.Unlock()
	c.nodes = nil
	for _, name := range names {
		c.nodes = append(c.nodes, &node{name: name})
	}
}

// SetNodeSilent cuts a node off, as if it had lost power, or brings it back as it was. Watches hear
// nothing of that. Meanwhile its pods answer no probe, new ones there stay Pending, and deleted ones
// stay Deleting. With [Backend.Serve], a new request waits for the node's return. In a test with
// no sockets, call Probe to stand for a connection.
func (b *Backend) SetNodeSilent(name string, silent bool) {
	c := b.lock()
	defer c.mu.Unlock()
	switch n := c.node(name); {
	case n == nil || silent == n.silent():
	case silent:
		n.back = make(chan struct{})
	default:
		close(n.back)
		n.back = nil
		for _, p := range c.sortedPods() {
			if postponed := p.postponed; p.node == n && postponed != nil {
				p.postponed = nil
				postponed()
			}
		}
	}
}

// SetStale says of the named pod that its node has stopped reporting, or reports again. It goes on answering.
func (b *Backend) SetStale(name string, stale bool) {
	b.alter(name, func(s *backend.Status) { s.Stale = stale })
}

// Evict deletes the named pod as a node's drain does. It is Deleting, with the cause Disrupted unless it
// has one. It goes after 2 seconds or once it is not held, but at the latest 5 seconds after its
// MaxFunctionTimeout.
func (b *Backend) Evict(name string) {
	c := b.lock()
	defer c.mu.Unlock()
	for _, p := range c.named.Get(name) {
		if p.status.Phase != backend.Deleting {
			p.status.Cause = cmp.Or(p.status.Cause, backend.Cause{Kind: backend.Disrupted})
		}
		c.move(p, backend.Deleting, "")
		p.evictedAt = cmp.Or(p.evictedAt, time.Now())
		for _, after := range []time.Duration{leastEviction, p.longest + extraGrace} {
			time.AfterFunc(after, func() {
				defer b.lock().mu.Unlock()
				c.finishEviction(p)
			})
		}
	}
}

func (c *cluster) finishEviction(p *pod) {
	waited := time.Since(p.evictedAt)
	if !p.evictedAt.IsZero() && (waited >= leastEviction && p.holds == 0 || waited >= p.longest+extraGrace) {
		c.terminate(p)
	}
}

// Probe implements [backend.Nodes]. It waits while the pod's node is silent. No hook sees it.
func (b *Backend) Probe(ctx context.Context, pod backend.Pod) error {
	c := b.lock()
	n := c.node(pod.Node)
	if !n.silent() {
		c.mu.Unlock()
		return ctx.Err()
	}
	back := n.back
	c.mu.Unlock()
	select {
	case <-back:
	case <-ctx.Done():
	}
	return ctx.Err()
}

// Hold implements [backend.Nodes]. No hook sees it.
func (b *Backend) Hold(ctx context.Context, held backend.Pod) error {
	count := func(n int, pods []*pod) {
		c := b.lock()
		defer c.mu.Unlock()
		for _, p := range pods {
			p.holds += n
			c.finishEviction(p)
		}
	}
	c := b.lock()
	pods := slices.Clone(c.named.Get(held.Name))
	c.mu.Unlock()
	count(+1, pods)
	defer count(-1, pods)
	<-ctx.Done()
	return ctx.Err()
}

func (c *cluster) node(name string) *node {
	if i := slices.IndexFunc(c.nodes, func(n *node) bool { return n.name == name }); i >= 0 {
		return c.nodes[i]
	}
	return nil
}

func (n *node) silent() bool { return n != nil && n.back != nil }

// place chooses a new pod's node, and reports false if none will do.
func (c *cluster) place(p *pod, placement *backend.Placement) bool {
	for _, n := range c.nodes {
		if (placement == nil || !slices.Contains(placement.Avoid, n.name)) && (p.node == nil || n.pods < p.node.pods) {
			p.node = n
		}
	}
	if p.node != nil {
		p.node.pods++
		p.status.Pod.Node = p.node.name
	}
	return p.node != nil || len(c.nodes) == 0
}
