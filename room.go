package poolmgr

import (
	"cmp"
	"math"
	"time"

	"github.com/poolmgr/poolmgr/internal/agenda"
	"github.com/poolmgr/poolmgr/internal/backoff"
	"github.com/poolmgr/poolmgr/internal/health"
	"github.com/poolmgr/poolmgr/internal/plan"
	"github.com/poolmgr/poolmgr/internal/quota"
)

// This file is the caps. Package quota decides; a new kind of cap is one more in newShare.

const (
	// A guess that the backend is full lasts, and callers wait for it to pay, from when the pods
	// that made room have stopped. Those get stopPatience to do so.
	guessLasts, guessPatience, stopPatience = 10 * time.Second, 5 * time.Second, 2 * time.Minute
	// troubledDoubts is what a template whose pods do not start counts for, as a trial.
	troubledDoubts = 2
)

var guessPauses = backoff.Policy{First: 30 * time.Second, Most: 10 * time.Minute}

// room holds the caps that all environments share.
type room struct {
	quota    quota.Quota
	instance *quota.Cap
	outside  *quota.Account // of the pods that count against no cap
	// backend is a guess. A backend that refuses a create may be full, as under a namespace's
	// quota, so for a while the pods that exist count as a cap. It may also just dislike the
	// template, so this cap takes only spare pods, and does not hold up other pools' callers.
	backend               *quota.Cap
	guessBegan, guessFrom instant         // zero unless there is a guess
	guessedAt             instant         // when a pool last made or renewed it
	stopping              map[string]bool // pods deleted for it, which a quota counts until they have stopped
}

func newRoom(maxPods int) *room {
	r := new(room)
	r.instance, r.backend = r.quota.NewCap(quota.Busy), r.quota.NewCap(quota.Spare)
	r.outside = r.quota.NewAccount()
	r.instance.SetLimit(cmp.Or(maxPods, quota.NoLimit))
	return r
}

// next returns the next step. While the backend cannot be reached, no pod is given up for room
// that could not be used.
func (r *room) next(now instant, reachable bool) (quota.Step, bool) {
	if at := r.guessEnds(guessLasts); at != 0 && now >= at {
		r.guessBegan, r.guessFrom, r.stopping = 0, 0, nil
		r.backend.SetLimit(quota.NoLimit)
	}
	return r.quota.Next(now, reachable)
}

func (r *room) deadline() instant {
	at, _ := r.quota.Deadline()
	return agenda.Earliest(at, r.guessEnds(guessLasts))
}

// guessFull takes the backend to be full as it is.
func (r *room) guessFull(now instant) {
	if r.guessFrom, r.guessedAt = now, now; r.guessBegan == 0 {
		r.guessBegan, r.stopping = now, map[string]bool{}
	}
	r.backend.SetLimit(r.backend.Used())
}

// guessEnds returns when the guess will have had so long, or none if there is none.
func (r *room) guessEnds(after time.Duration) instant {
	switch {
	case r.guessBegan == 0:
		return 0
	case len(r.stopping) > 0:
		return r.guessFrom + stopPatience
	}
	return r.guessFrom + after
}

// deleted notes a pod that was given up for room, and has not been seen to go. Only the early ones
// prolong a guess, or one that is wrong would keep itself going.
func (r *room) deleted(name string, now instant) {
	if r.guessBegan != 0 && now < r.guessedAt+guessLasts {
		r.stopping[name] = true
	}
}

// stopped notes that a pod has gone.
func (r *room) stopped(name string, now instant) {
	if r.stopping[name] {
		delete(r.stopping, name)
		r.guessFrom = now
	}
}

// yield returns the pod that an offer stands for, or nil if it stands for none or had to be corrected.
func yield(offer *quota.Offer) *pod {
	switch owner := offer.Owner.(type) {
	case *share:
		return owner.yield()
	case *tenancy:
		owner.yield()
	case *pod:
		if owner.function.yield(owner) {
			return owner
		}
	}
	return nil
}

// A share is one environment's place under the caps: its own cap, what it asks for, and what it offers.
type share struct {
	pool      *pool
	room      *room
	cap       *quota.Cap
	account   *quota.Account
	want      *quota.Want
	spare     *quota.Offer
	guesses   backoff.Streak // that the backend is full
	guessedAt instant
}

func newShare(p *pool, r *room) *share {
	s := &share{pool: p, room: r, cap: r.quota.NewCap(quota.Busy)}
	s.account = r.quota.NewAccount(s.cap, r.instance, r.backend)
	s.want, s.spare = s.account.NewWant(p), s.account.NewOffer(s)
	return s
}

// ask tells the caps which pods the pool lacks, and which it could spare.
func (s *share) ask() {
	p, state := s.pool, s.pool.snapshot()
	if state.Unserved() > 0 && s.guess(p.templates.of(state.Source())) {
		state = p.snapshot()
	}
	side, class, lack := state.Start(p.refillTarget(&state))
	request := quota.Request{Class: class, Pods: lack}
	if class <= quota.Trial {
		request.Doubts = max(state.Stocks[side].Starting-state.Claims[quota.Spread]+1-p.trialsAllowed(), 1)
		if p.templates.of(side).failing(p.now) {
			request.Class, request.Doubts = quota.Trial, max(request.Doubts, troubledDoubts)
		}
		if !s.guessing() || !s.room.backend.CanYield(request.Class) {
			request.Exempt = s.room.backend
		}
	}
	s.want.Set(request)
	s.offer(&state)
}

func (s *share) withdraw() {
	s.want.Set(quota.Request{})
	s.spare.Withdraw()
}

// guess has room made for callers whose pods the backend refuses, if there are pods to spare, and
// reports whether it did. Guesses that do not pay grow rare.
func (s *share) guess(t *template) bool {
	now := s.pool.now
	if !t.health.Refused(now) || now < s.guesses.Until || !s.room.backend.CanYield(quota.Trial) {
		return false
	}
	s.guesses.Fail(now, guessPauses, s.pool.random)
	s.guessedAt = now
	s.room.guessFull(now)
	t.health.Passed(now, health.Creating)
	return true
}

func (s *share) guessing() bool { return s.room.guessBegan != 0 && s.guessedAt >= s.room.guessBegan }

// hopefulUntil returns how long the pool's callers should wait for its guess to pay, or none.
func (s *share) hopefulUntil() instant {
	if !s.guessing() {
		return 0
	}
	return s.room.guessEnds(guessPatience)
}

// created notes whether the backend took one of the pool's creates, or refused it.
func (s *share) created(ok bool) {
	if ok {
		s.guesses = backoff.Streak{}
	} else if s.guessing() {
		s.room.backend.SetLimit(s.room.backend.Used()) // or a refill would take the room made so far
	}
}

// offer tells the caps which of its pods the pool would miss least, and returns it, or nil. It is
// a generic pod, or else the load of a trial that is beyond the pool's allowance.
func (s *share) offer(state *plan.Pool) (spare *pod, unchanged bool) {
	p := s.pool
	side, serves, kept, ok := state.Spare()
	tier, rank := quota.Spare, quota.SpareRank(serves)
	switch {
	case (!ok || kept || serves < quota.Trial) && p.trials.Len() > max(p.trust.Allowance(p.now), 1):
		spare, rank = p.trials.Late(), quota.SpareRank(quota.Trial)
	case !ok:
		s.spare.Withdraw()
		return nil, false
	case kept: // it goes after every idle pod, or other traffic would take it before the next try
		tier, rank = quota.Idle, math.MaxInt64
		fallthrough
	default:
		spare = p.templates.of(side).leastReady()
	}
	unchanged = s.spare.Is(tier, rank)
	s.spare.Set(tier, rank)
	return spare, unchanged
}

// yield returns the pod on offer, or nil if the offer was out of date.
func (s *share) yield() *pod {
	state := s.pool.snapshot()
	if spare, unchanged := s.offer(&state); unchanged {
		return spare
	}
	return nil
}
