package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/poolmgr/poolmgr/internal/trace"
)

// TestMain lets a test run the real main, with its own start of package testing.
func TestMain(m *testing.M) {
	if os.Getenv("POOLMGR_REPLAY_MAIN") != "" {
		main()
	}
	os.Exit(m.Run())
}

// writeTrace makes a trace of functions f0, f1 and so on, whose calls take a second. Each is
// given as its count for a minute.
func writeTrace(t *testing.T, minutes int, functions ...func(minute int) int) string {
	invocations, durations := []byte("HashFunction"), []byte("HashFunction,Average")
	for minute := range minutes {
		invocations = fmt.Append(invocations, ",", minute+1)
	}
	for i, count := range functions {
		invocations, durations = fmt.Append(invocations, "\nf", i), fmt.Appendf(durations, "\nf%d,1000", i)
		for minute := range minutes {
			invocations = fmt.Append(invocations, ",", count(minute))
		}
	}
	dir := t.TempDir()
	for name, data := range map[string][]byte{"invocations.csv": invocations, "durations.csv": durations} {
		if err := os.WriteFile(filepath.Join(dir, name), data, 0o600); err != nil {
			t.Fatal(err)
		}
	}
	return dir
}

func every(period, calls int) func(int) int {
	return func(minute int) int {
		if minute%period == 0 {
			return calls
		}
		return 0
	}
}

func replayJSON(t *testing.T, args ...string) (results map[string]result) {
	t.Helper()
	var stdout, stderr bytes.Buffer
	if status := run(t, append(args, "-json"), &stdout, &stderr); status != 0 {
		t.Fatalf("status %d: %s", status, &stderr)
	}
	if err := json.Unmarshal(stdout.Bytes(), &results); err != nil {
		t.Fatal(err)
	}
	return results
}

func TestTheProgramPrintsOnlyJSONOnStdoutAndProgressOnStderr(t *testing.T) {
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	var stderr bytes.Buffer
	cmd := exec.Command(self, "-json", writeTrace(t, 20, every(5, 1)))
	cmd.Dir, cmd.Stderr = t.TempDir(), &stderr
	cmd.Env = append(os.Environ(), "POOLMGR_REPLAY_MAIN=1", "PATH=")
	stdout, err := cmd.Output()
	if err != nil {
		t.Fatalf("%v: %s", err, &stderr)
	}
	var got map[string]map[string]any
	if err := json.Unmarshal(stdout, &got); err != nil {
		t.Fatalf("%v in %s", err, stdout)
	}
	for policy, want := range map[string]float64{"fixed-3m": 4, "fixed-10m": 1, "adaptive": 1, "adaptive-10m": 1} {
		if r := got[policy]; r["cold_starts"] != want || r["specializations"] == nil || r["pod_minutes"] == nil {
			t.Errorf("%s: got %v, want %v cold starts", policy, r, want)
		}
	}
	if !strings.Contains(stderr.String(), "adaptive: 10% 20%") {
		t.Errorf("no progress in %q", &stderr)
	}
}

func TestPodMinutesAreExactAndIncludeWarmPods(t *testing.T) {
	dir := writeTrace(t, 60, every(60, 1))
	tr, err := trace.Read(dir, 0)
	if err != nil {
		t.Fatal(err)
	}
	var called float64
	for at := range tr.Functions[0].Arrivals(1) {
		called = at.Minutes()
	}
	r := replayJSON(t, dir, "-fixed=2h", "-min-warm=2", "-max-warm=2")["fixed-2h"]
	// The refill after the claim may be put off for a moment.
	if own := 60 - called; math.Abs(r.Functions[0].PodMinutes-own) > 0.001 || math.Abs(r.PodMinutes-(120+own)) > 0.01 {
		t.Errorf("got %+v, want %.3f for the function and 120 more for the pool", r, own)
	}
}

func TestSizingFlagsShowInTheFigures(t *testing.T) {
	dir := writeTrace(t, 30, every(15, 1), every(15, 1))
	figures := func(args ...string) []int64 {
		r := replayJSON(t, append(args, dir)...)["fixed-10m"]
		return []int64{int64(len(r.Functions)), r.ColdStarts, r.EmptyPoolWaits, r.DelayedCalls, r.FailedCalls}
	}
	want := [][]int64{{2, 4, 0, 4, 0}, {2, 4, 4, 4, 0}, {1, 2, 0, 2, 0}}
	if diff := cmp.Diff(want, [][]int64{figures(), figures("-min-warm=-1", "-max-warm=-1"), figures("-functions=1")}); diff != "" {
		t.Error(diff)
	}
	busy := writeTrace(t, 2, every(1, 300))
	if r := replayJSON(t, busy, "-concurrency=1")["fixed-10m"]; r.Specializations < 5 {
		t.Errorf("five calls at once on average, one to a pod: got %d specializations", r.Specializations)
	}
}

func TestAdaptiveHalvesTheColdStartsOfAMixedLoadWithFewerPodMinutes(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	var functions []func(int) int
	for _, period := range []int{1, 5, 5, 15, 30, 60} {
		functions = append(functions, every(period, 1))
	}
	for _, mean := range []int{3, 10, 240} {
		functions = append(functions, func(int) int { return 1 - min(random.IntN(mean), 1) })
	}
	results := replayJSON(t, writeTrace(t, 480, functions...), "-fixed=10m")
	fixed, adaptive := results["fixed-10m"], results["adaptive"]
	if 2*adaptive.ColdStarts > fixed.ColdStarts || adaptive.PodMinutes > fixed.PodMinutes {
		t.Errorf("adaptive: %+v\nfixed: %+v", adaptive, fixed)
	}
	var sum int64
	for _, f := range adaptive.Functions {
		sum += f.ColdStarts
	}
	if sum != adaptive.ColdStarts {
		t.Errorf("the functions have %d cold starts, and the total is %d", sum, adaptive.ColdStarts)
	}
}

func TestTheTablesHoldTotalsAndPercentiles(t *testing.T) {
	r := &result{policy: "p", ColdStarts: 55, Specializations: 56, EmptyPoolWaits: 2, PodMinutes: 99.6, PeakPods: 7, DelayedCalls: 60, FailedCalls: 1}
	for n := range int64(10) {
		r.Functions = append(r.Functions, functionResult{Calls: 20, ColdStarts: 10 - n, PodMinutes: 4})
	}
	var got strings.Builder
	if err := writeTables(&got, []*result{r}); err != nil {
		t.Fatal(err)
	}
	want := `policy  cold starts  specializations  empty-pool waits  pod-minutes  peak pods  delayed calls  failed calls
p       55           56               2                 100          7          60             1

Per function, as median / 75th / 90th percentile:
policy  cold starts  cold starts in 100 calls  pod-minutes
p       5 / 8 / 9    25.0 / 40.0 / 45.0        4 / 4 / 4
`
	if diff := cmp.Diff(want, got.String()); diff != "" {
		t.Error(diff)
	}
}

func TestBadArgumentsNameTheCause(t *testing.T) {
	dir := writeTrace(t, 1, every(1, 1))
	for _, c := range []struct {
		args   []string
		status int
		want   string
	}{
		{nil, 2, "name one folder"},
		{[]string{dir, dir}, 2, "name one folder"},
		{[]string{"-nope", dir}, 2, "-nope"},
		{[]string{"-fixed=10", dir}, 2, `-fixed has "10"`},
		{[]string{"-budget=0", dir}, 2, `-budget has "0"`},
		{[]string{"-start=-1s", dir}, 2, "cannot be negative"},
		{[]string{"-min-warm=5", "-max-warm=2", dir}, 1, "MaxWarm"},
		{[]string{t.TempDir()}, 1, "has no invocations.csv"},
		{[]string{filepath.Join(dir, "invocations.csv")}, 1, "a trace is a folder"},
	} {
		var stdout, stderr bytes.Buffer
		if status := run(t, c.args, &stdout, &stderr); status != c.status || stdout.Len() > 0 || !strings.Contains(stderr.String(), c.want) {
			t.Errorf("%q: got status %d, %q and %q; want %d and %q", c.args, status, &stdout, &stderr, c.status, c.want)
		}
	}
}
