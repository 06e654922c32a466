package fake

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/poolmgr/poolmgr/backend"
)

var _ backend.Replicated = (*Backend)(nil)

// Tables lists the tables that exist, sorted by scope.
func (b *Backend) Tables() []backend.Table {
	c := b.lock()
	defer c.mu.Unlock()
	return slices.SortedFunc(c.tables.Values(), func(s, t backend.Table) int { return cmp.Compare(s.Scope, t.Scope) })
}

// ReadTable implements [backend.Replicated].
func (b *Backend) ReadTable(ctx context.Context, scope string) (backend.Table, error) {
	return read(ctx, b, Call{Op: OpReadTable}, func(c *cluster) backend.Table {
		return cmp.Or(c.tables.Get(scope), backend.Table{Scope: scope})
	})
}

// ReplaceTable implements [backend.Replicated].
func (b *Backend) ReplaceTable(ctx context.Context, t backend.Table) error {
	return b.write(ctx, Call{Op: OpReplaceTable, Table: t}, func(c *cluster) error {
		if stored := c.tables.Get(t.Scope).Revision; stored != t.Revision-1 {
			return fmt.Errorf("fake: the table of scope %s is at revision %d: %w", t.Scope, stored, backend.ErrConflict)
		}
		c.tables.Set(t.Scope, t)
		for _, w := range c.watches {
			if w.scope == t.Scope && w.table != nil {
				w.pushTable(t)
			}
		}
		return nil
	})
}

// WatchTable implements [backend.Replicated].
func (b *Backend) WatchTable(ctx context.Context, scope string, seen func(backend.Table)) error {
	if seen == nil {
		return fmt.Errorf("fake: the function of WatchTable is nil: %w", backend.ErrRefused)
	}
	return b.watch(ctx, OpWatchTable, scope, nil, seen)
}

func (w *watch) pushTable(t backend.Table) { w.push(func(*backend.Watcher) { w.table(t) }) }

// List implements [backend.Replicated]. It sorts pods by name and heartbeats by instance.
func (b *Backend) List(ctx context.Context, scope string) ([]backend.Status, []backend.Heartbeat, error) {
	all, err := read(ctx, b, Call{Op: OpList}, func(c *cluster) listing { return c.list(scope) })
	return all.pods, all.heartbeats, err
}

// A listing is what one scope holds, apart from its table.
type listing struct {
	pods       []backend.Status
	heartbeats []backend.Heartbeat
}

func (c *cluster) list(scope string) (all listing) {
	for _, p := range c.sortedPods() {
		if p.scope == scope {
			all.pods = append(all.pods, p.status)
		}
	}
	for _, h := range c.sortedHeartbeats() {
		if h.Scope == scope {
			all.heartbeats = append(all.heartbeats, h)
		}
	}
	return all
}

// read is a call that changes nothing. Its answer is as of the moment that the hook calls do.
func read[T any](ctx context.Context, b *Backend, call Call, f func(*cluster) T) (none T, _ error) {
	var reply atomic.Pointer[T] // a hook may call do after this call has returned
	err := b.write(ctx, call, func(c *cluster) error {
		reply.Store(new(f(c)))
		return nil
	})
	if answer := reply.Load(); err == nil && answer != nil {
		return *answer, nil
	}
	// An empty answer would say that the scope holds nothing.
	return none, cmp.Or(err, fmt.Errorf("fake: the hook left %s with no answer", call.Op))
}
