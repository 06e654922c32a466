package backend

import "context"

// Nodes is the optional part of a [Backend] whose pods run on machines that can fail or be drained
// one by one. Such a backend also sets [Pod.Node] and honours [CreateRequest.Placement]. Package
// backendtest checks it in a backend that has it. What the Backend's comment says of every method
// holds for these too. Neither needs the backend's API, and either may be given any pod of the
// scope that has had its addresses.
type Nodes interface {
	// Probe finds out whether packets get to the pod and back. It sends the runtime no request. It
	// returns nil if the pod or its node answers in any way, even with a refusal, and also if the
	// probe could not be made for a cause on this side. With no answer it returns an error, at the
	// latest when the context ends.
	Probe(context.Context, Pod) error

	// Hold keeps a pod that someone else is deleting from being stopped, for as long as the call
	// lasts and the pod's grace allows. It returns the context's error when that ends, or earlier
	// the reason why it cannot hold the pod. For a pod of a kind that is never held, that is nil.
	// A hold ends with the caller's process. An instance that no longer owns or borrows a pod that
	// it looked up begins a hold only if the pod's cause is [Disrupted].
	Hold(context.Context, Pod) error
}

// A Placement says where a new pod must not run. Do not change one.
type Placement struct {
	// Avoid names nodes, as [Pod.Node] does. If no other will do, the pod is Blocked.
	Avoid []string
}
