package keepalive

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/poolmgr/poolmgr/internal/seeded"
)

// learned returns a history that has seen the gaps, oldest first.
func learned(seen ...time.Duration) *History {
	h := new(History)
	for _, gap := range seen {
		h.Observe(gap)
	}
	return h
}

func (p Plan) wantsPod(idle time.Duration) bool { return idle < p.KeepUntil(idle) }

func gapsOf(n int, pattern ...time.Duration) []time.Duration { return slices.Repeat(pattern, n) }

func TestAdaptiveKeepsANewFunctionForAbout35MinutesOrTheIdleTimeout(t *testing.T) {
	p := learned(time.Second).Plan(3 * time.Minute)
	if p.Keep < 33*time.Minute || p.Keep > 37*time.Minute || p.Until != 0 {
		t.Errorf("got %+v", p)
	}
	if got := learned().Plan(2 * time.Hour).Keep; got != 2*time.Hour {
		t.Errorf("kept for %v, want the idle timeout", got)
	}
}

func TestAdaptiveHasAPodOnlyAroundATimersNextCall(t *testing.T) {
	for period := 5 * time.Minute; period <= 24*time.Hour; period += time.Minute + period/7 {
		p := learned(gapsOf(16, period)...).Plan(0)
		if p.Keep != 0 || p.WarmAt > period-15*time.Second || p.Until < period+15*time.Second {
			t.Errorf("every %v: got %+v, want no pod until shortly before the call", period, p)
		}
		if p.WarmAt < period-2*time.Minute-period/20 || p.Until > period+time.Hour {
			t.Errorf("every %v: got %+v, want a short lead, and at most an hour's wait for a call that is late", period, p)
		}
	}
}

func TestAdaptiveExpectsATimerAfterAtMostTwoGaps(t *testing.T) {
	for period := 2 * time.Minute; period <= 24*time.Hour; period += time.Minute {
		if p := learned(period, period).Plan(0); !p.wantsPod(period) {
			t.Errorf("every %v: got %+v", period, p)
		}
	}
}

func TestAdaptiveKeepsThePodWhenCallsAreFrequent(t *testing.T) {
	p := learned(gapsOf(16, 2*time.Minute)...).Plan(0)
	if p.Keep < 2*time.Minute || p.Until != 0 {
		t.Errorf("got %+v, want the pod kept until the next call", p)
	}
}

func TestAdaptiveKeepsThePodThroughABurstAndRemembersThePauses(t *testing.T) {
	burst := append([]time.Duration{time.Hour}, gapsOf(100, 20*time.Second)...)
	p := learned(gapsOf(8, burst...)...).Plan(0)
	got := []bool{p.wantsPod(50 * time.Second), p.wantsPod(20 * time.Minute), p.wantsPod(time.Hour)}
	if diff := cmp.Diff([]bool{true, false, true}, got); diff != "" {
		t.Errorf("%+v: %s", p, diff)
	}
}

func TestAdaptiveFollowsAChangeOfRhythm(t *testing.T) {
	h := learned(gapsOf(100, 15*time.Minute)...)
	if p := h.Plan(0); p.wantsPod(time.Hour) {
		t.Fatalf("before the change: got %+v", p)
	}
	h.Observe(time.Hour)
	h.Observe(time.Hour)
	if p := h.Plan(0); !p.wantsPod(time.Hour) {
		t.Errorf("two gaps after the change: got %+v", p)
	}
	for range 14 {
		h.Observe(time.Hour)
	}
	if got, want := h.Plan(0), learned(gapsOf(16, time.Hour)...).Plan(0); got != want {
		t.Errorf("got %+v, want %+v: the old rhythm forgotten", got, want)
	}
}

// Random calls have no rhythm to find: a pod pays throughout if the mean gap is well under the
// cost of a cold start, and never if it is well over.
func TestAdaptiveKeepsAPodForRandomCallsOnlyIfItPays(t *testing.T) {
	seeded.Run(t, 3, func(t *testing.T, random *rand.Rand) {
		warmShare := func(mean time.Duration) float64 {
			h, warm := learned(), 0
			for range 1000 {
				gap := time.Duration(random.ExpFloat64() * float64(mean))
				if h.Plan(0).wantsPod(gap) {
					warm++
				}
				h.Observe(gap)
			}
			return float64(warm) / 1000
		}
		if got := warmShare(8 * time.Minute); got < 0.95 {
			t.Errorf("a mean gap of 8 minutes: %.2f of calls are warm, want nearly all", got)
		}
		if got := warmShare(8 * time.Hour); got > 0.1 {
			t.Errorf("a mean gap of 8 hours: %.2f of calls are warm, want few", got)
		}
	})
}

func TestAdaptivePlansAreOrderedAndBoundedForAnyHistory(t *testing.T) {
	seeded.Run(t, 3, func(t *testing.T, random *rand.Rand) {
		h := learned(0, math.MaxInt64, math.MaxInt64)
		for range 700 {
			p := h.Plan(0)
			prewarms := p.WarmAt != 0 || p.Until != 0
			if p.Keep < 0 || max(p.Keep, p.Until) > 26*time.Hour || prewarms && (p.WarmAt <= p.Keep || p.Until <= p.WarmAt) {
				t.Fatalf("got %+v from %+v", p, h)
			}
			gap := time.Duration(math.Exp(random.Float64()*13) * float64(time.Second))
			for range 1 + random.IntN(3) {
				h.Observe(gap)
			}
		}
	})
}

func BenchmarkAdaptivePlan(b *testing.B) {
	h := learned(gapsOf(16, time.Hour)...)
	for b.Loop() {
		h.Observe(time.Hour)
		h.Plan(0)
	}
}
