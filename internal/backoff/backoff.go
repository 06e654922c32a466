// Package backoff says how long to pause after failures in a row.
package backoff

import (
	"math/rand/v2"
	"time"
)

// A Policy's pauses double from First up to Most.
type Policy struct{ First, Most time.Duration }

// Pause returns the pause after the given number of failures. It is cut short at random by up to
// a quarter, so that things which failed together do not all try again together.
func (p Policy) Pause(failures int, random *rand.Rand) time.Duration {
	pause := p.First
	for ; failures > 1 && pause < p.Most; failures-- {
		pause *= 2
	}
	pause = min(pause, p.Most)
	return pause - time.Duration(random.Float64()*float64(pause/4))
}

// A Streak is a run of failures. The zero value is none.
type Streak struct {
	Count int
	Until time.Duration // when its pause ends
}

// Fail adds a failure, and starts the next pause.
func (s *Streak) Fail(now time.Duration, p Policy, random *rand.Rand) {
	s.Count++
	s.Until = now + p.Pause(s.Count, random)
}
