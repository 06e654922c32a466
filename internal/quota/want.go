package quota

import "github.com/poolmgr/poolmgr/internal/ranked"

// A Want is a standing request for seats in an account.
type Want struct {
	// Owner is the caller's, to tell who gets the room.
	Owner    any
	account  *Account
	item     ranked.Item[*Want]
	class    Class
	pods     int
	doubts   int
	exempt   *Cap
	promised ranked.Heap[*Seat] // seats that are leaving for its sake
	turn     int64              // lower goes first; a negative one is ahead of all that came in order
}

// A Request is what a Want asks for.
type Request struct {
	Class Class
	Pods  int
	// Doubts is, for a Trial, how many of its kind are open or have failed lately.
	Doubts int
	// Exempt is one of the account's caps that does not hold this want up, or nil.
	Exempt *Cap
}

// NewWant returns a want that asks for nothing yet.
func (a *Account) NewWant(owner any) *Want {
	w := &Want{Owner: owner, account: a}
	w.item.Value = w
	return w
}

// Set replaces the request. A want keeps its turn while it stays in one class.
func (w *Want) Set(r Request) {
	if r == (Request{w.class, w.pods, w.doubts, w.exempt}) {
		return
	}
	turn := w.turn
	if w.pods == 0 || w.class != r.Class {
		turn = w.account.quota.nextTurn()
	}
	w.class, w.pods, w.doubts, w.exempt = r.Class, r.Pods, r.Doubts, r.Exempt
	w.queue(turn)
	w.account.touch() // if it was put forward, another may have to be
}

// Pods returns how many seats it still asks for.
func (w *Want) Pods() int { return w.pods }

// HasRoom reports whether no cap holds the want up.
func (w *Want) HasRoom() bool { return w.blocker() == nil }

// Hopeless reports whether a want of the class would find no room, none on its way, and no Spare offer.
func (w *Want) Hopeless(class Class) bool {
	c := w.blocker()
	return c != nil && w.promised.Len() == 0 && !c.CanYield(class)
}

func (w *Want) covered() bool { return w.promised.Len() >= w.pods }

// blocker returns the narrowest cap that holds the want up, or nil.
func (w *Want) blocker() *Cap {
	for _, c := range w.account.caps {
		if c != w.exempt && c.full() {
			return c
		}
	}
	return nil
}

// A turn takes up the low bits of a rank, so that something else can weigh more.
const turnBits = 56

// queue puts the want where it waits. In a line, those that have room on its way stand last.
func (w *Want) queue(turn int64) {
	w.turn = turn
	for w.promised.Len() > max(w.pods, 0) {
		w.promised.Late().passOn()
	}
	switch c := w.blocker(); {
	case w.pods == 0:
		w.item.Remove()
	case c == nil:
		w.putForward()
	case w.covered():
		c.lines[w.class].Set(&w.item, 1<<turnBits+turn)
		c.touch()
	default:
		c.lines[w.class].Set(&w.item, turn)
		c.touch()
	}
}

func (w *Want) putForward() { w.account.quota.ready.Set(&w.item, int64(w.class)<<turnBits+w.turn) }
