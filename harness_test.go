package poolmgr_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/fake"
)

const none = -1 // for MinWarm and MaxWarm

var errInjected = errors.New("injected fault")

var loadNothing = poolmgr.SpecializerFunc(func(context.Context, backend.Pod, poolmgr.Function) error { return nil })

// A world is a cluster in virtual time. When its test ends it closes every instance, and checks
// that no pod was specialized twice and that nothing is left.
type world struct {
	*testing.T
	cluster   *fake.Backend
	instances []*instance

	mu     sync.Mutex
	load   poolmgr.SpecializerFunc
	loaded map[string]poolmgr.Function // by pod
	leases []*poolmgr.Lease
}

type instance struct {
	poolmgr.Manager
	w       *world
	conn    *fake.Backend
	peers   *fake.Peers // nil unless it is a replica
	crashed bool

	mu     sync.Mutex
	events []poolmgr.Event
	calls  map[fake.Op]int
	hook   func(context.Context, fake.Call, func() error) error
}

func inWorld(t *testing.T, test func(w *world)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		w := &world{T: t, cluster: fake.New(), loaded: map[string]poolmgr.Function{}}
		defer w.end()
		test(w)
	})
}

func (w *world) end() {
	w.mu.Lock()
	leases := slices.Clone(w.leases)
	w.mu.Unlock()
	for _, l := range leases {
		l.Release()
	}
	for _, m := range w.instances {
		m.setHook(nil)
		if m.crashed {
			fake.Crash(m)
		} else if err := m.Close(context.Background()); err != nil {
			w.Errorf("Close: %v", err)
		}
	}
	if len(w.instances) > 1 || (len(w.instances) == 1 && len(w.cluster.Heartbeats()) > 0 && w.instances[0].handsOver()) {
		sweeper := w.start(poolmgr.Config{})
		for end := time.Now().Add(time.Hour); len(w.cluster.Statuses())+len(w.cluster.Heartbeats()) > 1 && time.Now().Before(end); {
			pass(time.Minute) // until only the sweeper's heartbeat is left
		}
		must(w.T, sweeper.Close(context.Background()))
	}
	if pods, beats := w.cluster.Statuses(), w.cluster.Heartbeats(); len(pods)+len(beats) > 0 {
		w.Errorf("left behind: pods %v, heartbeats %v", pods, beats)
	}
}

func (m *instance) handsOver() bool { return m.removals()[poolmgr.ReasonHandedOver] > 0 }

// start makes an instance. With no environment given it has one, "env", with the defaults.
func (w *world) start(cfg poolmgr.Config, envs ...poolmgr.Environment) *instance {
	w.Helper()
	m := &instance{w: w, conn: w.cluster.Connect(), calls: map[fake.Op]int{}}
	m.conn.SetHook(func(ctx context.Context, call fake.Call, do func() error) error {
		m.mu.Lock()
		m.calls[call.Op]++
		hook := m.hook
		m.mu.Unlock()
		if hook == nil {
			return do()
		}
		return hook(ctx, call, do)
	})
	if len(envs) == 0 {
		envs = []poolmgr.Environment{{}}
	}
	if envs[0].Name == "" {
		envs[0].Name = "env"
	}
	m.peers, _ = cfg.Peers.(*fake.Peers)
	cfg.Backend, cfg.Environments, cfg.Specializer = m.conn, envs, poolmgr.SpecializerFunc(w.specialize)
	if cfg.Logger == nil {
		cfg.Logger = slog.New(slog.NewTextHandler(w.Output(), &slog.HandlerOptions{Level: slog.LevelWarn}))
	}
	if cfg.OnEvent == nil {
		cfg.OnEvent = func(e poolmgr.Event) {
			m.mu.Lock()
			defer m.mu.Unlock()
			m.events = append(m.events, e)
		}
	}
	var err error
	m.Manager, err = poolmgr.New(w.Context(), cfg)
	must(w.T, err)
	w.instances = append(w.instances, m)
	synctest.Wait()
	return m
}

func (w *world) specialize(ctx context.Context, pod backend.Pod, fn poolmgr.Function) error {
	w.mu.Lock()
	load := w.load
	w.mu.Unlock()
	if load != nil {
		if err := load(ctx, pod, fn); err != nil {
			return err
		}
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if before, twice := w.loaded[pod.Name]; twice {
		w.Errorf("pod %s was specialized for %s and then for %s", pod.Name, before.Name, fn.Name)
	}
	w.loaded[pod.Name] = fn
	return nil
}

func (w *world) onLoad(load poolmgr.SpecializerFunc) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.load = load
}

func (w *world) loadsTake(d time.Duration) {
	w.onLoad(func(ctx context.Context, _ backend.Pod, _ poolmgr.Function) error {
		select {
		case <-time.After(d):
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	})
}

func (w *world) loads() int {
	synctest.Wait()
	w.mu.Lock()
	defer w.mu.Unlock()
	return len(w.loaded)
}

func (w *world) startsTake(d time.Duration) {
	w.cluster.SetStart(func(backend.CreateRequest) fake.Start { return fake.Start{Delay: d} })
}

// pods names the cluster's pods that serve a function, or the generic ones for "".
func (w *world) pods(function string) (names []string) {
	synctest.Wait()
	for _, s := range w.cluster.Statuses() {
		if s.Record.Function == function {
			names = append(names, s.Pod.Name)
		}
	}
	return names
}

func (w *world) wantPods(function string, n int) {
	w.Helper()
	if got := w.pods(function); len(got) != n {
		w.Fatalf("function %q has pods %v, want %d", function, got, n)
	}
}

func (w *world) status(pod string) (backend.Status, bool) {
	synctest.Wait()
	for _, s := range w.cluster.Statuses() {
		if s.Pod.Name == pod {
			return s, true
		}
	}
	return backend.Status{}, false
}

func (w *world) wantExists(pod string, want bool) {
	w.Helper()
	if _, got := w.status(pod); got != want {
		w.Fatalf("pod %s exists: %v, want %v", pod, got, want)
	}
}

func (m *instance) setHook(hook func(context.Context, fake.Call, func() error) error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.hook = hook
}

// failNext fails the next n calls of a kind: before they happen, or after if lost is set.
func (m *instance) failNext(op fake.Op, n int, err error, lost bool) {
	var mu sync.Mutex
	m.setHook(func(_ context.Context, call fake.Call, do func() error) error {
		mu.Lock()
		fail := call.Op == op && n > 0
		if fail {
			n--
		}
		mu.Unlock()
		if !fail {
			return do()
		}
		if lost {
			_ = do()
		}
		return err
	})
}

func (m *instance) count(op fake.Op) int {
	synctest.Wait()
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.calls[op]
}

// crash cuts the instance off for good.
func (m *instance) crash() {
	synctest.Wait()
	m.crashed = true
	if m.conn.SetOutage(true); m.peers != nil {
		m.peers.Refuse()
	}
}

func eventsOf[E poolmgr.Event](m *instance) (events []E) {
	synctest.Wait()
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, e := range m.events {
		if e, ok := e.(E); ok {
			events = append(events, e)
		}
	}
	return events
}

func (m *instance) removals() map[poolmgr.Reason]int {
	counts := map[poolmgr.Reason]int{}
	for _, e := range eventsOf[poolmgr.PodRemoved](m) {
		counts[e.Reason]++
	}
	return counts
}

func (m *instance) env() poolmgr.EnvironmentStats {
	synctest.Wait()
	return m.Stats().Environments[0]
}

func (m *instance) try(ctx context.Context, fn poolmgr.Function) (*poolmgr.Lease, error) {
	ctx, cancel := context.WithTimeout(ctx, time.Hour)
	defer cancel()
	l, err := m.Acquire(ctx, fn)
	if err == nil {
		m.w.mu.Lock()
		defer m.w.mu.Unlock()
		m.w.leases = append(m.w.leases, l)
		if got := m.w.loaded[l.Pod().Name]; got.Name != fn.Name || got.Version != fn.Version || got.Tenant != fn.Tenant {
			m.w.Errorf("%s %s got a pod of %q %q", fn.Name, fn.Version, got.Name, got.Version)
		}
	}
	return l, err
}

func (m *instance) acquire(fn poolmgr.Function) *poolmgr.Lease {
	m.w.Helper()
	l, err := m.try(context.Background(), fn)
	must(m.w.T, err)
	return l
}

// call makes one instant request and returns the pod that served it.
func (m *instance) call(fn poolmgr.Function) string {
	m.w.Helper()
	l := m.acquire(fn)
	l.Release()
	return l.Pod().Name
}

func (m *instance) fails(fn poolmgr.Function, want error, text ...string) {
	m.w.Helper()
	_, err := m.try(context.Background(), fn)
	wantError(m.w.T, err, want, text...)
}

// A pending is an Acquire that runs in the background.
type pending struct {
	w      *world
	done   chan struct{}
	cancel context.CancelFunc
	lease  *poolmgr.Lease
	err    error
	took   time.Duration
}

func (m *instance) begin(fn poolmgr.Function) *pending {
	ctx, cancel := context.WithCancel(context.Background())
	p := &pending{w: m.w, done: make(chan struct{}), cancel: cancel}
	go func() {
		defer close(p.done)
		defer cancel()
		began := time.Now()
		p.lease, p.err = m.try(ctx, fn)
		p.took = time.Since(began)
	}()
	synctest.Wait()
	return p
}

func (p *pending) get() *poolmgr.Lease {
	p.w.Helper()
	<-p.done
	must(p.w.T, p.err)
	return p.lease
}

func (p *pending) wantError(want error, text ...string) {
	p.w.Helper()
	<-p.done
	wantError(p.w.T, p.err, want, text...)
}

func (p *pending) wantWaiting() {
	p.w.Helper()
	if isClosed(p.done) {
		p.w.Fatalf("the call has ended (error %v), want it waiting", p.err)
	}
}

// load keeps a function busy with back-to-back leases until the returned function is called.
func (m *instance) load(fn poolmgr.Function, callers int, each time.Duration) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var wg sync.WaitGroup
	for i := range callers {
		wg.Go(func() {
			time.Sleep(each * time.Duration(i) / time.Duration(callers))
			for ctx.Err() == nil {
				l, err := m.Acquire(ctx, fn)
				if err != nil {
					if ctx.Err() == nil {
						m.w.Errorf("a request under load failed: %v", err)
					}
					return
				}
				time.Sleep(each)
				if !slices.Contains(m.w.cluster.Pods(), l.Pod()) {
					m.w.Errorf("pod %s was deleted under a lease", l.Pod().Name)
				}
				l.Release()
			}
		})
	}
	return func() { cancel(); wg.Wait() }
}

func fn(name string) poolmgr.Function { return poolmgr.Function{Name: name, Environment: "env"} }

func numbered(i int) poolmgr.Function { return fn(fmt.Sprint("f", i)) }

func limited(name string, concurrency, maxPods int) poolmgr.Function {
	return poolmgr.Function{Name: name, Environment: "env", Concurrency: concurrency, MaxPods: maxPods}
}

func inMode(name string, mode poolmgr.Mode) poolmgr.Function {
	return poolmgr.Function{Name: name, Environment: "env", Mode: mode}
}

// pass lets virtual time go by, and all that is due happen.
func pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func timed(f func()) time.Duration {
	began := time.Now()
	f()
	return time.Since(began)
}

func isClosed(c <-chan struct{}) bool {
	synctest.Wait()
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func must(t tester, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func equal[T any](w *world, what string, got, want T) {
	w.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		w.Fatalf("%s (-want +got):\n%s", what, diff)
	}
}

func differ(w *world, what, a, b string) {
	w.Helper()
	if a == b {
		w.Fatalf("%s: both are %s", what, a)
	}
}

func between[T int | time.Duration](w *world, what string, got, least, most T) {
	w.Helper()
	if got < least || got > most {
		w.Fatalf("%s is %v, want %v to %v", what, got, least, most)
	}
}

func contains(t tester, got string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(got, part) {
			t.Fatalf("%q does not say %q", got, part)
		}
	}
}

func wantError(t tester, err, want error, text ...string) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Fatalf("got error %v, want %v", err, want)
	}
	contains(t, err.Error(), text...)
}

// A tester is a test or a benchmark. A world is one too.
type tester interface {
	Helper()
	Fatal(...any)
	Fatalf(string, ...any)
}
