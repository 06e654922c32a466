// Package plan decides how many warm pods a pool needs, and which to start, take and give up while
// its template changes. It acts on nothing.
package plan

import "time"

// trimInterval is how long a pool is too large before it gives up half of the excess.
const trimInterval = 15 * time.Second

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

	// While functions load for callers who found the pool empty, their runtimes may still be
	// booting. More pods would take processors from them, so the pool is refilled but does not grow.
	lateLoads  int
	lateTarget int
	lateUntil  time.Duration // one start time later, when it grows regardless
}

// Started notes how long a pod took to become ready.
func (s *Size) Started(took time.Duration) { s.startTime = Smooth(s.startTime, took) }

// StartTime returns the usual time for that, or zero if it is unknown.
func (s *Size) StartTime() time.Duration { return s.startTime }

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

// LateLoad counts a load in (+1) or out (-1) whose caller found the pool empty.
func (s *Size) LateLoad(now time.Duration, delta int) {
	if s.lateLoads == 0 {
		s.lateTarget, s.lateUntil = s.Target(now), now+s.startTime
	}
	s.lateLoads += delta
}

// Target returns the size that the pool aims for, apart from claims.
func (s *Size) Target(now time.Duration) int {
	return poolSize(s.rate.perSecond(now), s.startTime, s.Min, s.Max)
}

// Refill returns how much of the target to start pods for now, and if that is not all, until when.
func (s *Size) Refill(now time.Duration, target int) (int, time.Duration) {
	switch {
	case now < s.refillAt:
		return 0, s.refillAt
	case s.lateLoads > 0 && now < s.lateUntil && target > s.lateTarget:
		return s.lateTarget, s.lateUntil
	}
	return target, 0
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
