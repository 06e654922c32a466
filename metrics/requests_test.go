package metrics

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"regexp"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/proxy"
)

func TestAScrapeTellsHowRequestsWent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, m, _ := start(t)
		handler := &proxy.Handler{Manager: m, OnResult: c.OnResult, Route: func(r *http.Request) (proxy.Target, error) {
			return proxy.Target{Function: poolmgr.Function{Name: "broken", Environment: r.URL.Path[1:]}}, nil
		}}
		for _, path := range []string{"/python", "/made-up", "/%FF"} {
			handler.ServeHTTP(httptest.NewRecorder(), httptest.NewRequest("GET", path, nil))
		}
		c.OnResult(t.Context(), proxy.Result{Function: poolmgr.Function{Environment: "python"}, Outcome: proxy.OutcomeOK, Wait: time.Minute, Total: time.Hour})
		expectLines(t, scrape(t, c),
			`poolmgr_requests_total{environment="python",outcome="ok"} 1`,
			`poolmgr_requests_total{environment="python",outcome="load-failed"} 1`,
			`poolmgr_requests_total{environment="",outcome="not-found"} 2`,
			`poolmgr_request_seconds_count{environment="python"} 2`,
			`poolmgr_request_seconds_bucket{environment="python",le="120"} 1`,
			`poolmgr_request_wait_seconds_bucket{environment="python",le="30"} 1`,
			`poolmgr_request_wait_seconds_bucket{environment="python",le="120"} 2`,
		)

		if err := m.RemoveEnvironment("python"); err != nil {
			t.Fatal(err)
		}
		settle()
		if text := scrape(t, c); strings.Contains(text, "python") {
			t.Errorf("a removed environment is still reported:\n%s", text)
		}
	})
}

func TestMadeUpEnvironmentsTakeBoundedMemoryAndNoSeries(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, _, _ := start(t)
		for i := range 3 * mostUnconfirmed {
			c.OnResult(t.Context(), proxy.Result{Function: poolmgr.Function{Environment: fmt.Sprint("made-up\xff", i)}, Outcome: proxy.OutcomeCanceled})
		}
		if n := len(c.requests.tallies); n > mostUnconfirmed+1 || strings.Contains(scrape(t, c), "made-up") {
			t.Errorf("%d environments were kept, or some are reported", n)
		}
	})
}

func TestTheAlertsUseOnlyMetricsThatExist(t *testing.T) {
	rules, err := os.ReadFile("../deploy/alerts.yaml")
	if err != nil {
		t.Fatal(err)
	}
	descs, described := make(chan *prometheus.Desc, 100), ""
	new(Collector).Describe(descs)
	for len(descs) > 0 {
		described += (<-descs).String()
	}
	used := regexp.MustCompile(`\b(poolmgr_\w+?)(_bucket|_count|_sum)?\b`).FindAllStringSubmatch(string(rules), -1)
	if len(used) == 0 {
		t.Fatal("the rules name no metric")
	}
	for _, name := range used {
		if !strings.Contains(described, `"`+name[1]+`"`) {
			t.Errorf("there is no metric %s", name[1])
		}
	}
}
