package poolmgr_test

import (
	"testing"
	"time"

	"github.com/poolmgr/poolmgr"
)

func TestOnlyALeaseUnderAConcurrencyLimitLingers(t *testing.T) {
	cfg := poolmgr.Config{MaxFunctionTimeout: time.Minute}
	envs := []poolmgr.Environment{{Name: "env"}, {Name: "narrow", Concurrency: 2}}
	check := func(w *world, m *instance) {
		equal(w, "with no limit", m.acquire(fn("f")).Linger(), 0)
		equal(w, "with the function's", m.acquire(limited("g", 1, 0)).Linger(), time.Minute)
		equal(w, "with the environment's", m.acquire(poolmgr.Function{Name: "h", Environment: "narrow"}).Linger(), time.Minute)
	}
	inWorld(t, func(w *world) { check(w, w.start(cfg, envs...)) })
	inWorld(t, func(w *world) {
		a, b, _ := w.trio(cfg, envs...)
		check(w, a)
		check(w, b)
	})
}
