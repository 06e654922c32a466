package writer

import (
	"context"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/fake"
)

// burst marks n pods of the environment "busy" at once. Its result waits, and counts the failures.
func (r rig) burst(ctx context.Context, n int) (wait func() int) {
	var marks sync.WaitGroup
	var failed atomic.Int32
	for i := range n {
		marks.Go(func() {
			if _, err := r.Mark(ctx, NewPod(nil, fmt.Sprint("marked", i), record("busy", 0)), record("busy", 1)); err != nil {
				failed.Add(1)
			}
		})
	}
	return func() int {
		marks.Wait()
		return int(failed.Load())
	}
}

// answerAfter has every call succeed after d.
func (r rig) answerAfter(d time.Duration) {
	r.fake.SetHook(func(ctx context.Context, _ fake.Call, _ func() error) error {
		select {
		case <-time.After(d):
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	})
}

func TestMarksWaitTheirTurnForAsLongAsTheLineMoves(t *testing.T) {
	for _, c := range []struct {
		each, took time.Duration
		failed     int
	}{{4 * time.Second, 40 * time.Second, 0}, {time.Hour, Timeout, 640}} {
		run(t, rand.New(rand.NewPCG(1, 1)), func(t *testing.T, r rig) {
			r.answerAfter(c.each)
			began := time.Now()
			if failed := r.burst(t.Context(), 640)(); failed != c.failed || time.Since(began) != c.took || len(r.lines) > 0 {
				t.Errorf("%+v: %d failed in %v, and %d lines are left", c, failed, time.Since(began), len(r.lines))
			}
		})
	}
}

func TestABurstOfMarksSlowsOnlyItsOwnCreatesAndUpdatesAndStopsNone(t *testing.T) {
	run(t, rand.New(rand.NewPCG(1, 1)), func(t *testing.T, r rig) {
		r.answerAfter(time.Second)
		defer r.burst(t.Context(), 3*64)() // it lasts 3 s
		r.collect(100 * time.Millisecond)
		for _, env := range []string{"busy", "other"} {
			for i := range 200 {
				r.create(fmt.Sprint(env, "c", i), env)
				r.Update(NewPod(nil, fmt.Sprint(env, "u", i), record(env, 0)), record(env, 1))
				r.Delete(NewPod(nil, fmt.Sprint(env, "d", i), record(env, 0)), backend.Condition{})
			}
		}
		began := time.Now()
		if _, err := r.Mark(t.Context(), NewPod(nil, "pod", record("other", 0)), record("other", 1)); err != nil || time.Since(began) != time.Second {
			t.Errorf("another environment's mark got %v after %v", err, time.Since(began))
		}
		// Each is a second's calls, by kind, of the busy environment and of the other.
		for i, want := range [][2][3]int{{{1, 1, 8}, {32, 32, 8}}, {{1, 1, 8}, {32, 32, 8}}, {{1, 1, 8}, {32, 32, 8}}, {{32, 32, 8}, {32, 32, 8}}} {
			var got [2][3]int
			for _, result := range r.collect(time.Until(began.Add(time.Duration(i)*time.Second + 1500*time.Millisecond))) {
				got[map[string]int{"other": 1}[result.Record.Environment]][result.Op]++
			}
			if got != want {
				t.Errorf("second %d: got %v, want %v", i+1, got, want)
			}
		}
	})
}
