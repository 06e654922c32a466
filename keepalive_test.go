package poolmgr_test

import (
	"context"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/fake"
)

// coldStartsOfTimers calls n functions every period, and returns the cold starts of the last
// ten of twenty rounds, and the pods that they have halfway to the next.
func coldStartsOfTimers(t *testing.T, cluster *fake.Backend, policy poolmgr.Adaptive, n int, period time.Duration) (cold int64, pods int) {
	m, err := poolmgr.New(t.Context(), poolmgr.Config{
		Backend:          cluster,
		Specializer:      poolmgr.SpecializerFunc(func(context.Context, backend.Pod, poolmgr.Function) error { return nil }),
		Environments:     []poolmgr.Environment{{Name: "env"}},
		KeepAlive:        policy,
		HeartbeatTimeout: time.Hour, // or renewals are most of the work
	})
	if err != nil {
		t.Fatal(err)
	}
	defer m.Close(t.Context())
	for round := range 20 {
		if round == 10 {
			cold = m.Stats().Environments[0].ColdStarts
		}
		for i := range n {
			lease, err := m.Acquire(t.Context(), poolmgr.Function{Name: fmt.Sprint("f", i), Environment: "env"})
			if err != nil {
				t.Fatal(err)
			}
			lease.Release()
		}
		time.Sleep(period / 2)
		pods = m.Stats().Environments[0].Pods.Serving
		time.Sleep(period / 2)
	}
	return m.Stats().Environments[0].ColdStarts - cold, pods
}

func TestAdaptiveTimersAreWarmThoughTheyHaveNoPodBetweenCalls(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		if cold, pods := coldStartsOfTimers(t, fake.New(), poolmgr.Adaptive{}, 3, 20*time.Minute); cold != 0 || pods != 0 {
			t.Errorf("got %d cold starts and %d idle pods, want none", cold, pods)
		}
	})
}

func TestAdaptiveRemembersAtMostMaxFunctions(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		if cold, _ := coldStartsOfTimers(t, fake.New(), poolmgr.Adaptive{MaxFunctions: 2}, 5, time.Hour); cold < 30 {
			t.Errorf("got %d cold starts in ten rounds, but three of five functions cannot be remembered", cold)
		}
	})
}

func TestABudgetKeepsTimersWarmWithWhatTheySave(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		policy := poolmgr.Adaptive{Budget: 10 * time.Minute}
		if cold, pods := coldStartsOfTimers(t, fake.New(), policy, 3, 20*time.Minute); cold != 0 || pods != 0 {
			t.Errorf("got %d cold starts and %d idle pods, want none", cold, pods)
		}
	})
}

// Without a budget, a new function's pod would stay for 35 minutes.
func TestABudgetWithNoSavingsIsItsFixedTimeoutAndLostPodsSaveNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cluster := fake.New()
		m, err := poolmgr.New(t.Context(), poolmgr.Config{
			Backend:      cluster,
			Specializer:  poolmgr.SpecializerFunc(func(context.Context, backend.Pod, poolmgr.Function) error { return nil }),
			Environments: []poolmgr.Environment{{Name: "env"}},
			KeepAlive:    poolmgr.Adaptive{Budget: 10 * time.Minute},
		})
		if err != nil {
			t.Fatal(err)
		}
		defer m.Close(t.Context())
		call := func(name string) (pod string) {
			lease, err := m.Acquire(t.Context(), poolmgr.Function{Name: name, Environment: "env"})
			if err != nil {
				t.Fatal(err)
			}
			defer lease.Release()
			return lease.Pod().Name
		}
		cluster.Remove(call("lost"))
		time.Sleep(20*time.Minute + time.Second)
		call("kept")
		var serving []int
		for _, wait := range []time.Duration{10 * time.Minute, time.Minute} {
			time.Sleep(wait)
			serving = append(serving, m.Stats().Environments[0].Pods.Serving)
		}
		if diff := cmp.Diff([]int{1, 0}, serving); diff != "" {
			t.Errorf("pods after 10 and 11 minutes: %s", diff)
		}
	})
}
