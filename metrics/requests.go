package metrics

import (
	"context"
	"maps"
	"sync"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/poolmgr/poolmgr/proxy"
)

var (
	requestsTotal = perEnvironment("requests_total", "Requests through the proxy that have ended, by outcome.", "outcome")
	requestTimes  = perEnvironment("request_seconds", "Time of those requests, to the end of the response or stream.")
	requestWaits  = perEnvironment("request_wait_seconds", "Time that those requests waited for a pod.")
)

// mostUnconfirmed bounds the environments that are counted apart before a scrape has shown that they
// exist, since a Route may take the name from its client.
const mostUnconfirmed = 1024

// OnResult counts a request. Make it the OnResult of each [proxy.Handler] and [proxy.Transport].
// A request that found no function, or that the host could not route, counts under no environment.
func (c *Collector) OnResult(_ context.Context, result proxy.Result) { c.requests.add(result) }

// requests has a lock of its own, so that no request waits while Stats is read.
type requests struct {
	mu      sync.Mutex // guards the rest
	tallies map[string]*requestTally
	known   int // the Manager's environments, when last seen
}

type requestTally struct {
	outcomes    map[proxy.Outcome]uint64
	total, wait histogram
}

func (rs *requests) add(r proxy.Result) {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	environment := r.Function.Environment
	if r.Outcome == proxy.OutcomeNotFound || r.Outcome == proxy.OutcomeHostError ||
		rs.tallies[environment] == nil && len(rs.tallies) >= rs.known+mostUnconfirmed {
		environment = ""
	}
	t := rs.tallies[environment]
	if t == nil {
		if rs.tallies == nil {
			rs.tallies = map[string]*requestTally{}
		}
		t = &requestTally{outcomes: map[proxy.Outcome]uint64{}}
		rs.tallies[environment] = t
	}
	t.outcomes[r.Outcome]++
	t.total.observe(r.Total)
	t.wait.observe(r.Wait)
}

// report forgets the environments that are not known, and reports the rest.
func (rs *requests) report(known map[string]bool) (all []prometheus.Metric) {
	for environment, t := range rs.snapshot(known) {
		for outcome, n := range t.outcomes {
			all = append(all, prometheus.MustNewConstMetric(requestsTotal, prometheus.CounterValue, float64(n), environment, string(outcome)))
		}
		all = append(all, t.total.metric(requestTimes, environment), t.wait.metric(requestWaits, environment))
	}
	return all
}

func (rs *requests) snapshot(known map[string]bool) map[string]requestTally {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	rs.known = len(known)
	copies := make(map[string]requestTally, len(rs.tallies))
	for environment, t := range rs.tallies {
		if environment == "" || known[environment] {
			copies[environment] = requestTally{maps.Clone(t.outcomes), t.total, t.wait}
		} else {
			delete(rs.tallies, environment)
		}
	}
	return copies
}
