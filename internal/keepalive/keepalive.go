// Package keepalive learns a function's gaps between calls, and plans how long to keep its last pod.
package keepalive

import (
	"math"
	"slices"
	"time"
)

// A Plan says when a function should have a pod. Its times run from the function's last use.
type Plan struct {
	Keep          time.Duration // the pod is kept this long
	WarmAt, Until time.Duration // and there is one again in this span, unless they are zero
}

// KeepUntil returns how long a pod is kept in all, by a function that has been unused for so long.
// If that is no more than idle, the pod should go.
func (p Plan) KeepUntil(idle time.Duration) time.Duration {
	if idle >= p.WarmAt {
		return max(p.Keep, p.Until)
	}
	return p.Keep
}

// ShortGap is the gap below which a request cannot make the plan shorter.
const ShortGap = shortGap * time.Minute

// The policy's constants. It reckons in minutes, and its costs are minutes of an idle pod.
const (
	coldStartCost = 60
	prewarmCost   = 1.5 // of deleting a pod and specializing another

	// Shorter gaps are not remembered, or a burst would wipe out what is known of the pauses.
	shortGap = 1
	// A function is taken to be bursty until it has had this many gaps in a row that are not short.
	calmGaps = 4

	// Before any evidence, half of the gaps that are not short are thought to last this long.
	// That belief weighs as much as half a gap.
	priorGap, priorWeight = 25, 0.5

	horizon = 25 * 60 // no plan reaches further; this takes in a daily call
)

// A History is what has been learned of one function. The zero value has seen nothing.
type History struct {
	recent   [16]float32 // the latest gaps that were not short, newest first; zero is none
	calm     uint8       // gaps since the last short one, up to calmGaps
	discount uint8       // what a Budget takes off coldStartCost
	current  bool        // best takes in all of the above
	best     Plan
	delay    time.Duration
	tab      tab
}

// Delayed notes that the present calls waited so long for a pod. The History may be nil.
func (h *History) Delayed(wait time.Duration) {
	if h != nil {
		h.delay = wait
	}
}

// Delay returns how much sooner the latest calls would have ended had there been a pod.
func (h *History) Delay() time.Duration { return h.delay }

func (h *History) setDiscount(minutes float64) {
	if d := uint8(minutes); d != h.discount {
		h.discount, h.current = d, false
	}
}

// Observe takes in a request that finds the function unused for so long. It is nearly free.
func (h *History) Observe(gap time.Duration) {
	if h.delay = 0; gap < ShortGap {
		h.calm = 0
		return
	}
	copy(h.recent[1:], h.recent[:])
	h.recent[0] = float32(gap.Minutes())
	h.calm, h.current = min(h.calm+1, calmGaps), false
}

// Plan returns the cheapest plan. It is cheap to repeat.
func (h *History) Plan(idleTimeout time.Duration) Plan {
	if !h.current {
		known := h.recent[:]
		if n := slices.Index(known, 0); n >= 0 {
			known = known[:n]
		}
		h.best, h.current = newForecast(known).cheapestPlan(coldStartCost-float64(h.discount)), true
	}
	p := h.best
	switch {
	case h.recent[0] == 0:
		p.Keep = max(p.Keep, idleTimeout)
	case h.calm < calmGaps:
		p.Keep = max(p.Keep, ShortGap)
	}
	return p
}

// A forecast says how long the next gap will be. Each past gap stands for two guesses: that it
// repeats, as a timer's would, and that the next is merely of the same order.
type forecast struct {
	gaps   []float32
	rhythm float64 // the weight of the first guess: about the share of gaps that repeat another
}

func newForecast(gaps []float32) forecast {
	repeats := 0.0
	for i, gap := range gaps {
		same := func(other float32) bool { return math.Abs(float64(other-gap)) < jitter(float64(gap)) }
		if slices.ContainsFunc(gaps[:i], same) || slices.ContainsFunc(gaps[i+1:], same) {
			repeats++
		}
	}
	return forecast{gaps, (repeats + 0.5) / float64(len(gaps)+1)}
}

// jitter is how far a repeat may stray from a gap, and so how early a pod is specialized for it.
func jitter(gap float64) float64 { return 0.75 + gap/100 }

// outlasts returns the chance that the next gap is longer than t.
func (f forecast) outlasts(t float64) float64 {
	sum := priorWeight / (1 + t/priorGap)
	for _, gap := range f.gaps {
		gap := float64(gap)
		repeat := min(max(0.5+(gap-t)/(2*jitter(gap)), 0), 1) // uniform within the jitter
		r := t / gap
		similar := 1 / (1 + r*r*r) // log-logistic: 7 times in 9 it is within a factor of two
		sum += f.rhythm*repeat + (1-f.rhythm)*similar
	}
	return sum / (priorWeight + float64(len(f.gaps)))
}

// cheapestPlan returns the plan with the least expected cost, at the given price of a cold start.
//
// Having a pod during one step of time gains a cold start if the call comes in that step, and
// costs the step if the call has not come before. Neither depends on any other step, so the
// best plan is the first steps, and one later run of them, with the greatest sum: one pass finds it.
func (f forecast) cheapestPlan(price float64) Plan {
	// An option is a plan's beginning, and what that gains.
	type option struct{ gain, keep, warmAt, until float64 }
	var best, kept option                   // of all plans so far, and of those with no second pod
	prewarmed := option{gain: math.Inf(-1)} // the best start for a second pod, less total as of then
	total := 0.0                            // the gain of having a pod throughout

	// Well past the longest gap, a call is too unlikely to be worth waiting for.
	end := float64(coldStartCost)
	for _, gap := range f.gaps {
		end = min(max(end, 2*float64(gap)+coldStartCost), horizon)
	}
	for t, waiting := float64(shortGap), f.outlasts(shortGap); t < end; {
		step := max(0.5, t/50)
		t += step
		before := waiting
		waiting = f.outlasts(t)
		total += price*(before-waiting) - step*(before+waiting)/2

		if total > kept.gain {
			kept = option{gain: total, keep: t}
		}
		if kept.gain > best.gain {
			best = kept
		}
		if gain := prewarmed.gain + total; gain > best.gain {
			best = option{gain, prewarmed.keep, prewarmed.warmAt, t}
		}
		if gain := kept.gain - total - prewarmCost*waiting; gain > prewarmed.gain {
			prewarmed = option{gain: gain, keep: kept.keep, warmAt: t}
		}
	}
	minutes := func(n float64) time.Duration { return time.Duration(n * float64(time.Minute)) }
	return Plan{Keep: minutes(best.keep), WarmAt: minutes(best.warmAt), Until: minutes(best.until)}
}
