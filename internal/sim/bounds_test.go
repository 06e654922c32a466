package sim

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
)

// This file checks that what keeps going wrong costs only so much. Each bound is for one instance.

// mostUntried is how many loads a function may have running before any has succeeded.
const mostUntried = 4

// The bounds on a minute. Each is about twice what the Manager's back-off allows, and far below
// what happens with none.
const (
	// Four at once, and then one after each pause of 1, 2, 4 ... seconds: 10.
	mostFailedLoads = 20
	// A few with no pause, and then one after each pause of up to 10 seconds: 15.
	mostEarlyDeaths = 30
	// All the pods that are wanted, which a flood makes 20 or so, then 8, and then 10 one by one.
	mostKilledPods = 60
	// The first eight, and then whenever the count has doubled.
	mostLogLines = 20
)

// A topic is something that is counted by the minute.
type topic struct {
	what        string // one of the kinds below, or a line of the log
	function    *function
	environment string
}

const (
	failedLoads = "failed loads"
	earlyDeaths = "early deaths"
	killedPods  = "killed pods"
)

// tally counts one more, and returns how many there have been in the last minute.
func (in *instance) tally(t topic) int {
	recent := slices.DeleteFunc(in.tallies[t], func(at time.Duration) bool { return at <= in.now()-time.Minute })
	in.tallies[t] = append(recent, in.now())
	return len(recent) + 1
}

// forgive starts counts afresh, when the host has done something that rightly ends a back-off.
func (in *instance) forgive(matches func(topic) bool) {
	maps.DeleteFunc(in.tallies, func(t topic, _ []time.Duration) bool { return matches(t) })
}

func (in *instance) forgiveEnvironment(name string) {
	in.forgive(func(t topic) bool {
		return t == topic{what: killedPods, environment: name} || t.function != nil && t.function.Environment == name
	})
}

// beginLoad checks a load as it begins. One that the Manager has cancelled no longer counts.
func (in *instance) beginLoad(ctx context.Context, f *function) (end func()) {
	in.loads[f] = append(slices.DeleteFunc(in.loads[f], func(c context.Context) bool { return c.Err() != nil }), ctx)
	switch n := len(in.loads[f]); {
	case in.hasLoaded[f] || ctx.Err() != nil:
	case n > mostUntried:
		in.fail("bound", "%v is running %d loads of %v, which has never loaded there", in, n, f)
	case n == mostUntried:
		in.reached[untriedAtLimit]++
	}
	return func() { in.loads[f] = slices.DeleteFunc(in.loads[f], func(c context.Context) bool { return c == ctx }) }
}

// noteLoaded notes a load that worked. It shows that the pool's pods can last, so the pool starts afresh.
func (in *instance) noteLoaded(f *function) {
	in.hasLoaded[f] = true
	delete(in.tallies, topic{what: killedPods, environment: f.Environment})
}

// checkFailedLoad checks a load that has failed through its function's own fault.
func (in *instance) checkFailedLoad(f *function) {
	switch n := in.tally(topic{what: failedLoads, function: f}); {
	case n > mostFailedLoads:
		in.fail("bound", "%v has spent %d pods in a minute on %v, which never loads", in, n, f)
	case n == 5:
		in.reached[keptFailing]++
	}
}

// checkLoss checks a pod whose end the instance is about to hear of. One that it had given up
// already tells it nothing, and neither does a single-use pod that has had its lease.
func (in *instance) checkLoss(p *pod) {
	if ban := in.unfit[p]; !p.struck || p.record.Owner != in.id || ban.happened() && ban.why != unready {
		return
	}
	switch f := p.function; {
	case f == nil:
		switch n := in.tally(topic{what: killedPods, environment: p.record.Environment}); {
		case n > mostKilledPods:
			in.fail("bound", "%v has created %d pods in a minute for environment %s, whose pods are killed", in, n, p.record.Environment)
		case n == 5:
			in.reached[keptKilling]++
		}
	case f.Mode == poolmgr.SingleUse && p.leased:
	case p.leased || p.lookedUp.happened() || p.record.State == backend.StateServing: // or it was lost in mid-load
		switch n := in.tally(topic{what: earlyDeaths, function: f}); {
		case n > mostEarlyDeaths:
			in.fail("bound", "%v has spent %d pods in a minute on %v, whose pods die young", in, n, f)
		case n == 5:
			in.reached[keptDying]++
		}
	}
}

// checkWait checks that a reported wait is no longer than that of a caller who was there at the claim.
// With labels the load begins only after the mark, so the time of the claim is not known.
func (in *instance) checkWait(e poolmgr.Specialization) {
	if p := in.named[e.Pod]; p.function != nil && p.function.Labels == "" && e.Wait > 0 {
		if in.reached[waitReported]++; e.Wait > p.awaited {
			in.fail("bound", "%v reports a wait of %v for %v, but no caller of %v had waited over %v", in, e.Wait, p, p.function, p.awaited)
		}
	}
}

// A logCounter is a log handler that counts each warning in each environment.
type logCounter struct{ *instance }

func (logCounter) Enabled(_ context.Context, level slog.Level) bool { return level >= slog.LevelWarn }
func (c logCounter) WithAttrs([]slog.Attr) slog.Handler             { return c }
func (c logCounter) WithGroup(string) slog.Handler                  { return c }

func (c logCounter) Handle(_ context.Context, r slog.Record) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	t := topic{what: r.Message}
	for a := range r.Attrs {
		if a.Key == "environment" {
			t.environment = a.Value.String()
		}
	}
	switch n := c.tally(t); {
	case n > mostLogLines:
		c.fail("bound", "%v has logged %q %d times in a minute for environment %q", c, t.what, n, t.environment)
	case n == 9:
		c.reached[keptLogging]++
	}
	return nil
}

// checkCrashLoop runs a host that never lives long enough to take its predecessor for dead, with
// no peer. The lives must finish each clean-up between them. The checks of the guarantees see to
// it that nothing goes early.
func (w *world) checkCrashLoop() {
	const (
		silence = 3 * time.Second
		// Three timeouts to take a life for dead, and two more and a drain to delete its pods. A life
		// hands on only what it had waited at its last heartbeat, which may be half.
		cleanUpBy = 2*(5*silence+shortestDrain) + 2*silence
	)
	life, handover := w.plan.between(silence/2, silence*9/10), w.plan.chance(0.5)
	f := w.makeUp("a", "", w.plan.IntN(2), 0)
	w.log("a crash loop begins, with lives of %v", life)
	var lives []*instance
	for end := w.now() + cleanUpBy + 3*life; w.now() < end; {
		in := w.newInstance(w.plan)
		in.cfg.HeartbeatTimeout, in.cfg.MaxFunctionTimeout, in.cfg.Handover = silence, shortestDrain, handover
		in.cfg.Environments = []poolmgr.Environment{in.define(poolmgr.Environment{Name: "a", Template: "v1", MinWarm: 1})}
		in.liveBriefly(f, life)
		lives = append(lives, in)
	}
	for _, in := range lives {
		if w.now()-w.members[in.id].beatAt < cleanUpBy {
			break
		}
		pods := w.count(func(p *pod) bool { return p.sound() && p.record.Owner == in.id })
		beating := slices.ContainsFunc(w.cluster.Heartbeats(), func(h backend.Heartbeat) bool { return h.Instance == in.id })
		if w.reached[loopCleanedUp]++; pods > 0 || beating {
			w.fail("bound", "over %v into a crash loop, %v still has %d pods (and a heartbeat: %t)", cleanUpBy, in, pods, beating)
		}
	}
	w.awaitTasks()
}
