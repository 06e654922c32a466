package writer

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/fake"
	"github.com/poolmgr/poolmgr/internal/seeded"
)

var errLost = errors.New("no answer")

// A rig is a Writer on the fake. Its end checks that Wait returns at once, and synctest's that no goroutine is left.
type rig struct {
	*Writer
	fake *fake.Backend
}

func run(t *testing.T, random *rand.Rand, test func(*testing.T, rig)) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		b := fake.New()
		if err := b.CreateHeartbeat(ctx, backend.Heartbeat{Scope: "scope", Instance: "me", Beat: 1}); err != nil {
			t.Fatal(err)
		}
		w := New(ctx, b, "scope", rand.New(rand.NewPCG(random.Uint64(), 0)))
		defer func() {
			began := time.Now()
			cancel()
			if w.Wait(); time.Since(began) > 0 {
				t.Errorf("Wait took %v", time.Since(began))
			}
		}()
		test(t, rig{w, b})
	})
}

func record(environment string, n int) backend.Record {
	return backend.Record{Owner: "me", State: backend.State(fmt.Sprint("state", n)), Environment: environment}
}

func (r rig) create(name, environment string) *Pod {
	p := NewPod(name, name, record(environment, 0))
	r.Create(p, backend.CreateRequest{Template: "template"})
	return p
}

// collect returns the results that come in the given time.
func (r rig) collect(d time.Duration) (results []Result) {
	for end := time.After(d); ; {
		select {
		case result := <-r.Results():
			results = append(results, result)
		case <-end:
			return results
		}
	}
}

// Every delay is random to the nanosecond, so no two things happen at once and a seed replays.
func TestAPodsCallsKeepTheirOrderAndTheLastUpdateWins(t *testing.T) {
	seeded.Run(t, 50, func(t *testing.T, random *rand.Rand) {
		run(t, random, func(t *testing.T, r rig) {
			type model struct {
				pod               *Pod
				asked, sent       int
				created, updating bool
				deleted           bool
			}
			type callKey struct {
				name string
				op   fake.Op
			}
			var mu sync.Mutex // guards the models and the sources
			pods, sources := map[string]*model{}, map[callKey]*rand.Rand{}
			for i := range 6 {
				name := fmt.Sprint("pod", i)
				pods[name] = new(model)
				for _, op := range []fake.Op{fake.OpCreatePod, fake.OpUpdatePod, fake.OpDeletePod} {
					sources[callKey{name, op}] = rand.New(rand.NewPCG(random.Uint64(), 0))
				}
			}
			r.fake.SetHook(func(ctx context.Context, call fake.Call, do func() error) error {
				mu.Lock()
				defer mu.Unlock()
				m, source := pods[call.Name], sources[callKey{call.Name, call.Op}]
				if m.created == (call.Op == fake.OpCreatePod) {
					t.Errorf("%+v, and that the create has ended is %v", call, m.created)
				}
				if call.Op == fake.OpUpdatePod {
					var n int
					if _, _ = fmt.Sscanf(string(call.Record.State), "state%d", &n); m.updating || n < m.sent {
						t.Errorf("%+v after %+v", call, m)
					}
					m.sent, m.updating = n, true
					defer func() { m.updating = false }()
				}
				delay, fate := seeded.UpTo(source, time.Second), source.IntN(4)
				mu.Unlock()
				time.Sleep(delay)
				mu.Lock()
				switch m.created = true; {
				case fate == 0 && call.Op != fake.OpCreatePod:
					return errLost
				case fate == 1:
					_ = do()
					return errLost
				}
				return do()
			})

			var results []Result
			for range 40 {
				name := fmt.Sprint("pod", random.IntN(len(pods)))
				switch m := pods[name]; {
				case m.pod == nil:
					m.pod = r.create(name, "env")
				case !m.deleted && random.IntN(10) == 0:
					m.deleted = true
					r.Delete(m.pod, backend.Condition{Owner: "me"})
				default:
					m.asked++
					r.Update(m.pod, record("env", m.asked))
				}
				results = append(results, r.collect(seeded.UpTo(random, 300*time.Millisecond))...)
			}
			deletes := map[string]int{}
			for _, result := range append(results, r.collect(10*time.Minute)...) {
				if result.Owner != result.Pod || result.Retrying != (result.Op != Create && result.Err == errLost) || errors.Is(result.Err, backend.ErrConflict) {
					t.Errorf("got %+v", result)
				}
				if result.Op == Delete && !result.Retrying {
					deletes[result.Pod]++
				}
			}
			stored := map[string]backend.Record{}
			for _, s := range r.fake.Statuses() {
				stored[s.Pod.Name] = s.Record
			}
			for name, m := range pods {
				got, exists := stored[name]
				if m.deleted && (exists || deletes[name] != 1) || m.pod != nil && !m.deleted && got != record("env", m.asked) {
					t.Errorf("%s ends as %+v after %d deletes: %+v", name, got, deletes[name], m)
				}
			}
			r.mu.Lock()
			defer r.mu.Unlock()
			if len(r.lanes) > 0 {
				t.Errorf("%d lanes are left", len(r.lanes))
			}
		})
	})
}

func TestAHangingLaneIsNoWiderThanItsWidthAndHoldsUpNoOther(t *testing.T) {
	seeded.Run(t, 12, func(t *testing.T, random *rand.Rand) {
		run(t, random, func(t *testing.T, r rig) {
			op, n := Op(random.IntN(3)), 65+random.IntN(20)
			hangs, width := [...]fake.Op{fake.OpCreatePod, fake.OpUpdatePod, fake.OpDeletePod}[op], [...]int{32, 32, 8}[op]
			hanging := make(chan string, 10*n)
			r.fake.SetHook(func(ctx context.Context, call fake.Call, do func() error) error {
				if call.Op != hangs || call.Name[0] != 'b' {
					return do()
				}
				hanging <- call.Name
				<-ctx.Done()
				return ctx.Err()
			})
			var pods []*Pod
			for i := range n {
				pods = append(pods, r.create(fmt.Sprint("bad", i), "bad"), r.create(fmt.Sprint("good", i), "good"))
			}
			results := r.collect(time.Second)
			for _, p := range pods {
				r.Update(p, record(strings.TrimRight(p.name, "0123456789"), 1))
			}
			results = append(results, r.collect(time.Second)...)
			for _, p := range pods {
				r.Delete(p, backend.Condition{Owner: "me"})
			}
			results = append(results, r.collect(time.Second)...)
			want := 5 * n
			if op == Create {
				want = 3 * n // the rest wait for it
			}
			if len(hanging) != width || len(results) != want {
				t.Errorf("%v: %d calls hang and %d have ended, want %d and %d", op, len(hanging), len(results), width, want)
			}
			// The calls time out. Only deletes go on, since the other calls are of pods that are no longer wanted.
			if r.collect(Timeout); op != Delete && (len(hanging) != width || len(r.fake.Pods()) > 0) || op == Delete && len(hanging) != 2*width {
				t.Errorf("%v: after the timeout, %d calls have been sent", op, len(hanging))
			}
		})
	})
}

func TestACallIsRepeatedUntilItIsAnsweredWithPausesThatGrowToALimit(t *testing.T) {
	seeded.Run(t, 20, func(t *testing.T, random *rand.Rand) {
		run(t, random, func(t *testing.T, r rig) {
			failures, answer := random.IntN(20), seeded.Pick(random, nil, backend.ErrNotFound, backend.ErrConflict)
			trouble, tries := seeded.Pick(random, errLost, backend.ErrRefused), make(chan time.Time, 100)
			r.fake.SetHook(func(context.Context, fake.Call, func() error) error {
				if tries <- time.Now(); len(tries) <= failures {
					return trouble
				}
				return answer
			})
			if p := NewPod(nil, "pod", record("env", 0)); random.IntN(2) == 0 {
				r.Update(p, record("env", 1))
			} else {
				r.Delete(p, backend.Condition{Owner: "me"})
			}
			results := r.collect(time.Hour)
			if len(results) != failures+1 || results[failures].Err != answer || results[failures].Retrying {
				t.Fatalf("after %d failures and %v: %+v", failures, answer, results)
			}
			last := <-tries
			for i := range failures {
				at, full := <-tries, min(50*time.Millisecond<<i, 4*time.Second)
				if pause := at.Sub(last); pause > full || pause < full/2 {
					t.Errorf("pause %d is %v, want about %v", i+1, pause, full)
				}
				last = at
			}
		})
	})
}

func TestAMarkEndsAtAnAnswerARefusalOrTheTimeout(t *testing.T) {
	seeded.Run(t, 20, func(t *testing.T, random *rand.Rand) {
		run(t, random, func(t *testing.T, r rig) {
			p, lost, want := r.create("pod", "env"), random.IntN(5), seeded.Pick(random, nil, backend.ErrRefused, backend.ErrConflict, errLost)
			r.collect(time.Second)
			r.fake.SetHook(func(_ context.Context, _ fake.Call, do func() error) error {
				if lost--; lost >= 0 {
					return errLost
				} else if want != nil {
					return want
				}
				return do()
			})
			began := time.Now()
			_, err := r.Mark(t.Context(), p, record("env", 1))
			if took := time.Since(began); err != want || want == errLost && took != Timeout || want != errLost && took > 100*time.Millisecond {
				t.Fatalf("got %v after %v, want %v", err, took, want)
			}
			r.fake.SetHook(nil)
			r.Update(p, record("env", 2))
			if results := r.collect(time.Second); len(results) != 1 || results[0].Err != nil {
				t.Errorf("the update after a mark that ended with %v: %+v", want, results)
			}
		})
	})
}
