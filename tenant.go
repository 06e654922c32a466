package poolmgr

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/poolmgr/poolmgr/internal/agenda"
	"github.com/poolmgr/poolmgr/internal/quota"
	"github.com/poolmgr/poolmgr/internal/shrink"
)

// A Quota limits one tenant, in all environments together: in this instance, or with
// [Config.Peers] in all. The zero value limits nothing.
type Quota struct {
	// MaxPods caps the tenant's pods, from claim to deletion. At the cap, and when it is lowered,
	// the tenant's own idle pods make room, but never a Stateful one. Zero means no cap.
	MaxPods int
	// MaxWaiters bounds the tenant's callers that wait for a pod. Further ones get [ErrQuota] at
	// once. Zero means no bound but the Config's.
	MaxWaiters int
	// FailFast has callers get [ErrQuota] at once where they would wait for room under MaxPods.
	FailFast bool
}

const (
	// quotaLasts is how long an answer of Config.Quota is good for a new pod.
	quotaLasts = time.Second
	// quotaPatience bounds one call of it.
	quotaPatience = 5 * time.Second
)

// A tenant has functions in the cache. It is one more cap, whose limit it gets from the host.
type tenant struct {
	*shared
	name      string
	task      agenda.Task[*tenant]
	functions shrink.Map[*function, *function]
	cap       *quota.Cap
	account   *quota.Account
	waiters   int
	queues    int // the functions that have those

	quota      Quota
	known      bool    // the host has given one
	err        error   // of the latest call
	answeredAt instant // or zero
	asking     bool
	postponed  shrink.Map[*function, *function] // those that wait for the next answer
}

func newTenant(s *shared, r *room, name string) *tenant {
	t := &tenant{shared: s, name: name, cap: r.quota.NewCap(quota.Floor)}
	t.account = r.quota.NewAccount(t.cap)
	s.tenantAgenda.Enrol(&t.task, t)
	return t
}

// fresh reports whether the quota is new enough to act on. If not, the function is marked dirty once it is.
func (t *tenant) fresh(f *function) bool {
	if t.answeredAt != 0 && t.now < t.answeredAt+quotaLasts {
		return true
	}
	t.postponed.Set(f, f)
	t.task.MarkDirty()
	return false
}

// due reports whether to ask the host for the quota now: for a function that waits, and now and
// then while there are pods to shed. If so, answered must follow.
func (t *tenant) due() bool {
	switch due := t.answeredAt + t.cfg.ReapInterval; {
	case t.asking, t.cfg.Quota == nil, t.postponed.Len()+t.cap.Used() == 0:
	case t.postponed.Len() == 0 && t.answeredAt != 0 && t.now < due:
		t.task.MarkDirtyAt(due)
	default:
		t.asking = true
		return true
	}
	return false
}

// ask calls the host. It must be called without a lock.
func (t *tenant) ask(ctx context.Context) (Quota, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, quotaPatience, fmt.Errorf("it took longer than %v", quotaPatience))
	defer cancel()
	q, err := shield(ctx, "Config.Quota", func() (Quota, error) { return t.cfg.Quota(ctx, t.name) })
	return q, cmp.Or(err, notNegative("Quota.MaxPods", q.MaxPods), notNegative("Quota.MaxWaiters", q.MaxWaiters))
}

// answered takes in the host's answer. After an error, the quota stays as it was.
func (t *tenant) answered(q Quota, err error) {
	t.asking, t.answeredAt, t.err = false, t.now, err
	t.task.MarkDirty()
	affected := &t.postponed
	if t.known = t.known || err == nil; err != nil {
		t.report.warn("a tenant's quota is not to be had", "", "tenant", t.name, "error", err)
	} else if q != t.quota {
		t.quota, affected = q, &t.functions
		t.cap.SetLimit(cmp.Or(q.MaxPods, quota.NoLimit))
		t.cap.SetImpatient(q.FailFast)
		t.account.Shed()
	}
	for _, f := range slices.Collect(affected.Values()) {
		t.postponed.Delete(f)
		f.task.MarkDirty()
	}
}

// countWaiters takes in a change in the number of one function's waiters.
func (t *tenant) countWaiters(was, is int) {
	t.waiters += is - was
	t.queues += min(is, 1) - min(was, 1)
}
