package kube

import (
	"maps"
	"sync"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/poolmgr/poolmgr/backend"
)

// hints is all that the backend remembers. It saves a read before a write, and the API server
// checks every write, so a hint that is stale or missing costs time and nothing else.
type hints struct {
	mu     sync.Mutex // guards both maps
	pods   map[string]podHint
	leases map[string]types.UID // of the heartbeats that this backend made
}

// A podHint is a pod's owner and state at one resource version.
type podHint struct {
	scope, version, owner string
	state                 backend.State
	grace                 *int64 // see deleteGrace
}

func hintOf(pod *corev1.Pod) podHint {
	return podHint{pod.Labels[keyScope], pod.ResourceVersion, pod.Labels[keyInstance], backend.State(pod.Labels[keyState]), deleteGrace(pod)}
}

func (h podHint) meets(req backend.DeleteRequest) bool {
	return h.scope == req.Scope && req.If.Holds(backend.Record{Owner: h.owner, State: h.state})
}

func (h *hints) pod(name string) podHint {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.pods[name]
}

// sawPod keeps the later of two versions. Only a watch adds a pod, as only a watch will remove it.
func (h *hints) sawPod(pod *corev1.Pod, watched bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	old, known := h.pods[pod.Name]
	version := pod.ResourceVersion
	if !known && !watched || len(version) < len(old.version) || len(version) == len(old.version) && version < old.version {
		return
	}
	if h.pods == nil {
		h.pods = map[string]podHint{}
	}
	h.pods[pod.Name] = hintOf(pod)
}

func (h *hints) forgetPod(name string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	delete(h.pods, name)
}

func (h *hints) forgetPods(scope string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	maps.DeleteFunc(h.pods, func(_ string, p podHint) bool { return p.scope == scope })
}

func (h *hints) lease(name string) types.UID {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.leases[name]
}

func (h *hints) madeLease(lease *coordinationv1.Lease) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.leases == nil {
		h.leases = map[string]types.UID{}
	}
	h.leases[lease.Name] = lease.UID
}

func (h *hints) forgetLease(name string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	delete(h.leases, name)
}
