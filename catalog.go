package poolmgr

import (
	"cmp"
	"time"

	"github.com/poolmgr/poolmgr/internal/loan"
	"github.com/poolmgr/poolmgr/internal/replica"
)

// catalog knows which replicas have which environments. A home keeps its functions' pods whether or
// not it has theirs, until somebody has removed that and no live replica has it.
type catalog struct {
	*replicas
	own     map[string]settings // a Close leaves these
	peers   map[string]*offering
	removed map[string]instant // those that this instance lacks and somebody has removed, and when one last had them
}

// settings are what a home that lacks an environment takes from a replica that has it.
type settings struct {
	maxPods           int
	specializeTimeout time.Duration
}

type offering struct {
	environments map[string]settings
	complete     bool
}

func newCatalog(r *replicas) *catalog {
	return &catalog{replicas: r, own: map[string]settings{}, peers: map[string]*offering{}, removed: map[string]instant{}}
}

// giver returns a replica that could give a pool a pod, if there is one, and has the pool take its settings.
func (c *catalog) giver(p *pool) string {
	for _, member := range c.node.Members() {
		o := cmp.Or(c.peers[member.ID], &offering{})
		if s, ok := o.environments[p.env.Name]; ok && !member.Closing && c.node.Lender.Hears(member.ID) {
			p.borrowSettings(s)
			return member.ID
		}
	}
	return ""
}

// opened tells a lender of the instance's environments and of those that were removed, or expects to hear of a borrower's.
func (c *catalog) opened(link replica.Link) {
	if link.Lending {
		c.peers[link.Peer] = &offering{environments: map[string]settings{}}
		return
	}
	for name := range c.removed {
		c.tell(link, name)
	}
	for name := range c.own {
		c.tell(link, name)
	}
	c.node.Send(link, loan.Message{Kind: loan.Has, All: true})
}

func (c *catalog) tell(link replica.Link, name string) {
	s, has := c.own[name]
	c.node.Send(link, loan.Message{Kind: loan.Has, Text: name, Count: s.maxPods, Patience: s.specializeTimeout, Declined: !has})
}

// changed tells every peer that the host has set or removed a pool's environment.
func (c *catalog) changed(p *pool) {
	name := p.env.Name
	if delete(c.removed, name); p.removed {
		delete(c.own, name)
		c.remove(name)
	} else {
		c.own[name] = settings{p.env.MaxPods, p.env.SpecializeTimeout}
	}
	for _, member := range c.node.Members() {
		c.tell(replica.Link{Peer: member.ID}, name)
	}
}

func (c *catalog) heard(from string, m loan.Message) {
	switch o := c.peers[from]; {
	case m.All:
		o.complete = true
	case m.Declined:
		delete(o.environments, m.Text)
		c.remove(m.Text)
	default:
		o.environments[m.Text] = settings{m.Count, m.Patience}
	}
}

func (c *catalog) remove(name string) {
	if _, has := c.own[name]; !has {
		c.removed[name] = c.m.now
		c.settle(name)
	}
}

func (c *catalog) forget(peer string) { delete(c.peers, peer) }

func (c *catalog) tick() {
	for name := range c.removed {
		c.settle(name)
	}
}

// settle drains a removed environment's functions once nobody has it. It goes on doing so for a
// while, since a shard with more of them may be on its way here.
func (c *catalog) settle(name string) {
	m := c.m
	for _, member := range c.node.Members() {
		o := cmp.Or(c.peers[member.ID], &offering{})
		if _, has := o.environments[name]; has || !o.complete {
			c.removed[name] = m.now
			return
		}
	}
	if p := m.pools[name]; p != nil {
		m.shutFunctions(p, ReasonEvicted, ErrUnknownEnvironment)
	}
	if m.now >= c.removed[name]+c.roster.heartbeatTimeout {
		delete(c.removed, name)
	}
}

// closeReason says why the last replica gives up a pool's pods. It leaves none of a removed environment for a successor.
func (c *catalog) closeReason(p *pool) Reason {
	if c.removed[p.env.Name] != 0 {
		return ReasonEvicted
	}
	return c.m.closeReason()
}
