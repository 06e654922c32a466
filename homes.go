package poolmgr

import (
	"errors"
	"fmt"
	"log/slog"
	"slices"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/claim"
	"github.com/poolmgr/poolmgr/internal/format"
	"github.com/poolmgr/poolmgr/internal/loan"
	"github.com/poolmgr/poolmgr/internal/podlife"
	"github.com/poolmgr/poolmgr/internal/replica"
	"github.com/poolmgr/poolmgr/internal/scope"
	"github.com/poolmgr/poolmgr/internal/shard"
	"github.com/poolmgr/poolmgr/internal/shrink"
)

var errMoved = errors.New("the function's shard has moved")

// homes follows the shards in and out. Package shard decides on their moves, and this takes and
// lets go of their pods, and says what their functions may do meanwhile.
type homes struct {
	*replicas
	table
	shards     [shard.Count]home
	suspects   shrink.Map[*scope.Pod, *scope.Pod] // pods of shards that are held here, which this instance lacks
	surveying  shard.Set                          // those whose borrowers are about to say what they have
	failedOpen int                                // pods
	last       bool                               // as the pods were last told
}

// A home is what the instance has in one shard. While another holds that, it is only what has failed open.
type home struct {
	functions shrink.Map[*function, *function]
	pods      shrink.Map[*pod, *pod]
	unsettled int     // pods whose record would mislead the next holder
	taking    int     // pods that have been listed, and are not yet taken
	surveyEnd instant // when its borrowers have had their time to say what they have
}

func newHomes(r *replicas) *homes {
	return &homes{replicas: r, table: table{store: r.m.cfg.Backend.(backend.Replicated)}}
}

func (h *homes) of(f *function) *home { return &h.shards[shard.For(f.key)] }

func (h *homes) state(s int) shard.State {
	state, _ := h.node.Keeper.State(s)
	return state
}

// enter counts a function's new pod, and returns the shard and the term that it is held in. With no home here, it fails open.
func (h *homes) enter(p *pod) (s int, term int64) {
	s = shard.For(p.function.key)
	h.shards[s].pods.Set(p, p)
	if state, term := h.node.Keeper.State(s); state != shard.Away {
		return s, term
	}
	h.failedOpen++
	return loan.Own, 0
}

// exit counts a pod out that has gone.
func (h *homes) exit(p *pod) {
	if pods := &h.of(p.function).pods; pods.Get(p) != nil {
		if pods.Delete(p); p.loans.shard == loan.Own {
			h.failedOpen--
		}
	}
}

// countUnsettled counts a pod in or out that keeps its shard from moving.
func (h *homes) countUnsettled(s, n int) {
	if h.shards[s].unsettled += n; h.state(s) == shard.Frozen {
		h.node.Replan()
	}
}

func (h *homes) move(step shard.Step) {
	s := step.Shard
	switch step.Kind {
	case shard.List:
		h.list()
		return
	case shard.Write:
		h.write(step.Table)
		return
	case shard.Drop:
		h.m.report.log(slog.LevelDebug, "a shard has moved away", "shard", s, "instance", h.node.Keeper.Table().Shards[s].Holder)
		h.drop(s)
	case shard.Opened:
		h.m.report.log(slog.LevelDebug, "took a shard", "shard", s, "pods", h.shards[s].pods.Len())
		h.surveying, h.shards[s].surveyEnd = h.surveying|1<<s, h.m.now+h.interval
		fallthrough
	case shard.Thaw:
		h.m.leftovers.view.ReconsiderAll()
	}
	h.mark(s)
}

// mark has all that a shard holds looked at again.
func (h *homes) mark(s int) {
	for p := range h.shards[s].pods.Values() {
		p.task.MarkDirty()
	}
	for f := range h.shards[s].functions.Values() {
		f.task.MarkDirty()
	}
	h.node.Replan()
}

func (h *homes) markAll() {
	for s := range h.shards {
		h.mark(s)
	}
}

// step does one thing that is due, and reports whether there was one. It tells the pods once a
// closing instance has nobody to leave them to. And it ends the wait for a shard's borrowers once
// those that can have answered: the pods that another may be using stay closed to limits.
func (h *homes) step() bool {
	if h.last != h.node.Keeper.Last() {
		h.last = !h.last
		h.markAll()
		return true
	}
	mayAnswer := func(id string) bool { return !h.node.Borrower.Lost(id) }
	for s := 0; h.surveying>>s != 0; s++ {
		if h.surveying.Has(s) && (h.m.now >= h.shards[s].surveyEnd || !slices.ContainsFunc(h.node.Lender.Expected(s), mayAnswer)) {
			h.surveying &^= 1 << s
			h.mark(s)
			return true
		}
	}
	return false
}

func (h *homes) tick() {
	h.forgetFailures(h.m.now - 2*h.interval)
	for _, p := range slices.Collect(h.suspects.Values()) {
		s := shard.For(p.Key())
		if state := h.state(s); p.Gone() || state == shard.Away {
			h.suspects.Delete(p)
		} else if state == shard.Open {
			h.suspects.Delete(p)
			h.node.Keeper.Audit(s)
		}
	}
}

// judge corrects the verdict on a pod that is not among the instance's own, and the pool that would
// adopt it. Only a function's home adopts its pods, and those of a shard only from a listing. They wait
// for that however long it takes. If the home still lacks one of those at the next tick, the store is asked.
func (h *homes) judge(p *scope.Pod, verdict scope.Verdict, pool *pool) (scope.Verdict, *pool) {
	record := p.Status.Record
	switch state := h.state(shard.For(p.Key())); {
	case record.Function == "", record.State == backend.StateReserved:
		_, given := h.gifts.given[p.Status.Pod.Name]
		verdict.Delete = verdict.Delete && !given
	case p.Details.Term != 0:
		verdict.Adopt, verdict.Delete = false, verdict.Delete && verdict.Abandoned
		if verdict.Delete {
			_, usable := recordedFunction(record, p.Details)
			verdict.Delete = !usable
		}
		if state != shard.Away && !p.Gone() {
			h.suspects.Set(p, p)
		}
	case verdict.Adopt && state == shard.Open && !h.m.closed:
		return verdict, h.m.anyPool(record.Environment)
	default:
		return verdict, nil
	}
	return verdict, pool
}

// busy returns the shards that cannot move yet.
func (h *homes) busy() shard.Set {
	busy := h.surveying
	for s := range h.shards {
		if h.shards[s].unsettled > 0 {
			busy |= 1 << s
		}
	}
	return busy
}

// listed takes the pods of the shards that have come to this instance. Caps do not hold that up.
func (h *homes) listed(l replica.Listing) {
	m := h.m
	shards, pods := h.node.Listed(l, h.healthy && m.presence.fresh(m.now), func(name string) bool { return m.fleet.pods.Get(name) != nil })
	for _, p := range pods {
		fn, ok := recordedFunction(p.Record, p.Details)
		if !ok {
			continue
		}
		if m.leftovers.view.Pod(p.Pod.Name) == nil {
			m.leftovers.view.SawPod(p.Status)
		}
		pool := h.m.anyPool(fn.Environment)
		f, reason := m.cache.get(pool, fn.key()), Reason("")
		if !f.inUse() {
			f.configure(&fn, false)
		}
		second := fn.Mode == Stateful && f.counts[podlife.Serving] > 0 // an earlier listing gave the first
		if !p.Keep || second || f.limits.mode != fn.Mode {
			reason = ReasonLeftover
		}
		taken := m.leftovers.adopt(m.leftovers.view.Pod(p.Pod.Name), p.Status, pool, f, m.now+p.Details.BusyFor, reason)
		taken.loans.listedUnder(p.Holder)
		h.shards[p.Shard].taking++
		pool.share.account.Shed()
	}
	for s := range h.shards {
		if shards.Has(s) && h.shards[s].taking == 0 {
			h.node.Keeper.Taken(s)
		}
	}
	h.roster.connect()
}

// taken notes the end of one listed pod's adoption.
func (h *homes) taken(p *pod, err error) {
	l := p.loans
	if !l.held() {
		return
	}
	if err == nil {
		l.presume()
	} else if errors.Is(err, backend.ErrConflict) {
		h.node.Keeper.Relist(l.shard)
	}
	if h.shards[l.shard].taking--; h.shards[l.shard].taking == 0 {
		h.node.Keeper.Taken(l.shard)
	}
	h.node.Replan()
}

// drop leaves a shard's pods for its next holder, with what only this instance knows of them.
func (h *homes) drop(s int) {
	m, home := h.m, &h.shards[s]
	var clocks []loan.Message
	for _, p := range slices.Collect(home.pods.Values()) {
		state := p.life.State()
		if p.loans.shard == loan.Own {
			continue
		} else if state == podlife.Adopting {
			m.fleet.forget(p)
			continue
		}
		served := state == podlife.Serving || state == podlife.Draining && p.template == nil
		if served && m.fleet.unmarked(p) { // the shard was taken from this instance, and its holder will not find the pod
			p.loans.dropAll()
			p.loans.writeOff()
			continue
		}
		// One that is being deleted needs a clock too, since the next holder may get there first.
		if clock, ok := p.loans.clock(); ok {
			clocks = append(clocks, clock)
		}
		if served {
			status := p.status
			if seen, _ := format.DecodePod(status.Record.Details); seen.Term <= p.loans.term { // or the next holder has it already
				status.Record = m.fleet.writer.Stored(p.writes)
			}
			p.loans.dropAll()
			m.fleet.endOffer(p, ReasonHandedOver)
			m.leftovers.view.SawPod(status)
		}
	}
	for f := range home.functions.Values() {
		f.refuseAll(errMoved)
		m.fleet.drainAll(f.reset(), ReasonSurplus)
	}
	home.taking, h.surveying = 0, h.surveying&^(1<<s)
	h.node.Borrower.Bequeath(s, clocks)
}

// vacated reports whether a closing instance has nothing left for a peer to take.
func (h *homes) vacated() bool {
	keeper := h.node.Keeper
	if !keeper.Settled() || !keeper.Last() && keeper.Held() != 0 {
		return false
	}
	for range h.unclaimed {
		return false
	}
	return true
}

// unclaimed yields the pods that the instance has let go of, and still owns.
func (h *homes) unclaimed(yield func(*scope.Pod) bool) {
	for p := range h.m.leftovers.view.Owned(h.node.Self()) {
		if p.Details.Term != 0 && p.Status.Record.State != backend.StateOffered && !yield(p) {
			return
		}
	}
}

// serve is [function.serve], as far as the function's shard allows.
func (h *homes) serve(f *function, noPod error) (more, roll claim.Demand) {
	if h.gifts.wants(f) {
		return f.serve(noPod)
	}
	if !h.lends(f) {
		return more, roll
	}
	if errors.Is(noPod, ErrPodElsewhere) {
		f.refuse(fmt.Errorf("%w, and has no Config.Peers", noPod))
	}
	more, roll = f.serve(noPod)
	if more.Pods+roll.Pods == 0 || more.Line == claim.Retry { // that only keeps a warm pod
		return more, roll
	}
	if !h.mayLoad(f) {
		return claim.Demand{}, claim.Demand{}
	}
	// With no sponsor it gets no new pod, and a roll drains the old one, as after an adoption.
	if f.setCalled(h.loads.sponsor(f) != ""); !f.called && more.Pods > 0 {
		f.task.MarkDirtyAt(h.tickAt)
		more = claim.Demand{}
	}
	return more, roll
}

// lends reports whether a function's waiters may be answered. While its shard moves, only a pod with no limit is lent.
func (h *homes) lends(f *function) bool {
	state := h.state(shard.For(f.key))
	return state != shard.Taking && (state != shard.Frozen || f.limits.concurrency == 0 && f.counts[podlife.Serving] > 0)
}

// mayLoad reports whether a function may have a new pod now.
func (h *homes) mayLoad(f *function) bool {
	switch state := h.state(shard.For(f.key)); {
	case h.m.closed, state == shard.Frozen:
		return false
	case state == shard.Away: // it fails open only for callers
		return f.waiters.len() > 0 && !f.pool.removed
	case h.surveying.Has(shard.For(f.key)) && f.live() > 0: // its pods may be about to open
		return false
	}
	return f.limits.mode != Stateful || !h.lending.lingers(f)
}
