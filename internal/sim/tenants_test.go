package sim

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/poolmgr/poolmgr"
)

// This file gives functions tenants, labels and a longest life, and checks those, quotas and turns.

var tenants = []string{"t", "u"}

// addTenants gives half of the seeds functions that differ from the others in little but their tenant.
func (w *world) addTenants() {
	d, plain := w.plan, w.functions
	if w.quotas = map[string]poolmgr.Quota{}; d.chance(0.5) {
		return
	}
	for _, tenant := range tenants {
		for _, namesake := range plain[:min(len(plain), 1+d.IntN(4))] {
			f := &function{Function: namesake.Function, fault: namesake.fault}
			f.Tenant, f.Spec, f.Mode = tenant, f, oneOf(d, poolmgr.Shared, poolmgr.Shared, poolmgr.SingleUse, poolmgr.Stateful)
			f.Labels, f.MaxLife = oneOf[poolmgr.Labels](d, "", "", "plan=free"), oneOf(d, 0, 0, 6*time.Second, 20*time.Second)
			w.setLimits(f, oneOf(d, 0, 0, 1, 2), 1+d.IntN(3))
			w.functions = append(w.functions, f)
		}
		w.changeQuota(nil, w.functions[len(w.functions)-1])
	}
}

func (w *world) changeQuota(_ *instance, f *function) {
	if d := w.plan; f.Tenant != "" {
		w.quotas[f.Tenant] = poolmgr.Quota{MaxPods: oneOf(d, 0, 1, 1, 2, 3), MaxWaiters: oneOf(d, 0, 0, 1, 4), FailFast: d.chance(0.3)}
		w.log("tenant %s has the quota %+v", f.Tenant, w.quotas[f.Tenant])
	}
}

// An answer is what one call of Config.Quota returned.
type answer struct {
	poolmgr.Quota
	asked, given moment
}

func (in *instance) answerQuota(ctx context.Context, tenant string) (poolmgr.Quota, error) {
	in.mu.Lock()
	defer in.mu.Unlock()
	asked := in.moment()
	if tenant == "" {
		in.violate(4, "%v asks for the quota of no tenant", in)
	}
	if in.rough && in.luck.chance(in.badCalls) {
		if !in.pause(ctx, oneOf(in.luck, 0, in.luck.between(time.Millisecond, 3*time.Second), time.Hour)) || in.luck.chance(0.5) {
			return poolmgr.Quota{}, errDropped
		}
	}
	in.answers[tenant] = append(in.answers[tenant], answer{in.quotas[tenant], asked, in.moment()})
	return in.quotas[tenant], nil
}

// mostPods returns the highest MaxPods that the instance can have gone by since a time, or zero if it has had no answer.
func (in *instance) mostPods(tenant string, since time.Duration) (most int) {
	outdated := 0 // are the answers given before this tick
	for _, a := range slices.Backward(in.answers[tenant]) {
		if a.given.tick < outdated {
			break
		}
		if most = max(most, orNone(a.MaxPods)); a.given.at < since {
			outdated = max(outdated, a.asked.tick)
		}
	}
	return most
}

func (in *instance) wasTold(tenant string, matches func(poolmgr.Quota) bool) bool {
	return slices.ContainsFunc(in.answers[tenant], func(a answer) bool { return matches(a.Quota) })
}

// checkQuota checks a pod whose load begins. A pod that has been adopted since its claim may pass the quota.
func (in *instance) checkQuota(p *pod) {
	f, claimed := p.function, in.now()
	if f.Tenant == "" || in.asOwnerOf(p).dead.happened() || !p.sound() {
		return
	}
	if f.Labels != "" { // it has waited for its mark
		claimed = p.createdAt
	}
	n := in.count(func(q *pod) bool {
		return q.function != nil && q.function.Tenant == f.Tenant && q.sound() && q.record.Owner == p.record.Owner && q.adoptedAt < claimed
	})
	if most := in.mostPods(f.Tenant, claimed); n > most {
		in.violate(4, "%v has %d pods for tenant %s, whose quota is %d", in, n, f.Tenant, most)
	} else if n == most {
		in.reached[quotaFilled]++
	}
}

// checkSettings checks the labels of a pod whose load begins, and notes when its age may have it drain.
func (in *instance) checkSettings(p *pod) {
	if p.function.Labels != "" && p.sound() {
		if in.reached[labelsSeen]++; in.cluster.Labels(p.name).Own["plan"] != "free" {
			in.violate(1, "%v loads %v into %v, which lacks its labels", in, p.function, p)
		}
	}
	if life := p.function.MaxLife; life != 0 {
		time.AfterFunc(life/2-2*time.Millisecond, func() { // no task, or a floor would keep the storm from ending
			in.mu.Lock()
			defer in.mu.Unlock()
			in.first(&p.told)
		})
	}
}

// checkRemoval checks who has had to make room.
func (in *instance) checkRemoval(e poolmgr.PodRemoved) {
	switch p := in.named[e.Pod]; {
	case e.Function == "" || !p.firstUse.happened():
	case e.Tenant != p.function.Tenant:
		in.violate(1, "%v reports %v of %v as tenant %q's", in, p, p.function, e.Tenant)
	case e.Reason == poolmgr.ReasonEndOfLife:
		in.reached[lifeEnded]++
	case e.Reason != poolmgr.ReasonCap:
	case p.function.Mode == poolmgr.Stateful:
		in.violate(4, "%v gave up %v of stateful %v for room", in, p, p.function)
	case in.cfg.MaxPods != 0 || in.capped[e.Environment]:
	case in.wasTold(e.Tenant, func(q poolmgr.Quota) bool { return q.MaxPods != 0 }):
		in.reached[quotaYielded]++
	default:
		in.violate(4, "%v gave up %v of %v for room, which is under no cap or quota", in, p, p.function)
	}
}

// checkWaiters counts a tenant's callers that wait from before a look at its quota until after it.
func (in *instance) checkWaiters(tenant string) {
	var callers []*caller
	for _, f := range in.functions {
		if f.Tenant == tenant {
			callers = append(callers, in.queue(f)...)
		}
	}
	callers = slices.DeleteFunc(callers, func(c *caller) bool { return c.left.happened() || c.came.at == in.now() })
	if len(callers) == 0 || !in.running() {
		return
	}
	stats := in.stats().Tenants
	in.sleep(time.Nanosecond)
	n := len(slices.DeleteFunc(callers, func(c *caller) bool { return c.left.happened() }))
	for _, s := range stats {
		if most := orNone(s.Quota.MaxWaiters); s.Name == tenant && n > most {
			in.violate(7, "%v has %d callers waiting for tenant %s, and allows %d", in, n, tenant, most)
		} else if s.Name == tenant && n == most {
			in.reached[waitersFilled]++
		}
	}
}

// checkTurns has tenants crowd one pool at a cap, with new functions that work or fail, and hot ones.
// While one waits for a function's first pod, no other may get two. What happens at one virtual time has no order.
func (w *world) checkTurns() {
	w.startTime = w.plan.between(time.Second, 2*time.Second)
	w.log("tenants take turns, and pods start in %v", w.startTime)
	room, came := 1+w.plan.IntN(3), map[*function]time.Duration{}
	in, before := w.startCapped(room+1, "crowded"), len(w.pods)
	for i := range 2 + w.plan.IntN(3) {
		makeUp := func(fault string, concurrency int) *function {
			f := w.makeUp("crowded", fault, concurrency, 0)
			if i > 0 { // functions with no tenant take their turns as one
				f.Tenant = fmt.Sprint("tenant", i)
			}
			return f
		}
		if i == 1 && w.plan.chance(0.5) {
			in.overload(makeUp("", 1), room, 5*w.startTime, func() {})
		}
		fault := oneOf(w.plan, "", "", "is broken")
		for range oneOf(w.plan, 1, 3, 8) {
			f := makeUp(fault, 0)
			w.after(w.plan.between(time.Millisecond, 4*w.startTime), func() {
				came[f] = w.now()
				if err := in.acquire(f, call{patience: 5 * time.Minute}); err != nil && (fault == "" || !isAny(err, poolmgr.ErrLoadFailed)) {
					w.fail("turns", "%v did not serve %v: %v", in, f, err)
				}
			})
		}
	}
	w.awaitTasks()
	in.close(time.Hour)
	w.awaitTasks()
	w.startTime = 0

	loads := slices.DeleteFunc(slices.Clone(w.pods[before:]), (*pod).generic)
	slices.SortFunc(loads, func(a, b *pod) int { return int(a.loadBegan - b.loadBegan) })
	for f, since := range came {
		first := slices.IndexFunc(loads, func(p *pod) bool { return p.function == f })
		turns := map[string][]*pod{} // since its tenant's last
		for _, p := range loads[:max(first, 0)] {
			switch g := p.function; {
			case p.loadBegan <= since || p.loadBegan == loads[first].loadBegan:
			case g.Tenant == f.Tenant && came[g] > came[f]:
				w.fail("turns", "%v got %v before %v, which had come first", g, p, f)
			case g.Tenant == f.Tenant:
				since, turns = p.loadBegan, map[string][]*pod{}
			case slices.ContainsFunc(loads, func(q *pod) bool { return q.function.Tenant == f.Tenant && q.loadBegan == p.loadBegan }):
			default:
				w.reached[turnAwaited]++
				if turns[g.Tenant] = append(turns[g.Tenant], p); len(turns[g.Tenant]) > 1 {
					w.fail("turns", "tenant %q got %v while %v waited, from %v on", g.Tenant, turns[g.Tenant], f, since)
				}
			}
		}
	}
}
