package main

import (
	"io"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/poolmgr/poolmgr/internal/seeded"
	"github.com/poolmgr/poolmgr/internal/trace"
)

// againstFixed replays a trace with a fixed timeout, and with that as the budget.
func againstFixed(t *testing.T, timeout string, args ...string) (fixed, budgeted *result) {
	opts, err := parse(append(args, "-fixed="+timeout, "-budget="+timeout), io.Discard)
	if err != nil {
		t.Fatal(err)
	}
	tr, err := trace.Read(opts.folder, 0)
	if err == nil {
		fixed, err = replay(t, tr, opts.policies[0], opts, io.Discard)
	}
	if err == nil {
		budgeted, err = replay(t, tr, opts.policies[2], opts, io.Discard)
	}
	if err != nil {
		t.Fatal(err)
	}
	return fixed, budgeted
}

// randomFunction has seven kinds. Some teach the policy a rhythm and then break it.
func randomFunction(random *rand.Rand, kind, minutes int) func(int) int {
	period, shift, change := 2+random.IntN(60), random.IntN(60), random.IntN(minutes)
	return func(minute int) int {
		tick := (minute+shift)%period == 0
		if []bool{
			tick,
			random.IntN(period) == 0,
			minute == change,            // called once
			tick && minute < change,     // stops
			tick && random.IntN(2) == 0, // skips
			tick && minute < change || minute >= change && minute%(period/2+1) == 0, // speeds up
			(minute+shift)%(2*period) < 5,                                           // in bursts
		}[kind] {
			return 1 + random.IntN(2)
		}
		return 0
	}
}

func TestABudgetIsNeverExceededOnGeneratedTraces(t *testing.T) {
	seeded.Run(t, 20, func(t *testing.T, random *rand.Rand) {
		minutes, kinds := 60+random.IntN(240), random.Perm(7)[:1+random.IntN(3)]
		functions := []func(int) int{every(minutes, 1)}
		for i := range random.IntN(30) {
			functions = append(functions, randomFunction(random, kinds[i%len(kinds)], minutes))
		}
		timeout, start := seeded.Pick(random, "3m", "10m", "10m", "30m"), seeded.Pick(random, "0s", "2s", "2s", "20s")
		fixed, budgeted := againstFixed(t, timeout, writeTrace(t, minutes, functions...), "-start="+start)
		t.Logf("%d functions of kinds %v, %d minutes, budget %s, start %v: %.4f of the pod-minutes, %d cold starts against %d",
			len(functions), kinds, minutes, timeout, start, budgeted.PodMinutes/fixed.PodMinutes, budgeted.ColdStarts, fixed.ColdStarts)
		var over float64
		for i, f := range budgeted.Functions {
			over += f.PodMinutes - fixed.Functions[i].PodMinutes
		}
		// Warm pods are outside the budget, and the moment at which a pool shrinks can differ by seconds.
		if all := budgeted.PodMinutes - fixed.PodMinutes; over > 0 || all > 0.25 {
			t.Errorf("got %.3f more pod-minutes than the fixed timeout for functions, and %.3f with warm pods", over, all)
		}
	})
}

func TestWhatTimersSaveBuysOtherFunctionsWarmStarts(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	sometimes := func(int) int { return 1 - min(random.IntN(15), 1) }
	functions := slices.Repeat([]func(int) int{sometimes, every(5, 1), every(10, 1)}, 3)
	fixed, budgeted := againstFixed(t, "10m", writeTrace(t, 480, functions...))
	if 3*budgeted.ColdStarts > fixed.ColdStarts || budgeted.PodMinutes > fixed.PodMinutes {
		t.Errorf("with the budget: %+v\nfixed: %+v", budgeted, fixed)
	}
}
