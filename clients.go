package poolmgr

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"sync"

	"github.com/poolmgr/poolmgr/internal/identity"
	"github.com/poolmgr/poolmgr/internal/loan"
	"github.com/poolmgr/poolmgr/internal/ranked"
)

// This file is what a replica keeps for each function that its host has named: limits, Spec and floor.

// A client is one function as this instance's callers see it.
type client struct {
	key
	terms       *loan.Function // replaced, never changed
	floor       int
	floorLimits limits // those of the call that set it
	loans       int
	served      bool  // it has had a loan
	loadErr     error // of the latest load here

	mu       sync.Mutex // guards the rest, and the use of its loans; all but spec and leases change under the Manager's lock too
	asked    limits
	spec     any
	standing *borrowed // the loan that gives new leases, or nil
	leases   int
	waiters  ranked.Heap[*caller]
}

// find returns a client or nil. It needs no lock.
func (cs *callers) find(k key) *client {
	found, _ := cs.clients.Load(k.Parts())
	c, _ := found.(*client)
	return c
}

func (cs *callers) all(yield func(*client) bool) {
	cs.clients.Range(func(_, c any) bool { return yield(c.(*client)) })
}

// admit returns a valid Function's client, and makes the call's limits its own.
func (cs *callers) admit(fn *Function, lookup bool) (*client, error) {
	p, err := cs.m.poolFor(fn, lookup)
	if err != nil {
		return nil, err
	}
	c := cs.find(fn.key())
	if c == nil {
		c = &client{key: fn.key().Clone()}
		cs.clients.Store(c.Parts(), c)
		cs.byName.Add(c.key, c)
	}
	cs.configure(c, fn.limits(), p)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.asked, c.spec = fn.limits(), fn.Spec
	return c, nil
}

// configure sets the terms of a client's next asks. If they change, the home must hear of that with the next call.
func (cs *callers) configure(c *client, asked limits, p *pool) {
	if terms := termsOf(c.key, asked, p); c.terms == nil || *c.terms != terms {
		c.terms = new(terms)
		cs.stop(c.standing)
	}
}

func (c *client) inOrder() []*caller {
	return slices.SortedFunc(c.waiters.All(), func(a, b *caller) int { return cmp.Compare(a.place.Rank(), b.place.Rank()) })
}

// reconfigure tells the homes of a change in an environment's defaults.
func (cs *callers) reconfigure(p *pool) {
	for c := range cs.all {
		old := c.terms
		if c.Environment != p.env.Name {
			continue
		}
		if cs.configure(c, c.asked, p); c.floor > 0 {
			cs.node.Borrower.SetFloor(new(termsOf(c.key, c.floorLimits, p)), c.floor)
		}
		for _, w := range c.inOrder() {
			if w.terms == old && old != c.terms && w.ask != nil {
				cs.node.Borrower.Return(w.ask, unused)
				w.terms = c.terms
				cs.ask(w)
			}
		}
	}
}

// sponsorship returns what a Specializer needs: a context with a waiting caller's values, and the Function.
func (c *client) sponsorship() (context.Context, Function) {
	c.mu.Lock()
	defer c.mu.Unlock()
	values := context.Background()
	if first := c.waiters.First(); first != nil {
		values = context.WithoutCancel(first.ctx)
	}
	return values, asFunction(c.key, c.asked, c.spec)
}

// loaded notes how a load that ran here has ended.
func (c *client) loaded(err error) { c.loadErr = err }

// restore gives an error from the home the Specializer's own error back, if that ran here.
func (c *client) restore(err error) error {
	if remote, ok := errors.AsType[*remoteError](err); ok && c.loadErr != nil && strings.Contains(remote.text, failureOf(c.loadErr).Text) {
		return &remoteError{err.Error(), []error{err, c.loadErr}}
	}
	return err
}

func (cs *callers) setFloor(fn *Function, n int) error {
	if c := cs.find(fn.key()); c != nil && c.standing != nil && c.asked.mode != fn.Mode {
		return wrongMode(fn.Mode, c.asked.mode)
	}
	c, err := cs.admit(fn, false)
	if err == nil {
		c.floorLimits = c.asked
		cs.changeFloor(c, n)
	}
	return err
}

func (cs *callers) changeFloor(c *client, n int) {
	if c.floor+n > 0 {
		cs.node.Borrower.SetFloor(c.terms, n)
	}
	c.floor = n
	cs.file(c)
}

// evict ends the floors and the standing loans of the functions that an Evict is meant for.
func (cs *callers) evict(which identity.Selection) {
	for _, c := range cs.byName.Get(which.Tenant, which.Name) {
		if which.Covers(c.key) {
			cs.stop(c.standing)
			if cs.changeFloor(c, 0); c.loans+c.waiters.Len() == 0 {
				cs.forget(c)
			}
		}
	}
}

// dismiss is refuse and evict, for some functions.
func (cs *callers) dismiss(err error, which func(key) bool) {
	for c := range cs.all {
		if which(c.key) {
			cs.refuse(c.key, err)
			cs.stop(c.standing)
			cs.changeFloor(c, 0)
		}
	}
}

// file keeps a client that has nothing else for a while, since its home may want a pod loaded.
func (cs *callers) file(c *client) {
	switch dormant := cs.dormant[c.served]; {
	case c.loans+c.waiters.Len()+c.floor > 0:
		dormant.Remove(c)
	case cs.find(c.key) == c:
		if oldest, _, _ := dormant.GetOldest(); dormant.Len() == cs.capacity && !dormant.Contains(c) {
			cs.forget(oldest)
		}
		dormant.Add(c, cs.m.now+cs.remember)
	}
}

func (cs *callers) forget(c *client) {
	cs.dormant[c.served].Remove(c)
	cs.clients.Delete(c.Parts())
	cs.byName.Remove(c.key, c)
}

// addStats fills in what the instance's own callers have and want. It needs no lock.
func (cs *callers) addStats(functions []FunctionStats) []FunctionStats {
	places := map[key]int{}
	for i := range functions {
		f := &functions[i]
		f.Leases, f.Waiters, places[f.key()] = 0, 0, i
	}
	for c := range cs.all {
		i, known := places[c.key]
		c.mu.Lock()
		if !known {
			i, functions = len(functions), append(functions, FunctionStats{Tenant: c.Tenant, Name: c.Name, Version: c.Version, Environment: c.Environment, Mode: c.asked.mode})
		}
		functions[i].Leases, functions[i].Waiters = c.leases, c.waiters.Len()
		c.mu.Unlock()
	}
	return functions
}
