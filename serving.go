package poolmgr

import (
	"slices"
	"sync"

	"github.com/poolmgr/poolmgr/internal/agenda"
	"github.com/poolmgr/poolmgr/internal/claim"
	"github.com/poolmgr/poolmgr/internal/health"
	"github.com/poolmgr/poolmgr/internal/keepalive"
	"github.com/poolmgr/poolmgr/internal/podlife"
	"github.com/poolmgr/poolmgr/internal/ranked"
	"github.com/poolmgr/poolmgr/internal/slots"
)

// A function is one function version in the cache: its pods, its leases and its waiters.
//
// Its methods take its lock, unless they say that they need it. Those that are given the time
// need no other lock; the rest need the Manager's too.
type function struct {
	key
	pool             *pool
	task             agenda.Task[*function]
	claim, rollClaim claim.Claim[*function] // the pool's
	filing           filing                 // the cache's
	tenancy          *tenancy               // its own; nil without a tenant
	lastCaller       string                 // with Config.Peers, the replica that has its latest Spec

	mu sync.Mutex // guards the rest, and each pod's usage

	// What a warm request changes.
	spec     any
	serving  slots.Set[*pod]
	lastUsed instant
	outlook  claim.Outlook
	history  *keepalive.History // nil without a keep-alive policy, or until a pod has loaded

	// What changes only under the Manager's lock too, and so can be read under either.
	called      bool   // asked and spec come from the host, not from an adopted pod's record
	warmedUp    bool   // a pod has loaded since it was last dormant
	exact       bool   // with Config.Peers, whether its pods must be counted across a crash; true until a call says
	asked       limits // as the latest call gave them
	limits      limits // with the environment's defaults
	floor       int
	waiters     queue
	loading     ranked.Heap[*pod] // pods that are specializing, or being adopted
	outdated    ranked.Heap[*pod] // serving pods that a roll should replace
	counts      podlife.Counts
	counted     int // the pods that count against maxPods
	adopted     int
	health      health.Function
	fingerprint string // of the template that health is about
	coldStarts  int64
}

// A usage is what a function knows of one of its pods.
type usage struct {
	slot       slots.Slot[*pod]
	place      ranked.Item[*pod] // among the loading or the outdated
	batch      uint32            // see health.Function
	counted    bool              // against the function's maxPods
	writtenOff bool              // it drains only for the requests of a replica that crashed or fell silent
	watched    bool              // the Manager wants to hear when its last lease ends
	swapping   bool              // it goes at that point, to make room for its own replacement
}

// Slot makes a pod a [slots.Pod].
func (p *pod) Slot() *slots.Slot[*pod] { return &p.use.slot }

// takeWarm is the warm path. It returns nil if the call needs the Manager.
func (f *function) takeWarm(fn *Function, lookup bool, now instant) *pod {
	f.mu.Lock()
	defer f.mu.Unlock()
	if !f.called || f.asked != fn.limits() || f.waiters.len() > 0 || f.serving.Counts().Open == 0 ||
		lookup && f.limits.concurrency != 0 ||
		f.floor > 0 && f.limits.mode == SingleUse { // to spend a floor's pod is to need another
		return nil
	}
	f.spec = fn.Spec
	f.arrive(now)
	return f.serving.Take(now, lookup)
}

func (f *function) touch(address string, now instant) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.limits.concurrency != 0 {
		return false
	}
	for p := range f.serving.Open() { // the first is the one that Lookup gives
		if p.info.Address == address {
			f.arrive(now)
			f.serving.Touch(p, now)
			return true
		}
	}
	return false
}

// arrive notes that a request has come. It needs the lock.
func (f *function) arrive(now instant) {
	if f.history != nil && f.lastUsed != 0 && f.serving.Counts().Leases == 0 && f.waiters.len() == 0 {
		f.history.Observe(max(now-f.lastUsed, 0))
	}
	f.lastUsed = now
}

// releaseWarm ends a lease, and returns false instead if something waits on that.
func (f *function) releaseWarm(l *Lease, now instant) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	slot := l.pod.Slot()
	if l.began != 0 && f.waiters.len() == 0 && (slot.Leases() > 1 || slot.InService() && !slot.Spent() && !l.pod.use.watched) {
		f.endLease(l, now)
	}
	return l.began == 0
}

// release ends a lease, and reports whether that was still held.
func (f *function) release(l *Lease, discard bool) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	if l.began == 0 {
		return false
	}
	f.endLease(l, f.pool.now)
	f.task.MarkDirty()
	if l.pod.use.watched = false; discard {
		f.serving.Remove(l.pod)
	}
	return true
}

// endLease needs the lock.
func (f *function) endLease(l *Lease, now instant) {
	f.outlook.Released(now, now-l.began)
	f.serving.Release(l.pod, now)
	l.began, f.lastUsed = 0, now
}

// running returns a pod's leases, and until when it may run requests that no lease shows.
func (f *function) running(p *pod) (leases int, busyUntil instant) {
	f.mu.Lock()
	defer f.mu.Unlock()
	return p.Slot().Leases(), p.busyUntil()
}

// follow takes in a change of one of the function's pods: a move from a state, which is Unborn
// for a pod that is new to it, or else a new status.
func (f *function) follow(p *pod, from podlife.State) {
	f.mu.Lock()
	defer f.mu.Unlock()
	u, to := &p.use, p.life.State()
	f.task.MarkDirty()
	f.counts.Move(from, to)
	if counts := to != podlife.Gone && !p.dead() && !u.writtenOff; counts != u.counted { // the dead hold up no replacement
		u.counted, f.counted = counts, f.counted+plusOrMinus(counts)
	}
	if serves := to == podlife.Serving; p.adoptedFrom != "" && serves != (from == podlife.Serving) {
		f.adopted += plusOrMinus(serves)
	}
	switch {
	case from == podlife.Unborn:
		u.place.Value = p
		f.loading.Append(&u.place)
		f.outlook.GotPod()
	case from != to:
		if u.place.Remove(); to == podlife.Serving {
			f.serving.Add(p, f.pool.now)
		} else {
			f.serving.Remove(p)
		}
	}
	f.serving.SetReady(p, podlife.Ready(p.status))
}

// withhold keeps new leases off a pod that is about to be moved out of service.
func (f *function) withhold(p *pod) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.serving.SetReady(p, false)
}

func plusOrMinus(plus bool) int {
	if plus {
		return 1
	}
	return -1
}

// configure takes the limits of a call, or else of an adopted pod's record.
func (f *function) configure(fn *Function, called bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.called, f.spec, f.asked = called, fn.Spec, fn.limits()
	if f.limits != f.asked.within(f.pool.env) {
		f.applyLimits()
	}
}

// current returns the Function of the latest call.
func (f *function) current() Function {
	f.mu.Lock()
	defer f.mu.Unlock()
	return asFunction(f.key, f.asked, f.spec)
}

// review sets the floor, and has the function and its pods looked at again under the present settings.
func (f *function) review(floor int) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.floor = floor
	f.applyLimits()
}

// applyLimits needs the lock, held since asked changed: the warm path takes asked to be in force.
func (f *function) applyLimits() {
	if f.limits = f.asked.within(f.pool.env); f.limits.concurrency != 0 {
		f.waiters.fail(errLookupLimit, func(w *waiter) bool { return w.use == lookingUp })
	}
	f.serving.SetLimit(f.limits.concurrency, f.limits.mode == SingleUse)
	for p := range f.serving.All() {
		p.task.MarkDirty()
	}
	f.task.MarkDirty()
}

// reset forgets what was learned of the function, and returns its pods, which must drain.
func (f *function) reset() []*pod {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.floor, f.lastUsed, f.outlook = 0, 0, claim.Outlook{}
	f.health, f.history, f.warmedUp = health.Function{}, nil, false
	f.task.MarkDirty()
	f.pool.used(f.pool.now)
	return slices.AppendSeq(slices.Collect(f.serving.All()), f.loading.All())
}

// live counts the pods that serve or are about to.
func (f *function) live() int { return f.loading.Len() + int(f.counts[podlife.Serving]) }

// inUse reports whether anything depends on the function's mode.
func (f *function) inUse() bool { return f.live()+f.waiters.len()+f.floor > 0 }
