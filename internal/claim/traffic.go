package claim

import (
	"math"
	"time"

	"github.com/poolmgr/poolmgr/internal/plan"
)

// Traffic is what has been measured of one function. It says when more pods are worth having.
type Traffic struct {
	leaseTime  time.Duration // a moving average; zero until a lease has ended
	loadTime   time.Duration // of the latest load
	releasedAt time.Duration
	// waited tells a lasting queue from a brief one. It grows while anyone waits, and falls while nobody does.
	waited    time.Duration
	at, since time.Duration // its latest update, and when the present wait began, or zero
}

// Released notes the end of a lease of the given length.
func (t *Traffic) Released(now, length time.Duration) {
	t.leaseTime, t.releasedAt = plan.Smooth(t.leaseTime, length), now
}

// Loaded notes a new pod, whose load took so long. The queue so far has had its answer.
func (t *Traffic) Loaded(now, took time.Duration) { t.loadTime, t.waited, t.at = took, 0, now }

// LeaseTime returns the usual length of a lease, or zero if it is unknown.
func (t *Traffic) LeaseTime() time.Duration { return t.leaseTime }

// LoadTime returns how long the latest load took.
func (t *Traffic) LoadTime() time.Duration { return t.loadTime }

// waiting notes whether anyone waits.
func (t *Traffic) waiting(now time.Duration, waiting bool) {
	if t.since != 0 {
		t.waited += now - t.at
	} else {
		t.waited = max(t.waited-(now-t.at), 0)
	}
	t.at = now
	if !waiting {
		t.since = 0
	} else if t.since == 0 {
		t.since = now
	}
}

// podsWorthAdding leaves out the waiters whom the present pods will serve before a new one could.
// Once the queue has lasted a whole cold start, it leaves out none. If waiting longer could raise
// the answer, it also says when to ask again.
func (t *Traffic) podsWorthAdding(now time.Duration, f Function) (n int, again time.Duration) {
	coldTime, stalled := t.loadTime+f.StartTime, now-max(t.releasedAt, t.since)
	leaseTime, turns := max(t.leaseTime, stalled, 1), 1.0
	if t.leaseTime == 0 {
		leaseTime = max(leaseTime, coldTime/2)
	} else {
		turns = max(turns, float64(coldTime)/float64(leaseTime))
	}
	slots := float64(f.Usable) * float64(f.Concurrency)
	waited := max(t.waited, stalled-coldTime) // new pods do not answer a queue in which no lease ends
	left := float64(f.Waiters) - slots*float64(max(coldTime-waited, 0))/float64(leaseTime)
	n = int(math.Ceil(max(left, 0) / turns / float64(f.Concurrency)))
	if n < (f.Waiters-1)/f.Concurrency+1 {
		again = now + max(coldTime/4, time.Millisecond)
	}
	return n, again
}
