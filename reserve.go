package poolmgr

import (
	"errors"
	"fmt"
	"math"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/podlife"
	"github.com/poolmgr/poolmgr/internal/writer"
)

// This file is Environment.Reserve. A cold start waits for its mark only so that a successor knows
// which pods may be running a request. A reserved pod's record says that beforehand, and its true
// record follows the claim, in keepRecord. A pod is never recorded as warm again by the same owner,
// since that write could land late, under a request.

// nextToReserve returns a warm pod if too few are reserved of the template that fills the pool, or nil.
func (p *pool) nextToReserve() *pod {
	if p.env.Reserve == 0 {
		return nil
	}
	state := p.snapshot()
	if t := p.templates.of(state.Source()); t.reserving < min(p.env.Reserve, t.warm.Len()) {
		for warm := range t.warm.All() {
			if warm.record.State != backend.StateReserved {
				return warm
			}
		}
	}
	return nil
}

// reserved counts the warm pods that are stored as reserved.
func (t *template) reserved() (n int) {
	if t == nil || t.reserving == 0 {
		return 0
	}
	for p := range t.warm.All() {
		if p.reserved {
			n++
		}
	}
	return n
}

// reserving counts a warm pod that is about to be reserved.
func (ts *templates) reserving(p *pod) {
	p.template.reserving++
	ts.pool.task.MarkDirty()
}

// reserved puts a pod at the front of its pool.
func (ts *templates) reserved(p *pod) { p.template.warm.Set(&p.place, math.MinInt64+p.place.Rank()) }

// reserve begins to record a warm pod as reserved.
func (fl *fleet) reserve(p *pod) {
	p.pool.templates.reserving(p)
	fl.write(p, backend.StateReserved)
}

// endReserving notes that a pod is now stored as reserved.
func (fl *fleet) endReserving(p *pod) {
	if p.life.State() == podlife.Warm {
		p.reserved = true
		p.pool.templates.reserved(p)
	}
}

// retrying takes in a write that has failed and will be repeated. A pod whose true record is
// refused must not go on serving without it.
func (fl *fleet) retrying(p *pod, result writer.Result) {
	if errors.Is(result.Err, backend.ErrRefused) && p.life.State() == podlife.Serving && fl.unmarked(p) {
		fl.lost(p, lostPod(p.info.Name, backend.Cause{}, fmt.Sprintf("%v: %v", errUnmarked, result.Err)))
	}
}

// unmarked reports whether the store still has a function's pod as reserved.
func (fl *fleet) unmarked(p *pod) bool {
	return fl.writer.Stored(p.writes).State == backend.StateReserved
}

// needsMark reports whether the function may use even a reserved pod only once its true record is
// stored. A successor must find state, a network policy must find labels, and a new home must find
// every pod that counts against a limit.
func (f *function) needsMark() bool {
	return f.limits.mode == Stateful || f.limits.labels != "" || f.exact
}
