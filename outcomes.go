package poolmgr

import (
	"fmt"
	"time"

	"github.com/poolmgr/poolmgr/internal/health"
	"github.com/poolmgr/poolmgr/internal/keepalive"
)

// This file is what a function learns from its pods: that one has loaded, has failed to, or was lost.

// loaded notes a pod that has begun to serve, and reports whether the one that its attempt replaces
// must now drain. The attempt is nil if another instance loaded it.
func (f *function) loaded(p *pod, a *attempt) (replaced bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.warmedUp, p.use.batch = true, f.health.Loaded(f.pool.now)
	if f.history == nil && f.pool.cfg.KeepAlive != nil {
		f.history = new(keepalive.History)
	}
	if a == nil {
		return false
	}
	if f.outlook.Loaded(f.pool.now, a.event.Total-a.event.Wait); a.event.ColdStart {
		f.coldStarts++
		f.history.Delayed(a.event.Total)
	}
	if old := a.replaces; old != nil && !old.Slot().Spent() {
		replaced = old.Slot().InService()
		f.serving.Replace(old, p) // even if it has gone meanwhile, or replacing would keep an unused function for ever
	}
	return replaced
}

// loadFailed backs the function off, and reports whether its callers are to be told.
func (f *function) loadFailed(a *attempt) (told bool) {
	end, blame := &EndError{Pod: a.event.Pod, Reason: ReasonLoadFailed, Detail: a.event.Err.Error(), Output: a.output}, a.blame
	if death := a.pod.death; death != nil {
		end.Cause = death.Cause
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	kind := ErrCannotStart
	if blame <= health.BadPod {
		kind = ErrLoadFailed
	}
	f.health.LoadFailed(f.pool.now, blame, &remoteError{fmt.Sprintf("%v: pod %v", kind, end), []error{kind, a.event.Err, end}}, f.pool.random)
	f.task.MarkDirty()
	return f.health.Allowance(f.pool.now, false).Refusal != nil
}

// lost counts a serving pod's loss against the function. A single-use pod that has had its lease
// owes nothing more. The end is nil for a Discard, which callers are not failed for.
func (f *function) lost(p *pod, end *EndError) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if !p.Slot().Spent() && p.adoptedFrom == "" {
		f.health.Lost(f.pool.now, p.loadedAt, p.use.batch, lossError(p, end), f.pool.random)
	}
}

// retell has callers hear what a dead pod printed.
func (f *function) retell(p *pod) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.health.Retell(p.use.batch, lossError(p, p.death))
}

func lossError(p *pod, end *EndError) error {
	if end == nil {
		return nil
	}
	return fmt.Errorf("%w: a pod was lost %v after it loaded: %w", ErrLoadFailed, (p.pool.now - p.loadedAt).Round(time.Millisecond), end)
}

// replaceHung reports whether a pod that does not answer may be replaced now.
func (f *function) replaceHung() bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.limits.mode == Shared && f.health.ReplaceHung(f.pool.now, f.pool.random)
}
