package sim

import (
	"context"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/fake"
)

const (
	stepsPerSeed  = 150
	mostInstances = 3 // at a time, apart from those that are closing
)

func (w *world) create(seed uint64) {
	w.quiet.L = &w.mu
	w.began, w.cluster, w.rough = time.Now().Add(-time.Second), fake.New(), true
	w.plan, w.luck = dice{rand.New(rand.NewPCG(seed, 1))}, dice{rand.New(rand.NewPCG(seed, 2))}
	w.named, w.members, w.reached = map[string]*pod{}, map[string]*member{}, map[string]int{}
	w.spells = map[spell]int{}
	d := w.plan
	w.badCalls, w.badPods, w.badLoads = oneOf(d, 0, 0.02, 0.1, 0.3), oneOf(d, 0, 0.05, 0.2), oneOf(d, 0, 0.05, 0.3)
	_ = w.cluster.CreatePod(context.Background(), bystander) // the end checks that it is there
	w.cluster.SetStart(w.startPod)
	w.cluster.ReuseAddresses(d.chance(0.7))
	for i := range 2 + d.IntN(6) {
		// Some differ only in version, and some only in environment.
		f := &function{fault: oneOf(d, "is broken", "hangs", "panics", typedNil)}
		f.Name, f.Version, f.Environment = []string{"f", "g"}[i/4], []string{"1", "2"}[i%2], environments[i/2%2]
		f.Mode = oneOf(d, poolmgr.Shared, poolmgr.Shared, poolmgr.Shared, poolmgr.SingleUse, poolmgr.Stateful)
		f.IdleTimeout, f.Spec = oneOf(d, 0, 0, 0, 4*time.Second), f
		if i == 0 || d.chance(0.88) {
			f.fault = ""
		}
		w.setLimits(f, oneOf(d, 0, 0, 1, 2), 1+d.IntN(3))
		w.functions = append(w.functions, f)
	}
	w.addTenants()
}

func (w *world) setLimits(f *function, concurrency, maxPods int) {
	switch f.Mode {
	case poolmgr.SingleUse:
		concurrency = 1
	case poolmgr.Stateful:
		maxPods %= 2
	}
	w.log("%v is %v with concurrency %d and at most %d pods %s", f, f.Mode, concurrency, maxPods, f.fault)
	f.Concurrency, f.MaxPods = concurrency, maxPods
	f.limits = append(f.limits, limits{w.now(), concurrency, orNone(maxPods)})
}

// A step is one thing that can happen to an instance that is running, and to a function.
type step struct {
	weight int
	take   func(*world, *instance, *function)
}

var steps = []step{
	{40, (*world).sendRequests},
	{16, (*world).sendLookups},
	{2, (*world).evict},
	{3, (*world).setFloor},
	{2, (*world).changeLimits},
	{3, (*world).changeQuota},
	{4, (*world).changeEnvironment},
	{1, (*world).removeEnvironment},
	{2, (*world).checkStats},
	{6, (*world).harmPod},
	{3, (*world).disturbWatch},
	{1, (*world).cutOffOne},
	{1, (*world).cutOffAll},
	{2, (*world).freezeOne},
	{2, (*world).crashOne},
	{3, (*world).closeOne},
	{5, (*world).startOne},
}

// storm takes random steps. Each seed leaves some kinds out, so that the others get to go deep.
func (w *world) storm() {
	w.mu.Lock()
	defer w.mu.Unlock()
	var urn []step
	for i, s := range steps {
		if i == 0 || w.plan.chance(0.75) {
			urn = append(urn, slices.Repeat([]step{s}, s.weight)...)
		}
	}
	for _, take := range troubles {
		if w.plan.chance(0.3) {
			urn = append(urn, step{1, take})
		}
	}
	for range 1 + w.plan.IntN(mostInstances) {
		w.startOne(nil, nil)
	}
	pace := oneOf(w.plan, 200*time.Millisecond, 2*time.Second, 5*time.Second)
	for range stepsPerSeed {
		w.sleep(oneOf(w.plan, 0, w.plan.between(time.Millisecond, pace), w.plan.between(pace/10, pace)))
		s, f, n := oneOf(w.plan, urn...), oneOf(w.plan, w.functions...), w.plan.Int()
		if running := w.those((*instance).running); len(running) > 0 {
			s.take(w, running[n%len(running)], f)
		} else {
			w.startOne(nil, nil)
		}
	}
}

func (w *world) those(matches func(*instance) bool) []*instance {
	return slices.DeleteFunc(slices.Clone(w.instances), func(in *instance) bool { return !matches(in) })
}

// soon runs f alongside the next steps, unless they have frozen or killed the instance by then.
func (in *instance) soon(f func()) {
	in.after(0, func() {
		if in.frozen == nil && !in.crashed {
			f()
		}
	})
}

func (w *world) sendRequests(in *instance, f *function) {
	for range oneOf(w.plan, 1, 1, 1, 2, 6) {
		c := w.newCall(w.plan)
		in.soon(func() { _ = in.acquire(f, c) })
	}
}

func (w *world) sendLookups(in *instance, _ *function) {
	for _, f := range w.functions {
		if c := w.newCall(w.plan); w.plan.chance(0.7) && f.Concurrency == 0 {
			in.soon(func() { _ = in.lookup(f, c) })
		}
	}
}

func (w *world) evict(in *instance, f *function) {
	in.evict(f, oneOf(w.plan, nil, []string{f.Version}))
}

func (in *instance) evict(f *function, versions []string) {
	in.log("%v evicts %s:%s %v", in, f.Tenant, f.Name, versions)
	matches := func(p *pod) bool {
		return p.function != nil && p.function.Tenant == f.Tenant && p.function.Name == f.Name && (versions == nil || p.function.Version == f.Version)
	}
	for _, p := range in.pods {
		if matches(p) {
			in.reject(p)
		}
	}
	in.drainBy(matches, func() {
		if f.Tenant == "" {
			in.manager.Evict(f.Name, versions...)
		} else {
			_ = in.manager.EvictAndWait(context.Background(), poolmgr.Selector{Tenant: f.Tenant, Name: f.Name, Versions: versions}) // it may be closing
		}
	})
	in.forgive(func(t topic) bool { return t.function != nil && t.function.Name == f.Name })
}

func (w *world) setFloor(in *instance, f *function) {
	if f.Mode != poolmgr.Stateful {
		in.setFloor(f, w.plan.IntN(f.MaxPods+1))
	}
}

func (in *instance) setFloor(f *function, n int) {
	in.log("%v sets the floor of %v to %d", in, f, n)
	var err error
	fn := f.Function
	in.unlocked(func() { err = in.manager.SetMinPods(fn, n) })
	if err != nil && !isAny(err, poolmgr.ErrUnknownEnvironment, poolmgr.ErrClosed) {
		in.violate(10, "SetMinPods on %v: %v", in, err)
	}
}

// A function either has a concurrency limit for the whole of a seed, or has none.
func (w *world) changeLimits(_ *instance, f *function) {
	w.setLimits(f, min(f.Concurrency, 1)*(1+w.plan.IntN(3)), 1+w.plan.IntN(3))
	w.tell(func(p *pod) bool { return p.function == f })
}

func (w *world) changeEnvironment(in *instance, f *function) {
	in.setEnvironment(newEnvironment(w.plan, f.Environment, oneOf(w.plan, "v1", "v1", "v1", "v2", "v2", "v3", noImage, exits, deaf)))
}

func (in *instance) setEnvironment(env poolmgr.Environment) {
	if env.Template != in.envs[env.Name].Template {
		in.forgiveEnvironment(env.Name)
	}
	in.log("%v sets %v", in, in.define(env))
	in.tell(func(p *pod) bool { return p.record.Environment == env.Name && p.record.Fingerprint != env.Template })
	var err error
	in.unlocked(func() { err = in.manager.SetEnvironment(env) })
	if err != nil && !isAny(err, poolmgr.ErrClosed) {
		in.violate(10, "SetEnvironment on %v: %v", in, err)
	}
}

func (w *world) removeEnvironment(in *instance, f *function) {
	w.log("%v removes %s", in, f.Environment)
	w.drainBy(func(p *pod) bool { return p.record.Environment == f.Environment }, func() {
		_ = in.manager.RemoveEnvironment(f.Environment) // it may be gone already
	})
	in.forgiveEnvironment(f.Environment)
	w.after(w.plan.between(time.Millisecond, 10*time.Second), func() {
		if in.running() {
			in.setEnvironment(in.envs[f.Environment])
		}
	})
}

func (w *world) harmPod(_ *instance, f *function) {
	how := oneOf(w.plan, "crashes", "is evicted", "is removed", "vanishes", "turns unready")
	d, n, anyPod := w.plan.between(100*time.Millisecond, 15*time.Second), w.plan.Int(), w.plan.chance(0.5)
	pods := slices.DeleteFunc(slices.Clone(w.pods), func(p *pod) bool {
		return !p.sound() || p.stuck || !anyPod && p.function != f
	})
	if len(pods) > 0 {
		w.harm(pods[n%len(pods)], how, d)
	}
}

func (w *world) disturbWatch(in *instance, _ *function) {
	switch w.plan.IntN(4) {
	case 0:
		w.log("%v loses its watch", in)
		in.podFeed.BreakWatches()
	case 1:
		w.log("%v has its watch go silent", in)
		in.watch.silent = in.watch.unsynced == 0
	default:
		lag := func() time.Duration { return oneOf(w.plan, 0, w.plan.between(10*time.Millisecond, longestLag)) }
		pods, beats := lag(), lag()
		w.log("%v hears of pods %v late, and of heartbeats %v late", in, pods, beats)
		in.podFeed.SetLag(pods)
		in.beatFeed.SetLag(beats)
	}
}

const longestLag = 10 * time.Second

func (w *world) cutOffOne(in *instance, _ *function) {
	d := w.plan.between(time.Second, 40*time.Second)
	w.log("%v is cut off for %v", in, d)
	in.cutOff(d, w.plan.chance(0.5))
}

func (w *world) cutOffAll(*instance, *function) {
	d, blackHole := w.plan.between(time.Second, 25*time.Second), w.plan.chance(0.5)
	if w.now() <= w.outageEnded {
		return
	}
	w.log("the API is down for %v", d)
	w.outageBegan, w.outageEnded = w.now(), w.now()+d
	for _, in := range w.instances {
		in.cutOff(d, blackHole)
	}
}

// victim is sometimes an instance that is closing, in place of one that is running.
func (w *world) victim(running *instance) *instance {
	closing := w.those(func(in *instance) bool { return in.closing && !in.closed && !in.crashed && in.frozen == nil })
	if w.plan.chance(0.5) && len(closing) > 0 {
		return closing[0]
	}
	return running
}

func (w *world) freezeOne(in *instance, _ *function) {
	w.victim(in).freeze(w.plan.between(time.Second, 40*time.Second))
}

func (w *world) crashOne(in *instance, _ *function) {
	in = w.victim(in)
	in.soon(in.crash)
}

func (w *world) closeOne(in *instance, _ *function) {
	patience := w.plan.between(time.Millisecond, time.Minute)
	in.soon(func() {
		if !in.closing {
			in.close(patience)
		}
	})
}

func (w *world) startOne(*instance, *function) {
	if len(w.those(func(in *instance) bool { return !in.closing && !in.closed })) >= mostInstances {
		return
	}
	in, patience := w.newInstance(w.plan), oneOf(w.plan, 10*time.Second, 10*time.Second, w.plan.between(time.Millisecond, time.Second))
	w.after(0, func() { in.start(patience) })
}

// bystander is a pod of another scope, with no heartbeat to protect it.
var bystander = backend.CreateRequest{Scope: "default", Name: "bystander", Record: backend.Record{Owner: "other", State: backend.StateWarm}}
