package metrics

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/poolmgr/poolmgr"
)

// A tally sums up the events of one environment.
type tally struct {
	total, wait, load, mark histogram // of cold starts
	failed, adopted         int64
	removed                 map[poolmgr.Reason]int64
	died                    map[string]int64 // by kind of cause
}

func (t *tally) specialized(e poolmgr.Specialization) {
	switch {
	case e.Canceled:
	case e.Err != nil:
		t.failed++
	case e.ColdStart:
		t.total.observe(e.Total)
		t.wait.observe(e.Wait)
		t.load.observe(e.Load)
		t.mark.observe(e.Mark)
	}
}

// bounds, in seconds, reach from a load into a warm pod to an image pull.
var bounds = [...]float64{.0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10, 30, 120}

// A histogram holds plain numbers, so that the environment can be a variable label of a series
// that comes and goes with Stats.
type histogram struct {
	count  uint64
	sum    float64
	atMost [len(bounds)]uint64
}

func (h *histogram) observe(d time.Duration) {
	h.count++
	h.sum += d.Seconds()
	for i, bound := range bounds {
		if d.Seconds() <= bound {
			h.atMost[i]++
		}
	}
}

func (h *histogram) metric(d *prometheus.Desc, labels ...string) prometheus.Metric {
	buckets := make(map[float64]uint64, len(bounds))
	for i, bound := range bounds {
		buckets[bound] = h.atMost[i]
	}
	return prometheus.MustNewConstHistogram(d, h.count, h.sum, buckets, labels...)
}
