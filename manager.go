package poolmgr

import (
	"context"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/agenda"
	"github.com/poolmgr/poolmgr/internal/keepalive"
	"github.com/poolmgr/poolmgr/internal/scope"
	"github.com/poolmgr/poolmgr/internal/writer"
)

// farewellPatience bounds each of the courtesies of closing, such as waiting for a successor.
const farewellPatience = 2 * time.Second

// manager is one instance. It holds the owners of its state, and carries out the API's calls.
//
// Every event is handled in one way: take the lock, tell the owner, which marks what has become
// dirty, and unlock, which calls reconcile. docs/architecture.md has the table of owners.
//
// There are two kinds of lock. manager.mu guards everything but what a function's own lock does.
// That one is taken second, and a warm request takes it alone. No backend call, Specializer or
// hook runs under either.
type manager struct {
	mu sync.Mutex
	shared
	pools     map[string]*pool
	cache     *cache
	fleet     *fleet
	room      *room
	presence  *presence
	leftovers *leftovers
	timeouts  timeouts

	ctx    context.Context // ends in stop
	cancel context.CancelFunc
	wg     sync.WaitGroup
	timer  *time.Timer // wakes run
	wakeAt instant     // when it will

	awaited  func() bool // what await waits for
	reached  chan struct{}
	closed   bool
	done     chan struct{} // closed when closing has ended
	closeErr error         // set before that
}

// An instant is a time on the instance's own monotonic clock. Zero stands for none.
type instant = time.Duration

// shared is what all owners have in common.
type shared struct {
	cfg    Config
	epoch  time.Time
	now    instant // when the lock was taken
	round  uint64  // how often it has been
	random *rand.Rand
	report *reporter
	holds  *holds
	nodes  *nodes
	budget *keepalive.Budget // nil without Adaptive.Budget

	replicas *replicas // nil without Config.Peers

	podAgenda      agenda.Agenda[*pod]
	functionAgenda agenda.Agenda[*function]
	tenantAgenda   agenda.Agenda[*tenant]
	poolAgenda     agenda.Agenda[*pool]
}

// startOfTime is what the clock shows at first. It keeps times apart from zero.
const startOfTime = time.Hour

func (s *shared) clock() instant { return time.Since(s.epoch) }

func newManager(cfg Config) *manager {
	newRandom := func() *rand.Rand { return rand.New(rand.NewPCG(rand.Uint64(), rand.Uint64())) }
	m := &manager{
		shared: shared{cfg: cfg, epoch: time.Now().Add(-startOfTime), random: newRandom()},
		pools:  map[string]*pool{},
		timer:  time.NewTimer(0),
		done:   make(chan struct{}),
	}
	m.ctx, m.cancel = context.WithCancel(context.Background())
	m.report, m.budget = newReporter(&m.cfg), newBudget(cfg.KeepAlive)
	m.nodes, m.holds = &nodes{m: m}, &holds{m: m}
	m.nodes.backend, _ = cfg.Backend.(backend.Nodes)
	m.room = newRoom(cfg.MaxPods)
	m.cache = newCache(&m.shared, m.room)
	m.fleet = &fleet{shared: &m.shared, ends: newEnds(), writer: writer.New(m.ctx, cfg.Backend, cfg.Scope, newRandom())}
	member := scope.NewMember(cfg.HeartbeatTimeout, m.random)
	m.presence = newPresence(m, member)
	if cfg.Peers != nil {
		m.replicas = newReplicas(m, member.ID(), newRandom())
	}
	m.leftovers = newLeftovers(m, scope.NewView(member, m.presence.details()))
	m.fleet.others = m.leftovers.view
	return m
}

func (m *manager) sealed() {}

func (m *manager) lock() {
	m.mu.Lock()
	m.now = m.clock()
	m.round++
}

// unlock acts on all that has become dirty, and gives the lock up.
func (m *manager) unlock() {
	m.reconcile()
	m.mu.Unlock()
}

// run handles the two kinds of event that have no goroutine of their own: time, and the results of writes.
func (m *manager) run() {
	for {
		select {
		case <-m.ctx.Done():
			return
		case <-m.timer.C:
			m.lock()
			m.wakeAt = 0
			m.podAgenda.Ring(m.now)
			m.functionAgenda.Ring(m.now)
			m.tenantAgenda.Ring(m.now)
			m.poolAgenda.Ring(m.now)
			m.holds.agenda.Ring(m.now)
		case result := <-m.fleet.writer.Results():
			m.lock()
			m.written(result)
		}
		m.unlock()
	}
}

func (m *manager) written(result writer.Result) {
	if result.Err == nil {
		m.presence.member.Heard(m.now)
	}
	if result.Retrying {
		m.report.warn("a write failed; will retry", result.Record.Environment, "write", result.Op, "pod", result.Pod, "error", result.Err)
		if p, ok := result.Owner.(*pod); ok {
			m.fleet.retrying(p, result)
		}
		return
	}
	switch owner := result.Owner.(type) {
	case *scope.Pod:
		m.leftovers.deleted(owner, result)
	case *pod:
		if owner.leftover != nil {
			m.leftovers.adopted(owner, result)
		} else if watch, _ := m.leftovers.view.Watch(); m.fleet.written(owner, result, watch) {
			m.leftovers.view.SawPod(owner.status)
		}
	}
}

// await waits until ok, which runs under the lock, is true, or the context ends. Only New and
// finishClosing call it, so there is one caller at a time.
func (m *manager) await(ctx context.Context, ok func() bool) {
	reached := make(chan struct{})
	m.lock()
	m.awaited, m.reached = ok, reached
	m.unlock()
	select {
	case <-reached:
	case <-ctx.Done():
	}
}

// stop ends every goroutine.
func (m *manager) stop() {
	m.lock()
	m.cancel() // under the lock, so that reconcile starts nothing after it
	m.mu.Unlock()
	if m.replicas != nil {
		m.replicas.links.Close()
	}
	m.wg.Wait()
	m.fleet.writer.Wait()
	m.timer.Stop()
	m.report.flush()
}

func (m *manager) checkOpen(ctx context.Context) error {
	if ctx == nil {
		return errNilContext
	}
	m.lock()
	defer m.mu.Unlock()
	if m.closed {
		return ErrClosed
	}
	return nil
}
