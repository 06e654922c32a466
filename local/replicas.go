//go:build linux || darwin

package local

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/poolmgr/poolmgr/backend"
)

var _ backend.Replicated = (*machine)(nil)

func (m *machine) ReadTable(ctx context.Context, scope string) (_ backend.Table, err error) {
	defer wrap(&err, "read the table of scope", scope)
	s, err := m.scope(scope)
	if err != nil {
		return backend.Table{}, err
	}
	return m.currentTable(ctx, s)
}

// currentTable reads the table for a caller that does not hold the lock, and so has not checked
// that the state folder is still private.
func (m *machine) currentTable(ctx context.Context, s scopeDir) (backend.Table, error) {
	if err := errors.Join(ctx.Err(), m.prepare(s)); err != nil {
		return backend.Table{}, err
	}
	return s.readTable()
}

func (m *machine) ReplaceTable(ctx context.Context, t backend.Table) (err error) {
	defer wrap(&err, "replace the table of scope", t.Scope)
	s, err := m.scope(t.Scope)
	if err != nil {
		return err
	}
	defer m.tableChanged(s)
	return m.locked(ctx, s, func() error {
		stored, err := s.readTable()
		if err != nil {
			return err
		}
		if stored.Revision != t.Revision-1 {
			return fmt.Errorf("%w: it is at revision %d", backend.ErrConflict, stored.Revision)
		}
		return s.store(s.path(tableFile), storedTable{t.Revision, t.Details})
	})
}

// WatchTable says nothing of a table that someone removes, and reports the next one that is made.
func (m *machine) WatchTable(ctx context.Context, scope string, seen func(backend.Table)) (err error) {
	defer wrap(&err, "watch the table of scope", scope)
	s, err := m.scope(scope)
	if err != nil {
		return err
	}
	wake := make(chan bool, 1)
	m.mu.Lock()
	m.tableWatches[wake] = s
	m.mu.Unlock()
	defer func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		delete(m.tableWatches, wake)
	}()
	ticker := time.NewTicker(pollInterval)
	defer ticker.Stop()
	for last := (backend.Table{}); ; {
		t, err := m.currentTable(ctx, s)
		if err != nil {
			return err
		}
		if t != last && t.Revision > 0 {
			seen(t)
		}
		last = t
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-ticker.C:
		case <-wake:
		}
	}
}

// tableChanged has this host's watches look at the table now, rather than at their next poll.
func (m *machine) tableChanged(s scopeDir) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for wake, watched := range m.tableWatches {
		if watched == s {
			select {
			case wake <- true:
			default:
			}
		}
	}
}

func (m *machine) List(ctx context.Context, scope string) (pods []backend.Status, heartbeats []backend.Heartbeat, err error) {
	defer wrap(&err, "list scope", scope)
	s, err := m.scope(scope)
	if err != nil {
		return nil, nil, err
	}
	// Reading a folder may miss a name that is being renamed over, as a renewed heartbeat's is.
	// A watch would find it at its next poll, but a list has one chance, so it takes the lock.
	var names, instances []string
	err = m.locked(ctx, s, func() (err error) {
		if names, err = s.list(podsDir); err == nil {
			instances, err = s.list(heartbeatsDir)
		}
		return err
	})
	if err != nil {
		return nil, nil, err
	}
	for _, name := range names {
		if sp, err := m.examine(ctx, s.pod(name)); err == nil {
			pods = append(pods, sp.status(s.pod(name)))
		} else if !errors.Is(err, backend.ErrNotFound) {
			return nil, nil, err
		}
	}
	for _, instance := range instances {
		if hb, err := s.readHeartbeat(instance); err == nil {
			heartbeats = append(heartbeats, hb)
		} else if !errors.Is(err, backend.ErrNotFound) {
			return nil, nil, err
		}
	}
	return pods, heartbeats, nil
}
