package poolmgr_test

import (
	"context"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/fake"
)

// These are the callers and the faults that tests of several subjects share.

// unlogged is for tests that cause failures by the hundred.
var unlogged = slog.New(slog.DiscardHandler)

func inSubworld(t *testing.T, name string, test func(w *world)) {
	t.Helper()
	t.Run(name, func(t *testing.T) { inWorld(t, test) })
}

func fnIn(environment, name string) poolmgr.Function {
	return poolmgr.Function{Name: name, Environment: environment}
}

// series returns n functions, none of whose names contains another's.
func series(environment, prefix string, n int) (fns []poolmgr.Function) {
	for i := range n {
		fns = append(fns, fnIn(environment, fmt.Sprintf("%s-%04d", prefix, i)))
	}
	return fns
}

func poolless(name string) poolmgr.Environment {
	return poolmgr.Environment{Name: name, MinWarm: none, MaxWarm: none}
}

// callWithin makes one instant request, for a caller who waits no longer than patience.
func (m *instance) callWithin(ctx context.Context, patience time.Duration, fn poolmgr.Function) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	l, err := m.try(ctx, fn)
	if err == nil {
		l.Release()
	}
	return err
}

// callEach calls the functions one after another, and returns their pods by function name.
func (m *instance) callEach(fns []poolmgr.Function) map[string]string {
	m.w.Helper()
	pods := map[string]string{}
	for _, f := range fns {
		pods[f.Name] = m.call(f)
	}
	return pods
}

// countGone counts the pods, of those that callEach returned, that no longer exist.
func (w *world) countGone(pods map[string]string) int {
	pass(0)
	n := len(pods)
	for _, s := range w.cluster.Statuses() {
		if pods[s.Record.Function] == s.Pod.Name {
			n--
		}
	}
	return n
}

// inBackground runs step, with a pause after each run, until stop is called.
func inBackground(pause time.Duration, step func(ctx context.Context, i int)) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var wg sync.WaitGroup
	wg.Go(func() {
		for i := 0; ctx.Err() == nil; i++ {
			step(ctx, i)
			select {
			case <-time.After(pause):
			case <-ctx.Done():
			}
		}
	})
	return func() { cancel(); wg.Wait() }
}

// arrivals starts a caller at each interval, whether or not the earlier ones have returned.
func arrivals(interval time.Duration, caller func(ctx context.Context, i int)) (stop func()) {
	var wg sync.WaitGroup
	stopArriving := inBackground(interval, func(ctx context.Context, i int) { wg.Go(func() { caller(ctx, i) }) })
	return func() { stopArriving(); wg.Wait() }
}

// keepInUse calls each function every second. It asks for no new pod, so that a function that has
// lost its own does not go on to take another's.
func (m *instance) keepInUse(fns []poolmgr.Function) (stop func()) {
	return inBackground(time.Second, func(ctx context.Context, _ int) {
		for _, f := range fns {
			f.ExistingOnly = true
			if l, err := m.Acquire(ctx, f); err == nil {
				l.Release()
			}
		}
	})
}

// keepCalling calls the functions in turn. Stop returns the errors that they got.
func (m *instance) keepCalling(pause time.Duration, fns ...poolmgr.Function) (stop func() []error) {
	var errs []error
	stopCalling := inBackground(pause, func(ctx context.Context, i int) {
		if err := m.callWithin(ctx, 5*time.Minute, fns[i%len(fns)]); err != nil && ctx.Err() == nil {
			errs = append(errs, err)
		}
	})
	return func() []error { stopCalling(); return errs }
}

func (w *world) wantNoErrors(errs []error) {
	w.Helper()
	if len(errs) > 0 {
		w.Fatalf("%d calls failed, the first with: %v", len(errs), errs[0])
	}
}

// createsDuring lets time pass, and counts the pods that were asked for meanwhile.
func (m *instance) createsDuring(d time.Duration) int {
	before := m.count(fake.OpCreatePod)
	pass(d)
	return m.count(fake.OpCreatePod) - before
}

// A badLoad is a way for a function not to load.
type badLoad func(context.Context) error

func loadFails(context.Context) error { return errInjected }

func loadHangs(ctx context.Context) error {
	<-ctx.Done()
	return ctx.Err()
}

// breakLoads makes loads take 100 ms, and then spoils those of functions whose names start with "bad".
func (w *world) breakLoads(bad badLoad) {
	w.onLoad(func(ctx context.Context, _ backend.Pod, f poolmgr.Function) error {
		time.Sleep(100 * time.Millisecond)
		if strings.HasPrefix(f.Name, "bad") {
			return bad(ctx)
		}
		return nil
	})
}

// hangDeletes makes the deletes of an environment's pods hang until their contexts end, or until
// mend is called.
func (m *instance) hangDeletes(environment string) (mend func()) {
	mended := make(chan struct{})
	m.setHook(func(ctx context.Context, call fake.Call, do func() error) error {
		if call.Op == fake.OpDeletePod && m.w.recordOf(call.Name).Environment == environment {
			select {
			case <-ctx.Done():
				return ctx.Err()
			case <-mended:
			}
		}
		return do()
	})
	return func() { close(mended) }
}

// recordOf returns a pod's stored record, or an empty one. Unlike status, it may be used in a hook.
func (w *world) recordOf(pod string) backend.Record {
	for _, s := range w.cluster.Statuses() {
		if s.Pod.Name == pod {
			return s.Record
		}
	}
	return backend.Record{}
}
