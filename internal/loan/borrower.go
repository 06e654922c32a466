package loan

import (
	"maps"
	"slices"
	"time"

	"github.com/poolmgr/poolmgr/internal/identity"
	"github.com/poolmgr/poolmgr/internal/shard"
)

// A Loan is a borrower's ask, and once that is granted, its hold on a pod. Only the Borrower changes it.
type Loan struct {
	Owner    any // the caller's
	Function *Function
	Pod      *Pod // nil until it is granted
	Standing bool
	Stopped  bool // it gives no new lease

	id      uint64
	shard   int
	request *Message // until it is granted
}

// Own reports whether the loan is of one of the instance's own pods that belong to no shard.
func (l *Loan) Own() bool { return l.shard == Own }

// A Notice is something that a borrower's caller must act on.
type Notice struct {
	Kind    NoticeKind
	Loan    *Loan
	Peer    string
	Failure *Failure
	IdleFor time.Duration
	Call    any // the Owner of a call
}

// A NoticeKind is a kind of Notice.
type NoticeKind uint8

// The kinds.
const (
	Granted  NoticeKind = iota // Loan has its pod
	Refused                    // Loan has ended, with Failure
	Stranded                   // Loan has ended, since its home, Peer, lives but cannot be reached
	Recalled                   // call Return or Used for Loan, which must give no new lease; with Failure, its pod is lost
	Probed                     // call Return for Loan once it has been unused for IdleFor, and Used if that is not now
	Finished                   // Call is over
	Silent                     // the stream to Peer is to be closed and opened again
)

// A Borrower is one instance's asks and loans.
type Borrower struct {
	self    string
	ids     uint64
	homes   [Own + 1]home
	lenders map[string]*lender
	out     queue[Envelope]
	notices queue[Notice]
}

// A home is a shard as its borrower sees it.
type home struct {
	shard.Holding
	synced  bool // its Survey has been answered, on the present stream
	waited  int  // the ticks since
	loans   map[uint64]*Loan
	floors  map[Key]Message
	clocks  []Message // from when this instance held it
	receipt uint64    // the call whose end shows that they have arrived
	calls   calls
}

// NewBorrower returns the Borrower of the instance with that id.
func NewBorrower(self string) *Borrower {
	b := &Borrower{lenders: map[string]*lender{}}
	for i := range b.homes {
		b.homes[i] = home{loans: map[uint64]*Loan{}, floors: map[Key]Message{}}
	}
	b.Rejoin(self)
	return b
}

// NextMessage returns the next message to send, and false if there is none.
func (b *Borrower) NextMessage() (Envelope, bool) { return b.out.pop() }

// NextNotice returns the next notice, and false if there is none.
func (b *Borrower) NextNotice() (Notice, bool) { return b.notices.pop() }

// send passes a message to a shard's home. Until that has been answered in full, the answer will say it.
func (b *Borrower) send(s int, m Message) {
	if h := &b.homes[s]; h.synced {
		m.Shard, m.Term = s, h.Term
		b.out.push(Envelope{h.Holder, m})
	}
}

// Ask asks for a pod. The request has the fields of an Ask message.
func (b *Borrower) Ask(owner any, request Message) *Loan {
	l := &Loan{Owner: owner, Function: request.Function, request: &request}
	b.route(l)
	return l
}

// place returns where an ask belongs now: with its home, or with the instance itself if it can fail open.
func (b *Borrower) place(l *Loan) int {
	if s := shard.For(l.Function.Key); l.Function.Exact || !b.Stranded(s) {
		return s
	}
	return Own
}

func (b *Borrower) route(l *Loan) {
	b.ids++
	l.id, l.shard, l.request.Kind, l.request.ID = b.ids, b.place(l), Ask, b.ids
	b.homes[l.shard].loans[l.id] = l
	b.send(l.shard, *l.request)
}

// Return ends an ask or a loan, whose pod has been unused for so long. To do so again does nothing.
func (b *Borrower) Return(l *Loan, idleFor time.Duration) {
	if loans := b.homes[l.shard].loans; loans[l.id] == l {
		delete(loans, l.id)
		b.send(l.shard, Message{Kind: Return, ID: l.id, IdleFor: idleFor})
	}
}

// Used reports on a loan that stays for now. With stopped, it will give no new lease.
func (b *Borrower) Used(l *Loan, idleFor time.Duration, stopped bool) {
	l.Stopped = l.Stopped || stopped
	b.send(l.shard, Message{Kind: Used, ID: l.id, IdleFor: idleFor, Stopped: l.Stopped})
}

// SetFloor asks a function's home to keep so many pods.
func (b *Borrower) SetFloor(f *Function, pods int) {
	s, m := shard.For(f.Key), Message{Kind: Floor, Function: f, Count: pods}
	if b.homes[s].floors[f.Key] = m; pods == 0 {
		delete(b.homes[s].floors, f.Key)
	}
	b.send(s, m)
}

// Bequeath keeps the Clocks of a shard that this instance has held, for its next holder's Survey.
func (b *Borrower) Bequeath(s int, clocks []Message) {
	b.homes[s].clocks, b.homes[s].receipt = clocks, 0
}

// Saw takes in a table. Grants of an earlier term are refused from now on.
func (b *Borrower) Saw(t *shard.Table) {
	for s, holding := range t.Shards {
		if h := &b.homes[s]; holding.Term > h.Term {
			h.Holding, h.synced, h.waited = holding, false, 0
		}
	}
	b.reroute()
}

// Rejoin gives the instance a new id. Its loans are over; its asks, floors and calls go on.
func (b *Borrower) Rejoin(self string) {
	delete(b.lenders, b.self)
	for id := range b.lenders {
		b.Disconnected(id)
	}
	for i := range b.homes {
		h := &b.homes[i]
		maps.DeleteFunc(h.loans, func(_ uint64, l *Loan) bool { return l.Pod != nil })
		h.synced, h.clocks = false, nil
	}
	b.self, b.homes[Own].Holder, b.out = self, self, queue[Envelope]{}
	b.lenders[self] = &lender{connected: true}
}

// Home returns who holds a shard, and whether that instance is answering for it.
func (b *Borrower) Home(s int) (holder string, answering bool) {
	return b.homes[s].Holder, b.homes[s].synced
}

// Receive takes in a message from a lender.
func (b *Borrower) Receive(from string, m Message) {
	peer := b.lenders[from]
	if peer == nil {
		return
	}
	h := &b.homes[m.Shard]
	if b.Lost(from) || m.Kind == Survey && h.waited >= surveyTicks {
		defer b.reroute() // what has failed open goes home
	}
	peer.quiet, peer.refuses, peer.renewed = 0, false, false
	if m.Kind == Done && m.Shard == Own && peer.calls.finish(m.ID, b) || h.Holding != (shard.Holding{Holder: from, Term: m.Term}) {
		return
	}
	switch l := h.loans[m.ID]; {
	case m.Kind == Survey:
		b.answer(m.Shard)
	case m.Kind == Done:
		h.calls.finish(m.ID, b)
	case l == nil: // it has been returned, and the lender will hear that
	case m.Kind == Grant && l.Pod == nil:
		l.Pod, l.Standing, l.Stopped, l.request = m.Pod, m.Standing, !m.Standing, nil
		b.notices.push(Notice{Kind: Granted, Loan: l, Peer: from})
	case m.Kind == Refuse && l.Pod == nil:
		delete(h.loans, l.id)
		b.notices.push(Notice{Kind: Refused, Loan: l, Failure: m.Failure})
	case m.Kind == Recall && l.Pod != nil:
		if l.Stopped { // a loan for one lease is, but its lender cannot know that the grant has arrived
			b.Used(l, 0, true)
		}
		b.notices.push(Notice{Kind: Recalled, Loan: l, Failure: m.Failure})
	case m.Kind == Probe && l.Pod != nil:
		b.notices.push(Notice{Kind: Probed, Loan: l, IdleFor: m.IdleFor})
	}
}

// answer tells a shard's home all that this instance has there, and then asks again for its waiters.
func (b *Borrower) answer(s int) {
	h := &b.homes[s]
	h.synced, h.waited = true, 0
	loans := sorted(h.loans)
	for _, l := range loans {
		if l.Pod != nil {
			b.send(s, Message{Kind: Hold, ID: l.id, Function: l.Function, Pod: &Pod{Name: l.Pod.Name}, Standing: l.Standing, Stopped: l.Stopped})
		}
	}
	for _, m := range slices.Concat(h.clocks, h.calls.messages()) {
		b.send(s, m)
	}
	for _, k := range slices.SortedFunc(maps.Keys(h.floors), identity.Compare) {
		again := h.floors[k]
		again.Again = true
		b.send(s, again)
	}
	b.send(s, Message{Kind: Synced})
	if len(h.clocks) > 0 { // they are kept until they have surely arrived
		b.Call(s, nil, Message{Kind: Note})
		h.receipt = b.ids
	}
	for _, l := range loans {
		if l.Pod == nil {
			b.send(s, *l.request)
		}
	}
}

// Owes reports whether a home that can be reached has yet to learn something that it should before this instance goes.
func (b *Borrower) Owes() bool {
	for s := range b.homes {
		if h := &b.homes[s]; b.lenders[h.Holder] != nil && !b.Stranded(s) && (!h.synced || len(h.calls.pending) > 0) {
			return true
		}
	}
	return false
}

// Clear reports whether every home knows how long this instance's requests may run.
func (b *Borrower) Clear() bool {
	return !slices.ContainsFunc(b.homes[:], func(h home) bool {
		return len(h.loans) > 0 || slices.ContainsFunc(h.calls.pending, func(c call) bool { return c.message.BusyFor > 0 })
	})
}

func sorted[V any](byID map[uint64]V) (values []V) {
	for _, id := range slices.Sorted(maps.Keys(byID)) {
		values = append(values, byID[id])
	}
	return values
}
