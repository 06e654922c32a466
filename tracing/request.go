package tracing

import (
	"context"
	"net/http"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"github.com/poolmgr/poolmgr/proxy"
)

// Handler returns what to serve in place of h. It wraps h's Manager, Route and OnResult, so set those
// first. A request joins the span that a middleware has put in its context, or else its client's trace.
func (t Tracer) Handler(h *proxy.Handler) http.Handler {
	h.Manager, h.Route, h.OnResult = t.Manager(h.Manager), t.route(h.Route), onResult(h.OnResult)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		ctx, kind := r.Context(), trace.SpanKindClient
		if !trace.SpanContextFromContext(ctx).IsValid() {
			ctx, kind = t.propagator().Extract(ctx, propagation.HeaderCarrier(r.Header)), trace.SpanKindServer
		}
		r, span := t.startRequest(ctx, r, kind)
		defer span.End() // in case Route panics
		h.ServeHTTP(w, r)
	})
}

// Transport returns what to use in place of p. It wraps p's Manager, Route and OnResult, so set those
// first. A request joins the span in its context.
func (t Tracer) Transport(p *proxy.Transport) http.RoundTripper {
	p.Manager, p.Route, p.OnResult = t.Manager(p.Manager), t.route(p.Route), onResult(p.OnResult)
	return &transport{p, t}
}

type transport struct {
	inner  *proxy.Transport
	tracer Tracer
}

func (t *transport) RoundTrip(r *http.Request) (*http.Response, error) {
	if r == nil || r.URL == nil {
		return t.inner.RoundTrip(r) // which refuses it
	}
	traced, _ := t.tracer.startRequest(r.Context(), r, trace.SpanKindClient)
	res, err := t.inner.RoundTrip(traced)
	if err == nil {
		res.Request = r
	}
	return res, err
}

// requestSpan is a context key, so that onResult never ends a span of the host's.
type requestSpan struct{}

func (t Tracer) startRequest(ctx context.Context, r *http.Request, kind trace.SpanKind) (*http.Request, trace.Span) {
	ctx, span := t.start(ctx, "poolmgr.request", trace.WithSpanKind(kind),
		trace.WithAttributes(attribute.String("http.request.method", exportable(r.Method))))
	return r.WithContext(context.WithValue(ctx, requestSpan{}, span)), span
}

func (t Tracer) propagator() propagation.TextMapPropagator {
	if t.Propagator == nil {
		return propagation.TraceContext{}
	}
	return t.Propagator
}

// route passes the trace on, before the host's own Rewrite.
func (t Tracer) route(route func(*http.Request) (proxy.Target, error)) func(*http.Request) (proxy.Target, error) {
	if route == nil {
		return nil
	}
	return func(r *http.Request) (proxy.Target, error) {
		target, err := route(r)
		rewrite := target.Rewrite
		target.Rewrite = func(out *http.Request) {
			for _, name := range t.propagator().Fields() {
				out.Header.Del(name) // it may be of another trace
			}
			t.propagator().Inject(out.Context(), propagation.HeaderCarrier(out.Header))
			if rewrite != nil {
				rewrite(out)
			}
		}
		return target, err
	}
}

func onResult(next func(context.Context, proxy.Result)) func(context.Context, proxy.Result) {
	return func(ctx context.Context, r proxy.Result) {
		if span, ok := ctx.Value(requestSpan{}).(trace.Span); ok {
			defer end(span, r.Function, r.Pod, r.Err) // after next, which may add to it
			span.SetAttributes(attribute.String("poolmgr.outcome", string(r.Outcome)))
			if r.Status != 0 {
				span.SetAttributes(attribute.Int("http.response.status_code", r.Status))
			}
			if r.Outcome == proxy.OutcomeFunctionError {
				span.SetStatus(codes.Error, "")
			}
		}
		if next != nil {
			next(ctx, r)
		}
	}
}
