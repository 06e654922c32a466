// Package health remembers what has worked and what has failed, and says how many pods each
// template and function may risk next. Every way of losing a pod ends up here, and backs off.
package health

import (
	"errors"
	"math"
	"math/rand/v2"
	"time"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/backoff"
)

const (
	// Patience is how long a known cause must last before callers are told.
	Patience = 3 * time.Second
	// OutagePatience is the same for a backend that fails for no stated reason.
	OutagePatience = 10 * time.Second
	// Unlimited is an allowance that nothing restricts.
	Unlimited = math.MaxInt32

	// secondTries is how many pods may be starting after one mishap, however many callers wait.
	secondTries = 8
	// young is the age up to which a pod's loss casts doubt on what it ran.
	young = 10 * time.Second
	// memory is how long after their last pause failures still count as being in a row.
	memory = time.Minute
)

// A Stage is one of the things that a template's pods must get through, in order.
type Stage int

// The stages.
const (
	Creating Stage = iota + 1 // the create call
	Starting                  // becoming ready
	Staying                   // remaining so until it is claimed
	Loading                   // taking a function
)

var (
	createPauses   = backoff.Policy{First: 200 * time.Millisecond, Most: 4 * time.Second} // asking again costs little
	startPauses    = backoff.Policy{First: 200 * time.Millisecond, Most: 15 * time.Second}
	fallbackPauses = backoff.Policy{First: time.Second, Most: 5 * time.Minute} // nobody waits for these
	swapPauses     = backoff.Policy{First: 30 * time.Second, Most: 30 * time.Minute}
)

// A Template is how one template's pods have fared. The zero value has had none.
type Template struct {
	passed   Stage // the furthest that any pod has got
	problem  error // nil once a pod has passed the stage
	stage    Stage
	refused  bool
	streak   backoff.Streak // pods that were started together count once
	failedAt time.Duration
	lastsAt  time.Duration
	forgetAt time.Duration
	swaps    backoff.Streak
	swapped  bool
}

// A Failure is one pod that did not get through a stage.
type Failure struct {
	Stage Stage
	Born  time.Duration
	Err   error
	// Fallback says that an earlier template can serve meanwhile.
	Fallback bool
}

// Failed backs the template off.
func (t *Template) Failed(now time.Duration, f Failure, random *rand.Rand) {
	if now >= t.forgetAt {
		t.problem, t.streak = nil, backoff.Streak{}
	}
	t.refused = f.Stage == Creating && errors.Is(f.Err, backend.ErrRefused)
	if t.problem == nil {
		t.stage, t.lastsAt = 0, now+Patience
		if f.Stage == Creating && !t.refused {
			t.lastsAt = now + OutagePatience
		}
	}
	t.problem, t.stage = f.Err, max(t.stage, f.Stage)
	if t.streak.Count == 0 || f.Born > t.failedAt {
		pauses := startPauses
		if f.Stage == Creating {
			pauses = createPauses
		} else if f.Fallback {
			pauses = fallbackPauses
		}
		t.streak.Fail(now, pauses, random)
		t.failedAt = now
	}
	if t.forgetAt = max(t.streak.Until, now) + memory; f.Fallback {
		t.forgetAt = math.MaxInt64 // callers need not pay to learn what a spare pod can
	}
}

// Passed notes that a pod got through a stage, which ends a problem with that stage or an earlier one.
func (t *Template) Passed(now time.Duration, stage Stage) {
	t.passed, t.refused = max(t.passed, stage), t.refused && stage != Creating
	if stage == Loading && t.swapped {
		t.swaps, t.swapped = backoff.Streak{}, false
	}
	switch {
	case stage == Loading && t.stage >= Staying, stage == Creating && t.stage == Creating,
		stage == Loading && t.problem == nil:
		t.problem, t.stage, t.streak = nil, 0, backoff.Streak{}
	case stage != Starting || t.stage == Loading:
	case t.stage == Staying && t.Failing(now):
		t.streak.Until, t.forgetAt = now+young, now+young // to see whether this one stays
	default:
		t.Retry()
	}
}

// Retry gives the template the benefit of the doubt. The next failure still counts as one more.
func (t *Template) Retry() { t.problem, t.stage, t.refused, t.streak.Until = nil, 0, false, 0 }

// EndPause lets one more pod be tried now.
func (t *Template) EndPause() { t.streak.Until = 0 }

// Reached reports whether a pod has ever got through the stage.
func (t *Template) Reached(stage Stage) bool { return t.passed >= stage }

// Problem returns why the latest pod did not work, or nil.
func (t *Template) Problem(now time.Duration) error {
	if now >= t.forgetAt {
		return nil
	}
	return t.problem
}

// Failing reports whether the problem has come back after a pause.
func (t *Template) Failing(now time.Duration) bool {
	return t.Problem(now) != nil && t.streak.Count > 1
}

// Troubled reports whether the problem may be the template's own. One failed create is not, if
// others have worked.
func (t *Template) Troubled(now time.Duration) bool {
	return t.Failing(now) || t.Problem(now) != nil && (t.stage != Creating || !t.Reached(Creating))
}

// Flawed reports whether even the template's warm pods are suspect.
func (t *Template) Flawed(now time.Duration) bool {
	return t.Problem(now) != nil && (t.stage == Loading || t.stage == Staying && t.Failing(now))
}

// Refused reports whether the problem is that the backend turns creates down.
func (t *Template) Refused(now time.Duration) bool { return t.refused && t.Problem(now) != nil }

// LastsAt returns when callers should be told of a template that is Failing.
func (t *Template) LastsAt() time.Duration { return t.lastsAt }

// Allowance returns how many pods may be starting at once. If none, it says until when.
func (t *Template) Allowance(now time.Duration) (int, time.Duration) {
	switch {
	case now < t.streak.Until:
		return 0, t.streak.Until
	case t.Failing(now):
		return 1, 0
	case t.Problem(now) != nil:
		return secondTries, 0
	}
	return Unlimited, 0
}

// SlowAfter returns how long a new template's pod may take before an earlier template fills in.
// It grows with each failure, so that a template which is merely slow gets through.
func (t *Template) SlowAfter(usualStart time.Duration) time.Duration {
	return max(young, 4*usualStart) << (2 * min(t.streak.Count, 4))
}

// TrySwap reports whether a working pod may be given up to try this template in its place. After
// each try the next must wait, until a pod has been given up and the template has then loaded.
func (t *Template) TrySwap(now time.Duration, random *rand.Rand) bool {
	if now < t.swaps.Until {
		return false
	}
	t.swaps.Fail(now, swapPauses, random)
	return true
}

// Swapped notes that a working pod was given up. Its successor is of this template, whatever the doubt.
func (t *Template) Swapped() {
	t.swapped = true
	t.Retry()
}
