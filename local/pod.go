//go:build linux || darwin

package local

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/poolmgr/poolmgr/backend"
)

// CreatePod stores the record before it forks, so a host that dies at any point leaves either
// nothing or a pod that the next host can see and stop.
func (m *machine) CreatePod(ctx context.Context, req backend.CreateRequest) (err error) {
	defer wrap(&err, "create pod", req.Name)
	s, err := m.scope(req.Scope, req.Name, req.Record.Owner)
	if err != nil {
		return err
	}
	p := s.pod(req.Name)
	l, err := m.record(ctx, p, req)
	if l == nil {
		return err
	}
	defer m.podChanged(p)
	defer l.close()
	if startErr := m.start(p, l); startErr != nil {
		return m.fail(ctx, p, "the process could not start: "+startErr.Error())
	}
	return nil
}

// record stores a new pod and returns what its process needs, or nil if the pod exists already.
func (m *machine) record(ctx context.Context, p podDir, req backend.CreateRequest) (*launch, error) {
	t, err := asTemplate(req.Template)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", backend.ErrRefused, err)
	}
	s, l, stored := p.scope(), &launch{template: t}, false
	err = m.locked(ctx, s, func() (err error) {
		if _, err := p.read(); !errors.Is(err, backend.ErrNotFound) {
			return err
		}
		if _, err := os.Stat(s.heartbeat(req.Record.Owner)); missing(err) {
			return fmt.Errorf("%w: its owner %s has no heartbeat", backend.ErrRefused, req.Record.Owner)
		}
		if l.program, err = exec.LookPath(t.Command[0]); err != nil {
			return fmt.Errorf("%w: Template.Command: %w", backend.ErrRefused, err)
		}
		if l.program, err = filepath.Abs(l.program); err != nil {
			return err
		}
		stored = true
		return s.publish(string(p), func(draft string) error {
			if err := l.furnish(podDir(draft)); err != nil {
				return err
			}
			return writeJSON(podDir(draft).path(recordFile), storedPod{Record: storedRecord(req.Record), Port: l.port})
		})
	})
	if err != nil || !stored {
		l.close()
		return nil, err
	}
	return l, nil
}

func (m *machine) UpdatePod(ctx context.Context, req backend.UpdateRequest) (_ backend.Status, err error) {
	defer wrap(&err, "update pod", req.Name)
	s, err := m.scope(req.Scope, req.Name)
	if err != nil {
		return backend.Status{}, err
	}
	p := s.pod(req.Name)
	sp, err := m.change(ctx, p, func(sp *storedPod) error {
		switch old := backend.Record(sp.Record); {
		case sp.Deleting:
			return backend.ErrNotFound
		case old != req.Record && !req.If.Holds(old):
			return conflict(old)
		}
		if sp.Failure == "" {
			sp.Failure = p.failure(sp.Ready)
		}
		sp.Record = storedRecord(req.Record)
		return nil
	})
	if err != nil {
		return backend.Status{}, err
	}
	return sp.status(p), nil
}

var _ backend.Labeler = (*machine)(nil)

// LabelPod stores no labels, since nothing here could select on them.
func (m *machine) LabelPod(ctx context.Context, req backend.UpdateRequest, _ backend.Labels) (backend.Status, error) {
	return m.UpdatePod(ctx, req)
}

// DeletePod returns once the processes have ended and the folder is gone. If it is cut short
// after marking the pod, any watch of the scope finishes the job.
func (m *machine) DeletePod(ctx context.Context, req backend.DeleteRequest) (err error) {
	defer wrap(&err, "delete pod", req.Name)
	s, err := m.scope(req.Scope, req.Name)
	if err != nil {
		return err
	}
	p := s.pod(req.Name)
	_, err = m.change(ctx, p, func(sp *storedPod) error {
		if record := backend.Record(sp.Record); !req.If.Holds(record) {
			return conflict(record)
		}
		sp.Deleting = true
		return nil
	})
	if err != nil {
		return err
	}
	return m.remove(ctx, p)
}

// remove ends a pod that is marked as deleting. Any number of hosts may do so at once.
func (m *machine) remove(ctx context.Context, p podDir) error {
	if err := p.stop(ctx); err != nil {
		return err
	}
	m.logOutput(ctx, p, true)
	s := p.scope()
	trash := s.path(trashDir, p.name())
	defer m.podChanged(p)
	err := m.locked(ctx, s, func() error {
		if err := os.MkdirAll(s.path(trashDir), 0o700); err != nil {
			return err
		}
		if err := os.Rename(string(p), trash); !missing(err) {
			return err
		}
		return nil
	})
	if err == nil {
		m.discard(trash)
	}
	return err
}

// discard removes a folder in the trash. What it cannot remove, the next watch tries again.
func (m *machine) discard(path string) {
	if err := removeTree(path); err != nil {
		m.warn("cannot remove a deleted pod's folder", "error", err)
	}
}

// fail marks a pod as failed. The first reason stands.
func (m *machine) fail(ctx context.Context, p podDir, reason string) error {
	_, err := m.change(ctx, p, func(sp *storedPod) error {
		if sp.Failure == "" {
			sp.Failure = reason
		}
		return nil
	})
	return err
}

// change edits a stored pod atomically, and returns the result.
func (m *machine) change(ctx context.Context, p podDir, edit func(*storedPod) error) (sp storedPod, err error) {
	err = m.locked(ctx, p.scope(), func() error {
		old, err := p.read()
		if err != nil {
			return err
		}
		sp = old
		if err := edit(&sp); err != nil || sp == old {
			return err
		}
		defer m.podChanged(p)
		return p.scope().store(p.path(recordFile), sp)
	})
	return sp, err
}

func conflict(r backend.Record) error {
	return fmt.Errorf("%w: it is %s and belongs to %s", backend.ErrConflict, r.State, r.Owner)
}
