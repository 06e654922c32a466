//go:build linux || darwin

package main

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

// A rig is the service on the local backend.
type rig struct {
	*testing.T
	*service
	server *httptest.Server
	stop   context.CancelFunc
}

func newRig(t *testing.T, flags ...string) *rig {
	if _, err := exec.LookPath("python3"); err != nil {
		t.Skip("python3 is not installed")
	}
	t.Parallel()
	r := &rig{T: t}
	r.start(parseFlags(append(flags, "-warm=1", "-dir="+filepath.Join(t.TempDir(), "pods"))))
	t.Cleanup(func() {
		r.must(r.manager.RemoveEnvironment("python")) // Close alone would leave the pods for a successor
		r.close()
	})
	return r
}

func (r *rig) start(opts options) {
	ctx, stop := context.WithCancel(r.Context())
	s, err := newService(ctx, opts)
	r.stop = stop
	r.must(err)
	r.service, r.server = s, httptest.NewServer(s.routes())
	r.server.Client().Timeout = time.Minute
}

func (r *rig) close() {
	r.stop()
	r.server.Close()
	r.must(r.manager.Close(context.Background()))
}

func (r *rig) restart() {
	r.close()
	r.start(r.opts)
}

func (r *rig) must(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func (r *rig) await(what string, done func() bool) {
	r.Helper()
	for start := time.Now(); !done(); time.Sleep(20 * time.Millisecond) {
		if time.Since(start) > time.Minute {
			r.Fatal("waited a minute for ", what)
		}
	}
}

// A client sends its key, if it has one.
type client struct {
	*rig
	key string
}

func (c client) begin(method, path, body string) *http.Response {
	c.Helper()
	req, err := http.NewRequest(method, c.server.URL+path, strings.NewReader(body))
	c.must(err)
	if c.key != "" {
		req.Header.Set("Authorization", "Bearer "+c.key)
	}
	res, err := c.server.Client().Do(req)
	c.must(err)
	return res
}

func (c client) try(method, path, body string) (*http.Response, string) {
	c.Helper()
	res := c.begin(method, path, body)
	text, err := io.ReadAll(res.Body)
	c.must(errors.Join(err, res.Body.Close()))
	return res, strings.TrimSpace(string(text))
}

func (c client) send(method, path, body string, want int) string {
	c.Helper()
	res, text := c.try(method, path, body)
	if res.StatusCode != want {
		c.Fatalf("%s %s %q: got %d %q, want %d", method, path, body, res.StatusCode, text, want)
	}
	return text
}

func (c client) want(method, path, body, want string) {
	c.Helper()
	if got := c.send(method, path, body, http.StatusOK); got != want {
		c.Errorf("%s %s %q: got %q, want %q", method, path, body, got, want)
	}
}

// open returns a new session's path.
func (c client) open() string {
	c.Helper()
	return "/sessions/" + c.send("POST", "/sessions", "", http.StatusOK)
}

func (c client) wantGone(session, code, word string) string {
	c.Helper()
	res, text := c.try("POST", session, code)
	first, _, _ := strings.Cut(text, "\n")
	if got := res.Header.Get("Session-End"); res.StatusCode != http.StatusGone || got != word || first != "the session has ended or was lost; open another" {
		c.Errorf("running %q: got %d %s %q, want 410 %s", code, res.StatusCode, got, text, word)
	}
	return text
}

// writeKeys gives each tenant a quota, and the key NAME-key.
func writeKeys(t *testing.T, path string, quotas map[string]int) string {
	var entries []string
	for name, quota := range quotas {
		entries = append(entries, fmt.Sprintf(`%q: {"keySHA256": ["%x"], "maxSessions": %d}`, name, sha256.Sum256([]byte(name+"-key")), quota))
	}
	if err := os.WriteFile(path, []byte("{"+strings.Join(entries, ",")+"}"), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func newTenantRig(t *testing.T, quota int) (acme, bolt client) {
	r := newRig(t, "-keys="+writeKeys(t, filepath.Join(t.TempDir(), "keys"), map[string]int{"acme": quota, "bolt": quota}))
	return client{r, "acme-key"}, client{r, "bolt-key"}
}
