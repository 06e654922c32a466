package replica_test

import (
	"fmt"
	"slices"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/loan"
	"github.com/poolmgr/poolmgr/internal/replica"
	"github.com/poolmgr/poolmgr/internal/shard"
)

// This file is the least host that a Node can have: its life, and its callers. home_test.go has its pods.

type instance struct {
	*world
	node   *replica.Node
	member *member
	conns  map[replica.Link]*conn

	lag, watchedAt         int
	freshUntil             int
	frozen, closing, ended bool
	backlog                []func()
	troubledUntil          int // its latest cut or freeze
	excusedUntil           int // its requests from before this may have been written off

	waiting  []*request
	borrowed []*borrowed
	bad      map[*pod]bool
	evicting int

	home
}

// A request is one call, and then its lease.
type request struct {
	by       *instance
	function *function
	ask      *loan.Loan
	began    int
	over     bool
}

type borrowed struct {
	loan               *loan.Loan
	pod                *pod // nil if it has failed open
	function           *function
	leases             int
	stands             bool
	lastUsed, patience int
}

func (w *world) start() {
	in := &instance{world: w, lag: w.upTo(1), bad: map[*pod]bool{}}
	if w.chance(3) {
		in.lag = w.upTo(maxLag)
	}
	w.instances = append(w.instances, in)
	in.join()
	in.node = replica.New(in, in.id())
	for _, m := range w.members {
		in.sawMember(*m)
	}
	w.at(w.now, in, in.tick)
}

func (in *instance) id() string  { return in.member.ID }
func (in *instance) fresh() bool { return in.now < in.freshUntil }

func (in *instance) knows(id string) bool {
	return slices.ContainsFunc(in.node.Members(), func(m replica.Member) bool { return m.ID == id })
}

func (in *instance) join() {
	in.member = &member{Member: replica.Member{ID: fmt.Sprint("i", len(in.members))}, instance: in}
	in.members, in.conns, in.home = append(in.members, in.member), map[replica.Link]*conn{}, home{}
	in.log("%s joins", in.id())
	in.beat()
}

// beat renews the heartbeat. An instance that was taken for dead starts afresh.
func (in *instance) beat() {
	switch m := in.member; {
	case !m.dead:
		m.Beat, m.Closing, m.beatAt, in.freshUntil = m.Beat+1, in.closing, in.now, in.now+timeout
		in.publishMember(m)
	case in.closing:
		in.ended = true
	default:
		in.reach("instances that woke after they were replaced")
		in.hangUpAll()
		in.borrowed = nil
		in.join()
		in.node.Rejoin(in.id())
	}
}

func (in *instance) hangUpAll() {
	for _, c := range in.world.conns {
		if slices.Contains(c.ids[:], in.id()) {
			in.hangUp(c)
		}
	}
}

// handle takes in one event, and does all that follows from it.
func (in *instance) handle(event func()) {
	if in.ended {
		return
	}
	event()
	for steps := 0; !in.ended && (in.node.Step() || in.tendPods() || in.tendCallers() || in.node.Step()); steps++ {
		if steps > 10_000 {
			in.fail("%s spins", in.id())
			return
		}
	}
}

func (in *instance) tick() {
	if in.now >= in.member.beatAt+timeout/3 {
		in.beat()
	}
	in.node.Tick(timeout / tick)
	for _, m := range in.members {
		if in.node.Ready() && in.knows(m.ID) && in.conns[replica.Link{Peer: m.ID}] == nil {
			in.dial(m)
		}
	}
	for _, b := range slices.Clone(in.borrowed) {
		if b.leases == 0 && in.now > b.lastUsed+b.patience {
			in.stop(b)
		}
	}
	in.auditStrays()
	if keeper := in.node.Keeper; in.closing && len(in.borrowed)+in.evicting == 0 && keeper.Settled() && keeper.Held() == 0 && !in.node.Borrower.Owes() && !in.ownsPods() {
		in.log("%s has closed", in.id())
		in.reach("instances that closed")
		in.member.left, in.ended = true, true
		in.publishMember(in.member)
		in.hangUpAll()
	}
	in.at(in.now+tick, in, in.tick)
}

func (in *instance) close() {
	in.log("%s closes", in.id())
	in.closing = true
	in.beat()
	for len(in.waiting) > 0 {
		in.answer(in.waiting[0])
	}
	for _, b := range slices.Clone(in.borrowed) {
		in.stop(b)
	}
	in.node.Replan()
}

func (in *instance) sawMember(m member) {
	switch {
	case m.ID == in.id():
	case m.dead || m.left:
		in.node.Gone(m.ID, m.left)
		delete(in.conns, replica.Link{Peer: m.ID})
		delete(in.conns, replica.Link{Peer: m.ID, Lending: true})
	default:
		in.node.Saw(m.Member)
	}
}

func (in *instance) sawPod(p *pod, r record, gone bool) {
	if gone || r.state == backend.StateDraining {
		in.bad[p] = true
		for _, b := range slices.Clone(in.borrowed) {
			if b.pod == p {
				in.stop(b)
			}
		}
	}
}

func (in *instance) Facts(f *shard.Facts) {
	f.Healthy, f.Closing, f.Busy = in.fresh(), in.closing, in.busy()
}

func (in *instance) Message(replica.Link, loan.Message) {}

func (in *instance) acquire(f *function) {
	r := &request{by: in, function: f}
	in.log("%s asks for %s", in.id(), f.Name)
	in.waiting = append(in.waiting, r)
	if in.chance(5) {
		in.at(in.now+in.upTo(tick), in, func() { in.answer(r) })
	}
}

// answer ends a wait, if it has not ended.
func (in *instance) answer(r *request) {
	if i := slices.Index(in.waiting, r); i >= 0 {
		if in.waiting = slices.Delete(in.waiting, i, i+1); r.ask != nil && r.ask.Pod == nil {
			in.node.Borrower.Return(r.ask, 0)
		}
	}
}

// tendCallers gives one caller a standing loan, or asks for it.
func (in *instance) tendCallers() bool {
	for _, r := range in.waiting {
		i := slices.IndexFunc(in.borrowed, func(b *borrowed) bool { return b.stands && b.function == r.function })
		switch {
		case !in.fresh():
		case i >= 0:
			in.lease(r, in.borrowed[i])
			return true
		case r.ask == nil:
			r.ask = in.node.Borrower.Ask(r, loan.Message{Function: &r.function.Function})
			return true
		}
	}
	return false
}

func (in *instance) lease(r *request, b *borrowed) {
	in.answer(r)
	b.leases++
	if r.began = in.now; b.pod != nil {
		in.log("%s leases %s", in.id(), b.pod.name)
		in.checkLease(r, b.pod)
	}
	end := in.now + pick(in.world, []int{1, in.upTo(tick), in.upTo(4 * tick), in.upTo(maxRequest - maxLag)})
	in.at(end, nil, func() { r.over = true })
	in.at(end, in, func() {
		if b.leases, b.lastUsed = b.leases-1, in.now; !b.stands {
			in.stop(b)
		}
	})
}

func (in *instance) stop(b *borrowed) {
	i := slices.Index(in.borrowed, b)
	switch b.stands = false; {
	case i < 0:
	case b.leases == 0:
		in.borrowed = slices.Delete(in.borrowed, i, i+1)
		in.node.Borrower.Return(b.loan, 0)
	case !b.loan.Stopped:
		in.node.Borrower.Used(b.loan, 0, true)
	}
}

func (in *instance) Notice(n loan.Notice) {
	if n.Kind == loan.Finished {
		if evicted, ok := n.Call.([]*pod); ok {
			in.evicting--
			in.evictionEnded(evicted)
		}
		return
	}
	switch owner := n.Loan.Owner.(type) {
	case *borrowed:
		in.stop(owner)
	case *request:
		if n.Kind == loan.Granted {
			in.granted(owner, n.Loan)
		} else {
			in.reach("callers told that their home cannot be reached")
			in.answer(owner)
		}
	}
}

func (in *instance) granted(r *request, l *loan.Loan) {
	b := &borrowed{loan: l, function: r.function, stands: l.Standing && !l.Own(), lastUsed: in.now, patience: in.upTo(2 * timeout)}
	if l.Own() {
		in.reach("calls that failed open")
	} else {
		b.pod = in.pod(l.Pod.Name)
	}
	if in.bad[b.pod] || !in.fresh() || !slices.Contains(in.waiting, r) {
		in.node.Borrower.Return(l, 0)
		in.at(in.now+1, in, func() { r.ask = nil })
		return
	}
	l.Owner, in.borrowed = b, append(in.borrowed, b)
	in.lease(r, b)
}

func (in *instance) evict(f *function) {
	in.log("%s evicts %s", in.id(), f.Name)
	in.evicting++
	in.node.Borrower.Call(f.shard(), nil, loan.Message{Kind: loan.Evict, Function: &f.Function, All: true})
	in.node.Borrower.Call(f.shard(), in.evictionBegan(f), loan.Message{Kind: loan.Await, Function: &f.Function, All: true})
}
