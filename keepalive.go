package poolmgr

import "cmp"

// A KeepAlive is a policy for how long a function keeps its last pod. Only this package
// implements it: see [Adaptive].
type KeepAlive interface {
	validate() error
	// capacity is how many functions with no pod are remembered. It is positive.
	capacity() int
}

// Adaptive is a [KeepAlive] that learns each function's gaps between calls. It keeps the last
// pod only as long as that pays, and specializes one again just before the next expected call.
// It spends up to an hour of an idle pod to avoid one cold start. Until it has seen a gap of a
// minute or more, it keeps the pod for about 35 minutes, or IdleTimeout if that is longer.
type Adaptive struct {
	// MaxFunctions bounds how many functions with no pod are remembered. Only those that have
	// loaded are. The default is 100,000.
	MaxFunctions int
}

func (a Adaptive) validate() error { return notNegative("Adaptive.MaxFunctions", a.MaxFunctions) }
func (a Adaptive) capacity() int   { return cmp.Or(a.MaxFunctions, 100_000) }
