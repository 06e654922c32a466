package poolmgr

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"time"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/agenda"
	"github.com/poolmgr/poolmgr/internal/format"
	"github.com/poolmgr/poolmgr/internal/link"
	"github.com/poolmgr/poolmgr/internal/loan"
	"github.com/poolmgr/poolmgr/internal/replica"
	"github.com/poolmgr/poolmgr/internal/shard"
)

// replicas is what an instance has only with Config.Peers. It runs package replica's Node, and
// passes what that says to the owner that it concerns.
//
// Such an instance has two halves. Its callers borrow every pod from the function's home, even
// when that is the instance itself. And it is home to the functions of some shards, where the
// rest of the Manager sees a borrower as one more waiter and one more lease.
type replicas struct {
	m       *manager
	node    *replica.Node
	links   *link.Links
	roster  *roster
	homes   *homes
	lending *lending
	loads   *loads
	gifts   *gifts
	catalog *catalog
	callers *callers

	orders   uint64        // numbers what this home has asked of others
	interval time.Duration // between ticks
	tickAt   instant
	healthy  bool    // as the Node was last told
	closedAt instant // or zero
	left     bool    // it has finished closing, and takes no more part
}

func newReplicas(m *manager, self string, random *rand.Rand) *replicas {
	r := &replicas{m: m, interval: min(m.cfg.HeartbeatTimeout/6, time.Second)}
	r.node, r.links = replica.New(nodeHost{r}, self), link.New(m.ctx, m.cfg.Peers, linkOwner{r}, r.interval, random)
	r.links.Rename(self)
	r.roster, r.homes, r.lending, r.loads, r.gifts, r.catalog, r.callers =
		newRoster(r), newHomes(r), &lending{replicas: r}, newLoads(r), newGifts(r), newCatalog(r), newCallers(r)
	return r
}

// An order is a Load or a Beg: who it is from or to, and its number.
type order struct {
	peer string
	id   uint64
}

func (r *replicas) newOrder(peer string) order {
	r.orders++
	return order{peer, r.orders}
}

// link returns the stream that the order travels on, as its sender or else its receiver names that.
func (o order) link(sender bool) replica.Link { return replica.Link{Peer: o.peer, Lending: sender} }

// listen opens the instance's port, whose address its first heartbeat has.
func (r *replicas) listen() error {
	if r == nil {
		return nil
	}
	return r.roster.listen()
}

// join waits until the instance has read the table, and has the pods of any shard that nobody held.
func (r *replicas) join(ctx context.Context) error {
	m := r.m
	m.wg.Go(r.homes.keepWatching)
	m.await(ctx, func() bool { return r.node.Keeper.Settled() || r.homes.hopeless() })
	m.lock()
	defer m.mu.Unlock()
	if !r.node.Ready() || r.homes.hopeless() {
		return fmt.Errorf("joining the peers of scope %q: %w", m.cfg.Scope, errors.Join(r.homes.err, ctx.Err()))
	}
	return nil
}

// step does one thing that is due, and reports whether there was one.
func (r *replicas) step() bool {
	if r == nil {
		return false
	}
	m, member := r.m, r.m.presence.member
	if healthy := m.presence.fresh(m.now) && m.presence.reachable() && !r.left; healthy != r.healthy {
		r.healthy = healthy
		r.node.Replan()
	}
	switch {
	case r.node.Self() != member.ID():
		r.rejoin(member.ID())
	case r.node.Step(), r.callers.step(), r.homes.step(), r.lending.step():
	case m.now >= r.tickAt:
		r.tick()
	default:
		return false
	}
	return true
}

// tick drives all that is repeated or counted. However long the process was paused, that is one tick.
func (r *replicas) tick() {
	r.tickAt = r.m.now + r.interval
	r.node.Tick(int(r.roster.heartbeatTimeout / r.interval))
	r.roster.tick()
	r.homes.tick()
	r.loads.tick()
	r.gifts.tick()
	r.catalog.tick()
	r.callers.tick()
}

func (r *replicas) deadline() instant {
	if r == nil {
		return 0
	}
	return agenda.Earliest(r.tickAt, r.callers.agenda.Deadline())
}

// rejoin starts afresh under a new id. The instance's pods have been dropped already.
func (r *replicas) rejoin(id string) {
	for s := range shard.Count {
		r.homes.drop(s)
	}
	r.callers.loseAll("this instance was taken for dead")
	r.withdraw()
	r.node.Rejoin(id)
	r.links.Rename(id)
}

// close fails the instance's callers, and starts to give its shards away. It returns how long
// requests may need, those of a peer that has just crashed included.
func (r *replicas) close() time.Duration {
	r.closedAt = r.m.now
	r.callers.dismiss(ErrClosed, func(key) bool { return true })
	r.withdraw()
	r.homes.markAll()
	return r.roster.longest() + r.roster.heartbeatTimeout
}

// withdraw ends all that the instance is doing for other homes.
func (r *replicas) withdraw() {
	r.loads.cancel(func(string) bool { return true })
	r.gifts.decline(func(order) bool { return true })
}

// broken ends all that was ordered on a stream.
func (r *replicas) broken(l replica.Link) {
	r.loads.broken(l)
	r.gifts.broken(l)
}

// configured follows the setting or the removal of a pool's environment.
func (r *replicas) configured(p *pool, limitsChanged bool) {
	if p.removed {
		r.callers.dismiss(ErrUnknownEnvironment, func(k key) bool { return k.Environment == p.env.Name })
		r.gifts.decline(func(order) bool { return false })
	} else if limitsChanged {
		r.callers.reconfigure(p)
	}
	r.catalog.changed(p)
}

// shareDoubt tells the other replicas of a pod that has failed a probe, so that they make their own sooner.
func (r *replicas) shareDoubt(pod string) {
	if r != nil {
		for id := range r.roster.peers {
			r.node.Send(replica.Link{Peer: id}, loan.Message{Kind: loan.Doubt, Text: pod})
		}
	}
}

// leave ends a closing instance's part once it has no loan, and has left its shards and their
// pods to others. It reports whether that is so.
func (r *replicas) leave() bool {
	if r != nil && !r.left {
		r.left = !r.m.presence.member.Joined() || r.callers.every.Len() == 0 && r.homes.vacated() && !r.node.Borrower.Owes()
	}
	return r == nil || r.left
}

// abort ends the part of an instance that has failed to start.
func (r *replicas) abort() {
	if r != nil {
		r.left = true
	}
}

// unclaimed counts the pods that the instance has let go of, and that no peer has taken.
func (r *replicas) unclaimed() (n int) {
	if r != nil && !r.left {
		for range r.homes.unclaimed {
			n++
		}
	}
	return n
}

// describe adds the instance's part in the shards to its heartbeat.
func (r *replicas) describe(h *format.Heartbeat) {
	if h.Left = r.left && r.node.Borrower.Clear(); !h.Left {
		h.Peers = &format.Peers{Address: r.roster.contact.Address, Key: r.roster.contact.Key, MaxFunctionTimeout: h.MaxFunctionTimeout}
	}
	h.Handover, h.MaxFunctionTimeout = true, r.roster.longest()
}

// nodeHost is the [replica.Host].
type nodeHost struct{ *replicas }

func (r nodeHost) Facts(f *shard.Facts) {
	f.Healthy, f.Closing, f.Busy = r.healthy, r.m.closed, r.homes.busy()
}

func (r nodeHost) Send(to replica.Link, m loan.Message) { r.links.Send(to, m) }
func (r nodeHost) Reset(l replica.Link)                 { r.links.Reset(l) }
func (r nodeHost) Move(step shard.Step)                 { r.homes.move(step) }
func (r nodeHost) Notice(n loan.Notice)                 { r.callers.notice(n) }
func (r nodeHost) Event(e loan.Event)                   { r.lending.event(e) }

func (r nodeHost) Message(from replica.Link, m loan.Message) {
	switch m.Kind {
	case loan.Has:
		r.catalog.heard(from.Peer, m)
	case loan.Doubt:
		r.m.nodes.detector.Hint(r.m.now, m.Text, true)
	case loan.Beg:
		r.gifts.begged(order{from.Peer, m.ID}, m.Text)
	case loan.Gift:
		r.gifts.accept(from.Peer, m)
	case loan.Load, loan.Redact:
		r.loads.run(order{from.Peer, m.ID}, m)
	case loan.Loaded:
		r.loads.loaded(order{from.Peer, m.ID}, m)
	case loan.Abort:
		if cancel := r.loads.running[order{from.Peer, m.ID}]; cancel != nil {
			cancel(errUnwanted)
		} else {
			r.gifts.decline(func(o order) bool { return o == order{from.Peer, m.ID} })
		}
	}
}

// linkOwner is the [link.Owner].
type linkOwner struct{ *replicas }

func (r linkOwner) Lock()   { r.m.lock() }
func (r linkOwner) Unlock() { r.m.unlock() }

func (r linkOwner) Opened(l replica.Link) {
	r.node.Opened(l)
	r.m.report.log(slog.LevelDebug, "connected to a peer", "instance", l.Peer, "lending", l.Lending)
	r.broken(l)
	r.catalog.opened(l)
}

func (r linkOwner) Received(l replica.Link, m loan.Message) { r.node.Receive(l, m) }

func (r linkOwner) Closed(l replica.Link, err error) {
	r.node.Closed(l)
	if r.broken(l); !l.Lending {
		r.roster.failed(l.Peer, err)
	}
}

func (r linkOwner) DialFailed(peer string, err error) {
	r.node.Borrower.DialFailed(peer)
	r.roster.failed(peer, err)
}

// sawPod, sawPodGo and sawAll take in the reports of the watch.
func (r *replicas) sawPod(status backend.Status) {
	if r != nil {
		r.callers.sawPod(status)
	}
}

func (r *replicas) sawPodGo(name string) {
	if r != nil {
		r.callers.sawPodGo(name)
	}
}

func (r *replicas) sawAll(watch uint64) {
	if r != nil {
		r.callers.sawAll(watch)
		r.review()
	}
}

// sawHeartbeat and review keep the roster in step with the scope.
func (r *replicas) sawHeartbeat(h backend.Heartbeat) {
	if r != nil {
		r.roster.saw(h)
	}
}

func (r *replicas) review() {
	if r != nil {
		r.roster.review()
	}
}
