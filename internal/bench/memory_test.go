package bench

import (
	"context"
	"fmt"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/jackc/puddle/v2"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/fake"
)

func onFake(b *testing.B, cfg poolmgr.Config) poolmgr.Manager {
	if cfg.Backend == nil {
		cfg.Backend = fake.New()
	}
	cfg.Specializer = poolmgr.SpecializerFunc(func(context.Context, backend.Pod, poolmgr.Function) error { return nil })
	if cfg.Environments == nil {
		cfg.Environments = []poolmgr.Environment{{Name: "python", Eager: true}}
	}
	cfg.MaxFunctionTimeout = time.Second
	m, err := poolmgr.New(b.Context(), cfg)
	check(b, err)
	b.Cleanup(func() { check(b, m.Close(context.Background())) })
	return m
}

func function(i int) poolmgr.Function {
	return poolmgr.Function{Name: fmt.Sprintf("function-%06d", i), Version: "3f2a9c41d07be855", Environment: "python"}
}

func use(b *testing.B, m poolmgr.Manager, fn poolmgr.Function, times int) {
	ctx := b.Context()
	for range times {
		lease, err := m.Acquire(ctx, fn)
		check(b, err)
		lease.Release()
	}
}

func populate(b *testing.B, m poolmgr.Manager, from, to int) {
	for i := from; i < to; i++ {
		use(b, m, function(i), 1)
	}
}

func BenchmarkWarmPath(b *testing.B) {
	const n = 500_000
	m, ctx := onFake(b, poolmgr.Config{}), b.Context()
	populate(b, m, 0, 1000)
	peer, err := puddle.NewPool(&puddle.Config[int]{
		Constructor: func(context.Context) (int, error) { return 0, nil }, Destructor: func(int) {}, MaxSize: 8,
	})
	check(b, err)
	defer peer.Close()

	f, g := function(1), function(500)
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
		},
		func() float64 {
			return float64(timed(func() {
				var both sync.WaitGroup
				both.Go(func() { use(b, m, f, n) })
				both.Go(func() { use(b, m, g, n) })
				both.Wait()
			})) / (2 * n)
		},
		func() float64 {
			defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1)) // or the collector would have a core to itself
			return float64(timed(func() { use(b, m, f, n) })) / n
		})
	atMost("Warm `Acquire` and `Release`, against puddle", time.Duration(each[0]), time.Duration(each[1]), 2)
	within("Allocations of that pair", testing.AllocsPerRun(1000, func() { use(b, m, f, 1) }), 1, "")
	within("Allocations of `Lookup`", testing.AllocsPerRun(1000, func() {
		_, err := m.Lookup(ctx, f)
		check(b, err)
	}), 0, "")
	atLeast("The pair from two cores, against one", 1e9/each[2], 1e9/each[3], 1.4)
}

// BenchmarkColdStartsAtScale has one Manager at a time, since the collector's work is part of
// the cost. Each batch is evicted, so the number resident stays as it is.
func BenchmarkColdStartsAtScale(b *testing.B) {
	const batch, batches = 2000, 50
	m, next := onFake(b, poolmgr.Config{IdleTimeout: time.Hour}), 100_000
	rate := func() float64 {
		var took time.Duration
		for range batches {
			took += timed(func() { populate(b, m, next, next+batch) })
			for i := range batch {
				m.Evict(function(next + i).Name)
			}
			next += batch
		}
		return batch * batches / took.Seconds()
	}
	populate(b, m, 0, 10_000)
	few := rate()
	populate(b, m, 10_000, 100_000)
	atLeast("Cold starts on the fake with 100,000 functions, against 10,000", rate(), few, 0.8)
}

func BenchmarkWarmPathWhileReaping(b *testing.B) {
	const pods = 100_000
	var mu sync.Mutex
	removed, cluster := 0, fake.New()
	cluster.SetHook(func(_ context.Context, call fake.Call, do func() error) error {
		if call.Op == fake.OpDeletePod {
			mu.Lock()
			removed++
			mu.Unlock()
		}
		return do()
	})
	progress := func() int {
		mu.Lock()
		defer mu.Unlock()
		return removed
	}
	const interval = 40 * time.Second
	began, m := time.Now(), onFake(b, poolmgr.Config{Backend: cluster, IdleTimeout: time.Second, ReapInterval: interval})
	populate(b, m, 0, pods+1)
	if time.Since(began) > interval-3*time.Second {
		b.Fatal("the machine is too busy: the reaper is about to start")
	}
	hot, ctx := function(pods), b.Context()
	tail := func(until func() bool) time.Duration {
		samples := make([]time.Duration, 0, 1<<24)
		for !until() {
			for range 1000 {
				var lease *poolmgr.Lease
				samples = append(samples, timed(func() { lease, _ = m.Acquire(ctx, hot) }))
				lease.Release()
			}
		}
		return quantile(samples, 0.999)
	}
	from := time.Now()
	calm := tail(func() bool { return time.Since(from) > time.Second })
	for progress() == 0 {
		use(b, m, hot, 1000)
	}
	atMost("Warm `Acquire` p99.9 while 100,000 pods are reaped, against none", tail(func() bool { return progress() >= pods }), calm, 3)
}

func BenchmarkHeap(b *testing.B) {
	const pods = 20_000
	cluster := fake.New()
	m := onFake(b, poolmgr.Config{Backend: cluster})
	before := heap()
	populate(b, m, 0, pods)
	both := heap() - before

	// The fake's share is what another needs for the same pods. Their strings count as the Manager's.
	statuses, alone := cluster.Statuses(), fake.New()
	before = heap()
	for _, s := range statuses {
		check(b, alone.CreatePod(b.Context(), backend.CreateRequest{Scope: "default", Name: s.Pod.Name, Record: s.Record}))
	}
	within("The Manager's heap per specialized pod", (both-(heap()-before))/pods/1000, 3, " KB")
	runtime.KeepAlive([]any{statuses, alone})
}
