package poolmgr

import (
	"cmp"
	"errors"
	"fmt"
	"time"
)

// An Environment is a named kind of generic runtime, and the pool of warm pods that run it.
type Environment struct {
	// Name is what a Function refers to: UTF-8 of at most 1024 bytes, without control characters.
	Name string
	// Template describes a pod, in the backend's own type. Do not change it after passing it in.
	Template any
	// Specializer loads this environment's functions. The default is the Config's.
	Specializer Specializer

	// MinWarm is the pool's size at rest. The default is 3, and negative means none.
	MinWarm int
	// MaxWarm is the size to which demand can grow the pool. The default is four times MinWarm,
	// or 4 if that is none. Negative means that no pod is ever started ahead of a request.
	MaxWarm int
	// Eager fills the pool now and keeps it. By default the pool is made at the first request
	// and removed when the environment has been unused for IdleTimeout.
	Eager bool
	// Reserve is how many of the pool's next pods are recorded ahead of their claim. A cold start on
	// one waits for no write to the backend, and so works while that is down. The price is that after
	// a crash they stay for Config.MaxFunctionTimeout, where other warm pods go at once.
	//
	// Stateful functions and those with Labels still wait for the write. With Config.Peers, so do
	// those under a Function.MaxPods, a MaxPodsPerFunction or a quota.
	Reserve int

	// MaxPods caps the environment's pods in this instance, as Config.MaxPods caps them all.
	// The default is no cap.
	MaxPods int
	// Concurrency is the default for Function.Concurrency. Zero means no limit.
	Concurrency int
	// MaxPodsPerFunction is the default for Function.MaxPods. Its own default is 100.
	MaxPodsPerFunction int

	// StartTimeout is how long a pod may take to become ready, image pull included, before it
	// is replaced. A pod that waits on a known obstacle is kept. The default is 5 minutes.
	StartTimeout time.Duration
	// SpecializeTimeout bounds the loading of a function into one pod. A runtime has a third of
	// it to start listening. The default is 1 minute.
	SpecializeTimeout time.Duration
}

const defaultMaxPodsPerFunction = 100

// maxPoolSize is far beyond any cluster. It keeps a slip from creating pods without end.
const maxPoolSize = 1_000_000

// complete checks the Environment, fills in its defaults, and returns its template's fingerprint.
func (env *Environment) complete(cfg *Config) (string, error) {
	if isNil(env.Specializer) {
		env.Specializer = cfg.Specializer
	}
	switch {
	case isNil(env.Specializer):
		return "", invalid("Environment.Specializer", "is required, since Config.Specializer is not set")
	case env.MinWarm > maxPoolSize:
		return "", invalid("Environment.MinWarm", "is %d; the limit is %d", env.MinWarm, maxPoolSize)
	case env.MaxWarm != 0 && env.MinWarm > max(env.MaxWarm, 0):
		return "", invalid("Environment.MaxWarm", "is %d, less than MinWarm, %d", env.MaxWarm, env.MinWarm)
	}
	env.MinWarm = max(cmp.Or(env.MinWarm, 3), 0)
	env.MaxWarm = min(max(cmp.Or(env.MaxWarm, 4*max(env.MinWarm, 1)), 0), maxPoolSize)
	env.MinWarm = min(env.MinWarm, env.MaxWarm)
	if err := cmp.Or(
		checkName("Environment.Name", env.Name),
		notNegative("Environment.Reserve", env.Reserve),
		notNegative("Environment.MaxPods", env.MaxPods),
		notNegative("Environment.Concurrency", env.Concurrency),
		setDefault("Environment.MaxPodsPerFunction", &env.MaxPodsPerFunction, defaultMaxPodsPerFunction),
		setDuration("Environment.StartTimeout", &env.StartTimeout, 5*time.Minute),
		setDuration("Environment.SpecializeTimeout", &env.SpecializeTimeout, time.Minute),
	); err != nil {
		return "", err
	}
	fingerprint, err := cfg.Backend.Fingerprint(env.Template)
	if err == nil && fingerprint == "" {
		err = errors.New("the backend gave it an empty fingerprint")
	}
	if err != nil {
		return "", fmt.Errorf("%w: Environment.Template: %w", ErrInvalid, err)
	}
	return fingerprint, nil
}

func environmentError(name string, err error) error {
	return fmt.Errorf("poolmgr: environment %.256q: %w", name, err)
}

func (m *manager) SetEnvironment(env Environment) error {
	if err := m.setEnvironment(env); err != nil {
		return environmentError(env.Name, err)
	}
	return nil
}

func (m *manager) setEnvironment(env Environment) error {
	capsFunctions := env.MaxPodsPerFunction != 0
	fingerprint, err := env.complete(&m.cfg)
	if err != nil {
		return err
	}
	m.lock()
	defer m.unlock()
	if m.closed {
		return ErrClosed
	}
	p := m.anyPool(env.Name)
	dropped, changed := p.configure(&env, fingerprint, capsFunctions)
	m.fleet.drainAll(dropped, ReasonOutdated)
	if changed {
		for f := range p.functions.Values() {
			f.review(f.floor)
		}
	}
	if m.replicas != nil {
		m.replicas.configured(p, changed)
	}
	m.leftovers.view.Reconsider(env.Name)
	return nil
}

func (m *manager) RemoveEnvironment(name string) error {
	m.lock()
	defer m.unlock()
	p, err := m.pool(name)
	if err != nil {
		return environmentError(name, err)
	}
	m.shut(p, ReasonEvicted, ErrUnknownEnvironment)
	if m.replicas != nil {
		m.replicas.configured(p, false)
	}
	return nil
}

// pool returns the pool of an environment that takes requests.
func (m *manager) pool(name string) (*pool, error) {
	if m.closed {
		return nil, ErrClosed
	}
	if p := m.pools[name]; p != nil && !p.removed {
		return p, nil
	}
	return nil, ErrUnknownEnvironment
}

// anyPool returns an environment's pool. If the instance lacks the environment, that counts as removed.
func (m *manager) anyPool(name string) *pool {
	if m.pools[name] == nil {
		m.pools[name] = newPool(&m.shared, m.room, name)
	}
	return m.pools[name]
}

// shut drains an environment's pods and fails its waiters. With Peers, its functions may be wanted elsewhere.
func (m *manager) shut(p *pool, reason Reason, err error) {
	if p.removed {
		return
	}
	if m.fleet.drainAll(p.remove(), reason); m.replicas == nil {
		m.shutFunctions(p, reason, err)
	}
	m.leftovers.view.Reconsider(p.env.Name)
}

func (m *manager) shutFunctions(p *pool, reason Reason, err error) {
	for f := range p.functions.Values() {
		f.refuseAll(err)
		m.fleet.drainAll(f.reset(), reason)
	}
}
