package poolmgr

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/poolmgr/poolmgr/internal/identity"
	"github.com/poolmgr/poolmgr/internal/loan"
	"github.com/poolmgr/poolmgr/internal/ranked"
	"github.com/poolmgr/poolmgr/internal/shard"
)

// callers serves the host's calls with Config.Peers. A call that finds a standing loan takes its
// client's lock alone. Any other asks the function's home.
type callers struct {
	*replicas
	borrowings
	clients sync.Map // from a key's parts to *client; read with no lock
	byName  identity.Index[*client]
	// Those that are kept only for their Spec, and until when. Those that have been served are
	// apart, so that a flood of other names cannot push them out.
	dormant   map[bool]*simplelru.LRU[*client, instant]
	remember  time.Duration
	capacity  int
	waiting   int       // clients that have a call
	postponed []*caller // until the heartbeat is fresh
}

// A caller is a call that waits for a loan.
type caller struct {
	ctx          context.Context
	client       *client
	terms        *loan.Function
	use          use
	existingOnly bool
	ask          *loan.Loan // nil while it is postponed
	place        ranked.Item[*caller]
	answered     chan struct{} // closed when loan or err is set
	loan         *borrowed
	err          error
}

func newCallers(r *replicas) *callers {
	cs := &callers{replicas: r, borrowings: borrowings{bad: newLRU[string, *EndError](badPods)}, capacity: recentFunctions, remember: max(recentFor, r.m.cfg.IdleTimeout)}
	if policy := r.m.cfg.KeepAlive; policy != nil {
		cs.capacity, cs.remember = cs.capacity+policy.capacity(), max(cs.remember, historiesFor)
	}
	cs.dormant = map[bool]*simplelru.LRU[*client, instant]{false: newLRU[*client, instant](cs.capacity), true: newLRU[*client, instant](cs.capacity)}
	return cs
}

func (cs *callers) acquire(ctx context.Context, fn *Function) (*Lease, error) {
	b, now, err := cs.get(ctx, fn, leasing)
	if err != nil {
		return nil, err
	}
	return &Lease{manager: cs.m, loan: b, began: now, alarm: b.alarm.Load()}, nil
}

func (cs *callers) lookup(ctx context.Context, fn *Function) (string, error) {
	b, _, err := cs.get(ctx, fn, lookingUp)
	if err != nil {
		return "", err
	}
	return b.info.Address, nil
}

func (cs *callers) peek(ctx context.Context, fn *Function) (pod string, err error) {
	if _, err = cs.wait(ctx, fn, peeking); errors.Is(err, errPeeked) {
		return err.Error(), nil
	}
	return "", err
}

// get returns a loan for a request, with the lease taken, and when it got it.
func (cs *callers) get(ctx context.Context, fn *Function, use use) (*borrowed, instant, error) {
	m := cs.m
	if c, now := cs.find(fn.key()), m.clock(); c != nil && m.presence.fresh(now) && ctx != nil && ctx.Err() == nil {
		if b := c.takeWarm(fn, use == lookingUp, now); b != nil {
			return b, now, nil
		}
	}
	b, err := cs.wait(ctx, fn, use)
	if err != nil {
		return nil, 0, functionError(fn.key(), err)
	}
	return b, m.clock(), nil
}

func (c *client) takeWarm(fn *Function, lookup bool, now instant) *borrowed {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.standing == nil || c.asked != fn.limits() {
		return nil
	}
	c.spec = fn.Spec
	return c.standing.take(lookup, now)
}

func (cs *callers) touch(fn *Function, address string, now instant) bool {
	c := cs.find(fn.key())
	if c == nil {
		return false
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.standing != nil && c.standing.info.Address == address && c.standing.take(true, now) != nil
}

func (cs *callers) wait(ctx context.Context, fn *Function, use use) (*borrowed, error) {
	if err := checkCall(ctx, fn); err != nil {
		return nil, err
	}
	m, w := cs.m, &caller{ctx: ctx, use: use, existingOnly: fn.ExistingOnly, answered: make(chan struct{})}
	m.lock()
	c, err := cs.admit(fn, use == lookingUp)
	if err == nil {
		err = cs.enqueue(c, w)
		cs.file(c)
	}
	if m.unlock(); err != nil {
		return nil, err
	}
	select {
	case <-w.answered:
		return w.loan, w.err
	case <-ctx.Done():
	}
	m.lock()
	defer m.unlock()
	if w.place.Queued() {
		cs.answer(w, nil, cs.explain(w))
	}
	return w.loan, w.err
}

func (cs *callers) enqueue(c *client, w *caller) error {
	most := cs.m.cfg.MaxWaiters
	if n := c.waiters.Len(); n >= most {
		return fmt.Errorf("%w: %d callers are waiting for the function (Config.MaxWaiters)", ErrOverloaded, n)
	}
	if _, answering := cs.node.Borrower.Home(shard.For(c.key)); !answering && cs.waiting >= most && c.waiters.Len() == 0 {
		return fmt.Errorf("%w: %d functions are waiting, and this one's home does not answer (Config.MaxWaiters)", ErrOverloaded, cs.waiting)
	}
	w.client, w.terms, w.place.Value = c, c.terms, w
	c.mu.Lock()
	if c.waiters.Append(&w.place); c.waiters.Len() == 1 {
		cs.waiting++
	}
	c.mu.Unlock()
	cs.ask(w)
	return nil
}

// ask gives a caller the standing loan if there is one, and else asks its home.
func (cs *callers) ask(w *caller) {
	switch c := w.client; {
	case !cs.m.presence.fresh(cs.m.now):
		w.ask, cs.postponed = nil, append(cs.postponed, w)
	case c.standing != nil && w.terms == c.terms && w.use != peeking:
		cs.answer(w, c.standing, nil)
	default:
		request := loan.Message{Function: w.terms, ExistingOnly: w.existingOnly, Peek: w.use == peeking}
		if deadline, ok := w.ctx.Deadline(); ok {
			request.Patience = min(max(time.Until(deadline), 1), time.Hour)
		}
		w.ask = cs.node.Borrower.Ask(w, request)
	}
}

// answer ends a wait, with a lease on a loan or with an error.
func (cs *callers) answer(w *caller, b *borrowed, err error) {
	c := w.client
	if w.ask != nil && w.ask.Pod == nil {
		cs.node.Borrower.Return(w.ask, unused)
	}
	c.mu.Lock()
	if w.place.Remove(); c.waiters.Len() == 0 {
		cs.waiting--
	}
	if w.err = err; b != nil {
		w.loan = b.take(w.use == lookingUp, cs.m.now)
	}
	c.mu.Unlock()
	close(w.answered)
	cs.file(c)
}

// explain tells a caller who gives up what it was waiting for.
func (cs *callers) explain(w *caller) error {
	m := cs.m
	holder, answering := cs.node.Borrower.Home(shard.For(w.client.key))
	if f := m.cache.find(w.client.key); f != nil && w.ask != nil && (w.ask.Own() || answering && holder == cs.node.Self()) {
		return m.explain(f, w.ctx.Err())
	}
	what := "the function's shard to move"
	if !m.presence.fresh(m.now) {
		what = "this instance's heartbeat"
	} else if cs.roster.peers[holder] != nil {
		what = "a pod from the function's home, " + cs.roster.name(holder)
	}
	var pods error
	if pool := m.pools[w.client.Environment]; pool != nil {
		pods = pool.templates.current.delay(m.now)
	}
	return withTrouble(fmt.Errorf("waiting for %s: %w", what, w.ctx.Err()), pods, m.presence.err())
}

func (cs *callers) notice(n loan.Notice) {
	if n.Kind == loan.Finished {
		if call, ok := n.Call.(*eviction); ok {
			call.finished(errorOf(n.Failure))
		}
		return
	}
	switch owner := n.Loan.Owner.(type) {
	case *borrowed:
		cs.instructed(owner, n)
	case *caller:
		switch {
		case n.Kind == loan.Granted:
			cs.granted(owner, n.Loan, n.Peer)
		case !owner.place.Queued():
		case n.Kind == loan.Stranded:
			cs.answer(owner, nil, fmt.Errorf("%w: its home, %s, is alive but cannot be reached", ErrPodElsewhere, cs.roster.name(n.Peer)))
		case n.Kind == loan.Refused:
			cs.answer(owner, nil, owner.client.restore(errorOf(n.Failure)))
		}
	}
}

// refuse fails a function's waiting callers.
func (cs *callers) refuse(k key, err error) {
	if c := cs.find(k); c != nil {
		for _, w := range slices.Collect(c.waiters.All()) {
			cs.answer(w, nil, err)
		}
	}
}

// step does one thing that is due, and reports whether there was one.
func (cs *callers) step() bool {
	if cs.agenda.Ring(cs.m.now); len(cs.postponed) > 0 && cs.m.presence.fresh(cs.m.now) {
		for _, w := range cs.postponed {
			if w.place.Queued() {
				cs.ask(w)
			}
		}
		cs.postponed = nil
		return true
	}
	b := cs.agenda.Next()
	if b != nil {
		cs.tend(b)
	}
	return b != nil
}

func (cs *callers) tick() {
	now := cs.m.now
	for _, dormant := range cs.dormant {
		for c, until, ok := dormant.GetOldest(); ok && until <= now; c, until, ok = dormant.GetOldest() {
			cs.forget(c)
		}
	}
	cs.postponed = slices.DeleteFunc(cs.postponed, func(w *caller) bool { return !w.place.Queued() })
	if timeout := cs.m.cfg.MaxFunctionTimeout; cs.closedAt != 0 && now >= cs.closedAt+timeout {
		cs.loseAll(fmt.Sprintf("it still had leases %v after Close (Config.MaxFunctionTimeout)", timeout))
	}
}
