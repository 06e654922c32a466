package backend

import (
	"context"
	"io"
)

// Labeler is the optional part of a [Backend] whose pods can carry labels. Package backendtest
// checks it in a backend that has it. What the Backend's comment says of every method holds for this too.
type Labeler interface {
	// LabelPod is UpdatePod, and gives the pod labels in the same atomic write. Later updates leave
	// them as they are. The Manager calls it once for a pod, apart from repeats, to record the claim.
	LabelPod(context.Context, UpdateRequest, Labels) (Status, error)
}

// Labels are for those who select pods, such as people and network policies. No Manager reads them back.
type Labels struct {
	// Tenant is the function's, or empty. It may be any name, as [Record.Function] may.
	Tenant string
	// Own are the function's own. They are valid on Kubernetes, and no key is under poolmgr.dev/.
	Own map[string]string
}

// OutputReader is the optional part of a [Backend] that keeps what pods print. Package backendtest
// checks it in a backend that has it. What the Backend's comment says of every method holds for this too.
type OutputReader interface {
	// ReadOutput returns what a pod's runtime has printed, on either stream, as far as that is kept.
	// It works for any pod of the scope, whoever owns it, and for a Failed one until it is deleted.
	// The context bounds the reading too. A missing pod is ErrNotFound, and a missing permission
	// is ErrRefused and is named. Once the reader is closed, no goroutine is left.
	ReadOutput(context.Context, OutputRequest) (io.ReadCloser, error)
}

// An OutputRequest asks for what a pod has printed.
type OutputRequest struct {
	// Scope and Name identify the pod.
	Scope, Name string
	// Lines, if not zero, leaves out all but so many of the last lines that there are now.
	Lines int
	// Follow has the reader wait for more. It ends with io.EOF when the runtime has ended or the pod has gone.
	Follow bool
}
