package bench

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/e2e"
	"github.com/poolmgr/poolmgr/kube"
	"github.com/poolmgr/poolmgr/loader"
)

// A language is a runtime's image, and code with which it answers "hello".
type language struct{ name, image, code string }

var (
	tiny   = language{"tiny", e2e.TinyImage, "hello"}
	python = language{"Python", e2e.PythonImage, "def main(request):\n    return 'hello'\n"}
)

// A rig measures one language in one namespace: through Managers, and directly for the floor.
type rig struct {
	*testing.B
	language
	ns     *e2e.Namespace
	api    *http.Client
	load   poolmgr.Specializer
	direct backend.Backend // only creates and watches the floor's pods

	mu    sync.Mutex
	ready map[string]chan backend.Pod
}

const floorScope = "floor"

func newRig(b *testing.B, l language) *rig {
	r := &rig{B: b, language: l, ns: e2e.NewNamespace(b), ready: map[string]chan backend.Pod{}}
	var err error
	r.api, err = rest.HTTPClientFor(r.ns.REST)
	check(b, err)
	r.load, err = loader.New(loader.Config{Source: func(context.Context, poolmgr.Function) (loader.Code, error) {
		return loader.Code{Bytes: []byte(r.code)}, nil
	}})
	check(b, err)
	check(b, r.ns.Do(http.MethodPost, "configmaps", map[string]any{
		"metadata": map[string]string{"name": "code"}, "data": map[string]string{"code": l.code},
	}, nil))
	r.direct = r.backend(false)
	check(b, r.direct.CreateHeartbeat(b.Context(), backend.Heartbeat{Scope: floorScope, Instance: floorScope, Beat: 1}))
	go func() {
		_ = r.direct.Watch(b.Context(), floorScope, backend.Watcher{
			Pod: func(s backend.Status) {
				r.mu.Lock()
				defer r.mu.Unlock()
				if ready := r.ready[s.Pod.Name]; ready != nil && s.Pod.Address != "" {
					ready <- s.Pod
					delete(r.ready, s.Pod.Name)
				}
			},
			PodGone: func(string) {}, Heartbeat: func(backend.Heartbeat) {}, HeartbeatGone: func(string) {}, Synced: func() {},
		})
	}()
	return r
}

func (r *rig) backend(services bool) backend.Backend {
	b, err := kube.New(kube.Config{REST: r.ns.REST, Namespace: r.ns.Name, Services: services})
	check(r.B, err)
	return b
}

func (r *rig) template() kube.Template {
	var t kube.Template
	t.Pod.Spec.Containers = []corev1.Container{{Name: "runtime", Image: r.image}}
	return kube.WithLoader(t, e2e.LoaderImage)
}

// A host is a Manager with one environment.
type host struct {
	poolmgr.Manager
	*rig
	warm int
}

func (r *rig) host(warm int, services bool) *host {
	return r.hostWith(warm, poolmgr.Config{Backend: r.backend(services), Scope: newName()})
}

func (r *rig) hostWith(warm int, cfg poolmgr.Config) *host {
	cfg.Specializer, cfg.Environments = r.load, []poolmgr.Environment{{Name: "env", Template: r.template(), MinWarm: warm, Eager: true}}
	m, err := poolmgr.New(r.Context(), cfg)
	check(r.B, err)
	return &host{m, r, warm}
}

func newName() string { return "n" + strings.ToLower(rand.Text()[:10]) }

// rest waits for a full pool, and for the node to finish what it was doing.
func (h *host) rest() {
	time.Sleep(calm) // for the refill to begin
	e2e.Wait(h, "a full pool", func() bool {
		env := h.Stats().Environments[0]
		return env.Pods.Warm >= h.warm && env.Pods.Starting == 0
	})
	time.Sleep(calm)
}

const calm = 150 * time.Millisecond

// request times one request, from Acquire to the end of the answer.
func (h *host) request(name string) time.Duration {
	return timed(func() {
		lease, err := h.Acquire(h.Context(), poolmgr.Function{Name: name, Environment: "env", Concurrency: 10})
		check(h.B, err)
		defer lease.Release()
		h.call(lease.Address())
	})
}

func (r *rig) call(address string) {
	answer, err := e2e.Get(address, "/")
	if answer != "hello" {
		check(r.B, errors.Join(fmt.Errorf("the answer is %q", answer), err))
	}
}

// create starts one of the floor's pods, and returns a function that waits until it accepts
// connections. With onDisk, the code is at /code/code.
func (r *rig) create(onDisk bool) (wait func() backend.Pod) {
	t, name, ready := r.template(), newName(), make(chan backend.Pod, 1)
	if spec := &t.Pod.Spec; onDisk {
		source := &corev1.ConfigMapVolumeSource{LocalObjectReference: corev1.LocalObjectReference{Name: "code"}}
		spec.Volumes = append(spec.Volumes, corev1.Volume{Name: "code", VolumeSource: corev1.VolumeSource{ConfigMap: source}})
		spec.Containers[0].VolumeMounts = append(spec.Containers[0].VolumeMounts, corev1.VolumeMount{Name: "code", MountPath: "/code"})
	}
	r.mu.Lock()
	r.ready[name] = ready
	r.mu.Unlock()
	check(r.B, r.direct.CreatePod(r.Context(), backend.CreateRequest{
		Scope: floorScope, Name: name, Template: t, Record: backend.Record{Owner: floorScope, State: backend.StateWarm, Environment: "env"},
	}))
	return func() (pod backend.Pod) {
		deadline := time.After(e2e.Patience)
		for {
			select {
			case pod = <-ready:
			case <-deadline:
				check(r.B, fmt.Errorf("pod %s does not accept connections", name))
			case <-time.After(5 * time.Millisecond):
			}
			if pod.Address == "" {
				continue
			}
			if conn, err := net.DialTimeout("tcp", pod.Address, time.Second); err == nil {
				conn.Close()
				return pod
			}
		}
	}
}

// floorPods starts pods that have the code on disk.
func (r *rig) floorPods(n int) []backend.Pod {
	pods := make([]backend.Pod, n)
	atOnce(n, func(i int) { pods[i] = r.create(true)() })
	if r.Failed() {
		r.FailNow()
	}
	return pods
}

func (r *rig) loadDirectly(pod backend.Pod) {
	body := strings.NewReader(`{"filepath": "/code/code", "functionName": ""}`)
	_, err := e2e.Answer(e2e.Client.Post("http://"+pod.Address+"/v2/specialize", "application/json", body))
	check(r.B, err)
}

// serve sends the code straight to a pod's sidecar, as soon as that listens, and calls the function.
func (r *rig) serve(pod backend.Pod) {
	for deadline := time.Now().Add(e2e.Patience); ; time.Sleep(time.Millisecond) {
		err := r.load.Specialize(r.Context(), pod, poolmgr.Function{Name: "f", Environment: "env"})
		if !errors.Is(err, poolmgr.ErrNotStarted) || time.Now().After(deadline) {
			check(r.B, err)
			r.call(pod.Address)
			return
		}
	}
}

// writeLabel is the least that records a claim: one conditional label, with an answer that is not decoded.
func (r *rig) writeLabel(pod backend.Pod) {
	const path = "/metadata/labels/poolmgr.dev~1state"
	patch := `[{"op": "test", "path": "` + path + `", "value": "warm"}, {"op": "replace", "path": "` + path + `", "value": "serving"}]`
	request, err := http.NewRequest(http.MethodPatch, r.ns.REST.Host+"/api/v1/namespaces/"+r.ns.Name+"/pods/"+pod.Name, strings.NewReader(patch))
	check(r.B, err)
	request.Header = http.Header{"Content-Type": {"application/json-patch+json"}, "Accept": {"application/vnd.kubernetes.protobuf"}}
	response, err := r.api.Do(request)
	check(r.B, err)
	defer response.Body.Close()
	if _, _ = io.Copy(io.Discard, response.Body); response.StatusCode != http.StatusOK {
		check(r.B, fmt.Errorf("writing a label: %s", response.Status))
	}
}

// clear closes hosts and waits for every pod to go, the floor's included.
func (r *rig) clear(hosts ...*host) {
	for _, h := range hosts {
		check(r.B, h.Close(r.Context()))
	}
	check(r.B, r.ns.Do(http.MethodDelete, "pods", nil, nil))
	for left := len(r.ns.Pods()); left > 0; { // a hundred take minutes, so patience is for progress
		before := left
		e2e.Wait(r, "a pod to go", func() bool {
			time.Sleep(calm)
			left = len(r.ns.Pods())
			return left < before
		})
	}
}
