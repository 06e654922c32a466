package proxy

import (
	"context"
	"errors"
	"fmt"
	"net/http"

	"github.com/poolmgr/poolmgr"
)

// ErrNotFound means that a request is for no function. Route returns it for a name that it does not
// know, and the proxy for a path that is a runtime's own.
var ErrNotFound = errors.New("no such function")

var (
	errHost        = errors.New("proxy: cannot route the request")
	errRequestBody = errors.New("cannot read the request's body")
	errTimeout     = fmt.Errorf("the request's timeout passed: %w", context.DeadlineExceeded)
	errIdle        = fmt.Errorf("the stream was idle for its Target.StreamIdleTimeout: %w", context.DeadlineExceeded)
)

// WriteError is the default for [Handler.ErrorHandler]. It answers with the error's [Status] and
// that status's standard text, and nothing of the error itself. A 429 or 503 gets a Retry-After.
// A gRPC call gets the nearest gRPC status instead.
func WriteError(w http.ResponseWriter, r *http.Request, err error) {
	status := Status(err)
	if r != nil && r.ProtoMajor == 2 && isGRPC(r.Header) {
		w.Header().Set("Content-Type", grpcType)
		setGRPCStatus(w.Header(), "", status)
		w.WriteHeader(http.StatusOK)
		return
	}
	if status == http.StatusTooManyRequests || status == http.StatusServiceUnavailable {
		w.Header().Set("Retry-After", "1")
	}
	http.Error(w, http.StatusText(status), status)
}

// Status returns the HTTP status for an error from a Handler, a Transport or a Manager:
//
//	400  the request's body could not be read
//	404  ErrNotFound; poolmgr.ErrUnknownEnvironment, ErrNoPod, ErrInvalid
//	413  an *http.MaxBytesError from the request's body
//	429  poolmgr.ErrOverloaded, ErrQuota
//	500  any other error from Route; a Handler with no Manager or Route
//	503  poolmgr.ErrCannotStart, ErrClosed, ErrPodElsewhere
//	504  context.DeadlineExceeded, which a request that timed out wraps
//	502  poolmgr.ErrLoadFailed, ErrPodLost, and all else
func Status(err error) int { return classify(err).status }

// A kind is one of the few sorts of failure.
type kind struct {
	err     error
	status  int
	outcome Outcome
}

// The order matters: these errors wrap their causes, which may be anything.
var kinds = []kind{
	{poolmgr.ErrLoadFailed, http.StatusBadGateway, OutcomeLoadFailed},
	{poolmgr.ErrPodLost, http.StatusBadGateway, OutcomeBroken},
	{poolmgr.ErrCannotStart, http.StatusServiceUnavailable, OutcomeUnavailable},
	{poolmgr.ErrClosed, http.StatusServiceUnavailable, OutcomeUnavailable},
	{poolmgr.ErrPodElsewhere, http.StatusServiceUnavailable, OutcomeUnavailable},
	{poolmgr.ErrOverloaded, http.StatusTooManyRequests, OutcomeOverloaded},
	{poolmgr.ErrQuota, http.StatusTooManyRequests, OutcomeQuota},
	{ErrNotFound, http.StatusNotFound, OutcomeNotFound},
	{poolmgr.ErrUnknownEnvironment, http.StatusNotFound, OutcomeNotFound},
	{poolmgr.ErrNoPod, http.StatusNotFound, OutcomeNotFound},
	{poolmgr.ErrInvalid, http.StatusNotFound, OutcomeNotFound}, // names often come straight from the path
	{errRequestBody, http.StatusBadRequest, OutcomeBadRequest},
	{errIdle, http.StatusGatewayTimeout, OutcomeStreamIdle},
	{context.DeadlineExceeded, http.StatusGatewayTimeout, OutcomeTimeout},
	{errHost, http.StatusInternalServerError, OutcomeHostError},
	{errBadPod, http.StatusBadGateway, OutcomeBroken},
	{context.Canceled, http.StatusBadGateway, OutcomeCanceled},
}

var otherKind = kind{errors.New("other"), http.StatusBadGateway, OutcomeBroken}

func classify(err error) kind {
	if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge && errors.Is(err, errRequestBody) {
		return kind{errRequestBody, http.StatusRequestEntityTooLarge, OutcomeBadRequest}
	}
	for _, kind := range kinds {
		if errors.Is(err, kind.err) {
			return kind
		}
	}
	return otherKind
}
