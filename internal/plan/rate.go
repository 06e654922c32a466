package plan

import (
	"math"
	"time"
)

// mostCover is the most pods that a pool adds for each claim that it expects in one start time.
const mostCover = 3

// poolSize returns how many pods, warm or starting, a pool needs so that a claim rarely finds
// none warm. Each claim is replaced one start time later, so the pool must cover the claims of
// one start time: their mean, and a margin for chance and for error in the rate. Chance weighs
// more on few claims, so the cover runs from three times the mean down to twice.
func poolSize(perSecond float64, startTime time.Duration, minWarm, maxWarm int) int {
	mean := perSecond * startTime.Seconds()
	cover := min(mostCover*mean, max(2*mean, 0.6*mean+2.95*math.Sqrt(mean)))
	return int(min(float64(minWarm)+cover, float64(maxWarm)))
}

// rateWindows are the spans, in seconds, over which a rate counts: two short ones that notice a
// surge, and a long one that is steady.
var rateWindows = [...]float64{2, 10, 60}

// A rate estimates claims per second. It follows a surge at once and a lull slowly.
type rate struct {
	at     time.Duration
	counts [len(rateWindows)]float64 // each decays over its window
	unseen float64                   // how much of the long window lies before the latest surge
}

const longWindow = len(rateWindows) - 1

func (r *rate) advance(now time.Duration) {
	elapsed := (now - r.at).Seconds()
	for i, window := range rateWindows {
		r.counts[i] *= math.Exp(-elapsed / window)
	}
	r.unseen *= math.Exp(-elapsed / rateWindows[longWindow])
	r.at = now
}

func (r *rate) perSecond(now time.Duration) float64 {
	r.advance(now)
	return r.counts[longWindow] / (rateWindows[longWindow] - r.unseen)
}

func (r *rate) add(now time.Duration) {
	before := r.perSecond(now)
	for i := range r.counts {
		r.counts[i]++
	}
	for i, window := range rateWindows[:longWindow] {
		// More than chance explains: start the long count again from the short one.
		if expected := before * window; r.counts[i] > expected+3*math.Sqrt(expected)+3 {
			r.counts[longWindow], r.unseen = r.counts[i], rateWindows[longWindow]-window
			return
		}
	}
}
