package poolmgr

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/podlife"
)

var errLookupLimit = invalid("Function.Concurrency", "is limited, by the function, its Mode or its environment; use Acquire, since Lookup cannot count requests")

func (m *manager) Acquire(ctx context.Context, fn Function) (*Lease, error) {
	if m.replicas != nil {
		return m.replicas.callers.acquire(ctx, &fn)
	}
	p, now, err := m.get(ctx, &fn, leasing)
	if err != nil {
		return nil, err
	}
	return &Lease{manager: m, pod: p, began: now, alarm: p.alarm.Load()}, nil
}

func (m *manager) Lookup(ctx context.Context, fn Function) (string, error) {
	if m.replicas != nil {
		return m.replicas.callers.lookup(ctx, &fn)
	}
	p, _, err := m.get(ctx, &fn, lookingUp)
	if err != nil {
		return "", err
	}
	return p.info.Address, nil
}

func (m *manager) Load(ctx context.Context, fn Function) error {
	if _, err := m.peek(ctx, &fn); err != nil {
		return functionError(fn.key(), err)
	}
	return nil
}

// peek waits until the function has a pod that serves it, and returns its name.
func (m *manager) peek(ctx context.Context, fn *Function) (string, error) {
	if m.replicas != nil {
		return m.replicas.callers.peek(ctx, fn)
	}
	p, err := m.wait(ctx, fn, peeking)
	if err != nil {
		return "", err
	}
	return p.info.Name, nil
}

// get returns a pod for a request, and when it got it. A warm request takes its function's lock
// alone. It needs no validation, since the function is known with these very limits.
func (m *manager) get(ctx context.Context, fn *Function, use use) (*pod, instant, error) {
	if f, now := m.cache.find(fn.key()), m.clock(); f != nil && m.presence.fresh(now) && ctx != nil && ctx.Err() == nil {
		if p := f.takeWarm(fn, use == lookingUp, now); p != nil {
			return p, now, nil
		}
	}
	p, err := m.wait(ctx, fn, use)
	if err != nil {
		return nil, 0, functionError(fn.key(), err)
	}
	return p, m.clock(), nil
}

// wait queues a call, for reconcileFunction to answer.
func (m *manager) wait(ctx context.Context, fn *Function, use use) (*pod, error) {
	if err := checkCall(ctx, fn); err != nil {
		return nil, err
	}
	w := &waiter{ctx: ctx, use: use, existingOnly: fn.ExistingOnly, answered: make(chan struct{})}
	m.lock()
	if deadline, ok := ctx.Deadline(); ok {
		w.deadline = m.now + min(time.Until(deadline), time.Hour)
	}
	f, err := m.admit(fn, use == lookingUp)
	if err == nil {
		err = f.enqueue(w)
	}
	if m.unlock(); err != nil {
		return nil, err
	}
	select {
	case <-w.answered:
		return w.pod, w.err
	case <-ctx.Done():
	}

	m.lock()
	defer m.unlock()
	if w.place.Queued() {
		f.giveUp(w, m.explain(f, ctx.Err()))
	}
	return w.pod, w.err
}

func checkCall(ctx context.Context, fn *Function) error {
	if ctx == nil {
		return errNilContext
	}
	return cmp.Or(ctx.Err(), fn.validate())
}

// poolFor returns the pool of a call's environment.
func (m *manager) poolFor(fn *Function, lookup bool) (*pool, error) {
	if _, labels := m.cfg.Backend.(backend.Labeler); fn.Labels != "" && !labels {
		return nil, invalid("Function.Labels", "is set, but Config.Backend, a %T, does not implement backend.Labeler", m.cfg.Backend)
	}
	p, err := m.pool(fn.Environment)
	if err == nil && lookup && fn.limits().within(p.env).concurrency != 0 {
		return nil, errLookupLimit
	}
	return p, err
}

// admit returns a valid Function's function, and makes the call's limits its own.
func (m *manager) admit(fn *Function, lookup bool) (*function, error) {
	p, err := m.poolFor(fn, lookup)
	if err != nil {
		return nil, err
	}
	return m.admitTo(p, fn)
}

func (m *manager) admitTo(p *pool, fn *Function) (*function, error) {
	f := m.cache.get(p, fn.key())
	if running := f.asked.mode; fn.Mode != running && f.inUse() {
		if f.called || running == Stateful || m.replicas != nil {
			return nil, wrongMode(fn.Mode, running)
		}
		m.fleet.drainAll(f.reset(), ReasonOutdated) // adopted from a host that ran it another way
	}
	f.configure(fn, true)
	return f, nil
}

func wrongMode(asked, running Mode) error {
	return invalid("Function.Mode", "is %v, but the function is running as %v; Evict it or use a new version", asked, running)
}

// explain tells a caller who gives up what it was waiting for.
func (m *manager) explain(f *function, ended error) error {
	what, leases := "a pod", f.stats(m.now).Leases
	switch other, wait := m.leftovers.session(f); {
	case !m.presence.fresh(m.now):
		what = "this instance's heartbeat"
	case wait:
		what = "instance " + other.Status.Record.Owner + " to hand over its pod"
	case f.loading.Len() > 0:
		what = "the function to load"
	case f.tenancy.waits():
		what = "room under its tenant's quota (Config.Quota)"
	case f.claim.Pods > 0 && f.pool.share.want.Pods() > 0:
		what = "room under Config.MaxPods or Environment.MaxPods"
	case f.claim.Pods == 0 && leases > 0:
		what = fmt.Sprintf("one of %d held leases to end, on %d pods of Function.MaxPods %d", leases, f.counted, f.limits.maxPods)
	case f.counted >= f.limits.maxPods && f.counts[podlife.Draining] > 0:
		what = fmt.Sprintf("a pod that was looked up to drain, at Function.MaxPods %d", f.limits.maxPods)
	}
	pods := f.pool.templates.current.cause(m.now)
	if f.claim.Pods > 0 {
		pods = f.pool.templates.current.delay(m.now)
	}
	return withTrouble(fmt.Errorf("waiting for %s: %w", what, ended), pods, f.health.Err(m.now), m.presence.err())
}

// withTrouble adds causes as text only: a caller that ran out of time must not match another sentinel.
func withTrouble(err error, causes ...error) error {
	if cause := errors.Join(causes...); cause != nil {
		err = fmt.Errorf("%w (latest trouble: %v)", err, cause)
	}
	return err
}

// release ends a lease that something waits on, or whose pod is bad.
func (m *manager) release(l *Lease, discard bool) {
	m.lock()
	defer m.unlock()
	p := l.pod
	switch {
	case !p.function.release(l, discard):
		return
	case discard:
		m.fleet.discard(p)
	case p.Slot().Spent():
		m.fleet.drain(p, ReasonUsed)
	}
	m.offerFirst(p)
}

// offerFirst shows the caps a pod whose lease has ended, so that a function that has none comes
// before this one's own waiters.
func (m *manager) offerFirst(p *pod) {
	m.reconcilePod(p)
	for p.life.State() == podlife.Serving && m.reconcileRoom() {
	}
}

func (m *manager) Touch(fn Function, address string) bool {
	if m.replicas != nil {
		now := m.clock()
		return m.presence.fresh(now) && m.replicas.callers.touch(&fn, address, now)
	}
	f, now := m.cache.find(fn.key()), m.clock()
	return f != nil && m.presence.fresh(now) && f.touch(address, now)
}
