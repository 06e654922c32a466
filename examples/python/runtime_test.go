package python_test

import (
	"archive/zip"
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/loader"
)

type process struct {
	cmd *exec.Cmd
	pod backend.Pod
}

func start(t *testing.T) process {
	t.Helper()
	t.Parallel()
	if _, err := exec.LookPath("python3"); err != nil || runtime.GOOS == "windows" {
		t.Skip("needs python3 and Unix")
	}
	here, err := os.Getwd()
	if err != nil {
		t.Fatal(err)
	}
	dir := t.TempDir()
	cmd := exec.CommandContext(t.Context(), "python3", here+"/runtime.py")
	cmd.Dir, cmd.Stderr = dir, t.Output()
	cmd.Env = append(os.Environ(), "RUNTIME_HOST=127.0.0.1", "RUNTIME_PORT=0")
	out, err := cmd.StdoutPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = cmd.Wait() })
	var port int
	if _, err := fmt.Fscanf(out, "listening on port %d\n", &port); err != nil {
		t.Fatal(err)
	}
	address := fmt.Sprint("127.0.0.1:", port)
	return process{cmd, backend.Pod{Address: address, DirectAddress: address, Dir: dir}}
}

func (p process) load(t *testing.T, code loader.Code) error {
	t.Helper()
	s, err := loader.New(loader.Config{Source: func(context.Context, poolmgr.Function) (loader.Code, error) { return code, nil }})
	if err != nil {
		t.Fatal(err)
	}
	return s.Specialize(t.Context(), p.pod, poolmgr.Function{})
}

func serve(t *testing.T, source string) process {
	t.Helper()
	p := start(t)
	if err := p.load(t, loader.Code{Bytes: []byte(source)}); err != nil {
		t.Fatal(err)
	}
	return p
}

// expect sends a request and compares the answer's status and body.
func (p process) expect(t *testing.T, method, path, body, want string) {
	t.Helper()
	req, _ := http.NewRequestWithContext(t.Context(), method, "http://"+p.pod.Address+path, strings.NewReader(body))
	req.Close = true
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		t.Error(err)
		return
	}
	if diff := cmp.Diff(want, read(resp)); diff != "" {
		t.Errorf("%s %s (-want +got):\n%s", method, path, diff)
	}
}

func (p process) dial(t *testing.T) net.Conn {
	t.Helper()
	conn, err := net.Dial("tcp", p.pod.Address)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { conn.Close() })
	return conn
}

func read(resp *http.Response) string {
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	if err != nil {
		return err.Error()
	}
	return fmt.Sprintf("%d %s", resp.StatusCode, bytes.TrimSpace(body))
}

func TestOneConnectionCarriesManyRequests(t *testing.T) {
	p := serve(t, `def main(r): return f"{r.method} {r.path} {r.query} {r.headers['x-name']} {r.body!r}"`)
	conn := p.dial(t)
	answers := bufio.NewReader(conn)
	for _, step := range []struct{ method, rest, want string }{
		{"GET", "/a%20b?x=1+2&y= HTTP/1.1\r\nX-Name: é\r\n\r\n", "200 GET /a%20b {'x': '1 2', 'y': ''} Ã© b''"},
		{"HEAD", "/ HTTP/1.1\r\n\r\n", "200 "},
		{"PATCH", "/ HTTP/1.1\r\nContent-Length: 2\r\n\r\nhi", "200 PATCH / {} None b'hi'"},
		{"POST", "/ HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n2;x\r\nbc\r\n0\r\nT: v\r\n\r\n", "200 POST / {} None b'abc'"},
		{"POST", "/ HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n", "413 the body is larger than 67108864 bytes"},
	} {
		fmt.Fprint(conn, step.method, " ", step.rest)
		resp, err := http.ReadResponse(answers, &http.Request{Method: step.method})
		if err != nil {
			t.Fatal(err)
		}
		if diff := cmp.Diff(step.want, read(resp)); diff != "" {
			t.Errorf("%s %q (-want +got):\n%s", step.method, step.rest, diff)
		}
	}
}

func TestAFunctionsResultOrFailureBecomesTheAnswer(t *testing.T) {
	p := serve(t, "import sys\ndef main(r): return eval(r.body)")
	for _, step := range [][2]string{
		{`1/0`, "500 the function failed"},
		{`sys.exit(1)`, "500 the function failed"},
		{`None`, "500 the function failed"},
		{`("x", 42)`, "500 the function failed"},
		{`"é"`, "200 é"},
		{`b"raw"`, "200 raw"},
		{`("gone", 410)`, "410 gone"},
		{`("dropped", 204)`, "204 "},
	} {
		p.expect(t, "POST", "/", step[0], step[1])
	}
}

func TestRequestsRunSideBySide(t *testing.T) {
	p := serve(t, "import threading\nall = threading.Barrier(4)\ndef main(r):\n all.wait(20)\n return 'met'")
	var wg sync.WaitGroup
	for range 4 {
		wg.Go(func() { p.expect(t, "GET", "/", "", "200 met") })
	}
	wg.Wait()
}

func TestOnlyTheFirstValidSpecializeCounts(t *testing.T) {
	p := start(t)
	p.expect(t, "GET", "/", "", "503 no function is loaded")
	for _, body := range []string{"", "[]", "{}", `{"filepath": 1}`} {
		p.expect(t, "POST", "/v2/specialize", body, "400 the body must be JSON with a filepath")
	}
	if err := p.load(t, loader.Code{Bytes: []byte("def other(r): return 'first'"), EntryPoint: "other"}); err != nil {
		t.Fatal(err)
	}
	p.expect(t, "POST", "/v2/specialize", `{"filepath": "x"}`, "400 already specialized")
	p.expect(t, "GET", "/", "", "200 first")
}

func TestAnArchiveImportsItsOwnModulesAndReadsItsSecrets(t *testing.T) {
	p := start(t)
	var archive bytes.Buffer
	w := zip.NewWriter(&archive)
	for name, text := range map[string]string{
		"app/web.py": "import util\ndef handle(r): return util.KEY",
		"util.py":    "KEY = open('secrets/default/db/key').read()",
	} {
		f, _ := w.Create(name)
		fmt.Fprint(f, text)
	}
	if err := w.Close(); err != nil {
		t.Fatal(err)
	}
	code := loader.Code{Bytes: archive.Bytes(), EntryPoint: "app.web.handle", Secrets: map[string][]byte{"default/db/key": []byte("k3y")}}
	if err := p.load(t, code); err != nil {
		t.Fatal(err)
	}
	p.expect(t, "GET", "/", "", "200 k3y")
}

func TestALoadFailureBlamesTheFunctionAndSaysWhy(t *testing.T) {
	for name, c := range map[string]struct{ source, want string }{
		"syntax":  {"\ndef main(:", "line 2"},
		"no main": {"x = 1", "has no attribute 'main'"},
		"exit":    {"import sys\nsys.exit(3)", "SystemExit: 3 (deployarchive, line 2)"},
		"secret":  {"int(open('secrets/key', 'rb').read())", "ValueError: invalid literal for int() with base 10: b'[redacted]'"},
	} {
		t.Run(name, func(t *testing.T) {
			err := start(t).load(t, loader.Code{Bytes: []byte(c.source), Secrets: map[string][]byte{"key": []byte("pä\tß\n")}})
			if err == nil || !strings.Contains(err.Error(), c.want) || errors.Is(err, poolmgr.ErrBadPod) {
				t.Errorf("got %v, want an unmarked error with %q", err, c.want)
			}
		})
	}
}

// terminate sends SIGTERM while one connection is unused and another is kept alive.
func (p process) terminate(t *testing.T) {
	t.Helper()
	p.dial(t)
	conn := p.dial(t)
	fmt.Fprint(conn, "GET / HTTP/1.1\r\n\r\n")
	if _, err := http.ReadResponse(bufio.NewReader(conn), nil); err != nil {
		t.Fatal(err)
	}
	if err := p.cmd.Process.Signal(syscall.SIGTERM); err != nil {
		t.Fatal(err)
	}
	timer := time.AfterFunc(time.Minute, func() { _ = p.cmd.Process.Kill() })
	t.Cleanup(func() { timer.Stop() })
}

func (p process) wantCleanExit(t *testing.T) {
	t.Helper()
	// Dying of the signal would not do: the first process of a container is immune to that.
	if err := p.cmd.Wait(); err != nil {
		t.Errorf("got %v, want a clean exit", err)
	}
}

// waits has a thread that never ends. A POST answers with what is written to the named pipe "gate".
const waits = `
import os, threading
threading.Thread(target=threading.Event().wait, daemon=False).start()
def main(r): return open("gate").read() if r.method == "POST" else ""
os.mkfifo("gate")`

func TestSIGTERMEndsAnIdleRuntimeDespiteConnectionsAndThreads(t *testing.T) {
	p := serve(t, waits)
	p.terminate(t)
	p.wantCleanExit(t)
}

func TestSIGTERMLetsARunningRequestFinish(t *testing.T) {
	p := serve(t, waits)
	var wg sync.WaitGroup
	defer wg.Wait()
	wg.Go(func() { p.expect(t, "POST", "/", "", "200 finished") })
	gate, err := os.OpenFile(p.pod.Dir+"/gate", os.O_WRONLY, 0) // returns once the function reads
	if err != nil {
		t.Fatal(err)
	}
	p.terminate(t)
	for { // until it has stopped listening
		conn, err := net.Dial("tcp", p.pod.Address)
		if err != nil {
			break
		}
		conn.Close()
		time.Sleep(5 * time.Millisecond)
	}
	fmt.Fprint(gate, "finished")
	gate.Close()
	p.wantCleanExit(t)
}

func TestAFunctionCanTerminateAProcessThatItForked(t *testing.T) {
	p := serve(t, `
import os, signal
def main(r):
    if (child := os.fork()) == 0:
        signal.raise_signal(signal.SIGTERM)
        os._exit(7)
    return str(os.waitpid(child, 0)[1])`)
	for range 2 {
		p.expect(t, "GET", "/", "", "200 0")
	}
}

func TestVariablesAreSetBeforeTheImport(t *testing.T) {
	p := start(t)
	source := "import os\nkey = os.environ['KEY']\ndef main(r): return key + os.popen('printf %s \"$KEY\"').read()"
	if err := p.load(t, loader.Code{Bytes: []byte(source), Env: map[string]string{"KEY": "<é\n🔑>"}}); err != nil {
		t.Fatal(err)
	}
	p.expect(t, "GET", "/", "", "200 <é\n🔑><é\n🔑>")
}

func TestAFailedImportDoesNotShowAVariable(t *testing.T) {
	err := start(t).load(t, loader.Code{Bytes: []byte("import os\nint(os.environ['KEY'])"), Env: map[string]string{"KEY": "swordfish"}})
	if want := "loader: the runtime answered 500: ValueError: invalid literal for int() with base 10: '[redacted]'"; !strings.HasPrefix(fmt.Sprint(err), want) {
		t.Errorf("got %v, want %s", err, want)
	}
}
