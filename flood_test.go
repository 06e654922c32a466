package poolmgr_test

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"sync"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/fake"
)

func TestNamesThatNeverLoadedDoNotPushOutAdaptivesHistories(t *testing.T) {
	for name, c := range map[string]struct {
		names        int
		load         badLoad
		start        fake.Start
		existingOnly bool
	}{
		"there are none":                    {},
		"they fail to load":                 {names: 20, load: loadFails},
		"they are given up on as they load": {names: 20, load: loadHangs},
		"they are given up on with no pod":  {names: 20, load: loadFails, start: fake.Start{Delay: 24 * time.Hour}},
		"no pod can start for them":         {names: 20, load: loadFails, start: fake.Start{Block: "no such image"}},
		"they ask for an existing pod":      {names: 20, load: loadFails, existingOnly: true},
	} {
		inSubworld(t, name, func(w *world) {
			const period = 20 * time.Minute
			w.startsBy()
			w.breakLoads(c.load)
			m := w.start(poolmgr.Config{KeepAlive: poolmgr.Adaptive{MaxFunctions: 4}, HeartbeatTimeout: time.Hour, Logger: unlogged},
				poolmgr.Environment{Template: oldImage}, poolmgr.Environment{Name: "flooded", Template: c.start})
			for range 8 {
				pass(period)
				m.call(fn("timer"))
			}
			due := time.Now().Add(period)
			pass(5 * time.Minute)
			w.wantPods("timer", 0) // so only its history can make the next call warm

			for _, f := range series("flooded", "bad", c.names) {
				f.ExistingOnly = c.existingOnly
				if m.callWithin(w.Context(), 5*time.Second, f) == nil {
					w.Fatalf("%s was served", f.Name)
				}
			}
			pass(time.Until(due))
			between(w, "the timer's wait", timed(func() { m.call(fn("timer")) }), 0, 0)
		})
	}
}

// A logTally counts the lines of a JSON log, and keeps the largest "count" among them.
type logTally struct {
	mu             sync.Mutex
	lines, largest int
}

func (l *logTally) Write(line []byte) (int, error) {
	var record struct{ Count int }
	err := json.Unmarshal(line, &record)
	l.mu.Lock()
	defer l.mu.Unlock()
	l.lines++
	l.largest = max(l.largest, record.Count)
	return len(line), err
}

func TestAFailureThatRepeatsIsLoggedAtABoundedRateWithACount(t *testing.T) {
	fail := func(op fake.Op, err error) func(*instance) {
		return func(m *instance) { m.failNext(op, 1<<30, err, false) }
	}
	for name, spoil := range map[string]func(*instance){
		"loads fail":          func(m *instance) { m.w.breakLoads(loadFails) },
		"creates are refused": fail(fake.OpCreatePod, backend.ErrRefused),
		"deletes fail":        fail(fake.OpDeletePod, errInjected),
	} {
		inSubworld(t, name, func(w *world) {
			var log logTally
			m := w.start(poolmgr.Config{Logger: slog.New(slog.NewJSONHandler(&log, &slog.HandlerOptions{Level: slog.LevelWarn}))})
			spoil(m)
			stop := arrivals(time.Second, func(ctx context.Context, i int) {
				f := fn(fmt.Sprint("bad-", i))
				_ = m.callWithin(ctx, time.Minute, f)
				m.Evict(f.Name)
			})
			pass(5 * time.Minute)
			stop()

			log.mu.Lock()
			lines, largest := log.lines, log.largest
			log.mu.Unlock()
			between(w, "lines in five minutes", lines, 1, 60)
			if largest < 2 {
				w.Fatalf("none of %d lines has a count of repeats", lines)
			}
		})
	}
}
