package runtimetest

import (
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
	"testing/fstest"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/loader"
)

// A language is one of the example runtimes.
type language struct {
	name, script string
	// program finds the interpreter itself, since a version manager's wrapper is slow.
	program func() ([]byte, error)
}

var (
	python = language{"python", "../../examples/python/runtime.py",
		sync.OnceValues(exec.Command("python3", "-c", "import sys; print(sys.executable, end='')").Output)}
	nodeJS = language{"node", "../../examples/node/runtime.cjs",
		sync.OnceValues(exec.Command("node", "-e", "process.features.require_module ? process.stdout.write(process.execPath) : process.exit(1)").Output)}
)

func (l language) need(t testing.TB) string {
	t.Helper()
	program, err := l.program()
	if err != nil || runtime.GOOS == "windows" {
		t.Skipf("needs Unix and a recent %s", l.name)
	}
	return string(program)
}

// inBoth runs a test for each runtime. pick chooses between a text for Python and one for Node.
func inBoth(t *testing.T, test func(t *testing.T, l language)) {
	t.Parallel()
	for _, l := range []language{python, nodeJS} {
		t.Run(l.name, func(t *testing.T) { test(t, l) })
	}
}

func (l language) pick(forPython, forNode string) string {
	if l.name == python.name {
		return forPython
	}
	return forNode
}

type process struct {
	cmd *exec.Cmd
	pod backend.Pod
}

func (l language) start(t *testing.T) process {
	t.Parallel()
	return l.startIn(t, "")
}

// startIn takes the working directory, which is the pod's folder if it is empty.
func (l language) startIn(t testing.TB, workDir string) process {
	t.Helper()
	here, err := os.Getwd()
	if err != nil {
		t.Fatal(err)
	}
	dir := t.TempDir()
	if workDir == "" {
		workDir = dir
	}
	cmd := exec.CommandContext(t.Context(), l.need(t), here+"/"+l.script)
	cmd.Dir, cmd.Stderr = workDir, t.Output()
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

func (p process) load(t testing.TB, code loader.Code) error {
	t.Helper()
	s, err := loader.New(loader.Config{Source: func(context.Context, poolmgr.Function) (loader.Code, error) { return code, nil }})
	if err != nil {
		t.Fatal(err)
	}
	return s.Specialize(t.Context(), p.pod, poolmgr.Function{})
}

func (p process) mustLoad(t testing.TB, code loader.Code) process {
	t.Helper()
	if err := p.load(t, code); err != nil {
		t.Fatal(err)
	}
	return p
}

func (l language) serve(t *testing.T, source string) process {
	t.Helper()
	return l.start(t).mustLoad(t, single(source))
}

// try runs each trial in a process of its own.
func (l language) try(t *testing.T, trials map[string]trial) {
	t.Parallel()
	for name, trial := range trials {
		t.Run(name, func(t *testing.T) {
			p := l.start(t)
			if trial.fails == "" {
				p.mustLoad(t, trial.code).expect(t, "GET", "/", "", "200 "+trial.answer)
			} else if err := p.load(t, trial.code); !strings.Contains(fmt.Sprint(err), trial.fails) || errors.Is(err, poolmgr.ErrBadPod) {
				t.Errorf("got %v, want an unmarked error with %q", err, trial.fails)
			}
		})
	}
}

func single(source string) loader.Code { return loader.Code{Bytes: []byte(source)} }

// archive takes names and contents in turn.
func archive(entryPoint string, files ...string) loader.Code {
	tree := fstest.MapFS{}
	for i := 0; i < len(files); i += 2 {
		tree[files[i]] = &fstest.MapFile{Data: []byte(files[i+1])}
	}
	return loader.Code{Bytes: zipOf(tree), EntryPoint: entryPoint}
}

func (p process) send(t *testing.T, method, path, body string) (*http.Response, error) {
	req, _ := http.NewRequestWithContext(t.Context(), method, "http://"+p.pod.Address+path, strings.NewReader(body))
	req.Close = true
	return http.DefaultClient.Do(req)
}

// expect sends a request and compares the answer's status and body.
func (p process) expect(t *testing.T, method, path, body, want string) {
	t.Helper()
	resp, err := p.send(t, method, path, body)
	if err != nil {
		t.Error(err)
		return
	}
	if diff := cmp.Diff(want, read(resp)); diff != "" {
		t.Errorf("%s %s %s (-want +got):\n%s", method, path, body, diff)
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
