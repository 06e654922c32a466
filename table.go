package poolmgr

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/replica"
	"github.com/poolmgr/poolmgr/internal/shard"
	"github.com/poolmgr/poolmgr/internal/writer"
)

// This file is the backend calls about the table of shards.

// listPatience bounds a listing, which is long in a large scope.
const listPatience = time.Minute

type table struct {
	store backend.Replicated
	calls int // in flight
	// The listings and writes that have failed in a row.
	failures int
	failedAt instant
	err      error
}

// hopeless reports whether New should give up.
func (t *table) hopeless() bool { return errors.Is(t.err, backend.ErrRefused) || t.failures >= 3 }

// forgetFailures does so once their call has not been needed again since a time.
func (t *table) forgetFailures(since instant) {
	if t.calls == 0 && t.failedAt < since {
		t.failures, t.err = 0, nil
	}
}

// call runs a backend call in the background, and then its sequel under the lock, unless the instance has a new id by then.
func (h *homes) call(patience time.Duration, do func(context.Context) error, then func(error)) {
	m, keeper := h.m, h.node.Keeper
	h.calls++
	m.wg.Go(func() {
		ctx, cancel := context.WithTimeout(m.ctx, patience)
		defer cancel()
		err := do(ctx)
		m.lock()
		defer m.unlock()
		if h.calls--; keeper != h.node.Keeper || m.ctx.Err() != nil {
			return
		}
		if err == nil || errors.Is(err, backend.ErrConflict) {
			h.failures, h.err = 0, nil
		} else {
			h.failures, h.failedAt, h.err = h.failures+1, m.now, fmt.Errorf("the table of shards: %w", err)
			m.report.warn("the table of shards cannot be used", "", "error", err)
		}
		then(err)
		h.node.Replan()
	})
}

// list lists the scope, and then reads the table, both from the store.
func (h *homes) list() {
	var l replica.Listing
	var heartbeats []backend.Heartbeat
	scope, known := h.m.cfg.Scope, h.node.Keeper.Table().Revision
	h.call(listPatience, func(ctx context.Context) (err error) {
		if l.Pods, heartbeats, err = h.store.List(ctx, scope); err != nil {
			return err
		}
		if l.Table, err = h.read(ctx); err == nil && l.Table.Revision < known {
			err = fmt.Errorf("it has gone back from revision %d to %d; if it was deleted, restart every replica", known, l.Table.Revision)
		}
		return err
	}, func(err error) {
		if err != nil {
			h.node.Keeper.ListFailed()
			return
		}
		for _, heartbeat := range heartbeats {
			if member, _, takesPart := h.roster.read(heartbeat); takesPart {
				l.Members = append(l.Members, member)
			}
		}
		h.listed(l)
	})
}

// read returns the table from the store. It needs no lock.
func (h *homes) read(ctx context.Context) (shard.Table, error) {
	stored, err := h.store.ReadTable(ctx, h.m.cfg.Scope)
	if err != nil {
		return shard.Table{}, err
	}
	return shard.Decode(stored.Revision, stored.Details)
}

func (h *homes) write(t *shard.Table) {
	stored := backend.Table{Scope: h.m.cfg.Scope, Revision: t.Revision, Details: t.Encode()}
	h.call(min(writer.Timeout, h.m.presence.member.Interval()),
		func(ctx context.Context) error { return h.store.ReplaceTable(ctx, stored) },
		func(err error) { h.node.Written(t, err) })
}

// keepWatching passes on the table's changes. Peers and listings bring them too, so a watch that fails is only tried again.
func (h *homes) keepWatching() {
	m := h.m
	for ok := true; ok; ok = sleep(m.ctx, h.interval) {
		_ = h.store.WatchTable(m.ctx, m.cfg.Scope, func(stored backend.Table) {
			if t, err := shard.Decode(stored.Revision, stored.Details); err == nil {
				m.lock()
				defer m.unlock()
				h.node.SawTable(t)
			}
		})
	}
}
