package replicas

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/fake"
)

// This file is the true account of the pods, and what must hold in it.

type function struct {
	poolmgr.Function
	session *pod // the latest that replicas have handed out, if it is Stateful
	// An eviction that has not been seen to end may take any pod. One that has, those from before.
	evictions, evictedAt int
}

func (f *function) String() string { return f.Tenant + ":" + f.Name }

type pod struct {
	name      string
	record    backend.Record
	function  *function
	loadedAt  int
	requests  []*request
	deletedBy *instance

	loaded, gone, leased bool
	harmed               bool // it was killed or discarded
	strayed              bool // a late write changed its owner, so it may be written off
	closedWith           bool // an instance that was closing dropped it, perhaps as the last that was alive
	lent                 bool // a replica has handed it out
	crossed              bool // an instance with no Peers has had it as a function's
	evictedAt            int  // when an eviction of it returned
	usedAt, lookedUpAt   time.Duration
	createdAt            time.Duration
	servedAt             time.Duration // when its latest lease ended, or it was looked up
	vouchedAt            time.Duration // when a replica that had no excuse last handed it out
}

type request struct {
	by    *instance
	began time.Duration
}

func (p *pod) sharded() bool { return strings.Contains(p.record.Details, `"term"`) }

func (w *world) pod(name string) *pod {
	if w.pods[name] == nil {
		w.pods[name] = &pod{name: name}
	}
	return w.pods[name]
}

// land carries a call out, and enters it in the account.
func (in *instance) land(call fake.Call, do func() error) error {
	err := do()
	if err != nil {
		return err
	}
	p := in.pod(call.Name)
	p.closedWith = p.closedWith || in.closing && !in.gentle && (call.Op == fake.OpDeletePod || call.Record.State == backend.StateDraining)
	switch call.Op {
	case fake.OpCreatePod:
		p.record, p.createdAt = call.Record, in.now()
	case fake.OpUpdatePod:
		if in.log("%v records %s as %s of %s: %s", in, p.name, call.Record.State, call.Record.Owner, call.Record.Details); p.record.Owner != call.Record.Owner {
			in.reachMove(p, call.Record)
		}
		p.record = call.Record
		p.crossed = p.crossed || p.record.Function != "" && p.record.State != backend.StateReserved && !p.sharded()
	case fake.OpDeletePod:
		in.log("%v deletes %s", in, p.name)
		in.checkDelete(p)
		p.gone, p.deletedBy = true, in
	case fake.OpMarkDead:
		in.log("%v marks %s dead", in, call.Name)
	}
	return nil
}

func (in *instance) reachMove(p *pod, to backend.Record) {
	switch sharded := strings.Contains(to.Details, `"term"`); {
	case to.Function == "" && p.record.State == backend.StateWarm:
		in.reached[podGiven]++
	case to.Function == "" && p.record.State == backend.StateReserved:
		in.reached[reservedGiven]++
	case to.Function != "" && sharded != p.sharded():
		in.reached[crossedOver]++
	case sharded && len(p.requests) > 0:
		in.reached[movedInUse]++
	}
}

func (in *instance) onEvent(event poolmgr.Event) {
	in.mu.Lock()
	defer in.mu.Unlock()
	if e, ok := event.(poolmgr.PodRemoved); ok && !in.crashed && e.Function != "" {
		in.log("%v reports %s removed: %s", in, e.Pod, e.Reason)
		in.reached["pods removed as "+string(e.Reason)]++
		if e.Reason == poolmgr.ReasonCap {
			in.checkYield(in.pod(e.Pod))
		}
		if p := in.pod(e.Pod); e.Reason == poolmgr.ReasonIdle && p.deletedBy == in {
			in.checkIdle(p)
		}
		if e.Reason == poolmgr.ReasonWrittenOff && in.gentle && !in.pod(e.Pod).strayed {
			in.fail("%v wrote off %s, though nobody crashed or fell silent", in, e.Pod)
		}
	}
}

// checkIdle checks a pod that was reaped. A keep-alive policy may choose any time for a shared one.
func (in *instance) checkIdle(p *pod) {
	f := p.function
	if unused := in.now() - p.servedAt; unused < cmp.Or(f.IdleTimeout, idleTimeout) && !p.harmed && (!in.adaptive || f.Mode != poolmgr.Shared) {
		in.fail("%v reaps %s only %v after its last use", in, p.name, unused)
	}
}

func (in *instance) checkSpecialize(name string, fn poolmgr.Function) {
	p, spec := in.pod(name), fn.Spec.(spec)
	in.log("%v loads %s into %s", in, spec.function, name)
	switch {
	case p.function != nil:
		in.fail("%v specializes %s a second time", in, name)
	case spec.by != in || spec.function.Name != fn.Name || spec.function.Tenant != fn.Tenant:
		in.fail("%v loads %s with the Spec that %v had for %s", in, fn.Name, spec.by, spec.function.Name)
	}
	p.function, p.loadedAt = spec.function, in.tick()
	in.checkQuota(p)
	if fn.Labels != "" && !p.gone && in.cluster.Labels(name).Own["plan"] != "free" {
		in.fail("%v loads %v into %s, which lacks its labels", in, p.function, name)
	}
}

// checkUse checks a pod that a call, begun at a tick, has just handed out.
func (in *instance) checkUse(p *pod, f *function, began int) {
	switch {
	case p.function != f || !p.loaded:
		in.fail("%v hands out %s, which has not loaded %s", in, p.name, f)
	case p.gone && !p.harmed && in.now() > in.excusedUntil:
		in.fail("%v hands out %s, which was deleted", in, p.name)
	case in.peers != nil && p.evictedAt != 0 && p.evictedAt < began:
		in.fail("%v hands out %s after its eviction had returned", in, p.name)
	case in.peers == nil || in.mixed || f.Mode != poolmgr.Stateful || f.session == nil || f.session == p:
	case p.lent && !p.harmed:
		in.fail("%v hands out %s after %s had replaced it", in, p.name, f.session.name)
	case !p.lent && !f.session.harmed && !f.session.closedWith && f.evictions == 0 && f.evictedAt < f.session.loadedAt:
		in.fail("the state in %s is lost: %v hands out %s", f.session.name, in, p.name)
	}
	if in.peers != nil && p.record.State == backend.StateReserved {
		if in.reached[lentUnmarked]++; f.Mode == poolmgr.Stateful || f.MaxPods != 0 || f.Tenant != "" {
			in.fail("%v hands out %s, which a new home of %v would overlook", in, p.name, f)
		}
	}
	if in.peers != nil && !p.lent {
		p.lent, f.session = true, p
	}
	if p.usedAt = in.now(); in.peers != nil && in.now() > in.excusedUntil {
		p.vouchedAt = in.now()
	}
}

func (in *instance) checkLease(p *pod, f *function) {
	counts := func(r *request) bool { return r.began > r.by.excusedUntil }
	on := func(p *pod) int {
		return len(slices.DeleteFunc(slices.Clone(p.requests), func(r *request) bool { return !counts(r) }))
	}
	all := 0
	for _, other := range in.pods {
		if other.function == f && other.sharded() && !other.harmed && !other.strayed {
			all += on(other)
		}
	}
	switch {
	case f.Mode == poolmgr.SingleUse && p.leased:
		in.fail("%v gives single-use %s a second lease", in, p.name)
	case f.Concurrency != 0 && on(p) > f.Concurrency && !p.harmed:
		in.fail("%s has %d requests at once", p.name, on(p))
	case f.Concurrency*f.MaxPods != 0 && all > f.Concurrency*f.MaxPods && in.gentle:
		in.fail("%s has %d requests at once", f, all)
	}
	p.leased = true
}

func (in *instance) checkDelete(p *pod) {
	switch {
	case p.harmed && p.gone:
	case len(p.requests) > 0:
		in.fail("%v deletes %s under a request of %v", in, p.name, p.requests[0].by)
	case p.lookedUpAt != 0 && in.now() < p.lookedUpAt+longestRequest:
		in.fail("%v deletes %s only %v after a lookup", in, p.name, in.now()-p.lookedUpAt)
	}
}

func (in *instance) checkRefusal(ctx context.Context, f *function, err error) {
	in.log("%v is refused: %.300v", in, err)
	is := func(targets ...error) bool {
		return slices.ContainsFunc(targets, func(target error) bool { return errors.Is(err, target) })
	}
	switch {
	case in.crashed, ctx.Err() != nil && is(ctx.Err()), in.closing && is(poolmgr.ErrClosed), f.Environment == "b" && is(poolmgr.ErrUnknownEnvironment):
	case is(poolmgr.ErrPodElsewhere) && (in.mixed || !in.gentle):
		in.reached[toldElsewhere]++
	case is(poolmgr.ErrQuota) && f.Tenant != "":
		in.reached[quotaDenied]++
	case is(poolmgr.ErrLoadFailed) && !in.gentle, is(poolmgr.ErrCannotStart):
	default:
		in.fail("a call on %v, whose context says %v, failed with: %v", in, ctx.Err(), err)
	}
}

// What a run of many seeds must come across.
const (
	movedInUse    = "pods that moved under a request"
	crossedOver   = "pods that passed between a replica and an instance with no Peers"
	podGiven      = "warm pods given to a home that lacked their environment"
	reservedGiven = "reserved pods given likewise"
	lentUnmarked  = "loans of a pod that was recorded as reserved"
	toldElsewhere = "callers told that the pod is elsewhere"
	evictionEnded = "evictions that returned"
	quotaFilled   = "pods that filled a tenant's quota"
	quotaDenied   = "callers refused by a tenant's quota"
	quotaYielded  = "pods that only a tenant's quota can have taken"
)

var milestones = []string{
	movedInUse, crossedOver, podGiven, reservedGiven, lentUnmarked, toldElsewhere, evictionEnded, quotaFilled, quotaDenied, quotaYielded, "pods removed as end-of-life",
	"pods removed as written-off", "pods removed as failed-open", "pods removed as cap", "pods removed as idle", "pods removed as outdated",
}
