package poolmgr

import (
	"cmp"
	"time"

	"github.com/poolmgr/poolmgr/internal/format"
)

// A KeepAlive is a policy for how long a function keeps its last pod. Only this package
// implements it: see [Adaptive].
type KeepAlive interface {
	validate() error
	// capacity is how many functions with no pod are remembered. It is positive.
	capacity() int
	// budget is the fixed timeout whose cost bounds the policy's, or zero.
	budget() time.Duration
}

// Adaptive is a [KeepAlive] that learns each function's gaps between calls. It keeps the last
// pod only as long as that pays, and specializes one again just before the next expected call.
// It spends up to an hour of an idle pod to avoid one cold start. Until it has seen a gap of a
// minute or more, it keeps the pod for about 35 minutes, or IdleTimeout if that is longer.
type Adaptive struct {
	// MaxFunctions bounds how many functions with no pod are remembered. Only those that have
	// loaded are. The default is 100,000.
	MaxFunctions int
	// Budget, if set, is a fixed idle timeout whose cost the policy never exceeds: from the
	// Manager's start to any moment, its functions' last pods are idle for no longer in all than
	// under that timeout. The policy keeps a pod longer only with time that it has saved on others,
	// and spends less on a cold start as those savings run low. The default is no limit.
	Budget time.Duration
}

func (a Adaptive) validate() error {
	return cmp.Or(notNegative("Adaptive.MaxFunctions", a.MaxFunctions), notNegative("Adaptive.Budget", a.Budget))
}

func (a Adaptive) capacity() int         { return cmp.Or(a.MaxFunctions, 100_000) }
func (a Adaptive) budget() time.Duration { return min(a.Budget, format.Longest) }
