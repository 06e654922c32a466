package poolmgr

import (
	"context"
	"slices"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/agenda"
	"github.com/poolmgr/poolmgr/internal/podlife"
	"github.com/poolmgr/poolmgr/internal/shrink"
)

// holds keeps a pod that someone else is deleting, as in a node's drain, alive while this instance
// knows of requests that may run on it. No other instance takes such a pod over, so each holds for
// itself, whether or not it still owns or borrows the pod.
type holds struct {
	m      *manager
	byPod  shrink.Map[string, *hold]
	agenda agenda.Agenda[*hold]
	open   int
}

// A hold is open, or stands ready for an eviction.
type hold struct {
	pod       string
	busyUntil instant            // for requests that no lease shows, once the instance has let go of the pod
	end       context.CancelFunc // nil until it is open
	watch     uint64             // the latest that showed the pod, once it is open
	task      agenda.Task[*hold]
}

func (hs *holds) get(name string) *hold {
	h := hs.byPod.Get(name)
	if h == nil {
		h = &hold{pod: name}
		hs.byPod.Set(name, h)
		hs.agenda.Enrol(&h.task, h)
	}
	return h
}

// letGo notes that the instance has stopped owning or borrowing a pod, which may be busy until the given time.
func (hs *holds) letGo(name string, busyUntil instant) {
	if busyUntil > hs.m.now {
		h := hs.get(name)
		h.busyUntil = max(h.busyUntil, busyUntil)
	}
	if h := hs.byPod.Get(name); h != nil {
		hs.review(h)
	}
}

// inUse reports whether the instance owns or borrows the pod for a function.
func (hs *holds) inUse(name string) bool {
	p := hs.m.fleet.pods.Get(name)
	return p != nil && p.function != nil && p.life.State() <= podlife.Draining || hs.m.replicas != nil && hs.m.replicas.callers.byPod.Has(name)
}

// review ends a hold that is no longer needed.
func (hs *holds) review(h *hold) {
	if hs.m.now < h.busyUntil {
		h.task.MarkDirtyAt(h.busyUntil)
	} else if h.end == nil || !hs.inUse(h.pod) {
		hs.drop(h.pod)
	}
}

func (hs *holds) drop(name string) {
	h := hs.byPod.Get(name)
	if h == nil {
		return
	}
	if h.end != nil {
		h.end()
		hs.open--
	}
	h.task.End()
	hs.byPod.Delete(name)
}

func (hs *holds) sawPod(status backend.Status, watch uint64) {
	name := status.Pod.Name
	if status.Phase == backend.Failed {
		hs.drop(name)
	}
	if status.Phase != backend.Deleting || hs.m.nodes.backend == nil || hs.m.ctx.Err() != nil {
		return
	}
	// With no such cause, a pod that the instance has let go of is taken to be deleted by its new owner.
	if h := hs.byPod.Get(name); hs.inUse(name) || h != nil && (h.end != nil || status.Cause.Kind == backend.Disrupted) {
		h = hs.get(name)
		if h.watch = watch; h.end == nil {
			hs.begin(h, status)
		}
	}
}

func (hs *holds) begin(h *hold, status backend.Status) {
	m := hs.m
	ctx, cancel := context.WithCancel(m.ctx)
	h.end = cancel
	hs.open++
	m.wg.Go(func() {
		err := m.nodes.backend.Hold(ctx, status.Pod)
		m.lock()
		defer m.unlock()
		if ctx.Err() != nil {
			return
		}
		if hs.drop(h.pod); err != nil {
			m.report.warn("a pod is being deleted under its requests, and cannot be held", status.Record.Environment, "pod", status.Pod.Name, "error", err)
		}
	})
}

// sawAll ends the holds on pods that went while no watch was running.
func (hs *holds) sawAll(watch uint64) {
	for _, h := range slices.Collect(hs.byPod.Values()) {
		if h.end != nil && h.watch < watch {
			hs.drop(h.pod)
		}
	}
}
