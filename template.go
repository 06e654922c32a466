package poolmgr

import (
	"cmp"
	"errors"
	"slices"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/health"
	"github.com/poolmgr/poolmgr/internal/plan"
	"github.com/poolmgr/poolmgr/internal/ranked"
)

// A template is one version of an environment's pods: those that are still generic, and how they
// have fared. Its pool owns it. A nil one has no pods.
type template struct {
	value                   any
	fingerprint             string
	starting, blocked, warm ranked.Heap[*pod] // oldest first, after any that are reserved
	reserving               int               // warm pods that are reserved, or about to be
	doubtful                int               // failed creates that may have happened, and are not yet undone
	health                  health.Template
	waitsFor                string // what the backend last said that a pod of the scope's may be waiting for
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

// cause returns why pods are not starting, or nil. What blocks one now comes before what befell another.
func (t *template) cause(now instant) error {
	if p := t.blocked.First(); p != nil {
		return p.obstacle()
	}
	return t.health.Problem(now)
}

// sawPod takes in a report on any instance's pod.
func (t *template) sawPod(s backend.Status) {
	if s.Record.Function == "" && s.Record.Fingerprint == t.fingerprint && (s.Phase == backend.Ready || s.Phase < backend.Ready && s.Reason != "") {
		t.waitsFor = s.Reason
	}
}

// delay is cause, or else what may be keeping pods from starting, or nil.
func (t *template) delay(now instant) error {
	if err := t.cause(now); err != nil || t.waitsFor == "" {
		return err
	}
	return errors.New("a pod has not started: " + t.waitsFor)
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
		Troubled: t.blocked.Len() > 0 || t.health.Troubled(now), Flawed: t.health.Flawed(now),
		Allowance: allowance - t.starting.Len() - t.doubtful,
	}, until
}
