package quota

import "github.com/poolmgr/poolmgr/internal/ranked"

// A Seat is one pod's place in an account, and the offer of that pod. It must not be copied.
type Seat struct {
	Offer
	left         bool
	heir         *Want              // who counts on its room
	promisedItem ranked.Item[*Seat] // its place among the heir's
	twin         *Seat              // or nil
}

// Admit gives a pod a seat, whether or not there is room.
func (a *Account) Admit(s *Seat, owner any) {
	s.Offer, s.twin = Offer{Owner: owner, account: a, seat: s}, nil
	for _, c := range a.caps {
		c.used++
	}
}

// Pair gives the pod a second seat, in an account that has none of the first one's caps. What is
// said of the first from now on holds for both.
func (s *Seat) Pair(twin *Seat) { s.twin, twin.Owner = twin, s.Owner }

// Set offers the pod, or changes the offer.
func (s *Seat) Set(tier Tier, rank int64) {
	for ; s != nil; s = s.twin {
		s.Offer.Set(tier, rank)
	}
}

// Withdraw takes the offer back, if it stands.
func (s *Seat) Withdraw() {
	for ; s != nil; s = s.twin {
		s.Offer.Withdraw()
	}
}

// Leave says that the pod is about to be deleted, so that a want can count on its room.
func (s *Seat) Leave() {
	for ; s != nil && !s.left; s = s.twin {
		s.setLeft(true)
		s.Offer.Set(leaving, s.account.quota.nextTurn())
	}
}

// Stay takes a Leave back. Whoever counted on it looks elsewhere.
func (s *Seat) Stay() {
	for ; s != nil; s = s.twin {
		s.setLeft(false)
		s.end()
		s.account.touch()
	}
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

// Overdue says that the pod's deletion is hanging. Whoever counted on its first seat looks elsewhere.
func (s *Seat) Overdue() {
	s.account.SetStalled(true)
	s.end()
}

// Free gives the pod's room back.
func (s *Seat) Free() {
	for ; s != nil; s = s.twin {
		for _, c := range s.account.caps {
			c.used--
		}
		s.setLeft(false)
		s.end()
		s.account.SetStalled(false)
		s.account.touch()
	}
}

func (s *Seat) promise(w *Want) {
	s.Offer.Withdraw()
	s.heir, s.promisedItem.Value = w, s
	w.promised.Append(&s.promisedItem)
	w.queue(s.account.quota.nextTurn())
}

// passOn offers the seat's room again, since its heir needs it no more.
func (s *Seat) passOn() {
	s.heir = nil
	s.promisedItem.Remove()
	s.Offer.Set(leaving, s.account.quota.nextTurn())
}

// end puts the heir at the front of its class, since it has waited for this.
func (s *Seat) end() {
	s.Offer.Withdraw()
	if w := s.heir; w != nil {
		s.heir = nil
		s.promisedItem.Remove()
		w.queue(-s.account.quota.nextTurn())
	}
}
