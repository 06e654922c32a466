package proxy

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync/atomic"

	"github.com/poolmgr/poolmgr"
)

// distrust removes what a client must not say to a function. ReverseProxy has already removed the
// headers that Connection names, so a client cannot remove those that are set from here on.
func distrust(r *httputil.ProxyRequest) {
	for name := range r.Out.Header {
		if hostsOwn(name) {
			delete(r.Out.Header, name)
		}
	}
	// Through another protocol, such as h2c, a client could send requests that nothing checks.
	if up := r.Out.Header["Upgrade"]; up != nil && !strings.EqualFold(up[0], "websocket") {
		delete(r.Out.Header, "Upgrade")
		delete(r.Out.Header, "Connection")
	}
	r.Out.Trailer = nil // some servers add trailers to the headers
	// ReverseProxy drops the parameters that Go cannot parse, and sorts the rest.
	r.Out.URL.RawQuery = r.In.URL.RawQuery
	r.SetXForwarded()
}

// hostsOwn reports whether a function could take a header for the word of the host.
func hostsOwn(name string) bool {
	// To CGI and its heirs, X_User and X.User are X-User.
	if !plain(name) {
		return true
	}
	switch name = http.CanonicalHeaderKey(name); name {
	case "X-Real-Ip",
		"X-Original-Url", "X-Rewrite-Url", // some frameworks route by these
		"Proxy": // becomes HTTP_PROXY under CGI
		return true
	}
	return strings.HasPrefix(name, "X-Fission-") || strings.HasPrefix(name, "X-Forwarded-")
}

// dropAliases removes X-User when the host has set x-user or X_User.
func dropAliases(h http.Header) {
	for name := range h {
		usual := http.CanonicalHeaderKey(strings.Map(func(r rune) rune {
			if unusual(r) {
				return '-'
			}
			return r
		}, name))
		if usual != name {
			delete(h, usual)
		}
	}
}

// prepare gives out, which is the call's own copy, its final form, and checks that form.
func (c *call) prepare(out *http.Request) error {
	if c.target.Rewrite != nil {
		c.target.Rewrite(out)
		dropAliases(out.Header)
	}
	if out.Body != nil && out.Body != http.NoBody {
		c.body.source = out.Body
		out.Body = &c.body
		if out.ContentLength <= 0 {
			out.ContentLength, out.TransferEncoding = -1, []string{"chunked"}
		} else {
			out.TransferEncoding = nil
		}
	} else {
		out.Body, out.ContentLength, out.TransferEncoding = nil, 0, nil
	}
	if out.URL == nil {
		return fmt.Errorf("%w: Rewrite left it no URL", errHost)
	}
	out.Method = cmp.Or(out.Method, http.MethodGet)
	if !plain(strings.ReplaceAll(out.Method, "_", "-")) || strings.EqualFold(out.Method, http.MethodConnect) {
		return fmt.Errorf("proxy: %w: the method %.32q is not forwarded", ErrNotFound, out.Method)
	}

	out.Host = cmp.Or(out.Host, out.URL.Host, "localhost")
	u := url.URL{Scheme: "http", Host: out.Host, Path: out.URL.Path, RawPath: out.URL.RawPath, RawQuery: out.URL.RawQuery, ForceQuery: out.URL.ForceQuery}
	if !strings.HasPrefix(out.URL.EscapedPath(), "/") {
		u.Path, u.RawPath = "/"+u.Path, "/"+u.RawPath
	}
	c.url, out.URL = u, &c.url
	if reserved(u.EscapedPath()) {
		return fmt.Errorf("proxy: %w: the path may be one of the runtime's specialize routes", ErrNotFound)
	}

	delete(out.Header, "Expect") // the body is sent without waiting
	// A simple server that does not expect a body would read it as the next request.
	oddBody := out.ContentLength < 0 || out.ContentLength > 0 &&
		out.Method != http.MethodPost && out.Method != http.MethodPut && out.Method != http.MethodPatch
	out.Close = oddBody || c.target.Function.Mode == poolmgr.SingleUse && !wantsUpgrade(out)
	return nil
}

func wantsUpgrade(r *http.Request) bool { return r.Header["Upgrade"] != nil }

// requestBody keeps a request's body open from one attempt to the next, and records how far it has
// been read. Package http waits for a read even after a timeout, so a goroutine waits for the client instead.
type requestBody struct {
	source            io.ReadCloser   // nil if there is no body
	wanted            context.Context // ends with the attempt's connection
	pipe              *io.PipeReader  // nil until it is touched
	touched, finished atomic.Bool
	err               atomic.Pointer[error]
}

func (b *requestBody) Read(p []byte) (int, error) {
	if !b.touched.Swap(true) {
		var w *io.PipeWriter
		b.pipe, w = io.Pipe()
		go b.pump(w)
	}
	return b.pipe.Read(p)
}

func (b *requestBody) pump(w *io.PipeWriter) {
	defer context.AfterFunc(b.wanted, func() { w.CloseWithError(io.ErrClosedPipe) })()
	buf := copyBuffers.Get()
	defer copyBuffers.Put(buf)
	for {
		n, err := b.source.Read(buf)
		if b.finished.Store(err == io.EOF); err != nil && err != io.EOF {
			b.err.Store(&err)
		}
		if _, closed := w.Write(buf[:n]); closed != nil || err != nil {
			w.CloseWithError(err)
			return
		}
	}
}

// failure returns why the source could not be read, or nil.
func (b *requestBody) failure() error {
	if err := b.err.Load(); err != nil {
		return *err
	}
	return nil
}

// Close does nothing: the call closes the source when it ends.
func (b *requestBody) Close() error { return nil }

// pending reports whether there is a body that has not been read to its end.
func (b *requestBody) pending() bool { return b.source != nil && !b.finished.Load() }
