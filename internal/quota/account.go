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
