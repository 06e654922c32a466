package poolmgr

import (
	"context"
	"errors"
	"fmt"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/loan"
	"github.com/poolmgr/poolmgr/internal/quota"
	"github.com/poolmgr/poolmgr/internal/replica"
	"github.com/poolmgr/poolmgr/internal/writer"
)

// gifts gets warm pods to a home that lacks their environment. Where its pool would start a pod, it
// begs for one from a replica that has the environment, and adopts that. The rest is any cold start.
type gifts struct {
	*replicas
	wishes map[*pool]*wish // as a home

	requests map[*function]order // as a giver, by the function that stands for each
	given    map[string]gift     // by pod
}

// A wish is what one pool has begged for, each with a seat under the caps.
type wish struct {
	begs        map[order]*quota.Seat
	pausedUntil instant
}

// A gift is deleted at a time, unless it has been adopted by then.
type gift struct {
	status backend.Status
	until  instant
}

func newGifts(r *replicas) *gifts {
	return &gifts{replicas: r, wishes: map[*pool]*wish{}, requests: map[*function]order{}, given: map[string]gift{}}
}

// ask is [share.ask] for a pool that has no template. It returns false if that needs no pod.
func (g *gifts) ask(p *pool) bool {
	w, request := g.wishes[p], quota.Request{Class: quota.Refill, Pods: -p.adoptingWarm}
	for class, pods := range p.claims.ByClass(p.trialsAllowed()) {
		if request.Pods += pods; pods > 0 {
			request.Class = min(request.Class, quota.Class(class))
		}
	}
	if w == nil {
		w = &wish{begs: map[order]*quota.Seat{}}
		g.wishes[p] = w
	}
	for o := range w.begs {
		if len(w.begs) <= request.Pods {
			break
		}
		g.node.Send(o.link(true), loan.Message{Kind: loan.Abort, ID: o.id})
		g.end(p, o)
	}
	if request.Class == quota.Refill {
		delete(g.wishes, p)
		return false
	}
	if request.Pods -= len(w.begs); request.Pods <= 0 || g.m.now < w.pausedUntil || g.catalog.giver(p) == "" {
		request = quota.Request{}
	}
	p.share.want.Set(request)
	p.task.MarkDirtyAt(g.tickAt)
	return true
}

// beg asks for one pod, for which the pool has room.
func (g *gifts) beg(p *pool) {
	o, seat := g.newOrder(g.catalog.giver(p)), new(quota.Seat)
	if p.task.MarkDirty(); o.peer != "" {
		g.wishes[p].begs[o] = seat
		p.share.account.Admit(seat, nil)
		g.node.Send(o.link(true), loan.Message{Kind: loan.Beg, ID: o.id, Text: p.env.Name})
	}
}

// end reports whether a beg was open, and frees its seat.
func (g *gifts) end(p *pool, o order) bool {
	w := g.wishes[p]
	if w == nil || w.begs[o] == nil {
		return false
	}
	w.begs[o].Free()
	delete(w.begs, o)
	p.task.MarkDirty()
	return true
}

// abandon ends what has been begged of some replicas, or for a pool that has got a template.
func (g *gifts) abandon(which func(giver string) bool) {
	for p, w := range g.wishes {
		for o := range w.begs {
			if which(o.peer) || !p.removed {
				g.node.Send(o.link(true), loan.Message{Kind: loan.Abort, ID: o.id})
				g.end(p, o)
			}
		}
		if !p.removed {
			delete(g.wishes, p)
		}
	}
}

// accept takes in the answer to a beg.
func (g *gifts) accept(giver string, answer loan.Message) {
	m, pool := g.m, g.m.pools[answer.Function.Environment]
	if !g.end(pool, order{giver, answer.ID}) || !pool.removed {
		return
	}
	if err := errorOf(answer.Failure); answer.Pod == nil || m.fleet.pods.Get(answer.Pod.Name) != nil {
		if g.wishes[pool].pausedUntil = g.tickAt; errors.Is(err, ErrCannotStart) {
			for _, f := range pool.claims.AllBut(len(g.wishes[pool].begs)) {
				f.refuse(err)
			}
		}
		return
	}
	view, status := m.leftovers.view, backend.Status{
		Pod: backend.Pod(*answer.Pod), Phase: backend.Ready,
		Record: backend.Record{Owner: giver, State: backend.StateWarm, Environment: pool.env.Name, Fingerprint: answer.Text},
	}
	if answer.Reserved {
		status.Record.State = backend.StateReserved
	}
	if seen := view.Pod(status.Pod.Name); seen == nil || seen.Status.Phase < backend.Ready {
		view.SawPod(status)
	}
	m.leftovers.adopt(view.Pod(status.Pod.Name), status, pool, nil, 0, "")
}

// standIn names the function that waits in a pool for a beg, as a caller's would. It never has a pod.
func standIn(o order, environment string) key {
	return key{Name: "\x00", Version: fmt.Sprint(o), Environment: environment} // no host can give that name
}

func (g *gifts) begged(o order, environment string) {
	refuse := func(err error) {
		g.node.Send(o.link(false), loan.Message{Kind: loan.Gift, ID: o.id, Function: &loan.Function{Key: loan.Key{Environment: environment}}, Failure: failureOf(err)})
	}
	pool, err := g.m.pool(environment)
	if err != nil {
		refuse(err)
		return
	}
	f := g.m.cache.get(pool, standIn(o, environment))
	f.configure(&Function{}, true)
	if err := f.enqueue(&waiter{ctx: context.Background(), notify: func(_ *pod, err error) {
		if g.wants(f) {
			delete(g.requests, f)
			refuse(err)
		}
	}}); err != nil {
		refuse(err)
		return
	}
	g.requests[f] = o
}

// wants reports whether a function stands for a beg.
func (g *gifts) wants(f *function) bool {
	_, ok := g.requests[f]
	return ok
}

// decline ends some of the begs that wait here, and all for an environment that the instance no longer has.
func (g *gifts) decline(which func(order) bool) {
	for f, o := range g.requests {
		if which(o) || f.pool.removed {
			f.refuseAll(errDeclined)
		}
	}
}

// give sends a warm pod to the home whose beg a function stands for.
func (g *gifts) give(f *function, p *pod) {
	o := g.requests[f]
	delete(g.requests, f)
	f.refuseAll(errDeclined)
	g.node.Send(o.link(false), loan.Message{
		Kind: loan.Gift, ID: o.id, Function: &loan.Function{Key: f.key}, Pod: (*loan.Pod)(&p.info), Text: p.fingerprint(), Reserved: p.reserved,
	})
	g.given[p.info.Name] = gift{p.status, g.m.now + writer.Timeout}
	g.m.fleet.endOffer(p, ReasonHandedOver)
}

// broken ends what was begged on a stream.
func (g *gifts) broken(link replica.Link) {
	if link.Lending {
		g.abandon(func(giver string) bool { return giver == link.Peer })
	} else {
		g.decline(func(o order) bool { return o.peer == link.Peer })
	}
}

func (g *gifts) tick() {
	g.abandon(func(giver string) bool { return !g.node.Lender.Hears(giver) })
	// The clean-up deletes a pod of this instance's that the fleet does not know, if that is still so.
	view := g.m.leftovers.view
	for name, given := range g.given {
		if seen := view.Pod(name); g.m.now >= given.until {
			if delete(g.given, name); seen != nil {
				given.status = seen.Status
			}
			view.SawPod(given.status)
		}
	}
}
