// Package proxy forwards HTTP requests to functions. The host says which function a request is
// for; the proxy acquires a pod, forwards the request, and releases the pod when the response is
// over. Use a [Handler] to serve clients, and a [Transport] to call functions from Go.
//
// A request that may have reached a function is never sent again. One that surely has not, because
// the pod refused the connection or could not be reached, goes to another pod, up to three in all.
// No request is forwarded to a runtime's specialize routes.
package proxy

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptrace"
	"net/http/httputil"
	"net/textproto"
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
	// when the response turns out to be a WebSocket or server-sent events. The default is 1 minute,
	// and negative means none.
	Timeout time.Duration
	// Rewrite, if set, is called once to change the outgoing request: its path, query, method
	// or headers. The URL's scheme and host are ignored. A client can neither forge nor remove
	// a header that Rewrite sets with Header.Set or deletes with Header.Del.
	Rewrite func(out *http.Request)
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

	conns connPool

	mu       sync.Mutex // guards warnings
	warnings throttle.Throttle
}

// ServeHTTP forwards r and copies the response to w.
func (h *Handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	s := &serving{handler: h, w: w, in: r}
	if err := s.call.route(h.Manager, h.Route, &h.conns, r); err != nil {
		s.fail(w, r, err)
		return
	}
	defer s.finish()
	proxy := httputil.ReverseProxy{
		Rewrite:      distrust,
		Transport:    s,
		ErrorHandler: s.fail,
		BufferPool:   &copyBuffers,
		ErrorLog:     silence,
	}
	proxy.ServeHTTP(w, r)
}

// serving is one request to a Handler.
type serving struct {
	handler  *Handler
	w        http.ResponseWriter
	in       *http.Request
	call     call
	response *exchange // set once the function's response has begun
}

// finish runs also when ReverseProxy panics to cut a response short.
func (s *serving) finish() {
	if s.response == nil {
		return
	}
	s.response.Close() // ReverseProxy does not, after an upgrade that fails
	if err := s.response.result(); err != io.EOF && !errors.Is(err, http.ErrBodyReadAfterClose) {
		s.log(err)
	}
}

func (s *serving) RoundTrip(out *http.Request) (*http.Response, error) {
	// ReverseProxy passes on every interim answer, but the function was not asked for a 100.
	if trace := httptrace.ContextClientTrace(out.Context()); trace != nil && trace.Got1xxResponse != nil {
		pass := trace.Got1xxResponse
		trace.Got1xxResponse = func(status int, header textproto.MIMEHeader) error {
			if status == http.StatusContinue {
				return nil
			}
			return pass(status, header)
		}
	}
	res, err := s.call.do(out)
	if err != nil {
		return nil, err
	}
	switch body := res.Body.(type) {
	case webSocket:
		s.response = body.exchange
	case *exchange:
		s.response = body
		s.answerEarly()
	}
	return res, nil
}

// answerEarly prepares for a response that begins while the request's body is still on its way.
// Left alone, the server would first read the rest and throw it away.
func (s *serving) answerEarly() {
	if s.in.ProtoMajor == 1 && s.call.body.pending() {
		_ = http.NewResponseController(s.w).EnableFullDuplex() // if w cannot, nothing else can
		s.w.Header().Set("Connection", "close")                // some of the body may stay unread
	}
}

func (s *serving) fail(w http.ResponseWriter, _ *http.Request, err error) {
	s.log(err)
	s.answerEarly()
	if s.handler.ErrorHandler != nil {
		s.handler.ErrorHandler(w, s.in, err)
		return
	}
	WriteError(w, s.in, err)
}

func (s *serving) log(err error) {
	if s.handler.Logger == nil {
		return
	}
	const message = "request failed"
	ctx, name := s.in.Context(), fmt.Sprintf("%.256s", s.call.target.Function.Name)
	if errors.Is(err, ErrNotFound) || errors.Is(err, poolmgr.ErrNoPod) || errors.Is(err, errRequestBody) || errors.Is(err, context.Canceled) {
		s.handler.Logger.DebugContext(ctx, message, "function", name, "error", err) // the client's own doing
		return
	}
	// The function is not in the key, since a client can make up names without end.
	_, kind := classify(err)
	if count, ok := s.handler.allowWarning(message + ": " + kind); ok {
		s.handler.Logger.WarnContext(ctx, message, "function", name, "error", err, "count", count)
	}
}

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

	conns connPool
}

// RoundTrip sends r to its function. The pod's lease lasts until the response's body is read to
// its end or closed, or the request's context or timeout ends.
func (t *Transport) RoundTrip(r *http.Request) (*http.Response, error) {
	if r == nil || r.URL == nil {
		return nil, errors.New("proxy: the request has no URL")
	}
	c := new(call)
	if err := c.route(t.Manager, t.Route, &t.conns, r); err != nil {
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

// silence keeps ReverseProxy from writing to the standard logger.
var silence = slog.NewLogLogger(slog.DiscardHandler, slog.LevelError)

var copyBuffers bufferPool

const copyBufferSize = 32 << 10

type bufferPool struct{ pool sync.Pool }

func (p *bufferPool) Get() []byte {
	if b, ok := p.pool.Get().(*[copyBufferSize]byte); ok {
		return b[:]
	}
	return make([]byte, copyBufferSize)
}

func (p *bufferPool) Put(b []byte) { p.pool.Put((*[copyBufferSize]byte)(b)) }
