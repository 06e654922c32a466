package replicas

import (
	"context"
	"fmt"
	"math/rand/v2"
	"runtime/debug"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/fake"
	"github.com/poolmgr/poolmgr/internal/seeded"
)

// patience is real time, and hundreds of times what a seed needs.
const patience = time.Minute

func TestReplicasKeepTheGuaranteesWhateverHappens(t *testing.T) {
	reached, seeds := map[string]int{}, 0
	seeded.Run(t, 60, func(t *testing.T, random *rand.Rand) {
		w := &world{random: random, pods: map[string]*pod{}, reached: reached}
		w.ended.L = &w.mu
		// A Manager that spins stops virtual time, and nothing can end it but the end of the process.
		defer time.AfterFunc(patience, func() {
			fmt.Printf("%s\nhistory %d is stuck: %s\n", strings.Join(w.history, "\n"), seeds, w.violation)
			debug.SetTraceback("all")
			panic("the simulation is stuck")
		}).Stop()
		seeds++
		synctest.Test(t, func(*testing.T) {
			w.mu.Lock()
			defer w.mu.Unlock()
			w.create()
			w.storm()
			w.calm()
			w.checkWholeQuota()
			w.aftermath()
		})
		if w.violation != "" {
			t.Errorf("\n%s\n%s", strings.Join(w.history, "\n"), w.violation)
		}
	})
	// A simulation that no longer gets anywhere would pass too.
	for _, what := range milestones {
		if t.Logf("%8d %s", reached[what], what); reached[what] == 0 && seeds >= 60 {
			t.Errorf("no seed reached this: %s", what)
		}
	}
}

// A spec tells a Specializer whose call it serves.
type spec struct {
	by       *instance
	function *function
}

func (w *world) create() {
	w.began, w.cluster, w.gentle, w.mixed = time.Now(), fake.New(), w.chance(0.35), w.chance(0.35)
	w.log("gentle %t, mixed %t", w.gentle, w.mixed)
	w.cluster.SetStart(func(backend.CreateRequest) fake.Start { return fake.Start{Delay: 100 * time.Millisecond} })
	for i, fn := range []poolmgr.Function{
		{}, {}, {MaxPods: 1}, {Concurrency: 1, MaxPods: 2}, {Concurrency: 2}, {Mode: poolmgr.SingleUse, MaxPods: 3},
		{Mode: poolmgr.Stateful, IdleTimeout: time.Hour}, {Mode: poolmgr.Stateful, Concurrency: 1, IdleTimeout: time.Hour},
	} {
		fn.Name, fn.Environment = fmt.Sprint("f", i, "-", w.random.IntN(100)), oneOf(w, "a", "a", "b")
		w.functions = append(w.functions, &function{Function: fn})
	}
	w.addTenants()
	for range 2 + w.random.IntN(2) {
		w.start(true)
	}
	if w.mixed {
		w.start(false)
	}
}

func (w *world) storm() {
	w.rough = true
	favourite := oneOf(w, w.functions...)
	for range 150 {
		w.sleep(oneOf(w, 0, w.upTo(100*time.Millisecond), w.upTo(time.Second)))
		running := w.those((*instance).running)
		if len(running) == 0 || w.violation != "" {
			continue
		}
		in, f := oneOf(w, running...), oneOf(w, favourite, oneOf(w, w.functions...))
		step := func() { in.request(f, oneOf(w, w.upTo(time.Second), 30*time.Second)) }
		if w.chance(0.1) {
			step = func() { in.change(f) }
		} else if w.chance(0.02) {
			step = w.changeQuotas
		} else if w.chance(0.07) && !w.gentle {
			step = func() { in.fault(f) }
		}
		w.after(0, func() {
			if in.running() {
				step()
			}
		})
	}
}

// spare reports whether another replica is running, so that this instance can go and no state need be lost.
func (in *instance) spare() bool {
	return len(in.those(func(other *instance) bool { return other != in && other.peers != nil && other.running() })) > 0
}

// change does what a host does on purpose.
func (in *instance) change(f *function) {
	fn := f.Function
	switch fn.Spec = (spec{in, f}); in.random.IntN(8) {
	case 0, 1:
		if len(in.those((*instance).running)) < 5 {
			in.start(!in.mixed || in.chance(0.7))
		}
	case 2, 3:
		if in.spare() {
			in.close()
		}
	case 4:
		in.evict(f)
	case 5:
		n := in.random.IntN(2)
		in.log("%v sets the floor of %s to %d", in, f, n)
		in.unlocked(func() { _ = in.manager.SetMinPods(fn, n) })
	case 6:
		env := in.environment(oneOf(in.world, "a", "b"))
		in.log("%v sets %v", in, env)
		in.unlocked(func() { _ = in.manager.SetEnvironment(env) })
	default:
		in.log("the streams and watches of %v break", in)
		in.blindUntil = in.now() + 2*time.Second
		if in.conn.BreakWatches(); in.peers != nil {
			in.peers.BreakStreams()
		}
	}
}

func (in *instance) fault(f *function) {
	d, other := oneOf(in.world, in.upTo(2*time.Second), in.upTo(3*heartbeatTimeout)), oneOf(in.world, in.instances...)
	switch in.random.IntN(6) {
	case 0:
		if in.spare() {
			in.crash()
		}
	case 1:
		in.freeze(d)
	case 2, 3:
		if in.peers != nil && other.peers != nil && other != in {
			in.log("%v is cut off from %v for %v", in, other, d)
			for _, each := range []*instance{in, other} {
				each.excusedUntil = max(each.excusedUntil, in.now()+d+heartbeatTimeout)
			}
			in.peers.SetCutFrom(other.peers, true)
			in.sleep(d)
			in.peers.SetCutFrom(other.peers, false)
		}
	case 4:
		for _, status := range in.cluster.Statuses() {
			if p := in.pod(status.Pod.Name); p.function == f {
				in.log("%s is killed", p.name)
				p.harmed, p.gone = true, true
				oneOf(in.world, in.cluster.Remove, func(name string) { in.cluster.SetPhase(name, backend.Failed, "killed") })(p.name)
			}
		}
	default:
		if !in.outage && len(in.those(func(in *instance) bool { return in.frozen == nil && in.now() < in.excusedUntil })) == 0 {
			in.log("the backend is down for %v", d)
			in.setOutage(true)
			in.sleep(d)
			in.setOutage(false)
		}
	}
}

func (w *world) setOutage(down bool) {
	w.outage = down
	for _, in := range w.instances {
		in.conn.SetOutage(down)
	}
}

func (in *instance) evict(f *function) {
	var pods []*pod
	for _, p := range in.pods {
		if p.function == f && p.lent && p.sharded() {
			pods = append(pods, p)
		}
	}
	in.log("%v evicts %s", in, f)
	f.evictions++
	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	var err error
	in.unlocked(func() { err = in.manager.EvictAndWait(ctx, poolmgr.Selector{Tenant: f.Tenant, Name: f.Name}) })
	if in.log("%v has evicted %s: %v", in, f, err); err == nil && !in.crashed {
		in.reached[evictionEnded]++
		f.evictions, f.evictedAt = f.evictions-1, in.tick()
		for _, p := range pods {
			if in.peers != nil && p.evictedAt == 0 && p.sharded() {
				p.evictedAt = f.evictedAt
			}
		}
	}
}

// request runs one request from start to end.
func (in *instance) request(f *function, patience time.Duration) {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	if f.Concurrency == 0 && f.Mode != poolmgr.SingleUse && in.chance(0.15) {
		in.lookup(ctx, f)
	} else if end := in.acquire(ctx, f); end != nil {
		in.sleep(oneOf(in.world, 0, in.upTo(time.Second), in.upTo(longestRequest-time.Second)))
		end(in.rough && in.chance(0.03))
	}
}

// acquire returns what ends the lease, or nil if there is none.
func (in *instance) acquire(ctx context.Context, f *function) (end func(discard bool)) {
	fn, began := f.Function, in.tick()
	fn.Spec = spec{in, f}
	in.log("%v asks for %s", in, f)
	var (
		lease *poolmgr.Lease
		err   error
	)
	if in.unlocked(func() { lease, err = in.manager.Acquire(ctx, fn) }); err != nil {
		in.checkRefusal(ctx, f, err)
		return nil
	}
	if in.crashed || in.frozen != nil { // a real one would not have run
		in.unlocked(lease.Release)
		return nil
	}
	p, r := in.pod(lease.Pod().Name), &request{in, in.now()}
	in.log("%v leases %s", in, p.name)
	p.requests = append(p.requests, r)
	in.checkUse(p, f, began)
	in.checkLease(p, f)
	return func(discard bool) {
		p.requests = slices.DeleteFunc(p.requests, func(other *request) bool { return other == r })
		if !in.crashed && r.began > in.excusedUntil { // or nobody need hear of its end
			p.servedAt = in.now()
		}
		in.awake()
		in.log("%v ends a lease on %s (discard: %t)", in, p.name, discard)
		if p.harmed = p.harmed || discard; discard {
			in.unlocked(lease.Discard)
		}
		in.unlocked(lease.Release)
	}
}

func (in *instance) lookup(ctx context.Context, f *function) {
	fn, began := f.Function, in.tick()
	fn.Spec = spec{in, f}
	var (
		address string
		err     error
	)
	if in.unlocked(func() { address, err = in.manager.Lookup(ctx, fn) }); err != nil {
		in.checkRefusal(ctx, f, err)
	}
	for _, status := range in.cluster.Statuses() {
		if p := in.pod(status.Pod.Name); err == nil && status.Pod.Address == address && !in.crashed && in.frozen == nil {
			in.log("%v looks up %s", in, p.name)
			in.checkUse(p, f, began)
			p.lookedUpAt, p.servedAt = in.now(), in.now()
		}
	}
}

// calm ends the faults, and checks that the replicas come to rest, each able to have all that a function allows.
func (w *world) calm() {
	w.rough = false
	w.finishTasks()
	w.log("calm")
	for _, in := range w.those(func(in *instance) bool { return in.peers == nil }) {
		in.close()
	}
	w.calmTenants()
	w.clearFloorsUnderCaps()
	w.sleep(time.Minute)
	shards := 0
	for _, in := range w.those((*instance).running) {
		env := w.environment("b")
		var stats poolmgr.Stats
		w.unlocked(func() { _, stats = in.manager.SetEnvironment(env), in.manager.Stats() })
		if shards += stats.Shards; stats.FailedOpen > 0 || stats.BackendError != "" || slices.ContainsFunc(stats.Peers, func(p poolmgr.PeerStats) bool { return p.Unreachable != "" }) {
			w.fail("%v has not come to rest: %+v", in, stats)
		}
	}
	if shards != 64 {
		w.fail("the replicas hold %d shards", shards)
	}
	for _, f := range w.functions {
		for _, in := range w.those((*instance).running) {
			var ends []func(bool)
			for range max(f.Concurrency*f.MaxPods, 1) {
				ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
				if end := in.acquire(ctx, f); end == nil {
					w.fail("%v cannot have %s, long after the last fault", in, f)
				} else {
					ends = append(ends, end)
				}
				cancel()
			}
			for _, end := range ends {
				end(false)
			}
		}
	}
}

// clearFloorsUnderCaps leaves a cap room for the sessions and one function's two pods. A floor does not yield to a second pod.
func (w *world) clearFloorsUnderCaps() {
	running := w.those((*instance).running)
	if !slices.ContainsFunc(running, func(in *instance) bool { return in.capped }) {
		return
	}
	for _, in := range running {
		for _, f := range w.functions {
			fn := f.Function
			fn.Spec = spec{in, f}
			w.unlocked(func() { _ = in.manager.SetMinPods(fn, 0) })
		}
	}
}

// aftermath closes every instance, and checks that one more leaves nothing behind.
func (w *world) aftermath() {
	w.log("the end")
	for _, in := range w.instances {
		w.after(oneOf(w, 0, w.upTo(time.Second)), in.close)
	}
	w.finishTasks()
	w.unlocked(func() {
		sweeper, err := poolmgr.New(context.Background(), poolmgr.Config{Backend: w.cluster})
		if err == nil {
			time.Sleep(2 * time.Minute)
			err = sweeper.Close(context.Background())
		}
		if err != nil {
			panic(err)
		}
	})
	if pods, heartbeats := w.cluster.Statuses(), w.cluster.Heartbeats(); len(pods)+len(heartbeats) > 0 {
		w.fail("left behind: %v %v", pods, heartbeats)
	}
}
