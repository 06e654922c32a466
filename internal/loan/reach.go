package loan

import (
	"maps"
	"slices"
)

// This file is a borrower's knowledge of who answers, and its calls, which are repeated until one does.

const (
	// A lender that has been quiet for so many ticks cannot answer; after one more, its stream is given up.
	strandTicks = 2
	// surveyTicks is how long a lender that does answer may take over a shard before it counts as one that cannot.
	surveyTicks = 15
	// maxCalls bounds the calls that wait for one shard or one peer. Beyond it the oldest is dropped.
	maxCalls = 10_000
)

// A lender is a live instance as its borrower sees it.
type lender struct {
	connected, everConnected bool
	quiet, age               int  // the ticks since it was last heard, and since its stream was opened
	refuses                  bool // a dial has failed since then
	renewed                  bool // it has renewed its heartbeat while it could not answer
	calls                    calls
}

// Met notes a live instance that takes part.
func (b *Borrower) Met(id string) { b.lenders[id] = new(lender) }

// Gone notes that it is dead, or has closed.
func (b *Borrower) Gone(id string) {
	b.Disconnected(id)
	for _, m := range b.lenders[id].calls.messages() {
		b.lenders[id].calls.finish(m.ID, b) // it hands out nothing any more
	}
	delete(b.lenders, id)
	for i := range b.homes {
		if h := &b.homes[i]; h.Holder == id {
			h.waited = strandTicks
		}
	}
	b.reroute()
}

// Connected notes a new stream to an instance.
func (b *Borrower) Connected(id string) {
	peer := b.lenders[id]
	peer.connected, peer.everConnected, peer.age = true, true, 0
	b.out.push(Envelope{id, Message{Kind: Ping}})
	for _, m := range peer.calls.messages() {
		b.out.push(Envelope{id, m})
	}
}

// Disconnected notes the end of that stream.
func (b *Borrower) Disconnected(id string) {
	b.lenders[id].connected = false
	for i := range b.homes {
		h := &b.homes[i]
		h.synced = h.synced && h.Holder != id
	}
}

// DialFailed notes that no new stream could be opened. For a newcomer that may only mean that it
// does not know this instance yet.
func (b *Borrower) DialFailed(id string) {
	if peer := b.lenders[id]; peer.everConnected {
		peer.refuses = true
		b.reroute()
	}
}

// Renewed notes a new heartbeat of the instance's.
func (b *Borrower) Renewed(id string) {
	peer := b.lenders[id]
	peer.renewed = peer.quiet > strandTicks+1 // an earlier one may be its last, shown late
}

// Reachable reports whether an instance has a stream, and answers on it.
func (b *Borrower) Reachable(id string) bool {
	peer := b.lenders[id]
	return peer != nil && peer.connected && peer.quiet < strandTicks
}

// Lost reports whether an instance seems unable to answer, if only for a moment.
func (b *Borrower) Lost(id string) bool {
	peer := b.lenders[id]
	return peer != nil && (peer.refuses || peer.quiet >= strandTicks)
}

// Unreachable reports whether an instance has failed to answer for some time.
func (b *Borrower) Unreachable(id string) bool {
	peer := b.lenders[id]
	return peer != nil && peer.quiet > strandTicks
}

// Tick is called about once a second. Silence is counted in ticks, so a pause of this instance's own counts as one.
func (b *Borrower) Tick() {
	for _, id := range slices.Sorted(maps.Keys(b.lenders)) {
		if peer := b.lenders[id]; id != b.self {
			if peer.quiet++; peer.connected && peer.quiet > strandTicks && peer.age > strandTicks {
				b.notices.push(Notice{Kind: Silent, Peer: id})
			} else if peer.age++; peer.connected {
				b.out.push(Envelope{id, Message{Kind: Ping}})
			}
		}
	}
	for i := range b.homes {
		if h := &b.homes[i]; !h.synced {
			h.waited++
		}
	}
	b.reroute()
}

// Stranded reports whether a shard's home cannot answer.
func (b *Borrower) Stranded(s int) bool {
	switch h, peer := &b.homes[s], b.lenders[b.homes[s].Holder]; {
	case h.Holder == b.self:
		return false
	case peer == nil:
		return h.waited >= strandTicks
	default:
		return b.Lost(h.Holder) || h.waited >= surveyTicks
	}
}

// reroute moves each ask to where it belongs now. An exact function's wait for a home that cannot
// answer until its shard has moved, unless that home is seen to be alive.
func (b *Borrower) reroute() {
	for s := range b.homes {
		h := &b.homes[s]
		if s != Own && !b.Stranded(s) {
			continue
		}
		for _, l := range sorted(h.loans) {
			switch peer := b.lenders[h.Holder]; {
			case l.Pod != nil:
			case b.place(l) != s:
				b.Return(l, 0)
				b.route(l)
			case peer != nil && peer.renewed:
				b.Return(l, 0)
				b.notices.push(Notice{Kind: Stranded, Loan: l, Peer: h.Holder})
			}
		}
	}
}

// calls are those that one shard's home, or one instance, has yet to confirm.
type calls struct{ pending []call } // oldest first

type call struct {
	owner   any
	message Message
}

func (c *calls) add(b *Borrower, owner any, m Message) Message {
	if len(c.pending) == maxCalls {
		b.notices.push(Notice{Kind: Finished, Call: c.pending[0].owner, Failure: &Failure{Text: "too many calls wait for an instance that does not answer"}})
		c.pending = c.pending[1:]
	}
	b.ids++
	m.ID = b.ids
	c.pending = append(c.pending, call{owner, m})
	return m
}

func (c *calls) messages() (messages []Message) {
	for _, call := range c.pending {
		messages = append(messages, call.message)
	}
	return messages
}

func (c *calls) finish(id uint64, b *Borrower) bool {
	i := slices.IndexFunc(c.pending, func(c call) bool { return c.message.ID == id })
	if i < 0 {
		return false
	}
	done := c.pending[i]
	if i == 0 {
		c.pending[0], c.pending = call{}, c.pending[1:]
	} else {
		c.pending = slices.Delete(c.pending, i, i+1)
	}
	if h := &b.homes[done.message.Shard]; h.receipt == id {
		h.clocks = nil
	}
	b.notices.push(Notice{Kind: Finished, Call: done.owner})
	return true
}

// Call has a shard's home carry out a call, whoever that is by then.
func (b *Borrower) Call(s int, owner any, m Message) {
	m.Shard = s
	b.send(s, b.homes[s].calls.add(b, owner, m))
}

// Note is Call for a loan's pod.
func (b *Borrower) Note(l *Loan, m Message) {
	m.Kind, m.Pod = Note, &Pod{Name: l.Pod.Name}
	b.Call(l.shard, nil, m)
}

// Broadcast has every other live instance carry out a call, and returns how many calls that is.
func (b *Borrower) Broadcast(owner any, m Message) int {
	m.Shard = Own
	for _, id := range slices.Sorted(maps.Keys(b.lenders)) {
		if peer := b.lenders[id]; id != b.self {
			if m := peer.calls.add(b, owner, m); peer.connected {
				b.out.push(Envelope{id, m})
			}
		}
	}
	return len(b.lenders) - 1
}
