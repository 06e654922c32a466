package poolmgr

import (
	"cmp"
	"time"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/agenda"
	"github.com/poolmgr/poolmgr/internal/claim"
	"github.com/poolmgr/poolmgr/internal/health"
	"github.com/poolmgr/poolmgr/internal/plan"
	"github.com/poolmgr/poolmgr/internal/podlife"
	"github.com/poolmgr/poolmgr/internal/quota"
	"github.com/poolmgr/poolmgr/internal/ranked"
	"github.com/poolmgr/poolmgr/internal/shrink"
)

// A pool is one environment's generic pods, and the functions that wait for them. It keeps the
// facts, and asks package plan what follows from them.
type pool struct {
	*shared
	task      agenda.Task[*pool]
	env       *Environment // replaced, never changed
	templates templates
	share     *share
	size      plan.Size
	claims    claim.Lines[*function]
	trials    ranked.Heap[*pod] // loads that came from claim.Trial
	trust     health.Trust

	functions shrink.Map[*function, *function]
	awake     int  // those that are not dormant
	active    bool // it keeps warm pods
	removed   bool // it starts no pods, and exists only until its pods have gone
	lastUsed  instant

	capsFunctions bool // the host has set Environment.MaxPodsPerFunction

	counts       podlife.Counts // of all the environment's pods
	fingerprints map[string]int // the same, by template
	adoptingWarm int

	specializations, coldStarts, emptyPoolWaits int64
	deaths                                      DeathCounts
}

// newPool returns a pool that counts as removed until it is configured.
func newPool(s *shared, r *room, name string) *pool {
	p := &pool{shared: s, env: &Environment{Name: name, MaxPodsPerFunction: defaultMaxPodsPerFunction}, removed: true, fingerprints: map[string]int{}}
	s.poolAgenda.Enrol(&p.task, p)
	p.templates, p.share = templates{pool: p, current: &template{}}, newShare(p, r)
	p.task.MarkDirty()
	return p
}

// configure applies an Environment. It returns the generic pods that it has no more use for, and
// whether anything has changed for the functions.
func (p *pool) configure(env *Environment, fingerprint string, capsFunctions bool) (dropped []*pod, changed bool) {
	old := p.env
	changed = env.Concurrency != old.Concurrency || env.MaxPodsPerFunction != old.MaxPodsPerFunction || capsFunctions != p.capsFunctions
	p.env, p.removed, p.capsFunctions, p.size.Min, p.size.Max = env, false, capsFunctions, env.MinWarm, env.MaxWarm
	p.active = p.active || env.Eager
	p.share.cap.SetLimit(cmp.Or(env.MaxPods, quota.NoLimit))
	if p.task.MarkDirty(); env.Eager || old.Eager {
		p.used(p.now)
	}
	if env.StartTimeout < old.StartTimeout {
		for _, generic := range p.templates.pods() {
			generic.task.MarkDirty()
		}
	}
	if fingerprint == p.fingerprint() {
		return nil, changed
	}
	return p.templates.change(env.Template, fingerprint), true
}

// borrowSettings has a pool with no template go by those of a replica that has one.
func (p *pool) borrowSettings(s settings) {
	if env := *p.env; s != (settings{env.MaxPods, env.SpecializeTimeout}) {
		env.MaxPods, env.SpecializeTimeout, p.env = s.maxPods, s.specializeTimeout, &env
		p.share.cap.SetLimit(cmp.Or(s.maxPods, quota.NoLimit))
	}
}

// remove ends the pool, and returns its generic pods, which must drain.
func (p *pool) remove() []*pod {
	pods := p.templates.pods()
	p.removed, p.active, p.templates = true, false, templates{pool: p, current: &template{}}
	p.task.MarkDirty()
	return pods
}

// rest has a pool that may start no pods ask for none, and reports whether it has ended for good.
func (p *pool) rest() (ended bool) {
	p.share.withdraw()
	if ended = p.removed && p.counts.Total()+p.functions.Len() == 0; ended {
		p.task.End()
	}
	return ended
}

func (p *pool) join(f *function) {
	p.functions.Set(f, f)
	p.setAwake(true)
}

func (p *pool) leave(f *function) {
	p.claim(f, claim.Demand{}, claim.Demand{})
	p.functions.Delete(f)
	p.task.MarkDirty()
}

func (p *pool) setAwake(awake bool) {
	if awake {
		p.awake++
	} else if p.awake--; p.awake == 0 {
		p.task.MarkDirty()
	}
}

func (p *pool) used(at instant) { p.lastUsed = max(p.lastUsed, at) }

// claim replaces what a function asks for.
func (p *pool) claim(f *function, more, roll claim.Demand) {
	changed := p.claims.Set(&f.claim, f, f.Tenant, more, p.now, p.round)
	if p.claims.Set(&f.rollClaim, f, f.Tenant, roll, p.now, p.round) || changed {
		p.active = p.active || more.Pods+roll.Pods > 0
		p.task.MarkDirty()
	}
}

// moved follows one of the environment's pods from state to state.
func (p *pool) moved(moving *pod, from, to podlife.State) {
	p.counts.Move(from, to)
	p.task.MarkDirty()
	moving.place.Remove()
	p.templates.moved(moving, from, to)
	if from == podlife.Unborn || to == podlife.Gone {
		fingerprint := moving.fingerprint()
		if p.fingerprints[fingerprint] += plusOrMinus(to != podlife.Gone); p.fingerprints[fingerprint] == 0 {
			delete(p.fingerprints, fingerprint)
		}
	}
	if moving.function == nil && (from == podlife.Adopting || to == podlife.Adopting) {
		p.adoptingWarm += plusOrMinus(to == podlife.Adopting)
	}
	switch {
	case from == podlife.Starting && to == podlife.Warm:
		p.size.Started(p.now - moving.life.Born())
	case to == podlife.Adopting:
		p.active, p.lastUsed = true, p.now
		p.size.PutOff(p.now + 100*time.Millisecond) // warm pods may be next
	}
}

func (p *pool) died(cause backend.Cause) { p.deaths.add(cause) }

func (p *pool) fingerprint() string { return p.templates.current.fingerprint }

// target is the size that the pool aims for, apart from claims.
func (p *pool) target() int {
	if !p.active {
		return 0
	}
	return p.size.Target(p.now)
}

// refillTarget is how much of the target to start pods for now.
func (p *pool) refillTarget(state *plan.Pool) int {
	target, until := p.size.Refill(p.now, state)
	p.task.MarkDirtyAt(until)
	return target - p.adoptingWarm
}

// waitForWarm is how long a new claim may expect to wait.
func (p *pool) waitForWarm() time.Duration {
	if p.templates.current.warm.Len() > 0 {
		return 0
	}
	return p.size.StartTime()
}

// slowStart is how long a pod that was asked for may plausibly take to start.
func (p *pool) slowStart() time.Duration {
	if p.size.StartTime() == 0 && p.templates.current.starting.Len() > 0 {
		return p.env.StartTimeout
	}
	return min(2*p.size.StartTime(), p.env.StartTimeout)
}

// trialsAllowed is how many more trials may go with the cold starts.
func (p *pool) trialsAllowed() int {
	allowed := p.trust.Allowance(p.now) - p.trials.Len()
	if untried := p.claims.Untried(); untried > 0 {
		return max(allowed, untried)
	}
	return allowed
}

func (p *pool) snapshot() plan.Pool {
	state := plan.Pool{
		Rolling: p.templates.previous != nil, Claims: p.claims.ByClass(p.trialsAllowed()), Kept: p.claims.Pods(claim.Retry),
		Target: p.target(), Nodes: p.nodes.detector.Nodes(), HasRoom: p.share.account.HasRoom(),
	}
	for side, t := range [...]*template{plan.Current: p.templates.current, plan.Previous: p.templates.previous} {
		var pauseEnds instant
		state.Stocks[side], pauseEnds = t.stock(p.now)
		p.task.MarkDirtyAt(pauseEnds)
	}
	return state
}

// match returns the function whose turn it is and a warm pod for it, or nil if there are not both.
// The pod is the oldest, which is the likeliest to be listening.
func (p *pool) match() (*function, *pod, claim.Line) {
	if p.claims.Pods(claim.Trial) == 0 {
		p.trust.Rest()
	}
	l, ok := p.claims.Next(p.trialsAllowed())
	if !ok {
		return nil, nil, l
	}
	state := p.snapshot()
	side, ok := state.Take(l == claim.Roll)
	if !ok {
		return nil, nil, l
	}
	p.task.MarkDirty()
	return p.claims.TakeTurn(l), p.templates.of(side).warm.First(), l
}

// surplus returns generic pods that the pool has no use for, and why.
func (p *pool) surplus() ([]*pod, Reason) {
	if p.idle() {
		p.active = false
		return p.templates.pods(), ReasonIdle
	}
	state := p.snapshot()
	if side, n := state.Outdated(); n > 0 {
		return []*pod{p.templates.of(side).leastReady()}, [...]Reason{plan.Current: ReasonSurplus, plan.Previous: ReasonOutdated}[side]
	}
	p.templates.endRoll(&state)
	source, stock := p.templates.of(state.Source()), state.Stocks[state.Source()]
	if state.Excess(stock.Warm, p.env.MaxWarm) > 0 {
		return []*pod{source.warm.Late()}, ReasonSurplus
	}
	if side, serves, _, ok := state.Spare(); ok && serves > quota.Trial && p.env.MaxPods > 0 && p.counts.In(podlife.Adopting, podlife.Offered) > p.env.MaxPods {
		return []*pod{p.templates.of(side).leastReady()}, ReasonCap // the cap has been lowered
	}
	n, again := p.size.Trim(p.now, state.Target, state.Excess(stock.Size(), state.Target))
	p.task.MarkDirtyAt(again)
	if n == 0 {
		return nil, ""
	}
	return source.pods()[:n], ReasonSurplus
}

// nextSwap returns a function that should give up an outdated pod before it has the replacement,
// or nil: one at its MaxPods once a new pod is warm, or any if there is no other room for one.
func (p *pool) nextSwap() *function {
	if p.claims.Pods(claim.Roll, claim.Swap) == 0 {
		return nil
	}
	state, l := p.snapshot(), claim.Swap
	if p.claims.Pods(claim.Swap) == 0 {
		l = claim.Roll
	}
	_, warm := state.Take(true)
	cornered := state.Stocks[plan.Current].Size() == 0 && p.share.want.Hopeless(quota.Roll)
	if (warm && l == claim.Swap || cornered) && p.templates.current.health.TrySwap(p.now, p.random) {
		return p.claims.TakeTurn(l)
	}
	return nil
}

// nextStart returns the template of the pod to start now that there is room, or nil.
func (p *pool) nextStart() *template {
	p.task.MarkDirty()
	state := p.snapshot()
	if side, _, lack := state.Start(p.refillTarget(&state)); lack > 0 {
		return p.templates.of(side)
	}
	return nil
}

// hopeless returns the functions that no pod is on its way for, and the cause, once that has lasted.
// In an outage none is. Otherwise each pod that is starting lets one function wait on.
func (p *pool) hopeless(outage error) ([]*function, error) {
	if p.claims.Waiting() == 0 {
		return nil, nil
	}
	if outage != nil {
		return p.claims.AllBut(0), outage
	}
	state := p.snapshot()
	t := p.templates.of(state.Source())
	aboutToTry := p.share.want.Pods() > 0 && p.share.want.HasRoom() || p.size.IsPutOff(p.now)
	if !t.failing(p.now) || state.Unserved() <= 0 || aboutToTry {
		return nil, nil
	}
	if at := max(t.lastsAt(), p.share.hopefulUntil()); p.now < at {
		p.task.MarkDirtyAt(at)
		return nil, nil
	}
	return p.claims.AllBut(t.starting.Len()), t.cause(p.now)
}

// beginLoad notes that a function has taken one of the pool's pods. Late says that its caller
// found the pool empty.
func (p *pool) beginLoad(loading *pod, l claim.Line, late bool) {
	if l != claim.Roll {
		p.size.Claimed(p.now)
	}
	if l == claim.Trial {
		p.trials.Append(&loading.place)
		p.claims.BeginTrial(loading.function.Tenant)
	}
	if late {
		p.size.LateLoad(+1)
	}
}

// cancelLoad notes that the pod's load is no longer wanted.
func (p *pool) cancelLoad(loading *pod) {
	loading.place.Remove()
	p.task.MarkDirty()
}

// endLoad notes how an attempt ended.
func (p *pool) endLoad(a *attempt) {
	p.task.MarkDirty()
	if a.late {
		p.size.LateLoad(-1)
	}
	if failed := a.event.Err != nil && !a.event.Canceled && a.blame <= health.DeafPod; a.line == claim.Trial {
		if p.claims.EndTrial(a.fn.Tenant, failed); failed {
			p.trust.Failed(p.now)
		}
	}
	if a.event.Err != nil {
		return
	}
	a.pod.template.health.Passed(p.now, health.Loading)
	if a.line == claim.Trial {
		p.trust.Passed()
	}
	p.specializations++
	if a.event.ColdStart {
		p.coldStarts++
	}
	if a.late {
		p.emptyPoolWaits++
	}
}
