package sidecar

import (
	"bufio"
	"cmp"
	"encoding/json"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/poolmgr/poolmgr/internal/install"
	"github.com/poolmgr/poolmgr/internal/specialize"
)

// These tests spell the wire format out, since managers and sidecars of different releases rely on it.

func newHandler(t *testing.T) (h *Handler, dir string) {
	runtime := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	t.Cleanup(runtime.Close)
	dir = t.TempDir()
	return &Handler{
		Token: "token", Runtime: runtime.Listener.Addr().String(), Logger: slog.New(slog.DiscardHandler),
		Folders: install.Folders{Code: dir, Secrets: dir, Configs: dir},
	}, dir
}

func call(h *Handler, method, path, authorization, body string) *httptest.ResponseRecorder {
	req, w := httptest.NewRequest(method, path, strings.NewReader(body)), httptest.NewRecorder()
	req.Header.Set("Authorization", authorization)
	h.ServeHTTP(w, req)
	return w
}

const valid = `{"size":4,"fileName":"f","later":{"a":1},"secrets":[{"path":"s","size":1,"later":2}],"configs":[{"path":"c","size":2}]}` + "\ncode122"

func TestFieldsOfALaterReleaseAreIgnored(t *testing.T) {
	h, dir := newHandler(t)
	if w := call(h, "POST", "/v1/load", "Bearer token", valid+"later"); w.Code != http.StatusNoContent {
		t.Fatalf("got %d %s", w.Code, w.Body)
	}
	for name, want := range map[string]string{"f": "code", "s": "1", "c": "22"} {
		if got, err := os.ReadFile(filepath.Join(dir, name)); string(got) != want {
			t.Errorf("%s holds %q (%v), want %q", name, got, err, want)
		}
	}
}

func TestARefusedRequestLeavesThePodUntouched(t *testing.T) {
	for name, c := range map[string]struct {
		method, path, authorization, body string
		status                            int
		kind                              specialize.Kind
	}{
		"no token":         {authorization: "Bearer ", status: 401, kind: "bad-pod"},
		"longer token":     {authorization: "Bearer token2", status: 401, kind: "bad-pod"},
		"no scheme":        {authorization: "token", status: 401, kind: "bad-pod"},
		"later path":       {path: "/v3/load", status: 404, kind: "bad-pod"},
		"other method":     {method: "GET", status: 404, kind: "bad-pod"},
		"not JSON":         {body: "hello\n", status: 422, kind: "bad-pod"},
		"no line":          {body: "{}", status: 422, kind: "bad-pod"},
		"endless line":     {body: strings.Repeat(" ", maxManifest+1), status: 422, kind: "bad-function"},
		"code cut short":   {body: `{"size":9}` + "\nhalf", status: 422, kind: "bad-pod"},
		"negative size":    {body: `{"size":-1}` + "\n", status: 422, kind: "bad-function"},
		"path that climbs": {body: `{"size":1,"secrets":[{"path":"../s"}]}` + "\nx", status: 422, kind: "bad-function"},
	} {
		t.Run(name, func(t *testing.T) {
			h, dir := newHandler(t)
			w := call(h, cmp.Or(c.method, "POST"), cmp.Or(c.path, "/v1/load"), cmp.Or(c.authorization, "Bearer token"), cmp.Or(c.body, valid))
			var got map[string]string
			if err := json.Unmarshal(w.Body.Bytes(), &got); err != nil || w.Code != c.status || got["kind"] != string(c.kind) || got["message"] == "" {
				t.Errorf("got %d %s, want %d and kind %s", w.Code, w.Body, c.status, c.kind)
			}
			if left, _ := os.ReadDir(dir); len(left) > 0 {
				t.Errorf("%v was left", left)
			}
			if w := call(h, "POST", "/v1/load", "Bearer token", valid); w.Code != http.StatusNoContent {
				t.Errorf("the next request got %d %s", w.Code, w.Body)
			}
		})
	}
}

func TestASidecarWithoutATokenObeysNobody(t *testing.T) {
	h, _ := newHandler(t)
	h.Token = ""
	if w := call(h, "POST", "/v1/load", "Bearer ", valid); w.Code != http.StatusUnauthorized {
		t.Errorf("got %d, want 401", w.Code)
	}
}

func TestASecretThatIsCutShortFailsTheLoadForGood(t *testing.T) {
	h, _ := newHandler(t)
	if w := call(h, "POST", "/v1/load", "Bearer token", strings.TrimSuffix(valid, "2")); !strings.Contains(w.Body.String(), "bad-pod") {
		t.Errorf("got %d %s, want a bad pod", w.Code, w.Body)
	}
	if w := call(h, "POST", "/v1/load", "Bearer token", valid); w.Code != http.StatusConflict {
		t.Errorf("the next request got %d, want 409", w.Code)
	}
}

func FuzzAManifestThatIsAcceptedNamesOnlyFilesInItsFolders(f *testing.F) {
	f.Add(`{"size":1,"fileName":"a.py","secrets":[{"path":"a/b","size":2}],"configs":[{"path":"c"}],"env":{"A":"b"}}` + "\ncode")
	f.Add(`{"url":"https://user@store.test/a?b","sha256":"` + strings.Repeat("0", 64) + `","v1":true}` + "\n")
	f.Fuzz(func(t *testing.T, text string) {
		body := bufio.NewReaderSize(strings.NewReader(text), 16)
		m, err := readManifest(body)
		if err != nil {
			return
		}
		for _, file := range slices.Concat(m.Secrets, m.Configs, []install.File{{Path: cmp.Or(m.FileName, "code"), Size: m.Size}}) {
			if !filepath.IsLocal(file.Path) || filepath.Clean(file.Path) == "." || file.Size < 0 {
				t.Errorf("%+v was accepted", file)
			}
		}
		_, want, _ := strings.Cut(text, "\n")
		if payload, _ := io.ReadAll(body); string(payload) != want {
			t.Errorf("the payload is %q; want %q", payload, want)
		}
	})
}
