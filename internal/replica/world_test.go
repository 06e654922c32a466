package replica_test

import (
	"container/heap"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/loan"
	"github.com/poolmgr/poolmgr/internal/replica"
	"github.com/poolmgr/poolmgr/internal/seeded"
	"github.com/poolmgr/poolmgr/internal/shard"
)

// This file is what lies around the instances of a history: time, the store and the network.

// Times, in tenths of a tick.
const (
	tick       = 10
	timeout    = 8 * tick // of a heartbeat
	maxRequest = 16 * tick
	longest    = maxRequest + timeout
	maxLag     = 2 * tick
	maxStall   = 3 * tick // a longer silence may have requests written off
)

var errUnknown = errors.New("no answer")

type world struct {
	random *rand.Rand
	now    int
	events events
	serial int
	rough  bool

	instances []*instance
	members   []*member
	pods      []*pod
	table     shard.Table
	conns     []*conn
	cuts      map[[2]*instance]int // until when

	truth
}

// A member is one id's heartbeat.
type member struct {
	replica.Member
	instance   *instance
	beatAt     int
	dead, left bool
}

// A pod is one in the store.
type pod struct {
	name     string
	function *function
	record
	loadedBy              *member
	loadedAt              int
	gone, evicted, served bool
	requests              []*request
}

type record struct {
	owner string
	state backend.State
	term  int64
}

type event struct {
	at, serial int
	on         *instance // nil for the store and the faults
	do         func()
}

type events []event

func (e events) Len() int      { return len(e) }
func (e events) Swap(i, j int) { e[i], e[j] = e[j], e[i] }
func (e *events) Push(x any)   { *e = append(*e, x.(event)) }
func (e *events) Pop() any     { *e = (*e)[:len(*e)-1]; return nil }
func (e events) Less(i, j int) bool {
	return e[i].at < e[j].at || e[i].at == e[j].at && e[i].serial < e[j].serial
}

func (w *world) at(at int, on *instance, do func()) {
	w.serial++
	w.events = append(w.events, event{at, w.serial, on, do})
	heap.Fix(&w.events, len(w.events)-1)
}

// run handles events until a time. Those of a frozen instance wait, in order.
func (w *world) run(until int) {
	for len(w.events) > 0 && w.events[0].at <= until && w.violation == "" {
		e := w.events[0]
		heap.Pop(&w.events)
		switch w.now = e.at; {
		case e.on == nil:
			e.do()
		case e.on.frozen:
			e.on.backlog = append(e.on.backlog, e.do)
		default:
			e.on.handle(e.do)
		}
	}
	w.now = until
}

func (w *world) upTo(n int) int     { return w.random.IntN(n + 1) }
func (w *world) chance(in int) bool { return w.rough && w.random.IntN(in) == 0 }
func pick[T any](w *world, s []T) T { return seeded.Pick(w.random, s...) }
func (w *world) delay() int {
	if w.chance(25) {
		return w.upTo(tick)
	}
	return w.upTo(1)
}

// call takes a call to the store and its answer back. It may be dropped, land late, or be held up by a freeze.
func (in *instance) call(land func() error, answered func(error)) {
	w, id := in.world, in.id()
	reply := func(at int, err error) {
		w.at(at, in, func() {
			if in.id() == id {
				answered(err)
			}
		})
	}
	switch {
	case w.chance(30):
		reply(w.now+1+w.delay(), errUnknown)
	case w.chance(20):
		w.reach("writes that landed after their caller gave up")
		reply(w.now+1+w.delay(), errUnknown)
		w.at(w.now+w.upTo(4*tick), nil, func() { _ = land() })
	default:
		w.at(w.now+w.delay(), pick(w, []*instance{nil, in}), func() { reply(w.now+1+w.delay(), land()) })
	}
}

// publish shows a change to every watch, in order and with that watch's lag.
func (w *world) publish(show func(*instance)) {
	for _, in := range w.instances {
		if !in.ended {
			in.watchedAt = max(in.watchedAt, w.now+in.lag)
			w.at(in.watchedAt, in, func() { show(in) })
		}
	}
}

func (w *world) publishMember(m *member) {
	seen := *m
	w.publish(func(in *instance) { in.sawMember(seen) })
}

func (w *world) publishPod(p *pod) {
	r, gone := p.record, p.gone
	w.publish(func(in *instance) { in.sawPod(p, r, gone) })
}

func (w *world) replaceTable(t shard.Table) error {
	if t.Revision != w.table.Revision+1 {
		return backend.ErrConflict
	}
	w.checkTable(&t)
	w.table = t
	if !w.chance(3) { // the table's watch is apart from the others, and may skip
		for _, in := range w.instances {
			w.at(w.now+w.upTo(maxLag), in, func() { in.node.SawTable(t) })
		}
	}
	return nil
}

func (w *world) updatePod(p *pod, from, to record) error {
	switch {
	case p.gone:
		return backend.ErrNotFound
	case p.record == to:
	case p.owner != from.owner || p.state != from.state:
		return backend.ErrConflict
	default:
		w.log("%s becomes %v", p.name, to)
		p.record = to
		w.publishPod(p)
	}
	return nil
}

func (w *world) deletePod(p *pod, owner string) error {
	switch {
	case p.gone:
		return backend.ErrNotFound
	case p.owner != owner:
		return backend.ErrConflict
	}
	w.log("%s deletes %s", owner, p.name)
	w.checkDelete(p)
	p.gone = true
	w.publishPod(p)
	return nil
}

func (w *world) list() (l replica.Listing) {
	for _, p := range w.pods {
		if !p.gone {
			details := fmt.Sprintf(`{"format":1,"mode":%q,"term":%d}`, p.function.mode(), p.term)
			l.Pods = append(l.Pods, backend.Status{
				Pod: backend.Pod{Name: p.name, Address: p.name}, Phase: backend.Ready,
				Record: backend.Record{Owner: p.owner, State: p.state, Function: p.function.Name, Details: details},
			})
		}
	}
	for _, m := range w.members {
		if !m.dead && !m.left {
			l.Members = append(l.Members, m.Member)
		}
	}
	return l
}

func (w *world) pod(name string) *pod {
	return w.pods[slices.IndexFunc(w.pods, func(p *pod) bool { return p.name == name })]
}

// bury does what the instances' clean-up does: it marks a silent one dead.
func (w *world) bury() {
	for _, m := range w.members {
		if !m.dead && !m.left && w.now > m.beatAt+timeout {
			w.log("%s is marked dead", m.ID)
			m.dead = true
			w.publishMember(m)
		}
	}
	w.at(w.now+tick/2, nil, w.bury)
}

// A conn is one stream. Its first end borrows, and its second lends.
type conn struct {
	ends   [2]*instance
	ids    [2]string
	sentTo [2]int // when the latest message for each end arrives
	broken bool
}

func (w *world) cutUntil(a, b *instance) int {
	return max(w.cuts[[2]*instance{a, b}], w.cuts[[2]*instance{b, a}])
}

// carry delivers something to one end of a stream, in order, if that end still uses it. A cut holds it back.
func (w *world) carry(c *conn, end int, deliver func(*instance, replica.Link)) {
	to, link := c.ends[end], replica.Link{Peer: c.ids[1-end], Lending: end == 1}
	c.sentTo[end] = max(c.sentTo[end], w.now+w.delay(), w.cutUntil(c.ends[0], c.ends[1]))
	w.at(c.sentTo[end], to, func() {
		if to.conns[link] == c {
			deliver(to, link)
		}
	})
}

// hangUp ends a stream. What is on its way may be lost.
func (w *world) hangUp(c *conn) {
	if w.chance(2) {
		c.broken = true
	}
	for end := range 2 {
		w.carry(c, end, (*instance).closed)
	}
}

func (in *instance) closed(link replica.Link) {
	delete(in.conns, link)
	in.node.Closed(link)
}

func (in *instance) dial(to *member) {
	w, peer, id := in.world, to.instance, in.id()
	switch {
	case w.cutUntil(in, peer) > w.now || peer.frozen:
	case peer.ended || peer.id() != to.ID || !peer.node.Ready() || !peer.knows(id):
		in.node.Borrower.DialFailed(to.ID)
	default:
		c := &conn{ends: [2]*instance{in, peer}, ids: [2]string{id, to.ID}}
		w.conns = append(w.conns, c)
		in.open(replica.Link{Peer: to.ID}, c)
		c.sentTo[1] = w.now
		w.at(w.now, peer, func() {
			if peer.id() == to.ID && peer.knows(id) {
				peer.open(replica.Link{Peer: id, Lending: true}, c)
			}
		})
	}
}

func (in *instance) open(link replica.Link, c *conn) {
	in.conns[link] = c
	in.node.Opened(link)
}

func (in *instance) Send(to replica.Link, m loan.Message) {
	c, end := in.conns[to], 1
	if to.Lending {
		end = 0
	}
	if !m.Valid() {
		in.fail("%s sends a message that is not valid: %+v", in.id(), m)
	}
	if c != nil && m.Kind == loan.Grant && in.chance(8) { // it is late, and its shard may move meanwhile
		d := in.upTo(maxStall)
		c.sentTo[end] = max(c.sentTo[end], in.now+d)
		if c.ends[end].trouble(d); in.chance(2) {
			in.at(in.now, in, in.close)
		}
	}
	if c != nil {
		in.carry(c, end, func(reader *instance, from replica.Link) {
			if !c.broken {
				reader.node.Receive(from, m)
			}
		})
	}
}

func (in *instance) Reset(link replica.Link) {
	if c := in.conns[link]; c != nil {
		in.hangUp(c)
		in.at(in.now, in, func() {
			if in.conns[link] == c {
				in.closed(link)
			}
		})
	}
}

type line struct {
	at     int
	format string
	args   []any
}

// log adds to the history, which is kept only when a failed seed is run again.
func (w *world) log(format string, args ...any) {
	if w.history != nil {
		*w.history = append(*w.history, line{w.now, format, args})
	}
}

func story(history []line) string {
	var b strings.Builder
	for _, l := range history {
		fmt.Fprintf(&b, "%5d %s\n", l.at, fmt.Sprintf(l.format, l.args...))
	}
	return b.String()
}
