package proxy

import (
	"bufio"
	"bytes"
	"net/http"
	"net/url"
	"path"
	"regexp"
	"strings"
	"testing"
)

var reservedPaths = []string{
	"/specialize", "/v2/specialize", "/V2/SpeciaLize", "/specialize/", "/specialize/more", "//specialize", "/v2//specialize",
	"/%73pecialize", "/%2573pecialize", "/%25%37%33pecialize", "/v2%2Fspecialize", "/%76%32/specialize", "/%C5%BFpecialize",
	"/./specialize", "/a/../specialize", "/a/%2e%2e/specialize", "/a%2Fb/../specialize", "/a/..;/specialize", "/v2/./specialize",
	"/v2%5Cspecialize", "/specialize;a=b", "/v2;a/specialize", "/;a%2Fb/specialize", "/specialize.json", "/specialize%20",
	"/specialize%00", "/specialize%3Fa", "/spe%09cialize", "//host/specialize", "/index.php/specialize",
}

func TestEverySpellingOfTheSpecializeRoutesIsReserved(t *testing.T) {
	for _, p := range reservedPaths {
		if !reserved(p) {
			t.Errorf("%s is let through", p)
		}
	}
	for _, p := range []string{"/", "/v2", "/a/../b", "/100%25", "/specialized", "/how_to/specialize", "/v2/docs/specialize", "/v3/specialize"} {
		if reserved(p) {
			t.Errorf("%s is refused", p)
		}
	}
}

var (
	parameters = regexp.MustCompile(`;[^/]*`)
	authority  = regexp.MustCompile(`^//[^/]*`)
	ending     = regexp.MustCompile(`(?s)[?#\x00].*`)
	route      = regexp.MustCompile(`(?i)^/(v2/)?specialize($|[/.])`)
)

// readings are the steps that one server or another takes on the way from a path to a route.
var readings = []func(string) string{
	path.Clean,
	strings.TrimSpace,
	func(p string) string { return strings.ReplaceAll(p, `\`, "/") },
	func(p string) string { return parameters.ReplaceAllString(p, "") },
	func(p string) string { return authority.ReplaceAllString(p, "") },
	func(p string) string { return ending.ReplaceAllString(p, "") },
	func(p string) string { p, _ = url.PathUnescape(p); return p },
}

// reachesRoute reports whether some order of at most n readings makes p a specialize route.
func reachesRoute(p string, n int) bool {
	if route.MatchString(p) {
		return true
	}
	for _, read := range readings {
		if next := read(p); n > 0 && next != p && reachesRoute(next, n-1) {
			return true
		}
	}
	return false
}

// FuzzPathGuard checks the request as it is written to the pod, after a host has stripped a prefix.
func FuzzPathGuard(f *testing.F) {
	for _, p := range reservedPaths {
		f.Add(p, "", false, false)
		f.Add("/hello"+p, "/hello", true, false)
		f.Add("/hello"+p+"|", "/hello", false, true)
		f.Add("/hello"+p, "/hello/", false, false)
	}
	f.Fuzz(func(t *testing.T, target, prefix string, alsoRaw, strip bool) {
		out, err := http.ReadRequest(bufio.NewReader(strings.NewReader("POST " + target + " HTTP/1.1\r\nHost: h\r\n\r\n")))
		if err != nil || len(target) > 200 {
			return
		}
		c := call{target: Target{Rewrite: func(out *http.Request) {
			out.URL.Path = strings.TrimPrefix(out.URL.Path, prefix)
			if alsoRaw {
				out.URL.RawPath = strings.TrimPrefix(out.URL.RawPath, prefix)
			}
		}}}
		if strip {
			c.target = Target{StripPrefix: prefix}
		}
		var wire bytes.Buffer
		if out.Body = nil; c.prepare(out) != nil || out.Write(&wire) != nil {
			return
		}
		sent, _, _ := strings.Cut(strings.Split(wire.String(), " ")[1], "?")
		if !strings.HasPrefix(sent, "/") || reachesRoute(sent, 5) {
			t.Errorf("%q less %q was sent as %q", target, prefix, sent)
		}
	})
}
