package fake

import (
	"cmp"
	"encoding/json"
	"net/http"
	"os"
	"path/filepath"
	"sync/atomic"

	"github.com/poolmgr/poolmgr/backend"
)

// Code is what a pod's runtime has been told to load.
type Code struct {
	// Pod is the pod. Package loader has written a function's secrets and configuration in the
	// folders "secrets" and "configs" of its Dir.
	Pod backend.Pod `json:"-"`
	// Path is the function's file, or the folder of its unpacked archive.
	Path string `json:"filepath"`
	// EntryPoint and Env are those of the host's loader.Code.
	EntryPoint string            `json:"functionName"`
	Env        map[string]string `json:"env"`
}

// ServeCode is [Backend.Serve] with pods that stand in for a language image, so that a host's own
// loader and proxy work unchanged. Each pod has a folder inside dir, such as a test's TempDir, which
// goes when the pod does. When a pod is told to load, by either protocol, load returns the handler
// for its requests, or an error, which fails the load as broken code would.
func (b *Backend) ServeCode(dir string, load func(Code) (http.Handler, error)) {
	c := b.lock()
	defer c.mu.Unlock()
	if c.serving = (serving{}); load != nil {
		c.serving = serving{dir: cmp.Or(dir, os.TempDir()), handler: func(pod backend.Pod) http.Handler { return &runtime{pod: pod, load: load} }}
	}
}

// A runtime loads one function, and then serves it.
type runtime struct {
	pod      backend.Pod
	load     func(Code) (http.Handler, error)
	used     atomic.Bool
	function atomic.Pointer[http.Handler]
}

func (rt *runtime) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	switch function := rt.function.Load(); {
	case r.Method == http.MethodPost && (r.URL.Path == "/specialize" || r.URL.Path == "/v2/specialize"):
		rt.specialize(w, r)
	case function == nil:
		http.Error(w, "no function is loaded", http.StatusInternalServerError)
	default:
		(*function).ServeHTTP(w, r)
	}
}

func (rt *runtime) specialize(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Poolmgr-Env", "1")
	code := Code{Pod: rt.pod}
	if r.URL.Path == "/specialize" {
		code.Path = filepath.Join(rt.pod.Dir, "userfunc", "user")
	} else if err := json.NewDecoder(r.Body).Decode(&code); err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	if rt.used.Swap(true) {
		http.Error(w, "the pod has been specialized already", http.StatusBadRequest)
		return
	}
	function, err := rt.load(code)
	if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	if function == nil {
		function = http.NotFoundHandler()
	}
	rt.function.Store(&function)
}
