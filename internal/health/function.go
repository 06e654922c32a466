package health

import (
	"math/rand/v2"
	"time"

	"github.com/poolmgr/poolmgr/internal/backoff"
)

// A Blame says whose fault a failed load was.
type Blame int

// Who can be blamed.
const (
	Code       Blame = iota // the function itself
	BadPod                  // the pod broke in mid-load
	DeafPod                 // it never listened
	GonePod                 // it had been deleted
	Unrecorded              // the backend did not record the claim
)

const (
	// MaxBadPods and maxGonePods are how many such pods in a row a function may spend before its
	// callers are told.
	MaxBadPods  = 3
	maxGonePods = 32
	// freeLosses is how many young pods a function may lose in a row with no back-off.
	freeLosses = 3
)

var (
	codePauses      = backoff.Policy{First: time.Second, Most: 2 * time.Minute}
	blamelessPauses = backoff.Policy{First: time.Second, Most: 2 * time.Second}
	hangPauses      = backoff.Policy{First: time.Minute, Most: time.Hour}
	lossPauses      = backoff.Policy{First: time.Second, Most: young}
)

// A Function is how one function version's pods have fared. The zero value has had none.
type Function struct {
	err               error // of the latest load
	badPods, gonePods int
	loads             backoff.Streak

	// Pods that load between one loss and the next are one batch, and lengthen the pause once.
	lossErr   error
	lostPods  int
	losses    int           // batches
	lossUntil time.Duration // when the pause ends
	probation time.Duration // how long a pod must live to end the run of losses
	clearAt   time.Duration // when that run is over
	batch     uint32
	onTrial   bool // a pod has loaded since the latest loss
	loaded    bool // one ever has

	hangs backoff.Streak // of pods that were replaced because they did not answer
}

// Loaded notes a successful load, and returns the pod's batch.
func (f *Function) Loaded(now time.Duration) uint32 {
	f.loaded, f.err, f.badPods, f.gonePods, f.loads = true, nil, 0, 0, backoff.Streak{}
	if !f.onTrial {
		f.onTrial, f.clearAt = true, min(f.clearAt, now+f.probation)
	}
	return f.batch
}

// LoadFailed notes a failed load. A pod's fault costs callers only the next try, up to a point.
func (f *Function) LoadFailed(now time.Duration, blame Blame, err error, random *rand.Rand) {
	f.err = err
	switch blame {
	case BadPod, DeafPod:
		if f.badPods++; f.badPods < MaxBadPods {
			return
		}
	case GonePod:
		if f.gonePods++; f.gonePods < maxGonePods {
			return
		}
	}
	if now < f.loads.Until {
		return
	}
	pauses := blamelessPauses
	if blame <= BadPod {
		pauses = codePauses
	}
	f.badPods, f.gonePods = 0, 0
	f.loads.Fail(now, pauses, random)
}

// Lost notes the loss of a pod that had loaded at the given time. Callers get err during the pause
// that may follow; if it is nil, they wait.
func (f *Function) Lost(now, loadedAt time.Duration, batch uint32, err error, random *rand.Rand) {
	age := now - loadedAt
	if age >= young {
		return
	}
	if now >= f.clearAt {
		f.lostPods, f.losses = 0, 0
	}
	if batch == f.batch {
		f.batch++
		if f.losses++; f.losses > freeLosses {
			f.lossUntil = loadedAt + lossPauses.Pause(f.losses-freeLosses, random)
		}
	}
	f.lostPods++
	f.lossErr, f.onTrial = err, false
	f.probation, f.clearAt = min(max(2*age, time.Second), young), now+memory
}

// Retell replaces the error of a pod's loss, of which more has become known.
func (f *Function) Retell(batch uint32, err error) {
	if f.lossErr != nil && f.batch == batch+1 {
		f.lossErr = err
	}
}

// ReplaceHung reports whether a pod that does not answer may be replaced now. The function may
// just be slow, so each such replacement puts off the next, until none has been wanted for long.
func (f *Function) ReplaceHung(now time.Duration, random *rand.Rand) bool {
	if now < f.hangs.Until {
		return false
	}
	if now >= f.hangs.Until+hangPauses.Most {
		f.hangs = backoff.Streak{}
	}
	f.hangs.Fail(now, hangPauses, random)
	return true
}

// Forgive forgets the failures, as when the template has changed.
func (f *Function) Forgive() { *f = Function{loaded: f.loaded, batch: f.batch} }

// Proven reports whether the function has loaded, and has not been failing since.
func (f *Function) Proven(now time.Duration) bool {
	return f.loaded && f.loads.Count == 0 && !f.dying(now)
}

// Known reports whether anything has been learned of the function.
func (f *Function) Known() bool { return f.loaded || f.err != nil }

// BadPods returns how many bad pods in a row the function has had.
func (f *Function) BadPods() int { return f.badPods }

// Err returns why the latest load failed, or why pods keep being lost, or nil.
func (f *Function) Err(now time.Duration) error {
	if f.err == nil && f.dying(now) {
		return f.lossErr
	}
	return f.err
}

// An Allowance is how many pods a function may be loading at once.
type Allowance struct {
	Pods int
	// Until is when a limit may lift, or zero.
	Until time.Duration
	// Refusal, if set, is what callers that need a new pod get meanwhile.
	Refusal error
}

// Allowance returns what the function may risk now, given whether it has a pod that works.
func (f *Function) Allowance(now time.Duration, serving bool) Allowance {
	switch {
	case now < f.loads.Until:
		return Allowance{Until: f.loads.Until, Refusal: f.err}
	case now < f.lossUntil:
		return Allowance{Until: f.lossUntil, Refusal: f.lossErr}
	case f.dying(now) && f.onTrial && serving:
		return Allowance{Until: f.clearAt}
	case f.dying(now), f.loads.Count > 0:
		return Allowance{Pods: 1}
	}
	return Allowance{Pods: Unlimited}
}

func (f *Function) dying(now time.Duration) bool { return f.lostPods > freeLosses && now < f.clearAt }
