package poolmgr

import (
	"cmp"
	"math"
	"time"

	"github.com/poolmgr/poolmgr/internal/backoff"
	"github.com/poolmgr/poolmgr/internal/health"
	"github.com/poolmgr/poolmgr/internal/plan"
	"github.com/poolmgr/poolmgr/internal/quota"
)

// This file is the caps. Package quota decides; a new kind of cap is one more in newAccount.

const (
	// guessLasts is how long the backend's limit is believed, and guessPatience how long callers
	// are kept waiting for it to pay.
	guessLasts, guessPatience = 10 * time.Second, 5 * time.Second
	// troubledDoubts is what a template whose pods do not start counts for, as a trial.
	troubledDoubts = 2
)

var guessPauses = backoff.Policy{First: 30 * time.Second, Most: 10 * time.Minute}

// room holds the caps that all environments share.
type room struct {
	quota    quota.Quota
	instance *quota.Cap
	// backend is a guess. A backend that refuses a create may be full, as under a namespace's
	// quota, so for a while the pods that exist count as a cap. It may also just dislike the
	// template, so this cap takes only spare pods, and does not hold up other pools' callers.
	backend    *quota.Cap
	guessUntil instant
}

func newRoom(maxPods int) *room {
	r := new(room)
	r.instance, r.backend = r.quota.NewCap(quota.Busy), r.quota.NewCap(quota.Spare)
	r.instance.SetLimit(cmp.Or(maxPods, quota.NoLimit))
	return r
}

// newAccount returns an environment's account, and its own cap.
func (r *room) newAccount() (*quota.Account, *quota.Cap) {
	environment := r.quota.NewCap(quota.Busy)
	return r.quota.NewAccount(environment, r.instance, r.backend), environment
}

// next returns the next step. While the backend cannot be reached, no pod is given up for room
// that could not be used.
func (r *room) next(now instant, reachable bool) (quota.Step, bool) {
	if r.guessUntil != 0 && now >= r.guessUntil {
		r.guessUntil = 0
		r.backend.SetLimit(quota.NoLimit)
	}
	return r.quota.Next(now, reachable)
}

func (r *room) deadline() instant {
	at, _ := r.quota.Deadline()
	return earliest(at, r.guessUntil)
}

// guessFull takes the backend to be full as it is, until the given time.
func (r *room) guessFull(until instant) {
	r.guessUntil = max(r.guessUntil, until)
	r.backend.SetLimit(r.backend.Used())
}

// yield returns the pod that an offer stands for, or corrects the offer and returns nil.
func yield(offer *quota.Offer) *pod {
	if p, ok := offer.Owner.(*pod); ok {
		if p.function.yield(p) {
			return p
		}
		return nil
	}
	return offer.Owner.(*pool).yield()
}

// askForRoom tells the caps which pods the pool lacks, and which it could spare.
func (p *pool) askForRoom() {
	state := p.snapshot()
	if state.Unserved() > 0 {
		p.guessWhyRefused(p.templates[state.Source()])
		state = p.snapshot()
	}
	side, class, lack := state.Start(p.refillTarget(state.Target))
	request := quota.Request{Class: class, Pods: lack}
	if class <= quota.Trial {
		open := p.trials.Len() + state.Stocks[side].Starting - state.Claims[quota.Spread]
		request.Doubts = max(open+1-p.trust.Allowance(p.now), 1)
		if p.templates[side].failing(p.now) {
			request.Class, request.Doubts = quota.Trial, max(request.Doubts, troubledDoubts)
		}
		if p.now >= p.guessedAt+guessLasts || !p.room.backend.CanYield(request.Class) {
			request.Exempt = p.room.backend
		}
	}
	p.want.Set(request)
	p.offer(&state)
}

// guessWhyRefused has room made for callers whose pods the backend refuses, if there are pods to
// spare. Guesses that do not pay grow rare.
func (p *pool) guessWhyRefused(t *template) {
	if t.health.Refused(p.now) && p.now >= p.guesses.Until && p.room.backend.CanYield(quota.Trial) {
		p.guesses.Fail(p.now, guessPauses, p.random)
		p.guessedAt = p.now
		p.room.guessFull(p.now + guessLasts)
		t.health.Passed(p.now, health.Creating)
	}
}

// offer tells the caps which of its pods the pool would miss least, and returns it, or nil. It is
// a generic pod, or else the load of a trial that is beyond the pool's allowance.
func (p *pool) offer(state *plan.Pool) (spare *pod, unchanged bool) {
	side, serves, kept, ok := state.Spare()
	tier, rank := quota.Spare, quota.SpareRank(serves)
	switch {
	case (!ok || kept || serves < quota.Trial) && p.trials.Len() > max(p.trust.Allowance(p.now), 1):
		spare, rank = p.trials.Late(), quota.SpareRank(quota.Trial)
	case !ok:
		p.spare.Withdraw()
		return nil, false
	case kept: // it goes after every idle pod, or other traffic would take it before the next try
		tier, rank = quota.Idle, math.MaxInt64
		fallthrough
	default:
		spare = p.templates[side].leastReady()
	}
	unchanged = p.spare.Is(tier, rank)
	p.spare.Set(tier, rank)
	return spare, unchanged
}

// yield returns the pod on offer, or nil if the offer was out of date.
func (p *pool) yield() *pod {
	state := p.snapshot()
	if spare, unchanged := p.offer(&state); unchanged {
		return spare
	}
	return nil
}
