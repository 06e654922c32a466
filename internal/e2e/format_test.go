//go:build unix

package e2e_test

import (
	"encoding/json"
	"flag"
	"maps"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/e2e"
	"github.com/poolmgr/poolmgr/kube"
	"github.com/poolmgr/poolmgr/peers"
)

var record = flag.String("record", "", "a `folder` in which to record what this release leaves in a cluster")

// A recording is all that one instance left: "crashed" in mid-life, or "closed" with Handover.
type recording struct {
	Leases   []coordinationv1.Lease `json:"leases"`
	Pods     []corev1.Pod           `json:"pods"`
	Services []corev1.Service       `json:"services"`
}

var recordedFunctions = []poolmgr.Function{
	{Name: "team/resize", Version: "v1", Environment: "tiny"},
	{Name: "limited", Environment: "tiny", Concurrency: 2, MaxPods: 3, IdleTimeout: time.Hour},
	{Name: "sandbox", Environment: "tiny", Mode: poolmgr.Stateful},
}

func recordedConfig(t *testing.T, ns *e2e.Namespace, handover bool) poolmgr.Config {
	return poolmgr.Config{
		Backend: newBackend(t, ns, true), Environments: pool(kube.WithLoader(tiny(), e2e.LoaderImage), 1),
		Handover: handover, HeartbeatTimeout: heartbeatTimeout, MaxFunctionTimeout: 2 * time.Second,
	}
}

func readRecording(t *testing.T, name string) (r recording) {
	text, err := os.ReadFile(filepath.Join("..", "..", "kube", "testdata", name+".json"))
	must(t, err)
	must(t, json.Unmarshal(text, &r))
	return r
}

// keys lists the labels and annotations of each kind of object.
func (r recording) keys() []string {
	keys := map[string]bool{}
	add := func(kind string, m metav1.ObjectMeta) {
		for key := range m.Labels {
			keys[kind+" label "+key] = true
		}
		for key := range m.Annotations {
			keys[kind+" annotation "+key] = true
		}
	}
	for _, lease := range r.Leases {
		add("Lease", lease.ObjectMeta)
	}
	add("Service", r.Services[0].ObjectMeta)
	for _, pod := range r.Pods {
		add("Pod", pod.ObjectMeta)
	}
	return slices.Sorted(maps.Keys(keys))
}

// checkRecording checks that the namespace has every key that a recording has.
func checkRecording(t *testing.T, ns *e2e.Namespace, name string) {
	got := recording{ns.Leases(), ns.Pods(), ns.Services()}
	if *record != "" {
		for i := range got.Pods {
			got.Pods[i].ManagedFields = nil // the API server's own bookkeeping, and half of the text
		}
		text, err := json.MarshalIndent(got, "", " ")
		must(t, err)
		must(t, os.WriteFile(filepath.Join(*record, filepath.Base(name)+".json"), append(text, '\n'), 0o644))
	}
	for _, key := range readRecording(t, name).keys() {
		if !slices.Contains(got.keys(), key) {
			t.Errorf("unlike in %s, there is no %s", name, key)
		}
	}
}

func (h *host) serveRecordedFunctions(ns *e2e.Namespace) {
	for _, fn := range recordedFunctions {
		_, err := h.try(fn)
		must(h.t, err)
	}
	waitWarm(h.t, h, 1)
	e2e.Wait(h.t, "the records", func() bool { return len(ns.Pods("poolmgr.dev/state=serving")) == len(recordedFunctions) })
}

func TestThisReleaseStillWritesEveryKeyOfFormatOne(t *testing.T) {
	ns := parallel(t)
	h := newHost(t, recordedConfig(t, ns, true))
	h.serveRecordedFunctions(ns)
	checkRecording(t, ns, "format1/crashed")
	must(t, h.Close(patient(t)))
	checkRecording(t, ns, "format1/closed")
}

// restore makes the recorded objects again, changing only what a cluster assigns, and loads each
// pod's function. It returns the pods by function.
func restore(t *testing.T, ns *e2e.Namespace, r recording) map[string]string {
	made := map[string]metav1.PartialObjectMetadata{}
	create := func(kind, path string, m *metav1.ObjectMeta, object any) {
		m.Namespace, m.UID, m.ResourceVersion, m.ManagedFields = ns.Name, "", "", nil
		for i, owner := range m.OwnerReferences {
			m.OwnerReferences[i].UID = made[owner.Kind+owner.Name].UID
		}
		var result metav1.PartialObjectMetadata
		must(t, ns.Do(http.MethodPost, path, object, &result))
		made[kind+m.Name] = result
	}
	for _, lease := range r.Leases {
		create("Lease", "/apis/coordination.k8s.io/v1/namespaces/"+ns.Name+"/leases", &lease.ObjectMeta, &lease)
	}
	pods := map[string]string{}
	for _, pod := range r.Pods {
		pod.Spec.NodeName = ""
		create("Pod", "pods", &pod.ObjectMeta, &pod)
		pods[pod.Annotations["poolmgr.dev/function"]] = pod.Name
	}
	for _, service := range r.Services {
		service.Spec.ClusterIP, service.Spec.ClusterIPs = "", nil
		create("Service", "services", &service.ObjectMeta, &service)
	}
	v := watch(t, newBackend(t, ns, true))
	defer v.stop()
	for function, name := range pods {
		pod := v.await(name, backend.Ready, "").Pod
		e2e.Wait(t, "the Service of pod "+name, func() bool {
			conn, err := net.DialTimeout("tcp", pod.Address, time.Second)
			return err == nil && conn.Close() == nil
		})
		if function != "" {
			must(t, e2e.LoadName(pod.DirectAddress, function))
		}
	}
	return pods
}

func TestWhatFormatOneLeftIsAdoptedOrCleanedUp(t *testing.T) {
	e2e.Need(t, "POOLMGR_E2E_KUBECONFIG")
	t.Parallel()
	for name, c := range map[string]struct {
		recording string
		handover  bool
		adopted   []string // by function; the warm pod has none
	}{
		"all that was offered is adopted":           {"closed", true, []string{"", "limited", "sandbox", "team/resize"}},
		"after a crash the pods with no limit are":  {"crashed", true, []string{"sandbox", "team/resize"}},
		"without Handover everything is cleaned up": {"crashed", false, nil},
	} {
		t.Run(name, func(t *testing.T) {
			ns := parallel(t)
			r := readRecording(t, "format1/"+c.recording)
			pods := restore(t, ns, r)
			h := newHost(t, recordedConfig(t, ns, c.handover))
			old := r.Leases[0].Labels["poolmgr.dev/instance"]
			e2e.Wait(t, "the old instance to go", func() bool {
				return len(ns.Pods("poolmgr.dev/instance="+old)) == 0 && !slices.Contains(instances(ns), old)
			})

			var adopted []string
			for _, e := range events[poolmgr.PodAdopted](h) {
				adopted = append(adopted, e.Function)
			}
			slices.Sort(adopted)
			if diff := cmp.Diff(c.adopted, adopted); diff != "" {
				t.Errorf("adopted (-want +got):\n%s", diff)
			}
			for function, name := range pods {
				if !slices.Contains(adopted, function) {
					waitGone(t, ns, name)
				}
			}
			for _, fn := range append(slices.Clone(recordedFunctions), function("")) {
				if want := pods[fn.Name]; slices.Contains(adopted, fn.Name) {
					if fn.Name == "" {
						fn.Name = "new" // loading it takes the recorded token
					}
					if got, err := h.try(fn); got.Name != want || err != nil {
						t.Errorf("function %s got pod %s and %v, want %s", fn.Name, got, err, want)
					}
				}
			}
		})
	}
}

func replicaConfig(t *testing.T, ns *e2e.Namespace) poolmgr.Config {
	cfg := recordedConfig(t, ns, false)
	var err error
	cfg.Peers, err = peers.New(peers.Config{Listen: "127.0.0.1:0"})
	must(t, err)
	return cfg
}

func TestAReplicaStillWritesEveryKeyAndTakesOverWhatOneLeft(t *testing.T) {
	ns := parallel(t)
	h := newHost(t, replicaConfig(t, ns))
	h.serveRecordedFunctions(ns)
	checkRecording(t, ns, "replicas/crashed")
	must(t, h.Close(patient(t)))

	ns = e2e.NewNamespace(t)
	pods := restore(t, ns, readRecording(t, "replicas/crashed"))
	h = newHost(t, replicaConfig(t, ns))
	e2e.Wait(t, "the shards to move", func() bool { return h.Stats().Shards == 64 })
	for _, fn := range recordedFunctions { // the dead one may have had a request on the pod that has a limit
		if got, err := h.try(fn); err != nil || (got.Name == pods[fn.Name]) != (fn.Concurrency == 0) {
			t.Errorf("function %s had pod %s, and got %s and %v", fn.Name, pods[fn.Name], got, err)
		}
	}
}
