// Package replica is one instance's whole part in the protocol between replicas. It joins the
// shard table of package shard to the loans of package loan, and keeps both in step with who is alive.
//
// It is passive: messages, listings and ticks go in, and [Node.Step] tells its [Host] what follows.
package replica

import (
	"slices"

	"github.com/poolmgr/poolmgr/internal/loan"
	"github.com/poolmgr/poolmgr/internal/shard"
)

// A Link names one of the two streams between this instance and another: the one that it opened,
// on which it borrows, or the one that it accepted, on which it lends.
type Link struct {
	Peer    string
	Lending bool
}

// A Host is the instance around a Node. It has the pods, the callers and the streams.
type Host interface {
	// Facts fills in Healthy, Closing and Busy.
	Facts(*shard.Facts)
	// Send writes a message to a stream, or drops it if there is none. Reset closes a stream.
	Send(Link, loan.Message)
	Reset(Link)

	// Move, Notice and Event pass on what the Keeper, the Borrower and the Lender say.
	Move(shard.Step)
	Notice(loan.Notice)
	Event(loan.Event)
	// Message passes on one that is about a load or an environment.
	Message(Link, loan.Message)
}

// A Node's parts are for its Host to call, apart from the methods that the Node has too.
type Node struct {
	Keeper   *shard.Keeper
	Borrower *loan.Borrower
	Lender   *loan.Lender

	host    Host
	self    string
	members []Member       // the others, by id
	left    []string       // those that have gone since the latest listing began
	told    map[Link]int64 // for each open stream, the latest table that has crossed it
	local   []letter       // to the instance itself
	read    bool           // the table has been, so terms can be trusted
	replan  bool
}

type letter struct {
	link    Link
	message loan.Message
}

// New returns the Node of the instance with that id.
func New(host Host, self string) *Node {
	n := &Node{host: host, Borrower: loan.NewBorrower(self)}
	n.Rejoin(self)
	return n
}

// Rejoin starts afresh under a new id, with no shard, loan or stream. Asks, floors and calls go on.
func (n *Node) Rejoin(self string) {
	n.self, n.Keeper, n.Lender, n.told, n.local, n.read, n.replan = self, shard.NewKeeper(self), loan.NewLender(), map[Link]int64{}, nil, false, true
	n.Borrower.Rejoin(self)
	n.Lender.Connected(self)
}

// Self returns the instance's id.
func (n *Node) Self() string { return n.self }

// Ready reports whether the Node has read the table from the store. Until then it must open no
// stream, or it could borrow from a holder that has been replaced.
func (n *Node) Ready() bool { return n.read }

// Replan says that the Host's facts have changed, or that it has called the Keeper.
func (n *Node) Replan() { n.replan = true }

// Step has the Host do one thing, and returns false if there is none. What has become of a shard
// comes first, since no loan in it means anything before that.
func (n *Node) Step() bool {
	if step, ok := n.Keeper.Next(); ok {
		n.move(step)
	} else if event, ok := n.Lender.NextEvent(); ok && event.Kind == loan.Hushed {
		n.host.Reset(Link{event.From, true})
	} else if ok {
		n.host.Event(event)
	} else if notice, ok := n.Borrower.NextNotice(); ok && notice.Kind == loan.Silent {
		n.host.Reset(Link{notice.Peer, false})
	} else if ok {
		n.host.Notice(notice)
	} else if out, ok := n.Lender.NextMessage(); ok {
		n.Send(Link{out.To, true}, out.Message)
	} else if out, ok := n.Borrower.NextMessage(); ok {
		n.Send(Link{out.To, false}, out.Message)
	} else if len(n.local) > 0 {
		first := n.local[0]
		n.local[0], n.local = letter{}, n.local[1:]
		n.Receive(first.link, first.message)
	} else if n.replan {
		n.plan()
	} else {
		return false
	}
	return true
}

func (n *Node) plan() {
	var facts shard.Facts
	for _, m := range n.members {
		facts.Peers = append(facts.Peers, shard.Peer{ID: m.ID, Closing: m.Closing, Reachable: n.Borrower.Reachable(m.ID)})
	}
	n.host.Facts(&facts)
	n.replan = false
	n.Keeper.Plan(facts)
}

func (n *Node) move(step shard.Step) {
	n.host.Move(step)
	switch step.Kind {
	case shard.List:
		n.left = nil
	case shard.Opened:
		n.Lender.Open(step.Shard)
	case shard.Freeze, shard.Thaw:
		n.Lender.SetFrozen(step.Shard, step.Kind == shard.Freeze)
	case shard.Drop:
		n.Lender.Drop(step.Shard)
	}
}

// Tick is called about once a second. After patience of them, a silent borrower is written off.
func (n *Node) Tick(patience int) {
	if slices.ContainsFunc(n.Lender.Borrowers(), n.stranger) {
		n.Keeper.Suspect()
	}
	n.Keeper.Tick()
	n.Borrower.Tick()
	n.Lender.Tick(n.self, patience)
	n.replan = true
}

// Send sends a message, to the instance itself too. A newer table goes ahead of it, so a message
// never speaks of a term that its reader does not know.
func (n *Node) Send(to Link, m loan.Message) {
	table := n.Keeper.Table()
	switch told, open := n.told[to]; {
	case to.Peer == n.self:
		n.local = append(n.local, letter{Link{n.self, !to.Lending}, m})
	case !open:
	case told < table.Revision:
		n.told[to] = table.Revision
		n.host.Send(to, loan.Message{Kind: loan.Table, Term: table.Revision, Text: table.Encode()})
		fallthrough
	default:
		n.host.Send(to, m)
	}
}

// Receive takes in a message from a stream that is open. Step must have returned false since the last.
func (n *Node) Receive(from Link, m loan.Message) {
	switch {
	case m.Kind == loan.Table:
		if n.told[from] = max(n.told[from], m.Term); m.Term <= n.Keeper.Table().Revision {
			return
		}
		if t, err := shard.Decode(m.Term, m.Text); err == nil {
			n.SawTable(t)
		}
		return
	case from.Lending:
		n.Lender.Receive(from.Peer, m)
	default:
		n.replan = n.replan || !n.Borrower.Reachable(from.Peer)
		n.Borrower.Receive(from.Peer, m)
	}
	if m.ForHost(from.Lending) {
		n.host.Message(from, m)
	}
}

// Opened notes a new stream to or from a member, in place of any that it had.
func (n *Node) Opened(link Link) {
	if n.told[link] = 0; link.Lending {
		n.Lender.Connected(link.Peer)
	} else {
		n.Borrower.Connected(link.Peer)
	}
}

// Closed notes the end of a stream that was opened.
func (n *Node) Closed(link Link) {
	if _, open := n.told[link]; !open {
		return
	}
	if delete(n.told, link); link.Lending {
		n.Lender.Disconnected(link.Peer)
	} else {
		n.Borrower.Disconnected(link.Peer)
	}
	n.replan = true
}

// SawTable takes in a table from anywhere.
func (n *Node) SawTable(t shard.Table) {
	if n.Keeper.Saw(t) {
		n.followTable()
	}
}

// Written takes in the outcome of a Write, and tells the others of a new table.
func (n *Node) Written(t *shard.Table, err error) {
	n.Keeper.Written(t, err)
	n.followTable()
	for _, m := range n.members {
		n.Send(Link{Peer: m.ID}, loan.Message{Kind: loan.Ping})
	}
}

func (n *Node) followTable() {
	n.Borrower.Saw(n.Keeper.Table())
	n.replan = true
}
