package poolmgr

import "github.com/poolmgr/poolmgr/internal/keepalive"

// This file is how a function follows its keep-alive plan, as far as Adaptive.Budget allows.

func newBudget(policy KeepAlive) *keepalive.Budget {
	if policy == nil || policy.budget() == 0 {
		return nil
	}
	return &keepalive.Budget{Timeout: policy.budget()}
}

// look describes the function to the budget. It needs the lock.
func (f *function) look() keepalive.Look {
	p := f.pool
	return keepalive.Look{
		Now: p.now, LastUsed: f.lastUsed,
		FixedUntil: p.reapTime(f.lastUsed - f.history.Delay() + p.budget.Timeout),
		StepUntil:  p.reapTime(p.now + keepalive.ShortGap/2),
		Fee:        f.outlook.LoadTime() + p.size.ClaimCost(),
	}
}

// keepUntil returns when the function's last pod should go. It needs the lock.
func (f *function) keepUntil() instant {
	if b := f.pool.budget; b != nil {
		return b.KeepUntil(f.history, f.look())
	}
	return f.lastUsed + f.history.Plan(f.pool.cfg.IdleTimeout).KeepUntil(f.pool.now-f.lastUsed)
}

// expectCall has a function whose last pod is gone get another ahead of its next call, if that is
// the plan. It needs the lock.
func (f *function) expectCall() {
	now := f.pool.now
	if b, sound := f.pool.budget, f.health.Err(now) == nil; b != nil {
		b.Sleep(f.history, f.look(), sound)
		f.task.MarkDirty()
	} else if at := f.lastUsed + f.history.Plan(f.pool.cfg.IdleTimeout).WarmAt; at > now && sound {
		f.outlook.Expect(at)
		f.task.MarkDirtyAt(at)
	}
}

// settleBudget books what the function has saved, and asks for the pod of an expected call once that is due and paid for.
func (f *function) settleBudget() {
	if f.pool.budget == nil {
		return
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.history != nil {
		warm, again := f.pool.budget.Settle(f.history, f.look(), f.inUse())
		if f.task.MarkDirtyAt(again); warm {
			f.outlook.Expect(f.pool.now)
			f.task.MarkDirty()
		}
	}
}
