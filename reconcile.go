package poolmgr

import (
	"fmt"
	"time"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/agenda"
	"github.com/poolmgr/poolmgr/internal/claim"
	"github.com/poolmgr/poolmgr/internal/podlife"
	"github.com/poolmgr/poolmgr/internal/scope"
)

// reconcile compares what is with what should be, for all that is dirty and nothing else, and
// starts the work in between. Each step may make more dirty. The order lets each layer finish
// before the next acts on it, so that no pod is started or evicted for a need that has passed.
func (m *manager) reconcile() {
	for m.ctx.Err() == nil {
		if m.replicas.step() || m.nodes.step() {
			continue
		} else if p := m.podAgenda.Next(); p != nil {
			m.reconcilePod(p)
		} else if f := m.functionAgenda.Next(); f != nil {
			m.reconcileFunction(f)
		} else if t := m.tenantAgenda.Next(); t != nil {
			m.reconcileTenant(t)
		} else if step, ok := m.leftovers.view.Next(m.now); ok {
			m.leftovers.take(step)
		} else if p := m.poolAgenda.Next(); p != nil {
			m.reconcilePool(p)
		} else if h := m.holds.agenda.Next(); h != nil {
			m.holds.review(h)
		} else if !m.reconcileRoom() {
			break
		}
	}
	if m.awaited != nil && m.awaited() {
		m.awaited = nil
		close(m.reached)
	}
	at := agenda.Earliest(m.podAgenda.Deadline(), m.functionAgenda.Deadline(), m.tenantAgenda.Deadline(), m.poolAgenda.Deadline(),
		m.holds.agenda.Deadline(), m.room.deadline(), m.leftovers.deadline(), m.replicas.deadline(), m.nodes.detector.Deadline())
	if at != 0 && agenda.Earliest(at, m.wakeAt) != m.wakeAt {
		m.wakeAt = at
		m.timer.Reset(at - m.now)
	}
}

// reconcilePod does what one pod's state and the time call for.
func (m *manager) reconcilePod(p *pod) {
	m.nodes.tend(p)
	p.loans.tend()
	defer p.loans.follow()
	switch p.life.State() {
	case podlife.Starting:
		if p.pool.templates.overdue(p) {
			m.fleet.drain(p, ReasonLost)
		}
	case podlife.Specializing:
		if p.reserved {
			m.fleet.keepRecord(p, backend.StateSpecializing)
		}
	case podlife.Serving:
		if reason := p.function.tend(p); reason != "" {
			m.fleet.drain(p, reason)
		} else {
			m.fleet.keepRecord(p, backend.StateServing)
		}
	case podlife.Draining:
		m.fleet.finishDraining(p, m.examine(p))
	case podlife.Deleting:
		m.fleet.watchDeletion(p)
	}
}

// reconcileFunction answers a function's waiters in order, and claims the pods that it lacks.
func (m *manager) reconcileFunction(f *function) {
	if p, reason := f.surplus(); p != nil {
		m.fleet.drain(p, reason)
		return
	}
	var more, roll claim.Demand
	switch wait, noPod := m.leftovers.elsewhere(f); {
	case wait || !m.presence.admits(f):
	case m.replicas != nil:
		more, roll = m.replicas.homes.serve(f, noPod)
	default:
		more, roll = f.serve(noPod)
	}
	f.settleBudget()
	more, roll = f.tenancy.limit(more, roll)
	f.pool.claim(f, more, roll)
	m.cache.file(f)
}

// reconcileTenant asks the host for a tenant's quota, if that is due.
func (m *manager) reconcileTenant(t *tenant) {
	if t.due() {
		m.wg.Go(func() {
			quota, err := t.ask(m.ctx)
			m.lock()
			defer m.unlock()
			t.answered(quota, err)
		})
	}
}

// reconcilePool hands out a pool's warm pods, gives up those that are not needed, reserves the next,
// and asks for room for those that are missing. It takes one step at a time, which leaves the pool dirty.
func (m *manager) reconcilePool(p *pool) {
	if f, warm, line := p.match(); f != nil {
		m.specialize(f, warm, line)
		return
	}
	if p.removed || !m.presence.member.Joined() {
		m.fleet.drainAll(p.templates.pods(), ReasonSurplus) // gifts that came too late
		if begging := p.removed && m.replicas != nil && m.replicas.gifts.ask(p); !begging && p.rest() {
			delete(m.pools, p.env.Name)
		}
		return
	}
	if pods, reason := p.surplus(); len(pods) > 0 {
		m.fleet.drainAll(pods, reason)
		return
	}
	if warm := p.nextToReserve(); warm != nil {
		m.fleet.reserve(warm)
		return
	}
	if f := p.nextSwap(); f != nil {
		f.beginSwap()
	}
	p.share.ask()
	if p.claims.Waiting()+p.claims.Pods(claim.Roll, claim.Swap) > 0 {
		p.task.MarkDirtyAt(m.now + time.Second) // an outage, or the room under a cap, changes unannounced
	}
	if functions, cause := p.hopeless(m.presence.outage()); cause != nil {
		for _, f := range functions {
			f.refuse(fmt.Errorf("%w: %w", ErrCannotStart, cause))
		}
	}
}

// reconcileRoom takes one step under the caps, and reports whether there was one: it starts or
// adopts a pod that has room, or gives one up to make some. Nothing else starts a pod.
func (m *manager) reconcileRoom() bool {
	step, ok := m.room.next(m.now, m.presence.reachable())
	if !ok {
		return false
	}
	if step.Offer != nil {
		if p := yield(step.Offer); p != nil {
			m.fleet.drain(p, ReasonCap)
		}
		return true
	}
	switch owner := step.Want.Owner.(type) {
	case *scope.Pod:
		m.leftovers.decide(owner)
	case *tenancy:
		if step.Denied {
			owner.deny()
		} else {
			owner.grant()
		}
	case *pool:
		if owner.removed {
			m.replicas.gifts.beg(owner)
		} else if t := owner.nextStart(); t != nil {
			m.fleet.start(owner, t, m.presence.member.ID(), m.nodes.detector.Placement())
		}
	}
	return true
}
