package fake

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"github.com/poolmgr/poolmgr/backend"
)

type pod struct {
	key
	status   backend.Status
	starting *time.Timer // until Start.Delay has passed
	server   *server     // only with Serve
	stopped  bool        // its runtime has ended and its address is free
	labels   backend.Labels
	output   []byte
	printed  chan struct{} // nil unless a reader waits; closed at more output, or its end

	node      *node  // nil if it has none
	postponed func() // what happens to it once that is no longer silent
	longest   time.Duration
	evictedAt time.Time
	holds     int
}

// CreatePod implements [backend.Backend]. It creates the pod even if its owner has no heartbeat.
func (b *Backend) CreatePod(ctx context.Context, req backend.CreateRequest) error {
	return b.call(ctx, Call{Op: OpCreatePod, Name: req.Name, Record: req.Record}, func() error {
		return b.create(req)
	})
}

func (b *Backend) create(req backend.CreateRequest) error {
	p := &pod{key: key{req.Scope, req.Name}, longest: req.MaxFunctionTimeout}
	p.status = backend.Status{Pod: backend.Pod{Name: req.Name}, Record: req.Record}

	// The test's own functions run between two spells under the lock, so that they may use the Backend.
	var (
		exists bool
		plan   func(backend.CreateRequest) Start
		serves serving
		start  Start
	)
	err := b.reach(func(c *cluster) error {
		exists, plan, serves = c.pods.Get(p.key) != nil, c.start, c.serving
		return nil
	})
	if err != nil || exists {
		return err
	}
	if plan != nil {
		start = plan(req)
	}
	if serves.handler != nil {
		if p.server, err = b.serve(p, serves); err != nil {
			return err
		}
	}

	c := b.lock()
	defer c.mu.Unlock()
	if c.pods.Get(p.key) != nil {
		p.server.close()
		return nil
	}
	c.pods.Set(p.key, p)
	c.named.Set(p.name, append(c.named.Get(p.name), p))
	c.count(p, +1)
	if !c.place(p, req.Placement) {
		start = Start{Block: "no node is left that it may use"}
	}
	c.begin(p, start)
	return nil
}

// UpdatePod implements [backend.Backend].
func (b *Backend) UpdatePod(ctx context.Context, req backend.UpdateRequest) (backend.Status, error) {
	return b.update(ctx, req, nil)
}

var _ backend.Labeler = (*Backend)(nil)

// LabelPod implements [backend.Labeler].
func (b *Backend) LabelPod(ctx context.Context, req backend.UpdateRequest, labels backend.Labels) (backend.Status, error) {
	labels.Own = maps.Clone(labels.Own)
	return b.update(ctx, req, &labels)
}

// Labels returns what LabelPod gave the named pod, if anything.
func (b *Backend) Labels(pod string) (labels backend.Labels) {
	c := b.lock()
	defer c.mu.Unlock()
	for _, p := range c.named.Get(pod) {
		labels = backend.Labels{Tenant: p.labels.Tenant, Own: maps.Clone(p.labels.Own)}
	}
	return labels
}

func (b *Backend) update(ctx context.Context, req backend.UpdateRequest, labels *backend.Labels) (backend.Status, error) {
	var reply atomic.Pointer[backend.Status] // a hook may let the write land after this call has returned
	err := b.write(ctx, Call{Op: OpUpdatePod, Name: req.Name, Record: req.Record}, func(c *cluster) error {
		p := c.pods.Get(key{req.Scope, req.Name})
		switch {
		case p == nil:
			return podError(req.Name, backend.ErrNotFound)
		case p.status.Record == req.Record, p.status.Phase == backend.Deleting:
		case !req.If.Holds(p.status.Record):
			return podError(req.Name, backend.ErrConflict)
		default:
			c.count(p, -1)
			p.status.Record = req.Record
			if labels != nil {
				p.labels = *labels
			}
			c.count(p, +1)
			c.publish(p.scope, podEvent(p.status))
		}
		reply.Store(new(p.status))
		return nil
	})
	if status := reply.Load(); err == nil && status != nil {
		return *status, nil
	}
	return backend.Status{}, err
}

// DeletePod implements [backend.Backend]. The pod goes at once, unless its node is silent.
func (b *Backend) DeletePod(ctx context.Context, req backend.DeleteRequest) error {
	return b.write(ctx, Call{Op: OpDeletePod, Name: req.Name}, func(c *cluster) error {
		p := c.pods.Get(key{req.Scope, req.Name})
		if p == nil {
			return podError(req.Name, backend.ErrNotFound)
		}
		if !req.If.Holds(p.status.Record) {
			return podError(req.Name, backend.ErrConflict)
		}
		c.terminate(p)
		return nil
	})
}

// terminate has p go, as soon as its node can say that it has.
func (c *cluster) terminate(p *pod) {
	switch {
	case c.pods.Get(p.key) != p:
	case p.node.silent():
		c.move(p, backend.Deleting, "")
		p.postponed = func() { c.terminate(p) }
	default:
		c.remove(p)
		c.publish(p.scope, podGoneEvent(p.name))
	}
}

func podError(name string, cause error) error { return fmt.Errorf("fake: pod %s: %w", name, cause) }

// count keeps the tally that lets DeleteHeartbeat answer without a search.
func (c *cluster) count(p *pod, delta int) {
	if p.status.Phase == backend.Deleting {
		return
	}
	k := key{p.scope, p.status.Record.Owner}
	if n := c.owned.Get(k) + delta; n > 0 {
		c.owned.Set(k, n)
	} else {
		c.owned.Delete(k)
	}
}

// remove takes p out of the cluster and tells nobody.
func (c *cluster) remove(p *pod) {
	c.stop(p)
	c.count(p, -1)
	if c.pods.Delete(p.key); p.node != nil {
		p.node.pods--
	}
	if rest := slices.DeleteFunc(c.named.Get(p.name), func(q *pod) bool { return q == p }); len(rest) > 0 {
		c.named.Set(p.name, rest)
	} else {
		c.named.Delete(p.name)
	}
}
