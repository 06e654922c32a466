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
	"github.com/poolmgr/poolmgr/internal/podlife"
	"github.com/poolmgr/poolmgr/internal/shard"
)

// A Selector names some functions, in every environment. The zero value is all that have no tenant.
type Selector struct {
	// Tenant is theirs. Empty means that they have none.
	Tenant string
	// Name is theirs. To List, empty means any.
	Name string
	// Versions are theirs. None means any.
	Versions []string
	// AnyTenant takes the place of Tenant. Only List accepts it.
	AnyTenant bool
	// AnyName takes the place of Name. EvictAndWait needs it to evict all that a tenant has, so
	// that a name which is empty by mistake evicts nothing.
	AnyName bool
}

func (s *Selector) validate() error {
	if s.AnyTenant && s.Tenant != "" || s.AnyName && s.Name != "" {
		return invalid("the Selector", "may have Tenant or AnyTenant, and Name or AnyName, but not both of a pair")
	}
	return cmp.Or(checkText("Selector.Tenant", s.Tenant), checkText("Selector.Name", s.Name))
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
	// State is what its record says. A pod that has just loaded is recorded as specializing for a moment more.
	State backend.State
}

func (m *manager) List(ctx context.Context, s Selector) ([]Listing, error) {
	pods, home, err := m.listPods(ctx, &s)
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
		l.Pods = append(l.Pods, ListedPod{Name: p.Pod.Name, Instance: r.Owner, State: r.State})
	}
	var listings []Listing
	for _, k := range slices.SortedFunc(maps.Keys(found), identity.Compare) {
		listings = append(listings, *found[k])
	}
	return listings, nil
}

// listPods returns the scope's pods from the store, or without Peers the instance's own, and each function's home.
func (m *manager) listPods(ctx context.Context, s *Selector) (pods []backend.Status, home func(key) string, err error) {
	if err := cmp.Or(m.checkOpen(ctx), s.validate()); err != nil || ctx.Err() != nil {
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
