package poolmgr

import (
	"slices"
	"sync"

	"github.com/poolmgr/poolmgr/internal/health"
	"github.com/poolmgr/poolmgr/internal/keepalive"
	"github.com/poolmgr/poolmgr/internal/plan"
	"github.com/poolmgr/poolmgr/internal/podlife"
	"github.com/poolmgr/poolmgr/internal/ranked"
)

// A function is one function version in the cache: its pods, its leases and its waiters.
//
// Its methods take its lock, unless they say that they need it. Those that are given the time
// need no other lock; the rest need the Manager's too.
type function struct {
	key
	pool             *pool
	task             task[*function]
	claim, rollClaim claim   // the pool's
	memory           *memory // the cache's; nil unless it is dormant

	mu sync.Mutex // guards the rest, and each pod's usage

	// What a warm request changes.
	spec     any
	open     ranked.Heap[*pod] // the pods that can take a lease now, oldest first
	usable   int               // those, and the ones that will when a lease ends
	leases   int
	lastUsed instant
	traffic  plan.Traffic
	history  *keepalive.History // nil without a keep-alive policy, or until a pod has loaded

	// What changes only under the Manager's lock too, and so can be read under either.
	called           bool   // asked and spec come from the host, not from an adopted pod's record
	asked            limits // as the latest call gave them
	limits           limits // with the environment's defaults
	floor            int
	waiters          ranked.Heap[*waiter]
	existingOnly     int // the waiters that set ExistingOnly
	serving, pending ranked.Heap[*pod]
	outdated         ranked.Heap[*pod] // serving pods that a roll should replace
	counts           podlife.Counts
	counted          int // the pods that count against maxPods
	heldBack         int
	adopted          int
	health           health.Function
	fingerprint      string // of the template that health is about
	warmedUp         bool   // a pod has loaded since it was last dormant
	prewarmAt        instant
	gaveUpAt         instant // when a caller last left without a pod
	coldStarts       int64
}

// A usage is what a function knows of one of its pods.
type usage struct {
	place, open, outdated ranked.Item[*pod]

	inService bool // it is serving, and has not been picked to go
	ready     bool
	spent     bool // single-use, and used
	usable    bool
	counted   bool // against the function's maxPods
	watched   bool // the Manager wants to hear when its last lease ends
	swapping  bool // it goes at that point, for a roll
	batch     uint32
	leases    int
	lastUsed  instant
	lookedUp  instant // its latest use that no lease shows
	heldUntil instant // if set, it takes no new leases, so that it falls idle
}

// takeWarm is the warm path. It returns nil if the call needs the Manager.
func (f *function) takeWarm(fn *Function, lookup bool, now instant) *pod {
	f.mu.Lock()
	defer f.mu.Unlock()
	if !f.called || f.asked != fn.limits() || f.waiters.Len() > 0 || f.open.Len() == 0 ||
		lookup && f.limits.concurrency != 0 ||
		f.floor > 0 && f.limits.mode == SingleUse { // to spend a floor's pod is to need another
		return nil
	}
	f.spec = fn.Spec
	f.arrive(now)
	return f.take(lookup, now)
}

// take is where a pod is chosen for a request. It is always the oldest with room, so that load
// packs onto few pods and the rest idle out. It needs the lock, and an open pod.
func (f *function) take(lookup bool, now instant) *pod {
	p := f.open.First()
	f.lastUsed, p.use.lastUsed = now, now
	if lookup {
		p.use.lookedUp = now
		return p
	}
	f.leases++
	p.use.leases++
	if f.limits.mode == SingleUse {
		p.use.spent = true
	}
	f.refresh(p)
	return p
}

func (f *function) touch(address string, now instant) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.limits.concurrency != 0 {
		return false
	}
	for p := range f.open.All() { // with no limit there is one, or a floor's few
		if p.info.Address == address {
			f.arrive(now)
			p.use.lastUsed, p.use.lookedUp = now, now
			return true
		}
	}
	return false
}

// arrive notes that a request has come. It needs the lock.
func (f *function) arrive(now instant) {
	if f.history != nil && f.lastUsed != 0 && f.leases == 0 && f.waiters.Len() == 0 {
		f.history.Observe(max(now-f.lastUsed, 0))
	}
	f.lastUsed = now
}

// releaseWarm ends a lease and returns true, unless something waits on that.
func (f *function) releaseWarm(l *Lease, now instant) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	if u := &l.pod.use; f.waiters.Len() > 0 || u.leases == 1 && (u.watched || u.spent || !u.inService) {
		return l.began == 0
	}
	f.endLease(l, now)
	return true
}

// release ends a lease, and reports whether it was still held.
func (f *function) release(l *Lease, discard bool) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	if l.began == 0 {
		return false
	}
	u := &l.pod.use
	u.inService, u.watched = u.inService && !discard, false
	f.endLease(l, f.pool.now)
	f.task.markDirty()
	return true
}

// endLease needs the lock.
func (f *function) endLease(l *Lease, now instant) {
	if l.began != 0 {
		f.traffic.Released(now, now-l.began)
		f.leases--
		l.pod.use.leases--
		l.began, f.lastUsed, l.pod.use.lastUsed = 0, now, now
		f.refresh(l.pod)
	}
}

// refresh opens or closes a pod to new leases, after its usage has changed. It needs the lock.
func (f *function) refresh(p *pod) {
	u := &p.use
	if usable := u.inService && u.ready && !u.spent; usable != u.usable {
		if u.usable = usable; usable {
			f.usable++
		} else {
			f.usable--
		}
	}
	if u.usable && u.heldUntil == 0 && (f.limits.concurrency == 0 || u.leases < f.limits.concurrency) {
		f.open.Set(&u.open, u.place.Rank())
	} else {
		u.open.Remove()
	}
}

// moved follows one of the function's pods from state to state. It comes from Unborn.
func (f *function) moved(p *pod, from, to podlife.State) {
	f.mu.Lock()
	defer f.mu.Unlock()
	u := &p.use
	f.counts.Move(from, to)
	f.task.markDirty()
	u.place.Remove()
	u.outdated.Remove()
	f.holdBack(p, 0)
	switch to {
	case podlife.Specializing, podlife.Adopting:
		u.place.Value, u.open.Value, u.outdated.Value = p, p, p
		f.pending.Append(&u.place)
		f.counted++
		u.counted, f.prewarmAt, f.gaveUpAt = true, 0, 0
	case podlife.Serving:
		f.serving.Append(&u.place)
	case podlife.Gone:
		f.uncount(p)
	}
	if p.adoptedFrom != "" && to == podlife.Serving {
		f.adopted++
	} else if p.adoptedFrom != "" && from == podlife.Serving {
		f.adopted--
	}
	u.inService, u.ready = to == podlife.Serving, podlife.Ready(p.status)
	f.refresh(p)
}

// observe follows a change of a pod's status. A dead pod no longer counts against maxPods.
func (f *function) observe(p *pod) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if p.dead() {
		f.uncount(p)
	}
	p.use.ready = podlife.Ready(p.status)
	f.refresh(p)
	f.task.markDirty()
}

// uncount needs the lock.
func (f *function) uncount(p *pod) {
	if p.use.counted {
		p.use.counted = false
		f.counted--
	}
}

// running returns a pod's leases, and until when it may run requests that no lease shows.
func (f *function) running(p *pod) (leases int, busyUntil instant) {
	f.mu.Lock()
	defer f.mu.Unlock()
	return p.use.leases, p.busyUntil()
}

// configure takes the limits of a call, or else of an adopted pod's record.
func (f *function) configure(fn *Function, called bool) {
	f.mu.Lock()
	f.called, f.spec, f.asked = called, fn.Spec, fn.limits()
	changed := f.limits != f.asked.within(f.pool.env)
	f.mu.Unlock()
	if changed {
		f.review()
	}
}

func (f *function) setFloor(n int) {
	f.mu.Lock()
	changed := f.floor != n
	f.floor = n
	f.mu.Unlock()
	if changed {
		f.review()
	}
}

// review has the function and its pods looked at again, after a change of settings.
func (f *function) review() {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.limits = f.asked.within(f.pool.env); f.limits.concurrency != 0 {
		f.answerAll(errLookupLimit, func(w *waiter) bool { return w.lookup })
	}
	for p := range f.serving.All() {
		f.refresh(p)
		p.task.markDirty()
	}
	f.task.markDirty()
}

// reset forgets what was learned of the function, and returns its pods, which must drain.
func (f *function) reset() []*pod {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.floor, f.prewarmAt, f.gaveUpAt, f.lastUsed = 0, 0, 0, 0
	f.health, f.history, f.warmedUp = health.Function{}, nil, false
	f.task.markDirty()
	f.pool.used(f.pool.now)
	return slices.AppendSeq(slices.Collect(f.serving.All()), f.pending.All())
}

// inUse reports whether anything depends on the function's mode.
func (f *function) inUse() bool { return f.serving.Len()+f.pending.Len()+f.waiters.Len()+f.floor > 0 }

// described rebuilds what the host last passed, for the Specializer.
func (f *function) described() Function {
	f.mu.Lock()
	defer f.mu.Unlock()
	return Function{
		Name: f.name, Version: f.version, Environment: f.environment, Spec: f.spec,
		Concurrency: f.asked.concurrency, MaxPods: f.asked.maxPods, IdleTimeout: f.asked.idleTimeout, Mode: f.asked.mode,
	}
}
