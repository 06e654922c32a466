// Package tracing reports requests to OpenTelemetry. It makes three spans, each a child of the one before:
//
//	poolmgr.request  a request through the proxy, to the end of its response or stream
//	poolmgr.wait     a call of Acquire
//	poolmgr.load     the loading of a function into a pod
//
// The function gets the request's span as its parent. A host that does not import this package
// links nothing of OpenTelemetry.
package tracing

import (
	"context"
	"fmt"
	"strings"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"github.com/poolmgr/poolmgr"
)

// A Tracer adds spans to the parts of a host. The zero value is ready.
type Tracer struct {
	// Provider makes the spans. The default is the global one.
	Provider trace.TracerProvider
	// Propagator reads a client's trace from its headers, and writes the headers for the function.
	// The default is W3C Trace Context.
	Propagator propagation.TextMapPropagator
}

func (t Tracer) start(ctx context.Context, name string, options ...trace.SpanStartOption) (context.Context, trace.Span) {
	if t.Provider == nil {
		t.Provider = otel.GetTracerProvider()
	}
	return t.Provider.Tracer("github.com/poolmgr/poolmgr/tracing").Start(ctx, name, options...)
}

// Manager returns m with a span for each Acquire. Only a host that calls Acquire itself needs it,
// since [Tracer.Handler] and [Tracer.Transport] apply it.
func (t Tracer) Manager(m poolmgr.Manager) poolmgr.Manager {
	if _, traced := m.(*manager); traced || m == nil {
		return m
	}
	return &manager{m, t}
}

type manager struct {
	poolmgr.Manager
	tracer Tracer
}

func (m *manager) Acquire(ctx context.Context, fn poolmgr.Function) (*poolmgr.Lease, error) {
	if ctx == nil {
		return m.Manager.Acquire(ctx, fn) // which refuses it
	}
	ctx, span := m.tracer.start(ctx, "poolmgr.wait")
	lease, err := m.Manager.Acquire(ctx, fn)
	end(span, fn, lease.Pod().Name, err)
	return lease, err
}

// end describes a span and ends it.
func end(span trace.Span, fn poolmgr.Function, pod string, err error) {
	defer span.End()
	if !span.IsRecording() {
		return
	}
	for _, a := range [...][2]string{
		{"poolmgr.function", fn.Name}, {"poolmgr.version", fn.Version}, {"poolmgr.environment", fn.Environment},
		{"poolmgr.tenant", fn.Tenant}, {"poolmgr.pod", pod},
	} {
		if a[1] != "" {
			span.SetAttributes(attribute.String(a[0], exportable(a[1])))
		}
	}
	if err != nil {
		span.SetStatus(codes.Error, exportable(err.Error()))
	}
}

// exportable tames a text that a client may have chosen. An exporter drops a whole batch of spans
// for one that is not UTF-8.
func exportable(text string) string { return strings.ToValidUTF8(fmt.Sprintf("%.1024s", text), "?") }
