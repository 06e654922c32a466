//go:build unix

package e2e_test

import (
	"bufio"
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr/internal/e2e"
	"github.com/poolmgr/poolmgr/internal/shard"
)

func TestSandboxReplicasKeepAQuotaAndAllSayThatASessionRanOutOfMemory(t *testing.T) {
	const quota = 2
	s := newSandboxes(t, map[string]string{"acme": fmt.Sprint(`"maxSessions": `, quota), "bolt": `"maxSessions": 1`})
	s.roll()
	most := s.census("acme")

	var callers sync.WaitGroup
	answers := make([]answer, 12)
	for i := range answers {
		callers.Go(func() { answers[i] = s.try(t.Context(), i, "acme", "POST", "/sessions", "") })
	}
	callers.Wait()
	opened := slices.DeleteFunc(answers, func(a answer) bool { return a.status == http.StatusTooManyRequests })
	if len(opened) != quota || opened[0].status != http.StatusOK || opened[1].status != http.StatusOK {
		t.Fatalf("besides 429, the answers were %+v; want %d sessions", opened, quota)
	}
	greedy, modest := "/sessions/"+opened[0].text, "/sessions/"+opened[1].text

	res, err := s.replicas[0].begin(t.Context(), "acme", "GET", modest+"/output?follow=true", "")
	must(t, err)
	defer res.Body.Close()
	s.run(1, "acme", modest, "x = 42; print('hello')", "hello")
	for lines := bufio.NewScanner(res.Body); lines.Text() != "hello"; {
		if !lines.Scan() {
			t.Fatalf("following the output: %s, %v", res.Status, lines.Err())
		}
	}

	began := time.Now()
	deaths := []answer{s.send(0, "acme", "POST", greedy, "food = b'x' * (1 << 30)", http.StatusGone)}
	t.Logf("the run that used too much memory was answered after %v", time.Since(began))
	for i := range s.replicas {
		deaths = append(deaths, s.send(i, "acme", "POST", greedy, "pass", http.StatusGone))
		s.send(i, "bolt", "POST", modest, "x = 0", http.StatusGone)
		s.end(i, "bolt", modest)
		s.run(i, "acme", modest, "print(x)", "42")
		for tenant, want := range map[string]string{"acme": opened[1].text, "bolt": ""} {
			if got := s.send(i, tenant, "GET", "/sessions", "", http.StatusOK).text; got != want {
				t.Errorf("replica %d lists %q for %s, want %q", i, got, tenant, want)
			}
		}
	}
	if slices.ContainsFunc(deaths, func(a answer) bool { return a.end != "out-of-memory" }) {
		t.Errorf("that run and then each replica said %+v, want out-of-memory", deaths)
	}

	s.end(1, "acme", s.open(2, "acme")) // in the dead one's place
	s.end(2, "acme", modest)
	if got := most(); got != quota {
		t.Errorf("the tenant had up to %d pods, want %d", got, quota)
	}
}

func TestSlowAFloodFromOneTenantDoesNotHoldUpAnother(t *testing.T) {
	const maxPods, waiting = 4, 60
	quiet := "quiet" // it must have the same home, or the two would not draw on the same pods
	for i := 0; shard.Of(quiet) != shard.Of("flood"); i++ {
		quiet = fmt.Sprint("quiet-", i)
	}
	s := newSandboxes(t, map[string]string{"flood": fmt.Sprint(`"maxSessions": 100, "maxWaiting": `, waiting), quiet: `"maxSessions": 3`}, fmt.Sprint("-max-pods=", maxPods))
	s.roll()

	var (
		callers         sync.WaitGroup
		served, refused atomic.Int64
	)
	ctx, cancel := context.WithCancel(t.Context())
	defer callers.Wait()
	defer cancel()
	for i := range waiting + 20 {
		callers.Go(func() {
			for range 20 {
				switch a := s.try(ctx, i, "flood", "POST", "/sessions", ""); {
				case a.status == http.StatusOK:
					served.Add(1)
					s.end(i, "flood", "/sessions/"+a.text)
				case a.status == http.StatusTooManyRequests:
					refused.Add(1)
					return
				case a.status != http.StatusGatewayTimeout && ctx.Err() == nil:
					t.Errorf("the flood got %+v", a)
				}
			}
		})
	}
	e2e.Wait(t, "the flood to fill its queue and be served", func() bool { return refused.Load() > 0 && served.Load() >= maxPods })

	for i := range s.replicas {
		before, began := served.Load(), time.Now()
		session := s.open(i, quiet)
		overtaken := served.Load() - before
		t.Logf("through replica %d a session opened in %v, and %d of the flood's meanwhile", i, time.Since(began), overtaken)
		if overtaken > 2*maxPods { // two starts of every pod; in order of arrival it would be all that wait
			t.Errorf("want at most %d", 2*maxPods)
		}
		s.end(i, quiet, session)
	}
}

func TestSlowATenantKeepsItsSessionsAndItsQuotaThroughARollingRestart(t *testing.T) {
	const kept, quota = 2, 4
	s := newSandboxes(t, map[string]string{"acme": fmt.Sprint(`"wait": true, "maxSessions": `, quota)})
	s.roll()
	most := s.census("acme")

	var (
		callers      sync.WaitGroup
		runs, opened atomic.Int64
	)
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
	defer callers.Wait()
	defer cancel()
	for i := range kept {
		session := s.open(i, "acme")
		s.run(i, "acme", session, "n = 0", "")
		callers.Go(func() {
			defer s.end(i, "acme", session)
			for n, last := 1, false; !last && !t.Failed(); n++ {
				last = ctx.Err() != nil // one run begins after the restart
				s.run(n, "acme", session, "import time; time.sleep(0.05); n += 1; print(n)", fmt.Sprint(n))
				runs.Add(1)
			}
		})
	}
	full := make(chan struct{})
	for i := range quota { // twice as many as there is room for
		callers.Go(func() {
			for n := i; ctx.Err() == nil && !t.Failed(); n++ {
				session := s.open(n, "acme")
				opened.Add(1)
				select {
				case <-full:
				case <-ctx.Done():
				}
				s.run(n+1, "acme", session, "import time; time.sleep(0.5)", "")
				s.end(n+2, "acme", session)
			}
		})
	}
	e2e.Wait(t, "the quota to be used up", func() bool { return opened.Load() >= quota-kept })
	close(full)
	began := time.Now()
	s.roll()
	cancel()
	callers.Wait()
	t.Logf("the restart took %v, with %d runs in the kept sessions, and %d others opened and ended", time.Since(began), runs.Load(), opened.Load())
	if got := most(); got != quota {
		t.Errorf("the tenant had up to %d pods, want %d", got, quota)
	}
}

func TestSlowARollBackGivesNoTenantsPodToAnybodyAndLeavesNone(t *testing.T) {
	const timeout = "-run-timeout=10s"
	s := newSandboxes(t, map[string]string{"acme": `"maxSessions": 1`, "bolt": `"maxSessions": 1`}, timeout)
	first := s.buildFirstRelease()

	// A session with no tenant shows that the first release adopts what it may.
	must(t, s.replace(0, s.program, append(slices.Clone(s.flags), "-keys=")...))
	control := s.open(0, "")
	s.run(0, "", control, "x = 42", "")
	s.roll()
	var sessions []string
	for i, tenant := range []string{"acme", "bolt"} {
		sessions = append(sessions, s.open(i, tenant))
		s.run(i, tenant, sessions[i], "x = 'secret'", "")
	}
	if pods := living(s.ns, "poolmgr.dev/tenant"); len(pods) != len(sessions) {
		t.Fatalf("the tenants have the pods %v, want %d", pods, len(sessions))
	}

	pry := func(i int) {
		for _, session := range sessions {
			if a := s.try(t.Context(), i, "", "POST", session, "print(x)"); a.status != http.StatusNotFound && a.status != http.StatusServiceUnavailable {
				t.Fatalf("the first release answered %+v for a tenant's session", a)
			}
		}
	}
	for i := range s.replicas {
		if err := s.replace(i, first, timeout); (err != nil) != (i == len(s.replicas)-1) {
			t.Errorf("replica %d exited with %v; only the last should report sessions that nobody adopted", i, err)
		}
		pry(i)
	}
	began := time.Now()
	for i := range s.replicas { // nor is a tenant's pod taken for a warm one
		if a := s.send(i, "", "POST", fmt.Sprintf("/sessions/new-%d?open", i), "print(x)", http.StatusUnprocessableEntity); !strings.Contains(a.text, "NameError") {
			t.Errorf("a new session answered %+v", a)
		}
	}
	adopted := false
	e2e.Wait(t, "the session with no tenant to be adopted, and the tenants' pods to go", func() bool {
		for i := range s.replicas {
			pry(i)
			adopted = adopted || s.try(t.Context(), i, "", "POST", control, "print(x)").text == "42"
		}
		return adopted && len(s.ns.Pods("poolmgr.dev/tenant")) == 0
	})
	t.Logf("the tenants' pods had gone %v after the roll back", time.Since(began))
}
