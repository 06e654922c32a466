package proxy

import (
	"time"

	"github.com/poolmgr/poolmgr"
)

// A Result tells how one request went.
type Result struct {
	// Function is the one that Route returned.
	Function poolmgr.Function
	// Pod is the name of the last pod that the request was given, if any.
	Pod string
	// Status is the function's, or zero if its response never began.
	Status int
	// Outcome sums up Status and Err.
	Outcome Outcome
	// Err is why the request failed or its response was cut short, or nil.
	Err error
	// Wait is the time spent waiting for a pod, cold start included.
	Wait time.Duration
	// Total is the time from the request's arrival to the end of the response, or of the stream.
	Total time.Duration
}

// An Outcome says how a request ended. There are few, so it suits a metric's label. Later releases
// may add some.
type Outcome string

// The outcomes of a request.
const (
	OutcomeOK            Outcome = "ok"             // the function answered with a status below 500
	OutcomeFunctionError Outcome = "function-error" // it answered with 500 or more
	OutcomeCanceled      Outcome = "canceled"       // the client left
	OutcomeStreamIdle    Outcome = "stream-idle"    // Target.StreamIdleTimeout passed
	OutcomeBadRequest    Outcome = "bad-request"    // the request's body was broken or too large
	OutcomeNotFound      Outcome = "not-found"      // there is no such function, environment or session
	OutcomeQuota         Outcome = "quota"          // the tenant is at its quota
	OutcomeOverloaded    Outcome = "overloaded"     // too many were waiting
	OutcomeUnavailable   Outcome = "unavailable"    // no pod could be had
	OutcomeLoadFailed    Outcome = "load-failed"    // the function did not load
	OutcomeTimeout       Outcome = "timeout"        // Target.Timeout or the caller's deadline passed
	OutcomeBroken        Outcome = "broken"         // the pod was lost, or the connection to it broke
	OutcomeHostError     Outcome = "host-error"     // Route failed, or Rewrite made a request that cannot be sent
)

func (c *call) report(err error) {
	if c.onResult == nil {
		return
	}
	r := c.result
	r.Function, r.Err, r.Total = c.target.Function, err, time.Since(c.began)
	switch {
	case err != nil:
		r.Outcome = classify(err).outcome
	case r.Status == 0: // a callback of the host's has panicked
		r.Outcome = OutcomeHostError
	case r.Status >= 500:
		r.Outcome = OutcomeFunctionError
	default:
		r.Outcome = OutcomeOK
	}
	c.onResult(c.caller, r)
}
