package poolmgr

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/backoff"
	"github.com/poolmgr/poolmgr/internal/health"
	"github.com/poolmgr/poolmgr/internal/podlife"
	"github.com/poolmgr/poolmgr/internal/writer"
)

// This file is how an instance ends its heartbeat.

var leavePauses = backoff.Policy{First: 10 * time.Millisecond, Most: 250 * time.Millisecond}

// undoJoin removes the heartbeat of an instance that has stopped. A failed call may have stored it all the same.
func (s *presence) undoJoin(ctx context.Context) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 500*time.Millisecond)
	defer cancel()
	s.m.replicas.abort()
	heartbeat := s.heartbeat()
	s.takeLeave(ctx, heartbeat)
	_ = s.m.cfg.Backend.DeleteHeartbeat(ctx, heartbeat)
}

// takeLeave stores a replica's last heartbeat. Without that, its peers allow for requests that may be running.
func (s *presence) takeLeave(ctx context.Context, last backend.Heartbeat) {
	if s.m.replicas != nil {
		ctx, cancel := context.WithTimeout(ctx, farewellPatience)
		defer cancel()
		_ = s.m.cfg.Backend.RenewHeartbeat(ctx, last)
	}
}

// outlastAdoptions waits while a successor has many pods still to adopt, which may take longer than
// the heartbeat can pause. It returns false if the successor has stopped adopting.
func (s *presence) outlastAdoptions() bool {
	const few = 32
	m := s.m
	for progressAt, before := instant(0), int32(0); ; {
		m.lock()
		offered, successor := m.fleet.counts[podlife.Offered], m.leftovers.view.HasSuccessor()
		m.mu.Unlock()
		if offered <= few || !successor {
			return true
		}
		if offered != before {
			progressAt, before = m.clock(), offered
		}
		if m.clock() >= progressAt+farewellPatience || !sleep(m.ctx, leavePauses.First) {
			return false
		}
	}
}

// leave ends the heartbeat, and reports whether the backend confirmed that it owned no pod. Then
// it is deleted. Otherwise it is marked dead, so that peers need not wait for it to run out, but
// only once a successor has stopped adopting, and a create that landed late has had a moment.
func (s *presence) leave() (clean bool, err error) {
	m, stalled := s.m, !s.outlastAdoptions()
	s.stopBeating()
	<-s.beatingDone
	m.lock()
	heartbeat, patience := s.heartbeat(), farewellPatience
	if stalled || m.cfg.Handover && !m.leftovers.view.HasSuccessor() {
		patience = 0
	}
	m.mu.Unlock()
	s.takeLeave(m.ctx, heartbeat)

	for progressAt, offered, tries := m.clock(), int32(0), 1; ; tries++ {
		m.lock()
		if n := m.fleet.counts[podlife.Offered]; n != offered {
			progressAt, offered = m.now, n
		}
		pause := leavePauses.Pause(tries, m.random)
		m.mu.Unlock()
		ctx, cancel := context.WithTimeout(m.ctx, progressAt+health.OutagePatience-m.clock())
		err = m.cfg.Backend.DeleteHeartbeat(ctx, heartbeat)
		patient := m.clock() < progressAt+patience
		clean, done := err == nil, err == nil || errors.Is(err, backend.ErrNotFound) && (offered == 0 || !patient)
		if errors.Is(err, backend.ErrConflict) && !patient {
			heartbeat.Dead = true
			err = m.cfg.Backend.RenewHeartbeat(ctx, heartbeat)
			done = writer.Answered(err)
		}
		again := !done && sleep(ctx, pause)
		if cancel(); done {
			return clean, nil
		} else if !again {
			return false, fmt.Errorf("ending the heartbeat: %w", err)
		}
	}
}
