package quota

import (
	"time"

	"github.com/poolmgr/poolmgr/internal/ranked"
)

// NoLimit is the limit of a Cap that is never full.
const NoLimit = -1

// A Cap limits the pods of some accounts.
type Cap struct {
	quota       *Quota
	item        ranked.Item[*Cap]
	limit, used int
	leaving     int  // of those used
	shedding    bool // it has been filled beyond its limit, and is not back at it
	impatient   bool
	deepest     Tier
	lines       [Useless]ranked.Heap[*Want]  // the wants that it holds up
	offers      [tiers]ranked.Heap[*Account] // by the rank of each one's first offer
	busyAt      time.Duration                // when it may next take a Busy offer
}

// NewCap returns a cap with no limit. No offer beyond the given tier is taken for its sake. With
// Spare, nor is a pod that a caller waits for, so callers may be exempt from such a cap. From any
// other they must not be, or they would start again at once each pod that it took from them.
func (q *Quota) NewCap(deepest Tier) *Cap {
	c := &Cap{quota: q, limit: NoLimit, deepest: deepest}
	c.item.Value = c
	return c
}

// SetLimit changes the limit. Pods above it stay until their room is wanted.
func (c *Cap) SetLimit(limit int) {
	c.limit = limit
	c.touch()
}

// SetImpatient says whether a caller's want that finds nothing to take is denied, or waits.
func (c *Cap) SetImpatient(impatient bool) {
	c.impatient = impatient
	c.touch()
}

// Over reports whether there are more seats than the limit.
func (c *Cap) Over() bool { return c.limit != NoLimit && c.used > c.limit }

// Used returns the number of seats.
func (c *Cap) Used() int { return c.used }

// CanYield reports whether the cap has an offer that a want of the class could take at once.
func (c *Cap) CanYield(class Class) bool {
	offer, _ := c.cheapest(&Want{class: class}, leaving, 0)
	return offer != nil && offer.tier <= Spare
}

func (c *Cap) full() bool { return c.limit != NoLimit && c.used >= c.limit }

func (c *Cap) touch() {
	if c.shedding = c.shedding && c.Over(); c.shedding || c.front() != nil {
		c.quota.changed.Append(&c.item)
	} else {
		c.item.Remove()
	}
}

func (c *Cap) front() *Want {
	for class := range c.lines {
		if w := c.lines[class].First(); w != nil {
			return w
		}
	}
	return nil
}

// match finds the first want that still lacks room and can reach an offer. With none, the cap
// rests until something changes.
func (c *Cap) match(now time.Duration) Step {
	if c.shedding && c.used-c.leaving > c.limit {
		if offer, _ := c.cheapest(&Want{class: Session}, Spare, now); offer != nil {
			return Step{Offer: offer}
		}
	}
	lookAgain := false
	for class := range Refill {
		for w := range c.lines[class].All() {
			if !w.covered() {
				offer, tooSoon := c.cheapest(w, leaving, now)
				if offer != nil && offer.tier == Busy {
					c.busyAt = now + pace
				}
				if offer != nil {
					if w != c.lines[class].First() {
						w.queue(-c.quota.nextTurn()) // or a trial that could not take the pod would be promised it
					}
					return Step{Want: w, Offer: offer}
				}
				if c.impatient && class >= Cold && class <= Trial {
					return Step{Want: w, Denied: true}
				}
				lookAgain = lookAgain || tooSoon
			}
			if class != Trial {
				break // the rest of the line reaches no further
			}
		}
	}
	if c.item.Remove(); lookAgain {
		c.quota.later.Set(&c.item, int64(now+pace))
	}
	return Step{}
}

// cheapest returns the offer that a want may take, from a tier on, or else whether time alone could bring one.
func (c *Cap) cheapest(w *Want, first Tier, now time.Duration) (offer *Offer, tooSoon bool) {
	spare := reach[w.class].spare
	if c.deepest == Spare {
		spare = max(spare, Adopt)
	}
	for tier := first; tier <= min(reach[w.class].tier, c.deepest); tier++ {
		switch rank, ok := c.offers[tier].FirstRank(); {
		case !ok, tier == Spare && rank > SpareRank(spare):
		case tier == Idle && now-time.Duration(rank) < w.idleTime(),
			tier == Busy && now < c.busyAt:
			return nil, true
		default:
			return c.offers[tier].First().offers[tier].First(), false
		}
	}
	return nil, false
}
