package poolmgr

import (
	"sync"
	"time"

	"github.com/poolmgr/poolmgr/internal/silence"
)

// A Sign is what a request has learned of its pod. Package proxy reports these itself.
type Sign int

// The signs.
const (
	// Answered means that the response has begun, whatever its status.
	Answered Sign = iota + 1
	// Silent means that nothing has come from the pod for [SilentAfter]. Report it again each time
	// that passes. It harms no slow function: the Manager probes the pod, and acts only if several
	// pods of its node are silent while those of other nodes answer.
	Silent
	// Unreachable means that a connection was neither accepted nor refused. The pod is discarded,
	// unless it is Stateful, or so many are silent that the fault may be the host's own.
	Unreachable
	// TimedOut means that the pod took the request, and was given up on before it answered. After
	// three with no Answered between them, a Shared pod is replaced. For each function, the next
	// such replacement waits for a pause that doubles from a minute to an hour.
	TimedOut
)

// SilentAfter is how long a request should wait for its pod before it reports [Silent].
const SilentAfter = time.Second

// mostTimeouts in a row show that a pod hangs.
const mostTimeouts = 3

// Report tells the Manager what the lease's request has learned, so that it finds pods that hang
// and nodes that have died. It does not end the lease, and waits for nothing.
func (l *Lease) Report(sign Sign) {
	switch {
	case l.empty():
	case sign == Answered:
		l.manager.timeouts.reset(l.fate().info.Name)
	case sign > Answered && sign <= TimedOut:
		l.manager.reported(l, sign)
	}
}

func (m *manager) reported(l *Lease, sign Sign) {
	pod := l.Pod()
	m.lock()
	defer m.unlock()
	m.nodes.hint(pod.Name)
	switch {
	case l.stateful(), l.Err() != nil:
	case sign == Unreachable && m.nodes.detector.Verdict(pod.Node) != silence.Unclear:
		if l.loan != nil {
			m.replicas.callers.discard(l.loan)
		} else {
			m.fleet.discard(l.pod)
		}
	case sign == TimedOut && m.timeouts.add(pod.Name) >= mostTimeouts:
		if l.loan != nil {
			m.replicas.callers.hung(l.loan)
		} else {
			m.fleet.hung(l.pod)
		}
	}
}

// timeouts counts each pod's since its last answer to this instance. Only add needs the Manager's lock.
type timeouts struct{ byPod sync.Map }

func (t *timeouts) reset(pod string) { t.byPod.Delete(pod) }

func (t *timeouts) resetAll() { t.byPod.Clear() }

func (t *timeouts) add(pod string) int {
	stored, _ := t.byPod.LoadOrStore(pod, new(int))
	count := stored.(*int)
	*count++
	return *count
}
