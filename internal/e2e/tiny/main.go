// Command tiny is a runtime that does almost nothing, so that a test's time is all manager and
// cluster. It speaks the v2 protocol and answers every request with the content of the code
// that it loaded. If it was given no file, or /dev/null, it answers with the function's name, so
// it also works in a pod with no sidecar.
//
// A request's query can ask for more: sleep=DURATION delays the answer, eat=MIB holds that much
// memory, print=TEXT prints that, and exit=CODE ends the process. With report, the answer is JSON that
// names the pod, counts its requests, and says when this one began and ended.
package main

import (
	"cmp"
	"encoding/json"
	"flag"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"path/filepath"
	"runtime"
	"strconv"
	"sync/atomic"
	"syscall"
	"time"
)

func main() {
	delay := flag.Duration("listen-after", 0, "wait this long before listening")
	exit := flag.Int("exit", -1, "exit at once with this code")
	stubborn := flag.Bool("ignore-sigterm", false, "run on until killed")
	flag.Parse()
	if *exit >= 0 {
		os.Exit(*exit)
	}
	stop := make(chan os.Signal, 1)
	signal.Notify(stop, syscall.SIGTERM)
	go func() {
		if <-stop; !*stubborn {
			os.Exit(0)
		}
	}()
	time.Sleep(*delay)

	var s server
	http.HandleFunc("POST /v2/specialize", s.specialize)
	http.HandleFunc("/", s.call)
	address := net.JoinHostPort(os.Getenv("RUNTIME_HOST"), cmp.Or(os.Getenv("RUNTIME_PORT"), "8888"))
	log.Fatal(http.ListenAndServe(address, nil))
}

type server struct {
	code  atomic.Pointer[[]byte]
	calls atomic.Int64
}

func (s *server) specialize(w http.ResponseWriter, r *http.Request) {
	var req struct{ Filepath, FunctionName string }
	if err := json.NewDecoder(r.Body).Decode(&req); err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	code, err := load(req.Filepath, req.FunctionName)
	if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
	} else if !s.code.CompareAndSwap(nil, &code) {
		http.Error(w, "already specialized", http.StatusBadRequest)
	}
}

// load reads a file, or the file of that name in a folder.
func load(path, name string) ([]byte, error) {
	if path == "" || path == os.DevNull {
		return []byte(name), nil
	}
	if info, err := os.Stat(path); err == nil && info.IsDir() {
		path = filepath.Join(path, name)
	}
	return os.ReadFile(path)
}

func (s *server) call(w http.ResponseWriter, r *http.Request) {
	code := s.code.Load()
	if code == nil {
		http.Error(w, "not specialized", http.StatusInternalServerError)
		return
	}
	query, began, count := r.URL.Query(), time.Now(), s.calls.Add(1)
	if query.Has("print") {
		_, _ = os.Stdout.WriteString(query.Get("print"))
	}
	if status, err := strconv.Atoi(query.Get("exit")); err == nil {
		os.Exit(status)
	}
	if mib, err := strconv.ParseUint(query.Get("eat"), 10, 10); err == nil {
		food := make([]byte, mib<<20)
		for i := 0; i < len(food); i += os.Getpagesize() {
			food[i] = 1
		}
		defer runtime.KeepAlive(food)
	}
	if d, err := time.ParseDuration(query.Get("sleep")); err == nil {
		select {
		case <-time.After(d):
		case <-r.Context().Done():
		}
	}
	if query.Has("report") {
		pod, _ := os.Hostname()
		_ = json.NewEncoder(w).Encode(map[string]any{"Pod": pod, "Count": count, "Began": began, "Ended": time.Now(), "Code": string(*code)})
		return
	}
	_, _ = w.Write(*code)
}
