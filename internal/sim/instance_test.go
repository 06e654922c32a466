package sim

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/fake"
)

// An instance is one host process. It is also its Manager's Backend and Specializer.
type instance struct {
	*world
	name    string
	cfg     poolmgr.Config
	envs    map[string]poolmgr.Environment // as last set, even if since removed
	widest  map[string]int                 // the highest cap that each has had
	capped  map[string]bool                // whether each has ever had one
	manager poolmgr.Manager                // nil until New has returned
	id      string                         // the latest

	// Pods and heartbeats come by separate watches, as on Kubernetes, so either can overtake the other.
	podFeed, beatFeed *fake.Backend
	watch             *watch

	closing, closed, crashed bool
	frozen                   chan struct{} // closed at the thaw
	startedAt, thawedAt      time.Duration
	cutOffs                  int  // how many outages cover it now
	blackHole                bool // in an outage its calls hang rather than fail
	triedToBeat              moment
	badUpdates               int           // updates of pods that are going wrong now
	badUpdateAt              time.Duration // when the latest of them ended, or an outage did

	unfit   map[*pod]unfit  // what it must not hand out
	lost    map[*pod]moment // what it was told has failed or gone
	touches map[*function]string

	callers   map[*function][]*caller         // oldest first
	loads     map[*function][]context.Context // the calls of the Specializer that are running
	hasLoaded map[*function]bool              // it has loaded or adopted a pod for the function
	tallies   map[topic][]time.Duration       // when each thing happened in the last minute
	answers   map[string][]answer             // by tenant, oldest first
}

type unfit struct {
	moment
	guarantee int
	why       string
}

// The bans that can be lifted.
const (
	unready   = "it had heard that the pod was not ready"
	discarded = "it had been discarded"
	doomed    = "it had asked for its deletion"
)

func (in *instance) String() string { return in.name }

// running reports whether the workload may use the instance.
func (in *instance) running() bool {
	return in.manager != nil && !in.closing && !in.crashed && in.frozen == nil
}

// awake waits out a freeze, and reports whether the instance is still alive.
func (in *instance) awake() bool {
	for in.frozen != nil {
		thaw := in.frozen
		in.unlocked(func() { <-thaw })
	}
	return !in.crashed
}

// pause reports whether the whole time passed before the context ended.
func (in *instance) pause(ctx context.Context, d time.Duration) bool {
	if d > 0 {
		in.unlocked(func() {
			select {
			case <-time.After(d):
			case <-ctx.Done():
			}
		})
	}
	return ctx.Err() == nil
}

func (in *instance) is(m *member) bool { return m.instance == in }

// asOwnerOf returns the latest id under which the instance has owned a pod, or nil.
func (in *instance) asOwnerOf(p *pod) *member {
	for _, m := range slices.Backward(p.owners) {
		if in.is(m) {
			return m
		}
	}
	return nil
}

func (in *instance) owns(p *pod) bool { return in.asOwnerOf(p) != nil }

// ban notes that the instance knows that a pod must not be handed out any more.
func (in *instance) ban(p *pod, guarantee int, why string) {
	if old, ok := in.unfit[p]; !ok || old.why == unready {
		in.unfit[p] = unfit{in.moment(), guarantee, why}
	}
}

func (w *world) newInstance(d dice) *instance {
	in := &instance{
		world: w, name: fmt.Sprint("#", len(w.instances)+1),
		envs: map[string]poolmgr.Environment{}, widest: map[string]int{}, capped: map[string]bool{},
		podFeed: w.cluster.Connect(), beatFeed: w.cluster.Connect(),
		unfit: map[*pod]unfit{}, lost: map[*pod]moment{}, touches: map[*function]string{},
		callers: map[*function][]*caller{}, loads: map[*function][]context.Context{},
		hasLoaded: map[*function]bool{}, tallies: map[topic][]time.Duration{}, answers: map[string][]answer{},
	}
	in.cfg = poolmgr.Config{
		Backend: in, Specializer: in, Quota: in.answerQuota, Scope: scope, OnEvent: in.onEvent, Logger: slog.New(logCounter{in}),
		IdleTimeout:        oneOf(d, 2*time.Second, 10*time.Second, longestIdle),
		ReapInterval:       oneOf(d, time.Second, 5*time.Second),
		MaxFunctionTimeout: oneOf(d, shortestDrain, longestDrain, longestDrain),
		HeartbeatTimeout:   oneOf(d, 3*time.Second, 6*time.Second, longestSilence),
		MaxPods:            oneOf(d, 0, 0, 2, 4, 8),
		MaxWaiters:         oneOf(d, 3, 1000),
		Handover:           d.chance(0.65),
		KeepAlive:          oneOf[poolmgr.KeepAlive](d, nil, nil, poolmgr.Adaptive{Budget: time.Minute}, poolmgr.Adaptive{}),
	}
	for _, name := range environments {
		env := in.define(newEnvironment(d, name, oneOf(d, "v1", "v1", "v1", "v1", "v2")))
		in.cfg.Environments = append(in.cfg.Environments, env)
	}
	w.instances = append(w.instances, in)
	if left := w.outageEnded - w.now(); left > 0 {
		in.cutOff(left, false)
	}
	return in
}

// The extremes of the instances' timeouts.
const (
	shortestDrain  = 8 * time.Second
	longestDrain   = 20 * time.Second
	longestIdle    = 30 * time.Second
	longestSilence = 15 * time.Second
	startTimeout   = 15 * time.Second
)

var environments = []string{"a", "b"}

func newEnvironment(d dice, name, template string) poolmgr.Environment {
	return poolmgr.Environment{
		Name: name, Template: template,
		MinWarm: oneOf(d, -1, 1, 2), MaxWarm: oneOf(d, 0, 2, 3), Eager: d.chance(0.3),
		MaxPods: oneOf(d, 0, 0, 0, 1, 3, 5), Reserve: oneOf(d, 0, 0, 1, 3),
		StartTimeout: startTimeout, SpecializeTimeout: 3 * time.Second,
	}
}

// define notes an environment that the Manager is about to get.
func (in *instance) define(env poolmgr.Environment) poolmgr.Environment {
	in.envs[env.Name] = env
	in.widest[env.Name] = max(in.widest[env.Name], orNone(env.MaxPods))
	in.capped[env.Name] = in.capped[env.Name] || env.MaxPods != 0
	return env
}

// orNone turns a limit where zero means none into one that can be compared.
func orNone(limit int) int {
	if limit == 0 {
		return 1 << 30
	}
	return limit
}

func (in *instance) start(patience time.Duration) {
	c := in.cfg
	in.startedAt = in.now()
	in.log("%v starts: idle %v, drain %v, heartbeat %v, cap %d, handover %t, keep-alive %v, %v",
		in, c.IdleTimeout, c.MaxFunctionTimeout, c.HeartbeatTimeout, c.MaxPods, c.Handover, c.KeepAlive, c.Environments)
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	var (
		m   poolmgr.Manager
		err error
	)
	in.unlocked(func() { m, err = poolmgr.New(ctx, c) })
	in.log("%v started: %v", in, err)
	in.checkPrompt(ctx, "New", time.Second) // it takes a moment to undo its heartbeat
	in.manager, in.closed = m, err != nil
}

// close calls Close with little patience, and then again with plenty.
func (in *instance) close(patience time.Duration) {
	in.log("%v closes", in)
	in.closing = true
	in.tell(in.owns)
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	var err error
	in.unlocked(func() { err = in.manager.Close(ctx) })
	in.checkPrompt(ctx, "Close", 0)
	if err != nil {
		in.unlocked(func() { err = in.manager.Close(context.Background()) })
	}
	in.log("%v closed: %v", in, err)
	in.closed = true
	if err == nil && !in.crashed {
		in.checkClosed()
	}
}

// crash cuts the instance off for good. Its requests run on in their pods. The Manager is closed
// only to end its goroutines; nothing that it does from here on reaches the world.
func (in *instance) crash() {
	in.log("%v crashes", in)
	in.crashed = true
	in.reached[rejectedLeft] += in.count(func(p *pod) bool { return p.rejectedBy == in && p.sound() })
	if !in.closing {
		in.close(time.Hour)
	}
}

func (in *instance) freeze(d time.Duration) {
	in.log("%v freezes for %v", in, d)
	in.frozen = make(chan struct{})
	in.after(d, func() {
		in.log("%v thaws", in)
		close(in.frozen)
		in.frozen, in.thawedAt = nil, in.now()
		// Requests have piled up, and race the first heartbeat.
		for _, f := range in.functions {
			if in.running() && in.touches[f] != "" {
				in.after(0, func() { _ = in.acquire(f, in.newCall(in.luck)) })
			}
		}
	})
}

func (in *instance) cutOff(d time.Duration, blackHole bool) {
	set := func(delta int) {
		in.cutOffs, in.badUpdateAt = in.cutOffs+delta, in.now()
		in.podFeed.SetOutage(in.cutOffs > 0)
		in.beatFeed.SetOutage(in.cutOffs > 0)
	}
	in.blackHole = blackHole
	set(+1)
	in.after(d, func() { set(-1) })
}

func (in *instance) onEvent(event poolmgr.Event) {
	in.mu.Lock()
	defer in.mu.Unlock()
	if e, ok := event.(poolmgr.Specialization); ok && !in.crashed {
		in.checkWait(e)
	}
	e, ok := event.(poolmgr.PodRemoved)
	if !ok || in.crashed {
		return
	}
	in.log("%v reports %s removed: %s", in, e.Pod, e.Reason)
	in.checkRemoval(e)
	excuses := []poolmgr.Reason{poolmgr.ReasonIdle, poolmgr.ReasonLost}
	if p := in.named[e.Pod]; p != nil && p.idledOnly == in && !slices.Contains(excuses, e.Reason) {
		in.violate(3, "%v deleted %v as %s only %v after a lookup", in, p, e.Reason, p.gone.at-p.lookedUp.at)
	}
}

func isAny(err error, targets ...error) bool {
	return slices.ContainsFunc(targets, func(target error) bool { return errors.Is(err, target) })
}
