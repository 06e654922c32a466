package health

import (
	"errors"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/seeded"
)

var errFailed = errors.New("failed")

// checkRate fails if any minute after the first has more than so many of the times.
func checkRate(t *testing.T, what any, times []time.Duration, most int) {
	t.Helper()
	for i, at := range times[:max(len(times)-most, 0)] {
		if at > times[0]+time.Minute && times[i+most]-at < time.Minute {
			t.Fatalf("%v: %d pods were risked in %v", what, most+1, times[i+most]-at)
		}
	}
}

// pause returns when an allowance of none ends, which it must.
func pause(t *testing.T, now, until, longest time.Duration) time.Duration {
	t.Helper()
	if until <= now || until > now+longest {
		t.Fatalf("no pod is allowed at %v, until %v", now, until)
	}
	return until
}

func TestAFunctionThatKeepsFailingRisksFewPodsAndRecoversAtOnce(t *testing.T) {
	const dies = Unrecorded + 1
	// A pod that had gone, or was not recorded, costs little.
	most := map[Blame]int{Code: 2, BadPod: 6, DeafPod: 125, GonePod: 1350, Unrecorded: 41, dies: 9}
	seeded.Run(t, 60, func(t *testing.T, random *rand.Rand) {
		var f Function
		var risked []time.Duration
		way, now := Blame(random.IntN(int(dies)+1)), time.Second
		lifetime := seeded.Pick(random, time.Millisecond, time.Second, 9*time.Second)
		for now < 10*time.Minute && len(risked) < 20000 {
			a := f.Allowance(now, false)
			if a.Pods == 0 {
				if now = pause(t, now, a.Until, 2*time.Minute); a.Refusal == nil {
					t.Fatal("callers are given no reason for a pause")
				}
				continue
			}
			risked = append(risked, now)
			if now += seeded.UpTo(random, time.Millisecond); way == dies {
				batch, loadedAt := f.Loaded(now), now
				now += lifetime
				f.Lost(now, loadedAt, batch, errFailed, random)
			} else {
				f.LoadFailed(now, way, errFailed, random)
			}
		}
		checkRate(t, way, risked, most[way])
		if f.Proven(now) || f.Err(now) == nil || !f.Known() || f.Allowance(now, false).Pods > 1 || len(risked) == 20000 {
			t.Fatalf("%v: after %d failures: %+v", way, len(risked), f)
		}
		now = max(now, f.Allowance(now, false).Until)
		if f.Loaded(now); way == dies {
			now += 10 * time.Second
		}
		if !f.Proven(now) || f.Err(now) != nil || f.Allowance(now, true) != (Allowance{Pods: Unlimited}) {
			t.Errorf("%v: with a pod that works: %+v", way, f)
		}
	})
}

func TestEveryPauseOfAFunctionEndsWhateverCameBefore(t *testing.T) {
	seeded.Run(t, 100, func(t *testing.T, random *rand.Rand) {
		var f Function
		var batch uint32
		now, loadedAt := time.Second, time.Second
		for range 200 {
			switch now += seeded.UpTo(random, seeded.Pick(random, time.Millisecond, 5*time.Second)); random.IntN(3) {
			case 0:
				batch, loadedAt = f.Loaded(now), now
			case 1:
				f.Lost(now, loadedAt, batch, seeded.Pick(random, nil, errFailed), random)
			default:
				f.LoadFailed(now, Blame(random.IntN(int(Unrecorded)+1)), errFailed, random)
			}
			at, serving := now, random.IntN(2) == 0
			for a := f.Allowance(at, serving); a.Pods == 0; a = f.Allowance(at, serving) {
				at = pause(t, at, a.Until, now+2*time.Minute-at)
			}
		}
		if f.Forgive(); f.Allowance(now, true).Pods != Unlimited || f.Err(now) != nil {
			t.Errorf("once forgiven: %+v", f)
		}
	})
}

func TestRareLossesCostAFunctionNoPause(t *testing.T) {
	seeded.Run(t, 50, func(t *testing.T, random *rand.Rand) {
		var f Function
		now := time.Second
		for range 20 {
			f.LoadFailed(now, seeded.Pick(random, BadPod, DeafPod, GonePod), errFailed, random)
			afterBadPod, batch, loadedAt := f.Allowance(now, false), f.Loaded(now), now
			now += seeded.UpTo(random, 20*time.Second)
			f.Lost(now, loadedAt, batch, errFailed, random)
			if afterBadPod.Pods != Unlimited || f.Allowance(now, false).Pods != Unlimited || !f.Proven(now) {
				t.Fatalf("at %v: %+v", now, f)
			}
			f.Loaded(now)
			now += 10 * time.Second
		}

		batch := f.Loaded(now)
		for range 50 { // a node takes many with it
			f.Lost(now+time.Second, now, batch, errFailed, random)
		}
		if a := f.Allowance(now+time.Second, false); a.Pods == 0 {
			t.Errorf("after the loss of one batch: %+v", a)
		}
	})
}

func TestATemplateThatKeepsFailingRisksFewPodsAndRecoversAtOnce(t *testing.T) {
	seeded.Run(t, 100, func(t *testing.T, random *rand.Rand) {
		var h Template
		var risked []time.Duration
		stage, fallback, now := Creating+Stage(random.IntN(4)), random.IntN(2) == 0, time.Second
		err, most := seeded.Pick(random, errFailed, backend.ErrRefused), 6
		if stage == Creating {
			most = 21
		}
		for now < 20*time.Minute && len(risked) < 20000 {
			n, until := h.Allowance(now)
			if n == 0 {
				now = pause(t, now, until, 5*time.Minute)
				continue
			}
			born := now
			now += seeded.UpTo(random, 100*time.Millisecond)
			for passed := Creating; passed < min(stage, Staying); passed++ {
				h.Passed(now, passed)
			}
			for range min(n, 20) {
				risked = append(risked, born)
				h.Failed(now, Failure{Stage: stage, Born: born, Err: err, Fallback: fallback}, random)
			}
			if _, until := h.Allowance(now); born == time.Second && (h.Failing(now) || until > now+time.Second) {
				t.Fatalf("stage %d: pods that were started together counted more than once: %+v", stage, h)
			}
		}
		checkRate(t, stage, risked, most)
		refused := stage == Creating && err == backend.ErrRefused
		if !h.Failing(now) || h.Problem(now) != err || h.LastsAt() > 12*time.Second || h.Flawed(now) != (stage >= Staying) || h.Refused(now) != refused || h.Reached(stage) {
			t.Fatalf("stage %d: after %d failures: %+v", stage, len(risked), h)
		}
		for _, passed := range []Stage{Creating, Starting, Loading} {
			h.Passed(now, passed)
		}
		if n, _ := h.Allowance(now); n != Unlimited || h.Problem(now) != nil || h.SlowAfter(0) != 10*time.Second {
			t.Errorf("stage %d: with a pod that works: %+v", stage, h)
		}
	})
}

func TestEveryPauseOfATemplateEndsWhateverCameBefore(t *testing.T) {
	seeded.Run(t, 100, func(t *testing.T, random *rand.Rand) {
		var h Template
		now, fallback := time.Minute, random.IntN(2) == 0
		for range 200 {
			now += seeded.UpTo(random, seeded.Pick(random, time.Millisecond, 20*time.Second))
			if stage := Creating + Stage(random.IntN(4)); random.IntN(5) == 0 {
				h.Passed(now, stage)
			} else {
				h.Failed(now, Failure{Stage: stage, Born: now - seeded.UpTo(random, time.Second), Err: errFailed, Fallback: fallback}, random)
			}
			longest := 15 * time.Second
			if fallback {
				longest = 5 * time.Minute
			}
			if n, until := h.Allowance(now); n == 0 {
				if n, _ = h.Allowance(pause(t, now, until, longest)); n == 0 {
					t.Fatalf("no pod is allowed when the pause ends: %+v", h)
				}
			}
			if n, _ := h.Allowance(now + 2*time.Minute); !fallback && n != Unlimited {
				t.Fatalf("two quiet minutes later, %d pods are allowed", n)
			}
		}
	})
}

func TestSwapsGrowRareUntilOnePays(t *testing.T) {
	seeded.Run(t, 10, func(t *testing.T, random *rand.Rand) {
		var h Template
		swaps := 0
		for now := time.Second; now < time.Hour; now += time.Second {
			if h.TrySwap(now, random) {
				swaps++
				h.Swapped()
			}
		}
		if h.Passed(time.Hour, Loading); swaps < 5 || swaps > 9 || !h.TrySwap(time.Hour, random) {
			t.Errorf("%d swaps in an hour, and then %+v", swaps, h)
		}
	})
}

func TestTrustGrowsWithEachSuccessAndADebtIsForgiven(t *testing.T) {
	seeded.Run(t, 50, func(t *testing.T, random *rand.Rand) {
		var trust Trust
		now, inARow := time.Second, 0
		for range 200 {
			switch now += seeded.UpTo(random, 4*time.Second); random.IntN(4) {
			case 0:
				if trust.Failed(now); trust.Allowance(now+9*time.Second) > 0 || trust.Allowance(now) < -2 {
					t.Fatalf("after a failure: %+v", trust)
				}
				inARow = 0
			case 1:
				trust.Rest()
				inARow = 0
			default:
				trust.Passed()
				inARow++
			}
			if trust.Allowance(now+10*time.Second) != 1+inARow || inARow > 0 && trust.Allowance(now) != 1+inARow {
				t.Fatalf("after %d successes in a row: %+v", inARow, trust)
			}
		}
	})
}
