//go:build unix

package main

import (
	"archive/zip"
	"bufio"
	"bytes"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/loader"
)

// The test binary stands in for the command, which saves a build.
func TestMain(m *testing.M) {
	if os.Getenv("RUN_MAIN") != "" {
		syscall.Umask(0o077)
		main()
		return
	}
	m.Run()
}

type process struct {
	*exec.Cmd
	pod backend.Pod
}

// start runs a sidecar in a folder of its own, beside a runtime that accepts anything.
func start(t *testing.T, wrapper ...string) process {
	t.Helper()
	runtime := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	t.Cleanup(runtime.Close)
	args := append(wrapper, self(t), "-listen", "127.0.0.1:0", "-runtime", runtime.Listener.Addr().String(),
		"-code", "code", "-secrets", "secrets", "-configs", "configs")
	cmd := exec.CommandContext(t.Context(), args[0], args[1:]...)
	cmd.Dir, cmd.Env = t.TempDir(), []string{"RUN_MAIN=1", "POOLMGR_TOKEN=token", "GORACE=atexit_sleep_ms=0"}
	log, err := cmd.StderrPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = cmd.Wait() })
	line, _ := bufio.NewReader(log).ReadString('\n')
	_, address, ok := strings.Cut(strings.TrimSpace(line), "address=")
	if !ok {
		t.Fatalf("the sidecar said %q", line)
	}
	return process{cmd, backend.Pod{LoaderAddress: address, Token: "token"}}
}

func (p process) load(t *testing.T, code loader.Code) error {
	s, err := loader.New(loader.Config{Source: func(context.Context, poolmgr.Function) (loader.Code, error) { return code, nil }})
	if err != nil {
		return err
	}
	return s.Specialize(t.Context(), p.pod, poolmgr.Function{})
}

func self(t *testing.T) string {
	program, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	return program
}

func zipOf(files int, content []byte) []byte {
	var archive bytes.Buffer
	w := zip.NewWriter(&archive)
	for i := range files {
		f, _ := w.Create(fmt.Sprintf("lib%d/%d", i/20, i))
		_, _ = f.Write(content)
	}
	_ = w.Close()
	return archive.Bytes()
}

func TestAnyUserCanReadTheFilesAndWriteBesideTheCode(t *testing.T) {
	p := start(t)
	if err := p.load(t, loader.Code{Bytes: zipOf(1, nil), Secrets: map[string][]byte{"db/key": nil}}); err != nil {
		t.Fatal(err)
	}
	got := map[string]string{}
	err := filepath.Walk(p.Dir, func(path string, info fs.FileInfo, err error) error {
		if err == nil && path != p.Dir {
			got[strings.TrimPrefix(path, p.Dir+"/")] = fmt.Sprintf("%o", info.Mode().Perm())
		}
		return err
	})
	want := map[string]string{
		"code": "777", "code/deployarchive": "777", "code/deployarchive/lib0": "777", "code/deployarchive/lib0/0": "644",
		"secrets": "755", "secrets/db": "755", "secrets/db/key": "444", "configs": "755",
	}
	if diff := cmp.Diff(want, got); err != nil || diff != "" {
		t.Errorf("modes (-want +got): %v\n%s", err, diff)
	}
}

func TestADiskThatFillsWhileUnpackingIsABadPod(t *testing.T) {
	smallDisk := []string{"unshare", "-rm", "sh", "-c", `mkdir code && mount -t tmpfs -o size=1m,nr_inodes=100 none code && exec "$@"`, "sh"}
	probe := exec.CommandContext(t.Context(), smallDisk[0], append(smallDisk[1:], "true")...)
	probe.Dir = t.TempDir()
	if out, err := probe.CombinedOutput(); err != nil {
		t.Skipf("needs a mount namespace: %v: %s", err, out)
	}
	var gzipped bytes.Buffer
	w := gzip.NewWriter(&gzipped)
	_, _ = w.Write(make([]byte, 2<<20))
	_ = w.Close()
	for name, code := range map[string][]byte{
		"small files": zipOf(50, make([]byte, 50_000)), "a large file": zipOf(1, make([]byte, 2<<20)), "inodes": zipOf(200, nil), "a gzip": gzipped.Bytes(),
	} {
		err := start(t, smallDisk...).load(t, loader.Code{Bytes: code})
		if !errors.Is(err, poolmgr.ErrBadPod) || !regexp.MustCompile("the pod's disk: unpacking.*no space left").MatchString(err.Error()) {
			t.Errorf("%s: got %v, want a bad pod whose disk is full", name, err)
		}
	}
}

func TestSIGTERMEndsItCleanly(t *testing.T) {
	p := start(t)
	if err := p.Process.Signal(syscall.SIGTERM); err != nil {
		t.Fatal(err)
	}
	if err := p.Wait(); err != nil {
		t.Error(err)
	}
}

func TestItRefusesToStartWhenSetUpWrongly(t *testing.T) {
	for want, c := range map[string]struct{ token, arg string }{
		"POOLMGR_TOKEN is not set": {"", "-code=code"},
		"-runtime":                 {"token", "-runtime=8888"},
		"unexpected argument":      {"token", "serve"},
	} {
		cmd := exec.CommandContext(t.Context(), self(t), "-listen=127.0.0.1:0", "-code=code", "-secrets=secrets", "-configs=configs", c.arg)
		cmd.Dir, cmd.Env = t.TempDir(), []string{"RUN_MAIN=1", "POOLMGR_TOKEN=" + c.token}
		if out, err := cmd.CombinedOutput(); err == nil || !strings.Contains(string(out), want) {
			t.Errorf("got %v and %q, want a failure with %q", err, out, want)
		}
	}
}

func TestItLinksOnlyTheStandardLibraryAndInternalPackages(t *testing.T) {
	out, err := exec.CommandContext(t.Context(), "go", "list", "-f", "{{range .Deps}}{{println .}}{{end}}", ".").Output()
	if err != nil || !strings.Contains(string(out), "net/http") {
		t.Fatalf("go list: %v: %s", err, out)
	}
	for dep := range strings.FieldsSeq(string(out)) {
		if host, _, _ := strings.Cut(dep, "/"); strings.Contains(host, ".") && !strings.Contains(dep, "/poolmgr/internal/") {
			t.Errorf("it links %s", dep)
		}
	}
}
