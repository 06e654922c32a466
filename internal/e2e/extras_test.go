//go:build unix

package e2e_test

import (
	"context"
	"errors"
	"io"
	"maps"
	"net/url"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/client-go/rest"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/e2e"
	"github.com/poolmgr/poolmgr/kube"
	"github.com/poolmgr/poolmgr/loader"
)

// tell sends a tiny runtime a query, once it has a function.
func tell(t *testing.T, pod backend.Pod, query string) error {
	e2e.Wait(t, "the runtime to have a function", func() bool {
		_, err := e2e.Get(pod.DirectAddress, "/")
		return err == nil || e2e.LoadName(pod.DirectAddress, "f") == nil
	})
	_, err := e2e.Get(pod.DirectAddress, "/?"+query)
	return err
}

func say(t *testing.T, pod backend.Pod, text string) {
	must(t, tell(t, pod, "print="+url.QueryEscape(text)))
}

func labelsOf(ns *e2e.Namespace, name string) backend.Labels {
	pod, _ := findPod(ns, name)
	maps.DeleteFunc(pod.Labels, func(key, _ string) bool { return strings.HasPrefix(key, "poolmgr.dev/") })
	return backend.Labels{Tenant: pod.Annotations["poolmgr.dev/tenant"], Own: pod.Labels}
}

func TestLabelsCostNoRequestAndCanBeSelected(t *testing.T) {
	ns := parallel(t)
	in := newInstance(t, newBackend(t, ns, false))
	template := tiny()
	template.Pod.Spec.SchedulerName = "none" // it need not run
	for selector, labels := range map[string]backend.Labels{
		"poolmgr.dev/tenant%3Dteam-resize-218849ef5f4a,example.com/net%3Dopen": {Tenant: "team/resize", Own: map[string]string{"example.com/net": "open"}},
		"!poolmgr.dev/tenant,tier%3Dfree":                                      {Own: map[string]string{"tier": "free"}},
	} {
		name := in.create(template)
		req := backend.UpdateRequest{Scope: "default", Name: name, If: backend.Condition{Owner: in.heartbeat.Instance}, Record: in.record("f")}
		_, err := in.Backend.(backend.Labeler).LabelPod(patient(t), req, labels)
		must(t, err)
		if diff := cmp.Diff([]string{name}, living(ns, selector)); diff != "" {
			t.Errorf("pods with %s (-want +got):\n%s", selector, diff)
		}
	}
	if counts := tally(ns.Requests()); counts["patch pods"] != 2 || counts["get pods"] != 0 {
		t.Errorf("the requests are %v, want one patch for each pod and no get", counts)
	}
}

func TestOutputNeedsItsOwnPermissionAndCanBeFollowedFromBeforeTheStart(t *testing.T) {
	ns := parallel(t)
	grant := func(name, verbs, resources string) {
		ns.Kubectl("create", "role", name, "--verb", verbs, "--resource", resources)
		ns.Kubectl("create", "rolebinding", name, "--role", name, "--serviceaccount", ns.Name+":default")
	}
	grant("host", "create,get,list,watch,patch,delete", "pods,leases")
	config := rest.AnonymousClientConfig(ns.REST)
	config.BearerToken = strings.TrimSpace(ns.Kubectl("create", "token", "default"))
	limited, err := kube.New(kube.Config{REST: config, Namespace: ns.Name})
	must(t, err)

	b := newBackend(t, ns, false)
	in, v, template := newInstance(t, b), watch(t, b), tiny()
	template.Pod.Spec.SchedulingGates = []corev1.PodSchedulingGate{{Name: "example.com/gate"}}
	name := in.create(kube.WithLoader(template, e2e.LoaderImage))
	open := func(b backend.Backend, follow bool) (io.ReadCloser, error) {
		return b.(backend.OutputReader).ReadOutput(patient(t), backend.OutputRequest{Scope: "default", Name: name, Follow: follow})
	}
	expect := func(r io.ReadCloser, want string) {
		t.Helper()
		defer r.Close()
		if got, err := io.ReadAll(r); string(got) != want || err != nil {
			t.Errorf("read %q and %v, want %q", got, err, want)
		}
	}
	r, err := open(b, false)
	must(t, err)
	expect(r, "")
	follower, err := open(b, true)
	must(t, err)
	ns.Kubectl("patch", "pod", name, "--type=merge", `--patch={"spec":{"schedulingGates":null}}`)
	pod := v.await(name, backend.Ready, "").Pod
	say(t, pod, "last words\n")
	_ = tell(t, pod, "exit=1")
	expect(follower, "last words\n")

	if _, err := open(limited, false); !errors.Is(err, backend.ErrRefused) || !strings.Contains(err.Error(), "get pods/log") {
		t.Errorf("got %v, want ErrRefused that names the permission", err)
	}
	grant("output", "get", "pods/log")
	e2e.Wait(t, "the role to be in force", func() bool {
		r, err = open(limited, false)
		return !errors.Is(err, backend.ErrRefused)
	})
	must(t, err)
	expect(r, "last words\n")
}

func TestAVariableReachesItsFunctionAndIsHiddenInItsLastLines(t *testing.T) {
	ns := parallel(t)
	specializer, err := loader.New(loader.Config{Source: func(context.Context, poolmgr.Function) (loader.Code, error) {
		source := "import os\nprint('the key is', os.environ['KEY'])\ndef main(r): return os.environ['KEY']"
		return loader.Code{Bytes: []byte(source), Env: map[string]string{"KEY": "open-sesame"}}, nil
	}})
	must(t, err)
	b, template := newBackend(t, ns, false), tiny()
	template.Pod.Spec.Containers[0].Image = e2e.PythonImage
	h := newHost(t, poolmgr.Config{Backend: b, Specializer: specializer, Environments: pool(kube.WithLoader(template, e2e.LoaderImage), 0)})
	lease, err := h.Acquire(patient(t), function("f"))
	must(t, err)
	defer lease.Release()
	if got, err := e2e.Get(lease.Address(), "/"); got != "open-sesame" {
		t.Errorf("the function answered %q, %v", got, err)
	}
	stored := ns.Kubectl("get", "pods,leases,events", "--output=json") + ns.Kubectl("logs", lease.Pod().Name, "--container=poolmgr-loader")
	if strings.Contains(stored, "sesame") {
		t.Errorf("the value shows in:\n%s", stored)
	}
	var printed []byte
	e2e.Wait(t, "the line to reach the log", func() bool {
		r, err := h.ReadOutput(patient(t), function("f"), poolmgr.OutputOptions{Lines: 1})
		must(t, err)
		defer r.Close()
		printed, err = io.ReadAll(r)
		must(t, err)
		return strings.Contains(string(printed), "sesame")
	})
	if got, err := specializer.(poolmgr.Redactor).Redact(patient(t), function("f"), string(printed)); got != "the key is [redacted]\n" {
		t.Errorf("got %q and %v", got, err)
	}
}

// The conformance suite has an exit and an eviction.
func TestAPodSaysWhatItDiedOfFromTheFirst(t *testing.T) {
	ns := parallel(t)
	b := newBackend(t, ns, false)
	in, v, old, greedy := newInstance(t, b), watch(t, b), tiny(), tiny()
	old.Pod.Spec.ActiveDeadlineSeconds = new(int64(4))
	greedy.Pod.Spec.Containers[0].Resources.Limits = corev1.ResourceList{corev1.ResourceMemory: resource.MustParse("32Mi")}
	expired, killed := in.create(kube.WithLoader(old, e2e.LoaderImage)), in.create(kube.WithLoader(greedy, e2e.LoaderImage))
	_ = tell(t, v.await(killed, backend.Ready, "").Pod, "eat=200")
	wants := map[string]backend.CauseKind{expired: backend.EndOfLife, killed: backend.OutOfMemory}
	if s := v.await(killed, backend.Failed, "137"); strings.Contains(s.Reason, "(Error), which may mean") {
		t.Log("the container runtime missed the kernel's notice")
		delete(wants, killed)
	}
	must(t, tryEvict(ns, killed))
	v.await(expired, backend.Failed, "DeadlineExceeded")
	waitGone(t, ns, killed)
	for name, want := range wants {
		reports := v.reports(name)
		if i := slices.IndexFunc(reports, func(s backend.Status) bool { return s.Phase >= backend.Failed && s.Cause.Kind != want }); i >= 0 {
			t.Errorf("a pod is %v (%s) with the cause %+v, want %s", reports[i].Phase, reports[i].Reason, reports[i].Cause, want)
		}
	}
}
