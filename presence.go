package poolmgr

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/format"
	"github.com/poolmgr/poolmgr/internal/health"
	"github.com/poolmgr/poolmgr/internal/scope"
	"github.com/poolmgr/poolmgr/internal/shrink"
	"github.com/poolmgr/poolmgr/internal/writer"
)

// presence keeps the instance in its scope. It makes the calls about heartbeats that package scope
// decides on, and runs the watch.
type presence struct {
	freshUntil atomic.Int64 // the member's, for warm requests
	m          *manager
	member     *scope.Member
	postponed  shrink.Map[*function, *function] // those that wait for a heartbeat
	calls      int                              // about peers' heartbeats, in flight

	beating     context.Context
	stopBeating context.CancelFunc
	beatingDone chan struct{}
	nudge       chan struct{}

	watchErr   error
	watchBegan instant
	stopWatch  context.CancelCauseFunc
}

func newPresence(m *manager, member *scope.Member) *presence {
	s := &presence{m: m, member: member, beatingDone: make(chan struct{}), nudge: make(chan struct{}, 1)}
	s.beating, s.stopBeating = context.WithCancel(m.ctx)
	return s
}

// fresh reports whether addresses may go out. It needs no lock.
func (s *presence) fresh(now instant) bool { return int64(now) < s.freshUntil.Load() }

// admits is fresh for a function, which is otherwise marked dirty once that is true again.
func (s *presence) admits(f *function) bool {
	if !s.fresh(s.m.now) {
		s.postponed.Set(f, f)
	}
	return s.fresh(s.m.now)
}

func (s *presence) reachable() bool {
	_, err := s.member.Err()
	return err == nil
}

// outage returns why the backend has been out of reach for so long that callers should be told, or nil.
func (s *presence) outage() error {
	if since, err := s.member.Err(); err == nil || s.m.now < since+health.OutagePatience {
		return nil
	}
	return errors.New(s.err().Error()) // as text, since it may wrap the error of a context that is not the caller's
}

func (s *presence) err() error {
	_, err := s.member.Err()
	if r := s.m.replicas; r != nil {
		err = errors.Join(err, r.homes.err)
	}
	return errors.Join(err, s.watchErr)
}

func (s *presence) details() format.Heartbeat {
	cfg := &s.m.cfg
	details := format.Heartbeat{HeartbeatTimeout: cfg.HeartbeatTimeout, MaxFunctionTimeout: cfg.MaxFunctionTimeout, Handover: cfg.Handover, Closing: s.m.closed}
	if s.m.replicas != nil {
		s.m.replicas.describe(&details)
	}
	return details
}

// heartbeat returns the next one to send.
func (s *presence) heartbeat() backend.Heartbeat {
	details := s.details()
	details.Waited = s.m.leftovers.view.Waits(s.m.now)
	return backend.Heartbeat{Scope: s.m.cfg.Scope, Instance: s.member.ID(), Beat: s.member.NextBeat(), Details: details.Encode()}
}

// join stores the first heartbeat, and waits for a complete view of the scope.
func (s *presence) join(ctx context.Context) error {
	m := s.m
	m.lock()
	began, first := m.now, s.heartbeat()
	m.mu.Unlock()
	if err := m.cfg.Backend.CreateHeartbeat(ctx, first); err != nil {
		return fmt.Errorf("creating a heartbeat: %w", errors.Join(err, ctx.Err()))
	}
	m.wg.Go(s.keepWatching)
	synced := func() bool { _, synced := m.leftovers.view.Watch(); return synced }
	m.await(ctx, func() bool { return synced() || s.watchErr != nil })

	m.lock()
	if !synced() {
		defer m.mu.Unlock()
		return fmt.Errorf("watching scope %q: %w", m.cfg.Scope, errors.Join(s.watchErr, ctx.Err()))
	}
	next := s.beaten(began, nil)
	m.unlock()
	m.wg.Go(func() { s.keepBeating(next) })
	// A slow join leaves less time than a renewal may take. That wait belongs here, not in a warm request.
	m.await(ctx, func() bool { return !s.member.Joined() || s.fresh(m.now+s.member.Interval()) })
	return nil
}

func (s *presence) beatNow() {
	select {
	case s.nudge <- struct{}{}:
	default:
	}
}

func (s *presence) keepBeating(next instant) {
	defer close(s.beatingDone)
	for {
		select {
		case <-s.beating.Done():
			return
		case <-s.nudge:
		case <-time.After(next - s.m.clock()):
		}
		next = s.beat()
	}
}

// beat renews the heartbeat, or makes one for a new id, and returns when the next is due.
func (s *presence) beat() instant {
	m := s.m
	m.lock()
	began, joined, closed, heartbeat := m.now, s.member.Joined(), m.closed, s.heartbeat()
	m.mu.Unlock()
	interval, send := s.member.Interval(), m.cfg.Backend.RenewHeartbeat
	if !joined && closed {
		return began + interval
	} else if !joined {
		send = m.cfg.Backend.CreateHeartbeat
	}
	ctx, cancel := context.WithTimeout(s.beating, interval)
	err := send(ctx, heartbeat)
	cancel()

	m.lock()
	defer m.unlock()
	switch {
	case s.beating.Err() != nil:
		return began + interval
	case heartbeat.Instance != s.member.ID(): // the watch brought the news first
		return m.now
	case joined && err != nil && writer.Answered(err):
		s.expelled()
		return m.now
	}
	return s.beaten(began, err)
}

func (s *presence) beaten(began instant, err error) (next instant) {
	m, joined := s.m, s.member.Joined()
	next = s.member.Beaten(m.now, began, err)
	s.freshUntil.Store(int64(s.member.FreshUntil()))
	for _, f := range slices.Collect(s.postponed.Values()) {
		s.postponed.Delete(f)
		f.task.MarkDirty()
	}
	switch {
	case err != nil:
		m.report.warn("the heartbeat is failing", "", "error", err)
	case joined:
		s.checkEcho()
	default:
		m.report.log(slog.LevelInfo, "joined", "scope", m.cfg.Scope, "instance", s.member.ID())
		s.markPools()
	}
	return next
}

// expelled drops the pods of an instance that was taken for dead, and takes a new id.
func (s *presence) expelled() {
	s.m.report.warn("this instance was taken for dead; dropping its pods", "", "instance", s.member.ID(), "pods", s.m.fleet.remaining())
	s.member.Expel()
	s.freshUntil.Store(0)
	s.m.leftovers.abandon()
	s.markPools()
	s.beatNow()
}

// markPools follows a change in whether pools may start pods.
func (s *presence) markPools() {
	for _, p := range s.m.pools {
		p.task.MarkDirty()
	}
}

// call makes the call about a peer's heartbeat that a step asks for.
func (s *presence) call(step scope.Step) {
	m, call, heartbeat := s.m, s.m.cfg.Backend.MarkDead, step.MarkDead
	if heartbeat == nil {
		call, heartbeat = m.cfg.Backend.DeleteHeartbeat, step.DeleteHeartbeat
	}
	heartbeat.Scope = m.cfg.Scope
	s.calls++
	m.wg.Go(func() {
		ctx, cancel := context.WithTimeout(m.ctx, s.member.Interval())
		defer cancel()
		err := call(ctx, *heartbeat)
		m.lock()
		defer m.unlock()
		if s.calls--; m.leftovers.view.Called(m.now, step, err) {
			m.report.log(slog.LevelInfo, "cleaning up after an old instance", "instance", heartbeat.Instance)
			m.replicas.review()
		}
	})
}
