package poolmgr

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/poolmgr/poolmgr/internal/health"
	"github.com/poolmgr/poolmgr/internal/plan"
	"github.com/poolmgr/poolmgr/internal/ranked"
)

// A template is one version of an environment's pods: those that are still generic, and how they
// have fared. Its pool owns it. A nil one has no pods.
type template struct {
	value                   any
	fingerprint             string
	starting, blocked, warm ranked.Heap[*pod] // oldest first
	doubtful                int               // failed creates that may have happened, and are not yet undone
	health                  health.Template
}

// pods returns the generic pods, the least ready first.
func (t *template) pods() (pods []*pod) {
	if t == nil {
		return nil
	}
	for _, list := range []*ranked.Heap[*pod]{&t.blocked, &t.starting, &t.warm} {
		pods = append(pods, slices.SortedFunc(list.All(), func(a, b *pod) int { return cmp.Compare(b.place.Rank(), a.place.Rank()) })...)
	}
	return pods
}

// leastReady returns the generic pod that is the least loss, or nil.
func (t *template) leastReady() *pod {
	return cmp.Or(t.blocked.Late(), t.starting.Late(), t.warm.Late())
}

// cause returns why pods are not starting, or nil.
func (t *template) cause(now instant) error {
	if err := t.health.Problem(now); err != nil || t.blocked.Len() == 0 {
		return err
	}
	return t.blocked.First().obstacle()
}

// failing reports whether the cause is more than one mishap.
func (t *template) failing(now instant) bool { return t.blocked.Len() > 0 || t.health.Failing(now) }

// lastsAt returns when callers should be told of a template that is failing.
func (t *template) lastsAt() instant {
	if p := t.blocked.First(); p != nil {
		return p.life.Since() + health.Patience
	}
	return t.health.LastsAt()
}

// stock describes the template, and says when a pause ends.
func (t *template) stock(now instant) (plan.Stock, instant) {
	if t == nil {
		return plan.Stock{}, 0
	}
	allowance, until := t.health.Allowance(now)
	return plan.Stock{
		Starting: t.starting.Len(), Blocked: t.blocked.Len(), Warm: t.warm.Len(),
		Troubled: t.blocked.Len() > 0 || t.health.Problem(now) != nil, Flawed: t.health.Flawed(now),
		Allowance: allowance - t.starting.Len() - t.doubtful,
	}, until
}

// The rest of this file is what a pool learns about its templates from their pods.

// failed backs off the template of a pod that did not get through a stage.
func (p *pool) failed(failure *pod, stage health.Stage, err error) {
	t, current := failure.template, p.templates[plan.Current]
	fallback := t == current && p.templates[plan.Previous] != nil
	t.health.Failed(p.now, health.Failure{Stage: stage, Born: failure.life.Born(), Err: err, Fallback: fallback}, p.random)
	if t == p.templates[plan.Previous] && stage != health.Creating {
		current.health.EndPause() // the old template is no better
	}
	if t.health.Refused(p.now) && p.now < p.guessedAt+guessLasts {
		p.room.guessFull(0) // it is fuller than was thought
	}
	p.report.warn("a pod did not start", p.env.Name, "error", err)
	p.task.markDirty()
}

// passed notes that a pod got through a stage.
func (p *pool) passed(success *pod, stage health.Stage) {
	success.template.health.Passed(p.now, stage)
	if stage == health.Creating {
		p.guesses.Count, p.guesses.Until = 0, 0
	}
	p.task.markDirty()
}

// doubt notes a load that failed through the pod's fault. It matters only where the pool has a
// choice of templates. Told says that the function's callers were refused for it.
func (p *pool) doubt(failure *pod, err error, told bool) {
	t, current, previous := failure.template, p.templates[plan.Current], p.templates[plan.Previous]
	switch proven := t.health.Reached(health.Loading); {
	case t == current && previous != nil && !proven:
		p.failed(failure, health.Loading, fmt.Errorf("pod %s: %w", failure.info.Name, err))
	case t == previous && (told || !proven):
		current.health.Retry() // the old template is no better
	}
}

// backendRecovered ends any back-off that was the backend's fault.
func (p *pool) backendRecovered() {
	for _, t := range p.templates {
		if t != nil {
			t.health.Passed(p.now, health.Creating)
		}
	}
	p.task.markDirty()
}

// startOverdue looks at a starting pod, and reports whether it has had its time. During a roll,
// one that is merely slow has the previous template fill in.
func (p *pool) startOverdue(starting *pod) bool {
	name, since, t := starting.info.Name, starting.life.Since(), starting.template
	if p.now >= since+p.env.StartTimeout {
		p.failed(starting, health.Starting, fmt.Errorf("pod %s was not ready within Environment.StartTimeout, %v", name, p.env.StartTimeout))
		return true
	}
	starting.task.markDirtyAt(since + p.env.StartTimeout)
	if t == p.templates[plan.Current] && p.templates[plan.Previous] != nil && t.health.Problem(p.now) == nil {
		if slow := t.health.SlowAfter(p.size.StartTime()); p.now < since+slow {
			starting.task.markDirtyAt(since + slow)
		} else {
			p.failed(starting, health.Starting, fmt.Errorf("pod %s is not ready after %v", name, slow))
		}
	}
	return false
}
