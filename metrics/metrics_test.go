package metrics

import (
	"context"
	"errors"
	"fmt"
	"net/http/httptest"
	"os"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/prometheus/client_golang/prometheus/testutil"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/fake"
)

// start returns a Manager that takes 40 ms to load a function, and fails to load "broken".
func start(t *testing.T) (*Collector, poolmgr.Manager, *fake.Backend) {
	c, pods := new(Collector), fake.New()
	m, err := poolmgr.New(t.Context(), poolmgr.Config{
		Backend: pods, OnEvent: c.OnEvent,
		Environments: []poolmgr.Environment{{Name: "python", MinWarm: 2, MaxWarm: 2, Eager: true}},
		Specializer: poolmgr.SpecializerFunc(func(_ context.Context, _ backend.Pod, fn poolmgr.Function) error {
			if fn.Name == "broken" {
				return errors.New("syntax error")
			}
			time.Sleep(40 * time.Millisecond)
			return nil
		}),
	})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { m.Close(context.Background()) })
	c.SetManager(m)
	settle()
	return c, m, pods
}

func settle() { time.Sleep(time.Second); synctest.Wait() }

func scrape(t *testing.T, c *Collector) string {
	t.Helper()
	registry := prometheus.NewPedanticRegistry()
	registry.MustRegister(c)
	w := httptest.NewRecorder()
	promhttp.HandlerFor(registry, promhttp.HandlerOpts{}).ServeHTTP(w, httptest.NewRequest("GET", "/", nil))
	if w.Code != 200 {
		t.Fatal(w.Body)
	}
	return w.Body.String()
}

func expectLines(t *testing.T, text string, lines ...string) {
	t.Helper()
	for _, line := range lines {
		if !strings.Contains(text, "\n"+line+"\n") {
			t.Errorf("the scrape lacks %s", line)
		}
	}
}

func TestAScrapeTellsWhatTheManagerDid(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, m, pods := start(t)
		fn := poolmgr.Function{Name: "greeter", Environment: "python", Concurrency: 1, MaxPods: 1}
		lease, err := m.Acquire(t.Context(), fn)
		if err != nil {
			t.Fatal(err)
		}
		defer lease.Release()
		go func() {
			if waiter, err := m.Acquire(t.Context(), fn); err == nil {
				waiter.Release()
			}
		}()
		_, _ = m.Acquire(t.Context(), poolmgr.Function{Name: "broken", Environment: "python"})
		c.OnEvent(poolmgr.PodAdopted{Environment: "python"})
		c.OnEvent(poolmgr.Specialization{Environment: "python", Total: time.Hour}) // nobody waited
		c.OnEvent(poolmgr.Specialization{Environment: "python", ColdStart: true, Err: context.Canceled, Canceled: true})
		settle()

		text := scrape(t, c)
		expectLines(t, text,
			`poolmgr_backend_up 1`,
			`poolmgr_pods{environment="python",state="warm"} 2`,
			`poolmgr_pods{environment="python",state="serving"} 1`,
			`poolmgr_target_warm_pods{environment="python"} 2`,
			`poolmgr_leases{environment="python"} 1`,
			`poolmgr_waiters{environment="python"} 1`,
			`poolmgr_specializations_total{environment="python"} 1`,
			`poolmgr_specialization_failures_total{environment="python"} 1`,
			`poolmgr_pods_adopted_total{environment="python"} 1`,
			`poolmgr_pods_removed_total{environment="python",reason="load-failed"} 1`,
			`poolmgr_cold_start_seconds_bucket{environment="python",le="0.025"} 0`,
			`poolmgr_cold_start_seconds_bucket{environment="python",le="0.05"} 1`,
			`poolmgr_cold_start_seconds_count{environment="python"} 1`,
			`poolmgr_cold_start_phase_seconds_sum{environment="python",phase="load"} 0.04`,
		)
		if strings.Contains(text, "greeter") || strings.Contains(text, "broken") {
			t.Error("a label names a function")
		}
		if problems, err := testutil.CollectAndLint(c); err != nil || len(problems) > 0 {
			t.Error(problems, err)
		}
		manual, _ := os.ReadFile("../docs/observability.md")
		for line := range strings.Lines(text) {
			if f := strings.Fields(line); f[1] == "TYPE" && !strings.Contains(string(manual), "`"+f[2]+"`") {
				t.Errorf("docs/observability.md lacks %s", f[2])
			}
		}

		pods.SetOutage(true)
		settle()
		expectLines(t, scrape(t, c), `poolmgr_backend_up 0`)
		pods.SetOutage(false)
	})
}

func TestARemovedEnvironmentLeavesNoSeries(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, m, _ := start(t)
		if err := m.RemoveEnvironment("python"); err != nil {
			t.Fatal(err)
		}
		settle()
		if text := scrape(t, c); strings.Contains(text, "python") {
			t.Error(text)
		}
	})
}

func TestMemoryIsBoundedWhenNobodyScrapes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, _, _ := start(t)
		for i := range 1000 {
			c.OnEvent(poolmgr.PodRemoved{Environment: fmt.Sprint("gone", i)})
		}
		if len(c.tallies) > 20 {
			t.Errorf("%d environments are remembered", len(c.tallies))
		}
	})
}

func TestACollectorWithNoManagerReportsNothing(t *testing.T) {
	c := new(Collector)
	c.OnEvent(nil)
	c.OnEvent(poolmgr.PodAdopted{})
	if text := scrape(t, c); text != "" {
		t.Error(text)
	}
}

func TestAScrapeOfAReplicaShowsItsPeersShardsAndLoans(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pods, c := fake.New(), new(Collector)
		var links []*fake.Peers
		var m poolmgr.Manager
		for range 2 {
			links = append(links, pods.Peers())
			replica, err := poolmgr.New(t.Context(), poolmgr.Config{
				Backend: pods, Peers: links[len(links)-1], Environments: []poolmgr.Environment{{Name: "python"}},
				Specializer: poolmgr.SpecializerFunc(func(context.Context, backend.Pod, poolmgr.Function) error { return nil }),
			})
			if m = replica; err != nil {
				t.Fatal(err)
			}
			defer replica.Close(context.Background())
		}
		c.SetManager(m)
		call := func(name string) { // both names are in the shards that the first replica keeps
			lease, err := m.Acquire(t.Context(), poolmgr.Function{Name: name, Environment: "python"})
			if lease.Release(); err != nil {
				t.Fatal(err)
			}
		}
		time.Sleep(10 * time.Second)
		call("greeter")
		expectLines(t, scrape(t, c), `poolmgr_peers{state="reachable"} 1`, `poolmgr_shards 32`, `poolmgr_loans{side="borrowed"} 1`, `poolmgr_loans{side="lent"} 0`)
		links[0].SetCut(true)
		defer links[0].SetCut(false)
		call("hello")
		time.Sleep(2 * time.Second)
		expectLines(t, scrape(t, c), `poolmgr_peers{state="unreachable"} 1`, `poolmgr_failed_open_pods 1`)
		manual, _ := os.ReadFile("../docs/observability.md")
		for _, name := range []string{"peers", "shards", "loans", "failed_open_pods"} {
			if !strings.Contains(string(manual), "poolmgr_"+name) {
				t.Errorf("docs/observability.md lacks poolmgr_%s", name)
			}
		}
	})
}
