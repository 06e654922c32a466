package sim

import (
	"context"
	"flag"
	"fmt"
	"runtime/debug"
	"runtime/pprof"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

var (
	firstSeed = flag.Uint64("seed", 1, "the first seed")
	seeds     = flag.Uint64("seeds", 100, "how many seeds to run")
	failures  = flag.Int("failures", 1, "stop when this many seeds have failed")
)

// patience is real time, and a thousand times what a seed needs.
const patience = 30 * time.Second

func TestTheGuaranteesHoldWhateverHappens(t *testing.T) {
	t.Setenv("GODEBUG", "tracebacklabels=1")
	total, failed := map[string]int{}, 0
	for seed := *firstSeed; seed < *firstSeed+*seeds; seed++ {
		w := simulate(t, seed)
		if w.violation != "" {
			t.Errorf("%s\nseed %d: %s\nTo repeat: go test ./internal/sim -seed %d -seeds 1 -count 100", w.story(), seed, w.violation, seed)
			if failed++; failed >= *failures {
				return
			}
		}
		for what, n := range w.reached {
			total[what] += n
		}
	}
	// A simulation that no longer gets anywhere would pass too.
	for _, what := range milestones {
		t.Logf("%8d %s", total[what], what)
		if total[what] == 0 && *seeds >= 100 {
			t.Errorf("no seed reached this: %s", what)
		}
	}
}

func simulate(t *testing.T, seed uint64) (w *world) {
	w = new(world)
	// A Manager that spins stops virtual time, and nothing can end it but the end of the process.
	defer time.AfterFunc(patience, func() {
		w.mu.Lock()
		fmt.Printf("%s\nseed %d: still running after %v: %s\n", w.story(), seed, patience, w.violation)
		debug.SetTraceback("all")
		panic("the simulation is stuck")
	}).Stop()
	defer func() {
		// synctest panics if goroutines are left when the test ends, or if all are stuck.
		if cause := recover(); cause != nil {
			w.violate(5, "%v", cause)
		}
	}()
	// The label puts the seed in every traceback, for a panic or a hang that ends the process.
	pprof.Do(t.Context(), pprof.Labels("seed", fmt.Sprint(seed)), func(context.Context) {
		synctest.Test(t, func(*testing.T) {
			w.create(seed)
			w.storm()
			w.calm()
			w.aftermath()
		})
	})
	return w
}

// story is the history up to the violation.
func (w *world) story() string {
	var b strings.Builder
	for _, l := range w.history {
		fmt.Fprintf(&b, "\n%10.3f %s", l.at.Seconds(), fmt.Sprintf(l.format, l.args...))
	}
	return b.String()
}
