package replicas

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/fake"
	"github.com/poolmgr/poolmgr/internal/seeded"
)

// This file is the instances of a history, and the road between them and the cluster.

const (
	heartbeatTimeout = 6 * time.Second
	longestRequest   = 8 * time.Second // no instance has a shorter MaxFunctionTimeout
	idleTimeout      = 15 * time.Second
)

var errInjected = errors.New("injected fault")

// A world is one seed's cluster and instances, and the true account of them. Its methods, and
// those of an instance, expect mu to be held, and let go of it only through unlocked.
type world struct {
	mu      sync.Mutex
	tasks   int       // no WaitGroup, since a Manager's call can start one just as the last ends
	ended   sync.Cond // a task has
	random  *rand.Rand
	began   time.Time
	cluster *fake.Backend

	rough  bool // faults are on
	gentle bool // no instance ever crashes or falls silent, so nothing is excused
	mixed  bool // some instances have no Peers
	outage bool

	quotas    map[string][]quota // the host's table, by tenant and oldest first
	functions []*function
	instances []*instance
	pods      map[string]*pod
	calls     int
	ticks     int

	history   []string
	violation string
	reached   map[string]int
}

type instance struct {
	*world
	name    string
	manager poolmgr.Manager // nil until New has returned
	conn    *fake.Backend
	peers   *fake.Peers // nil if it has none

	capped, adaptive bool
	closing, crashed bool
	frozen           chan struct{} // closed at the thaw
	excusedUntil     time.Duration // its requests from before this may have been written off
	blindUntil       time.Duration // when its broken watch has surely caught up
}

func (in *instance) String() string { return in.name }

func (in *instance) running() bool {
	return in.manager != nil && !in.closing && !in.crashed && in.frozen == nil
}

func (w *world) now() time.Duration { return time.Since(w.began) }

// tick orders even what happens at one virtual time.
func (w *world) tick() int {
	w.ticks++
	return w.ticks
}

func (w *world) unlocked(f func()) {
	w.mu.Unlock()
	defer w.mu.Lock()
	f()
}

func (w *world) sleep(d time.Duration) { w.unlocked(func() { time.Sleep(d) }) }

// after runs f in a goroutine of its own, with the lock.
func (w *world) after(d time.Duration, f func()) {
	w.tasks++
	go func() {
		time.Sleep(d)
		w.mu.Lock()
		defer w.mu.Unlock()
		f()
		w.tasks--
		w.ended.Broadcast()
	}()
}

func (w *world) finishTasks() {
	for w.tasks > 0 {
		w.ended.Wait()
	}
}

func (w *world) chance(p float64) bool      { return w.random.Float64() < p }
func oneOf[T any](w *world, choices ...T) T { return seeded.Pick(w.random, choices...) }

// upTo is in whole milliseconds, so that things often coincide.
func (w *world) upTo(d time.Duration) time.Duration {
	return seeded.UpTo(w.random, d).Round(time.Millisecond)
}

func (w *world) log(format string, args ...any) {
	if w.violation == "" {
		w.history = append(w.history, fmt.Sprintf("%9.3f ", w.now().Seconds())+fmt.Sprintf(format, args...))
	}
}

// fail keeps the first violation, since the rest tend to follow from it.
func (w *world) fail(format string, args ...any) {
	if w.violation == "" {
		w.violation = fmt.Sprintf(format, args...)
	}
}

func (w *world) those(match func(*instance) bool) []*instance {
	return slices.DeleteFunc(slices.Clone(w.instances), func(in *instance) bool { return !match(in) })
}

func (w *world) environment(name string) poolmgr.Environment {
	return poolmgr.Environment{
		Name: name, Template: oneOf(w, "v1", "v1", "v1", "v2"), MinWarm: oneOf(w, -1, 1, 2), Reserve: oneOf(w, 0, 1, 2), SpecializeTimeout: 3 * time.Second,
	}
}

// start starts an instance. Some lack the second environment.
func (w *world) start(peers bool) *instance {
	in := &instance{world: w, name: fmt.Sprint("#", len(w.instances)+1), conn: w.cluster.Connect()}
	w.instances = append(w.instances, in)
	cfg := poolmgr.Config{
		Backend: in.conn, Specializer: in, Quota: w.answerQuota, OnEvent: in.onEvent, Logger: slog.New(slog.NewTextHandler(in, nil)),
		Environments: []poolmgr.Environment{w.environment("a"), w.environment("b")}[:oneOf(w, 1, 2, 2)],
		IdleTimeout:  idleTimeout, ReapInterval: time.Second, HeartbeatTimeout: heartbeatTimeout,
		MaxFunctionTimeout: oneOf(w, longestRequest, 2*longestRequest),
		MaxPods:            oneOf(w, 0, 0, 0, 6),
		Handover:           w.chance(0.6),
		KeepAlive:          oneOf[poolmgr.KeepAlive](w, nil, nil, poolmgr.Adaptive{Budget: time.Minute}, poolmgr.Adaptive{}),
	}
	if in.capped, in.adaptive = cfg.MaxPods != 0, cfg.KeepAlive != nil; peers {
		in.peers = in.conn.Peers()
		in.peers.SetDelay(oneOf(w, 0, time.Millisecond, 20*time.Millisecond))
		cfg.Peers = in.peers
	}
	in.conn.SetLag(oneOf(w, 0, 5*time.Millisecond, w.upTo(500*time.Millisecond)))
	in.conn.SetHook(in.travel)
	in.conn.SetOutage(w.outage)
	w.log("%v starts: peers %t, cap %d, handover %t, %v", in, peers, cfg.MaxPods, cfg.Handover, cfg.Environments)
	var (
		m   poolmgr.Manager
		err error
	)
	w.unlocked(func() { m, err = poolmgr.New(context.Background(), cfg) })
	if in.manager = m; err != nil {
		w.log("%v did not start: %v", in, err)
		in.closing = true
	}
	return in
}

// Write takes the instance's log.
func (in *instance) Write(line []byte) (int, error) {
	in.mu.Lock()
	defer in.mu.Unlock()
	if _, message, _ := strings.Cut(string(line), "msg="); !in.crashed {
		in.log("%v logs %.200s", in, strings.TrimSpace(message))
		// One whose watch was down has missed a peer's last word, and must allow for a crash.
		if strings.Contains(message, "closed=false") && in.now() < in.blindUntil {
			in.gentle = false
		}
	}
	return len(line), nil
}

func (in *instance) close() {
	if in.closing || in.manager == nil {
		return
	}
	in.log("%v closes", in)
	in.closing = true
	var err error
	in.unlocked(func() { err = in.manager.Close(context.Background()) })
	if in.log("%v has closed: %v", in, err); err != nil && in.gentle && !in.mixed {
		in.fail("%v did not close: %v", in, err)
	}
}

// crash cuts the instance off for good. The Manager is closed only to end its goroutines.
func (in *instance) crash() {
	in.log("%v crashes", in)
	in.crashed, in.excusedUntil = true, in.now()
	if in.peers != nil && in.chance(0.5) {
		in.peers.SetCut(true)
	} else if in.peers != nil {
		in.peers.Refuse()
	}
	in.conn.SetLag(time.Hour)
	in.close()
}

// freeze holds up all that the instance sends and receives, and its callers.
func (in *instance) freeze(d time.Duration) {
	in.log("%v freezes for %v", in, d)
	in.frozen, in.excusedUntil = make(chan struct{}), max(in.excusedUntil, in.now()+d+heartbeatTimeout)
	in.conn.SetLag(time.Hour)
	in.setCut(true)
	// To wake in an outage is to be cut off and taken for dead, which is beyond the guarantees.
	for in.sleep(d); in.outage; in.sleep(time.Second) {
	}
	in.excusedUntil = max(in.excusedUntil, in.now()+heartbeatTimeout)
	in.log("%v thaws", in)
	close(in.frozen)
	if in.frozen = nil; !in.crashed {
		in.setCut(false)
		in.conn.SetLag(0)
		in.conn.BreakWatches()
	}
}

func (in *instance) setCut(cut bool) {
	if in.peers != nil {
		in.peers.SetCut(cut)
	}
}

func (in *instance) awake() {
	for in.frozen != nil {
		thaw := in.frozen
		in.unlocked(func() { <-thaw })
	}
}

// travel takes a call to the cluster and its reply back, if luck allows. Heartbeats have none
// of these faults, since an instance that is cut off alone is beyond the guarantees.
func (in *instance) travel(_ context.Context, call fake.Call, do func() error) (err error) {
	in.mu.Lock()
	defer in.mu.Unlock()
	if call.Op == fake.OpWatch || call.Op == fake.OpWatchTable {
		in.unlocked(func() { err = do() })
		return err
	}
	if in.calls++; in.calls > 50_000 {
		in.fail("the instances have made %d calls, lately %s of %s by %v", in.calls, call.Op, call.Name, in)
		in.crashed = true
	}
	fault := ""
	if in.rough && !strings.HasSuffix(string(call.Op), "Heartbeat") && in.chance(0.04) {
		fault = oneOf(in.world, "drop", "lose", "late", "slow")
	}
	if in.sleep(oneOf(in.world, time.Millisecond, time.Millisecond, 20*time.Millisecond)); fault == "slow" {
		in.sleep(in.upTo(time.Second))
	}
	switch in.awake(); {
	case in.crashed:
		return errors.Join(backend.ErrNotFound, backend.ErrRefused) // its Manager gives up soonest on this
	case fault == "drop":
		return errInjected
	case fault == "late" && call.Op != fake.OpList && call.Op != fake.OpReadTable:
		in.after(in.upTo(3*time.Second), func() {
			if owner := in.pod(call.Name).record.Owner; in.land(call, do) == nil && owner != in.pod(call.Name).record.Owner {
				in.pod(call.Name).strayed = true
			}
		})
		return errInjected
	}
	if err = in.land(call, do); fault == "lose" {
		return errInjected
	}
	return err
}

func (in *instance) Specialize(ctx context.Context, info backend.Pod, fn poolmgr.Function) error {
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.awake(); in.crashed {
		return errInjected
	}
	in.checkSpecialize(info.Name, fn)
	in.sleep(oneOf(in.world, time.Millisecond, in.upTo(time.Second)))
	if in.rough && !in.gentle && in.chance(0.05) {
		return oneOf(in.world, errInjected, poolmgr.ErrBadPod)
	}
	in.pod(info.Name).loaded = true
	return ctx.Err()
}
