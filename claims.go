package poolmgr

import (
	"slices"

	"github.com/poolmgr/poolmgr/internal/quota"
	"github.com/poolmgr/poolmgr/internal/ranked"
)

// A line is one of a pool's queues of functions. It says why they want a warm pod.
type line int

const (
	forCold   line = iota // callers wait, and the function has no pod
	forTrial              // the same, but it has never loaded, or has been failing
	forSpread             // callers wait, and its pods are full
	forAhead              // a floor, or an expected call
	forRoll               // to replace a pod of an old template
	forSwap               // the same at its MaxPods, where the old pod must go first
	forRetry              // its caller gave up, so a generic pod is kept for the next try
	lines
)

// A claim is a function's standing request for warm pods.
type claim struct {
	pods  int
	line  line
	since instant
	round uint64 // the Manager's, at since
	place ranked.Item[*function]
}

// claims is the functions that wait for one pool. Within a line they take turns.
type claims struct {
	lines [lines]ranked.Heap[*function]
	pods  [lines]int
	turns int64
}

// set changes one of a function's claims, and reports whether it was different.
func (c *claims) set(f *function, cl *claim, pods int, l line) bool {
	if pods == cl.pods && (pods == 0 || l == cl.line) {
		return false
	}
	if pods == 0 {
		cl.place.Remove()
	} else if cl.pods == 0 || l != cl.line {
		cl.since, cl.round, cl.place.Value = f.pool.now, f.pool.round, f
		c.toBack(cl, l)
	}
	c.pods[cl.line] -= cl.pods
	c.pods[l] += pods
	cl.pods, cl.line = pods, l
	return true
}

func (c *claims) toBack(cl *claim, l line) {
	c.turns++
	c.lines[l].Set(&cl.place, c.turns)
}

// takeTurn returns the first function of a line, and sends it to the back.
func (c *claims) takeTurn(l line) *function {
	f := c.lines[l].First()
	if l == forRoll || l == forSwap {
		c.toBack(&f.rollClaim, l)
	} else {
		c.toBack(&f.claim, l)
	}
	return f
}

// next returns the line whose turn it is, and false if nobody waits for a warm pod. As many trials
// as are allowed go with the cold starts, and the rest after functions that are known to work.
func (c *claims) next(trials int) (line, bool) {
	cold, anyCold := c.lines[forCold].FirstRank()
	if trial, ok := c.lines[forTrial].FirstRank(); ok && trials > 0 && (!anyCold || trial < cold) {
		return forTrial, true
	}
	for _, l := range [...]line{forCold, forSpread, forTrial, forAhead, forRoll} {
		if c.pods[l] > 0 {
			return l, true
		}
	}
	return 0, false
}

// byClass counts the claimed pods in the same order.
func (c *claims) byClass(trials int) [quota.Refill]int {
	allowed := min(max(trials, 0), c.pods[forTrial])
	return [quota.Refill]int{
		quota.Cold:   c.pods[forCold] + allowed,
		quota.Spread: c.pods[forSpread],
		quota.Trial:  c.pods[forTrial] - allowed,
		quota.Ahead:  c.pods[forAhead],
		quota.Roll:   c.pods[forRoll] + min(c.pods[forSwap], 1),
	}
}

func (c *claims) anyFor(lines ...line) bool {
	return slices.ContainsFunc(lines, func(l line) bool { return c.pods[l] > 0 })
}

// waiting counts the functions that have callers waiting for the pool.
func (c *claims) waiting() int {
	return c.lines[forCold].Len() + c.lines[forTrial].Len() + c.lines[forSpread].Len()
}

// unlucky returns all of those but the given number, which are cold if possible and came late.
func (c *claims) unlucky(spared int) (functions []*function) {
	n := c.waiting() - spared
	for _, l := range [...]line{forSpread, forTrial, forCold} {
		for f := range c.lines[l].All() {
			if len(functions) >= n {
				return functions
			}
			functions = append(functions, f)
		}
	}
	return functions
}
