package poolmgr

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/identity"
)

// A Function says what a request is for. It is cheap to build on every request: code and
// secrets are not in it. The limits of the latest call apply to new leases. Do not compare
// Functions or use them as map keys, since Spec may hold anything.
type Function struct {
	// Name, Version, Environment and Tenant together are the identity: a pod serves only one. Each
	// is UTF-8 of at most 1024 bytes, without control characters. Version and Tenant may be empty.
	Name, Version, Environment string

	// Concurrency is how many leases one pod holds at a time. Zero means the environment's.
	// If that is zero too there is no limit, so one pod serves every request.
	Concurrency int
	// MaxPods caps the function's pods, from claim to deletion: in this instance, or with
	// [Config.Peers] in all. Zero means the environment's MaxPodsPerFunction. If neither is set,
	// a replica that cannot reach the function's home gives it pods of its own.
	MaxPods int
	// IdleTimeout is how long an unused pod is kept. Zero means the Config's. A function that
	// sets it is exempt from [Config.KeepAlive].
	IdleTimeout time.Duration
	// Mode says how pods are shared. The default is Shared. It cannot change while the
	// function has pods or waiters.
	Mode Mode

	// ExistingOnly makes this call fail with [ErrNoPod] rather than specialize a new pod.
	// Like any other call, it sets the function's limits, so pass the same ones.
	ExistingOnly bool
	// Spec is passed to the Specializer. The latest is kept, to specialize ahead of requests.
	Spec any

	// Tenant is whose function it is. When pods are scarce tenants take turns, and [Config.Quota]
	// limits each. Functions with no tenant take their turns as one, and have no quota.
	Tenant string
	// Labels are put on each new pod before the function loads. The pods that it has keep theirs,
	// so change the Version too if they must not. The Backend must be a [backend.Labeler].
	Labels Labels
	// MaxLife is how long after its load a pod drains, however busy it is: at least a second, or
	// zero for no limit. It survives a handover, as far as the instances' clocks agree. Unless the
	// function is Stateful, a replacement is loaded shortly before, where caps allow.
	MaxLife time.Duration
}

// A Mode says how a function's pods are shared between requests.
type Mode int

// The modes of a function.
const (
	// Shared pods serve many requests, and one is as good as another.
	Shared Mode = iota
	// SingleUse pods serve one lease and are then deleted. Use it for untrusted code.
	SingleUse
	// Stateful functions have one pod, which neither a cap nor a template change takes away.
	// It goes when it fails, idles out, is discarded or evicted, or its environment is removed.
	Stateful
)

// String returns "shared", "single-use" or "stateful".
func (m Mode) String() string {
	switch m {
	case Shared:
		return "shared"
	case SingleUse:
		return "single-use"
	case Stateful:
		return "stateful"
	}
	return fmt.Sprintf("Mode(%d)", int(m))
}

// MarshalText returns what String does.
func (m Mode) MarshalText() ([]byte, error) { return []byte(m.String()), nil }

// UnmarshalText accepts "shared", "single-use" and "stateful". Any other text is [ErrInvalid].
func (m *Mode) UnmarshalText(text []byte) error {
	for mode := range Stateful + 1 {
		if mode.String() == string(text) {
			*m = mode
			return nil
		}
	}
	return invalid("Function.Mode", "is %.100q; use shared, single-use or stateful", text)
}

// A Specializer loads a function into a warm pod.
type Specializer interface {
	// Specialize returns nil once the pod serves the function. Its context carries the values
	// of a waiting caller's, but not that caller's deadline: it ends after the environment's
	// SpecializeTimeout, or when the pod is lost or no longer wanted. It is called from many
	// goroutines. An error blames the function unless it wraps [ErrNotStarted] or [ErrBadPod].
	// A panic counts as such an error.
	Specialize(context.Context, backend.Pod, Function) error
}

// A Redactor is a [Specializer] that gives pods secrets, and so must see what a pod has printed
// before [Config.OutputLines] puts that in an error or an event.
type Redactor interface {
	// Redact returns the output without the function's secrets. If it fails, none of it is shown.
	Redact(ctx context.Context, fn Function, output string) (string, error)
}

// SpecializerFunc makes a function a [Specializer].
type SpecializerFunc func(context.Context, backend.Pod, Function) error

// Specialize calls f.
func (f SpecializerFunc) Specialize(ctx context.Context, pod backend.Pod, fn Function) error {
	return f(ctx, pod, fn)
}

// key is a function's identity.
type key = identity.Key

func (f *Function) key() key {
	return key{Tenant: f.Tenant, Name: f.Name, Version: f.Version, Environment: f.Environment}
}

func asFunction(k key, l limits, spec any) Function {
	return Function{
		Tenant: k.Tenant, Name: k.Name, Version: k.Version, Environment: k.Environment, Spec: spec,
		Concurrency: l.concurrency, MaxPods: l.maxPods, IdleTimeout: l.idleTimeout, MaxLife: l.maxLife, Mode: l.mode, Labels: l.labels,
	}
}

func functionError(k key, err error) error { return fmt.Errorf("poolmgr: %s: %w", k.Describe(), err) }

// limits are the settings of a function that outlast a call.
type limits struct {
	concurrency, maxPods int
	idleTimeout, maxLife time.Duration
	mode                 Mode
	labels               Labels
}

func (f *Function) limits() limits {
	return limits{f.Concurrency, f.MaxPods, f.IdleTimeout, f.MaxLife, f.Mode, f.Labels}
}

// within fills in what the function leaves to its environment.
func (l limits) within(env *Environment) limits {
	l.concurrency = cmp.Or(l.concurrency, env.Concurrency)
	l.maxPods = cmp.Or(l.maxPods, env.MaxPodsPerFunction)
	if l.mode == SingleUse {
		l.concurrency = 1
	}
	return l
}

func (f *Function) validate() error {
	switch {
	case f.Mode < Shared || f.Mode > Stateful:
		return invalid("Function.Mode", "is %d; use Shared, SingleUse or Stateful", int(f.Mode))
	case f.Mode == SingleUse && f.Concurrency > 1:
		return invalid("Function.Concurrency", "is %d, but a SingleUse pod serves one lease", f.Concurrency)
	case f.Mode == Stateful && f.MaxPods > 1:
		return invalid("Function.MaxPods", "is %d, but a Stateful function has one pod", f.MaxPods)
	case f.MaxLife != 0 && f.MaxLife < time.Second:
		return invalid("Function.MaxLife", "is %v; the least is 1s", f.MaxLife)
	}
	_, labelsErr := f.Labels.parse()
	return cmp.Or(
		labelsErr,
		checkText("Function.Tenant", f.Tenant),
		checkName("Function.Name", f.Name),
		checkText("Function.Version", f.Version),
		checkName("Function.Environment", f.Environment),
		notNegative("Function.Concurrency", f.Concurrency),
		notNegative("Function.MaxPods", f.MaxPods),
		notNegative("Function.IdleTimeout", f.IdleTimeout),
	)
}
