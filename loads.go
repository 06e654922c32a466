package poolmgr

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/loan"
	"github.com/poolmgr/poolmgr/internal/replica"
)

var errDeclined = errors.New("this instance cannot do that any more")

// loads has a Specializer run where the function's Spec is. The home picks the pod and a sponsor:
// an instance that has had a call for the function, which may be the home itself.
type loads struct {
	*replicas
	sent    map[order]*load                   // as a home
	running map[order]context.CancelCauseFunc // as a sponsor
}

type load struct {
	pod    *pod
	result chan loan.Message
}

func newLoads(r *replicas) *loads {
	return &loads{replicas: r, sent: map[order]*load{}, running: map[order]context.CancelCauseFunc{}}
}

// sponsor returns an instance that can load the function, if there is one: one with a waiting
// caller, or else with a floor, the latest that had a call, or one that is using its pods.
func (ls *loads) sponsor(f *function) string {
	lender := ls.node.Lender
	for w := range f.waiters.waiters.All() {
		if lender.Hears(w.borrower) {
			return w.borrower
		}
	}
	if id, _ := lender.Sponsor(f.key); lender.Hears(id) {
		return id
	}
	if lender.Hears(f.lastCaller) {
		return f.lastCaller
	}
	for p := range f.serving.All() {
		for e := range p.loans.all {
			if e.handing && e.entry.Standing && !e.entry.Presumed() && lender.Hears(e.entry.Borrower) {
				return e.entry.Borrower
			}
		}
	}
	return ""
}

// specializer returns what loads a function into a warm pod, or nil if the pod is not to be loaded now.
func (ls *loads) specializer(f *function, p *pod) Specializer {
	if ls.gifts.wants(f) {
		ls.gifts.give(f, p)
		return nil
	}
	s := ls.sponsored(f, p)
	if s == nil {
		f.task.MarkDirty()
	}
	return s
}

// sponsored returns a sponsor's Specializer for one of a function's pods, or nil if there is none.
func (ls *loads) sponsored(f *function, p *pod) Specializer {
	if sponsor := ls.sponsor(f); sponsor != "" {
		return sponsored{ls, sponsor, p}
	}
	return nil
}

type sponsored struct {
	*loads
	sponsor string
	pod     *pod
}

func (s sponsored) Specialize(ctx context.Context, _ backend.Pod, _ Function) error {
	_, err := s.order(ctx, loan.Message{Kind: loan.Load})
	return err
}

func (s sponsored) Redact(ctx context.Context, _ Function, output string) (string, error) {
	return s.order(ctx, loan.Message{Kind: loan.Redact, Text: output})
}

func (s sponsored) order(ctx context.Context, request loan.Message) (string, error) {
	m := s.m
	deadline, _ := ctx.Deadline()
	m.lock()
	o, l := s.newOrder(s.sponsor), &load{pod: s.pod, result: make(chan loan.Message, 1)}
	request.ID, request.Function, request.Pod, request.Patience = o.id, &loan.Function{Key: s.pod.function.key}, new(loan.Pod(s.pod.info)), max(time.Until(deadline), 0)
	s.sent[o] = l
	if s.node.Send(o.link(true), request); !s.node.Lender.Hears(s.sponsor) {
		s.abandon(l)
	}
	m.unlock()
	select {
	case answer := <-l.result:
		return answer.Text, errorOf(answer.Failure)
	case <-ctx.Done():
	}
	m.lock()
	defer m.unlock()
	delete(s.sent, o)
	s.node.Send(o.link(true), loan.Message{Kind: loan.Abort, ID: o.id})
	return "", context.Cause(ctx)
}

// abandon gives up a load whose outcome will not be known. That costs its pod, and is nobody's fault.
func (ls *loads) abandon(l *load) { ls.m.fleet.drain(l.pod, ReasonLoadFailed) }

// loaded takes in a sponsor's answer.
func (ls *loads) loaded(o order, answer loan.Message) {
	switch l := ls.sent[o]; {
	case l == nil:
	case answer.Declined:
		l.pod.function.declinedBy(o.peer)
		ls.abandon(l)
	default:
		delete(ls.sent, o)
		l.result <- answer
	}
}

// run calls the Specializer for a home.
func (ls *loads) run(o order, request loan.Message) {
	m, c := ls.m, ls.callers.find(request.Function.Key)
	pool, err := m.pool(request.Function.Environment)
	if c == nil || err != nil {
		ls.node.Send(o.link(false), loan.Message{Kind: loan.Loaded, ID: o.id, Declined: true})
		return
	}
	values, fn := c.sponsorship()
	ctx, cancel := context.WithCancelCause(values)
	ls.running[o] = cancel
	specializer := pool.env.Specializer
	m.wg.Go(func() {
		defer cancel(nil)
		defer context.AfterFunc(m.ctx, func() { cancel(errDeclined) })()
		timed, stop := context.WithTimeoutCause(ctx, request.Patience, tookTooLong(request.Patience.Round(time.Second)))
		defer stop()
		var text string
		var err error
		if request.Kind == loan.Redact {
			text, err = redact(timed, specializer, fn, request.Text)
		} else {
			err = callSpecializer(timed, specializer, backend.Pod(*request.Pod), fn)
		}
		m.lock()
		defer m.unlock()
		if delete(ls.running, o); request.Kind == loan.Load {
			c.loaded(err)
		}
		ls.node.Send(o.link(false), loan.Message{Kind: loan.Loaded, ID: o.id, Text: fmt.Sprintf("%.*s", maxErrorText, text), Failure: failureOf(err), Declined: errors.Is(err, errDeclined)})
	})
}

// cancel ends the Specializer calls that run for some homes.
func (ls *loads) cancel(which func(home string) bool) {
	for o, cancel := range ls.running {
		if which(o.peer) {
			cancel(errDeclined)
		}
	}
}

// broken ends the loads that were ordered on a stream.
func (ls *loads) broken(link replica.Link) {
	if !link.Lending {
		ls.cancel(func(home string) bool { return home == link.Peer })
		return
	}
	for o, l := range ls.sent {
		if o.peer == link.Peer {
			ls.abandon(l)
		}
	}
}

// tick gives up on sponsors that have gone silent, since callers elsewhere may be waiting.
func (ls *loads) tick() {
	for o, l := range ls.sent {
		if !ls.node.Lender.Hears(o.peer) {
			ls.abandon(l)
		}
	}
}
