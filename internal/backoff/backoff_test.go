package backoff

import (
	"math"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr/internal/seeded"
)

func TestPausesDoubleUpToTheMostLessAQuarter(t *testing.T) {
	seeded.Run(t, 100, func(t *testing.T, random *rand.Rand) {
		p := Policy{First: seeded.UpTo(random, time.Minute), Most: seeded.UpTo(random, time.Hour)}
		var streak Streak
		for n := 1; n <= 100; n++ {
			now := streak.Until + seeded.UpTo(random, time.Second)
			streak.Fail(now, p, random)
			full := min(float64(p.First)*math.Pow(2, float64(n-1)), float64(p.Most))
			if pause := float64(streak.Until - now); streak.Count != n || pause > full || pause < 0.75*full {
				t.Fatalf("%+v: failure %d leads to %+v at %v", p, n, streak, now)
			}
		}
		if got := p.Pause(math.MaxInt, random); got > p.Most || got < p.Most*3/4 {
			t.Errorf("%+v: the last pause is %v", p, got)
		}
	})
}

func TestThingsThatFailTogetherDoNotRetryTogether(t *testing.T) {
	seeded.Run(t, 10, func(t *testing.T, random *rand.Rand) {
		p, shortest, longest := Policy{First: time.Second, Most: time.Second}, time.Hour, time.Duration(0)
		for range 200 {
			pause := p.Pause(5, random)
			shortest, longest = min(shortest, pause), max(longest, pause)
		}
		if longest-shortest < 200*time.Millisecond {
			t.Errorf("the pauses run only from %v to %v", shortest, longest)
		}
	})
}
