// Package fake is a backend in memory, for tests.
//
// It keeps every promise of package backend, so a Manager behaves on it as it does on a cluster.
// It opens no socket unless it is asked to serve, has no goroutine of its own, and takes
// its time from package time, so it works inside testing/synctest.
//
// Pods are Ready at once. To make things go wrong, use [Backend.SetStart], [Backend.SetPhase],
// [Backend.Kill], [Backend.Remove], [Backend.Vanish] and [Backend.Evict] on pods,
// [Backend.SetNodeSilent] on nodes, and [Backend.SetHook], [Backend.SetLag], [Backend.SetOutage] and
// [Backend.BreakWatches] on the connection. [Backend.Print] gives a pod output.
// [Crash] kills a Manager. With [Backend.ServeCode], packages loader and proxy work on the fake.
package fake

import (
	"cmp"
	"slices"
	"sync"
	"time"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/shrink"
)

// A Backend is one connection to a cluster in memory. Several Managers can share one, or have one
// each from [Backend.Connect]. All its methods are safe for concurrent use. The zero value is an
// empty cluster.
type Backend struct {
	shared *cluster // set by Connect
	own    cluster  // used when shared is nil

	// The cluster's mu guards these.
	lag    time.Duration
	outage bool
	hook   hook
}

var _ backend.Backend = (*Backend)(nil)

// A cluster is what all connections share.
type cluster struct {
	mu         sync.Mutex // guards all below, and every pod and watch
	pods       shrink.Map[key, *pod]
	named      shrink.Map[string, []*pod] // each scope may have a pod of one name
	owned      shrink.Map[key, int]       // by scope and owner: pods that are not being deleted
	heartbeats shrink.Map[key, backend.Heartbeat]
	tables     shrink.Map[string, backend.Table] // by scope
	watches    []*watch
	addresses  addresses
	nodes      []*node
	network    network // has its own lock
	start      func(backend.CreateRequest) Start
	serving    serving
}

// A key identifies a pod or an instance.
type key struct{ scope, name string }

// New returns a connection to a new, empty cluster.
func New() *Backend { return new(Backend) }

// Connect returns another connection to the same cluster, with no faults set. SetHook, SetLag,
// SetOutage and BreakWatches affect only the connection that they are called on; every other
// method acts on the cluster.
func (b *Backend) Connect() *Backend { return &Backend{shared: b.cluster()} }

func (b *Backend) cluster() *cluster { return cmp.Or(b.shared, &b.own) }

// lock returns the cluster, locked.
func (b *Backend) lock() *cluster {
	c := b.cluster()
	c.mu.Lock()
	return c
}

// Pods lists the pods that exist, in every scope and phase, sorted by name.
func (b *Backend) Pods() []backend.Pod {
	var pods []backend.Pod
	for _, s := range b.Statuses() {
		pods = append(pods, s.Pod)
	}
	return pods
}

// Statuses lists the same pods as [Backend.Pods], with their records and phases.
func (b *Backend) Statuses() []backend.Status {
	c := b.lock()
	defer c.mu.Unlock()
	var all []backend.Status
	for _, p := range c.sortedPods() {
		all = append(all, p.status)
	}
	return all
}

// Heartbeats lists the heartbeats that exist, sorted by scope and then by instance.
func (b *Backend) Heartbeats() []backend.Heartbeat {
	c := b.lock()
	defer c.mu.Unlock()
	return c.sortedHeartbeats()
}

func (c *cluster) sortedPods() []*pod {
	return slices.SortedFunc(c.pods.Values(), func(p, q *pod) int {
		return cmp.Or(cmp.Compare(p.name, q.name), cmp.Compare(p.scope, q.scope))
	})
}

func (c *cluster) sortedHeartbeats() []backend.Heartbeat {
	return slices.SortedFunc(c.heartbeats.Values(), func(g, h backend.Heartbeat) int {
		return cmp.Or(cmp.Compare(g.Scope, h.Scope), cmp.Compare(g.Instance, h.Instance))
	})
}
