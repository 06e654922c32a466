// Package e2e is the harness of the tests that need a real cluster. hack/e2e runs them all.
//
// They are skipped unless POOLMGR_E2E_KUBECONFIG names a kubeconfig, so they never reach a
// cluster by accident. They must run where pod IPs and Service names can be reached, with
// kubectl on the PATH and the images of hack/images loaded. Some need more, and are skipped
// without it:
//
//	POOLMGR_E2E_ROUTER   the path of a built examples/router
//	POOLMGR_E2E_GRPC     the path of a built internal/interop/grpcecho
//	POOLMGR_E2E_CLUSTER  the path of hack/cluster, which lets tests disturb the whole cluster
package e2e

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
)

// The images that hack/images loads.
const (
	TinyImage   = "localhost/poolmgr-tiny:1"
	PythonImage = "localhost/poolmgr-python:1"
	NodeImage   = "localhost/poolmgr-node:1"
	LoaderImage = "localhost/poolmgr-loader:1"
	RouterImage = "localhost/poolmgr-router:1"
	GRPCImage   = "localhost/poolmgr-grpc:1"
	// These two are internal/e2e/host, built with this release and with the first.
	HostImage      = "localhost/poolmgr-host:1"
	FirstHostImage = "localhost/poolmgr-firsthost:1"
)

// NoFile is the path at which the tiny runtime loads the function's name in place of a file.
const NoFile = "/dev/null"

// Patience bounds every wait for something that must happen. It is generous, because tests share
// a small machine, and says nothing about speed.
const Patience = 90 * time.Second

// Need returns an environment variable, or skips the test if it is not set.
func Need(t testing.TB, variable string) string {
	t.Helper()
	value := os.Getenv(variable)
	if value == "" {
		t.Skipf("%s is not set; hack/e2e runs this test", variable)
	}
	return value
}

// Wait polls until done is true, and ends the test if that takes longer than Patience.
func Wait(t testing.TB, what string, done func() bool) {
	t.Helper()
	for start := time.Now(); !done(); time.Sleep(100 * time.Millisecond) {
		if time.Since(start) > Patience {
			t.Fatalf("waited %v for %s", Patience, what)
		}
	}
}

// Cluster runs hack/cluster. A test that disturbs the whole cluster must not be parallel.
func Cluster(t testing.TB, args ...string) {
	t.Helper()
	if out, err := exec.Command(Need(t, "POOLMGR_E2E_CLUSTER"), args...).CombinedOutput(); err != nil {
		t.Fatalf("cluster %v: %v\n%s", args, err, out)
	}
}

// A Namespace is one test's part of the cluster. Unless they return an error, its methods end the
// test when they fail.
type Namespace struct {
	// Name is the namespace's.
	Name string
	// Kubeconfig is the path of the administrator's kubeconfig.
	Kubeconfig string
	// REST is what that file says.
	REST *rest.Config

	t      testing.TB
	client *http.Client
	audit  auditLog
}

// NewNamespace makes a namespace that is deleted when the test ends, or skips the test if no
// cluster is named. If the test fails, it logs what the namespace held.
func NewNamespace(t testing.TB) *Namespace {
	t.Helper()
	ns := &Namespace{Name: "e2e-" + strings.ToLower(rand.Text()[:8]), Kubeconfig: Need(t, "POOLMGR_E2E_KUBECONFIG"), t: t}
	var err error
	if ns.REST, err = clientcmd.BuildConfigFromFlags("", ns.Kubeconfig); err != nil {
		t.Fatal(err)
	}
	if ns.client, err = rest.HTTPClientFor(ns.REST); err != nil {
		t.Fatal(err)
	}
	ns.audit.open(t, ns.Kubeconfig)
	ns.must(ns.Do(http.MethodPost, "/api/v1/namespaces", corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: ns.Name}}, nil))
	t.Cleanup(func() {
		if t.Failed() {
			out, _ := ns.TryKubectl("", "get", "pods,services,leases", "--output=wide", "--show-labels")
			t.Logf("namespace %s holds:\n%s", ns.Name, out)
		}
		ns.must(ns.Do(http.MethodDelete, "/api/v1/namespaces/"+ns.Name, nil, nil))
	})
	Wait(t, "the namespace's service account, without which no pod is admitted", func() bool {
		return ns.Do(http.MethodGet, "serviceaccounts/default", nil, nil) == nil
	})
	return ns
}

func (ns *Namespace) must(err error) {
	ns.t.Helper()
	if err != nil {
		ns.t.Fatal(err)
	}
}

// Do makes one API request as the administrator, with JSON bodies, either of which may be nil.
// A path with no leading slash is a core resource of the namespace, such as "pods/NAME".
// A PATCH is a merge patch.
func (ns *Namespace) Do(method, path string, body, into any) error {
	if !strings.HasPrefix(path, "/") {
		path = "/api/v1/namespaces/" + ns.Name + "/" + path
	}
	var sent bytes.Buffer
	if body != nil {
		if err := json.NewEncoder(&sent).Encode(body); err != nil {
			return err
		}
	}
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	defer cancel()
	req, err := http.NewRequestWithContext(ctx, method, ns.REST.Host+path, &sent)
	if err != nil {
		return err
	}
	req.Header.Set("Content-Type", cmp.Or(map[string]string{http.MethodPatch: "application/merge-patch+json"}[method], "application/json"))
	resp, err := ns.client.Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	answer, err := io.ReadAll(resp.Body)
	if resp.StatusCode >= 300 {
		return fmt.Errorf("%s %s: %s: %s", method, path, resp.Status, answer)
	}
	if err != nil || into == nil {
		return err
	}
	return json.Unmarshal(answer, into)
}

// Pods lists the pods that match all the label selectors, those being deleted included.
func (ns *Namespace) Pods(selectors ...string) []corev1.Pod {
	ns.t.Helper()
	var list corev1.PodList
	ns.must(ns.Do(http.MethodGet, "pods?labelSelector="+strings.Join(selectors, ","), nil, &list))
	return list.Items
}

// Services lists the Services.
func (ns *Namespace) Services() []corev1.Service {
	ns.t.Helper()
	var list corev1.ServiceList
	ns.must(ns.Do(http.MethodGet, "services", nil, &list))
	return list.Items
}

// Leases lists the Leases, which are the heartbeats and tables.
func (ns *Namespace) Leases() []coordinationv1.Lease {
	ns.t.Helper()
	var list coordinationv1.LeaseList
	ns.must(ns.Do(http.MethodGet, "/apis/coordination.k8s.io/v1/namespaces/"+ns.Name+"/leases", nil, &list))
	return list.Items
}

// WaitEmpty waits until there is no pod, Service or Lease.
func (ns *Namespace) WaitEmpty() {
	ns.t.Helper()
	Wait(ns.t, "every pod, Service and Lease to go", func() bool { return len(ns.Pods())+len(ns.Services())+len(ns.Leases()) == 0 })
}

// Kubectl runs kubectl in the namespace and returns all that it printed.
func (ns *Namespace) Kubectl(args ...string) string {
	ns.t.Helper()
	out, err := ns.TryKubectl("", args...)
	ns.must(err)
	return out
}

// Apply applies manifests in YAML or JSON.
func (ns *Namespace) Apply(manifests string) {
	ns.t.Helper()
	_, err := ns.TryKubectl(manifests, "apply", "--filename=-")
	ns.must(err)
}

// TryKubectl is Kubectl with an input, for a command that may fail.
func (ns *Namespace) TryKubectl(input string, args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	defer cancel()
	cmd := exec.CommandContext(ctx, "kubectl", append([]string{"--kubeconfig", ns.Kubeconfig, "--namespace", ns.Name}, args...)...)
	cmd.Stdin = strings.NewReader(input)
	out, err := cmd.CombinedOutput()
	if err != nil {
		err = fmt.Errorf("kubectl %s: %w\n%s", strings.Join(args, " "), err, out)
	}
	return string(out), err
}
