package main

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/poolmgr/poolmgr/internal/format"
)

// A request is one call and its outcome.
type request struct {
	router, function string
	start, end       time.Time
	status           int    // zero if no whole response came
	answer           string // the body, or the error
	report           report // if it was served
}

func (r request) String() string {
	return fmt.Sprintf("%s %s/%s took %v: %d %q", r.start.Format("15:04:05.000"), r.router, r.function,
		r.end.Sub(r.start).Round(time.Millisecond), r.status, r.answer)
}

// A faultKind is named for the failures that it accounts for.
type faultKind string

const (
	podForced    faultKind = "in flight on a pod that was deleted with no grace"
	nodeSilent   faultKind = "in flight on a node that was cut off or lost"
	routerKilled faultKind = "in flight on a killed router"
	noPods       faultKind = "a cold start while no pod could be had"
)

// A fault is something that the soak did and that may fail requests, which a drain, a graceful
// delete and a rolling update may not. It took effect between from and to.
type fault struct {
	kind             faultKind
	router, function string // which router, or whose pod
	from, to         time.Time
}

const (
	// noticeTime is how long after its deletion a pod may still be sent a request.
	noticeTime = time.Second
	// detectTime is how long after its node fell silent a pod may still be sent a request. That
	// must end within as long again, which is well before it would time out.
	detectTime = 10 * time.Second
	// recoveryTime is how long a router may take to try its Services again, once Services work.
	recoveryTime = 3 * time.Second
)

// A ledger records requests and faults, and afterwards matches each failure with its cause.
type ledger struct {
	mu       sync.Mutex
	requests map[caller][]request // each caller's are one after another
	faults   []fault
	doomed   map[string]bool // the pods that the soak has deleted, evicted or powered off
}

func newLedger() *ledger { return &ledger{requests: map[caller][]request{}, doomed: map[string]bool{}} }

type caller struct{ router, function string }

func (l *ledger) addRequest(r request) {
	l.mu.Lock()
	defer l.mu.Unlock()
	c := caller{r.router, r.function}
	l.requests[c] = append(l.requests[c], r)
}

func (l *ledger) addFault(f fault) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.faults = append(l.faults, f)
}

func (l *ledger) doom(pods ...corev1.Pod) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, pod := range pods {
		l.doomed[pod.Name] = true
	}
}

func (l *ledger) servedSince(router, function string, t time.Time) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return lastServed(l.requests[caller{router, function}]).After(t)
}

// lastServed returns when the last request that succeeded began, or the zero time.
func lastServed(requests []request) time.Time {
	for _, r := range slices.Backward(requests) {
		if r.status == http.StatusOK {
			return r.start
		}
	}
	return time.Time{}
}

// audit prints a summary and returns the violations.
func (l *ledger) audit(summary io.Writer) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	violations := checkAnswers(slices.Concat(slices.Collect(maps.Values(l.requests))...), l.doomed)
	served, excused := 0, map[faultKind]int{}
	for _, requests := range l.requests {
		spent := map[int]bool{} // the faults that have had this caller's request in flight
		for n, r := range requests {
			if r.status == http.StatusOK {
				served++
			} else if i := l.cause(r, requests[:n], spent); i >= 0 {
				spent[i] = true
				excused[l.faults[i].kind]++
			} else {
				violations = append(violations, fmt.Errorf("failed without cause: %v", r))
			}
		}
	}
	if served == 0 {
		violations = append(violations, errors.New("no request was served"))
	}
	fmt.Fprintf(summary, "%8d served\n", served)
	for _, kind := range []faultKind{podForced, nodeSilent, routerKilled, noPods} {
		fmt.Fprintf(summary, "%8d failed: %s\n", excused[kind], kind)
	}
	fmt.Fprintf(summary, "%8d violations\n", len(violations))
	slices.SortFunc(violations, func(a, b error) int { return strings.Compare(a.Error(), b.Error()) })
	return errors.Join(violations[:min(len(violations), 30)]...)
}

// cause returns the index of the fault that accounts for a failed request, or -1.
func (l *ledger) cause(r request, earlier []request, spent map[int]bool) int {
	for i, f := range l.faults {
		if r.end.Before(f.from) {
			continue
		}
		var ok bool
		switch f.kind {
		case podForced:
			ok = l.hit(f, r, earlier) && !spent[i] && r.status == http.StatusBadGateway && r.start.Before(f.to.Add(noticeTime))
		case nodeSilent:
			ok = l.hit(f, r, earlier) && r.status >= http.StatusBadGateway &&
				r.start.Before(f.to.Add(detectTime)) && r.end.Before(f.to.Add(2*detectTime))
		case routerKilled:
			// The router was out of service from then on, so this is the caller's last request.
			ok = f.router == r.router && !spent[i] && r.status == 0
		case noPods:
			ok = (r.status == http.StatusServiceUnavailable || r.status == http.StatusGatewayTimeout) &&
				r.start.Before(f.to.Add(recoveryTime)) && l.cold(r, earlier)
		}
		if ok {
			return i
		}
	}
	return -1
}

// cold reports whether the function had no pod: the router had never served it, or had not since
// its pod was deleted with no grace.
func (l *ledger) cold(r request, earlier []request) bool {
	served := lastServed(earlier)
	return served.IsZero() || slices.ContainsFunc(l.faults, func(f fault) bool {
		return f.kind == podForced && f.function == r.function && f.from.Before(r.end) && served.Before(f.to.Add(noticeTime))
	})
}

// hit reports whether a fault's pod may have had the request. One that was stored as reserved may have had any cold start.
func (l *ledger) hit(f fault, r request, earlier []request) bool {
	return f.function == r.function || f.function == format.ReservedFunction && l.cold(r, earlier)
}
