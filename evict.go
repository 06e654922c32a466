package poolmgr

import (
	"cmp"
	"context"
	"fmt"

	"github.com/poolmgr/poolmgr/internal/identity"
	"github.com/poolmgr/poolmgr/internal/loan"
	"github.com/poolmgr/poolmgr/internal/shard"
)

// An eviction is an Evict that several instances carry out.
type eviction struct {
	pending int
	err     error
	done    chan struct{}
}

func (c *eviction) finished(err error) {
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
	err := cmp.Or(m.checkOpen(ctx), s.validate())
	if err == nil && (s.AnyTenant || s.Name == "" && (s.Tenant == "" || !s.AnyName)) {
		err = invalid("the Selector", "must have a Name, or a Tenant and AnyName, and not AnyTenant")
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

// evict starts an eviction: at the function's home, and at every instance for its floors, its
// loans and the pods that have failed open. To wait is a call of its own, which is harmless to repeat.
func (m *manager) evict(which identity.Selection, kinds ...loan.Kind) *eviction {
	m.lock()
	defer m.unlock()
	call := &eviction{pending: 1, done: make(chan struct{})}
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
func (m *manager) explainEviction(s int, call *eviction, ended error) error {
	m.lock()
	defer m.mu.Unlock()
	if call.pending == 0 {
		return call.err
	}
	r := m.replicas
	home, _ := r.node.Borrower.Home(s)
	what := "its home, " + r.roster.name(home) + ", to get its pods back and reach the backend"
	for _, member := range r.node.Members() {
		if !r.node.Borrower.Reachable(member.ID) {
			what = r.roster.name(member.ID) + ", which does not answer"
		}
	}
	return withTrouble(fmt.Errorf("waiting for %s: %w", what, ended), m.presence.err())
}
