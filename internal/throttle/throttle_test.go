package throttle

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
)

var epoch = time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)

func TestASteadyFailureIsAllowedLessAndLessAndThenOnceAMinute(t *testing.T) {
	var throttle Throttle
	var allowed []int
	for second := range 300 {
		if count, ok := throttle.Allow("key", epoch.Add(time.Duration(second)*time.Second)); ok {
			allowed = append(allowed, count)
		}
	}
	want := []int{1, 2, 3, 4, 5, 6, 7, 8, 16, 32, 64, 124, 128, 188, 248, 256}
	if diff := cmp.Diff(want, allowed); diff != "" {
		t.Errorf("allowed counts (-want +got):\n%s", diff)
	}
}

func TestAFloodOfKeysPushesOutOnlyTheLeastRecent(t *testing.T) {
	var throttle Throttle
	const flood = 5000
	for i := range flood {
		throttle.Allow(strconv.Itoa(i), epoch)
		if count, _ := throttle.Allow("steady", epoch); count != i+1 {
			t.Fatalf("the steady key's count is %d; want %d", count, i+1)
		}
	}
	if count, _ := throttle.Allow(strconv.Itoa(flood-1023), epoch); count != 2 {
		t.Errorf("the 1024th most recent key's count is %d; want 2", count)
	}
	if count, _ := throttle.Allow(strconv.Itoa(flood-1024), epoch); count != 1 {
		t.Errorf("the 1025th most recent key's count is %d; want 1", count)
	}
}

// The rules are checked against each key's whole history. To replay a seed, run its subtest.
func TestEveryAnswerFollowsFromTheKeysOwnHistory(t *testing.T) {
	for seed := range uint64(100) {
		t.Run(fmt.Sprint("seed", seed), func(t *testing.T) {
			random := rand.New(rand.NewPCG(seed, 0))
			keys, pace, pauses := 1+random.IntN(5), 1+random.IntN(20), 20+random.IntN(500)
			var throttle Throttle
			seen, allowed := map[string][]time.Time{}, map[string]time.Time{}
			now := epoch
			for step := range 1000 {
				// Whole seconds, so that gaps of exactly a minute are common.
				gap := random.IntN(pace)
				if random.IntN(pauses) == 0 {
					gap = 59 + random.IntN(3)
				}
				now = now.Add(time.Duration(gap) * time.Second)
				key := strconv.Itoa(random.IntN(keys))
				seen[key] = append(seen[key], now)

				wantCount := lastSpell(seen[key])
				wantOK := wantCount <= 8 || slices.Contains([]int{16, 32, 64, 128, 256, 512}, wantCount) ||
					now.Sub(allowed[key]) >= time.Minute
				if count, ok := throttle.Allow(key, now); count != wantCount || ok != wantOK {
					t.Fatalf("step %d: Allow(%q, %v) = %d, %t; want %d, %t", step, key, now.Sub(epoch), count, ok, wantCount, wantOK)
				}
				if wantOK {
					allowed[key] = now
				}
			}
		})
	}
}

// lastSpell counts the times since the latest gap of a minute or more.
func lastSpell(times []time.Time) int {
	first := len(times) - 1
	for first > 0 && times[first].Sub(times[first-1]) < time.Minute {
		first--
	}
	return len(times) - first
}
