//go:build unix

package e2e_test

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/e2e"
	"github.com/poolmgr/poolmgr/internal/shard"
)

// sandboxes are three replicas of examples/sandbox, as processes. A tenant's key is its name.
type sandboxes struct {
	*testing.T
	ns      *e2e.Namespace
	program string
	flags   []string

	mu       sync.Mutex // guards replicas, for pick
	replicas [3]*sandbox
}

type sandbox struct {
	address  string
	cmd      *exec.Cmd
	requests sync.WaitGroup // those that pick has sent here
}

// newSandboxes takes each tenant's fields for the file of keys. The replicas are yet to be started.
func newSandboxes(t *testing.T, tenants map[string]string, flags ...string) *sandboxes {
	s := &sandboxes{T: t, ns: alone(t)} // a busy kubelet is too slow to say why a pod died
	var entries []string
	for name, fields := range tenants {
		entries = append(entries, fmt.Sprintf(`%q: {"keySHA256": ["%x"], %s}`, name, sha256.Sum256([]byte(name)), fields))
	}
	keys := filepath.Join(t.TempDir(), "keys")
	must(t, os.WriteFile(keys, []byte("{"+strings.Join(entries, ",")+"}"), 0o600))
	s.program = s.build("../..")
	s.flags = append([]string{"-backend=kube", "-addr=127.0.0.1:0", "-peers-addr=127.0.0.1:0", "-warm=1", "-keys=" + keys}, flags...)
	return s
}

func (s *sandboxes) command(dir string, args ...string) {
	s.Helper()
	cmd := exec.Command(args[0], args[1:]...)
	cmd.Dir, cmd.Env = dir, append(os.Environ(), "CGO_ENABLED=0")
	if out, err := cmd.CombinedOutput(); err != nil {
		s.Fatalf("%v: %v\n%s", args, err, out)
	}
}

// build downloads nothing, since hack/e2e has built programs that need the same modules.
func (s *sandboxes) build(module string) (program string) {
	program = filepath.Join(s.TempDir(), "sandbox")
	s.command(module, "go", "build", "-buildvcs=false", "-ldflags=-s -w", "-o", program, "./examples/sandbox")
	return program
}

func (s *sandboxes) buildFirstRelease() (program string) {
	dir := s.TempDir()
	s.command("../..", "git", "archive", "--output", filepath.Join(dir, "first.tar"), "2e24e1a")
	s.command(dir, "tar", "-xf", "first.tar")
	s.command(".", "cp", "testdata/firstsandbox/main.go", filepath.Join(dir, "examples/sandbox"))
	return s.build(dir)
}

// start returns once the process serves. It is killed when the test ends.
func (s *sandboxes) start(program string, flags ...string) *sandbox {
	s.Helper()
	log, err := os.Create(filepath.Join(s.TempDir(), "log"))
	must(s, err)
	defer log.Close()
	output := func() []byte { text, _ := os.ReadFile(log.Name()); return text }
	cmd := exec.Command(program, append([]string{"-namespace=" + s.ns.Name, "-python-image=" + e2e.PythonImage, "-loader-image=" + e2e.LoaderImage}, flags...)...)
	cmd.Env, cmd.Stdout, cmd.Stderr = []string{"KUBECONFIG=" + s.ns.Kubeconfig}, log, log
	must(s, cmd.Start())
	s.Cleanup(func() {
		_, _ = cmd.Process.Kill(), cmd.Wait() // it may have been stopped
		if s.Failed() {
			s.Logf("replica %d said:\n%s", cmd.Process.Pid, output())
		}
	})
	var found [][]byte
	announced := regexp.MustCompile(`Serving sessions at http://(\S+)\n`)
	e2e.Wait(s, "a replica to serve", func() bool { found = announced.FindSubmatch(output()); return found != nil })
	return &sandbox{address: string(found[1]), cmd: cmd}
}

// replace starts a replica and then stops the one in its place, if any, as a rolling update does.
// It returns how that one exited.
func (s *sandboxes) replace(i int, program string, flags ...string) error {
	s.Helper()
	next := s.start(program, flags...)
	s.mu.Lock()
	old := s.replicas[i]
	s.replicas[i] = next
	s.mu.Unlock()
	if old == nil {
		return nil
	}
	old.requests.Wait()
	must(s, old.cmd.Process.Signal(syscall.SIGTERM))
	defer context.AfterFunc(patient(s), func() { _ = old.cmd.Process.Kill() })()
	return old.cmd.Wait()
}

// roll puts a new replica in each place, and waits until they share the shards evenly.
func (s *sandboxes) roll() {
	s.Helper()
	for i := range s.replicas {
		must(s, s.replace(i, s.program, s.flags...))
	}
	store := newBackend(s, s.ns, false).(backend.Replicated)
	e2e.Wait(s, "the shards to settle", func() bool {
		stored, err := store.ReadTable(patient(s), "sandbox")
		must(s, err)
		table, err := shard.Decode(stored.Revision, stored.Details)
		must(s, err)
		held := map[string]int{}
		for _, entry := range table.Shards {
			held[entry.Holder]++
		}
		return len(held) == len(s.replicas) && slices.Min(slices.Collect(maps.Values(held))) == shard.Count/len(held)
	})
}

// pick stands in for a load balancer. The caller ends its turn with requests.Done.
func (s *sandboxes) pick(i int) *sandbox {
	s.mu.Lock()
	defer s.mu.Unlock()
	r := s.replicas[i%len(s.replicas)]
	r.requests.Add(1)
	return r
}

// An answer has the status 0 if there was none. Its end is the header Session-End.
type answer struct {
	status    int
	end, text string
}

func (r *sandbox) begin(ctx context.Context, tenant, method, path, body string) (*http.Response, error) {
	req, err := http.NewRequestWithContext(ctx, method, "http://"+r.address+path, strings.NewReader(body))
	if err != nil {
		return nil, err
	}
	req.Header.Set("Authorization", "Bearer "+tenant)
	return e2e.Client.Do(req)
}

// try makes a request through replica i, modulo their number.
func (s *sandboxes) try(ctx context.Context, i int, tenant, method, path, body string) answer {
	r := s.pick(i)
	defer r.requests.Done()
	res, err := r.begin(ctx, tenant, method, path, body)
	if err != nil {
		return answer{text: err.Error()}
	}
	defer res.Body.Close()
	text, err := io.ReadAll(res.Body)
	if err != nil {
		return answer{text: err.Error()}
	}
	return answer{res.StatusCode, res.Header.Get("Session-End"), strings.TrimSpace(string(text))}
}

// send is try for a request that must get the status. Any goroutine may call it.
func (s *sandboxes) send(i int, tenant, method, path, body string, status int) answer {
	s.Helper()
	a := s.try(context.Background(), i, tenant, method, path, body)
	if a.status != status {
		s.Errorf("%s: %s %s %q: got %+v, want %d", tenant, method, path, body, a, status)
	}
	return a
}

// open returns a new session's path.
func (s *sandboxes) open(i int, tenant string) string {
	s.Helper()
	return "/sessions/" + s.send(i, tenant, "POST", "/sessions", "", http.StatusOK).text
}

func (s *sandboxes) end(i int, tenant, session string) {
	s.Helper()
	s.send(i, tenant, "DELETE", session, "", http.StatusNoContent)
}

func (s *sandboxes) run(i int, tenant, session, code, want string) {
	s.Helper()
	if got := s.send(i, tenant, "POST", session, code, http.StatusOK).text; got != want {
		s.Errorf("%s: %q in %s printed %q, want %q", tenant, code, session, got, want)
	}
}

// census follows every change to the pods that have a tenant's label and are not terminating. The
// function that it returns waits until they have all gone, and says how many there were at most.
func (s *sandboxes) census(tenant string) (most func() int) {
	client, err := rest.HTTPClientFor(s.ns.REST)
	must(s, err)
	selector := "poolmgr.dev/tenant=" + tenant
	// With no version, the watch fails unless the API server's cache catches up with etcd in time.
	res, err := client.Get(s.ns.REST.Host + "/api/v1/namespaces/" + s.ns.Name + "/pods?watch=true&resourceVersion=0&labelSelector=" + selector)
	must(s, err)
	s.Cleanup(func() { res.Body.Close() })
	var (
		mu     sync.Mutex
		pods   = map[string]bool{}
		peak   int
		broken error
	)
	go func() {
		for events := json.NewDecoder(res.Body); broken == nil; {
			var e struct {
				Type   string
				Object metav1.PartialObjectMetadata
			}
			err := events.Decode(&e)
			mu.Lock()
			if err != nil || e.Object.Kind != "Pod" {
				broken = fmt.Errorf("the watch of pods ended: %+v, %v", e, err)
			} else if e.Type == "DELETED" || e.Object.DeletionTimestamp != nil {
				delete(pods, e.Object.Name)
			} else {
				pods[e.Object.Name] = true
			}
			peak = max(peak, len(pods))
			mu.Unlock()
		}
	}()
	return func() (most int) {
		e2e.Wait(s, "the pods of "+tenant+" to go", func() bool {
			left := len(living(s.ns, selector))
			mu.Lock()
			defer mu.Unlock()
			must(s, broken)
			most = peak
			return left+len(pods) == 0
		})
		return most
	}
}
