package proxy

import (
	"cmp"
	"fmt"
	"io"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strings"

	"github.com/poolmgr/poolmgr"
)

// distrust returns a copy of a client's request without what a client must not say to a function.
// The headers that Connection names go first, so a client cannot remove those that are set later.
func distrust(in *http.Request) *http.Request {
	out := in.Clone(in.Context())
	if out.Header == nil {
		out.Header = http.Header{}
	}
	dropHopByHop(out.Header)
	for name := range out.Header {
		if hostsOwn(name) {
			delete(out.Header, name)
		}
	}
	if hasToken(in.Header["Te"], "trailers") {
		out.Header.Set("Te", "trailers")
	}
	// Through another protocol, such as h2c, a client could send requests that nothing checks.
	if up := in.Header.Get("Upgrade"); strings.EqualFold(up, "websocket") && hasToken(in.Header["Connection"], "upgrade") {
		out.Header.Set("Connection", "Upgrade")
		out.Header.Set("Upgrade", up)
	}
	if out.Header["User-Agent"] == nil {
		out.Header.Set("User-Agent", "") // or package http would send its own
	}
	out.Trailer = nil // some servers add trailers to the headers
	if out.Body = nil; in.ContentLength != 0 && in.Body != nil {
		out.Body = io.NopCloser(in.Body) // it is the server's to close
	}
	(&httputil.ProxyRequest{In: in, Out: out}).SetXForwarded()
	return out
}

// hostsOwn reports whether a function could take a header for the word of the host.
func hostsOwn(name string) bool {
	// To CGI and its heirs, X_User and X.User are X-User.
	if !plain(name) {
		return true
	}
	switch name = http.CanonicalHeaderKey(name); name {
	case "Forwarded", "X-Real-Ip",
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
	expected := expectsContinue(out)
	stripErr := stripPrefix(out.URL, c.target.StripPrefix)
	if stripErr == nil && c.target.Rewrite != nil {
		c.target.Rewrite(out)
		dropAliases(out.Header)
	}
	if out.Body != nil && out.Body != http.NoBody {
		c.body.open(c, out.Body, expectsContinue(out))
		if out.ContentLength <= 0 {
			out.ContentLength, out.TransferEncoding = -1, []string{"chunked"}
		} else {
			out.TransferEncoding = nil
		}
	} else {
		out.Body, out.ContentLength, out.TransferEncoding = nil, 0, nil
	}
	if stripErr != nil {
		return stripErr
	}
	if out.URL == nil {
		return fmt.Errorf("%w: Rewrite left it no URL", errHost)
	}
	out.Method = cmp.Or(out.Method, http.MethodGet)
	if !plain(strings.ReplaceAll(out.Method, "_", "-")) || strings.EqualFold(out.Method, http.MethodConnect) {
		return fmt.Errorf("proxy: %w: the method %.32q is not forwarded", ErrNotFound, out.Method)
	}

	out.Host = cmp.Or(out.Host, out.URL.Host, "localhost")
	path, rawPath := out.URL.Path, sentPath(out.URL)
	if !strings.HasPrefix(rawPath, "/") && (rawPath != "*" || out.Method != http.MethodOptions) {
		path, rawPath = "/"+path, "/"+rawPath
	}
	c.url = url.URL{Scheme: "http", Host: out.Host, Path: path, RawPath: rawPath, RawQuery: out.URL.RawQuery, ForceQuery: out.URL.ForceQuery}
	if out.URL = &c.url; reserved(c.url.EscapedPath()) {
		return fmt.Errorf("proxy: %w: the path may be one of the runtime's specialize routes", ErrNotFound)
	}
	if expected && !expectsContinue(out) && c.interim != nil {
		c.interim(http.StatusContinue, nil) // Rewrite has decided for the function
	}

	if !wantsUpgrade(out) {
		c.grpc = (out.ProtoMajor == 2 || c.target.HTTP2) && isGRPC(out.Header)
		c.http2 = c.grpc || c.target.HTTP2
	}
	if timeout, ok := grpcTimeout(out.Header); c.grpc && ok {
		c.grpcDeadline = c.began.Add(timeout)
	}
	// A simple server that does not expect a body would read it as the next request.
	oddBody := out.ContentLength < 0 || out.ContentLength > 0 &&
		out.Method != http.MethodPost && out.Method != http.MethodPut && out.Method != http.MethodPatch
	out.Close = !c.http2 && (oddBody || c.target.Function.Mode == poolmgr.SingleUse && !wantsUpgrade(out))
	return nil
}

func wantsUpgrade(r *http.Request) bool { return r.Header["Upgrade"] != nil }

func expectsContinue(r *http.Request) bool { return hasToken(r.Header["Expect"], "100-continue") }
