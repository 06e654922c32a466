// Package quota decides who has room under each cap, who yields, and who goes next.
//
// A [Cap] limits a number of pods. An [Account] is a set of pods that count against the same caps,
// and each pod has a [Seat] in one. A [Want] is a standing request for more seats. What could be
// given up to make room is put on offer, and [Quota.Next] matches wants with room and with offers.
// So a new kind of cap is one more Cap in the accounts that it covers.
//
// No call looks through all seats or accounts.
package quota

import (
	"math"
	"time"

	"github.com/poolmgr/poolmgr/internal/ranked"
)

// A Class says why a pod is wanted. Lower ones go first, and take turns within a class.
type Class int

// The classes.
const (
	Session Class = iota // to adopt a Stateful pod
	Cold                 // callers wait, and their function has no pod
	Spread               // callers wait, and their function's pods are full
	Trial                // callers wait for something that has not shown that it works, beyond its allowance
	Adopt                // to adopt any other function's pod
	Ahead                // a floor, or an expected call
	Roll                 // to move to a new template
	Refill               // for the pool itself
	Useless              // no want has it: it describes a pod that serves nothing
)

// A Tier is a kind of offer. Lower ones are taken first, and within a tier the lowest rank.
type Tier int

// The tiers.
const (
	leaving Tier = iota // a pod that is on its way out already
	Spare               // a pod that no request has used; see SpareRank
	Idle                // a pod with no request; its rank is the time of its last use
	Awaited             // the same, but its function's own callers wait for it
	Floor               // the same, but it is part of a floor
	Busy                // a pod that could take no new requests, so that it falls idle
	tiers
)

// SpareRank is the rank of a Spare offer whose pod would have served the class.
func SpareRank(serves Class) int64 { return -int64(serves) }

// reach says what each class may take: offers up to a tier, and in the Spare tier only pods that
// would have served the given class or a later one. Mostly that is the next after its own. A Session
// leaves a cold start's pod, a floor takes nothing that works, and Refill takes free room alone.
var reach = [Refill]struct {
	tier  Tier
	spare Class
}{
	Session: {Floor, Spread},
	Cold:    {Busy, Spread},
	Spread:  {Idle, Trial},
	Trial:   {Idle, Adopt},
	Adopt:   {Spare, Ahead},
	Ahead:   {Spare, Useless},
	Roll:    {Spare, Refill},
}

// idleTime is how long a pod must have been idle to yield to the want. A function's first pod may
// be any. One more, or a Trial's, must leave what is in use: that is 2 s, and four times as long
// for each further doubt.
func (w *Want) idleTime() time.Duration {
	switch w.class {
	case Spread:
		return 2 * time.Second
	case Trial:
		return 2 * time.Second << (2 * min(max(w.doubts+w.promised.Len()-1, 0), 14))
	}
	return math.MinInt64
}

// pace is how often a cap takes a Busy offer, and looks again at one that was too young.
const pace = 250 * time.Millisecond

// A Quota is one instance's caps. Its zero value is ready. A cap is in at most one of its three
// lists, and in none while it rests.
type Quota struct {
	turns   int64
	ready   ranked.Heap[*Want] // wants that seem to have room, by class and turn
	changed ranked.Heap[*Cap]  // caps whose wants may have room, or something to take
	crowded ranked.Heap[*Cap]  // those of them that turned out full
	later   ranked.Heap[*Cap]  // caps to look at again, by time
}

// A Step is what the caller must do before it calls Next again.
type Step struct {
	Want *Want // nil if a cap is shedding
	// Offer is nil if the want has room for one pod. Otherwise the caller gives up the offer's
	// pod, or corrects the offer if it is out of date.
	Offer *Offer
	// Denied says that an impatient cap has nothing for the want, which the caller must withdraw.
	Denied bool
}

// Next returns the next step, and false if there is none. Unless mayYield is set, it hands out
// free room alone.
func (q *Quota) Next(now time.Duration, mayYield bool) (Step, bool) {
	for at, ok := q.Deadline(); ok && at <= now; at, ok = q.Deadline() {
		q.later.First().touch()
	}
	for {
		changed, ready, crowded := q.changed.First(), q.ready.First(), q.crowded.First()
		switch {
		case changed != nil:
			changed.item.Remove()
			if w := changed.front(); changed.shedding || w != nil && changed.full() {
				q.crowded.Append(&changed.item)
			} else if w != nil {
				w.putForward()
			}
		case ready != nil:
			ready.account.touch()
			if ready.blocker() == nil {
				ready.pods--
				ready.queue(q.nextTurn())
				return Step{Want: ready}, true
			}
			ready.queue(ready.turn)
		case crowded != nil && mayYield:
			switch step := crowded.match(now); {
			case step.Denied:
				return step, true
			case step.Offer == nil:
			case step.Offer.tier == leaving:
				step.Offer.seat.promise(step.Want)
			default:
				return step, true
			}
		default:
			return Step{}, false
		}
	}
}

// Deadline returns when Next may have a step although nothing has changed.
func (q *Quota) Deadline() (time.Duration, bool) {
	at, ok := q.later.FirstRank()
	return time.Duration(at), ok
}

func (q *Quota) nextTurn() int64 {
	q.turns++
	return q.turns
}
