// Package proxy forwards HTTP requests to functions. The host says which function a request is
// for; the proxy acquires a pod, forwards the request, and releases the pod when the response is
// over. Use a [Handler] to serve clients, and a [Transport] to call functions from Go.
//
// A request that may have reached a function is never sent again. One that surely has not, because
// the pod refused the connection or could not be reached, goes to another pod, up to three in all.
// No request is forwarded to a runtime's specialize routes.
//
// It speaks HTTP/1.1 to pods, and cleartext HTTP/2 for gRPC calls and where [Target.HTTP2] asks.
package proxy

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/internal/throttle"
)

// A Target says where one request goes. Only Function is required.
type Target struct {
	// Function serves the request.
	Function poolmgr.Function
	// Timeout bounds the request from the wait for a pod to the end of the response. It is lifted
	// when the response turns out to be a WebSocket, server-sent events or gRPC. The default is
	// 1 minute, and negative means none.
	Timeout time.Duration
	// Rewrite, if set, is called once to change the outgoing request: its path, query, method
	// or headers. The URL's scheme and host are ignored. A client can neither forge nor remove
	// a header that Rewrite sets with Header.Set or deletes with Header.Del.
	Rewrite func(out *http.Request)
	// StripPrefix is taken off the path before Rewrite, and the rest keeps the escapes that it was
	// sent with. Give whole segments, unescaped, as in "/" + r.PathValue("name"). A request whose
	// path does not start with them fails with [ErrNotFound].
	StripPrefix string
	// StreamIdleTimeout ends a response, WebSocket or gRPC call on which no data has passed in either
	// direction for so long. It starts with the response, or as a gRPC call is sent. The default is none.
	StreamIdleTimeout time.Duration
	// HTTP2 says that the pod takes cleartext HTTP/2, with no upgrade first. A gRPC call that came
	// by HTTP/2 is sent that way regardless, and a WebSocket never is.
	HTTP2 bool
}

// A Handler serves each request from a function's pod. Manager and Route are required. Do not copy
// a Handler or change its fields once it is in use. It needs no closing.
//
// It does not trust its clients. It sets X-Forwarded-For, -Host and -Proto itself, upgrades a
// connection only to a WebSocket, and drops trailers and the headers that a function could take for
// the host's, such as X-Fission-* and any name with an underscore.
type Handler struct {
	// Manager provides the pods.
	Manager poolmgr.Manager
	// Route says where a request goes, or returns [ErrNotFound] or an error of the host's own.
	// It must not change the request.
	Route func(*http.Request) (Target, error)
	// ErrorHandler answers a request that failed before its response began. The error is not fit
	// to show to a client. The default is [WriteError].
	ErrorHandler func(http.ResponseWriter, *http.Request, error)
	// Logger receives the causes of failed requests. A kind of failure that repeats is logged at
	// a bounded rate, with a count. The default is silence.
	Logger *slog.Logger
	// OnResult, if set, is called once for each request as it ends, with its context. It is called
	// from many goroutines, and must not block.
	OnResult func(context.Context, Result)

	conns connPool

	mu       sync.Mutex // guards warnings
	warnings throttle.Throttle
}

// ServeHTTP forwards r and copies the response to w.
func (h *Handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	s := &serving{handler: h, w: w, in: r, call: call{manager: h.Manager, conns: &h.conns, onResult: h.OnResult}}
	s.serve()
}

func (h *Handler) log(ctx context.Context, function string, err error) {
	if h.Logger == nil {
		return
	}
	const message = "request failed"
	name := fmt.Sprintf("%.256s", function)
	if slices.ContainsFunc(routine, func(kind error) bool { return errors.Is(err, kind) }) {
		h.Logger.DebugContext(ctx, message, "function", name, "error", err)
		return
	}
	// The function is not in the key, since a client can make up names without end.
	if count, ok := h.allowWarning(message + ": " + classify(err).err.Error()); ok {
		h.Logger.WarnContext(ctx, message, "function", name, "error", err, "count", count)
	}
}

// routine are the errors that are a client's own doing.
var routine = []error{ErrNotFound, poolmgr.ErrNoPod, errRequestBody, errIdle, context.Canceled}

func (h *Handler) allowWarning(key string) (count int, ok bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.warnings.Allow(key, time.Now())
}

// A Transport is an [http.RoundTripper] that sends each request to a function's pod. Manager and
// Route are required. Do not copy a Transport or change its fields once it is in use. It needs no
// closing. Unlike a [Handler], it trusts its caller's headers.
type Transport struct {
	// Manager provides the pods.
	Manager poolmgr.Manager
	// Route says where a request goes. It must not change the request.
	Route func(*http.Request) (Target, error)
	// OnResult is as for a [Handler].
	OnResult func(context.Context, Result)

	conns connPool
}

// RoundTrip sends r to its function. The pod's lease lasts until the response's body is read to
// its end or closed, or the request's context or timeout ends.
func (t *Transport) RoundTrip(r *http.Request) (*http.Response, error) {
	if r == nil || r.URL == nil {
		return nil, errors.New("proxy: the request has no URL")
	}
	c := &call{manager: t.Manager, conns: &t.conns, onResult: t.OnResult}
	if err := c.route(t.Route, r); err != nil {
		if r.Body != nil {
			r.Body.Close()
		}
		return nil, err
	}
	out := r.Clone(r.Context())
	if out.Header == nil {
		out.Header = http.Header{}
	}
	res, err := c.do(out)
	if err != nil {
		return nil, err
	}
	res.Request = r
	return res, nil
}
