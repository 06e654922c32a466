package poolmgr

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"regexp"
	"time"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/crash"
	"github.com/poolmgr/poolmgr/internal/health"
	"github.com/poolmgr/poolmgr/internal/podlife"
)

// A Manager hands out pods for functions. It is safe for concurrent use. Only [New] makes one,
// so the interface can gain methods; to test a host, use a real Manager on package fake.
type Manager interface {
	// SetEnvironment adds an environment or updates the one of that name. A new template is
	// rolled out: old pods serve until their replacements are ready, and go on serving if
	// those cannot start. Any other change replaces no pod.
	SetEnvironment(Environment) error

	// RemoveEnvironment drains an environment and returns at once. Held leases finish;
	// waiters and later calls get ErrUnknownEnvironment. With [Config.Peers], its functions keep
	// their pods until no live replica has it.
	RemoveEnvironment(name string) error

	// Acquire returns a lease on a pod that serves the function, specializing one if need be.
	// The caller must end it with Release or Discard. The context bounds the wait, not the
	// lease, and a caller that gives up does not stop a specialization.
	Acquire(context.Context, Function) (*Lease, error)

	// Lookup returns the address of a pod that serves the function, specializing one if need
	// be. The pod is kept while it is looked up or touched within its idle timeout. The Manager
	// cannot see requests sent this way, so Evict, Close, a cap or a new template deletes the
	// pod only when MaxFunctionTimeout has passed since its last such use. For the same reason
	// Lookup refuses a function that has a concurrency limit or is SingleUse.
	Lookup(context.Context, Function) (address string, err error)

	// Touch restarts the idle clock of the function's pod at an address that Lookup returned.
	// It never waits. False means that the address must not be used: call Lookup again.
	Touch(fn Function, address string) bool

	// SetMinPods keeps at least n of the function's pods specialized ahead of requests, as far
	// as caps allow. Zero clears the floor. It returns at once; Stats reports failures. A
	// Stateful function can have none. With [Config.Peers], the highest that a live replica has set holds.
	// Like any call, it sets the function's limits and Spec, so pass those to clear a floor too.
	SetMinPods(fn Function, n int) error

	// Load returns once the function has a pod that serves it, or with the error that Acquire would
	// give. It holds no lease, and so uses up no SingleUse pod.
	Load(context.Context, Function) error

	// ReadOutput returns a reader of what one of the function's pods has printed, with nothing
	// redacted. The context bounds the reading too. It loads nothing: it is a call with
	// ExistingOnly. The Backend must be a [backend.OutputReader], as those of this module are.
	ReadOutput(context.Context, Function, OutputOptions) (io.ReadCloser, error)

	// Evict drains the pods of the named versions of a function that has no tenant, or of all if
	// none is named, in every environment. Held leases finish first. It also clears their floor and
	// back-off, and keeps this instance from adopting the pods that others have for them now. With
	// [Config.Peers] it reaches every replica, but does not wait for that.
	Evict(name string, versions ...string)

	// EvictAndWait is Evict for the selected functions, and returns nil once no instance will hand
	// out their pods again. Held leases may still be running. If the context ends first, or has
	// ended already, the eviction goes on. The Selector must have a Name, or a Tenant and AnyName.
	EvictAndWait(context.Context, Selector) error

	// List returns the selected functions that have pods, sorted by tenant, name, version and
	// environment. With [Config.Peers] it asks the backend for all of the scope's pods. Without,
	// they are this instance's. Pods that are draining are listed too, with that state.
	List(context.Context, Selector) ([]Listing, error)

	// Stats returns a snapshot. It takes time in proportion to the number of functions, which it
	// reads one at a time, so that no request waits for the whole.
	Stats() Stats

	// Close refuses new calls, fails waiters with ErrClosed, and lets held leases finish, for
	// at most MaxFunctionTimeout. Without Handover it also waits out that time for pods that were
	// looked up, and in any case for a pod that a node's drain is taking from such requests.
	// It returns nil once the instance's pods are deleted or handed over, and then no goroutine
	// is left. Its error names any Stateful function whose pod a running successor did not
	// adopt. If the context ends first it returns an error that wraps the context's, and
	// closing goes on in the background; call Close again to wait for it. What a process leaves
	// by exiting then, another instance cleans up. With [Config.Peers], functions' pods pass to
	// the other replicas, and only the last to close deletes them or hands them over.
	Close(context.Context) error

	sealed()
}

// Config sets up a Manager. Only Backend and Specializer are required.
type Config struct {
	// Backend runs the pods.
	Backend backend.Backend
	// Specializer loads functions. It may be nil if every environment names its own.
	Specializer Specializer
	// Environments are those known at the start. Only their pods can be adopted by New.
	Environments []Environment
	// Scope names the installation: at most 63 lower-case letters, digits and hyphens, starting
	// with a letter. Instances clean up and adopt within their scope, so two installations that
	// share a namespace need different ones. The default is "default".
	Scope string

	// IdleTimeout is how long an unused pod or pool is kept. The default is 3 minutes.
	IdleTimeout time.Duration
	// KeepAlive, if set, decides in place of IdleTimeout how long a Shared function keeps its
	// last pod. See [Adaptive].
	KeepAlive KeepAlive
	// ReapInterval is how often idle pods and pools are deleted. The default is 1 minute.
	ReapInterval time.Duration
	// MaxFunctionTimeout is the longest that a request may need. A pod that may be running one
	// is given this long before it is deleted. The default is 5 minutes.
	MaxFunctionTimeout time.Duration
	// HeartbeatTimeout is how long this instance may be silent before its peers take it for
	// dead. It renews its heartbeat three times in that span. The default is 15 seconds.
	HeartbeatTimeout time.Duration

	// MaxPods caps this instance's pods, in every state. At the cap, the least recently used
	// idle pod makes room for a waiting caller. Functions that have never loaded take such room
	// sparingly, until some do load. The default is no cap.
	MaxPods int
	// MaxWaiters bounds the callers that wait for one function, and the functions that wait for
	// one pool or under one tenant's quota. Further calls get ErrOverloaded at once. The default is 10,000.
	MaxWaiters int
	// Quota returns a tenant's limits. It is called from many goroutines, never under a lock or for
	// a warm request: when the tenant needs a pod or has a caller waiting, unless it answered in the
	// last second, and every ReapInterval while the tenant has pods. If it fails or takes 5 seconds,
	// its last answer holds, and with none callers get ErrCannotStart. The zero Quota limits nothing, so
	// return an error for a tenant that you do not know. The default is no limits.
	Quota func(ctx context.Context, tenant string) (Quota, error)

	// Handover makes Close leave sound pods for a successor, and makes this instance adopt the
	// pods that others leave. By default Close deletes its pods and nothing is adopted. To stop
	// for good with this set, remove the environments before Close.
	Handover bool
	// Peers makes the instances of a scope that set it act as one Manager: a function is cold
	// once, and its limits, mode, floor, idle clock and Evict hold for them all. Each function
	// has one of them as its home, which owns its pods and lends them to the others. Pools, the
	// MaxPods of Config and Environment, and Stats stay each instance's own. Package peers has
	// the value for a real network, and package fake one for tests. The Manager closes it. The
	// Backend must be a [backend.Replicated], as those of this module are.
	Peers backend.Peers

	// OutputLines is how many of its last lines, up to 2 KiB, are read from a pod whose load fails or
	// that dies, for an [EndError] and a [PodRemoved]. A Specializer that is a [Redactor] sees them
	// first. The Backend must be a [backend.OutputReader]. The default is none.
	OutputLines int
	// Logger receives the Manager's log. The default is silence.
	Logger *slog.Logger
	// OnEvent, if set, is called with each event, in order, from one goroutine. It cannot stall
	// the Manager: when it falls 4096 events behind, new ones are dropped and counted in Stats.
	OnEvent func(Event)
}

var scopePattern = regexp.MustCompile(`^[a-z]([-a-z0-9]{0,61}[a-z0-9])?$`)

// complete checks the Config and fills in its defaults.
func (c *Config) complete() error {
	c.Scope = cmp.Or(c.Scope, "default")
	switch {
	case isNil(c.Backend):
		return invalid("Config.Backend", "is required")
	case !scopePattern.MatchString(c.Scope):
		return invalid("Config.Scope", "is %.100q; use at most 63 lower-case letters, digits and hyphens, from a letter to a letter or digit", c.Scope)
	case c.HeartbeatTimeout > 0 && c.HeartbeatTimeout < 100*time.Millisecond:
		return invalid("Config.HeartbeatTimeout", "is %v; the least is 100ms", c.HeartbeatTimeout)
	case c.ReapInterval > 0 && c.ReapInterval < time.Millisecond:
		return invalid("Config.ReapInterval", "is %v; the least is 1ms", c.ReapInterval)
	}
	if _, replicated := c.Backend.(backend.Replicated); isNil(c.Peers) {
		c.Peers = nil
	} else if !replicated {
		return invalid("Config.Peers", "is set, but Config.Backend, a %T, does not implement backend.Replicated", c.Backend)
	}
	if _, reads := c.Backend.(backend.OutputReader); c.OutputLines > 0 && !reads {
		return invalid("Config.OutputLines", "is set, but Config.Backend, a %T, does not implement backend.OutputReader", c.Backend)
	}
	if isNil(c.KeepAlive) {
		c.KeepAlive = nil
	} else if err := c.KeepAlive.validate(); err != nil {
		return err
	}
	c.Logger = cmp.Or(c.Logger, slog.New(slog.DiscardHandler))
	return cmp.Or(
		setDuration("Config.IdleTimeout", &c.IdleTimeout, 3*time.Minute),
		setDuration("Config.ReapInterval", &c.ReapInterval, time.Minute),
		setDuration("Config.MaxFunctionTimeout", &c.MaxFunctionTimeout, 5*time.Minute),
		setDuration("Config.HeartbeatTimeout", &c.HeartbeatTimeout, 15*time.Second),
		notNegative("Config.MaxPods", c.MaxPods),
		notNegative("Config.OutputLines", c.OutputLines),
		setDefault("Config.MaxWaiters", &c.MaxWaiters, 10_000),
	)
}

// New starts an instance. It returns once the instance has a heartbeat, has seen what its scope
// holds, and has adopted what it can. The context bounds that, not the Manager's life. A
// start that fails may take half a second more, to remove its heartbeat.
func New(ctx context.Context, cfg Config) (Manager, error) {
	m, err := start(ctx, cfg)
	if err != nil {
		return nil, fmt.Errorf("poolmgr: %w", err)
	}
	return m, nil
}

func start(ctx context.Context, cfg Config) (*manager, error) {
	if ctx == nil {
		return nil, errNilContext
	}
	if err := cmp.Or(cfg.complete(), ctx.Err()); err != nil {
		return nil, err
	}
	m := newManager(cfg)
	for i, env := range cfg.Environments {
		err := invalid("Environment.Name", "%q is used twice", env.Name)
		if m.pools[env.Name] == nil {
			err = m.setEnvironment(env)
		}
		if err != nil {
			m.stop()
			return nil, fmt.Errorf("Config.Environments[%d]: %w", i, err)
		}
	}
	if err := m.replicas.listen(); err != nil {
		m.stop()
		return nil, err
	}
	m.wg.Go(m.run)
	err := m.presence.join(ctx)
	if err == nil && m.replicas != nil {
		err = m.replicas.join(ctx)
	}
	if err != nil {
		m.stop()
		m.presence.undoJoin(ctx)
		return nil, err
	}
	// An adoption that outlasts the context goes on, and its function's callers wait for it.
	m.await(ctx, func() bool { return m.fleet.counts[podlife.Adopting] == 0 })
	return m, nil
}

func (m *manager) Close(ctx context.Context) error {
	if ctx == nil {
		return fmt.Errorf("poolmgr: %w", errNilContext)
	}
	m.lock()
	if crash.Asked(ctx) {
		m.cancel() // so nothing below reaches the backend or a peer, or waits
	}
	if !m.closed {
		m.closed = true
		if m.presence.details().Handover {
			m.presence.beatNow() // tells peers to expect the pods
		}
		for _, p := range m.pools {
			m.shut(p, m.closeReason(), ErrClosed)
		}
		requests := m.cfg.MaxFunctionTimeout
		if m.replicas != nil {
			requests = m.replicas.close()
		}
		go m.finishClosing(requests)
	}
	m.unlock()

	select {
	case <-m.done:
	case <-ctx.Done():
	}
	select {
	case <-m.done:
		return m.closeErr
	default:
	}
	m.lock()
	defer m.mu.Unlock()
	return fmt.Errorf("poolmgr: still closing, with %d pods left, %d of them waiting for held leases or for MaxFunctionTimeout, and %d evicted pods kept alive: %w",
		m.fleet.remaining(), m.fleet.counts[podlife.Draining], m.holds.open, errors.Join(ctx.Err(), m.presence.err()))
}

func (m *manager) closeReason() Reason {
	if m.cfg.Handover {
		return ReasonHandedOver
	}
	return ReasonClosed
}

// finishClosing waits for the pods to go, whose requests may need so long, then ends the heartbeat, which must outlive them.
func (m *manager) finishClosing(requests time.Duration) {
	defer close(m.done)
	defer m.stop()

	drain, cancel := context.WithTimeout(m.ctx, requests+health.OutagePatience)
	defer cancel()
	m.await(drain, func() bool { return m.fleet.remaining() == 0 && m.replicas.leave() && m.holds.open == 0 })
	sweep, cancel := context.WithTimeout(m.ctx, farewellPatience)
	defer cancel()
	m.await(sweep, func() bool { return m.leftovers.deletes+m.presence.calls == 0 })

	m.lock()
	var unfinished error
	if left := m.fleet.remaining() + m.leftovers.abandoned + m.replicas.unclaimed(); left > 0 {
		unfinished = errors.Join(fmt.Errorf("%d pods are left for another instance to clean up", left), m.presence.err())
	}
	m.mu.Unlock()
	clean, err := m.presence.leave()

	m.lock()
	defer m.mu.Unlock()
	if err := errors.Join(unfinished, m.leftovers.endHandover(clean), err); err != nil {
		m.closeErr = fmt.Errorf("poolmgr: closing: %w", err)
	}
}
