package fake_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/fake"
)

func TestACrashedManagerStopsAtOnceAndLeavesAllToItsSuccessor(t *testing.T) {
	for _, kind := range []string{"plain", "handover", "closing", "replica"} {
		t.Run(kind, func(t *testing.T) { synctest.Test(t, func(t *testing.T) { crashOne(t, kind) }) })
	}
}

func crashOne(t *testing.T, kind string) {
	cluster := fake.New()
	start := func(conn *fake.Backend) poolmgr.Manager {
		cfg := poolmgr.Config{
			Backend: conn, Handover: kind == "handover", Environments: []poolmgr.Environment{{Name: "python"}},
			Specializer: poolmgr.SpecializerFunc(func(ctx context.Context, _ backend.Pod, fn poolmgr.Function) error {
				if fn.Name == "slow" {
					<-ctx.Done()
				}
				return ctx.Err()
			}),
		}
		if kind == "replica" {
			cfg.Peers = conn.Peers()
		}
		m, err := poolmgr.New(t.Context(), cfg)
		if err != nil {
			t.Fatal(err)
		}
		return m
	}
	named := func(name string) poolmgr.Function { return poolmgr.Function{Name: name, Environment: "python"} }
	conn := cluster.Connect()
	m, next := start(conn), start(cluster)
	defer next.Close(context.Background())
	time.Sleep(time.Minute)

	var leases []*poolmgr.Lease
	for i := range 8 { // so that each replica is home to some
		lease, err := m.Acquire(t.Context(), named(fmt.Sprint(i)))
		if err != nil {
			t.Fatal(err)
		}
		leases = append(leases, lease)
	}
	waiter := make(chan error, 1)
	go func() { waiter <- m.Load(t.Context(), named("slow")) }()
	if time.Sleep(time.Second); kind == "closing" {
		go m.Close(context.Background())
	}
	synctest.Wait()

	conn.SetHook(func(_ context.Context, call fake.Call, do func() error) error {
		t.Errorf("the crashed Manager called %s", call.Op)
		return do()
	})
	pods, heartbeats, began := cluster.Statuses(), cluster.Heartbeats(), time.Now()
	fake.Crash(struct{ poolmgr.Manager }{m})
	if diff := cmp.Diff(pods, cluster.Statuses()) + cmp.Diff(heartbeats, cluster.Heartbeats()); diff != "" || time.Since(began) > 0 {
		t.Errorf("the crash took %v, and changed: %s", time.Since(began), diff)
	}
	_, err := m.Acquire(t.Context(), named("0"))
	if waited := <-waiter; !errors.Is(err, poolmgr.ErrClosed) || !errors.Is(waited, poolmgr.ErrClosed) {
		t.Errorf("a call got %v and a waiter %v, want ErrClosed", err, waited)
	}
	for _, lease := range leases {
		lease.Release()
	}

	time.Sleep(time.Minute)
	if err := next.Load(t.Context(), named("0")); err != nil {
		t.Error(err)
	}
	time.Sleep(time.Hour)
	if pods, heartbeats := cluster.Pods(), cluster.Heartbeats(); len(pods) != 0 || len(heartbeats) != 1 {
		t.Errorf("an hour later there are pods %v and %d heartbeats, want only the survivor's heartbeat", pods, len(heartbeats))
	}
}
