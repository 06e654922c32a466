package poolmgr

import (
	"context"
	"fmt"
	"log/slog"
	"sync"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/podlife"
	"github.com/poolmgr/poolmgr/internal/silence"
)

// nodes finds dead nodes, and gives up what is on them. Package silence decides, and this makes its probes.
type nodes struct {
	m        *manager
	backend  backend.Nodes // nil if the backend has none
	detector silence.Detector
}

func (n *nodes) sawPod(status backend.Status, watch uint64) {
	if n.backend == nil {
		return
	}
	if n.detector.Saw(status, watch); !status.Stale {
		return
	}
	n.hint(status.Pod.Name)
	// Nothing will be heard of the pods that were to start there, and they would fill their pools.
	for _, name := range n.detector.Pods(status.Pod.Node) {
		if p := n.m.fleet.pods.Get(name); p != nil && p.life.State().Generic() {
			n.m.fleet.drain(p, ReasonLost)
		}
	}
}

// hint notes that a pod has been silent.
func (n *nodes) hint(pod string) { n.detector.Hint(n.m.now, pod, false) }

// step starts a round of probes, and reports whether one was due.
func (n *nodes) step() bool {
	m := n.m
	round, ok := n.detector.Next(m.now)
	if !ok {
		return false
	}
	m.wg.Go(func() {
		ctx, cancel := context.WithTimeout(m.ctx, silence.Patience)
		defer cancel()
		var probes sync.WaitGroup
		answered := make([]bool, len(round.Pods))
		for i, pod := range round.Pods {
			probes.Go(func() { answered[i] = n.backend.Probe(ctx, pod) == nil })
		}
		probes.Wait()
		m.lock()
		defer m.unlock()
		if doubted, changed := n.detector.Done(m.now, round, answered); doubted {
			m.replicas.shareDoubt(round.Pods[0].Name)
		} else if changed && m.ctx.Err() == nil {
			n.judged(round.Node)
		}
	})
	return true
}

// judged follows a change of the verdict on a node.
func (n *nodes) judged(node string) {
	m, verdict := n.m, n.detector.Verdict(node)
	switch verdict {
	case silence.Sound:
		m.report.log(slog.LevelInfo, "a node is no longer in doubt", "node", node)
	case silence.Unclear:
		m.report.warn("pods do not answer, but the fault may be on this side", "", "node", node)
	default:
		m.report.log(slog.LevelWarn, "a node does not answer, while others do", "node", node)
	}
	for _, name := range n.detector.Pods(node) {
		p := m.fleet.pods.Get(name)
		if p != nil {
			p.task.MarkDirty()
		}
		switch err := silentNode(name, node); {
		case verdict != silence.Suspect:
		case m.replicas != nil:
			m.replicas.callers.interrupt(name, err)
		case p != nil && p.stateful(): // tend gives up any other
			p.interrupt(err)
		}
	}
	for _, pool := range m.pools {
		for _, p := range pool.templates.pods() {
			p.task.MarkDirty()
		}
	}
}

func silentPod(pod, node string) *EndError {
	return lostPod(pod, backend.Cause{Kind: backend.NodeLost}, "nothing answers on "+node)
}

// silentNode is the error of that pod's leases.
func silentNode(pod, node string) error {
	return fmt.Errorf("%w: %w: %w", ErrPodLost, ErrNodeSilent, silentPod(pod, node))
}

// tend gives up a pod that is no good where it is, and has one probed whose load takes long.
func (n *nodes) tend(p *pod) {
	m, state, node := n.m, p.life.State(), p.status.Pod.Node
	least := silence.Avoided
	if state > podlife.Specializing {
		least = silence.Suspect
	}
	switch {
	case n.backend == nil, p.dead(), state == podlife.Adopting, state > podlife.Draining:
	case n.detector.Verdict(node) >= least && (!p.stateful() || state <= podlife.Specializing):
		p.fail(silentNode(p.info.Name, node))
		m.fleet.takeForDead(p, silentPod(p.info.Name, node))
	case state == podlife.Blocked && p.placement != nil && p.placement != n.detector.Placement():
		m.fleet.drain(p, ReasonOutdated) // the node that it must avoid may be all that it lacks
	case state == podlife.Specializing:
		if m.now >= p.life.Since()+SilentAfter {
			n.hint(p.info.Name)
		}
		p.task.MarkDirtyAt(m.now + SilentAfter)
	}
}
