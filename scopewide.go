package poolmgr

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/format"
	"github.com/poolmgr/poolmgr/internal/identity"
	"github.com/poolmgr/poolmgr/internal/loan"
	"github.com/poolmgr/poolmgr/internal/podlife"
	"github.com/poolmgr/poolmgr/internal/shard"
)

// This file is the calls that concern the whole scope with Config.Peers, and the one instance without.

// A Selector names some functions, in every environment. The zero value is all that have no tenant.
type Selector struct {
	// Tenant is theirs. Empty means that they have none.
	Tenant string
	// Name is theirs. Empty means any.
	Name string
	// Versions are theirs. None means any.
	Versions []string
	// AnyTenant, which only List accepts, takes the place of Tenant.
	AnyTenant bool
}

func (s *Selector) selection() identity.Selection {
	return identity.Selection{Tenant: s.Tenant, Name: s.Name, Versions: s.Versions}
}

// A Listing is one function version that has pods.
type Listing struct {
	// Tenant, Name, Version and Environment identify the function.
	Tenant, Name, Version, Environment string
	// Mode is the function's.
	Mode Mode
	// Home is the instance that gives it pods, as in [Stats.Instance].
	Home string
	// Pods are sorted by name.
	Pods []ListedPod
}

// A ListedPod is one pod of a function.
type ListedPod struct {
	// Name is the pod's, and Instance is its owner's id.
	Name, Instance string
	// Address is its host:port. Send requests only to what Acquire or Lookup returns.
	Address string
	// State is what its record says. A pod that has just loaded is recorded as specializing for a moment more.
	State backend.State
}

// A scopeCall is an Evict that several instances carry out.
type scopeCall struct {
	pending int
	err     error
	done    chan struct{}
}

func (c *scopeCall) finished(err error) {
	c.err = cmp.Or(c.err, err)
	if c.pending--; c.pending == 0 {
		close(c.done)
	}
}

func (m *manager) Evict(name string, versions ...string) {
	if checkName("", name) == nil { // or no such function can exist
		m.evict(identity.Selection{Name: name, Versions: versions}, loan.Evict)
	}
}

func (m *manager) EvictAndWait(ctx context.Context, s Selector) error {
	err := cmp.Or(m.checkOpen(ctx), checkText("Selector.Tenant", s.Tenant), checkText("Selector.Name", s.Name))
	if err == nil && (s.AnyTenant || s.Tenant+s.Name == "") {
		err = invalid("the Selector", "must have a Tenant or a Name, and not AnyTenant")
	}
	if err == nil {
		call := m.evict(s.selection(), loan.Evict, loan.Await)
		select {
		case <-call.done:
			err = call.err
		case <-m.done:
			err = ErrClosed
		case <-ctx.Done():
			err = m.explainEviction(shard.For(key{Tenant: s.Tenant, Name: s.Name}), call, ctx.Err())
		}
	}
	if err != nil {
		return fmt.Errorf("poolmgr: evicting function %.256q of tenant %.256q: %w", cmp.Or(s.Name, "*"), s.Tenant, err)
	}
	return nil
}

func (m *manager) checkOpen(ctx context.Context) error {
	if ctx == nil {
		return errNilContext
	}
	m.lock()
	defer m.mu.Unlock()
	if m.closed {
		return ErrClosed
	}
	return nil
}

// evict starts an eviction: at the function's home, and at every instance for its floors, its
// loans and the pods that have failed open. To wait is a call of its own, which is harmless to repeat.
func (m *manager) evict(which identity.Selection, kinds ...loan.Kind) *scopeCall {
	m.lock()
	defer m.unlock()
	call := &scopeCall{pending: 1, done: make(chan struct{})}
	defer call.finished(nil)
	if m.replicas == nil {
		m.drainSelected(which)
		m.leftovers.view.Evict(which)
		return call
	}
	versions, all := which.Versions, len(which.Versions) == 0
	if all {
		versions = []string{""}
	}
	for _, version := range versions {
		if checkText("", version) != nil {
			continue // no such function can exist
		}
		borrower, function := m.replicas.node.Borrower, &loan.Function{Key: key{Tenant: which.Tenant, Name: which.Name, Version: version}.Clone()}
		for _, kind := range kinds {
			request := loan.Message{Kind: kind, Function: function, All: all}
			borrower.Call(shard.For(function.Key), call, request)
			borrower.Call(loan.Own, call, request)
			call.pending += 2 + borrower.Broadcast(call, request)
		}
	}
	return call
}

func (m *manager) drainSelected(which identity.Selection) {
	for _, f := range m.cache.selected(which) {
		m.fleet.drainAll(f.reset(), ReasonEvicted)
	}
}

// explainEviction tells a caller who gives up what it was waiting for. The eviction goes on.
func (m *manager) explainEviction(s int, call *scopeCall, ended error) error {
	m.lock()
	defer m.mu.Unlock()
	if call.pending == 0 {
		return call.err
	}
	r := m.replicas
	home, _ := r.node.Borrower.Home(s)
	what := "its home, " + r.roster.name(home) + ", to get its pods back"
	for _, member := range r.node.Members() {
		if !r.node.Borrower.Reachable(member.ID) {
			what = r.roster.name(member.ID) + ", which does not answer"
		}
	}
	return withTrouble(fmt.Errorf("waiting for %s: %w", what, ended), m.presence.err())
}

func (m *manager) List(ctx context.Context, s Selector) ([]Listing, error) {
	pods, home, err := m.listPods(ctx)
	if err != nil {
		return nil, fmt.Errorf("poolmgr: listing scope %q: %w", m.cfg.Scope, err)
	}
	slices.SortFunc(pods, func(a, b backend.Status) int { return cmp.Compare(a.Pod.Name, b.Pod.Name) })
	found := map[key]*Listing{}
	for _, p := range pods {
		r := p.Record
		details, trusted := format.DecodePod(r.Details)
		k := identity.Of(r, details)
		if s.AnyTenant {
			s.Tenant = k.Tenant
		}
		if !trusted || p.Phase >= backend.Failed || !s.selection().Covers(k) {
			continue
		}
		if found[k] == nil {
			found[k] = &Listing{Tenant: k.Tenant, Name: k.Name, Version: k.Version, Environment: k.Environment, Home: home(k)}
		}
		l := found[k]
		if len(l.Pods) == 0 || r.State == backend.StateServing {
			fn, _ := recordedFunction(r, details)
			l.Mode = fn.Mode
		}
		l.Pods = append(l.Pods, ListedPod{Name: p.Pod.Name, Instance: r.Owner, Address: p.Pod.Address, State: r.State})
	}
	var listings []Listing
	for _, k := range slices.SortedFunc(maps.Keys(found), identity.Compare) {
		listings = append(listings, *found[k])
	}
	return listings, nil
}

// listPods returns the scope's pods from the store, or without Peers the instance's own, and each function's home.
func (m *manager) listPods(ctx context.Context) (pods []backend.Status, home func(key) string, err error) {
	if err := m.checkOpen(ctx); err != nil || ctx.Err() != nil {
		return nil, nil, cmp.Or(err, ctx.Err())
	}
	if r := m.replicas; r != nil {
		var table shard.Table
		if pods, _, err = r.homes.store.List(ctx, m.cfg.Scope); err == nil {
			table, err = r.homes.read(ctx)
		}
		if err != nil && ctx.Err() != nil {
			err = fmt.Errorf("%w: %v", ctx.Err(), err)
		}
		return pods, func(k key) string { return table.Shards[shard.For(k)].Holder }, err
	}
	m.lock()
	defer m.mu.Unlock()
	for p := range m.fleet.pods.Values() {
		status := backend.Status{Pod: p.info, Record: p.record, Phase: p.status.Phase}
		switch p.life.State() {
		case podlife.Serving:
			status.Record.State = backend.StateServing
		case podlife.Draining, podlife.Deleting:
			status.Record.State = backend.StateDraining
		}
		pods = append(pods, status)
	}
	self := m.presence.member.ID()
	return pods, func(key) string { return self }, nil
}
