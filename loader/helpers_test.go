package loader_test

import (
	"archive/zip"
	"bytes"
	"compress/gzip"
	"context"
	"errors"
	"io"
	"io/fs"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/install"
	"github.com/poolmgr/poolmgr/internal/sidecar"
	"github.com/poolmgr/poolmgr/loader"
)

// A rig is a pod, with or without a sidecar, whose runtime notes what it is asked.
type rig struct {
	*testing.T
	pod     backend.Pod
	dir     string
	config  loader.Config
	answer  http.HandlerFunc // The runtime's; nil means success.
	runtime *httptest.Server
	sidecar *sidecar.Handler
	asked   atomic.Int32 // Calls of the Source.

	mu    sync.Mutex
	calls []string
	log   bytes.Buffer
}

func newRig(t *testing.T, withSidecar bool) *rig {
	r := &rig{T: t, dir: t.TempDir()}
	r.runtime = serve(t, func(w http.ResponseWriter, req *http.Request) {
		body, _ := io.ReadAll(req.Body)
		text := strings.ReplaceAll(strings.ReplaceAll(string(body), `\\`, "/"), filepath.ToSlash(r.dir), "")
		r.mu.Lock()
		r.calls = append(r.calls, strings.TrimSpace(req.Method+" "+req.URL.Path+" "+text))
		r.mu.Unlock()
		if r.answer != nil {
			r.answer(w, req)
		}
	})
	// Address leads nowhere, as that of a new Service does.
	r.pod = backend.Pod{Name: "pod", Address: refusing, DirectAddress: address(r.runtime), Dir: r.dir}
	if withSidecar {
		r.sidecar = &sidecar.Handler{
			Token: "token", Runtime: r.pod.DirectAddress, Logger: slog.New(slog.NewTextHandler(r, nil)),
			Folders: install.Folders{
				Code: filepath.Join(r.dir, "userfunc"), Secrets: filepath.Join(r.dir, "secrets"), Configs: filepath.Join(r.dir, "configs"),
			},
		}
		r.pod.Dir, r.pod.Token, r.pod.LoaderAddress = "", "token", address(serve(t, r.sidecar.ServeHTTP))
	}
	return r
}

// bothWays runs a test through a sidecar and without one.
func bothWays(t *testing.T, name string, test func(*rig)) {
	for way, withSidecar := range map[string]bool{"sidecar": true, "folder": false} {
		t.Run(strings.TrimSpace(name+" "+way), func(t *testing.T) {
			t.Parallel()
			test(newRig(t, withSidecar))
		})
	}
}

// Write receives the sidecar's log.
func (r *rig) Write(p []byte) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.log.Write(p)
}

func (r *rig) moveRuntime(address string) {
	r.pod.DirectAddress = address
	if r.sidecar != nil {
		r.sidecar.Runtime = address
	}
}

func (r *rig) load(code loader.Code) error {
	return r.loadFrom(r.Context(), func() (loader.Code, error) { return code, nil })
}

func (r *rig) loadFrom(ctx context.Context, source func() (loader.Code, error)) error {
	cfg := r.config
	cfg.Source = func(context.Context, poolmgr.Function) (loader.Code, error) {
		r.asked.Add(1)
		return source()
	}
	s, err := loader.New(cfg)
	if err != nil {
		return err
	}
	return s.Specialize(ctx, r.pod, poolmgr.Function{Name: "f"})
}

func (r *rig) mustLoad(code loader.Code) {
	r.Helper()
	if err := r.load(code); err != nil {
		r.Fatal(err)
	}
}

func (r *rig) wantCalls(want ...string) {
	r.Helper()
	r.mu.Lock()
	defer r.mu.Unlock()
	if diff := cmp.Diff(want, r.calls); diff != "" {
		r.Errorf("calls of the runtime (-want +got):\n%s", diff)
	}
}

func (r *rig) wantFiles(want map[string]string) {
	r.Helper()
	got := map[string]string{}
	err := fs.WalkDir(os.DirFS(r.dir), ".", func(name string, d fs.DirEntry, err error) error {
		if err != nil || d.IsDir() {
			return err
		}
		content, err := os.ReadFile(filepath.Join(r.dir, name))
		got[name] = string(content)
		return err
	})
	if diff := cmp.Diff(want, got, cmpopts.EquateEmpty()); err != nil || diff != "" {
		r.Errorf("files (-want +got): %v\n%s", err, diff)
	}
}

// wantHidden checks an error, all that it wraps, and the sidecar's log.
func (r *rig) wantHidden(err error, secret string) {
	r.Helper()
	r.mu.Lock()
	defer r.mu.Unlock()
	if text := allText(err) + r.log.String(); strings.Contains(text, secret) {
		r.Errorf("%q shows in: %s", secret, text)
	}
}

func allText(err error) string {
	if err == nil {
		return ""
	}
	text := err.Error() + "\n" + allText(errors.Unwrap(err))
	if joined, ok := err.(interface{ Unwrap() []error }); ok {
		for _, err := range joined.Unwrap() {
			text += allText(err)
		}
	}
	return text
}

// unmarked stands for an error that blames the function.
var unmarked error

func wantError(t testing.TB, err, mark error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Fatalf("got %v, want an error with %q", err, text)
	}
	for _, m := range []error{poolmgr.ErrNotStarted, poolmgr.ErrBadPod} {
		if errors.Is(err, m) != (m == mark) {
			t.Fatalf("got %v, want the mark %v alone", err, mark)
		}
	}
}

func serve(t *testing.T, h http.HandlerFunc) *httptest.Server {
	s := httptest.NewServer(h)
	t.Cleanup(s.Close)
	return s
}

func address(s *httptest.Server) string { return s.Listener.Addr().String() }

// refusing is an address that refuses connections. It is the near end of a connection that stays
// open, so unlike the port of a closed listener, no other test's server can be given it.
var refusing string

func TestMain(m *testing.M) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		panic(err)
	}
	defer listener.Close()
	dialer := net.Dialer{LocalAddr: &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)}}
	conn, err := dialer.Dial("tcp", listener.Addr().String())
	if err != nil {
		panic(err)
	}
	defer conn.Close()
	refusing = conn.LocalAddr().String()
	m.Run()
}

func hangUp(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) }

func status(code int, body string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(code)
		_, _ = io.WriteString(w, body)
	}
}

// zipOf takes names and contents in turn.
func zipOf(files ...string) []byte {
	var archive bytes.Buffer
	w := zip.NewWriter(&archive)
	for i := 0; i < len(files); i += 2 {
		f, _ := w.Create(files[i])
		_, _ = io.WriteString(f, files[i+1])
	}
	_ = w.Close()
	return archive.Bytes()
}

func gzipOf(plain []byte) []byte {
	var packed bytes.Buffer
	w := gzip.NewWriter(&packed)
	_, _ = w.Write(plain)
	_ = w.Close()
	return packed.Bytes()
}

var (
	hello     = loader.Code{Bytes: []byte("hello")}
	helloCall = `POST /v2/specialize {"filepath":"/userfunc/deployarchive","functionName":""}`
	helloFile = map[string]string{"userfunc/deployarchive": "hello"}
)
