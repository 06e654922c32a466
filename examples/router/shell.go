package main

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"sync"
	"sync/atomic"
	"time"
)

// shellRuntimeArg, as the only argument, makes this program a pod's runtime instead of the router.
// That way the example needs nothing but Go and a shell.
const shellRuntimeArg = "shell-runtime"

const maxShellBody = 16 << 20

// A shellRuntime starts generic, is told of one script, and runs that script for each request. The
// body is the script's input, $REQUEST_METHOD, $PATH_INFO and $QUERY_STRING tell it the rest, and
// its output is the response.
type shellRuntime struct{ script atomic.Pointer[script] }

// A script is the body of a specialize request.
type script struct {
	Filepath string
	Env      map[string]string
}

// runShellRuntime serves until ctx ends, and then lets the running requests finish.
func runShellRuntime(ctx context.Context) error {
	listener, err := net.Listen("tcp", net.JoinHostPort(os.Getenv("RUNTIME_HOST"), cmp.Or(os.Getenv("RUNTIME_PORT"), "8888")))
	if err != nil {
		return err
	}
	fmt.Println("listening on", listener.Addr())
	// Server.Shutdown would poll, and wait seconds for a connection that has sent nothing.
	busy, changed := map[net.Conn]bool{}, sync.NewCond(new(sync.Mutex))
	server := newServer(new(shellRuntime))
	server.ConnState = func(conn net.Conn, state http.ConnState) {
		changed.L.Lock()
		defer changed.L.Unlock()
		if busy[conn] = true; state != http.StateActive {
			delete(busy, conn)
			changed.Signal()
		}
	}
	context.AfterFunc(ctx, func() {
		server.SetKeepAlivesEnabled(false)
		listener.Close()
	})
	if err := server.Serve(listener); ctx.Err() == nil {
		return err
	}
	changed.L.Lock()
	defer changed.L.Unlock()
	for len(busy) > 0 {
		changed.Wait()
	}
	return nil
}

func (s *shellRuntime) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxShellBody))
	if err != nil {
		http.Error(w, "the body must be whole, and at most 16 MiB", http.StatusRequestEntityTooLarge)
	} else if script := s.script.Load(); script != nil {
		script.call(w, r, body)
	} else if r.Method == http.MethodPost && r.URL.Path == "/v2/specialize" {
		s.specialize(w, body)
	} else {
		http.Error(w, "no function is loaded", http.StatusServiceUnavailable)
	}
}

func (s *shellRuntime) specialize(w http.ResponseWriter, body []byte) {
	w.Header().Set("Poolmgr-Env", "1") // or the loader takes it that Env was ignored
	var request script
	if err := json.Unmarshal(body, &request); err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
	} else if output, err := exec.Command("/bin/sh", "-n", request.Filepath).CombinedOutput(); err != nil {
		http.Error(w, fmt.Sprintf("%s(%v)", output, err), http.StatusInternalServerError)
	} else if !s.script.CompareAndSwap(nil, &request) {
		http.Error(w, "already specialized", http.StatusBadRequest)
	}
}

func (s *script) call(w http.ResponseWriter, r *http.Request, body []byte) {
	cmd := exec.CommandContext(r.Context(), "/bin/sh", s.Filepath)
	cmd.Env = os.Environ()
	for name, value := range s.Env {
		cmd.Env = append(cmd.Env, name+"="+value)
	}
	cmd.Env = append(cmd.Env, "REQUEST_METHOD="+r.Method, "PATH_INFO="+r.URL.Path, "QUERY_STRING="+r.URL.RawQuery)
	cmd.Stdin, cmd.Stderr = bytes.NewReader(body), os.Stderr
	cmd.WaitDelay = time.Second // what the script left running may hold its output open
	output, err := cmd.Output()
	if err != nil && !errors.Is(err, exec.ErrWaitDelay) {
		fmt.Fprintln(os.Stderr, "the function failed:", err)
		http.Error(w, "the function failed", http.StatusInternalServerError)
		return
	}
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	_, _ = w.Write(output)
}
