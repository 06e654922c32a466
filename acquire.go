package poolmgr

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/poolmgr/poolmgr/internal/podlife"
)

var errLookupLimit = invalid("Function.Concurrency", "is limited, by the function, its Mode or its environment; use Acquire, since Lookup cannot count requests")

func (m *manager) Acquire(ctx context.Context, fn Function) (*Lease, error) {
	p, now, err := m.get(ctx, &fn, false)
	if err != nil {
		return nil, err
	}
	return &Lease{manager: m, pod: p, began: now}, nil
}

func (m *manager) Lookup(ctx context.Context, fn Function) (string, error) {
	p, _, err := m.get(ctx, &fn, true)
	if err != nil {
		return "", err
	}
	return p.info.Address, nil
}

// get returns a pod for a request, and when it got it. A warm request takes its function's lock
// alone. It needs no validation, since the function is known with these very limits.
func (m *manager) get(ctx context.Context, fn *Function, lookup bool) (*pod, instant, error) {
	if f, now := m.cache.find(fn.key()), m.clock(); f != nil && m.presence.fresh(now) && ctx != nil && ctx.Err() == nil {
		if p := f.takeWarm(fn, lookup, now); p != nil {
			return p, now, nil
		}
	}
	p, err := m.wait(ctx, fn, lookup)
	if err != nil {
		return nil, 0, fn.key().wrap(err)
	}
	return p, m.clock(), nil
}

// wait queues a call, for reconcileFunction to answer.
func (m *manager) wait(ctx context.Context, fn *Function, lookup bool) (*pod, error) {
	if ctx == nil {
		return nil, errNilContext
	}
	if err := cmp.Or(ctx.Err(), fn.validate()); err != nil {
		return nil, err
	}
	w := &waiter{ctx: ctx, lookup: lookup, existingOnly: fn.ExistingOnly, answered: make(chan struct{})}
	m.lock()
	f, err := m.admit(fn, lookup)
	if err == nil {
		err = f.enqueue(w)
	}
	m.reconcile()
	m.mu.Unlock()
	if err != nil {
		return nil, err
	}
	select {
	case <-w.answered:
		return w.pod, w.err
	case <-ctx.Done():
	}

	m.lock()
	defer m.mu.Unlock()
	if w.place.Queued() {
		f.giveUp(w, m.explain(f, ctx.Err()))
		m.reconcile()
	}
	return w.pod, w.err
}

// admit returns a valid Function's function, and makes the call's limits its own.
func (m *manager) admit(fn *Function, lookup bool) (*function, error) {
	p, err := m.pool(fn.Environment)
	if err != nil {
		return nil, err
	}
	if lookup && fn.limits().within(p.env).concurrency != 0 {
		return nil, errLookupLimit
	}
	f := m.cache.get(p, fn.key())
	if running := f.asked.mode; fn.Mode != running && f.inUse() {
		if f.called || running == Stateful {
			return nil, invalid("Function.Mode", "is %v, but the function is running as %v; Evict it or use a new version", fn.Mode, running)
		}
		m.fleet.drainAll(f.reset(), ReasonOutdated) // adopted from a host that ran it another way
	}
	f.configure(fn, true)
	return f, nil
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
	case f.claim.Pods > 0 && f.pool.share.want.Pods() > 0:
		what = "room under Config.MaxPods or Environment.MaxPods"
	case f.claim.Pods == 0 && leases > 0:
		what = fmt.Sprintf("one of %d held leases to end, on %d pods of Function.MaxPods %d", leases, f.counted, f.limits.maxPods)
	case f.counted >= f.limits.maxPods && f.counts[podlife.Draining] > 0:
		what = fmt.Sprintf("a pod that was looked up to drain, at Function.MaxPods %d", f.limits.maxPods)
	}
	err := fmt.Errorf("waiting for %s: %w", what, ended)
	// The cause is text only: a caller that ran out of time must not match another sentinel.
	if cause := errors.Join(f.pool.templates.current.cause(m.now), f.health.Err(m.now), m.presence.err()); cause != nil {
		err = fmt.Errorf("%w (latest trouble: %v)", err, cause)
	}
	return err
}

// release ends a lease that something waits on, or whose pod is bad.
func (m *manager) release(l *Lease, discard bool) {
	m.lock()
	defer m.mu.Unlock()
	p := l.pod
	held, reason := p.function.release(l, discard)
	if !held {
		return
	}
	if discard {
		m.fleet.blame(p, nil)
	}
	if reason != "" {
		m.fleet.drain(p, reason)
	}
	// The caps see the pod first, so a function that has none comes before this one's own waiters.
	m.reconcilePod(p)
	for p.life.State() == podlife.Serving && m.reconcileRoom() {
	}
	m.reconcile()
}

func (m *manager) Touch(fn Function, address string) bool {
	f, now := m.cache.find(fn.key()), m.clock()
	return f != nil && m.presence.fresh(now) && f.touch(address, now)
}

func (m *manager) SetMinPods(fn Function, n int) error {
	if err := m.setFloor(&fn, n); err != nil {
		return fn.key().wrap(err)
	}
	return nil
}

func (m *manager) setFloor(fn *Function, n int) error {
	if err := cmp.Or(fn.validate(), notNegative("the number of pods", n)); err != nil {
		return err
	}
	if fn.Mode == Stateful && n > 0 {
		return invalid("Function.Mode", "is Stateful, where a floor would replace a lost pod with a blank one")
	}
	m.lock()
	defer m.mu.Unlock()
	p, err := m.pool(fn.Environment)
	if err != nil {
		return err
	}
	if most := fn.limits().within(p.env).maxPods; n > most {
		return invalid("the number of pods", "is %d, above Function.MaxPods, %d", n, most)
	}
	f, err := m.admit(fn, false)
	if err == nil && f.floor != n {
		f.review(n)
	}
	m.reconcile()
	return err
}

func (m *manager) Evict(name string, versions ...string) {
	m.lock()
	defer m.mu.Unlock()
	for _, f := range m.cache.named(name, versions) {
		m.fleet.drainAll(f.reset(), ReasonEvicted)
	}
	m.leftovers.view.Evict(name, versions)
	m.reconcile()
}
