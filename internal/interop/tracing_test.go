package interop

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	"go.opentelemetry.io/otel/propagation"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/fake"
	"github.com/poolmgr/poolmgr/proxy"
	"github.com/poolmgr/poolmgr/tracing"
)

const clientsParent = "00-0123456789abcdef0123456789abcdef-0123456789abcdef-01"

func newTracer() (tracing.Tracer, *tracetest.SpanRecorder) {
	spans := tracetest.NewSpanRecorder()
	return tracing.Tracer{Provider: sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans))}, spans
}

// tracedPods answer with the trace headers that they got.
func tracedPods() *fake.Backend {
	pods := fake.New()
	pods.Serve(func(backend.Pod) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path == "/500" {
				w.WriteHeader(500)
			}
			fmt.Fprint(w, r.Header["Traceparent"], r.Header["Tracestate"], r.Header["Host-Says"])
		})
	})
	return pods
}

func toHello(*http.Request) (proxy.Target, error) {
	return proxy.Target{Function: hello, Rewrite: func(out *http.Request) { out.Header.Set("Host-Says", "this") }}, nil
}

// expectSpans compares those that have ended, in that order, and returns the last.
func expectSpans(t *testing.T, spans *tracetest.SpanRecorder, want ...string) sdktrace.ReadOnlySpan {
	t.Helper()
	names := map[trace.SpanID]string{{}: "nothing", {0x01, 0x23, 0x45, 0x67, 0x89, 0xab, 0xcd, 0xef}: "the client"}
	for _, s := range spans.Started() {
		names[s.SpanContext().SpanID()] = s.Name()
	}
	var got []string
	for _, s := range spans.Ended() {
		text := fmt.Sprint(s.Name(), " in ", names[s.Parent().SpanID()], ", ", s.SpanKind(), ", ", s.Status().Code, ":")
		for _, a := range s.Attributes() {
			if a.Key == "poolmgr.pod" {
				text += " pod"
			} else {
				text += " " + a.Value.Emit()
			}
		}
		got = append(got, text)
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Fatalf("the spans (-want +got):\n%s", diff)
	}
	return spans.Ended()[len(got)-1]
}

func asParent(s sdktrace.ReadOnlySpan) string {
	return fmt.Sprintf("[00-%s-%s-01]", s.SpanContext().TraceID(), s.SpanContext().SpanID())
}

func TestAClientsTraceHasTheRequestTheWaitAndTheLoadAndReachesTheFunction(t *testing.T) {
	tracer, spans := newTracer()
	results := 0
	handler := tracer.Handler(&proxy.Handler{
		Manager:  tracer.Manager(newManager(t, tracedPods(), tracer.Specializer(loadNothing))),
		Route:    toHello,
		OnResult: func(context.Context, proxy.Result) { results++ },
	})
	w, r := httptest.NewRecorder(), httptest.NewRequest("GET", "/", nil)
	r.Header = http.Header{"Traceparent": {clientsParent}, "Tracestate": {"a=b"}}
	handler.ServeHTTP(w, r)
	request := expectSpans(t, spans,
		"poolmgr.load in poolmgr.wait, internal, Unset: hello env pod",
		"poolmgr.wait in poolmgr.request, internal, Unset: hello env pod",
		"poolmgr.request in the client, server, Unset: GET ok 200 hello env pod")
	if got := w.Body.String(); got != asParent(request)+" [a=b] [this]" || got[:36] != "["+clientsParent[:35] || results != 1 {
		t.Errorf("the function saw %s, and the host %d results", got, results)
	}
}

func TestAMiddlewaresSpanComesBeforeTheClientsHeaders(t *testing.T) {
	tracer, spans := newTracer()
	handler := tracer.Handler(&proxy.Handler{Manager: newManager(t, tracedPods(), loadNothing), Route: toHello})
	ctx, _ := tracer.Provider.Tracer("").Start(t.Context(), "the host")
	w, r := httptest.NewRecorder(), httptest.NewRequestWithContext(ctx, "GET", "/500", nil)
	r.Header = http.Header{"Traceparent": {clientsParent}, "Tracestate": {"a=b"}}
	handler.ServeHTTP(w, r)
	request := expectSpans(t, spans,
		"poolmgr.wait in poolmgr.request, internal, Unset: hello env pod",
		"poolmgr.request in the host, client, Error: GET function-error 500 hello env pod")
	if got := w.Body.String(); got != asParent(request)+" [] [this]" {
		t.Errorf("the function saw %s", got)
	}
}

func TestATransportsSpanLastsAsLongAsTheBody(t *testing.T) {
	tracer, spans := newTracer()
	transport := tracer.Transport(&proxy.Transport{Manager: newManager(t, tracedPods(), loadNothing), Route: toHello})
	r := httptest.NewRequest("GET", "/", nil)
	res, err := transport.RoundTrip(r)
	check(t, err)
	const wait = "poolmgr.wait in poolmgr.request, internal, Unset: hello env pod"
	expectSpans(t, spans, wait)
	saw, _ := io.ReadAll(res.Body)
	request := expectSpans(t, spans, wait, "poolmgr.request in nothing, client, Unset: GET ok 200 hello env pod")
	if !strings.HasPrefix(string(saw), asParent(request)) || res.Request != r || len(r.Header) > 0 {
		t.Errorf("the function saw %s, and the caller's request has %v", saw, r.Header)
	}
}

func TestTheHostsPropagatorIsUsed(t *testing.T) {
	tracer, spans := newTracer()
	tracer.Propagator = propagation.Baggage{}
	w, r := httptest.NewRecorder(), httptest.NewRequest("GET", "/", nil)
	r.Header.Set("Traceparent", clientsParent)
	tracer.Handler(&proxy.Handler{Manager: newManager(t, tracedPods(), loadNothing), Route: toHello}).ServeHTTP(w, r)
	if spans.Started()[0].Parent().IsValid() || !strings.Contains(w.Body.String(), clientsParent) {
		t.Errorf("Trace Context was read, or written as %s", w.Body)
	}
}

func TestAFailedRequestsSpansCanBeExportedWhateverItsName(t *testing.T) {
	tracer, spans := newTracer()
	tracer.Handler(&proxy.Handler{Manager: newManager(t, fake.New(), loadNothing), Route: func(*http.Request) (proxy.Target, error) {
		return proxy.Target{Function: poolmgr.Function{Name: "a\xff", Environment: strings.Repeat("x", 5000)}}, nil
	}}).ServeHTTP(httptest.NewRecorder(), httptest.NewRequest("GET", "/", nil))
	names := " a? " + strings.Repeat("x", 1024)
	expectSpans(t, spans, "poolmgr.wait in poolmgr.request, internal, Error:"+names, "poolmgr.request in nothing, server, Error: GET not-found"+names)
}

func TestALoadIsOneSpanHoweverOftenItIsTried(t *testing.T) {
	for want, last := range map[string]func() error{
		"":                         func() error { return nil },
		"syntax error":             func() error { return errors.New("syntax error") },
		"the Specializer panicked": func() error { panic("a bug") },
		"refused":                  func() error { return fmt.Errorf("refused%.0w", poolmgr.ErrNotStarted) },
	} {
		synctest.Test(t, func(t *testing.T) {
			tracer, spans := newTracer()
			var tries int
			m := newManager(t, fake.New(), tracer.Specializer(poolmgr.SpecializerFunc(func(ctx context.Context, _ backend.Pod, _ poolmgr.Function) error {
				if !trace.SpanFromContext(ctx).IsRecording() {
					t.Error("the Specializer's context has no open span")
				}
				if tries++; tries < 10 {
					return poolmgr.ErrNotStarted
				}
				return last()
			})))
			lease, _ := m.Acquire(t.Context(), hello)
			lease.Release()
			time.Sleep(time.Second)
			pods := map[string]bool{}
			for _, s := range spans.Ended() {
				pods[fmt.Sprint(s.Attributes())] = true
				if got := s.Status().Description; got != want {
					t.Errorf("a span ended with %q; want %q", got, want)
				}
			}
			if len(pods) == 0 || len(pods) != len(spans.Started()) {
				t.Errorf("%q: %d spans began, and those of %d pods ended", want, len(spans.Started()), len(pods))
			}
		})
	}
}

type redactor struct{ poolmgr.Specializer }

func (redactor) Redact(context.Context, poolmgr.Function, string) (string, error) { return "***", nil }

func TestATracedSpecializerRedactsAsItDidBefore(t *testing.T) {
	for want, s := range map[string]poolmgr.Specializer{"***": redactor{loadNothing}, "secret": loadNothing} {
		if got, err := new(tracing.Tracer).Specializer(s).(poolmgr.Redactor).Redact(t.Context(), hello, "secret"); got != want {
			t.Errorf("got %q, %v; want %q", got, err, want)
		}
	}
}

func TestWhatIsMissingIsStillAnErrorAndNoPanic(t *testing.T) {
	var tracer tracing.Tracer
	w := httptest.NewRecorder()
	tracer.Handler(new(proxy.Handler)).ServeHTTP(w, httptest.NewRequest("GET", "/", nil))
	_, noRequest := tracer.Transport(new(proxy.Transport)).RoundTrip(nil)
	var none context.Context
	_, noContext := tracer.Manager(newManager(t, fake.New(), loadNothing)).Acquire(none, hello)
	if w.Code != 500 || noRequest == nil || noContext == nil || tracer.Specializer(nil) != nil {
		t.Errorf("got %d, %v and %v", w.Code, noRequest, noContext)
	}
}
