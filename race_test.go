package poolmgr_test

import (
	"math/rand/v2"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr"
)

// The warm path holds only a function's lock, so the race detector must see it beside all that the Manager's does.
// These callers go past the harness, whose own lock would order them.
func TestWarmCallsRunBesideAllElse(t *testing.T) {
	withAndWithoutPeers(t, func(w *world, start starter) {
		m := start(poolmgr.Config{Logger: unlogged, MaxPods: 6, IdleTimeout: time.Second, MaxFunctionTimeout: time.Second, KeepAlive: poolmgr.Adaptive{}})
		functions := []poolmgr.Function{fn("free"), limited("capped", 2, 1), limited("spread", 2, 3), inMode("once", poolmgr.SingleUse), session("state")}
		var callers sync.WaitGroup
		for range 4 {
			callers.Go(func() {
				for i := range 2000 {
					f := functions[i/100%len(functions)]
					lease, err := m.Acquire(w.Context(), f)
					if err != nil {
						w.Error(err)
						return
					}
					runtime.Gosched()
					switch rand.IntN(200) {
					case 0:
						m.Stats()
					case 1:
						m.Evict(f.Name)
					case 2:
						m.Touch(f, lease.Pod().Address)
					case 3:
						time.Sleep(100 * time.Millisecond)
					}
					lease.Release()
				}
			})
		}
		callers.Wait()
		equal(w, "leases", m.env().Leases, 0)
	})
}
