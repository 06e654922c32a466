// Package slots keeps one function's serving pods and the leases on them, and chooses the pod for
// each request. No call but SetLimit looks through the pods. The caller does the locking.
package slots

import (
	"iter"
	"time"

	"github.com/poolmgr/poolmgr/internal/ranked"
)

// A Slot is how one pod is being used. It must not be copied.
type Slot[P any] struct {
	place, open ranked.Item[P]

	ready, usable      bool
	spent              bool // single-use, and used
	leases, standing   int32
	lastUsed, lookedUp time.Duration
	heldUntil          time.Duration
}

// InService reports whether the slot is in a Set.
func (s *Slot[P]) InService() bool { return s.place.Queued() }

// Ready reports whether the pod can take requests.
func (s *Slot[P]) Ready() bool { return s.ready }

// Spent reports whether a single-use pod has had its lease. That is written at most once, so whoever
// has ended a lease on the pod needs no lock.
func (s *Slot[P]) Spent() bool { return s.spent }

// Leases returns the number that are held.
func (s *Slot[P]) Leases() int { return int(s.leases) }

// Standing returns how many of those are standing loans.
func (s *Slot[P]) Standing() int { return int(s.standing) }

// LastUsed returns when a request last began or ended.
func (s *Slot[P]) LastUsed() time.Duration { return s.lastUsed }

// LookedUp returns the time of the latest use that no lease shows, or zero.
func (s *Slot[P]) LookedUp() time.Duration { return s.lookedUp }

// HeldUntil returns what was last passed to Hold.
func (s *Slot[P]) HeldUntil() time.Duration { return s.heldUntil }

// A Pod is whatever has a Slot.
type Pod[P any] interface{ Slot() *Slot[P] }

// A Set is the pods that are in service. Its zero value is empty, and has no limit.
type Set[P Pod[P]] struct {
	concurrency int
	singleUse   bool
	all         ranked.Heap[P] // oldest first
	open        ranked.Heap[P] // those that can take a lease now

	usable, unready, held, leases int
}

// Counts describes a Set.
type Counts struct {
	Pods    int
	Open    int // those that can take a lease now
	Usable  int // those, and the ones that will when a lease or a hold ends
	Unready int
	Held    int
	Leases  int // on pods that have been removed, too
}

// Counts returns the present numbers.
func (s *Set[P]) Counts() Counts {
	return Counts{s.all.Len(), s.open.Len(), s.usable, s.unready, s.held, s.leases}
}

// All yields the pods. Collect them first if the loop adds or removes one.
func (s *Set[P]) All() iter.Seq[P] { return s.all.All() }

// Open yields the pods that can take a lease now, the next choice first.
func (s *Set[P]) Open() iter.Seq[P] { return s.open.All() }

// Young returns one of the pods that were added last. There must be one.
func (s *Set[P]) Young() P { return s.all.Late() }

// Take chooses the pod for a request: the oldest with room, so that load packs onto few pods and
// the rest idle out. One must be open. With lookup, the request holds no lease.
func (s *Set[P]) Take(now time.Duration, lookup bool) P {
	p := s.open.First()
	if lookup {
		s.Touch(p, now)
		return p
	}
	slot := p.Slot()
	s.leases++
	slot.leases++
	if slot.lastUsed = now; s.singleUse {
		slot.spent = true
	}
	s.refresh(slot)
	return p
}

// Touch notes a request that holds no lease.
func (s *Set[P]) Touch(p P, now time.Duration) { p.Slot().lastUsed, p.Slot().lookedUp = now, now }

// Enter counts a lease that another instance gave, whether or not the pod has room.
func (s *Set[P]) Enter(p P) {
	s.leases++
	p.Slot().leases++
	s.refresh(p.Slot())
}

// Stand says that n more of a pod's leases are standing loans. One stands for any number of
// requests, so under a limit its pod has no room.
func (s *Set[P]) Stand(p P, n int) {
	p.Slot().standing += int32(n)
	s.refresh(p.Slot())
}

// Used takes in another instance's word on when a pod was used, and looked up.
func (s *Set[P]) Used(p P, at, lookedUp time.Duration) {
	slot := p.Slot()
	slot.lastUsed, slot.lookedUp = max(slot.lastUsed, at), max(slot.lookedUp, lookedUp)
}

// Forget puts a pod's last use back to an earlier time.
func (s *Set[P]) Forget(p P, at time.Duration) { p.Slot().lastUsed = at }

// Release ends one of a pod's leases, which was last used at the given time.
func (s *Set[P]) Release(p P, now time.Duration) {
	slot := p.Slot()
	s.leases--
	slot.leases--
	slot.lastUsed = max(slot.lastUsed, now)
	s.refresh(slot)
}

// Add puts a ready pod in service.
func (s *Set[P]) Add(p P, now time.Duration) {
	slot := p.Slot()
	slot.place.Value, slot.open.Value, slot.ready, slot.lastUsed = p, p, true, now
	s.all.Append(&slot.place)
	s.refresh(slot)
}

// Remove takes a pod out of service, if it is in it. Its leases go on.
func (s *Set[P]) Remove(p P) {
	s.SetReady(p, true)
	s.Hold(p, 0)
	p.Slot().place.Remove()
	s.refresh(p.Slot())
}

// Replace removes a pod, and has another go on with its idle clock, unless either is in use.
func (s *Set[P]) Replace(old, with P) {
	if slot := with.Slot(); slot.leases+old.Slot().leases == 0 && slot.lookedUp == 0 {
		slot.lastUsed = old.Slot().lastUsed
	}
	s.Remove(old)
}

// SetReady says whether a pod that is in service can take requests.
func (s *Set[P]) SetReady(p P, ready bool) {
	if slot := p.Slot(); slot.InService() {
		s.unready += count(slot.ready) - count(ready)
		slot.ready = ready
		s.refresh(slot)
	}
}

// Hold keeps new leases off a pod that is in service, so that it falls idle. The time is only
// noted: the hold lasts until it is called with zero.
func (s *Set[P]) Hold(p P, until time.Duration) {
	if slot := p.Slot(); slot.InService() {
		s.held += count(until != 0) - count(slot.heldUntil != 0)
		slot.heldUntil = until
		s.refresh(slot)
	}
}

// SetLimit says how many leases a pod holds at a time, where zero is no limit, and whether it holds only one ever.
func (s *Set[P]) SetLimit(concurrency int, singleUse bool) {
	s.concurrency, s.singleUse = concurrency, singleUse
	for p := range s.all.All() {
		s.refresh(p.Slot())
	}
}

func (s *Set[P]) refresh(slot *Slot[P]) {
	usable := slot.InService() && slot.ready && !slot.spent
	s.usable += count(usable) - count(slot.usable)
	slot.usable = usable
	if usable && slot.heldUntil == 0 && (s.concurrency == 0 || slot.standing == 0 && slot.Leases() < s.concurrency) {
		s.open.Set(&slot.open, slot.place.Rank())
	} else {
		slot.open.Remove()
	}
}

func count(b bool) int {
	if b {
		return 1
	}
	return 0
}
