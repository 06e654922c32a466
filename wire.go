package poolmgr

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/format"
	"github.com/poolmgr/poolmgr/internal/identity"
	"github.com/poolmgr/poolmgr/internal/loan"
)

// This file is how functions and errors pass between instances, in messages and in records.

// maxErrorText bounds the characters of an error's text in a message.
const maxErrorText = 4096

// sentinels are the errors that keep their identity. A message names each by its text.
var sentinels = []error{
	errPeeked, ErrQuota, ErrClosed, ErrInvalid, ErrUnknownEnvironment, ErrOverloaded, ErrCannotStart, ErrLoadFailed, ErrNoPod, ErrPodElsewhere, ErrPodLost, ErrNodeSilent,
	ErrNotStarted, ErrBadPod, backend.ErrNotFound, backend.ErrConflict, backend.ErrRefused, context.Canceled, context.DeadlineExceeded,
}

// A remoteError is an error whose text stands apart from what it wraps, as when it is from another instance.
type remoteError struct {
	text   string
	causes []error
}

func (e *remoteError) Error() string   { return e.text }
func (e *remoteError) Unwrap() []error { return e.causes }

var errPeeked = errors.New("it has a pod")

// peeked answers an ask that wants no loan, only the name of a pod.
func peeked(pod string) *loan.Failure { return failureOf(&remoteError{pod, []error{errPeeked}}) }

func failureOf(err error) *loan.Failure {
	if err == nil {
		return nil
	}
	f := &loan.Failure{Text: fmt.Sprintf("%.*s", maxErrorText, err.Error()), Err: err}
	if end, ok := errors.AsType[*EndError](err); ok {
		f.End = &loan.End{Pod: end.Pod, Reason: string(end.Reason), Cause: end.Cause, Detail: fmt.Sprintf("%.1000s", end.Detail), Output: fmt.Sprintf("%.*s", mostOutputKept, end.Output)}
	}
	for _, sentinel := range sentinels {
		if errors.Is(err, sentinel) {
			f.Sentinels = append(f.Sentinels, sentinel.Error())
		}
	}
	return f
}

func errorOf(f *loan.Failure) error {
	if f == nil {
		return nil
	} else if f.Err != nil {
		return f.Err
	}
	named := slices.DeleteFunc(slices.Clone(sentinels), func(err error) bool { return !slices.Contains(f.Sentinels, err.Error()) })
	if e := f.End; e != nil {
		named = append(named, &EndError{Pod: e.Pod, Reason: Reason(e.Reason), Cause: e.Cause, Detail: e.Detail, Output: e.Output})
	}
	return &remoteError{f.Text, named}
}

// termsOf returns what a borrower tells a home of a function: its limits, with the borrower's own defaults.
func termsOf(k key, asked limits, p *pool) loan.Function {
	l := asked.within(p.env)
	return loan.Function{
		Key: k, Concurrency: l.concurrency, MaxPods: l.maxPods, IdleTimeout: min(l.idleTimeout, format.Longest), Mode: int(l.mode),
		MaxLife: l.maxLife, Labels: string(l.labels),
		Exact: l.mode == Stateful || asked.maxPods != 0 || p.capsFunctions || k.Tenant != "" && p.cfg.Quota != nil,
	}
}

// lentFunction is the reverse of termsOf.
func lentFunction(t *loan.Function) (Function, error) {
	fn := asFunction(t.Key, limits{t.Concurrency, t.MaxPods, t.IdleTimeout, t.MaxLife, Mode(t.Mode), Labels(t.Labels)}, nil)
	if fn.Mode == Stateful && fn.MaxPods > 1 {
		fn.MaxPods = 0 // it is the environment's default
	}
	return fn, fn.validate()
}

func limitsOf(t *loan.Function) limits {
	fn, _ := lentFunction(t)
	return fn.limits()
}

// recordedFunction returns the function that a pod serves, and false if its record cannot be trusted.
func recordedFunction(r backend.Record, d format.Pod) (Function, bool) {
	var mode Mode
	unknown := mode.UnmarshalText([]byte(d.Mode))
	fn, err := lentFunction(&loan.Function{
		Key: identity.Of(r, d), Concurrency: d.Concurrency, MaxPods: d.MaxPods, IdleTimeout: d.IdleTimeout, Mode: int(mode), MaxLife: d.MaxLife, Labels: d.Labels,
	})
	return fn, unknown == nil && err == nil
}
