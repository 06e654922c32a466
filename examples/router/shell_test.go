//go:build linux || darwin

package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/loader"
)

// startShell runs the shell runtime, with one connection unused and another kept alive. Its function
// answers with what is written to the named pipe.
func startShell(t *testing.T) (p *process, address, pipe string) {
	dir := t.TempDir()
	p, pipe = &process{T: t, outputFile: filepath.Join(dir, "output")}, filepath.Join(dir, "pipe")
	self, _ := os.Executable()
	p.cmd = exec.CommandContext(t.Context(), self, shellRuntimeArg)
	p.cmd.Dir, p.cmd.Env = dir, append(os.Environ(), "RUNTIME_HOST=127.0.0.1", "RUNTIME_PORT=0", "GORACE=atexit_sleep_ms=0")
	output, err := os.Create(p.outputFile)
	if err != nil {
		t.Fatal(err)
	}
	defer output.Close()
	p.cmd.Stdout = output
	if err := errors.Join(syscall.Mkfifo(pipe, 0o600), os.WriteFile(filepath.Join(dir, "f.sh"), []byte("cat pipe"), 0o600), p.cmd.Start()); err != nil {
		t.Fatal(err)
	}
	address = p.await(`listening on (\S+)\n`)
	unused, err := net.Dial("tcp", address)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { unused.Close() })
	if got := fetch("POST", "http://"+address+"/v2/specialize", `{"filepath":"f.sh"}`); got != "200 " {
		t.Fatalf("the load got %q", got)
	}
	return p, address, pipe
}

func TestSIGTERMEndsAnIdleShellRuntime(t *testing.T) {
	p, _, _ := startShell(t)
	p.stop(syscall.SIGTERM)
}

func TestSIGTERMLetsARunningScriptFinish(t *testing.T) {
	p, address, pipe := startShell(t)
	answer, stopped := make(chan string, 1), make(chan struct{})
	go func() { answer <- fetch("POST", "http://"+address, "") }()
	gate, err := os.OpenFile(pipe, os.O_WRONLY, 0) // returns once the script reads
	if err != nil {
		t.Fatal(err)
	}
	go func() {
		defer close(stopped)
		p.stop(syscall.SIGTERM)
	}()
	p.eventually("the port to close", func() bool {
		conn, err := net.Dial("tcp", address)
		return err != nil || conn.Close() != nil
	})
	fmt.Fprint(gate, "finished")
	gate.Close()
	if got := <-answer; got != "200 finished" {
		t.Errorf("got %q", got)
	}
	<-stopped
}

func TestAScriptGetsItsVariablesButTheRequestsWin(t *testing.T) {
	server := httptest.NewServer(new(shellRuntime))
	defer server.Close()
	s, _ := loader.New(loader.Config{Source: func(context.Context, poolmgr.Function) (loader.Code, error) {
		return loader.Code{Bytes: []byte(`printf %s "$KEY $PATH_INFO"`), Env: map[string]string{"KEY": "a=$b 'é'", "PATH_INFO": "no"}}, nil
	}})
	if err := s.Specialize(t.Context(), backend.Pod{Address: server.Listener.Addr().String(), Dir: t.TempDir()}, poolmgr.Function{}); err != nil {
		t.Fatal(err)
	}
	if got := fetch("GET", server.URL+"/path", ""); got != "200 a=$b 'é' /path" {
		t.Errorf("got %q", got)
	}
}
