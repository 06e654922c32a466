// Package backendtest checks a backend against the contract in package backend.
//
// The suite runs in real time and waits for events, not for fixed times. Each test has a scope of
// its own, runs at most two pods at once, and removes what it made, so it can share a cluster.
//
// A backend that is also a [backend.Replicated] is checked against that too. Those tests leave
// their tables behind, in scopes whose names begin with "scope-", since no method deletes one.
// One that has [backend.Nodes] is checked against that, but the suite cannot make a node fall silent.
// So is a [backend.Labeler] and a [backend.OutputReader].
//
// It cannot see whether Watch leaves a goroutine, whether fingerprints hold across processes and
// releases, or whether what was made for a pod goes with it. Test those beside the backend.
package backendtest

import (
	"slices"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr/backend"
)

// Config says what to test.
type Config struct {
	// Backend is the backend under test. It is required.
	Backend backend.Backend
	// Template makes a pod that turns Ready and keeps running. The suite sends it no request.
	Template any
	// OtherTemplate is a good template that makes a different pod. It is never started.
	// Nil leaves out the check that fingerprints differ.
	OtherTemplate any
	// BadTemplate is a template that Fingerprint must refuse. Nil leaves that check out.
	BadTemplate any
	// Crash ends the runtime of a Ready pod behind the backend's back. Nil skips the test of Failed.
	Crash func(backend.Pod)
	// CrashCause is the cause that a pod has after Crash. If it is set, an evicted pod must have the
	// cause Disrupted too. Leave it zero for a backend that tells no causes.
	CrashCause backend.Cause
	// Print has the runtime of a Ready pod print the text. Nil leaves out the checks of what a
	// [backend.OutputReader] returns.
	Print func(pod backend.Pod, text string)
	// Labels returns what a [backend.Labeler] has stored for the named pod. Nil leaves out the checks of that.
	Labels func(pod string) backend.Labels
	// Evict deletes a Ready pod behind the backend's back, as a node's drain does, once it has made
	// the pod one that the backend can hold. Nil skips the test of [backend.Nodes]'s Hold.
	Evict func(backend.Pod)
	// Timeout bounds each call and each wait for an event. The default is one minute.
	Timeout time.Duration
}

// Run runs the suite as subtests of t, one after another.
func Run(t *testing.T, cfg Config) {
	t.Helper()
	if cfg.Backend == nil {
		t.Fatal("backendtest: Config.Backend is nil")
	}
	all := checks
	if _, ok := cfg.Backend.(backend.Replicated); ok {
		all = slices.Concat(checks, replicatedChecks)
	}
	if _, ok := cfg.Backend.(backend.Nodes); ok {
		all = slices.Concat(all, nodeChecks)
	}
	if _, ok := cfg.Backend.(backend.Labeler); ok {
		all = slices.Concat(all, labelChecks)
	}
	if _, ok := cfg.Backend.(backend.OutputReader); ok {
		all = slices.Concat(all, outputChecks)
	}
	for _, c := range all {
		t.Run(c.name, func(t *testing.T) { c.run(newSuite(t, cfg)) })
	}
}

type check struct {
	name string
	run  func(*suite)
}

var checks = []check{
	{"a fingerprint identifies a template", checkFingerprint},
	{"a pod starts and is reported and goes", checkPodLife},
	{"a repeated create does nothing", checkRepeatedCreate},
	{"a pod can be deleted while it starts", checkEarlyDelete},
	{"a write to a pod obeys its condition", checkConditions},
	{"one of several racing updates wins", checkRacingUpdates},
	{"an adoption and a delete never both win", checkAdoptionAgainstDelete},
	{"a crashed pod is failed", checkCrash},
	{"a heartbeat is created and renewed and deleted", checkHeartbeatLife},
	{"a dead heartbeat stays dead", checkMarkDead},
	{"a renewal and a marking never both win", checkRenewalAgainstMarking},
	{"a heartbeat outlasts the pods that it owns", checkOwnership},
	{"a watch starts with what exists", checkSync},
	{"a watch never goes back", checkOrder},
	{"a busy watcher blocks no call", checkBusyWatcher},
	{"every call returns when its context ends", checkContexts},
	{"awkward values are stored exactly", checkAwkwardValues},
	{"scopes are apart", checkScopes},
}
