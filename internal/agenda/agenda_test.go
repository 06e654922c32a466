package agenda

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr/internal/seeded"
)

func TestAnAgendaMatchesAListAndAMapOfTimes(t *testing.T) {
	seeded.Run(t, 50, func(t *testing.T, random *rand.Rand) {
		var a Agenda[int]
		var dirty []int
		tasks, timers, ended, now := make([]Task[int], 12), map[int]time.Duration{}, map[int]bool{}, time.Duration(1)
		for i := range tasks {
			a.Enrol(&tasks[i], i)
		}
		soil := func(i int) {
			if !ended[i] && !slices.Contains(dirty, i) {
				dirty = append(dirty, i)
			}
		}
		earliest := func() (task int) { // subject 0 is never used, so its time is none
			for i, at := range timers {
				if task == 0 || at < timers[task] {
					task = i
				}
			}
			return task
		}
		for range 300 {
			switch i, event := 1+random.IntN(len(tasks)-1), random.IntN(50); {
			case event == 0:
				tasks[i].End()
				ended[i], dirty = true, slices.DeleteFunc(dirty, func(j int) bool { return j == i })
				delete(timers, i)
			case event < 10:
				tasks[i].MarkDirty()
				soil(i)
			case event < 25:
				at := seeded.Pick(random, 0, now+seeded.UpTo(random, time.Hour), now+seeded.UpTo(random, time.Minute))
				if tasks[i].MarkDirtyAt(at); !ended[i] && at != 0 && (timers[i] == 0 || at < timers[i]) {
					timers[i] = at
				}
			case event < 32:
				now = max(now, seeded.Pick(random, a.Deadline(), a.Deadline()-1, now+time.Minute))
				a.Ring(now)
				for i := earliest(); i != 0 && timers[i] <= now; i = earliest() {
					delete(timers, i)
					soil(i)
				}
			default:
				want := 0
				if len(dirty) > 0 {
					want, dirty = dirty[0], dirty[1:]
				}
				if got := a.Next(); got != want {
					t.Fatalf("Next is %d, want %d", got, want)
				}
			}
			if got, want := a.Deadline(), timers[earliest()]; got != want {
				t.Fatalf("the deadline is %v, want %v", got, want)
			}
		}
	})
}

func TestManyTimersRingInBatchesAndNoneIsLost(t *testing.T) {
	var a Agenda[bool]
	tasks, rung := make([]Task[bool], 1000), 0
	for i := range tasks {
		a.Enrol(&tasks[i], true)
		tasks[i].MarkDirtyAt(1)
	}
	for a.Deadline() != 0 {
		before := rung
		for a.Ring(1); a.Next(); {
			rung++
		}
		if n := rung - before; n == 0 || n > 100 {
			t.Fatalf("%d timers rang at once", n)
		}
	}
	if rung != len(tasks) {
		t.Errorf("%d of %d timers rang", rung, len(tasks))
	}
}

func TestEarliestPassesOverNone(t *testing.T) {
	got := []time.Duration{Earliest(), Earliest(0, 0), Earliest(0, 3, 2), Earliest(2, 0, 3), Earliest(3, 0)}
	if want := []time.Duration{0, 0, 2, 2, 3}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}
