package main

import (
	"io"
	"slices"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr/internal/format"
)

func TestTheLedgerExcusesOnlyWhatAFaultAccountsFor(t *testing.T) {
	at := func(second int) time.Time { return time.Unix(int64(1000+second), 0) }
	call := func(start, end, status int) request {
		return request{router: "a", function: "f", start: at(start), end: at(end), status: status, report: report{Code: "f"}}
	}
	viaB := func(r request) request { r.router = "b"; return r }
	deleted := func(function string) fault { return fault{podForced, "", function, at(10), at(10)} }
	silent := func(function string) fault { return fault{nodeSilent, "", function, at(10), at(10)} }
	killed := func(router string) fault { return fault{routerKilled, router, "", at(10), at(10)} }
	outage := fault{kind: noPods, from: at(10), to: at(20)}
	served := call(1, 2, 200)

	for _, c := range []struct {
		name     string
		faults   []fault
		requests []request
		passes   bool
	}{
		{"a right answer", nil, []request{served}, true},
		{"another function's answer", []fault{outage}, []request{{function: "f", status: 200, report: report{Code: "g"}}}, false},
		{"no answer at all", nil, nil, false},
		{"a failure with no fault", nil, []request{served, call(9, 11, 502)}, false},

		{"in flight on a deleted pod", []fault{deleted("f")}, []request{served, call(9, 11, 502)}, true},
		{"one from each router on a deleted pod", []fault{deleted("f")}, []request{served, call(9, 11, 502), viaB(call(9, 11, 502))}, true},
		{"a second failure for one pod", []fault{deleted("f")}, []request{served, call(9, 10, 502), call(10, 11, 502)}, false},
		{"over before the deletion", []fault{deleted("f")}, []request{served, call(8, 9, 502)}, false},
		{"begun well after the deletion", []fault{deleted("f")}, []request{served, call(12, 13, 502)}, false},
		{"left to time out on a deleted pod", []fault{deleted("f")}, []request{served, call(9, 24, 504)}, false},
		{"a first call on a reserved pod", []fault{deleted(format.ReservedFunction)}, []request{call(9, 11, 502), call(12, 13, 200)}, true},
		{"a warm function beside a reserved pod", []fault{deleted(format.ReservedFunction)}, []request{served, call(9, 11, 502)}, false},
		{"some other pod", []fault{deleted("g"), deleted("")}, []request{served, call(9, 11, 502)}, false},

		{"in flight on a silent node", []fault{silent("f")}, []request{served, call(9, 14, 502), call(19, 21, 502)}, true},
		{"over before the silence", []fault{silent("f")}, []request{served, call(8, 9, 502)}, false},
		{"begun 10 s into the silence", []fault{silent("f")}, []request{served, call(20, 21, 502)}, false},
		{"left to time out on a silent node", []fault{silent("f")}, []request{served, call(9, 39, 504)}, false},
		{"dropped by the router in the silence", []fault{silent("f")}, []request{served, call(9, 14, 0)}, false},
		{"no pod on the silent node", []fault{silent("g"), silent("")}, []request{served, call(9, 14, 502)}, false},

		{"in flight on a killed router", []fault{killed("a")}, []request{served, call(9, 11, 0)}, true},
		{"the other router", []fault{killed("b")}, []request{served, call(9, 11, 0)}, false},
		{"an error status from a killed router", []fault{killed("a")}, []request{served, call(9, 11, 502)}, false},

		{"a first call in an outage", []fault{outage}, []request{call(11, 12, 503), call(21, 22, 200)}, true},
		{"a first call as an outage ends", []fault{outage}, []request{call(21, 22, 503), call(23, 24, 200)}, true},
		{"a first call after an outage", []fault{outage}, []request{call(23, 24, 503), call(25, 26, 200)}, false},
		{"a warm function in an outage", []fault{outage}, []request{served, call(11, 12, 503)}, false},
		{"its pod deleted in an outage", []fault{outage, deleted("f")}, []request{served, call(12, 13, 503)}, true},
		{"warm again in an outage", []fault{outage, deleted("f")}, []request{call(12, 13, 200), call(14, 15, 503)}, false},
	} {
		l := newLedger()
		l.faults = c.faults
		for _, r := range c.requests {
			l.addRequest(r)
		}
		if err := l.audit(io.Discard); (err == nil) != c.passes {
			t.Errorf("%s: audit returned %v", c.name, err)
		}
	}
}

func TestAnswersShowABrokenLimitAndALostSession(t *testing.T) {
	on := func(function, pod string, start, end int64) request {
		began, ended := time.Unix(start, 0), time.Unix(end, 0)
		return request{function: function, status: 200, start: began, end: ended, report: report{function, pod, began, ended}}
	}
	for _, c := range []struct {
		name     string
		requests []request
		passes   bool
	}{
		{"in turn", []request{on("a.capped", "p", 1, 3), on("a.capped", "q", 2, 4), on("a.capped", "p", 3, 5)}, true},
		{"at once", []request{on("a.capped", "p", 1, 3), on("a.capped", "p", 2, 4)}, false},
		{"two tenants' sessions", []request{on("a.session", "p", 1, 2), on("b.session", "q", 3, 4), on("a.session", "p", 5, 6)}, true},
		{"a session whose pod was removed", []request{on("a.session", "doomed", 1, 2), on("a.session", "q", 3, 4)}, true},
		{"a session that lost its pod", []request{on("a.session", "p", 1, 2), on("a.session", "q", 3, 4)}, false},
		{"a session with two pods", []request{on("a.session", "doomed", 1, 2), on("a.session", "q", 3, 4), on("a.session", "doomed", 5, 6)}, false},
	} {
		if got := checkAnswers(c.requests, map[string]bool{"doomed": true}); (got == nil) != c.passes {
			t.Errorf("%s: got %v", c.name, got)
		}
	}
}

func TestGrowthFailsARunAndOneSpikeDoesNot(t *testing.T) {
	samples := slices.Repeat([]vitals{{1000, 100}}, 12)
	if samples[11].HeapBytes = 5000; checkFlat(io.Discard, samples) != nil {
		t.Error("a spike failed it")
	}
	if samples[9].Goroutines, samples[10].Goroutines = 130, 130; checkFlat(io.Discard, samples) == nil {
		t.Error("growth passed")
	}
}
