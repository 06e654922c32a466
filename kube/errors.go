package kube

import (
	"errors"
	"fmt"
	"net/http"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/poolmgr/poolmgr/backend"
)

// failure turns the outcome of a request into the contract's terms, and says what it was for.
func failure(what, name string, err error) error {
	if err == nil {
		return nil
	}
	if notFound(err) && !errors.Is(err, backend.ErrRefused) {
		err = backend.ErrNotFound
	}
	return fmt.Errorf("kube: %s %s: %w", what, name, refusal(err))
}

// notFound tells the API server's answer from a 404 of some proxy's, which proves nothing.
func notFound(err error) bool {
	return apierrors.IsNotFound(err) && !apierrors.IsUnexpectedServerError(err)
}

// refusal marks err if the API server understood the request and turned it down.
func refusal(err error) error {
	var answer apierrors.APIStatus
	if errors.Is(err, backend.ErrRefused) || !errors.As(err, &answer) {
		return err
	}
	switch code := answer.Status().Code; {
	case code < 400 || code >= 500,
		code == http.StatusRequestTimeout, code == http.StatusConflict,
		code == http.StatusGone, code == http.StatusTooManyRequests:
		return err
	}
	return fmt.Errorf("%w: %w", backend.ErrRefused, err)
}
