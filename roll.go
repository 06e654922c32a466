package poolmgr

import (
	"fmt"
	"slices"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/health"
	"github.com/poolmgr/poolmgr/internal/plan"
	"github.com/poolmgr/poolmgr/internal/podlife"
)

// templates is a pool's template, and during a roll the previous one, to fall back on. It learns
// from their pods how each is doing.
type templates struct {
	pool              *pool
	current, previous *template
}

func (ts *templates) of(side plan.Side) *template {
	if side == plan.Previous {
		return ts.previous
	}
	return ts.current
}

func (ts *templates) pods() []*pod { return slices.Concat(ts.current.pods(), ts.previous.pods()) }

// change begins a roll, and returns the generic pods that it leaves no use for.
func (ts *templates) change(value any, fingerprint string) []*pod {
	old, older := ts.current, ts.previous
	if older != nil && older.fingerprint == fingerprint {
		ts.current, older = older, nil // a roll back
	} else {
		ts.current = &template{value: value, fingerprint: fingerprint}
	}
	// Of the two that came before, the one that works is kept.
	if old.health.Reached(health.Starting) && !old.health.Flawed(ts.pool.now) && (older == nil || old.warm.Len() > 0) {
		old, older = older, old
	}
	ts.previous = older
	return old.pods()
}

// endRoll forgets the previous template once the current one has shown that it works.
func (ts *templates) endRoll(state *plan.Pool) {
	if ts.current.health.Reached(health.Loading) && state.Stocks[plan.Previous].Size() == 0 && !state.FallingBack() {
		ts.previous = nil
	}
}

// moved follows a pod from state to state.
func (ts *templates) moved(p *pod, from, to podlife.State) {
	if from == podlife.Warm && p.record.State == backend.StateReserved {
		p.template.reserving--
	}
	switch t := p.template; {
	case to == podlife.Gone && p.doubtful:
		t.doubtful--
	case to == podlife.Starting:
		t.starting.Append(&p.place)
	case to == podlife.Blocked:
		t.blocked.Append(&p.place)
	case to == podlife.Warm:
		t.warm.Append(&p.place)
		t.health.Passed(ts.pool.now, health.Starting)
	case to == podlife.Deleting && from == podlife.Blocked && p.status.Phase == backend.Blocked:
		ts.failed(p, health.Starting, p.obstacle()) // or the cause would go with the pod
	}
}

// created notes that the backend has taken a pod's create.
func (ts *templates) created(p *pod) {
	p.template.health.Passed(ts.pool.now, health.Creating)
	ts.pool.share.created(true)
	ts.pool.task.MarkDirty()
}

// mayExist notes a pod whose create has failed, but may have happened.
func (ts *templates) mayExist(p *pod) {
	p.doubtful = true
	p.template.doubtful++
}

// failed backs off the template of a pod that did not get through a stage.
func (ts *templates) failed(p *pod, stage health.Stage, err error) {
	pool, t := ts.pool, p.template
	t.health.Failed(pool.now, health.Failure{Stage: stage, Born: p.life.Born(), Err: err, Fallback: t == ts.current && ts.previous != nil}, pool.random)
	if t.health.Refused(pool.now) {
		pool.share.created(false)
	} else if t == ts.previous && stage != health.Creating {
		ts.current.health.EndPause() // the old template is no better
	}
	pool.report.warn("a pod did not start", pool.env.Name, "error", err)
	pool.task.MarkDirty()
}

// doubt notes a load that failed through the pod's fault. It matters only where there is a choice
// of templates. Told says that the function's callers were refused for it.
func (ts *templates) doubt(p *pod, err error, told bool) {
	switch proven := p.template.health.Reached(health.Loading); {
	case p.template == ts.current && ts.previous != nil && !proven:
		ts.failed(p, health.Loading, fmt.Errorf("pod %s: %w", p.info.Name, err))
	case p.template == ts.previous && (told || !proven):
		ts.current.health.Retry() // the old template is no better
	}
}

// backendRecovered ends any back-off that was the backend's fault.
func (ts *templates) backendRecovered() {
	if ts.current.health.Passed(ts.pool.now, health.Creating); ts.previous != nil {
		ts.previous.health.Passed(ts.pool.now, health.Creating)
	}
	ts.pool.task.MarkDirty()
}

// overdue looks at a starting pod, and reports whether it has had its time. During a roll, one
// that is merely slow has the previous template fill in.
func (ts *templates) overdue(p *pod) bool {
	now, since, timeout := ts.pool.now, p.life.Since(), ts.pool.env.StartTimeout
	if now >= since+timeout {
		err := fmt.Errorf("pod %s was not ready within Environment.StartTimeout, %v", p.info.Name, timeout)
		if p.status.Reason != "" {
			err = fmt.Errorf("%w: %s", err, p.status.Reason)
		}
		ts.failed(p, health.Starting, err)
		return true
	}
	p.task.MarkDirtyAt(since + timeout)
	if t := p.template; t == ts.current && ts.previous != nil && t.health.Problem(now) == nil {
		if slow := t.health.SlowAfter(ts.pool.size.StartTime()); now < since+slow {
			p.task.MarkDirtyAt(since + slow)
		} else {
			ts.failed(p, health.Starting, fmt.Errorf("pod %s is not ready after %v", p.info.Name, slow))
		}
	}
	return false
}
