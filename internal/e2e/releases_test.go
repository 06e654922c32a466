//go:build unix

package e2e_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr/internal/e2e"
)

func TestSlowTheRoutersOfBothReleasesRollIntoEachOtherUnderLoad(t *testing.T) {
	e2e.Need(t, "POOLMGR_E2E_FIRST_ROUTER") // it runs alone, since a call has only 30 s, and a crowded node may start no pod in those
	for _, backend := range []string{"kube", "local"} {
		t.Run(backend, func(t *testing.T) {
			ns, state := parallel(t), t.TempDir()
			start := releaseStarter(t, ns, state, backend)
			var serving atomic.Pointer[e2e.Router]
			serving.Store(start("FIRST_ROUTER", "-handover"))
			stop := keepCalling(t, &serving, "/shell", "/python", "/python?sleep=3")

			for i, next := range [][]string{
				{"ROUTER", "-handover"}, {"FIRST_ROUTER", "-handover"},
				{"ROUTER", "-handover", "-peers-addr=127.0.0.1:0"}, {"FIRST_ROUTER", "-handover"},
				{"ROUTER"},
			} {
				old, quiet := serving.Load(), fmt.Sprint("/quiet", i)
				pod, id := call(t, old, quiet), old.Stats().Instance
				r := start(next[0], next[1:]...)
				serving.Store(r)
				must(t, old.Stop(syscall.SIGTERM))
				e2e.Wait(t, "the old router's heartbeat to go", func() bool { return !slices.Contains(append(instances(ns), stored(t, state, "heartbeats")...), id) })
				if adopted := call(t, r, quiet) == pod; adopted != slices.Contains(next, "-handover") {
					t.Errorf("%v adopted the pod %q: %v", next, pod, adopted)
				}
			}
			t.Logf("%d calls", stop())
			must(t, serving.Load().Stop(syscall.SIGTERM))
			e2e.Wait(t, "all but the replicas' table to go", func() bool {
				return len(ns.Pods())+len(stored(t, state, "pods"))+len(stored(t, state, "heartbeats")) == 0 && strings.Join(instances(ns), "") == ""
			})
		})
	}
}

// releaseStarter returns what installs the program that a variable names, and starts it. Each is
// installed at one path, since on local that is in the template of the shell's pods.
func releaseStarter(t *testing.T, ns *e2e.Namespace, state, backend string) func(variable string, flags ...string) *e2e.Router {
	functions, installed := t.TempDir(), filepath.Join(t.TempDir(), "router")
	files := map[string]string{"python.py": "import time\ndef main(request):\n    time.sleep(float(request.query.get('sleep', 0)))\n    return '/python '"}
	for _, name := range strings.Fields("shell quiet0 quiet1 quiet2 quiet3 quiet4") {
		files[name+".sh"] = "echo /" + name + " $(hostname) $PPID"
	}
	for name, code := range files {
		must(t, os.WriteFile(filepath.Join(functions, name), []byte(code), 0o600))
	}
	return func(variable string, flags ...string) *e2e.Router {
		must(t, os.RemoveAll(installed))
		must(t, os.Link(e2e.Need(t, "POOLMGR_E2E_"+variable), installed))
		cmd := exec.Command(installed)
		cmd.Env = []string{"TMPDIR=" + state, "PATH=/usr/bin:/bin"}
		return ns.StartRouterFrom(cmd, functions, append(flags, "-backend="+backend, "-shutdown-delay=2s", "-max-function-timeout=30s")...)
	}
}

// stored lists the local backend's pods or heartbeats.
func stored(t *testing.T, state, kind string) (names []string) {
	paths, err := filepath.Glob(filepath.Join(state, "poolmgr-*/v1/default", kind, "*"))
	must(t, err)
	for _, path := range paths {
		names = append(names, filepath.Base(path))
	}
	return names
}

// keepCalling has two clients call each path until stop, which counts the calls. Each must succeed.
func keepCalling(t *testing.T, serving *atomic.Pointer[e2e.Router], paths ...string) (stop func() int64) {
	var clients sync.WaitGroup
	var stopped atomic.Bool
	var calls atomic.Int64
	for _, path := range slices.Repeat(paths, 2) {
		clients.Go(func() {
			for ticks := time.Tick(50 * time.Millisecond); !stopped.Load(); <-ticks {
				name, _, _ := strings.Cut(path, "?")
				if answer, err := e2e.Get(serving.Load().Address, path); err != nil || !strings.HasPrefix(answer, name+" ") {
					t.Errorf("%s answered %q, %v", path, answer, err)
					return
				}
				calls.Add(1)
			}
		})
	}
	stop = func() int64 {
		stopped.Store(true)
		clients.Wait()
		return calls.Load()
	}
	t.Cleanup(func() { stop() })
	return stop
}
