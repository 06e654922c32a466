package claim

import (
	"time"

	"github.com/poolmgr/poolmgr/internal/slots"
)

// MaxUntried bounds the pods that load a function at once before any has succeeded, so that a
// burst on a broken one spends few.
const MaxUntried = 4

// A Function is a snapshot of one function.
type Function struct {
	slots.Counts
	Loading             int // pods that are specializing, or being adopted
	Room                int // how many more it may have
	Concurrency, Floor  int
	SingleUse           bool
	Waiters             int // those that would have a new pod
	Allowance           int // how many may be loading, by its record of failures
	Proven              bool
	WarmedUp            bool          // one of its present or recent pods has loaded
	StartTime           time.Duration // until the pool would have a warm pod
	Patience, SlowStart time.Duration // how long an expected call is waited for, and what a retry adds to that
}

// An Outlook is what is known of a function's calls, past and to come. Its zero value is nothing.
type Outlook struct {
	Traffic
	expectedAt, gaveUpAt time.Duration
}

// Expect asks for one pod from the given time on, or with zero no longer.
func (o *Outlook) Expect(at time.Duration) { o.expectedAt = at }

// GaveUp notes a caller that left while a pod was being got for it.
func (o *Outlook) GaveUp(now time.Duration) { o.gaveUpAt = now }

// GotPod ends both.
func (o *Outlook) GotPod() { o.expectedAt, o.gaveUpAt = 0, 0 }

// Demand returns how many more pods the function wants now, and when that may change by itself, or zero.
func (o *Outlook) Demand(now time.Duration, f Function) (d Demand, again time.Duration) {
	d, again = o.lack(now, f)
	switch {
	case f.WarmedUp:
	case f.Loading == 0:
		d.Pods = min(d.Pods, 1)
	default: // its first pod is still loading, so the others take only what is free
		d = Demand{min(d.Pods, MaxUntried-f.Loading), Ahead}
	}
	d.Pods = max(min(d.Pods, f.Room, f.Allowance-f.Loading), 0)
	return d, again
}

func (o *Outlook) lack(now time.Duration, f Function) (Demand, time.Duration) {
	have := f.Usable + f.Loading
	n, again := o.forWaiters(now, f)
	switch n -= f.Loading; {
	case n <= 0:
	case have > 0, f.SingleUse && f.Leases > 0:
		return Demand{n, Spread}, again
	case f.Proven:
		return Demand{n, Cold}, again
	default:
		return Demand{n, Trial}, again
	}
	switch retryUntil := o.gaveUpAt + f.Patience + f.SlowStart; {
	case f.Floor > have || have > 0:
		return Demand{f.Floor - have, Ahead}, again
	case now < o.expectedAt:
		return Demand{}, o.expectedAt
	case o.expectedAt != 0 && now < o.expectedAt+f.Patience:
		return Demand{1, Ahead}, o.expectedAt + f.Patience
	case o.gaveUpAt != 0 && now < retryUntil:
		return Demand{1, Retry}, min(retryUntil, now+f.Patience)
	}
	return Demand{}, 0
}

// forWaiters returns how many pods, loading ones included, the queue is worth.
func (o *Outlook) forWaiters(now time.Duration, f Function) (n int, again time.Duration) {
	o.waiting(now, f.Waiters > 0)
	switch {
	case f.Waiters == 0 || f.Held > 0:
		return 0, 0
	case f.SingleUse:
		return f.Waiters, 0
	case f.Concurrency == 0:
		return 1, 0
	case f.Room <= 0:
		return 0, 0
	}
	return o.podsWorthAdding(now, f)
}
