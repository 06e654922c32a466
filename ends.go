package poolmgr

import (
	"cmp"
	"fmt"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/podlife"
)

// An EndError says how a pod ended. Find it with [errors.As]: in [Lease.Err], in the [ErrNoPod] of
// a session that has gone, and in an [ErrLoadFailed].
type EndError struct {
	// Pod is the pod's name.
	Pod string
	// Reason is why it was removed, and Cause what it died of, if it died.
	Reason Reason
	Cause  backend.Cause
	// Detail says that for a person.
	Detail string
	// Output is the last lines that it printed, with [Config.OutputLines].
	Output string
}

func (e *EndError) Error() string {
	if e.Output == "" {
		return e.Pod + ": " + e.Detail
	}
	return e.Pod + ": " + e.Detail + "; its last lines:\n" + e.Output
}

// lostPod is the end of a pod that was taken away or failed.
func lostPod(name string, cause backend.Cause, detail string) *EndError {
	return &EndError{Pod: name, Reason: ReasonLost, Cause: cause, Detail: detail}
}

// deletedPod is the end of a pod that someone else has deleted.
func deletedPod(name string) *EndError {
	return lostPod(name, backend.Cause{Kind: backend.Disrupted}, "it was deleted")
}

func movedPod(name string) *EndError { return lostPod(name, backend.Cause{}, "its address changed") }

func takenPod(name string) *EndError {
	return lostPod(name, backend.Cause{}, "another instance took it")
}

// reportedEnd is the end of a pod that is Failed or Deleting.
func reportedEnd(s backend.Status) *EndError {
	if s.Phase == backend.Failed {
		return lostPod(s.Pod.Name, s.Cause, cmp.Or(s.Reason, "it failed"))
	}
	end := deletedPod(s.Pod.Name)
	end.Cause = cmp.Or(s.Cause, end.Cause)
	return end
}

var reasonDetails = map[Reason]string{
	ReasonIdle: "it was idle for too long", ReasonEvicted: "the host evicted it", ReasonDiscarded: "the host discarded it",
	ReasonEndOfLife: "it had reached Function.MaxLife",
}

// end says what is known of the end of a pod that is going.
func (p *pod) end() *EndError {
	end := EndError{Pod: p.info.Name, Detail: cmp.Or(reasonDetails[p.reason], "it was removed as "+string(p.reason))}
	if p.death != nil {
		end = *p.death
	} else if p.reason == ReasonEndOfLife {
		end.Cause.Kind = backend.EndOfLife
	}
	end.Reason = cmp.Or(p.reason, ReasonLost)
	return &end
}

// died notes the first news of a pod's death, unless the Manager was removing it anyway.
func (p *pod) died(end *EndError) {
	if p.death == nil && p.life.State() <= podlife.Draining {
		p.death = end
	}
}

// rememberedEnds is how many sessions' ends are kept.
const rememberedEnds = 10_000

// ends remembers how the latest sessions ended.
type ends struct{ *simplelru.LRU[key, *EndError] }

func newEnds() ends { return ends{newLRU[key, *EndError](rememberedEnds)} }

// note takes in what is known of a pod that is going.
func (e ends) note(p *pod) {
	switch {
	case !p.stateful() || p.template != nil || p.reason == "": // it never held a session
	case p.reason == ReasonHandedOver:
		e.Remove(p.function.key)
	default:
		e.Add(p.function.key, p.end())
	}
}

// noPod returns the error for a call that sets ExistingOnly.
func (e ends) noPod(k key) error {
	if end, ok := e.Peek(k); ok {
		return fmt.Errorf("%w: its last was %w", ErrNoPod, end)
	}
	return ErrNoPod
}
