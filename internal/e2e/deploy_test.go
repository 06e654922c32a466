//go:build unix

package e2e_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/internal/e2e"
)

// An installation is deploy/, applied as it is. Its commands are those of the guide and of the page for operators.
type installation struct {
	*testing.T
	kubeconfig string
}

const installedService = "http://router.poolmgr-router.svc/"

var redialing = &http.Client{Timeout: e2e.Patience, Transport: &http.Transport{DisableKeepAlives: true}}

func TestTheManifestsServeFunctionsThroughRollingUpdates(t *testing.T) {
	in := installation{t, e2e.Need(t, "POOLMGR_E2E_KUBECONFIG")}
	t.Parallel()
	in.install()
	in.checkFunctions()

	if got := in.sh("kubectl -n poolmgr-router exec deployment/router -- wget -qO- http://router/greet"); got != "Hello, world!\n" {
		t.Errorf("from inside the cluster, the answer is %q", got)
	}
	if table := in.sh("kubectl -n poolmgr-functions get pods -L poolmgr.dev/state,poolmgr.dev/function,poolmgr.dev/version"); !strings.Contains(table, " greet ") {
		t.Errorf("kubectl does not show the function:\n%s", table)
	}
	for _, namespace := range []string{"poolmgr-router", "poolmgr-functions"} {
		if out, _ := in.try("kubectl run lax --image=none --dry-run=server -n " + namespace); !strings.Contains(out, `violates PodSecurity "restricted`) {
			t.Errorf("%s does not enforce the restricted level: %s", namespace, out)
		}
	}

	in.checkFlowSchema()

	names := in.addFunctions(20) // the new replicas will see them from their start
	in.checkPeers()
	in.rollUnderLoad(3, "hello", "greet")
	in.checkHandover(names)

	in.sh("kubectl -n poolmgr-router scale deployment/router --replicas=0")
	in.sh("kubectl -n poolmgr-router wait --for=delete pod -l app.kubernetes.io/name=router --timeout=2m")
	in.sh("kubectl -n poolmgr-functions delete leases -l poolmgr.dev/scope=default")
	e2e.Wait(t, "the pods to go with their Leases", func() bool { return in.sh("kubectl -n poolmgr-functions get pods,leases -o name") == "" })
}

func TestSlowTheNetworkPoliciesKeepOutAllButTheRouter(t *testing.T) {
	in := installation{t, e2e.Need(t, "POOLMGR_E2E_KUBECONFIG")}
	e2e.Cluster(t, "policies", "on")
	stopEnforcing := sync.OnceFunc(func() { e2e.Cluster(t, "policies", "off") })
	t.Cleanup(stopEnforcing)
	in.install()
	in.checkPeers()
	in.checkFunctions()

	// The router's label is worth nothing in another namespace.
	ns := e2e.NewNamespace(t)
	ns.Kubectl("run", "stranger", "--labels=app.kubernetes.io/name=router", "--image="+e2e.RouterImage, "--command", "--", "sleep", "600")
	ns.Kubectl("wait", "--for=condition=Ready", "pod/stranger", "--timeout="+e2e.Patience.String())
	first := func(pods, field string) string {
		return in.sh("kubectl get pods " + pods + " -o jsonpath={.items[0]." + field + "}")
	}
	const functions = "-n poolmgr-functions -l poolmgr.dev/function="
	stranger := "-n " + ns.Name + " stranger"
	function := "-n poolmgr-functions -c runtime " + first(functions+"hello", "metadata.name")
	router, other := first("-n poolmgr-router", "status.podIP"), first(functions+"greet", "status.podIP")

	expectOpen := func(from, want string) {
		script := fmt.Sprintf(`try() { if nc -w 3 $2 $3 -e true 2>/dev/null; then echo $1; fi; }
			try runtime %[1]s 8888; try loader %[1]s 8889; try http %[2]s 8080; try peers %[2]s 8082; try admin %[2]s 9090`, other, router)
		if got := strings.Join(strings.Fields(in.sh("kubectl exec "+from+" -- sh -c '"+script+"'")), " "); got != want {
			t.Errorf("the ports open to %s are %q; want %q", from, got, want)
		}
	}
	// A plugin learns of a pod after it has started.
	for _, address := range []string{router, other} {
		e2e.Wait(t, "the plugin to have rules for "+address, func() bool { return strings.Contains(in.sh("iptables -S"), " -d "+address+"/32 ") })
	}
	expectOpen(stranger, "http admin")
	expectOpen(function, "http")
	in.checkFunctions()

	stopEnforcing()
	expectOpen(stranger, "runtime loader http peers admin")
	expectOpen(function, "runtime loader http peers admin")
}

func (in installation) checkFunctions() {
	for function, want := range map[string]string{"hello": "Hello from a warm pod!\n", "greet?name=Ada": "Hello, Ada!\n"} {
		if got := in.call(function); got != want {
			in.Errorf("%s answered %q; want %q", function, got, want)
		}
	}
}

// checkFlowSchema applies it, and asks the API server where it queues the router's requests.
func (in installation) checkFlowSchema() {
	config, err := clientcmd.BuildConfigFromFlags("", in.kubeconfig)
	must(in, err)
	config.BearerToken = strings.TrimSpace(in.sh("kubectl -n poolmgr-router create token router"))
	client, err := rest.HTTPClientFor(config)
	must(in, err)
	// The requests have no body, so they are refused after their turn in the queue.
	level := func(method, path string) string {
		req, err := http.NewRequestWithContext(in.Context(), method, config.Host+path, nil)
		must(in, err)
		res, err := client.Do(req)
		must(in, err)
		res.Body.Close()
		return res.Header.Get("X-Kubernetes-PF-PriorityLevel-UID")
	}
	heartbeat := func() string {
		return level(http.MethodPatch, "/apis/coordination.k8s.io/v1/namespaces/poolmgr-functions/leases/any")
	}
	uid := func(name string) string {
		return in.sh("kubectl get prioritylevelconfiguration -o jsonpath={.metadata.uid} " + name)
	}

	shared := uid("workload-low")
	if got := heartbeat(); got != shared {
		in.Errorf("without the FlowSchema, heartbeats have the level %q; want workload-low, %q", got, shared)
	}
	in.Cleanup(func() { in.sh("kubectl delete -f deploy/flowschema.yaml") })
	in.sh("kubectl apply -f deploy/flowschema.yaml")
	own := uid("poolmgr-heartbeats")
	e2e.Wait(in, "heartbeats to have their own priority level", func() bool { return heartbeat() == own })
	if got := level(http.MethodPost, "/api/v1/namespaces/poolmgr-functions/pods"); got != shared {
		in.Errorf("creates have the level %q; want workload-low, %q", got, shared)
	}
}

// checkHandover rolls one router that has all the functions specialized, and half of them busy.
// Any of those may be asked of the new router while the old one still has its pod. The others
// are first asked for after the handover.
func (in installation) checkHandover(names []string) {
	in.sh("kubectl -n poolmgr-router scale deployment/router --replicas=1")
	in.awaitReplicas(1)
	var all sync.WaitGroup
	for _, name := range names {
		all.Go(func() {
			if _, err := callInstalled(redialing, name); err != nil {
				in.Error(err)
			}
		})
	}
	all.Wait()
	busy, quiet := names[:len(names)/2], names[len(names)/2:]
	answers := func() (all []string) {
		for _, name := range quiet {
			all = append(all, in.call(name))
		}
		return all
	}

	before := answers()
	in.rollUnderLoad(1, busy...)
	if diff := cmp.Diff(before, answers()); diff != "" {
		in.Errorf("some functions were loaded again:\n%s", diff)
	}

	stats := in.stats()
	adopted := slices.DeleteFunc(slices.Clone(stats.Functions), func(fn poolmgr.FunctionStats) bool {
		return !slices.Contains(quiet, fn.Name) || fn.Adopted != 1 || fn.ColdStarts != 0
	})
	if len(adopted) != len(quiet) {
		in.Errorf("the new router adopted %d of the %d quiet functions:\n%+v", len(adopted), len(quiet), stats)
	}
}

// stats returns one replica's.
func (in installation) stats() (stats poolmgr.Stats) {
	text := in.sh("kubectl -n poolmgr-router exec deployment/router -- wget -qO- http://127.0.0.1:9090/stats")
	must(in, json.Unmarshal([]byte(text), &stats))
	return stats
}

// checkPeers waits for a replica to have its share of the shards, which takes a stream to it from another.
func (in installation) checkPeers() {
	e2e.Wait(in, "the replicas to act as one", func() bool {
		stats := in.stats()
		return len(stats.Peers) == 2 && stats.Shards >= 21 && stats.Shards <= 22 && stats.Peers[0].Unreachable+stats.Peers[1].Unreachable == ""
	})
}

// addFunctions adds functions that answer with their name and a mark that is new at each load.
func (in installation) addFunctions(n int) (names []string) {
	files := map[string]string{}
	for i := range n {
		name := fmt.Sprintf("f%02d", i)
		names = append(names, name)
		files[name+".py"] = fmt.Sprintf("import os, time\nmark = os.urandom(8).hex()\ndef main(request):\n  time.sleep(0.05)\n  return %q + mark\n", name+" ")
	}
	patch, err := json.Marshal(map[string]any{"data": files})
	must(in, err)
	in.sh("kubectl -n poolmgr-router patch configmap/functions --patch '" + string(patch) + "'")
	return names
}

// rollUnderLoad replaces the replicas while each function is called, both over connections that
// are kept and over new ones. No request may fail.
func (in installation) rollUnderLoad(replicas int, functions ...string) {
	keeping := &http.Client{Timeout: e2e.Patience, Transport: &http.Transport{MaxIdleConnsPerHost: len(functions)}}
	defer keeping.CloseIdleConnections()
	var served atomic.Int64
	var callers sync.WaitGroup
	ctx, stop := context.WithCancel(in.Context())
	defer func() {
		stop()
		callers.Wait()
		in.Logf("%d requests were served while %d replicas rolled", served.Load(), replicas)
	}()
	for _, function := range functions {
		for _, client := range []*http.Client{keeping, redialing} {
			callers.Go(func() {
				for ; ctx.Err() == nil; time.Sleep(20 * time.Millisecond) {
					answer, err := callInstalled(client, function)
					if err != nil || !strings.HasPrefix(answer, function+" ") && !strings.HasPrefix(answer, "Hello") {
						in.Errorf("during the update, %s answered %q, %v", function, answer, err)
						return
					}
					served.Add(1)
				}
			})
		}
	}

	old := in.awaitReplicas(replicas)
	in.sh("kubectl -n poolmgr-router rollout restart deployment/router")
	in.sh("kubectl -n poolmgr-router rollout status deployment/router")
	if now := in.awaitReplicas(replicas); slices.ContainsFunc(now, func(pod string) bool { return slices.Contains(old, pod) }) {
		in.Fatalf("the replicas were %v and are %v", old, now)
	}
}

// awaitReplicas waits until the routers' pods, those that are stopping included, number n.
func (in installation) awaitReplicas(n int) (pods []string) {
	in.Helper()
	e2e.Wait(in, fmt.Sprint(n, " replicas"), func() bool {
		if pods = strings.Fields(in.sh("kubectl -n poolmgr-router get pods -o name")); len(pods) != n {
			time.Sleep(400 * time.Millisecond) // kubectl is costly to start
		}
		return len(pods) == n
	})
	return pods
}

func (in installation) install() {
	// The namespaces' names are fixed, and the test must not remove an installation that it did not make.
	e2e.Wait(in, "an earlier run's namespaces to go", func() bool {
		found := in.sh("kubectl get namespaces poolmgr-router poolmgr-functions --ignore-not-found --no-headers")
		if strings.Contains(found, "Active") {
			in.Fatalf("the cluster already has:\n%s", found)
		}
		return found == ""
	})
	in.Cleanup(func() {
		if in.Failed() {
			out, _ := in.try("kubectl -n poolmgr-functions get pods,leases --show-labels; kubectl -n poolmgr-router get pods,events;" +
				"kubectl -n poolmgr-router logs -l app.kubernetes.io/name=router --prefix --tail=100")
			in.Log(out)
		}
		in.sh("kubectl delete -k deploy --wait=false")
	})
	in.sh("kubectl apply -k deploy")
	in.sh("kubectl -n poolmgr-router rollout status deployment/router")
	e2e.Wait(in, "the Service to be routed", func() bool {
		_, err := callInstalled(redialing, "no-such-function")
		return err != nil && strings.HasPrefix(err.Error(), "404")
	})
}

// callInstalled posts, because net/http would hide a failed GET by sending it again.
func callInstalled(client *http.Client, function string) (string, error) {
	res, err := client.Post(installedService+function, "text/plain", strings.NewReader("x"))
	if err != nil {
		return "", err
	}
	defer res.Body.Close()
	if res.StatusCode != http.StatusOK {
		return "", errors.New(res.Status)
	}
	answer, err := io.ReadAll(res.Body)
	return string(answer), err
}

func (in installation) call(function string) string {
	in.Helper()
	answer, err := callInstalled(redialing, function)
	must(in, err)
	return answer
}

// sh runs a command in the root of the repository.
func (in installation) sh(command string) string {
	in.Helper()
	out, err := in.try(command)
	if err != nil {
		in.Fatalf("%s: %v\n%s", command, err, out)
	}
	return out
}

func (in installation) try(command string) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), 2*e2e.Patience)
	defer cancel()
	cmd := exec.CommandContext(ctx, "sh", "-c", command)
	cmd.Dir, cmd.Env, cmd.WaitDelay = "../..", append(os.Environ(), "KUBECONFIG="+in.kubeconfig), time.Second
	out, err := cmd.CombinedOutput()
	return string(out), err
}
