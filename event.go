package poolmgr

import (
	"time"

	"github.com/poolmgr/poolmgr/backend"
)

// An Event is something that happened in a Manager: a [Specialization], a [PodRemoved] or a
// [PodAdopted]. Later releases may add kinds, so ignore those that you do not know.
type Event interface{ event() }

// A Specialization reports one attempt to load a function into a pod, successful or not.
type Specialization struct {
	// Function, Version and Environment identify the function.
	Function, Version, Environment string
	// Pod is the pod's name.
	Pod string
	// ColdStart says that a caller was waiting for it. It is false for work done ahead of
	// requests: a floor, a keep-alive policy or a new template.
	ColdStart bool
	// Wait is how long the first of those callers had waited for a warm pod. It is zero when the
	// pool had one.
	Wait time.Duration
	// Load is the time in the Specializer, retries included. Mark is the time that the backend
	// took to record the claim. The two run side by side. Mark is zero if the pod was reserved
	// and nobody waited for that.
	Load, Mark time.Duration
	// Total is the time from the start of the wait to the end of both.
	Total time.Duration
	// Err is why the attempt failed, or nil.
	Err error
	// Canceled says that it failed only because the pod was no longer wanted, as after Evict or Close.
	Canceled bool
	// Tenant is the function's.
	Tenant string
}

// A PodRemoved reports that a pod is no longer this instance's, or that this instance has
// deleted a pod that an old one left.
type PodRemoved struct {
	// Function, Version and Environment identify what the pod served. The first two are empty
	// for a generic pod.
	Function, Version, Environment string
	// Pod is the pod's name.
	Pod string
	// Reason says why.
	Reason Reason
	// Cause is what it died of, if it died.
	Cause backend.Cause
	// Output is the last lines of a pod that died, with [Config.OutputLines].
	Output string
	// Tenant is the function's.
	Tenant string
}

// A PodAdopted reports that this instance has taken over a pod that another one left.
type PodAdopted struct {
	// Function, Version and Environment identify what the pod serves. The first two are empty
	// for a warm pod.
	Function, Version, Environment string
	// Pod is the pod's name.
	Pod string
	// Tenant is the function's.
	Tenant string
}

func (Specialization) event() {}
func (PodRemoved) event()     {}
func (PodAdopted) event()     {}

// A Reason says why a pod was removed. There are few, so it suits a metric's label. Later
// releases may add some.
type Reason string

// The reasons for which a pod is removed.
const (
	ReasonIdle       Reason = "idle"        // it, or its pool, was unused for too long
	ReasonSurplus    Reason = "surplus"     // its pool shrank, or its function's MaxPods fell
	ReasonCap        Reason = "cap"         // it made room under a cap or a quota
	ReasonUsed       Reason = "used"        // it was single-use, and its lease ended
	ReasonDiscarded  Reason = "discarded"   // the host called Discard
	ReasonHung       Reason = "hung"        // its requests kept timing out
	ReasonEvicted    Reason = "evicted"     // the host called Evict or RemoveEnvironment
	ReasonEndOfLife  Reason = "end-of-life" // it reached its function's MaxLife
	ReasonOutdated   Reason = "outdated"    // its environment's template changed, or its node stopped reporting
	ReasonLoadFailed Reason = "load-failed" // it could not be specialized
	ReasonLost       Reason = "lost"        // it never started, failed, or was taken away
	ReasonClosed     Reason = "closed"      // the Manager closed
	ReasonHandedOver Reason = "handed-over" // it was left for a successor, or moved to another replica
	ReasonUnadopted  Reason = "unadopted"   // it is Stateful and was left for a successor, but no running one took it
	ReasonLeftover   Reason = "leftover"    // an old instance left it
	ReasonWrittenOff Reason = "written-off" // it has a limit, and a replica that crashed or fell silent may have had a request on it
	ReasonFailedOpen Reason = "failed-open" // it stood in while its function's home could not answer
)
