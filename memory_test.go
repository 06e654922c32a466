package poolmgr_test

import (
	"fmt"
	"log/slog"
	"runtime"
	"testing"
	"testing/synctest"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/fake"
)

// These tests use no world, since that remembers every pod.

func measure() (heap uint64, goroutines int) {
	synctest.Wait()
	runtime.GC()
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return stats.HeapAlloc, runtime.NumGoroutine()
}

func TestMemoryAndGoroutinesReturnAfterManyFunctionsAndEnvironments(t *testing.T) {
	const manyFunctions = 100_000
	synctest.Test(t, func(t *testing.T) {
		m, err := poolmgr.New(t.Context(), poolmgr.Config{Backend: fake.New(), Specializer: loadNothing})
		must(t, err)
		defer func() { must(t, m.Close(t.Context())) }()
		heap, goroutines := measure()
		for e := range 100 {
			env := fmt.Sprint("env", e)
			must(t, m.SetEnvironment(poolmgr.Environment{Name: env}))
			for f := range manyFunctions / 100 {
				l, err := m.Acquire(t.Context(), poolmgr.Function{Name: fmt.Sprint(env, "-", f), Environment: env})
				must(t, err)
				l.Release()
			}
		}
		peak, _ := measure()
		pass(5 * time.Minute)
		for e := range 100 {
			must(t, m.RemoveEnvironment(fmt.Sprint("env", e)))
		}
		pass(time.Hour)
		heapAfter, goroutinesAfter := measure()
		if heapAfter > heap+(peak-heap)/50 || goroutinesAfter > goroutines {
			t.Errorf("heap went %d, %d, %d; goroutines %d, %d", heap, peak, heapAfter, goroutines, goroutinesAfter)
		}
	})
}

func TestMemoryAndGoroutinesLevelOffWhilePodsAndReplicasComeAndGo(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cluster := fake.New()
		start := func() poolmgr.Manager {
			m, err := poolmgr.New(t.Context(), poolmgr.Config{
				Backend: cluster.Connect(), Peers: cluster.Peers(), Specializer: loadNothing, Logger: slog.New(slog.DiscardHandler),
				Environments: []poolmgr.Environment{{Name: "env"}}, IdleTimeout: time.Second, ReapInterval: time.Second,
			})
			must(t, err)
			return m
		}
		stay := []poolmgr.Manager{start(), start()}
		churn := func(round string) (heap uint64, goroutines int) {
			visitor := start()
			for i := range 5000 { // more pods than a replica remembers
				name := fmt.Sprint(round, i)
				l, err := stay[i%2].Acquire(t.Context(), poolmgr.Function{Name: name, Tenant: name, Environment: "env"})
				must(t, err)
				l.Release()
				time.Sleep(10 * time.Millisecond)
			}
			fake.Crash(visitor)
			pass(15 * time.Minute)
			return measure()
		}
		heap, goroutines := churn("first")
		churn("second")
		heapAfter, goroutinesAfter := churn("third")
		if heapAfter > heap+heap/4 || goroutinesAfter > goroutines { // a full map may still double, once
			t.Errorf("heap went from %d to %d; goroutines from %d to %d", heap, heapAfter, goroutines, goroutinesAfter)
		}
		for _, m := range stay {
			must(t, m.Close(t.Context()))
		}
	})
}
