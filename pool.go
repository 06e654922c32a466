package poolmgr

import (
	"cmp"
	"slices"
	"time"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/backoff"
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
	task      task[*pool]
	env       *Environment // replaced, never changed
	templates [2]*template // by plan.Side; there is no previous one except during a roll
	size      plan.Size
	claims    claims
	trials    ranked.Heap[*pod] // loads that came from forTrial
	trust     health.Trust

	functions shrink.Map[*function, *function]
	awake     int  // those that are not dormant
	active    bool // it keeps warm pods
	removed   bool // it exists only until its pods have gone
	lastUsed  instant

	room      *room
	cap       *quota.Cap
	account   *quota.Account
	want      *quota.Want
	spare     *quota.Offer
	guesses   backoff.Streak // that the backend is full
	guessedAt instant

	counts       podlife.Counts // of all the environment's pods
	fingerprints map[string]int // the same, by template
	adoptingWarm int

	specializations, coldStarts, emptyPoolWaits int64
}

func newPool(s *shared, r *room) *pool {
	p := &pool{shared: s, room: r, env: &Environment{}, templates: [2]*template{{}}, fingerprints: map[string]int{}}
	s.poolAgenda.enrol(&p.task, p)
	p.account, p.cap = r.newAccount()
	p.want, p.spare = p.account.NewWant(p), p.account.NewOffer(p)
	return p
}

// configure applies an Environment. It returns the generic pods that it has no more use for, and
// whether anything has changed for the functions.
func (p *pool) configure(env *Environment, fingerprint string) (dropped []*pod, changed bool) {
	old, current, previous := p.env, p.templates[plan.Current], p.templates[plan.Previous]
	p.env, p.removed, p.size.Min, p.size.Max = env, false, env.MinWarm, env.MaxWarm
	p.cap.SetLimit(cmp.Or(env.MaxPods, quota.NoLimit))
	p.active, p.lastUsed = p.active || env.Eager, p.now
	p.task.markDirty()
	if env.StartTimeout < old.StartTimeout {
		for _, generic := range slices.Concat(current.pods(), previous.pods()) {
			generic.task.markDirty()
		}
	}
	if fingerprint == current.fingerprint {
		return nil, env.Concurrency != old.Concurrency || env.MaxPodsPerFunction != old.MaxPodsPerFunction
	}
	next := &template{value: env.Template, fingerprint: fingerprint}
	if previous != nil && previous.fingerprint == fingerprint {
		next, previous = previous, nil // a roll back
	}
	// Of the two that came before, the one that works is kept to fall back on.
	if current.health.Reached(health.Starting) && !current.health.Flawed(p.now) && (previous == nil || current.warm.Len() > 0) {
		current, previous = previous, current
	}
	p.templates = [2]*template{plan.Current: next, plan.Previous: previous}
	return current.pods(), true
}

// remove ends the pool, and returns its generic pods, which must drain.
func (p *pool) remove() []*pod {
	pods := slices.Concat(p.templates[plan.Current].pods(), p.templates[plan.Previous].pods())
	p.removed, p.active, p.templates = true, false, [2]*template{{}}
	p.task.markDirty()
	return pods
}

// rest has a pool that may start no pods ask for none, and reports whether it has ended for good.
func (p *pool) rest() (ended bool) {
	p.want.Set(quota.Request{})
	p.spare.Withdraw()
	if ended = p.removed && p.counts.Total()+p.functions.Len() == 0; ended {
		p.task.end()
	}
	return ended
}

func (p *pool) join(f *function) {
	p.functions.Set(f, f)
	p.setAwake(true)
}

func (p *pool) leave(f *function) {
	p.claim(f, demand{})
	p.functions.Delete(f)
	p.task.markDirty()
}

func (p *pool) setAwake(awake bool) {
	if awake {
		p.awake++
	} else if p.awake--; p.awake == 0 {
		p.task.markDirty()
	}
}

func (p *pool) used(at instant) { p.lastUsed = max(p.lastUsed, at) }

// claim replaces what a function asks for.
func (p *pool) claim(f *function, d demand) {
	rolls := 0
	if d.roll {
		rolls = 1
	}
	more, roll := p.claims.set(f, &f.claim, d.pods, d.line), p.claims.set(f, &f.rollClaim, rolls, d.rollLine)
	if more || roll {
		p.active = p.active || d.pods+rolls > 0
		p.task.markDirty()
	}
}

// moved follows one of the environment's pods from state to state.
func (p *pool) moved(moving *pod, from, to podlife.State) {
	p.counts.Move(from, to)
	p.task.markDirty()
	moving.place.Remove()
	switch t := moving.template; to {
	case podlife.Starting:
		t.starting.Append(&moving.place)
	case podlife.Blocked:
		t.blocked.Append(&moving.place)
	case podlife.Warm:
		t.warm.Append(&moving.place)
		p.passed(moving, health.Starting)
		if from == podlife.Starting {
			p.size.Started(p.now - moving.life.Born())
		}
	case podlife.Deleting:
		if from == podlife.Blocked && moving.status.Phase == backend.Blocked {
			p.failed(moving, health.Starting, moving.obstacle()) // or the cause would go with the pod
		}
	case podlife.Adopting:
		p.active, p.lastUsed = true, p.now
		p.size.PutOff(p.now + 100*time.Millisecond) // warm pods may be next
	case podlife.Gone:
		if p.fingerprints[moving.fingerprint]--; p.fingerprints[moving.fingerprint] == 0 {
			delete(p.fingerprints, moving.fingerprint)
		}
	}
	if from == podlife.Unborn {
		p.fingerprints[moving.fingerprint]++
	}
	if moving.function == nil && to == podlife.Adopting {
		p.adoptingWarm++
	} else if moving.function == nil && from == podlife.Adopting {
		p.adoptingWarm--
	}
}

func (p *pool) fingerprint() string { return p.templates[plan.Current].fingerprint }

// target is the size that the pool aims for, apart from claims.
func (p *pool) target() int {
	if !p.active {
		return 0
	}
	return p.size.Target(p.now)
}

// refillTarget is how much of the target to start pods for now.
func (p *pool) refillTarget(target int) int {
	target, until := p.size.Refill(p.now, target)
	p.task.markDirtyAt(until)
	return target - p.adoptingWarm
}

// waitForWarm is how long a new claim may expect to wait.
func (p *pool) waitForWarm() time.Duration {
	if p.templates[plan.Current].warm.Len() > 0 {
		return 0
	}
	return p.size.StartTime()
}

// longestStart is how long a pod may plausibly take to start.
func (p *pool) longestStart() time.Duration {
	return min(cmp.Or(2*p.size.StartTime(), p.env.StartTimeout), p.env.StartTimeout)
}

// trialsAllowed is how many more trials may go with the cold starts.
func (p *pool) trialsAllowed() int { return p.trust.Allowance(p.now) - p.trials.Len() }

func (p *pool) snapshot() plan.Pool {
	state := plan.Pool{
		Rolling: p.templates[plan.Previous] != nil, Claims: p.claims.byClass(p.trialsAllowed()), Kept: p.claims.pods[forRetry],
		Target: p.target(), HasRoom: p.account.HasRoom(),
	}
	for side, t := range p.templates {
		var pauseEnds instant
		state.Stocks[side], pauseEnds = t.stock(p.now)
		p.task.markDirtyAt(pauseEnds)
	}
	return state
}

// match returns the function whose turn it is and a warm pod for it, or nil if there are not both.
// The pod is the oldest, which is the likeliest to be listening.
func (p *pool) match() (*function, *pod, line) {
	if !p.claims.anyFor(forTrial) {
		p.trust.Rest()
	}
	l, ok := p.claims.next(p.trialsAllowed())
	if !ok {
		return nil, nil, l
	}
	state := p.snapshot()
	side, ok := state.Take(l == forRoll)
	if !ok {
		return nil, nil, l
	}
	p.task.markDirty()
	return p.claims.takeTurn(l), p.templates[side].warm.First(), l
}

// surplus returns generic pods that the pool has no use for, and why.
func (p *pool) surplus() ([]*pod, Reason) {
	current, previous := p.templates[plan.Current], p.templates[plan.Previous]
	if p.idle() {
		p.active = false
		return slices.Concat(current.pods(), previous.pods()), ReasonIdle
	}
	state := p.snapshot()
	if side, n := state.Outdated(); n > 0 {
		return []*pod{p.templates[side].leastReady()}, [...]Reason{plan.Current: ReasonSurplus, plan.Previous: ReasonOutdated}[side]
	}
	if previous != nil && current.health.Reached(health.Loading) && state.Stocks[plan.Previous].Size() == 0 && !state.FallingBack() {
		p.templates[plan.Previous] = nil // the roll is over
	}
	source, stock := p.templates[state.Source()], state.Stocks[state.Source()]
	if state.Excess(stock.Warm, p.env.MaxWarm) > 0 {
		return []*pod{source.warm.Late()}, ReasonSurplus
	}
	if side, serves, _, ok := state.Spare(); ok && serves > quota.Trial && p.env.MaxPods > 0 && p.counts.In(podlife.Adopting, podlife.Offered) > p.env.MaxPods {
		return []*pod{p.templates[side].leastReady()}, ReasonCap // the cap has been lowered
	}
	n, again := p.size.Trim(p.now, state.Target, state.Excess(stock.Size(), state.Target))
	p.task.markDirtyAt(again)
	if n == 0 {
		return nil, ""
	}
	return source.pods()[:n], ReasonSurplus
}

// nextSwap returns a function that should give up an outdated pod before it has the replacement,
// or nil: one at its MaxPods once a new pod is warm, or any if there is no other room for one.
func (p *pool) nextSwap() *function {
	if !p.claims.anyFor(forRoll, forSwap) {
		return nil
	}
	state, l := p.snapshot(), forSwap
	if !p.claims.anyFor(forSwap) {
		l = forRoll
	}
	_, warm := state.Take(true)
	cornered := state.Stocks[plan.Current].Size() == 0 && p.want.Hopeless(quota.Roll)
	if (warm && l == forSwap || cornered) && p.templates[plan.Current].health.TrySwap(p.now, p.random) {
		return p.claims.takeTurn(l)
	}
	return nil
}

func (p *pool) swapped() { p.templates[plan.Current].health.Swapped() }

// nextStart returns the template of the pod to start now that there is room, or nil.
func (p *pool) nextStart() *template {
	p.task.markDirty()
	state := p.snapshot()
	if side, _, lack := state.Start(p.refillTarget(state.Target)); lack > 0 {
		return p.templates[side]
	}
	return nil
}

// hopeless returns the functions that no pod is on its way for, and the cause, once that has lasted.
// In an outage none is. Otherwise each pod that is starting lets one function wait on.
func (p *pool) hopeless(outage error) ([]*function, error) {
	if p.claims.waiting() == 0 {
		return nil, nil
	}
	if outage != nil {
		return p.claims.unlucky(0), outage
	}
	state := p.snapshot()
	t := p.templates[state.Source()]
	aboutToTry := p.want.Pods() > 0 && p.want.HasRoom() || p.refillTarget(state.Target) < state.Target
	if !t.failing(p.now) || state.Unserved() <= 0 || aboutToTry {
		return nil, nil
	}
	if at := max(t.lastsAt(), p.guessedAt+guessPatience); p.now < at {
		p.task.markDirtyAt(at)
		return nil, nil
	}
	return p.claims.unlucky(t.starting.Len()), t.cause(p.now)
}

// beginLoad notes that a function has taken one of the pool's pods. Late says that its caller
// found the pool empty.
func (p *pool) beginLoad(loading *pod, l line, late bool) {
	if l != forRoll {
		p.size.Claimed(p.now)
	}
	if l == forTrial {
		p.trials.Append(&loading.place)
	}
	if late {
		p.size.LateLoad(p.now, +1)
	}
}

// cancelLoad notes that the pod's load is no longer wanted.
func (p *pool) cancelLoad(loading *pod) {
	loading.place.Remove()
	p.task.markDirty()
}

// endLoad notes how an attempt ended.
func (p *pool) endLoad(a *attempt) {
	p.task.markDirty()
	if a.late {
		p.size.LateLoad(p.now, -1)
	}
	if a.event.Err != nil {
		if a.line == forTrial && !a.event.Canceled && a.blame <= health.DeafPod {
			p.trust.Failed(p.now)
		}
		return
	}
	p.passed(a.pod, health.Loading)
	if a.line == forTrial {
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
