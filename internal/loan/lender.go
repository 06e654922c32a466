package loan

import (
	"maps"
	"slices"
	"time"

	"github.com/poolmgr/poolmgr/internal/shard"
)

// An Entry is a borrower's ask or loan, as its lender sees it. Only the Lender changes it.
type Entry struct {
	Owner    any // the caller's, which it may set
	Borrower string
	Shard    int
	Pod      string // empty while it waits
	Standing bool
	Stopped  bool // the borrower has said that it gives no new lease

	id uint64
	// A presumed loan is one that a borrower may have from an earlier term, until it has answered.
	// Its pod's old holder has one of these, and must account for the pod with a Clock.
	presumed, needsClock bool
	unconfirmed          bool     // the borrower has not yet named it on the present stream
	recall               *Message // once it has been recalled
	probe                *Message // the latest on the present stream
	ended                bool
}

// Presumed reports whether the loan is only one that the borrower may have, since it has yet to say.
func (e *Entry) Presumed() bool { return e.presumed }

// Unaccounted reports whether the loan stands for all that the pod's old holder knew.
func (e *Entry) Unaccounted() bool { return e.needsClock }

// An Event is something that a lender's caller must act on.
type Event struct {
	Kind    EventKind
	Entry   *Entry
	From    string
	Message Message
}

// An EventKind is a kind of Event.
type EventKind uint8

// The kinds.
const (
	Asked      EventKind = iota // call Grant or Refuse for Entry
	Held                        // Entry is a loan from before: count it, or call Recall if its pod is unknown
	Reported                    // Entry stays, and its pod was last used IdleFor ago
	Ended                       // Entry has ended; if it was a loan, its pod was last used IdleFor ago
	WrittenOff                  // Entry has ended, but its requests may still be running
	Floored                     // Function's floor may have changed: see Sponsor
	Clocked                     // Pod was last used IdleFor ago, and may run requests for BusyFor
	Called                      // carry out the call, and call Done
	Repeated                    // the same call again: only call Done
	Hushed                      // the stream from From is to be closed
)

// A Lender is one instance's account of what it has lent.
type Lender struct {
	shards    [Own + 1]lending
	borrowers map[string]*borrower
	cleared   []string // the latest borrowers to go with no request running
	out       queue[Envelope]
	events    queue[Event]
}

type lending struct {
	term         int64
	held         bool
	open, frozen bool
	expected     []string               // the borrowers that may have loans from an earlier term, and have not answered
	floors       map[Key]map[string]int // by borrower
	done         []Envelope             // held back while it is frozen
}

type borrower struct {
	connected bool
	quiet     int
	accounts  [Own + 1]account
}

// An account is what one borrower has in one shard.
type account struct {
	synced   bool // on the present stream
	answered bool // at all, in this term
	entries  map[uint64]*Entry
	presumed map[string]*Entry // by pod
	floors   map[Key]floor
	lastCall uint64
	waited   int // the ticks since the shard was opened, while it has not answered
}

type floor struct {
	Message
	unconfirmed bool // the borrower has not yet named it on the present stream
}

// NewLender returns a Lender that holds no shard.
func NewLender() *Lender {
	l := &Lender{borrowers: map[string]*borrower{}}
	l.shards[Own] = lending{held: true, open: true}
	return l
}

// NextMessage returns the next message to send, and false if there is none.
func (l *Lender) NextMessage() (Envelope, bool) { return l.out.pop() }

// NextEvent returns the next event, and false if there is none.
func (l *Lender) NextEvent() (Event, bool) { return l.events.pop() }

func (l *Lender) borrower(id string) *borrower {
	if l.borrowers[id] == nil {
		l.borrowers[id] = new(borrower)
	}
	return l.borrowers[id]
}

func (l *Lender) send(to string, s int, m Message) {
	if b := l.borrowers[to]; b != nil && b.connected {
		m.Shard, m.Term = s, l.shards[s].term
		l.out.push(Envelope{to, m})
	}
}

// Grant lends a pod, unless the ask has ended.
func (l *Lender) Grant(e *Entry, pod *Pod, standing bool) {
	if e.Pod, e.Standing = pod.Name, standing; !e.ended {
		l.send(e.Borrower, e.Shard, Message{Kind: Grant, ID: e.id, Pod: pod, Standing: standing})
	}
}

// Refuse ends an ask.
func (l *Lender) Refuse(e *Entry, failure *Failure) {
	if l.remove(e) {
		l.send(e.Borrower, e.Shard, Message{Kind: Refuse, ID: e.id, Failure: failure})
	}
}

// Recall asks for a loan back. With a failure, its pod is lost. To do so again does nothing.
func (l *Lender) Recall(e *Entry, failure *Failure) {
	if !e.ended && (e.recall == nil || e.recall.Failure == nil && failure != nil) {
		if e.recall = (&Message{Kind: Recall, ID: e.id, Failure: failure}); !e.presumed && !e.unconfirmed {
			l.send(e.Borrower, e.Shard, *e.recall)
		}
	}
}

// Probe asks for a standing loan back once it has been unused for so long. To do so again does nothing.
func (l *Lender) Probe(e *Entry, idleFor time.Duration) {
	if !e.ended && !e.presumed && !e.unconfirmed && (e.probe == nil || e.probe.IdleFor != idleFor) {
		e.probe = &Message{Kind: Probe, ID: e.id, IdleFor: idleFor}
		l.send(e.Borrower, e.Shard, *e.probe)
	}
}

// Hears reports whether a borrower has a stream, and speaks on it.
func (l *Lender) Hears(id string) bool {
	b := l.borrowers[id]
	return b != nil && b.connected && b.quiet <= strandTicks
}

// Sponsor returns the borrower that has set the highest floor for a function, and that floor.
func (l *Lender) Sponsor(k Key) (id string, floor int) {
	floors := l.shards[shard.For(k)].floors[k]
	for _, other := range slices.Sorted(maps.Keys(floors)) {
		if floors[other] > floor {
			id, floor = other, floors[other]
		}
	}
	return id, floor
}

// Done confirms a call. While the shard is frozen that waits, since the next holder may not know of it.
func (l *Lender) Done(call Event) {
	m := call.Message
	switch s, done := &l.shards[m.Shard], (Message{Kind: Done, ID: m.ID}); {
	case !s.held || s.term != m.Term:
	case s.frozen:
		s.done = append(s.done, Envelope{call.From, done})
	default:
		l.send(call.From, m.Shard, done)
	}
}

// Receive takes in a message from a borrower's present stream.
func (l *Lender) Receive(from string, m Message) {
	b, s := l.borrowers[from], &l.shards[m.Shard]
	if b == nil || !b.connected {
		return
	}
	if b.quiet = 0; m.Kind == Ping {
		l.out.push(Envelope{from, m})
	}
	if !s.open || m.Term != s.term {
		return
	}
	a := &b.accounts[m.Shard]
	switch e := a.entries[m.ID]; m.Kind {
	case Ask:
		if e == nil && a.synced {
			l.events.push(Event{Kind: Asked, Entry: l.add(from, m), Message: m})
		}
	case Return:
		if e != nil {
			l.end(e, Ended, m.IdleFor)
		}
	case Used:
		if e != nil && e.Pod != "" {
			e.Stopped = e.Stopped || m.Stopped
			l.events.push(Event{Kind: Reported, Entry: e, Message: m})
		}
	case Hold:
		l.hold(from, e, m)
	case Floor:
		l.setFloor(from, m)
	case Clock:
		l.clock(a.presumed[m.Pod.Name], m)
	case Synced:
		l.synced(from, m.Shard)
	case Evict, Await, Note:
		kind := Called
		if m.ID <= a.lastCall {
			kind = Repeated
		}
		if a.lastCall = max(a.lastCall, m.ID); kind == Called && m.Kind == Evict {
			l.dropFloors(m.Shard, m.Selection().Covers)
		}
		l.events.push(Event{Kind: kind, From: from, Message: m})
	}
}

func (l *Lender) add(from string, m Message) *Entry {
	a, e := &l.borrowers[from].accounts[m.Shard], &Entry{Borrower: from, Shard: m.Shard, id: m.ID}
	if a.entries == nil {
		a.entries = map[uint64]*Entry{}
	}
	a.entries[e.id] = e
	return e
}

func (l *Lender) remove(e *Entry) bool {
	if e.ended {
		return false
	}
	if a := &l.borrowers[e.Borrower].accounts[e.Shard]; e.presumed {
		delete(a.presumed, e.Pod)
	} else {
		delete(a.entries, e.id)
	}
	e.ended = true
	return true
}

func (l *Lender) end(e *Entry, kind EventKind, idleFor time.Duration) {
	if l.remove(e) {
		l.events.push(Event{Kind: kind, Entry: e, Message: Message{IdleFor: idleFor}})
	}
}

// setFloor takes in one borrower's floor for a function.
func (l *Lender) setFloor(from string, m Message) {
	s, a, k := &l.shards[m.Shard], &l.borrowers[from].accounts[m.Shard], m.Function.Key
	if s.floors == nil {
		s.floors = map[Key]map[string]int{}
	}
	if s.floors[k] == nil {
		s.floors[k] = map[string]int{}
	}
	if a.floors == nil {
		a.floors = map[Key]floor{}
	}
	s.floors[k][from], a.floors[k] = m.Count, floor{Message: m}
	if m.Count == 0 {
		delete(a.floors, k)
		if delete(s.floors[k], from); len(s.floors[k]) == 0 {
			delete(s.floors, k)
		}
	}
	l.events.push(Event{Kind: Floored, From: from, Message: m})
}

// dropFloors forgets every borrower's floors for some functions, with no event.
func (l *Lender) dropFloors(s int, which func(Key) bool) {
	for k, floors := range l.shards[s].floors {
		if which(k) {
			delete(l.shards[s].floors, k)
			for id := range floors {
				delete(l.borrowers[id].accounts[s].floors, k)
			}
		}
	}
}
