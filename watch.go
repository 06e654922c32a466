package poolmgr

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/backoff"
)

var (
	errSilentWatch = errors.New("it has stopped showing this instance's own heartbeat")
	watchPauses    = backoff.Policy{First: 50 * time.Millisecond, Most: time.Second}
)

// keepWatching passes each report of the watch to its owner, and restarts the watch when it ends.
func (s *presence) keepWatching() {
	m, view := s.m, s.m.leftovers.view
	watcher := backend.Watcher{
		Pod:           handler(s, s.sawPod),
		PodGone:       handler(s, s.sawPodGo),
		Heartbeat:     handler(s, s.sawHeartbeat),
		HeartbeatGone: handler(s, s.sawHeartbeatGo),
		Synced:        func() { handler(s, s.sawAll)(struct{}{}) },
	}
	for failures := 1; ; failures++ {
		ctx, cancel := context.WithCancelCause(m.ctx)
		m.lock()
		view.Rewatch()
		s.stopWatch, s.watchBegan = cancel, m.now
		m.mu.Unlock()

		cancel(m.cfg.Backend.Watch(ctx, m.cfg.Scope, watcher))
		if m.ctx.Err() != nil {
			return
		}
		m.lock()
		if _, synced := view.Watch(); synced && m.now-s.watchBegan > time.Second {
			failures = 1
			s.beatNow() // to learn whether this is an outage
		}
		view.Rewatch()
		s.watchErr = fmt.Errorf("watch: %w", context.Cause(ctx))
		m.report.warn("the watch broke", "", "error", context.Cause(ctx))
		pause := watchPauses.Pause(failures, m.random)
		m.unlock()
		if !sleep(m.ctx, pause) {
			return
		}
	}
}

func handler[T any](s *presence, handle func(T)) func(T) {
	return func(report T) {
		s.m.lock()
		defer s.m.unlock()
		s.member.Heard(s.m.now)
		handle(report)
	}
}

// checkEcho restarts a watch that has gone silent without an error.
func (s *presence) checkEcho() {
	view, patience := s.m.leftovers.view, s.m.cfg.HeartbeatTimeout
	if _, synced := view.Watch(); !synced {
		patience = max(patience, 2*time.Minute) // a large scope takes long to list
	}
	if s.m.now-max(view.EchoedAt(), s.watchBegan) > patience {
		s.stopWatch(errSilentWatch)
	}
}

func (s *presence) sawPod(status backend.Status) {
	view, fleet := s.m.leftovers.view, s.m.fleet
	watch, _ := view.Watch()
	if !fleet.sawPod(status, watch) && view.SawPod(status) {
		fleet.claimAddress(status.Pod.Address, nil)
		view.Displace(status.Pod)
	}
	if pool := s.m.pools[status.Record.Environment]; pool != nil {
		pool.templates.current.sawPod(status)
	}
	s.m.replicas.sawPod(status)
	s.m.nodes.sawPod(status, watch)
	s.m.holds.sawPod(status, watch)
}

func (s *presence) sawPodGo(name string) {
	s.m.leftovers.view.PodGone(name)
	s.m.fleet.sawPodGo(name)
	s.m.room.stopped(name, s.m.now)
	s.m.replicas.sawPodGo(name)
	s.m.holds.drop(name)
	s.m.nodes.detector.Gone(name)
	s.m.timeouts.reset(name)
}

func (s *presence) sawHeartbeat(h backend.Heartbeat) {
	s.m.leftovers.view.SawHeartbeat(s.m.now, h)
	s.m.replicas.sawHeartbeat(h)
	if h.Dead && h.Instance == s.member.ID() && s.member.Joined() && s.beating.Err() == nil {
		s.expelled()
	}
}

func (s *presence) sawHeartbeatGo(id string) {
	s.m.leftovers.view.HeartbeatGone(id)
	s.m.replicas.review()
	if id == s.member.ID() {
		s.beatNow() // the answer settles it
	}
}

func (s *presence) sawAll(struct{}) {
	m := s.m
	s.watchErr = nil
	m.leftovers.view.Synced(m.now)
	watch, _ := m.leftovers.view.Watch()
	m.fleet.sawAll(watch)
	m.replicas.sawAll(watch)
	m.holds.sawAll(watch)
	m.nodes.detector.Synced(watch)
	m.timeouts.resetAll() // some of those pods may have gone unseen
	for _, p := range m.pools {
		p.templates.backendRecovered()
	}
}
