package bench

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/jackc/puddle/v2"

	"github.com/poolmgr/poolmgr"
)

func withQuota(pods int) poolmgr.Config {
	return poolmgr.Config{Quota: func(context.Context, string) (poolmgr.Quota, error) {
		return poolmgr.Quota{MaxPods: pods, MaxWaiters: 100}, nil
	}}
}

func functionOf(tenant, i int) poolmgr.Function {
	fn := function(i)
	fn.Tenant = fmt.Sprintf("tenant-%06d", tenant)
	return fn
}

func BenchmarkWarmPathWithATenant(b *testing.B) {
	const n = 500_000
	m, f, ctx := amongTenants(b, 1000, 2), functionOf(1, 0), b.Context()
	peer, err := puddle.NewPool(&puddle.Config[int]{
		Constructor: func(context.Context) (int, error) { return 0, nil }, Destructor: func(int) {}, MaxSize: 8,
	})
	check(b, err)
	defer peer.Close()

	each := alternate(21,
		func() float64 { return float64(timed(func() { use(b, m, f, n) })) / n },
		func() float64 {
			return float64(timed(func() {
				for range n {
					r, err := peer.Acquire(ctx)
					check(b, err)
					r.Release()
				}
			})) / n
		})
	atMost("Warm `Acquire` and `Release` with a tenant, against puddle", time.Duration(each[0]), time.Duration(each[1]), 2)
	within("Allocations of that pair with a tenant", testing.AllocsPerRun(1000, func() { use(b, m, f, 1) }), 1, "")
	within("Allocations of `Lookup` with a tenant", testing.AllocsPerRun(1000, func() {
		_, err := m.Lookup(ctx, f)
		check(b, err)
	}), 0, "")
}

// amongTenants returns a Manager in which each tenant has a quota, and one idle pod of the same function.
func amongTenants(b *testing.B, tenants, quota int) poolmgr.Manager {
	m := steady(b, withQuota(quota))
	for tenant := range tenants {
		use(b, m, functionOf(tenant, 0), 1)
	}
	keep(b, m, totals{serving: tenants})
	return m
}

func BenchmarkScalingWarmAmongTenants(b *testing.B) {
	scales("A warm request", 100, "tenants", func(tenants int) sample {
		return warmRequests(b, amongTenants(b, tenants, 2), functionOf(tenants/2, 0))
	})
}

// Cold starts go to each tenant in turn. So among many nearly each asks for its tenant's quota, and among few hardly any.
func BenchmarkScalingColdAmongTenants(b *testing.B) {
	run := func(name, work string, quota int) {
		b.Run(name, func(b *testing.B) {
			scales(work, 100, "tenants", func(tenants int) sample {
				m, next := amongTenants(b, tenants, quota), 0
				return func() time.Duration {
					next++
					fn := functionOf(next%tenants, next)
					took := coldStart(b, m, fn)
					if quota > 1 {
						check(b, m.EvictAndWait(b.Context(), poolmgr.Selector{Tenant: fn.Tenant, Name: fn.Name}))
					}
					return took
				}
			})
		})
	}
	run("below", "A cold start", 10)
	run("at", "A cold start at its tenant's quota", 1)
}
