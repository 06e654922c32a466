package quota

import "github.com/poolmgr/poolmgr/internal/ranked"

// An Account is a set of pods that count against the same caps.
type Account struct {
	quota   *Quota
	caps    []*Cap
	offers  [tiers]ranked.Heap[*Offer]
	items   [][tiers]ranked.Item[*Account] // its place among each cap's offers
	stalled bool
}

// NewAccount returns an account under the given caps, the narrowest first. Once it has no seat,
// offer or want, nothing refers to it.
func (q *Quota) NewAccount(caps ...*Cap) *Account {
	return &Account{quota: q, caps: caps, items: make([][tiers]ranked.Item[*Account], len(caps))}
}

// HasRoom reports whether one more pod fits under every cap.
func (a *Account) HasRoom() bool { return (&Want{account: a}).HasRoom() }

// Shed has each of the account's caps that is over its limit give up pods until it no longer is.
func (a *Account) Shed() {
	for _, c := range a.caps {
		c.shedding = c.shedding || c.deepest > Spare
		c.touch()
	}
}

// Starves reports whether a Cold want waits under one of the caps, with no room on its way.
func (a *Account) Starves() bool {
	for _, c := range a.caps {
		if w := c.lines[Cold].First(); w != nil && !w.covered() {
			return true
		}
	}
	return false
}

// SetStalled says whether the account's deletes are hanging. To give up one of its pods would then
// make no room, so its offers are hidden. The next seat that is freed ends that.
func (a *Account) SetStalled(stalled bool) {
	if a.stalled != stalled {
		a.stalled = stalled
		for tier := range tiers {
			a.publish(tier)
		}
	}
}

// publish shows the caps the account's first offer in a tier.
func (a *Account) publish(tier Tier) {
	rank, ok := a.offers[tier].FirstRank()
	for i, c := range a.caps {
		switch item := &a.items[i][tier]; {
		case !ok || a.stalled:
			item.Remove()
		case !item.Queued() || item.Rank() != rank:
			item.Value = a
			c.offers[tier].Set(item, rank)
			c.touch()
		}
	}
}

func (a *Account) touch() {
	for _, c := range a.caps {
		c.touch()
	}
}

// An Offer is something in an account that could be given up to make room.
type Offer struct {
	// Owner is the caller's, to tell which pod is meant.
	Owner   any
	account *Account
	seat    *Seat // nil unless it is part of one
	tier    Tier
	item    ranked.Item[*Offer]
}

// NewOffer returns an offer that stands for whichever of the account's pods its owner picks.
func (a *Account) NewOffer(owner any) *Offer { return &Offer{Owner: owner, account: a} }

// Set makes the offer, or changes it.
func (o *Offer) Set(tier Tier, rank int64) {
	if tier != o.tier {
		o.Withdraw()
	}
	o.tier, o.item.Value = tier, o
	o.account.offers[tier].Set(&o.item, rank)
	o.account.publish(tier)
}

// Is reports whether the offer stands, at just that tier and rank.
func (o *Offer) Is(tier Tier, rank int64) bool {
	return o.item.Queued() && o.tier == tier && o.item.Rank() == rank
}

// Tier returns the tier that the offer was last made in.
func (o *Offer) Tier() Tier { return o.tier }

// Withdraw takes the offer back, if it stands.
func (o *Offer) Withdraw() {
	if o.item.Queued() {
		o.item.Remove()
		o.account.publish(o.tier)
	}
}

// A Seat is one pod's place in an account, and the offer of that pod. It must not be copied.
type Seat struct {
	Offer
	left         bool
	heir         *Want              // who counts on its room
	promisedItem ranked.Item[*Seat] // its place among the heir's
}

// Admit gives a pod a seat, whether or not there is room.
func (a *Account) Admit(s *Seat, owner any) {
	s.Offer = Offer{Owner: owner, account: a, seat: s}
	for _, c := range a.caps {
		c.used++
	}
}

// Leave says that the pod is about to be deleted, so that a want can count on its room.
func (s *Seat) Leave() {
	if !s.left {
		s.setLeft(true)
		s.Set(leaving, s.account.quota.nextTurn())
	}
}

// Stay takes a Leave back. Whoever counted on it looks elsewhere.
func (s *Seat) Stay() {
	s.setLeft(false)
	s.end()
	s.account.touch()
}

func (s *Seat) setLeft(left bool) {
	for _, c := range s.account.caps {
		if left && !s.left {
			c.leaving++
		} else if s.left && !left {
			c.leaving--
		}
	}
	s.left = left
}

// Overdue says that the pod's deletion is hanging. Whoever counted on it looks elsewhere.
func (s *Seat) Overdue() {
	s.account.SetStalled(true)
	s.end()
}

// Free gives the seat's room back.
func (s *Seat) Free() {
	for _, c := range s.account.caps {
		c.used--
	}
	s.setLeft(false)
	s.end()
	s.account.SetStalled(false)
	s.account.touch()
}

func (s *Seat) promise(w *Want) {
	s.Withdraw()
	s.heir, s.promisedItem.Value = w, s
	w.promised.Append(&s.promisedItem)
	w.queue(s.account.quota.nextTurn())
}

// passOn offers the seat's room again, since its heir needs it no more.
func (s *Seat) passOn() {
	s.heir = nil
	s.promisedItem.Remove()
	s.Set(leaving, s.account.quota.nextTurn())
}

// end puts the heir at the front of its class, since it has waited for this.
func (s *Seat) end() {
	s.Withdraw()
	if w := s.heir; w != nil {
		s.heir = nil
		s.promisedItem.Remove()
		w.queue(-s.account.quota.nextTurn())
	}
}
