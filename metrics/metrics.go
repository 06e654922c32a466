// Package metrics reports a Manager, and the requests of package proxy, to Prometheus.
//
// No label holds the name of a function or a pod, so the number of series depends only on the
// number of environments. The series of an environment go when the Manager no longer has it.
package metrics

import (
	"maps"
	"sync"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/poolmgr/poolmgr"
)

// A Collector is a [prometheus.Collector] for one Manager. Make [Collector.OnEvent] the
// Config.OnEvent, pass the new Manager to [Collector.SetManager], and register the Collector.
// The zero value is ready, and it is safe for concurrent use. To report several Managers, give each
// a label with [prometheus.WrapRegistererWith].
type Collector struct {
	requests requests

	mu      sync.Mutex // guards the rest; held while Stats is read
	manager poolmgr.Manager
	tallies map[string]*tally // by environment
	pruneAt int               // the number of tallies at which to prune without waiting for a scrape
}

// SetManager names the Manager whose Stats each scrape reads. Until then a scrape reports nothing,
// and events are kept.
func (c *Collector) SetManager(m poolmgr.Manager) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.manager = m
}

// OnEvent counts an event.
func (c *Collector) OnEvent(event poolmgr.Event) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch e := event.(type) {
	case poolmgr.Specialization:
		c.tally(e.Environment).specialized(e)
	case poolmgr.PodRemoved:
		t := c.tally(e.Environment)
		if t.removed[e.Reason]++; e.Cause.Kind != "" {
			t.died[string(e.Cause.Kind)]++
		}
	case poolmgr.PodAdopted:
		c.tally(e.Environment).adopted++
	}
	if c.manager != nil && len(c.tallies) > c.pruneAt {
		c.prune(c.manager.Stats())
	}
}

func (c *Collector) tally(environment string) *tally {
	if c.tallies == nil {
		c.tallies = map[string]*tally{}
	}
	if c.tallies[environment] == nil {
		c.tallies[environment] = &tally{removed: map[poolmgr.Reason]int64{}, died: map[string]int64{}}
	}
	return c.tallies[environment]
}

// prune forgets the environments that the Manager does not have, and returns those that it has.
func (c *Collector) prune(stats poolmgr.Stats) (known map[string]bool) {
	known = map[string]bool{}
	for _, env := range stats.Environments {
		known[env.Name] = true
	}
	maps.DeleteFunc(c.tallies, func(name string, _ *tally) bool { return !known[name] })
	c.pruneAt = 2*len(known) + 16
	return known
}

// Describe implements [prometheus.Collector].
func (c *Collector) Describe(ch chan<- *prometheus.Desc) {
	// Every metric is there for any environment, once a pod has died.
	example := poolmgr.Stats{Shards: 1, Environments: []poolmgr.EnvironmentStats{{}}}
	death := &tally{removed: map[poolmgr.Reason]int64{"": 0}, died: map[string]int64{"": 0}}
	for _, m := range report(example, func(string) *tally { return death }) {
		ch <- m.Desc()
	}
	ch <- requestsTotal
	ch <- requestTimes
	ch <- requestWaits
}

// Collect implements [prometheus.Collector]. It calls the Manager's Stats once.
func (c *Collector) Collect(ch chan<- prometheus.Metric) {
	for _, m := range c.snapshot() {
		ch <- m
	}
}

func (c *Collector) snapshot() []prometheus.Metric {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.manager == nil {
		return nil
	}
	stats := c.manager.Stats()
	known := c.prune(stats)
	return append(report(stats, c.tally), c.requests.report(known)...)
}
