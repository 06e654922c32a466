package proxy

import (
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"testing"
)

func TestStripPrefixKeepsTheRestAsItWasSent(t *testing.T) {
	r := newRig(t, Target{}, func(w http.ResponseWriter, req *http.Request) { _, _ = io.WriteString(w, req.RequestURI) })
	results := r.results()
	for _, c := range []struct {
		path, prefix string
		status       int
		text         string // of the answer, or in the error
	}{
		{"/f/a%2Fb%41//c/?q=%2f", "/f", 200, "/a%2Fb%41//c/?q=%2f"},
		{"/f/a%2Fb|", "/f/", 200, "/a%2Fb%7C"},
		{"/f", "/f", 200, "/"},
		{"/f//a", "/f", 200, "//a"},
		{"/a", "/", 200, "/a"},
		{"/%66/%C3%A9%20/%2F", "/f/é ", 200, "/%2F"},
		{"/a%2Fb/c", "/a/b", 200, "/c"},
		{"/100%25/%25", "/100%", 200, "/%25"},
		{"/specialize/a", "/specialize", 200, "/a"},
		{"/f/%73pecialize", "/f", 404, "specialize routes"},
		{"/fg/a", "/f", 404, "StripPrefix"},
		{"/f%2Fa", "/f", 404, "StripPrefix"},
		{"/", "/f", 404, "StripPrefix"},
		{"/f", "f", 500, "does not start with a slash"},
	} {
		r.handler.Route = func(*http.Request) (Target, error) { return Target{Function: hello, StripPrefix: c.prefix}, nil }
		w := httptest.NewRecorder()
		r.handler.ServeHTTP(w, httptest.NewRequest("GET", c.path, nil))
		err := receive(t, results).Err
		if w.Code != c.status || err == nil && w.Body.String() != c.text || err != nil && !strings.Contains(err.Error(), c.text) {
			t.Errorf("%s less %s: got %d %q, %v; want %d %q", c.path, c.prefix, w.Code, w.Body, err, c.status, c.text)
		}
	}
}

func FuzzStripPrefixLeavesThePathsOwnEnd(f *testing.F) {
	f.Add("/a%20b/c%2Fd|e", "/a b")
	f.Add("/%C3%A9", "/é/")
	f.Fuzz(func(t *testing.T, sent, prefix string) {
		u, err := url.ParseRequestURI(sent)
		if err != nil {
			return
		}
		path, escaped := u.Path, sentPath(u)
		if stripPrefix(u, prefix) != nil {
			return
		}
		if whole := strings.TrimSuffix(prefix, "/") + u.Path; whole != path && whole != path+"/" || u.Path != "/" && !strings.HasSuffix(escaped, sentPath(u)) {
			t.Errorf("%q less %q is %q", sent, prefix, sentPath(u))
		}
	})
}
