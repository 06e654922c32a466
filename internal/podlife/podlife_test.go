package podlife

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/seeded"
)

func legal(from, to State) (ok bool) {
	defer func() { ok = recover() == nil }()
	(&Life{state: from}).Move(to, 1)
	return
}

func TestNoPodReturnsToThePoolOrServesAgain(t *testing.T) {
	for from := range Gone + 1 {
		if got, want := legal(from, Gone), from != Unborn && from != Gone; got != want || from.String() == "" {
			t.Errorf("%q: that it can go is %v", from, got)
		}
		for to := range Gone + 1 {
			unblocked, takenBack := from == Blocked && to == Starting, (from == Offering || from == Offered) && to == Draining
			if legal(from, to) && to <= from && !unblocked && !takenBack {
				t.Errorf("a pod can go back from %v to %v", from, to)
			}
			if legal(from, to) && (from == Specializing || from == Serving) && (to == Deleting || to == Offering) {
				t.Errorf("a pod can go from %v to %v without draining", from, to)
			}
		}
	}
}

func TestAReportLeadsToALegalState(t *testing.T) {
	for from := Adopting; from <= Gone; from++ {
		for phase := range backend.Deleting + 1 {
			for _, address := range []string{"", "address"} {
				report := backend.Status{Phase: phase, Pod: backend.Pod{Address: address}}
				to, inUse, works := After(from, report), from > Adopting && from < Draining, phase == backend.Ready && address != ""
				var ok bool
				switch {
				case !inUse:
					ok = to == from
				case phase == backend.Failed || phase == backend.Deleting || from == Warm && !works:
					ok = to == Draining
				case from.Generic():
					ok = (to == from || legal(from, to)) && (to == Warm) == works && (to == Blocked) == (phase == backend.Blocked)
				default:
					ok = to == from
				}
				if !ok || Ready(report) != works {
					t.Errorf("%v at %q takes a pod from %v to %v", phase, address, from, to)
				}
			}
		}
	}
}

func TestCountsAndTimesFollowAnyLives(t *testing.T) {
	seeded.Run(t, 30, func(t *testing.T, random *rand.Rand) {
		var counts Counts
		var lives [20]Life
		born := map[int]time.Duration{}
		for now := time.Duration(1); now < 200; now++ {
			i := random.IntN(len(lives))
			if from := lives[i].State(); from != Gone {
				to := seeded.Pick(random, table[from].next...)
				lives[i].Move(to, now)
				if counts.Move(from, to); born[i] == 0 {
					born[i] = now
				}
				if l := &lives[i]; l.State() != to || l.Born() != born[i] || l.Since() != now {
					t.Fatalf("after a move to %v at %v: %+v", to, now, l)
				}
			}
			total, generic := 0, 0
			for _, l := range lives {
				if l.State() != Unborn && l.State() != Gone {
					total++
				}
				if l.State().Generic() {
					generic++
				}
			}
			if counts.Total() != total || counts.In(Starting, Warm) != generic {
				t.Fatalf("got %v, want %d pods, %d of them generic", counts, total, generic)
			}
		}
	})
}
