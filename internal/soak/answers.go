package main

import (
	"fmt"
	"net/http"
	"slices"
	"time"
)

// A report is the answer of the tiny runtime.
type report struct {
	Code, Pod    string
	Began, Ended time.Time
}

// checkAnswers returns what the served requests show to be wrong. Doomed are the pods that the soak removed.
func checkAnswers(requests []request, doomed map[string]bool) (violations []error) {
	requests = slices.DeleteFunc(requests, func(r request) bool { return r.status != http.StatusOK })
	slices.SortFunc(requests, func(a, b request) int { return a.report.Began.Compare(b.report.Began) })
	wrong := func(r request, what string) { violations = append(violations, fmt.Errorf("%s: %v", what, r)) }
	latest, sessions := map[string]request{}, map[string]request{} // the latest on each pod, and the first on each session's present one
	for _, r := range requests {
		name, pod := functionAt(r.function).Name, r.report.Pod
		before, known := latest[pod]
		session, open := sessions[r.function]
		switch latest[pod] = r; {
		case r.report.Code != r.function:
			wrong(r, "another function's answer")
		case name == cappedName && r.report.Began.Before(before.report.Ended):
			wrong(r, "two requests at once on one pod")
		case name != sessionName, pod == session.report.Pod:
		case known && r.start.After(session.end):
			wrong(r, "a session's old pod answered after its new one")
		case !known:
			if sessions[r.function] = r; open && !doomed[session.report.Pod] {
				wrong(r, "a session lost pod "+session.report.Pod+" without cause")
			}
		}
	}
	return violations
}
