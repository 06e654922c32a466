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
)

// WriteError is the default for [Handler.ErrorHandler]. It answers with the error's [Status] and
// that status's standard text, and nothing of the error itself. A 429 or 503 gets a Retry-After.
func WriteError(w http.ResponseWriter, _ *http.Request, err error) {
	status := Status(err)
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
func Status(err error) int {
	status, _ := classify(err)
	return status
}

// classify returns an error's status, and its kind: one of a few fixed texts.
func classify(err error) (status int, kind string) {
	if _, tooLarge := errors.AsType[*http.MaxBytesError](err); tooLarge && errors.Is(err, errRequestBody) {
		return http.StatusRequestEntityTooLarge, errRequestBody.Error()
	}
	// The order matters: these errors wrap their causes, which may be anything.
	for _, kind := range []struct {
		err    error
		status int
	}{
		{poolmgr.ErrLoadFailed, http.StatusBadGateway},
		{poolmgr.ErrPodLost, http.StatusBadGateway},
		{poolmgr.ErrCannotStart, http.StatusServiceUnavailable},
		{poolmgr.ErrClosed, http.StatusServiceUnavailable},
		{poolmgr.ErrPodElsewhere, http.StatusServiceUnavailable},
		{poolmgr.ErrOverloaded, http.StatusTooManyRequests},
		{poolmgr.ErrQuota, http.StatusTooManyRequests},
		{ErrNotFound, http.StatusNotFound},
		{poolmgr.ErrUnknownEnvironment, http.StatusNotFound},
		{poolmgr.ErrNoPod, http.StatusNotFound},
		{poolmgr.ErrInvalid, http.StatusNotFound}, // names often come straight from the path
		{errRequestBody, http.StatusBadRequest},
		{context.DeadlineExceeded, http.StatusGatewayTimeout},
		{errHost, http.StatusInternalServerError},
		{errBadPod, http.StatusBadGateway},
	} {
		if errors.Is(err, kind.err) {
			return kind.status, kind.err.Error()
		}
	}
	return http.StatusBadGateway, "other"
}
