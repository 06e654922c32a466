// Package sidecar is a pod's loader sidecar, and the manager's end of the call that loads a function.
//
// Every call needs the pod's token, and gets 401 without it.
//
// # The load
//
// It is one HTTP/1.1 request:
//
//	POST /v1/load
//	Authorization: Bearer TOKEN
//	Expect: 100-continue
//
// The sidecar answers 100 once the token is right, the pod is unused and the runtime has accepted
// a connection. Only then does the manager get the function from its host and send the body: an
// install.Manifest as one line of JSON, and then its payload. So a pod that is not ready costs no
// fetching, and whatever else has come to listen at the address gets no secret unless it asks.
//
// A mesh's proxy sends a 100 of its own, whatever is behind it, so the sidecar's has the header
// Poolmgr-Ready. After one without it, from a proxy or a sidecar of the first release, the manager
// ends the call with an empty body. Every release answers that with 422 and the message noFunction
// if it is ready, and stays untouched. The manager then calls again, and trusts any 100.
//
// The final answer is 204, or an error status with a failure as JSON. Both ends ignore fields
// that they do not know. A change that the other end must not ignore takes a new path.
//
//	POST /v2/load
//
// is the same call, for a manifest that has Env. The manager learns of that only after the first
// 100, so it hangs up and calls again. A sidecar of the first release answers 404.
//
// # The drain
//
//	GET /v1/drain
//
// is the preStop hook of the pod's containers, so several come at once. Its answer, 200, lets the
// pod stop. A sidecar whose load has not succeeded answers at once, and from then on fails every
// load as a bad pod, even one that has begun. Any other answers after 2 s, or later, once no hold
// is open.
//
//	POST /v1/hold
//
// is a hold, which a manager keeps open while it has requests on a pod that is being deleted. It
// has no body. The sidecar sends the head of a 200 once the hold counts, and then nothing. The hold
// lasts until the caller hangs up, and 600 ms more, in which one that broke can be made again.
//
// A sidecar of the first release answers both with 404.
package sidecar

import "github.com/poolmgr/poolmgr/internal/specialize"

const (
	loadPath    = "/v1/load"
	envLoadPath = "/v2/load"
	drainPath   = "/v1/drain"
	holdPath    = "/v1/hold"

	readyHeader = "Poolmgr-Ready"
	noFunction  = "the manager sent no function"

	// maxManifest is more than any valid manifest takes.
	maxManifest = 2 << 20
)

type failure struct {
	Kind    specialize.Kind `json:"kind"`
	Message string          `json:"message"`
	Output  []byte          `json:"output,omitempty"`
}
