package backend

import "log/slog"

// A Pod says where one runtime is. Its addresses are host:port, with an IPv6 host in brackets.
// They are all set by the time that the pod is first [Ready]. If one changes after that, the
// Manager takes the pod for dead.
type Pod struct {
	// Name identifies the pod. Unlike an address, it is never reused.
	Name string
	// Address is where a function's requests go.
	Address string
	// DirectAddress is the runtime itself. It equals Address unless something stands in front
	// of the pod, such as a Kubernetes Service.
	DirectAddress string
	// LoaderAddress is the pod's loader sidecar, or empty if it has none.
	LoaderAddress string
	// Token is the secret that this pod's loader sidecar obeys, or empty if it has none. It is
	// left out of JSON, so that it stays out of logs.
	Token string `json:"-"`
	// Dir is the pod's private folder on the host's own machine, or empty if it has none.
	Dir string
	// Node names the machine that the pod is on, or is empty if the backend has only one. It is set
	// as soon as the pod has been placed, which may be long before it is Ready.
	Node string
}

// String returns the pod's name, so that printing a Pod does not reveal its token.
func (p Pod) String() string { return p.Name }

// LogValue logs the pod's name and address, and not its token.
func (p Pod) LogValue() slog.Value {
	return slog.GroupValue(slog.String("name", p.Name), slog.String("address", p.Address))
}

// A Record is what the Manager stores with a pod, so that another instance can adopt it or
// clean it up. A backend stores every field exactly.
type Record struct {
	// Owner is the id of the instance that the pod belongs to.
	Owner string
	// State is how far the owner has taken the pod.
	State State
	// Environment and Fingerprint name the template that the pod was made from.
	Environment, Fingerprint string
	// Function and Version name what the pod serves. Function is empty while the pod is generic.
	Function, Version string
	// Details is the Manager's own, such as the function's limits: at most 4 KiB of UTF-8 that
	// the backend does not read.
	Details string
}

// A State is a step in a pod's life as its owner recorded it: a DNS label. Later releases may
// add states, so a backend stores one that it does not know.
type State string

// The states of a record.
const (
	// StateWarm is a pod that has never served a request.
	StateWarm State = "warm"
	// StateReserved is a pod that its owner may specialize and use before it records that. Its
	// Function is a placeholder, so that every release allows for requests on it.
	StateReserved State = "reserved"
	// StateSpecializing is a pod that was claimed for a function. It may be serving already.
	StateSpecializing State = "specializing"
	// StateServing is a pod whose function is known to have loaded.
	StateServing State = "serving"
	// StateDraining is a pod that is finishing its last requests.
	StateDraining State = "draining"
	// StateOffered is a pod, generic or specialized, that its owner has left for a successor.
	StateOffered State = "offered"
)

// A Status is a pod as the backend sees it.
type Status struct {
	// Pod always has its Name. The rest may be empty until the pod is first Ready.
	Pod Pod
	// Record is the stored record.
	Record Record
	// Phase says whether the pod can take requests.
	Phase Phase
	// Reason tells a person why the pod is Blocked or Failed, or what a Pending one may be waiting
	// for. It holds no secret.
	Reason string
	// Cause says what a Failed pod died of, or why a Deleting one is going, if that is known.
	Cause Cause
	// Stale says that the pod's node has stopped reporting, so Phase is only the last that was known.
	Stale bool
}

// A Phase is a pod's health. A pod moves freely among Pending, Blocked and Ready, and never
// comes back from Failed or Deleting.
type Phase int

// The phases of a pod.
const (
	// Pending is a pod that is starting, or that was Ready and for now is not.
	Pending Phase = iota
	// Blocked is a pod that waits on a known obstacle, such as a missing image or a full cluster.
	Blocked
	// Ready is a pod that runs and has its addresses. Its runtime need not be listening yet.
	Ready
	// Failed is a pod whose runtime or sidecar has ended or restarted.
	Failed
	// Deleting is a pod that is on its way out.
	Deleting
)

// String returns the phase's name in lower case.
func (p Phase) String() string {
	names := [...]string{"pending", "blocked", "ready", "failed", "deleting"}
	if p < 0 || int(p) >= len(names) {
		return "unknown"
	}
	return names[p]
}
