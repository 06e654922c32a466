package poolmgr

import (
	"cmp"
	"errors"
	"slices"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/identity"
	"github.com/poolmgr/poolmgr/internal/podlife"
)

// Stats is a snapshot of one instance.
type Stats struct {
	// Instance is the id that the instance's pods carry. It changes if the instance is taken for
	// dead and rejoins.
	Instance string
	// BackendError is why the heartbeat or the watch is failing now, or empty if both work.
	BackendError string
	// DroppedEvents counts the events that Config.OnEvent was too slow to receive.
	DroppedEvents int64
	// SilentNodes are those that do not answer while others do, sorted. New pods avoid them.
	SilentNodes []string
	// Environments are sorted by name.
	Environments []EnvironmentStats
	// Functions are those with a pod, a lease, a waiter, a floor or a remembered failure, sorted by tenant,
	// name, version and environment.
	Functions []FunctionStats
	// Tenants are those with a pod or a waiter, sorted by name. With [Config.Peers], a tenant is in its home's.
	Tenants []TenantStats

	// The rest is zero without [Config.Peers].

	// Shards is how many of the scope's 64 shards of functions this instance is home to.
	Shards int
	// Lent counts the loans that other instances have on this one's pods. Borrowed counts the
	// loans that this one has on theirs.
	Lent, Borrowed int
	// FailedOpen counts the pods that stand in for functions whose home cannot answer.
	FailedOpen int
	// Peers are the other live instances that have Config.Peers, sorted by id.
	Peers []PeerStats
}

// TenantStats describes one tenant.
type TenantStats struct {
	// Name is the tenant's.
	Name string
	// Quota is what Config.Quota last said.
	Quota Quota
	// Pods and Waiters are what counts against that. The pods include those that are about to be claimed.
	Pods, Waiters int
}

// DeathCounts counts pods by what they died of: see [backend.CauseKind].
type DeathCounts struct{ OutOfMemory, Exited, Disrupted, NodeLost, EndOfLife int64 }

func (c *DeathCounts) add(cause backend.Cause) {
	switch cause.Kind {
	case backend.OutOfMemory:
		c.OutOfMemory++
	case backend.Exited:
		c.Exited++
	case backend.Disrupted:
		c.Disrupted++
	case backend.NodeLost:
		c.NodeLost++
	case backend.EndOfLife:
		c.EndOfLife++
	}
}

// PeerStats describes another replica, as this one sees it.
type PeerStats struct {
	// Instance is its id, and Address the host:port that it has published.
	Instance, Address string
	// Shards is how many it is home to.
	Shards int
	// Unreachable is why it has not answered for a few seconds, or empty.
	Unreachable string
}

// EnvironmentStats describes one environment. Its counters run from when it was added.
type EnvironmentStats struct {
	// Name is the environment's.
	Name string
	// Pods counts all its pods, generic and specialized.
	Pods PodCounts
	// Outdated is how many of those were made from an earlier template.
	Outdated int
	// TargetWarm is the size that the pool is aiming for.
	TargetWarm int
	// Reserved is how many of its warm pods are recorded as reserved: see [Environment.Reserve].
	Reserved int
	// Leases and Waiters are the sums over its functions.
	Leases, Waiters int
	// Specializations counts the functions loaded. ColdStarts counts those of them that a caller
	// was waiting for, and EmptyPoolWaits the cold starts that found no warm pod.
	Specializations, ColdStarts, EmptyPoolWaits int64
	// LastError is why pods of the current template are not starting, or empty if they are.
	LastError string
	// Deaths counts its pods that have died.
	Deaths DeathCounts
}

// FunctionStats describes one function version. Its counter restarts when it has no pod left.
type FunctionStats struct {
	// Name, Version and Environment identify the function.
	Name, Version, Environment string
	// Mode is the function's.
	Mode Mode
	// Pods counts its pods. Warm is always zero, and Starting counts those being adopted.
	Pods PodCounts
	// Adopted is how many of its serving pods another instance specialized.
	Adopted int
	// MinPods is its floor.
	MinPods int
	// Leases counts the leases held now, and Waiters the callers waiting now. With [Config.Peers]
	// they are this instance's own callers', wherever the pods are.
	Leases, Waiters int
	// ColdStarts counts the successful specializations that a caller was waiting for.
	ColdStarts int64
	// LastError is why its latest specialization failed, or why its pods keep being lost, or empty.
	LastError string
	// LastCause is what the pod in LastError died of, if it died.
	LastCause backend.Cause
	// Tenant is the function's.
	Tenant string
}

// PodCounts counts pods by the step of their life that they are in.
type PodCounts struct {
	// Starting pods are not ready yet. Warm pods are ready and generic.
	Starting, Warm int
	// Specializing pods are loading a function. Serving pods have loaded it.
	Specializing, Serving int
	// Draining pods take no new requests, and are waiting for their last or for their deletion.
	Draining int
}

func podCounts(c *podlife.Counts) PodCounts {
	return PodCounts{
		Starting: c.In(podlife.Adopting, podlife.Blocked), Warm: int(c[podlife.Warm]),
		Specializing: int(c[podlife.Specializing]), Serving: int(c[podlife.Serving]),
		Draining: c.In(podlife.Draining, podlife.Deleting),
	}
}

func errorText(err error) string {
	if err == nil {
		return ""
	}
	return err.Error()
}

func (m *manager) Stats() Stats {
	m.lock()
	now := m.now
	stats := Stats{Instance: m.presence.member.ID(), BackendError: errorText(m.presence.err()), DroppedEvents: m.report.events.Dropped()}
	stats.SilentNodes = slices.Clone(m.nodes.detector.Avoided())
	for _, p := range m.pools {
		stats.Environments = append(stats.Environments, p.stats())
	}
	for t := range m.cache.tenants.Values() {
		if t.cap.Used()+t.waiters > 0 {
			stats.Tenants = append(stats.Tenants, TenantStats{t.name, t.quota, t.cap.Used(), t.waiters})
		}
	}
	if m.replicas != nil {
		m.replicas.addStats(&stats)
	}
	m.mu.Unlock()

	var functions []FunctionStats
	for f := range m.cache.all {
		if fn := f.stats(now); fn.notable() {
			functions = append(functions, fn)
		}
	}
	if m.replicas != nil {
		functions = m.replicas.callers.addStats(functions)
	}
	slices.SortFunc(stats.Environments, func(a, b EnvironmentStats) int { return cmp.Compare(a.Name, b.Name) })
	for _, fn := range functions {
		i, known := slices.BinarySearchFunc(stats.Environments, fn.Environment, func(env EnvironmentStats, name string) int {
			return cmp.Compare(env.Name, name)
		})
		if known && fn.notable() {
			stats.Environments[i].Leases += fn.Leases
			stats.Environments[i].Waiters += fn.Waiters
			stats.Functions = append(stats.Functions, fn)
		}
	}
	slices.SortFunc(stats.Functions, func(a, b FunctionStats) int { return identity.Compare(a.key(), b.key()) })
	slices.SortFunc(stats.Tenants, func(a, b TenantStats) int { return cmp.Compare(a.Name, b.Name) })
	return stats
}

func (s *FunctionStats) key() key {
	return key{Tenant: s.Tenant, Name: s.Name, Version: s.Version, Environment: s.Environment}
}

func (s *FunctionStats) notable() bool {
	return s.Pods != PodCounts{} || s.Leases+s.Waiters+s.MinPods > 0 || s.LastError != ""
}

func (r *replicas) addStats(s *Stats) {
	s.Shards, s.Peers = r.node.Keeper.Table().Held(r.node.Self()), r.roster.stats()
	s.Lent, s.Borrowed, s.FailedOpen = r.lending.count, r.callers.remote, r.homes.failedOpen
}

func (p *pool) stats() EnvironmentStats {
	stats := EnvironmentStats{
		Name: p.env.Name, Pods: podCounts(&p.counts), TargetWarm: p.target(), LastError: errorText(p.templates.current.cause(p.now)),
		Specializations: p.specializations, ColdStarts: p.coldStarts, EmptyPoolWaits: p.emptyPoolWaits, Deaths: p.deaths,
		Reserved: p.templates.current.reserved() + p.templates.previous.reserved(),
	}
	if !p.removed {
		stats.Outdated = p.counts.Total() - p.fingerprints[p.fingerprint()]
	}
	return stats
}

func (f *function) stats(now instant) FunctionStats {
	f.mu.Lock()
	defer f.mu.Unlock()
	end, _ := errors.AsType[*EndError](f.health.Err(now))
	return FunctionStats{
		Tenant: f.Tenant, Name: f.Name, Version: f.Version, Environment: f.Environment, Mode: f.limits.mode,
		Pods: podCounts(&f.counts), Adopted: f.adopted, MinPods: f.floor, Leases: f.serving.Counts().Leases, Waiters: f.waiters.len(),
		ColdStarts: f.coldStarts, LastError: errorText(f.health.Err(now)), LastCause: cmp.Or(end, &EndError{}).Cause,
	}
}
