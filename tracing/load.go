package tracing

import (
	"context"
	"errors"
	"sync"

	"go.opentelemetry.io/otel/trace"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
)

// Specializer returns s with a span for each pod that it loads. The span is in the trace of the
// first caller that waits for it, and in a trace of its own if there is none. If s is a
// [poolmgr.Redactor], it goes on redacting.
func (t Tracer) Specializer(s poolmgr.Specializer) poolmgr.Specializer {
	if s == nil {
		return nil
	}
	return &specializer{inner: s, tracer: t}
}

type specializer struct {
	inner  poolmgr.Specializer
	tracer Tracer
	paused sync.Map // of *pause, by pod
}

// A pause is a load between two tries. The Manager tries a runtime that is not listening every few
// milliseconds, and all of that is one span.
type pause struct {
	span trace.Span
	keep func() bool // reports whether it was in time to keep the span from ending
}

func (s *specializer) Specialize(ctx context.Context, pod backend.Pod, fn poolmgr.Function) error {
	span, err := s.resume(ctx, pod.Name), errPanicked
	defer func() {
		if !errors.Is(err, poolmgr.ErrNotStarted) || errors.Is(err, poolmgr.ErrBadPod) {
			end(span, fn, pod.Name, err)
			return
		}
		p := &pause{span: span}
		s.paused.Store(pod.Name, p)
		p.keep = context.AfterFunc(ctx, func() { // there will be no other try
			s.paused.CompareAndDelete(pod.Name, p)
			end(span, fn, pod.Name, err)
		})
	}()
	err = s.inner.Specialize(trace.ContextWithSpan(ctx, span), pod, fn)
	return err
}

var errPanicked = errors.New("the Specializer panicked")

func (s *specializer) resume(ctx context.Context, pod string) trace.Span {
	if p, paused := s.paused.LoadAndDelete(pod); paused && p.(*pause).keep() {
		return p.(*pause).span
	}
	_, span := s.tracer.start(ctx, "poolmgr.load")
	return span
}

func (s *specializer) Redact(ctx context.Context, fn poolmgr.Function, output string) (string, error) {
	if r, ok := s.inner.(poolmgr.Redactor); ok {
		return r.Redact(ctx, fn, output)
	}
	return output, nil
}
