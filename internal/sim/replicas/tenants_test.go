package replicas

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/poolmgr/poolmgr"
)

// This file is the tenants, and the checks of their quotas across replicas.

// Only the first tenant ever has a limit on its pods.
const limited, unlimited = "t", "u"

type quota struct {
	poolmgr.Quota
	since time.Duration
}

// addTenants gives half of the seeds functions that have the names of others.
func (w *world) addTenants() {
	w.quotas = map[string][]quota{}
	if w.changeQuotas(); w.chance(0.5) {
		return
	}
	for i, fn := range []poolmgr.Function{
		{Tenant: limited, MaxLife: 10 * time.Second},
		{Tenant: limited, Labels: "plan=free"},
		{Tenant: limited, Concurrency: 1, MaxPods: 2},
		{Tenant: limited, Mode: poolmgr.Stateful, IdleTimeout: time.Hour},
		{Tenant: unlimited},
	} {
		fn.Name, fn.Environment = w.functions[i%4].Name, oneOf(w, "a", "a", "b")
		w.functions = append(w.functions, &function{Function: fn})
	}
}

func (w *world) changeQuotas() {
	w.setQuota(limited, poolmgr.Quota{MaxPods: oneOf(w, 1, 2, 2, 3), MaxWaiters: oneOf(w, 0, 0, 3), FailFast: w.chance(0.3)})
	w.setQuota(unlimited, poolmgr.Quota{MaxWaiters: oneOf(w, 0, 2)})
}

func (w *world) setQuota(tenant string, q poolmgr.Quota) {
	w.log("tenant %s has the quota %+v", tenant, q)
	w.quotas[tenant] = append(w.quotas[tenant], quota{q, w.now()})
}

func (w *world) answerQuota(_ context.Context, tenant string) (poolmgr.Quota, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.quotas[tenant][len(w.quotas[tenant])-1].Quota, nil
}

// checkQuota checks a pod whose load begins. An instance with no Peers has the whole quota to itself.
func (in *instance) checkQuota(p *pod) {
	if p.function.Tenant != limited || in.peers == nil {
		return
	}
	most, began := 0, in.now()
	for _, q := range slices.Backward(in.quotas[limited]) {
		if most = max(most, q.MaxPods); q.since < p.createdAt-time.Second { // an answer lasts that long
			break
		}
	}
	var others []*pod
	for _, q := range in.pods {
		if q != p && q.function != nil && q.function.Tenant == limited && q.sharded() && !q.gone && !q.crossed && !q.strayed {
			others = append(others, q)
		}
	}
	check := func() {
		if len(others) >= most {
			in.fail("%s was one of %d pods of tenant %s at %v, whose quota was %d", p.name, len(others)+1, limited, began, most)
		} else if len(others)+1 == most {
			in.reached[quotaFilled]++
		}
	}
	if in.gentle {
		check()
		return
	}
	// A pod that drains for a crashed replica's requests does not count, nor does a load for a home that has been replaced. Neither is used again.
	time.AfterFunc(longestRequest, func() { // no task, or a floor would keep the storm from ending
		in.mu.Lock()
		defer in.mu.Unlock()
		if others = slices.DeleteFunc(others, func(q *pod) bool { return q.vouchedAt < began+time.Second }); p.lent {
			check()
		}
	})
}

// checkYield checks a pod that has been given up for room.
func (in *instance) checkYield(p *pod) {
	switch {
	case !p.lent:
	case p.function.Mode == poolmgr.Stateful:
		in.fail("%v gave up %s of stateful %v for room", in, p.name, p.function)
	case in.capped:
	case p.function.Tenant != limited:
		in.fail("%v gave up %s of %v for room, which is under no cap or quota", in, p.name, p.function)
	default:
		in.reached[quotaYielded]++
	}
}

// calmTenants leaves just enough for a session and one function's two pods, so that a leak of room shows. A floor would keep its own.
func (w *world) calmTenants() {
	w.setQuota(limited, poolmgr.Quota{MaxPods: 3})
	w.setQuota(unlimited, poolmgr.Quota{})
	for _, f := range w.functions {
		if running := w.those((*instance).running); f.Tenant != "" && f.Mode != poolmgr.Stateful && len(running) > 0 {
			running[0].evict(f)
		}
	}
}

// checkWholeQuota has a tenant open sessions through any replica, once all is calm. It must get
// just as many pods as its quota says, and just as many waiters, and those their pods when it is raised.
func (w *world) checkWholeQuota() {
	running, q := w.those((*instance).running), poolmgr.Quota{MaxPods: 1 + w.random.IntN(2), MaxWaiters: 1 + w.random.IntN(2)}
	if len(running) == 0 || w.violation != "" {
		return
	}
	for _, f := range w.functions {
		if f.Tenant == limited {
			running[0].evict(f)
		}
	}
	w.setQuota(limited, q)
	w.sleep(3 * longestRequest)
	served, refused := 0, 0
	for i := range q.MaxPods + q.MaxWaiters + 2 {
		in, f := oneOf(w, running...), &function{Function: poolmgr.Function{Tenant: limited, Name: fmt.Sprint("s", i), Environment: "a", Mode: poolmgr.Stateful, IdleTimeout: time.Hour}}
		f.Spec = spec{in, f}
		w.after(0, func() {
			ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
			defer cancel()
			var err error
			if w.unlocked(func() { err = in.manager.Load(ctx, f.Function) }); err == nil {
				served++
			} else if errors.Is(err, poolmgr.ErrQuota) {
				refused++
			}
		})
		if i < q.MaxPods {
			w.finishTasks()
		}
	}
	if w.sleep(5 * time.Second); served != q.MaxPods || refused != 2 {
		w.fail("with the quota %+v, %d sessions were opened and %d refused", q, served, refused)
	}
	q.MaxPods += q.MaxWaiters
	w.setQuota(limited, q)
	if w.finishTasks(); served != q.MaxPods {
		w.fail("with the quota raised to %d, %d sessions were opened", q.MaxPods, served)
	}
}
