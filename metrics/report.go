package metrics

import (
	"slices"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/poolmgr/poolmgr"
)

var (
	backendUp     = prometheus.NewDesc("poolmgr_backend_up", "1 if the heartbeat and the watch both work.", nil, nil)
	silentNodes   = prometheus.NewDesc("poolmgr_silent_nodes", "Nodes that do not answer while others do.", nil, nil)
	droppedEvents = prometheus.NewDesc("poolmgr_dropped_events_total", "Events that the host was too slow to receive.", nil, nil)

	peers      = prometheus.NewDesc("poolmgr_peers", "Other live replicas, by whether they answer.", []string{"state"}, nil)
	shards     = prometheus.NewDesc("poolmgr_shards", "Shards of functions that this replica is home to, of 64.", nil, nil)
	loans      = prometheus.NewDesc("poolmgr_loans", "Loans of pods between this replica and the others.", []string{"side"}, nil)
	failedOpen = prometheus.NewDesc("poolmgr_failed_open_pods", "Pods that stand in for functions whose home cannot answer.", nil, nil)

	pods            = perEnvironment("pods", "Pods by the step of their life. The warm ones are the pool's depth.", "state")
	outdatedPods    = perEnvironment("outdated_pods", "Pods made from an earlier template.")
	targetWarmPods  = perEnvironment("target_warm_pods", "The size that the pool is aiming for.")
	poolUp          = perEnvironment("pool_up", "1 unless pods of the current template are failing to start.")
	leases          = perEnvironment("leases", "Leases held now.")
	waiters         = perEnvironment("waiters", "Callers waiting for a pod now.")
	specializations = perEnvironment("specializations_total", "Functions loaded into pods.")
	failures        = perEnvironment("specialization_failures_total", "Attempts to load a function that failed.")
	emptyPoolWaits  = perEnvironment("empty_pool_waits_total", "Cold starts that found no warm pod.")
	adoptedPods     = perEnvironment("pods_adopted_total", "Pods taken over from other instances.")
	removedPods     = perEnvironment("pods_removed_total", "Pods removed, by reason.", "reason")
	deadPods        = perEnvironment("pod_deaths_total", "Those of the pods removed that died, by cause.", "cause")
	coldStarts      = perEnvironment("cold_start_seconds", "Time of the successful specializations that a caller waited for.")
	coldStartPhases = perEnvironment("cold_start_phase_seconds", "Time of cold starts by phase: wait, then load and mark side by side.", "phase")
)

func perEnvironment(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc("poolmgr_"+name, help, append([]string{"environment"}, labels...), nil)
}

// report turns a snapshot into metrics. The Manager has checked that names are valid UTF-8, which
// is all that the Must functions ask of a label.
func report(stats poolmgr.Stats, tallyOf func(environment string) *tally) []prometheus.Metric {
	var all []prometheus.Metric
	gauge := func(d *prometheus.Desc, n int, labels ...string) {
		all = append(all, prometheus.MustNewConstMetric(d, prometheus.GaugeValue, float64(n), labels...))
	}
	counter := func(d *prometheus.Desc, n int64, labels ...string) {
		all = append(all, prometheus.MustNewConstMetric(d, prometheus.CounterValue, float64(n), labels...))
	}
	times := func(d *prometheus.Desc, h *histogram, labels ...string) {
		all = append(all, h.metric(d, labels...))
	}

	gauge(backendUp, up(stats.BackendError))
	gauge(silentNodes, len(stats.SilentNodes))
	counter(droppedEvents, stats.DroppedEvents)
	if stats.Shards+len(stats.Peers) > 0 { // it has Config.Peers
		answering := slices.DeleteFunc(slices.Clone(stats.Peers), func(p poolmgr.PeerStats) bool { return p.Unreachable != "" })
		gauge(peers, len(answering), "reachable")
		gauge(peers, len(stats.Peers)-len(answering), "unreachable")
		gauge(shards, stats.Shards)
		gauge(loans, stats.Lent, "lent")
		gauge(loans, stats.Borrowed, "borrowed")
		gauge(failedOpen, stats.FailedOpen)
	}
	for _, env := range stats.Environments {
		gauge(pods, env.Pods.Starting, env.Name, "starting")
		gauge(pods, env.Pods.Warm, env.Name, "warm")
		gauge(pods, env.Pods.Specializing, env.Name, "specializing")
		gauge(pods, env.Pods.Serving, env.Name, "serving")
		gauge(pods, env.Pods.Draining, env.Name, "draining")
		gauge(outdatedPods, env.Outdated, env.Name)
		gauge(targetWarmPods, env.TargetWarm, env.Name)
		gauge(poolUp, up(env.LastError), env.Name)
		gauge(leases, env.Leases, env.Name)
		gauge(waiters, env.Waiters, env.Name)
		counter(specializations, env.Specializations, env.Name)
		counter(emptyPoolWaits, env.EmptyPoolWaits, env.Name)

		t := tallyOf(env.Name)
		counter(failures, t.failed, env.Name)
		counter(adoptedPods, t.adopted, env.Name)
		for reason, n := range t.removed {
			counter(removedPods, n, env.Name, string(reason))
		}
		for cause, n := range t.died {
			counter(deadPods, n, env.Name, cause)
		}
		times(coldStarts, &t.total, env.Name)
		times(coldStartPhases, &t.wait, env.Name, "wait")
		times(coldStartPhases, &t.load, env.Name, "load")
		times(coldStartPhases, &t.mark, env.Name, "mark")
	}
	return all
}

func up(problem string) int {
	if problem != "" {
		return 0
	}
	return 1
}
