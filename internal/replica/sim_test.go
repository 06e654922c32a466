package replica_test

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/format"
	"github.com/poolmgr/poolmgr/internal/loan"
	"github.com/poolmgr/poolmgr/internal/seeded"
	"github.com/poolmgr/poolmgr/internal/shard"
)

// This file is the histories, and what must hold in them. There is no goroutine and no clock, so a seed replays exactly.

type function struct {
	loan.Function
	stateful bool
}

var functions = []*function{
	{Function: loan.Function{Key: loan.Key{Name: "free"}, MaxPods: 1}},
	{Function: loan.Function{Key: loan.Key{Name: "capped"}, Concurrency: 1, MaxPods: 2, Exact: true}},
	{Function: loan.Function{Key: loan.Key{Name: "session"}, MaxPods: 1, Exact: true}, stateful: true},
	{Function: loan.Function{Key: loan.Key{Name: "serial"}, Concurrency: 1, MaxPods: 1, Exact: true}, stateful: true},
}

func functionNamed(name string) *function {
	return functions[slices.IndexFunc(functions, func(f *function) bool { return f.Name == name })]
}

func (f *function) shard() int { return shard.Of(f.Name) }

func (f *function) mode() string {
	if f.stateful {
		return format.Stateful
	}
	return "shared"
}

// truth is the account that the instances are checked against.
type truth struct {
	holders   map[[2]int64]string // by shard and term
	latest    map[*function]*pod  // that has been handed out
	evictedAt map[*function]int   // the latest time at which an eviction was under way
	evicting  map[*function]int
	violation string
	history   *[]line
	reached   map[string]int
}

var milestones = []string{
	"writes that landed after their caller gave up", "instances that woke after they were replaced", "instances that closed",
	"callers told that their home cannot be reached", "calls that failed open", "loans that outlived a move or a stream",
	"loans that were written off", "pods that had moved on when they were written", "evictions that ended", "sessions that outlived their home",
}

func TestTheProtocolHoldsWhateverHappens(t *testing.T) {
	reached, histories := map[string]int{}, 0
	seeded.Run(t, 500, func(t *testing.T, random *rand.Rand) {
		seed := random.Uint64()
		if histories++; simulate(seed, reached, nil) != "" {
			var history []line
			violation := simulate(seed, reached, &history)
			t.Errorf("\n%s%s", story(history), violation)
		}
	})
	// A simulation that no longer gets anywhere would pass too.
	for _, what := range milestones {
		if t.Logf("%9d %s", reached[what], what); reached[what] == 0 && histories >= 500 {
			t.Errorf("no history reached this: %s", what)
		}
	}
}

func TestAHistoryReplaysExactly(t *testing.T) {
	seeded.Run(t, 20, func(t *testing.T, random *rand.Rand) {
		var first, second []line
		seed := random.Uint64()
		simulate(seed, map[string]int{}, &first)
		simulate(seed, map[string]int{}, &second)
		if story(first) != story(second) {
			t.Errorf("first:\n%s\nthen:\n%s", story(first), story(second))
		}
	})
}

func simulate(seed uint64, reached map[string]int, history *[]line) (violation string) {
	w := &world{random: rand.New(rand.NewPCG(seed, 0)), cuts: map[[2]*instance]int{}, rough: true}
	w.truth = truth{holders: map[[2]int64]string{}, latest: map[*function]*pod{}, evictedAt: map[*function]int{}, evicting: map[*function]int{}, history: history, reached: reached}
	w.bury()
	for range 2 + w.upTo(1) {
		w.start()
	}
	favourite, faults := pick(w, functions), 2+w.upTo(6)
	for range 30 {
		w.run(w.now + w.upTo(tick))
		running := slices.DeleteFunc(slices.Clone(w.instances), func(in *instance) bool { return in.ended || in.closing || in.frozen })
		if len(running) == 0 {
			w.start()
			continue
		}
		in, f := pick(w, running), pick(w, []*function{favourite, favourite, pick(w, functions)})
		switch {
		case w.chance(faults):
			w.fault(in, len(running))
		case w.chance(25):
			in.handle(func() { in.evict(f) })
		default:
			in.handle(func() { in.acquire(f) })
		}
	}
	w.calm()
	return w.violation
}

func (w *world) fault(in *instance, running int) {
	d := pick(w, []int{1 + w.upTo(tick), timeout/2 + w.upTo(2*timeout)})
	switch other := pick(w, w.instances); w.upTo(6) {
	case 0, 1:
		if running < 4 {
			w.start()
		}
	case 2:
		in.handle(in.close)
	case 3:
		w.log("%s crashes", in.id())
		if in.ended, in.excusedUntil = true, w.now; w.chance(2) {
			in.hangUpAll()
		}
	case 4:
		in.freeze(d)
	case 5:
		w.log("%s is cut off from %s for %d", in.id(), other.id(), d)
		in.trouble(d)
		other.trouble(d)
		w.cuts[[2]*instance{in, other}] = max(w.cutUntil(in, other), w.now+d)
	default:
		w.log("the streams of %s break", in.id())
		in.trouble(1)
		in.hangUpAll()
	}
}

func (in *instance) freeze(d int) {
	in.log("%s freezes for %d", in.id(), d)
	in.trouble(d)
	in.frozen = true
	in.at(in.now+d, nil, func() {
		for in.frozen = false; len(in.backlog) > 0 && !in.frozen; {
			next := in.backlog[0]
			in.backlog = in.backlog[1:]
			in.handle(next)
		}
	})
}

// trouble notes a time in which the instance may be silent. Only a long one, or one that follows another closely, excuses anything.
func (in *instance) trouble(d int) {
	if d > maxStall || in.troubledUntil != 0 && in.now < in.troubledUntil+timeout/2 {
		in.excusedUntil = max(in.excusedUntil, in.now+d+timeout/2)
	}
	in.troubledUntil = max(in.troubledUntil, in.now+d)
}

// calm ends the faults, and checks that everything comes to rest.
func (w *world) calm() {
	w.log("calm")
	w.rough = false
	w.run(w.now)
	if !slices.ContainsFunc(w.instances, func(in *instance) bool { return !in.ended && !in.closing }) {
		w.start()
	}
	unrest := "no time has passed"
	for end := w.now + 15*longest; unrest != "" && w.violation == ""; unrest = w.unrest() {
		if w.run(w.now + 2*tick); w.now > end {
			w.fail("long after the last fault, %s", unrest)
		}
	}
}

func (w *world) unrest() string {
	held := map[string]int{}
	for s, holding := range w.table.Shards {
		i := slices.IndexFunc(w.instances, func(in *instance) bool { return !in.ended && in.id() == holding.Holder })
		if held[holding.Holder]++; i < 0 {
			return "a shard has no live holder"
		} else if state, term := w.instances[i].node.Keeper.State(s); state != shard.Open || term != holding.Term {
			return "a shard is not open"
		}
	}
	for _, in := range w.instances {
		switch {
		case in.ended:
		case in.closing || in.frozen || in.member.dead:
			return in.id() + " is still closing, or has not rejoined"
		case len(in.waiting)+in.evicting > 0:
			return in.id() + " has a caller that has not been answered"
		case len(in.asks) > 0 || slices.ContainsFunc(in.owned, func(p *owned) bool { return len(p.loans) > 0 }):
			return in.id() + " has a slot that is not free"
		case held[in.id()] < slices.Max(slices.Collect(maps.Values(held)))-1:
			return in.id() + " lacks its share of the shards"
		}
	}
	for _, p := range w.pods {
		if !p.gone && (p.state != backend.StateServing || p.owner != w.table.Shards[p.function.shard()].Holder) {
			return p.name + " is neither in use nor deleted"
		}
	}
	return ""
}

func (w *world) reach(what string) { w.reached[what]++ }

func (w *world) fail(format string, args ...any) {
	if w.violation == "" {
		w.violation = fmt.Sprintf(format, args...)
	}
}

// checkTable checks a write that is about to land: only its holder gives away the shard of a live instance.
func (w *world) checkTable(t *shard.Table) {
	for s, holding := range t.Shards {
		if old := w.table.Shards[s]; holding != old {
			if slices.ContainsFunc(functions, func(f *function) bool { return f.shard() == s }) {
				w.log("shard %d goes from %v to %v", s, old, holding)
			}
			if w.holders[[2]int64{int64(s), holding.Term}] = holding.Holder; holding.Term != t.Revision {
				w.fail("shard %d gets term %d in revision %d", s, holding.Term, t.Revision)
			}
		}
	}
}

func (w *world) checkTerm(id string, s int, term int64) {
	if holder := w.holders[[2]int64{int64(s), term}]; holder != id {
		w.fail("%s opens shard %d in term %d, whose holder is %q", id, s, term, holder)
	}
}

func (w *world) checkLease(r *request, p *pod) {
	f, id := p.function, r.by.id()
	p.requests = slices.DeleteFunc(append(p.requests, r), func(r *request) bool { return r.over })
	counted, pods := 0, 0
	for _, other := range p.requests {
		if other.began > other.by.excusedUntil {
			counted++
		}
	}
	for _, other := range w.pods {
		if other.function == f && other.served && !other.gone && other.state == backend.StateServing && !w.mayHaveDrained(other) {
			pods++
		}
	}
	switch latest := w.latest[f]; {
	case p.gone:
		w.fail("%s hands out %s, which has been deleted", id, p.name)
	case p.evicted:
		w.fail("%s hands out %s after its eviction had ended", id, p.name)
	case f.Concurrency != 0 && counted > f.Concurrency:
		w.fail("%s has %d requests at once", p.name, counted)
	case f.Exact && pods > f.MaxPods:
		w.fail("%s has %d pods", f.Name, pods)
	case !f.stateful || latest == nil:
	case latest == p:
		if p.owner != p.loadedBy.ID && p.loadedBy.dead {
			w.reach("sessions that outlived their home")
		}
	case p.served:
		w.fail("%s hands out %s after %s had replaced it", id, p.name, latest.name)
	case !p.served && w.evicting[f] == 0 && w.evictedAt[f] < latest.loadedAt:
		w.fail("the state in %s is lost: %s hands out %s", latest.name, id, p.name)
	}
	if !p.served {
		p.served, w.latest[f] = true, p
	}
}

// mayHaveDrained reports whether a pod's owner is about to record that it drains.
func (w *world) mayHaveDrained(p *pod) bool {
	return slices.ContainsFunc(w.members, func(m *member) bool {
		own := m.instance.find(p.name)
		return m.ID == p.owner && (own == nil || own.draining())
	})
}

func (w *world) checkDelete(p *pod) {
	if slices.ContainsFunc(p.requests, func(r *request) bool { return !r.over }) {
		w.fail("%s is deleted under a request", p.name)
	}
}

func (w *world) evictionBegan(f *function) (pods []*pod) {
	w.evicting[f]++
	for _, p := range w.pods {
		if p.function == f && p.served {
			pods = append(pods, p)
		}
	}
	return append(pods, &pod{function: f})
}

func (w *world) evictionEnded(pods []*pod) {
	w.reach("evictions that ended")
	f := pods[0].function
	w.log("an eviction of %s has ended", f.Name)
	w.evicting[f]--
	for _, p := range pods {
		p.evicted = true
	}
	w.evictedAt[f] = w.now
}
