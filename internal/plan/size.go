// Package plan decides how many warm pods a pool needs, and which to start, take and give up while
// its template changes. It acts on nothing.
package plan

import (
	"time"

	"github.com/poolmgr/poolmgr/internal/quota"
)

const (
	// trimInterval is how long a pool is too large before it gives up half of the excess.
	trimInterval = 15 * time.Second
	// burstStarts is for how many start times at most the refill yields to a burst.
	burstStarts = 3
)

// Smooth folds a sample into a moving average that is zero only before the first.
func Smooth(average, sample time.Duration) time.Duration {
	if average != 0 {
		sample = average + (sample-average)/8
	}
	return max(sample, 1)
}

// Size is what has been measured of one pool. It says how large the pool should be.
type Size struct {
	Min, Max int

	rate      rate
	startTime time.Duration // a moving average
	refillAt  time.Duration
	trimAt    time.Duration // zero unless the pool is too large

	// A burst lasts from when callers need more pods than are on their way until all are served.
	inBurst             bool
	burstAt, yieldUntil time.Duration
	lateLoads           int // for callers who found the pool empty; their runtimes may still be booting
}

// Started notes how long a pod took to become ready.
func (s *Size) Started(took time.Duration) { s.startTime = Smooth(s.startTime, took) }

// StartTime returns the usual time for that, or zero if it is unknown.
func (s *Size) StartTime() time.Duration { return s.startTime }

// ClaimCost returns the most pod time by which one more claim makes the pool grow, at a steady rate.
func (s *Size) ClaimCost() time.Duration { return mostCover * s.startTime }

// Quiet returns how long the work that follows a cold start stands aside, so as not to compete
// with it for the backend. It is too short to matter next to a pod's start.
func (s *Size) Quiet() time.Duration { return min(s.startTime/20, 50*time.Millisecond) }

// Claimed notes that a function has taken a warm pod.
func (s *Size) Claimed(now time.Duration) {
	s.rate.add(now)
	if s.refillAt <= now {
		s.refillAt = now + s.Quiet()
	}
}

// PutOff keeps the pool from refilling before the given time.
func (s *Size) PutOff(until time.Duration) { s.refillAt = until }

// IsPutOff reports whether that time, or the pause after a claim, has yet to end.
func (s *Size) IsPutOff(now time.Duration) bool { return now < s.refillAt }

// LateLoad counts a load in (+1) or out (-1) whose caller found the pool empty.
func (s *Size) LateLoad(delta int) { s.lateLoads += delta }

// Target returns the size that the pool aims for, apart from claims.
func (s *Size) Target(now time.Duration) int {
	return poolSize(s.rate.perSecond(now), s.startTime, s.Min, s.Max)
}

// Refill returns how much of the target to start pods for now, and if that is not all, until when.
//
// Pods that start on one node slow each other. So in a burst the pool gets only the nodes that the
// callers' pods leave free, and one pod more, in case a lone caller's hangs. Callers who still come
// after half a start time are no burst but a stream, and the refill is for them.
func (s *Size) Refill(now time.Duration, p *Pool) (int, time.Duration) {
	callers := p.Claimed(quota.Trial) + s.lateLoads
	switch short := p.Unserved() > 0; {
	case callers == 0 && now >= s.refillAt: // or one batch after another would never let it begin
		s.inBurst, s.yieldUntil = false, 0
	case short && !s.inBurst:
		s.inBurst, s.burstAt, s.yieldUntil = true, now, now+burstStarts*s.startTime
	case short && now > s.burstAt+s.startTime/2:
		s.yieldUntil = 0
	}
	switch free := max(p.Nodes, 1) + 1 - callers; {
	case now < s.refillAt:
		return 0, s.refillAt
	case now < s.yieldUntil && free < p.Target:
		return max(free, 0), s.yieldUntil
	}
	return p.Target, 0
}

// Trim returns how many of the pool's excess pods to give up now, and when to ask again, or zero.
func (s *Size) Trim(now time.Duration, target, excess int) (n int, again time.Duration) {
	switch {
	case excess <= 0:
		if s.trimAt = 0; target > s.Min {
			return 0, now + trimInterval // the target falls as time passes
		}
	case s.trimAt == 0:
		s.trimAt = now + trimInterval
	case now >= s.trimAt:
		n, s.trimAt = (excess+1)/2, now+trimInterval
	}
	return n, s.trimAt
}
