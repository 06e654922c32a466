package loan

import (
	"maps"
	"slices"

	"github.com/poolmgr/poolmgr/internal/format"
	"github.com/poolmgr/poolmgr/internal/identity"
)

// This file is how a lender learns what is on loan: after a move, after a new stream, and from silence.

// maxCleared is how many are remembered, against a Clock from a holder that had not seen them go.
const maxCleared = 16

// Begin starts a term of a shard. The borrowers are the live instances that take part, this one included.
func (l *Lender) Begin(s int, term int64, borrowers []string) {
	l.shards[s] = lending{term: term, held: true, expected: slices.Clone(borrowers)}
	for _, id := range borrowers {
		l.borrower(id)
	}
}

// Presume notes a pod that has been taken, and has a Held event for each loan that may be on it.
// Holder is the instance that had it and must account for it, if any.
func (l *Lender) Presume(s int, pod, holder string, standing bool) {
	for _, id := range l.shards[s].expected {
		l.presume(s, pod, id, standing).needsClock = id == holder
	}
	if holder != "" && !slices.Contains(l.shards[s].expected, holder) {
		l.writeOffUnknown(s, pod, holder, standing)
	}
}

func (l *Lender) presume(s int, pod, id string, standing bool) *Entry {
	a, e := &l.borrowers[id].accounts[s], &Entry{Borrower: id, Shard: s, Pod: pod, Standing: standing, presumed: true}
	if a.presumed == nil {
		a.presumed = map[string]*Entry{}
	}
	a.presumed[pod] = e
	l.events.push(Event{Kind: Held, Entry: e})
	return e
}

// writeOffUnknown accounts for whatever a dead instance had on a pod.
func (l *Lender) writeOffUnknown(s int, pod, id string, standing bool) {
	e := &Entry{Borrower: id, Shard: s, Pod: pod, Standing: standing, ended: true}
	l.events.push(Event{Kind: Held, Entry: e})
	l.events.push(Event{Kind: WrittenOff, Entry: e})
}

// Open starts to lend in a shard whose pods have all been taken.
func (l *Lender) Open(s int) {
	l.shards[s].open = true
	for _, id := range l.Borrowers() {
		l.survey(id, s)
	}
}

// Expected returns the borrowers that have yet to say what they have from before the shard's term.
func (l *Lender) Expected(s int) []string { return l.shards[s].expected }

// SetFrozen says whether a shard is about to move.
func (l *Lender) SetFrozen(s int, frozen bool) {
	lending := &l.shards[s]
	if lending.frozen = frozen; !frozen {
		for _, done := range lending.done {
			l.send(done.To, s, done.Message)
		}
		lending.done = nil
	}
}

// Drop forgets a shard, with no event for its entries.
func (l *Lender) Drop(s int) {
	l.shards[s] = lending{}
	for _, b := range l.borrowers {
		for _, e := range b.accounts[s].all() {
			e.ended = true
		}
		b.accounts[s] = account{}
	}
}

// Connected notes a borrower's new stream, in place of any that it had.
func (l *Lender) Connected(id string) {
	b := l.borrower(id)
	l.Disconnected(id)
	b.connected, b.quiet = true, 0
	for s := range l.shards {
		if l.shards[s].open {
			l.survey(id, s)
		}
	}
}

// Disconnected ends a borrower's asks, which it will make again. Its loans stand.
func (l *Lender) Disconnected(id string) {
	b := l.borrower(id)
	b.connected = false
	for s := range b.accounts {
		a := &b.accounts[s]
		a.synced = false
		for _, e := range sorted(a.entries) {
			if e.unconfirmed = true; e.Pod == "" {
				l.end(e, Ended, 0)
			}
		}
		for k, f := range a.floors {
			a.floors[k] = floor{f.Message, true}
		}
	}
}

func (l *Lender) survey(id string, s int) { l.send(id, s, Message{Kind: Survey}) }

func (l *Lender) hold(from string, e *Entry, m Message) {
	kind := Reported
	if e == nil {
		kind, e = Held, l.add(from, m)
		e.Pod, e.Standing = m.Pod.Name, m.Standing
	}
	if e.unconfirmed, e.Stopped, e.probe = false, m.Stopped, nil; e.recall != nil {
		l.send(from, m.Shard, *e.recall)
	}
	l.events.push(Event{Kind: kind, Entry: e, Message: m})
}

// clock takes in what a pod's old holder knew. A borrower that it names is presumed to have its loan
// until it answers, or is known to have gone.
func (l *Lender) clock(e *Entry, m Message) {
	if e == nil || !e.needsClock {
		return
	}
	e.needsClock = false
	l.events.push(Event{Kind: Clocked, Message: m})
	for _, id := range m.Borrowers {
		switch b := l.borrowers[id]; {
		case b == nil && !slices.Contains(l.cleared, id):
			l.writeOffUnknown(m.Shard, e.Pod, id, e.Standing)
		case b != nil && !b.accounts[m.Shard].answered && b.accounts[m.Shard].presumed[e.Pod] == nil:
			l.presume(m.Shard, e.Pod, id, e.Standing)
		}
	}
}

// synced ends whatever the borrower has not named.
func (l *Lender) synced(id string, s int) {
	a := &l.borrowers[id].accounts[s]
	a.synced, a.answered = true, true
	for _, e := range a.all() {
		switch {
		case e.needsClock:
			l.end(e, WrittenOff, 0)
		case e.presumed:
			l.end(e, Ended, format.Longest) // it says nothing of the pod's last use
		case e.unconfirmed:
			l.end(e, Ended, 0)
		}
	}
	l.clearFloors(id, s, false)
	l.expectNoMore(id, s)
}

func (l *Lender) clearFloors(id string, s int, all bool) {
	floors := l.borrowers[id].accounts[s].floors
	for _, k := range slices.SortedFunc(maps.Keys(floors), identity.Compare) {
		if f := floors[k]; all || f.unconfirmed {
			f.Count = 0
			l.setFloor(id, f.Message)
		}
	}
}

func (l *Lender) expectNoMore(id string, s int) {
	l.shards[s].expected = slices.DeleteFunc(l.shards[s].expected, func(other string) bool { return other == id })
}

// Tick is called about once a second. Silence is counted in ticks, so a pause of this instance's
// own counts as one. After patience of them, a borrower's requests stop counting against limits.
// Its standing loans stay, since it may go on using them for as long as it lives.
func (l *Lender) Tick(self string, patience int) {
	for _, id := range l.Borrowers() {
		b := l.borrowers[id]
		if id == self {
			continue
		}
		if b.quiet++; b.quiet > patience && b.connected {
			l.Disconnected(id)
			l.events.push(Event{Kind: Hushed, From: id})
		}
		for s := range b.accounts {
			a := &b.accounts[s]
			if a.synced || !l.shards[s].open {
				a.waited = 0
			} else if a.waited++; a.waited > patience || b.quiet > patience && a.answered {
				l.giveUp(id, s, WrittenOff, false)
			}
		}
	}
}

// Borrowers returns the instances that the Lender takes to be alive.
func (l *Lender) Borrowers() []string { return slices.Sorted(maps.Keys(l.borrowers)) }

// Gone ends all that an instance had. It is written off, unless the instance has said that none
// of its requests is running.
func (l *Lender) Gone(id string, clear bool) {
	l.Disconnected(id)
	kind := WrittenOff
	if clear {
		kind, l.cleared = Ended, append(l.cleared[max(len(l.cleared)-maxCleared, 0):], id)
	}
	for s := range l.shards {
		l.giveUp(id, s, kind, true)
		l.clearFloors(id, s, true)
	}
	delete(l.borrowers, id)
}

func (l *Lender) giveUp(id string, s int, kind EventKind, all bool) {
	for _, e := range l.borrowers[id].accounts[s].all() {
		if e.needsClock && all {
			l.end(e, WrittenOff, 0)
		} else if all || !e.Standing {
			l.end(e, kind, 0)
		}
	}
	l.expectNoMore(id, s)
}

func (a *account) all() []*Entry {
	entries := sorted(a.entries)
	for _, pod := range slices.Sorted(maps.Keys(a.presumed)) {
		entries = append(entries, a.presumed[pod])
	}
	return entries
}
