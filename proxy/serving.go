package proxy

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"
)

// serving is one request to a Handler. It does not use httputil.ReverseProxy, which holds back a
// response of known length, and loses the host's headers at an interim answer and the bytes that
// follow an upgrade.
type serving struct {
	handler *Handler
	w       http.ResponseWriter
	in      *http.Request
	call    call

	mu    sync.Mutex // guards final, and w until then
	final bool       // it is too late for an interim answer
}

func (s *serving) serve() {
	c := &s.call
	if err := c.route(s.handler.Route, s.in); err != nil {
		s.fail(err)
		return
	}
	c.interim = s.interim
	res, err := c.do(distrust(s.in))
	s.mu.Lock()
	s.final = true
	s.mu.Unlock()
	if err != nil {
		s.fail(err)
		return
	}
	defer res.Body.Close() // also if w panics
	if socket, upgraded := res.Body.(webSocket); upgraded {
		s.tunnel(res, socket)
	} else {
		s.respond(res, c.exchange)
	}
}

// interim passes on a 1xx answer. The headers that the host has set stay for the final one.
func (s *serving) interim(status int, header http.Header) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.final || !s.in.ProtoAtLeast(1, 1) {
		return
	}
	h := s.w.Header()
	hosts := maps.Clone(h)
	clear(h)
	dropHopByHop(header)
	maps.Copy(h, header)
	s.w.WriteHeader(status)
	clear(h)
	maps.Copy(h, hosts)
}

func (s *serving) respond(res *http.Response, x *exchange) {
	s.writeHead(res)
	// What has been written goes out before each wait for more. A response that came in one piece leaves in one.
	s.copyBody(x, res.ContentLength < 0 || res.ContentLength > 0 && x.headAlone)
	h := s.w.Header()
	err := x.result()
	if err == io.EOF {
		for name, values := range res.Trailer {
			delete(h, name) // or a header of that name would be sent again
			h[http.TrailerPrefix+name] = values
		}
		return
	}
	if s.log(err); s.call.grpc && isGRPC(res.Header) {
		setGRPCStatus(h, http.TrailerPrefix, Status(err))
	} else if s.in.Context().Value(http.ServerContextKey) != nil {
		_ = http.NewResponseController(s.w).Flush()
		panic(http.ErrAbortHandler) // a clean end would say that this is all
	}
}

func (s *serving) writeHead(res *http.Response) {
	h := s.w.Header()
	dropHopByHop(res.Header)
	addHeaders(h, res.Header)
	if len(res.Trailer) > 0 {
		h.Add("Trailer", strings.Join(slices.Sorted(maps.Keys(res.Trailer)), ", "))
		if s.in.ProtoMajor == 1 {
			delete(h, "Content-Length") // only chunks can be followed by trailers
		}
	}
	made := []string{"Content-Type", "Content-Length", "Date"}
	if !s.call.grpc {
		made = made[:2] // HTTP asks a proxy to add a Date, but gRPC would take it for the function's metadata
	}
	for _, name := range made {
		if h[name] == nil {
			h[name] = nil // keeps the server from making one up
		}
	}
	s.answerEarly()
	s.w.WriteHeader(res.StatusCode)
}

// copyBody returns when the exchange has ended.
func (s *serving) copyBody(x *exchange, flush bool) {
	buf := copyBuffers.Get().(*[copyBufferSize]byte)
	defer copyBuffers.Put(buf)
	if s.call.target.StreamIdleTimeout > 0 {
		defer s.abandonWhenIdle()()
	}
	for ; x.result() == nil; flush = true {
		if flush {
			_ = http.NewResponseController(s.w).Flush() // if w cannot, the body still arrives
		}
		if n, _ := x.Read(buf[:]); n > 0 {
			if _, err := s.w.Write(buf[:n]); err != nil {
				x.end(clientLeft(err))
			}
		}
	}
}

// abandonWhenIdle ends a write to a client that has stopped reading, once the stream has been found
// idle. It leaves a moment for gRPC's last words. Call stop before the handler returns.
func (s *serving) abandonWhenIdle() (stop func()) {
	done := make(chan struct{})
	cancel := context.AfterFunc(s.call.ctx, func() {
		defer close(done)
		if errors.Is(context.Cause(s.call.ctx), errIdle) {
			_ = http.NewResponseController(s.w).SetWriteDeadline(time.Now().Add(time.Second)) // if w cannot, nothing else can
		}
	})
	return func() {
		if !cancel() {
			<-done
		}
	}
}

func clientLeft(err error) error {
	return fmt.Errorf("%w: the connection to the client failed: %v", context.Canceled, err)
}

// answerEarly prepares for a response that begins while the request's body is still on its way.
// Left alone, the server would first read the rest and throw it away.
func (s *serving) answerEarly() {
	if s.in.ProtoMajor == 1 && s.call.body.pending() {
		_ = http.NewResponseController(s.w).EnableFullDuplex() // if w cannot, nothing else can
		s.w.Header().Set("Connection", "close")                // some of the body may stay unread
	}
}

func (s *serving) fail(err error) {
	s.log(err)
	s.answerEarly()
	if s.handler.ErrorHandler != nil {
		s.handler.ErrorHandler(s.w, s.in, err)
		return
	}
	WriteError(s.w, s.in, err)
}

func (s *serving) log(err error) {
	if err != io.EOF && !errors.Is(err, http.ErrBodyReadAfterClose) {
		s.handler.log(s.in.Context(), s.call.target.Function.Name, err)
	}
}
