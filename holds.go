package poolmgr

import (
	"context"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/podlife"
	"github.com/poolmgr/poolmgr/internal/shrink"
)

// holds keeps a pod that someone else is deleting, as in a node's drain, alive while this instance
// may have requests on it. Each replica holds for itself, so a home's crash cuts no borrower's request.
type holds struct {
	m    *manager
	open shrink.Map[string, context.CancelFunc] // by pod
}

func (h *holds) sawPod(status backend.Status) {
	m, pod := h.m, status.Pod
	if status.Phase != backend.Deleting || m.nodes.backend == nil || h.open.Get(pod.Name) != nil || !h.needed(pod.Name) || m.ctx.Err() != nil {
		return
	}
	ctx, cancel := context.WithCancel(m.ctx)
	h.open.Set(pod.Name, cancel)
	m.wg.Go(func() {
		if err := m.nodes.backend.Hold(ctx, pod); err != nil && ctx.Err() == nil {
			m.lock()
			defer m.mu.Unlock()
			m.report.warn("a pod is being deleted under its requests, and cannot be held", status.Record.Environment, "pod", pod.Name, "error", err)
		}
	})
}

func (h *holds) needed(name string) bool {
	p := h.m.fleet.pods.Get(name)
	return p != nil && p.function != nil && p.life.State() <= podlife.Draining || h.m.replicas != nil && h.m.replicas.callers.byPod.Has(name)
}

// review ends a pod's hold, if it has one that is no longer needed.
func (h *holds) review(name string) {
	if end := h.open.Get(name); end != nil && !h.needed(name) {
		end()
		h.open.Delete(name)
	}
}
