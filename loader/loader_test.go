package loader_test

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/loader"
)

func TestCodeLandsWhereTheRuntimeIsToldToLook(t *testing.T) {
	archive := zipOf("top/a", "1", "top/lib/b", "2")
	big := strings.Repeat("0123456789", 300_000)
	for name, c := range map[string]struct {
		code  loader.Code
		files map[string]string
		call  string
	}{
		"file":     {hello, helloFile, helloCall},
		"big file": {loader.Code{Bytes: []byte(big)}, map[string]string{"userfunc/deployarchive": big}, helloCall},
		"v1":       {loader.Code{Bytes: hello.Bytes, Protocol: loader.V1}, map[string]string{"userfunc/user": "hello"}, "POST /specialize"},
		"named": {
			loader.Code{Bytes: hello.Bytes, FileName: "f.mjs", EntryPoint: `a"b`}, map[string]string{"userfunc/f.mjs": "hello"},
			`POST /v2/specialize {"filepath":"/userfunc/f.mjs","functionName":"a\"b"}`,
		},
		"archive": {
			loader.Code{Bytes: archive, FileName: "unused"},
			map[string]string{"userfunc/deployarchive/top/a": "1", "userfunc/deployarchive/top/lib/b": "2"}, helloCall,
		},
		"stripped": {
			loader.Code{Bytes: archive, StripTopFolder: true},
			map[string]string{"userfunc/deployarchive/a": "1", "userfunc/deployarchive/lib/b": "2"}, helloCall,
		},
		"packed":       {loader.Code{Bytes: archive, KeepPacked: true}, map[string]string{"userfunc/deployarchive": string(archive)}, helloCall},
		"gzipped file": {loader.Code{Bytes: gzipOf([]byte(big))}, map[string]string{"userfunc/deployarchive": big}, helloCall},
		"gzipped archive": {
			loader.Code{Bytes: gzipOf(archive), StripTopFolder: true},
			map[string]string{"userfunc/deployarchive/a": "1", "userfunc/deployarchive/lib/b": "2"}, helloCall,
		},
		"packed gzip": {loader.Code{Bytes: gzipOf(archive), KeepPacked: true}, map[string]string{"userfunc/deployarchive": string(gzipOf(archive))}, helloCall},
		"with files": {
			loader.Code{
				Bytes:   hello.Bytes,
				Secrets: map[string][]byte{"ns/db/user": []byte("u\n"), "ns/db/empty": nil, "ns/db/key": {0, 255}},
				Configs: map[string][]byte{"ns/app/mode": []byte("fast")},
			},
			map[string]string{
				"userfunc/deployarchive": "hello", "configs/ns/app/mode": "fast",
				"secrets/ns/db/user": "u\n", "secrets/ns/db/empty": "", "secrets/ns/db/key": "\x00\xff",
			},
			helloCall,
		},
	} {
		c.code.SHA256 = fmt.Sprintf("%X", sha256.Sum256(c.code.Bytes))
		check := func(r *rig, code loader.Code) {
			r.answer = func(w http.ResponseWriter, _ *http.Request) {
				r.wantFiles(c.files) // All is in place before the runtime hears of it.
				w.WriteHeader(http.StatusAccepted)
			}
			r.mustLoad(code)
			r.wantCalls(c.call)
		}
		bothWays(t, name+" as bytes", func(r *rig) { check(r, c.code) })
		bothWays(t, name+" by URL", func(r *rig) {
			code := c.code
			code.Bytes, code.URL = nil, serve(r.T, status(200, string(code.Bytes))).URL
			check(r, code)
		})
	}
}

func TestARuntimeThatIsNotListeningYetCostsNoCallOfTheSource(t *testing.T) {
	bothWays(t, "", func(r *rig) {
		r.moveRuntime(refusing)
		for range 20 {
			wantError(r, r.load(hello), poolmgr.ErrNotStarted, "the runtime is not listening")
		}
		r.moveRuntime(address(r.runtime))
		r.mustLoad(hello)
		if n := r.asked.Load(); n != 1 {
			r.Errorf("the Source was called %d times, want 1", n)
		}
	})
}

func TestASidecarThatIsNotReadyCostsNoCallOfTheSource(t *testing.T) {
	instead := func(h http.HandlerFunc) func(*rig) {
		return func(r *rig) { r.pod.LoaderAddress = address(serve(r.T, h)) }
	}
	for name, c := range map[string]struct {
		change func(*rig)
		mark   error
		text   string
	}{
		"not listening":    {func(r *rig) { r.pod.LoaderAddress = refusing }, poolmgr.ErrNotStarted, "the sidecar is not listening"},
		"bad address":      {func(r *rig) { r.pod.LoaderAddress = "no port" }, poolmgr.ErrBadPod, "no usable address"},
		"wrong token":      {func(r *rig) { r.pod.Token = "toke" }, poolmgr.ErrBadPod, "refused the token"},
		"no token":         {func(r *rig) { r.pod.Token = "" }, poolmgr.ErrBadPod, "no valid token"},
		"broken token":     {func(r *rig) { r.pod.Token = "token\r\nA: b" }, poolmgr.ErrBadPod, "no valid token"},
		"hangs up":         {instead(raw("")), poolmgr.ErrBadPod, "did not answer"},
		"another server":   {instead(status(200, "hi")), poolmgr.ErrBadPod, "is it poolmgr-loader?"},
		"a later kind":     {instead(status(500, `{"kind":"new","message":"why"}`)), poolmgr.ErrBadPod, "why"},
		"a later field":    {instead(status(503, `{"kind":"not-started","message":"why","new":[1]}`)), poolmgr.ErrNotStarted, "why"},
		"no sidecar there": {func(r *rig) { r.pod.LoaderAddress = "" }, unmarked, "kube.WithLoader"},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, true)
			c.change(r)
			wantError(t, r.load(hello), c.mark, c.text)
			if r.asked.Load() != 0 {
				t.Error("the Source was called")
			}
			r.wantFiles(nil)
		})
	}
}

func TestASidecarThatHangsUpInMidCallIsABadPod(t *testing.T) {
	r := newRig(t, true)
	r.pod.LoaderAddress = address(serve(t, func(w http.ResponseWriter, req *http.Request) {
		w.Header().Set("Poolmgr-Ready", "1")
		w.WriteHeader(http.StatusContinue)
		_, _ = req.Body.Read(make([]byte, 1))
		hangUp(w, req)
	}))
	wantError(t, r.load(loader.Code{Bytes: make([]byte, 8<<20)}), poolmgr.ErrBadPod, "broke off")
}

func TestTheRuntimesFailureIsClassified(t *testing.T) {
	for name, c := range map[string]struct {
		answer http.HandlerFunc
		mark   error
		text   string
	}{
		"syntax error": {status(500, "Syntax\x1b Error:\n  line 3\xff"), unmarked, "answered 500: Syntax Error: line 3?"},
		"endless":      {status(500, strings.Repeat("x", 1<<20)), unmarked, "xxx..."},
		"redirect":     {http.RedirectHandler("/elsewhere", http.StatusTemporaryRedirect).ServeHTTP, unmarked, "answered 307"},
		"unavailable":  {status(503, "busy"), unmarked, "answered 503: busy"},
		"crash":        {hangUp, poolmgr.ErrBadPod, "the call to the runtime broke off"},
	} {
		check := func(r *rig, err error) {
			wantError(r, err, c.mark, c.text)
			if len(err.Error()) > 2200 {
				r.Errorf("the error has %d bytes", len(err.Error()))
			}
			r.wantCalls(helloCall)
		}
		bothWays(t, name, func(r *rig) {
			r.answer = c.answer
			check(r, r.load(hello))
		})
		t.Run(name+" on disk", func(t *testing.T) {
			r := newRig(t, false)
			r.answer = c.answer
			check(r, loader.OnDisk{}.Specialize(t.Context(), r.pod, poolmgr.Function{}))
		})
	}
}

func TestALoadThatOutlastsItsContextBlamesTheFunction(t *testing.T) {
	for _, stuck := range []string{"runtime", "store"} {
		bothWays(t, stuck, func(r *rig) {
			ctx, cancel := context.WithCancel(r.Context())
			defer cancel()
			// The test ends only if the hang-up gets through to this handler.
			r.answer = func(_ http.ResponseWriter, req *http.Request) {
				cancel()
				<-req.Context().Done()
			}
			code := hello
			if stuck == "store" {
				code = loader.Code{URL: serve(r.T, r.answer).URL}
			}
			err := r.loadFrom(ctx, func() (loader.Code, error) { return code, nil })
			wantError(r, err, unmarked, "")
			if !errors.Is(err, context.Canceled) {
				r.Errorf("got %v, want the context's error", err)
			}
		})
	}
}

func TestTheSourcesErrorKeepsItsMarkAndLeavesThePodUsable(t *testing.T) {
	bothWays(t, "", func(r *rig) {
		for _, mark := range []error{poolmgr.ErrNotStarted, poolmgr.ErrBadPod, unmarked} {
			cause := errors.Join(mark, errors.New(`Get "https://me:pass@store/code?sig=s": EOF`))
			err := r.loadFrom(r.Context(), func() (loader.Code, error) { return hello, cause })
			wantError(r, err, mark, `Get "https://store/code": EOF`)
			if !errors.Is(err, cause) {
				r.Errorf("%v does not wrap the Source's error", err)
			}
		}
		r.mustLoad(hello)
		r.wantCalls(helloCall)
	})
}

func TestABadChecksumLeavesThePodUntouched(t *testing.T) {
	bothWays(t, "", func(r *rig) {
		code := loader.Code{Bytes: zipOf("a", "1"), SHA256: strings.Repeat("0", 64), Secrets: map[string][]byte{"key": make([]byte, 8<<20)}}
		wantError(r, r.load(code), unmarked, fmt.Sprintf("SHA-256 is %x", sha256.Sum256(code.Bytes)))
		r.wantFiles(nil)
		r.mustLoad(hello)
		r.wantFiles(helloFile)
	})
}

func TestTheSidecarObeysOnce(t *testing.T) {
	t.Run("of many callers at once", func(t *testing.T) {
		r := newRig(t, true)
		const callers = 8
		var greeted sync.WaitGroup
		greeted.Add(callers)
		results := make(chan error)
		for range callers {
			go func() {
				results <- r.loadFrom(t.Context(), func() (loader.Code, error) {
					greeted.Done()
					greeted.Wait()
					return hello, nil
				})
			}()
		}
		refused := 0
		for range callers {
			if err := <-results; errors.Is(err, poolmgr.ErrBadPod) {
				refused++
			}
		}
		if refused != callers-1 {
			t.Errorf("%d of %d callers were refused", refused, callers)
		}
		r.wantCalls(helloCall)
	})
	t.Run("even if the load failed", func(t *testing.T) {
		r := newRig(t, true)
		r.answer = status(500, "")
		wantError(t, r.load(hello), unmarked, "500")
		wantError(t, r.load(loader.Code{Bytes: []byte("other")}), poolmgr.ErrBadPod, "used already")
		r.wantFiles(helloFile)
	})
}

func TestBadCodeIsRefusedByName(t *testing.T) {
	x := []byte("x")
	many := map[string][]byte{}
	for i := range 257 {
		many[fmt.Sprint(i)] = nil
	}
	for _, c := range []struct {
		code loader.Code
		text string
	}{
		{loader.Code{}, "exactly one of Code.Bytes and Code.URL"},
		{loader.Code{Bytes: x, URL: "http://" + refusing}, "exactly one of"},
		{loader.Code{URL: "file:///code"}, "Code.URL"},
		{loader.Code{URL: "http://" + refusing + "/?" + strings.Repeat("x", 16<<10)}, "Code.URL is longer"},
		{loader.Code{Bytes: x, SHA256: "abcd"}, "Code.SHA256"},
		{loader.Code{Bytes: x, Protocol: 7}, "Code.Protocol"},
		{loader.Code{Bytes: x, Protocol: loader.V1, EntryPoint: "f"}, "V1 cannot carry"},
		{loader.Code{Bytes: x, EntryPoint: "\xff"}, "Code.EntryPoint"},
		{loader.Code{Bytes: x, FileName: "a/b"}, "Code.FileName"},
		{loader.Code{Bytes: x, FileName: ".."}, "Code.FileName"},
		{loader.Code{Bytes: x, FileName: ".poolmgr-incoming"}, "Code.FileName"},
		{loader.Code{Bytes: x, KeepPacked: true, StripTopFolder: true}, "Code.StripTopFolder"},
		{loader.Code{Bytes: x, Secrets: map[string][]byte{"../key": x}}, "Code.Secrets"},
		{loader.Code{Bytes: x, Configs: map[string][]byte{"/key": x}}, "Code.Configs"},
		{loader.Code{Bytes: x, Secrets: map[string][]byte{"a": x, "a/b": x}}, "both a file and a folder"},
		{loader.Code{Bytes: x, Secrets: many}, "the limit is 256"},
		{loader.Code{Bytes: x, Configs: map[string][]byte{"a": make([]byte, 16<<20), "b": x}}, "limit of 16777216 bytes"},
		{loader.Code{Bytes: make([]byte, 1001)}, "limit of 1000 bytes"},
		{loader.Code{Bytes: zipOf("a", strings.Repeat("x", 1001))}, "limit of 1000 bytes"},
		{loader.Code{Bytes: zipOf("a", "", "b", "", "c", "")}, "limit of 2 files"},
		{loader.Code{Bytes: zipOf("../a", "")}, "leaves the folder"},
		{loader.Code{Bytes: bytes.TrimSuffix(zipOf("a", ""), []byte{0})}, "damaged"},
		{loader.Code{Bytes: gzipOf(make([]byte, 1001))}, "limit of 1000 bytes"},
		{loader.Code{Bytes: gzipOf(nil)}, "the code is empty"},
		{loader.Code{Bytes: gzipOf(x)[:20]}, "unexpected EOF"},
		{loader.Code{Bytes: []byte("\xfd7zXZ\x00...")}, "not zip, tar or tar.gz"},
	} {
		bothWays(t, c.text, func(r *rig) {
			r.config = loader.Config{MaxBytes: 1000, MaxFiles: 2}
			wantError(r, r.load(c.code), unmarked, c.text)
			r.wantFiles(nil)
			r.wantCalls()
		})
	}
}

func TestAFolderThatIsGoneIsABadPodAndIsNotMadeAgain(t *testing.T) {
	r := newRig(t, false)
	r.pod.Dir = filepath.Join(r.dir, "gone")
	wantError(t, r.load(hello), poolmgr.ErrBadPod, "the pod's disk")
	if _, err := os.Stat(r.pod.Dir); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("got %v, want no folder", err)
	}
}

func TestARuntimeMayHaveAnIPv6Address(t *testing.T) {
	bothWays(t, "", func(r *rig) {
		listener, err := net.Listen("tcp", "[::1]:0")
		if err != nil {
			r.Skip(err)
		}
		s := &httptest.Server{Listener: listener, Config: &http.Server{Handler: r.runtime.Config.Handler}}
		s.Start()
		defer s.Close()
		r.moveRuntime(address(s))
		r.mustLoad(hello)
		r.wantCalls(helloCall)
	})
}

func TestOnDiskSpeaksBothProtocols(t *testing.T) {
	locate := func(_ context.Context, fn poolmgr.Function) (string, string, error) {
		return "/code/" + fn.Name, "main.run", nil
	}
	r := newRig(t, false)
	for _, s := range []loader.OnDisk{{}, {Protocol: loader.V1}, {Locate: locate}} {
		if err := s.Specialize(t.Context(), r.pod, poolmgr.Function{Name: "f"}); err != nil {
			t.Fatal(err)
		}
	}
	r.wantCalls(helloCall, "POST /specialize", `POST /v2/specialize {"filepath":"/code/f","functionName":"main.run"}`)
	r.wantFiles(nil)
}

func TestOnDiskReportsFailuresBeforeTheCall(t *testing.T) {
	r := newRig(t, false)
	fail := func(context.Context, poolmgr.Function) (string, string, error) { return "", "", poolmgr.ErrBadPod }
	try := func(s loader.OnDisk, pod backend.Pod) error {
		return s.Specialize(t.Context(), pod, poolmgr.Function{})
	}
	wantError(t, try(loader.OnDisk{Locate: fail}, backend.Pod{Address: refusing}), poolmgr.ErrNotStarted, "not listening")
	wantError(t, try(loader.OnDisk{Locate: fail}, r.pod), poolmgr.ErrBadPod, "Locate")
	wantError(t, try(loader.OnDisk{Locate: fail, Protocol: loader.V1}, r.pod), unmarked, "OnDisk.Locate")
	wantError(t, try(loader.OnDisk{Protocol: -1}, r.pod), unmarked, "OnDisk.Protocol")
	wantError(t, try(loader.OnDisk{}, backend.Pod{}), poolmgr.ErrBadPod, "no usable address")
	r.wantCalls()
}

func TestNewNamesTheFieldThatIsWrong(t *testing.T) {
	source := func(context.Context, poolmgr.Function) (loader.Code, error) { return hello, nil }
	for field, cfg := range map[string]loader.Config{
		"Config.Source":   {},
		"Config.MaxBytes": {Source: source, MaxBytes: -1},
		"Config.MaxFiles": {Source: source, MaxFiles: -1},
	} {
		if _, err := loader.New(cfg); !errors.Is(err, poolmgr.ErrInvalid) || !strings.Contains(err.Error(), field) {
			t.Errorf("got %v, want ErrInvalid with %s", err, field)
		}
	}
}
