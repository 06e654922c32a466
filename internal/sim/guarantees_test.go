package sim

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
)

// This file checks the guarantees, by their numbers:
//
//  1. A pod is specialized at most once, and serves only that function version.
//  2. No address is handed out for a pod known to be dead or being deleted.
//  3. No pod is deleted under a request until MaxFunctionTimeout after it was told to drain.
//  4. Limits hold at every moment.
//  5. Nothing leaks.
//  6. An instance never touches a live peer's pods, or another scope's.
//  7. Every call returns when its context ends, and fails no other. Queues are bounded.
//  8. Broken functions and environments do not hold up the others.
//  9. Specialized pods keep serving while the API is down.
// 10. Misuse does nothing.
//
// The exception is a pod that an instance uses or adopts after it was cut off and taken for dead: see forfeit.

func (in *instance) checkSpecialize(p *pod, f *function, fn poolmgr.Function) {
	switch {
	case fn.Tenant != f.Tenant || fn.Name != f.Name || fn.Version != f.Version || fn.Environment != f.Environment || p.record.Environment != f.Environment:
		in.violate(1, "%v was asked to load %s/%s into %v of environment %s, with the Spec of %v", in, fn.Name, fn.Version, p, p.record.Environment, f)
	case p.touched || p.function != nil && p.function != f:
		in.violate(1, "%v specializes %v for %v, after it was specialized for %v", in, p, f, p.function)
	case !in.owns(p):
		in.violate(6, "%v specializes %v, which was never its own", in, p)
	case p.function == nil:
		p.function, p.awaited, p.loadBegan = f, in.longestWait(f), in.now()
		in.checkMaxPods(p)
		in.checkQuota(p)
		in.checkSettings(p)
	}
}

// checkUse checks a pod that a call, begun at start, has just handed out.
func (in *instance) checkUse(p *pod, f *function, address string, start moment) {
	owner, state := in.asOwnerOf(p), p.record.State
	switch ban := in.unfit[p]; {
	case p.function != f || !p.loaded || p.address != address:
		in.violate(1, "%v gave %v at %s for %v, but it is at %s for %v (loaded: %t)", in, p, address, f, p.address, p.function, p.loaded)
	case state == backend.StateWarm:
		in.violate(1, "%v gave %v while its record says warm", in, p)
	case state == backend.StateReserved && (f.Mode == poolmgr.Stateful || f.Labels != ""):
		in.violate(1, "%v gave %v for %v while its record says reserved", in, p, f)
	case owner == nil:
		in.violate(6, "%v gave %v, which was never its own", in, p)
	case in.preceded(ban.moment, start):
		in.violate(ban.guarantee, "%v gave %v although %s", in, p, ban.why)
	case in.preceded(owner.dead, start):
		if !in.triedToBeat.happened() || in.now()-in.triedToBeat.at > in.cfg.HeartbeatTimeout {
			in.violate(2, "%v gave %v after it was taken for dead, without having tried a heartbeat", in, p)
		}
		p.forfeit = true
		in.first(&p.told)
		in.reached[usedWhileDead]++
	}
	if in.first(&p.firstUse); f.MaxLife != 0 && in.now() > p.firstUse.at+f.MaxLife {
		in.violate(4, "%v gave %v %v after its first use, and its life is %v", in, p, in.now()-p.firstUse.at, f.MaxLife)
	}
	if state == backend.StateReserved {
		in.reached[usedUnmarked]++
	} else if label := in.cluster.Labels(p.name).Tenant; p.sound() && label != f.Tenant {
		in.violate(1, "%v gave %v for %v, with the label of tenant %q", in, p, f, label)
	}
	// Pods that had the address earlier are dead, and now the instance can tell.
	for _, q := range in.pods {
		if q != p && q.address == address && !q.sound() && p.sound() && in.owns(q) {
			in.ban(q, 2, "it had given its address out for a later pod")
			in.reached[addressReused]++
		}
	}
	if in.closing || p.record.Fingerprint != in.envs[f.Environment].Template || len(f.limits) > 1 {
		in.first(&p.told)
	}
}

func (in *instance) checkLease(p *pod, f *function, start moment) {
	in.reached[leaseGiven]++
	if f.Mode == poolmgr.SingleUse && p.leased {
		in.violate(4, "%v gave single-use %v a second lease", in, p)
	}
	p.leased = true
	n := 0
	for _, r := range p.requests {
		// A stateful pod is handed over even under a lease that has outlasted its drain and been given up.
		givenUp := f.Mode == poolmgr.Stateful && r.as != in.asOwnerOf(p) && in.now()-max(p.told.at, r.began) >= r.by.cfg.MaxFunctionTimeout
		if !givenUp {
			n++
		}
	}
	if limit := f.loosest(start.at).concurrency; n > orNone(limit) && !p.forfeit {
		in.violate(4, "%v has %d leases, and %v allows %d", p, n, f, limit)
	}
}

// checkMaxPods checks a pod that has just become one of its function's.
func (in *instance) checkMaxPods(p *pod) {
	if in.asOwnerOf(p).dead.happened() || !p.sound() {
		return
	}
	n := in.count(func(q *pod) bool {
		return q.function == p.function && q.sound() && q.record.Owner == p.record.Owner
	})
	if limit := p.function.loosest(0).maxPods; n > limit {
		in.violate(4, "%v has %d pods for %v, which allows %d", in, n, p.function, limit)
	}
	if p.function.Mode == poolmgr.Stateful && in.count(func(q *pod) bool {
		return q.function == p.function && q.loaded && q.leased && q.sound() && q.record.Owner == p.record.Owner &&
			q != p && len(q.requests) > 0 && !q.told.happened()
	}) > 0 {
		in.violate(4, "%v has a second pod, %v, for stateful %v", in, p, p.function)
	}
}

// checkCaps checks a pod that has just become the instance's. Nobody can allow for a create that lands late.
func (in *instance) checkCaps(p *pod) {
	counts := func(q *pod) bool { return q.sound() && !q.orphan && q.record.Owner == p.record.Owner }
	env := p.record.Environment
	all, inEnv := in.count(counts), in.count(func(q *pod) bool { return counts(q) && q.record.Environment == env })
	switch {
	case in.asOwnerOf(p).dead.happened():
	case all > orNone(in.cfg.MaxPods):
		in.violate(4, "%v has %d pods, and its cap is %d", in, all, in.cfg.MaxPods)
	case inEnv > in.widest[env]:
		in.violate(4, "%v has %d pods in environment %s, whose cap is %d", in, inEnv, env, in.widest[env])
	case all == in.cfg.MaxPods:
		in.reached[capReached]++
	}
}

// checkUpdate checks a change of record, and enters it.
func (in *instance) checkUpdate(p *pod, record backend.Record) {
	old, owner := p.record, in.members[p.record.Owner]
	p.record = record
	switch {
	case record.Function == "" && p.touched:
		in.violate(1, "%v recorded %v as generic after a load", in, p)
	case old.Function != "" && old.State != backend.StateReserved && (old.Function != record.Function || old.Version != record.Version):
		in.violate(1, "%v changed the function of %v from %+v to %+v", in, p, old, record)
	}
	if old.Owner == record.Owner && owner.instance == in {
		return
	}
	switch {
	case !in.cfg.Handover || in.members[record.Owner].instance != in:
		in.violate(6, "%v wrote to %v of %v, and not to adopt it", in, p, owner.instance)
	case old.State == backend.StateOffered:
		in.reached[offerAdopted]++
	case owner.dead.happened():
		in.reached[crashAdopted]++
	default:
		in.violate(6, "%v took %v from %v, which is alive and had not offered it", in, p, owner.instance)
	}
	if record.Function != "" && !p.loaded || old.State == backend.StateReserved {
		in.violate(1, "%v adopted %v, which is half specialized", in, p)
	}
	if p.rejectedBy != nil {
		in.violate(2, "%v adopted %v, which %v had discarded or evicted in good time", in, p, p.rejectedBy)
	}
	if why := in.unfit[p].why; why == discarded || why == doomed {
		delete(in.unfit, p) // that never reached the record, and was void once the instance had rejoined
	}
	p.owners = append(p.owners, in.members[record.Owner])
	p.forfeit = p.forfeit || in.asOwnerOf(p).dead.happened()
	in.checkCaps(p)
	if p.function != nil {
		in.hasLoaded[p.function], p.adoptedAt = true, in.now()
		in.checkMaxPods(p)
	}
}

const (
	// timeToRecord is how long an instance has to record that the host has rejected a pod.
	timeToRecord = 2 * time.Second
	// longestRetry is how long a Manager may pause before it repeats a write that failed.
	longestRetry = 4 * time.Second
)

// reject notes that the host is about to discard or evict a pod. If the instance then runs for
// timeToRecord with no update going wrong, nobody may adopt the pod, whatever becomes of its delete.
func (in *instance) reject(p *pod) {
	owner, began := in.members[p.record.Owner], in.now()
	if owner.instance != in || !p.sound() {
		return
	}
	in.after(timeToRecord, func() {
		hindered := in.badUpdates+in.cutOffs > 0 || in.thawedAt >= began || in.badUpdateAt != 0 && in.badUpdateAt+longestRetry >= began
		if in.running() && !hindered && !owner.dead.happened() {
			p.rejectedBy = in
			// Few crashes come at the right time, so this also asks what one would do now.
			if p.sound() && p.record.State == backend.StateServing && p.function.Concurrency == 0 {
				in.violate(2, "%v discarded or evicted %v %v ago, and its record would still let it be adopted", in, p, timeToRecord)
			}
		}
	})
}

// checkDelete checks a delete that is about to take effect.
func (in *instance) checkDelete(p *pod) {
	if owner := in.members[p.record.Owner]; owner.instance != in {
		if !owner.dead.happened() {
			in.violate(6, "%v deleted %v of %v, which is alive", in, p, owner.instance)
		}
		in.reached[leftoverSwept]++
	}
	if !p.sound() || p.forfeit {
		return
	}
	for _, r := range p.requests {
		if !p.told.happened() {
			in.violate(3, "%v deleted %v under a lease, and nothing had told it to drain", in, p)
		} else if waited, due := in.now()-max(p.told.at, r.began), p.drainTime(r.by); waited < due {
			in.violate(3, "%v deleted %v under a lease after a drain of at most %v, not %v", in, p, waited, due)
		}
		in.reached[drainRanOut]++
	}
	if by := p.lookupBy; by != nil && in.now()-p.lookedUp.at < p.drainTime(by) {
		idle := by.cfg.IdleTimeout
		if p.function.IdleTimeout != 0 {
			idle = p.function.IdleTimeout
		}
		if waited := in.now() - p.lookedUp.at; waited < idle || by != in {
			in.violate(3, "%v deleted %v only %v after a lookup by %v", in, p, waited, by)
		}
		p.idledOnly = in
	}
}

// drainTime is how long a request by an instance is safe. If the pod has since been left by
// another owner too, that one's timeout is all that its successors know.
func (p *pod) drainTime(by *instance) time.Duration {
	d := by.cfg.MaxFunctionTimeout
	for _, m := range p.owners[slices.IndexFunc(p.owners, by.is):] {
		if m.dead.happened() {
			d = min(d, m.instance.cfg.MaxFunctionTimeout)
		}
	}
	return d
}

// checkSuspicion checks a call of MarkDead as it is made: silence during an outage proves nothing.
func (in *instance) checkSuspicion(h backend.Heartbeat) {
	peer := in.members[h.Instance].instance
	sawOutage := in.outageEnded > 0 && in.frozen == nil && in.thawedAt < in.outageBegan && !in.crashed
	// A later instance cannot know of the outage, and may go on from what others waited before it.
	silentBefore := in.outageBegan - in.members[h.Instance].beatAt
	excused := in.startedAt >= in.outageBegan && silentBefore >= peer.cfg.HeartbeatTimeout
	if since := in.now() - in.outageEnded; sawOutage && !excused && h.Beat != 0 && since > 0 && since < peer.cfg.HeartbeatTimeout {
		in.violate(6, "%v takes %v for dead only %v after an outage", in, peer, since)
	}
}

func (in *instance) checkMarkedDead(m *member) {
	if silence := in.now() - m.beatAt; silence < m.instance.cfg.HeartbeatTimeout {
		in.violate(6, "%v marked %v dead only %v after its heartbeat", in, m.instance, silence)
	}
	if !m.instance.crashed && !m.instance.closed {
		in.reached[liveMarkedDead]++
	}
}

// checkClosed checks what Close has promised by returning nil.
func (in *instance) checkClosed() {
	id := in.stats().Instance // what it dropped on being taken for dead is for its peers
	for _, p := range in.pods {
		if p.sound() && !p.orphan && p.record.Owner == id && (!in.cfg.Handover || p.record.State != backend.StateOffered) {
			in.violate(5, "Close of %v returned nil and left %v, %s", in, p, p.record.State)
		}
	}
}

// checkPrompt checks a call that has just returned.
func (in *instance) checkPrompt(ctx context.Context, what string, grace time.Duration) {
	if deadline, _ := ctx.Deadline(); time.Since(deadline) > grace {
		in.violate(7, "%s on %v returned %v after its context had ended", what, in, time.Since(deadline))
	}
}

func (in *instance) checkRefusal(ctx context.Context, fn poolmgr.Function, err error) {
	switch {
	case ctx.Err() != nil && errors.Is(err, ctx.Err()):
	case isAny(err, poolmgr.ErrOverloaded, poolmgr.ErrCannotStart, poolmgr.ErrLoadFailed, poolmgr.ErrUnknownEnvironment) && !errors.Is(err, context.Canceled):
	case in.closing && errors.Is(err, poolmgr.ErrClosed):
	case errors.Is(err, poolmgr.ErrQuota) && in.wasTold(fn.Tenant, func(q poolmgr.Quota) bool { return q.FailFast || q.MaxWaiters != 0 }):
		in.reached[quotaDenied]++
	case fn.ExistingOnly && isAny(err, poolmgr.ErrNoPod, poolmgr.ErrPodElsewhere):
	default:
		in.violate(7, "a request on %v, whose context says %v, failed with: %v", in, ctx.Err(), err)
	}
}

// surelyWarm returns a pod that has to take a request for the function at once, or nil.
func (in *instance) surelyWarm(f *function) *pod {
	if f.Concurrency != 0 || in.thawedAt != 0 && in.now()-in.thawedAt <= in.cfg.HeartbeatTimeout {
		return nil
	}
	for _, p := range in.pods {
		if p.function == f && slices.ContainsFunc(p.requests, func(r *request) bool { return r.by == in && r.end > in.now() }) {
			return p
		}
	}
	return nil
}

func (in *instance) checkWarm(p *pod, start moment, err error) {
	switch {
	case p == nil:
	case err == nil && in.now() == start.at:
		if in.cutOffs > 0 {
			in.reached[servedInOutage]++
		}
	default:
		// What disturbed the pod at this very time may not be in the account yet.
		waited := in.now() - start.at
		in.after(time.Nanosecond, func() {
			if !p.told.happened() && !in.crashed {
				in.violate(9, "%v has %v serving, yet a request took %v and got: %v", in, p, waited, err)
			}
		})
	}
}

// checkDone checks a lease that is about to end.
func (in *instance) checkDone(p *pod, lease *poolmgr.Lease) {
	err := lease.Err()
	if lost := in.lost[p]; err == nil && lost.happened() && lost.at < in.now() {
		in.violate(2, "%v knows that %v is lost, and has not told its lease", in, p)
	}
	if err != nil && !p.told.happened() {
		in.violate(9, "%v gave up %v for no cause: %v", in, p, err)
	}
}

func (w *world) checkStats(in *instance, _ *function) {
	for _, f := range in.stats().Functions {
		if f.Waiters > in.cfg.MaxWaiters {
			w.violate(7, "%v has %d callers waiting for %s, and allows %d", in, f.Waiters, f.Name, in.cfg.MaxWaiters)
		}
	}
}

func (in *instance) stats() (s poolmgr.Stats) {
	in.unlocked(func() { s = in.manager.Stats() })
	return s
}
