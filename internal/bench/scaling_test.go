package bench

import (
	"context"
	"fmt"
	"math/rand/v2"
	"runtime"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/fake"
)

// These benchmarks check that an operation's cost does not grow with what it leaves alone.

// A sample does an operation once or in a short batch, and returns the time of one. It leaves
// its Manager at the size that it found, and keeps the work of doing so out of that time.
type sample func() time.Duration

// scales adds the row for one operation, which setUp prepares at a size and at 100 times that.
//
// Both sizes share one heap, so the collector would charge either for the other's memory.
// It therefore runs only between rounds.
func scales(work string, size int, unit string, setUp func(size int) sample) {
	const rounds, roundLength = 21, 20 * time.Millisecond
	round := func(take sample) func() float64 {
		return func() float64 {
			runtime.GC()
			take() // refills the processor's caches
			var sum time.Duration
			n := 0
			for began := time.Now(); n == 0 || time.Since(began) < roundLength; n++ {
				sum += take()
			}
			return float64(sum) / float64(n)
		}
	}
	small, large := setUp(size), setUp(100*size)
	defer debug.SetGCPercent(debug.SetGCPercent(-1))
	each := alternate(rounds, round(small), round(large))
	work = fmt.Sprintf("%s: %s %s, against %s", work, withCommas(100*size), unit, withCommas(size))
	atMost(work, time.Duration(each[1]), time.Duration(each[0]), 3)
}

func withCommas(n int) string {
	if n < 1000 {
		return fmt.Sprint(n)
	}
	return fmt.Sprintf("%s,%03d", withCommas(n/1000), n%1000)
}

// steady returns a Manager that reaps nothing while it is measured. By default it has no pool,
// whose size would follow the load.
func steady(b *testing.B, cfg poolmgr.Config) poolmgr.Manager {
	cfg.IdleTimeout, cfg.ReapInterval = time.Hour, time.Hour
	if cfg.Environments == nil {
		cfg.Environments = []poolmgr.Environment{poolless("python")}
	}
	return onFake(b, cfg)
}

func poolless(name string) poolmgr.Environment {
	return poolmgr.Environment{Name: name, MinWarm: -1, MaxWarm: -1}
}

func environments(n int) []poolmgr.Environment {
	all := make([]poolmgr.Environment, n)
	for i := range all {
		all[i] = poolless(fmt.Sprintf("environment-%06d", i))
	}
	return all
}

func functionIn(env poolmgr.Environment, i int) poolmgr.Function {
	fn := function(i)
	fn.Environment = env.Name
	return fn
}

// halfStateful makes the odd functions Stateful.
func halfStateful(i int) poolmgr.Function {
	fn := function(i)
	if i%2 == 1 {
		fn.Mode = poolmgr.Stateful
	}
	return fn
}

// hold returns a lease that lasts until the benchmark ends, unless it is released.
func hold(b *testing.B, m poolmgr.Manager, fn poolmgr.Function) *poolmgr.Lease {
	lease, err := m.Acquire(b.Context(), fn)
	check(b, err)
	b.Cleanup(lease.Release)
	return lease
}

// totals sums what the benchmarks look at over all environments.
type totals struct{ warm, targetWarm, serving, waiters int }

func total(m poolmgr.Manager) (t totals) {
	for _, env := range m.Stats().Environments {
		t.warm += env.Pods.Warm
		t.targetWarm += env.TargetWarm
		t.serving += env.Pods.Serving
		t.waiters += env.Waiters
	}
	return t
}

// reach waits until a Manager is in the state that its row describes.
func reach(b *testing.B, m poolmgr.Manager, want totals) {
	for began := time.Now(); ; time.Sleep(time.Millisecond) {
		got := total(m)
		if got == want {
			return
		}
		if time.Since(began) > time.Minute {
			b.Fatalf("the Manager has %+v; want %+v", got, want)
		}
	}
}

// keep is reach, and checks for the same state when the benchmark ends.
func keep(b *testing.B, m poolmgr.Manager, want totals) {
	reach(b, m, want)
	b.Cleanup(func() { reach(b, m, want) })
}

// inBackground runs work in n goroutines. Their context ends among the benchmark's clean-ups,
// after those that are registered later.
func inBackground(b *testing.B, n int, work func(context.Context)) {
	ctx, cancel := context.WithCancel(context.Background())
	var all sync.WaitGroup
	for range n {
		all.Go(func() { work(ctx) })
	}
	b.Cleanup(func() {
		cancel()
		all.Wait()
	})
}

// warmRequests samples requests to the functions in turn. A batch is long enough to hide the
// reading of the clock, unless requests are so slow that one is.
func warmRequests(b *testing.B, m poolmgr.Manager, fns ...poolmgr.Function) sample {
	batch := 1
	return func() time.Duration {
		took := timed(func() {
			for _, fn := range fns {
				use(b, m, fn, batch)
			}
		})
		each := took / time.Duration(batch*len(fns))
		if took < 100*time.Microsecond {
			batch *= 2
		}
		return each
	}
}

func coldStart(b *testing.B, m poolmgr.Manager, fn poolmgr.Function) time.Duration {
	return timed(func() { use(b, m, fn, 1) })
}

// atEitherCap runs a benchmark for each kind of cap. Capped makes a Manager with that cap.
func atEitherCap(b *testing.B, run func(b *testing.B, where string, capped func(pods int) poolmgr.Manager)) {
	b.Run("environment", func(b *testing.B) {
		run(b, "an environment's cap", func(pods int) poolmgr.Manager {
			env := poolless("python")
			env.MaxPods = pods
			return steady(b, poolmgr.Config{Environments: []poolmgr.Environment{env}})
		})
	})
	b.Run("instance", func(b *testing.B) {
		run(b, "the instance's cap", func(pods int) poolmgr.Manager { return steady(b, poolmgr.Config{MaxPods: pods}) })
	})
}

// No pod can make room: half hold a lease, and the others are Stateful. Requests go to one of each.
func BenchmarkScalingWarmWhileOneWaits(b *testing.B) {
	atEitherCap(b, func(b *testing.B, where string, capped func(int) poolmgr.Manager) {
		scales("A warm request while a caller waits at "+where, 100, "pods", func(pods int) sample {
			m := capped(pods)
			for i := range pods {
				fn := halfStateful(i)
				if lease := hold(b, m, fn); fn.Mode == poolmgr.Stateful {
					lease.Release()
				}
			}
			inBackground(b, 1, func(ctx context.Context) {
				lease, _ := m.Acquire(ctx, function(pods)) // keep notices if this returns early
				lease.Release()
			})
			keep(b, m, totals{serving: pods, waiters: 1})
			return warmRequests(b, m, halfStateful(pods/2), halfStateful(pods/2+1))
		})
	})
}

// The function has a lease on every pod but the middle one, so a search from either end is long.
func BenchmarkScalingWarmWithOnePodFree(b *testing.B) {
	scales("A warm request to a function with a concurrency limit, when one pod has room", 50, "pods", func(pods int) sample {
		m, fn := steady(b, poolmgr.Config{}), function(0)
		fn.Concurrency, fn.MaxPods = 1, pods
		check(b, m.SetMinPods(fn, pods))
		keep(b, m, totals{serving: pods})
		leases := make([]*poolmgr.Lease, pods)
		for i := range leases {
			leases[i] = hold(b, m, fn)
		}
		check(b, m.SetMinPods(fn, 0))
		leases[pods/2].Release()
		return warmRequests(b, m, fn)
	})
}

func BenchmarkScalingWarmAmongNamesakes(b *testing.B) {
	scales("A warm request", 10, "environments with a function of that name", func(n int) sample {
		envs := environments(n)
		m := steady(b, poolmgr.Config{Environments: envs})
		for _, env := range envs {
			use(b, m, functionIn(env, 0), 1)
		}
		keep(b, m, totals{serving: n})
		return warmRequests(b, m, functionIn(envs[n/2], 0))
	})
}

// Each waiter queues again once it has passed its lease on.
func BenchmarkScalingReleaseToAWaiter(b *testing.B) {
	scales("A `Release` that hands its pod to the next waiter", 50, "waiters", func(waiters int) sample {
		m, fn := steady(b, poolmgr.Config{}), function(0)
		fn.Concurrency, fn.MaxPods = 1, 1
		lease, next := hold(b, m, fn), make(chan *poolmgr.Lease, 1)
		b.Cleanup(func() { lease.Release() })
		inBackground(b, waiters, func(ctx context.Context) {
			for ctx.Err() == nil {
				if granted, err := m.Acquire(ctx, fn); ctx.Err() == nil {
					check(b, err)
					next <- granted
				}
			}
		})
		keep(b, m, totals{serving: 1, waiters: waiters})
		return func() time.Duration {
			took := timed(lease.Release)
			lease = <-next
			return took
		}
	})
}

// Both sizes have the same number of idle pods, spread evenly. Cold starts go to each environment in turn.
func BenchmarkScalingColdAmongEnvironments(b *testing.B) {
	const pods = 1000
	run := func(name, work string, minWarm int) {
		b.Run(name, func(b *testing.B) {
			scales(work, 10, "environments", func(n int) sample {
				envs, next := environments(n), 0
				m := steady(b, poolmgr.Config{Environments: envs, MaxPods: pods})
				take := func() time.Duration {
					next++
					return coldStart(b, m, functionIn(envs[next%n], next))
				}
				for range pods {
					take()
				}
				if minWarm > 0 { // only now, so that the pools never get a pod
					for _, env := range envs {
						env.MinWarm, env.MaxWarm, env.Eager = minWarm, minWarm, true
						check(b, m.SetEnvironment(env))
					}
				}
				reach(b, m, totals{serving: pods, targetWarm: n * minWarm})
				return take
			})
		})
	}
	run("plain", "A cold start at the instance's cap", 0)
	run("refilling", "A cold start at the instance's cap, while every pool wants refilling", 1)
}

func BenchmarkScalingColdAmongIdlePods(b *testing.B) {
	atEitherCap(b, func(b *testing.B, where string, capped func(int) poolmgr.Manager) {
		scales("A cold start at "+where, 100, "idle pods", func(pods int) sample {
			m, next := capped(pods), pods
			populate(b, m, 0, pods)
			keep(b, m, totals{serving: pods})
			return func() time.Duration {
				next++
				return coldStart(b, m, function(next))
			}
		})
	})
}

// A batch takes half of the smaller pool, so every cold start finds a warm pod.
func BenchmarkScalingColdFromALargePool(b *testing.B) {
	const batch = 50
	scales("A cold start", 2*batch, "warm pods in the pool", func(warm int) sample {
		env, next := poolmgr.Environment{Name: "python", MinWarm: warm, MaxWarm: warm, Eager: true}, 0
		m := steady(b, poolmgr.Config{Environments: []poolmgr.Environment{env}})
		return func() time.Duration {
			reach(b, m, totals{warm: warm, targetWarm: warm})
			took := timed(func() { populate(b, m, next, next+batch) })
			for range batch {
				m.Evict(function(next).Name)
				next++
			}
			return took / batch
		}
	})
}

// Each cold start follows a random pause that can span a call of Stats, so that it meets that call at
// any point, as a caller would. With a fixed pause or none, a longer hold of a lock would be hidden by
// as many more cold starts between two holds. The pauses also keep the two from competing for a core.
// The sizes are large because merely contending for a lock can cost a millisecond or two.
func BenchmarkScalingColdDuringStats(b *testing.B) {
	const batch = 8
	scales("Cold start p85 while `Stats` is called in a loop", 500, "pods", func(pods int) sample {
		m, next := steady(b, poolmgr.Config{}), pods
		populate(b, m, 0, pods)
		keep(b, m, totals{serving: pods})
		return func() time.Duration {
			pause := max(timed(func() { m.Stats() }), 15*time.Millisecond) // the floor lets caches cool alike at both sizes
			var done atomic.Bool
			var scraper sync.WaitGroup
			defer scraper.Wait()
			defer done.Store(true)
			scraper.Go(func() {
				for !done.Load() {
					m.Stats()
				}
			})
			took := make([]time.Duration, batch)
			for i := range took {
				time.Sleep(time.Millisecond + rand.N(pause))
				took[i] = coldStart(b, m, function(next))
				m.Evict(function(next).Name)
				next++
			}
			return quantile(took, 0.85) // a mean or a far tail would show the machine's other work
		}
	})
}

// At a cap of one pod, each cold start leaves the function before it to be remembered.
func BenchmarkScalingEvict(b *testing.B) {
	const batch = 50
	scales("`Evict`", 2*batch, "functions that `Adaptive` remembers", func(remembered int) sample {
		m := steady(b, poolmgr.Config{KeepAlive: poolmgr.Adaptive{}, MaxPods: 1})
		populate(b, m, 0, remembered+1)
		names := make([]string, batch)
		for i := range names {
			names[i] = function(i).Name
		}
		return func() time.Duration {
			took := timed(func() {
				for _, name := range names {
					m.Evict(name)
				}
			})
			populate(b, m, 0, batch+1)
			return took / batch
		}
	})
}

// A heartbeatTimer is a backend that reports how long its watcher takes over one instance's heartbeats.
type heartbeatTimer struct {
	backend.Backend
	instance string
	took     chan time.Duration
}

func (t heartbeatTimer) Watch(ctx context.Context, scope string, w backend.Watcher) error {
	deliver := w.Heartbeat
	w.Heartbeat = func(h backend.Heartbeat) {
		took := timed(func() { deliver(h) })
		if h.Instance == t.instance {
			select {
			case t.took <- took:
			case <-ctx.Done():
			}
		}
	}
	return t.Backend.Watch(ctx, scope, w)
}

// The peer is a real Manager. Its own renewals are too far apart to measure, so the benchmark makes them for it.
func BenchmarkScalingPeerHeartbeat(b *testing.B) {
	run := func(name, work string, handover bool) {
		b.Run(name, func(b *testing.B) {
			scales(work, 100, "pods of that peer", func(pods int) sample {
				cluster := fake.New()
				peer := steady(b, poolmgr.Config{Backend: cluster.Connect(), Handover: handover, HeartbeatTimeout: time.Hour})
				for i := range pods {
					use(b, peer, halfStateful(i), 1)
				}
				keep(b, peer, totals{serving: pods})
				heartbeat := cluster.Heartbeats()[0]

				timer := heartbeatTimer{cluster.Connect(), heartbeat.Instance, make(chan time.Duration, 1)}
				keep(b, steady(b, poolmgr.Config{Backend: timer, Handover: handover, HeartbeatTimeout: time.Hour}), totals{})
				<-timer.took // of the watch's first report
				return func() time.Duration {
					heartbeat.Beat++
					check(b, cluster.RenewHeartbeat(b.Context(), heartbeat))
					return <-timer.took
				}
			})
		})
	}
	run("plain", "A peer's heartbeat", false)
	run("handover", "A peer's heartbeat, with `Handover`", true)
}
