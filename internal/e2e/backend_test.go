//go:build unix

package e2e_test

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/util/flowcontrol"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/backend/backendtest"
	"github.com/poolmgr/poolmgr/internal/e2e"
	"github.com/poolmgr/poolmgr/kube"
)

func TestKubeConforms(t *testing.T) {
	bothWays(t, func(t *testing.T, ns *e2e.Namespace, services bool) {
		backendtest.Run(t, backendtest.Config{
			Backend:       newBackend(t, ns, services),
			Template:      kube.WithLoader(tiny(), e2e.LoaderImage), // only a pod with the sidecar can be held
			OtherTemplate: tiny(),
			BadTemplate:   kube.Template{},
			Timeout:       e2e.Patience,
			Crash:         func(pod backend.Pod) { _ = tell(t, pod, "exit=3") }, // it ends instead of answering
			CrashCause:    backend.Cause{Kind: backend.Exited, ExitCode: 3},
			Print:         func(pod backend.Pod, text string) { say(t, pod, text) },
			Labels:        func(name string) backend.Labels { return labelsOf(ns, name) },
			Evict: func(pod backend.Pod) {
				if err := errors.Join(byName.Specialize(patient(t), pod, function("f")), tryEvict(ns, pod.Name)); err != nil {
					t.Error(err)
				}
			},
		})
		ns.Kubectl("delete", "leases", "--selector=poolmgr.dev/table") // which the suite cannot
		ns.WaitEmpty()
	})
}

func TestEachWriteIsOneRequest(t *testing.T) {
	ns := parallel(t)
	b := newBackend(t, ns, false)
	in, heir, v := newInstance(t, b), newInstance(t, b), watch(t, b)
	for _, r := range ns.Requests() {
		if (r.Verb == "list" || r.Verb == "watch") && !strings.Contains(r.URI, "poolmgr.dev%2Fscope%3Ddefault") {
			t.Errorf("%s has no selector for the scope", r.URI)
		}
	}
	name := in.create(tiny())
	v.await(name, backend.Ready, "")
	in.claim(name, in, "f")
	heir.claim(name, in, "f")
	if pod, _ := findPod(ns, name); len(pod.OwnerReferences) != 1 || pod.OwnerReferences[0].Name != "poolmgr.default."+heir.heartbeat.Instance {
		t.Errorf("the adopted pod's owners are %+v, want the heir's Lease", pod.OwnerReferences)
	}
	must(t, b.RenewHeartbeat(patient(t), in.heartbeat))
	must(t, b.DeletePod(patient(t), backend.DeleteRequest{Scope: "default", Name: name, If: backend.Condition{Owner: heir.heartbeat.Instance}}))
	waitGone(t, ns, name)

	var got []string
	for _, r := range ns.Requests() {
		got = append(got, r.String())
	}
	slices.Sort(got)
	if diff := cmp.Diff([]string{"create pods", "delete pods", "patch leases", "patch pods", "patch pods"}, got); diff != "" {
		t.Errorf("requests (-want +got):\n%s", diff)
	}
}

func TestAPodThatCannotRunSaysWhy(t *testing.T) {
	ns := parallel(t)
	b := newBackend(t, ns, false)
	in, v := newInstance(t, b), watch(t, b)
	cases := []struct {
		change func(*corev1.PodSpec, *corev1.Container)
		phase  backend.Phase
		reason string
	}{
		{func(_ *corev1.PodSpec, c *corev1.Container) { c.Image = "localhost/missing:1" }, backend.Blocked, "localhost/missing:1"},
		{func(_ *corev1.PodSpec, c *corev1.Container) { c.Image = "localhost/UPPER:1" }, backend.Blocked, "InvalidImageName"},
		{func(_ *corev1.PodSpec, c *corev1.Container) {
			c.EnvFrom = []corev1.EnvFromSource{{SecretRef: &corev1.SecretEnvSource{LocalObjectReference: corev1.LocalObjectReference{Name: "absent"}}}}
		}, backend.Blocked, `secret "absent" not found`},
		{func(_ *corev1.PodSpec, c *corev1.Container) {
			c.Resources.Requests = corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("4000")}
		}, backend.Blocked, "Insufficient cpu"},
		{func(_ *corev1.PodSpec, c *corev1.Container) { c.Args = []string{"-exit=7"} }, backend.Failed, "container runtime ended with exit code 7"},
		{func(_ *corev1.PodSpec, c *corev1.Container) { c.Args = []string{"-exit=0"} }, backend.Failed, "exit code 0"},
		{func(_ *corev1.PodSpec, c *corev1.Container) { c.Command = []string{"/absent"} }, backend.Failed, "/absent"},
		{func(s *corev1.PodSpec, _ *corev1.Container) {
			s.InitContainers = []corev1.Container{{Name: "setup", Image: e2e.TinyImage, Args: []string{"-exit=5"}}}
		}, backend.Failed, "container setup ended with exit code 5"},
		{func(s *corev1.PodSpec, _ *corev1.Container) {
			s.InitContainers = []corev1.Container{{Name: "setup", Image: e2e.TinyImage, Args: []string{"-exit=0"}}}
		}, backend.Ready, ""},
	}
	var names []string
	for _, c := range cases {
		template := tiny()
		c.change(&template.Pod.Spec, &template.Pod.Spec.Containers[0])
		names = append(names, in.create(template))
	}
	for i, c := range cases {
		v.await(names[i], c.phase, c.reason)
	}
}

func TestTheTemplatesOwnReadinessProbeIsHonoured(t *testing.T) {
	ns := parallel(t)
	b := newBackend(t, ns, false)
	in, v := newInstance(t, b), watch(t, b)
	template := tiny()
	// The runtime answers 500 until it has loaded something.
	template.Pod.Spec.Containers[0].ReadinessProbe = &corev1.Probe{
		PeriodSeconds: 1, TimeoutSeconds: 10,
		ProbeHandler: corev1.ProbeHandler{HTTPGet: &corev1.HTTPGetAction{Path: "/", Port: intstr.FromInt32(8888)}},
	}
	template.Pod.Spec.ReadinessGates = []corev1.PodReadinessGate{{ConditionType: "example.com/open"}}
	name := in.create(template)
	gate := func(status string) {
		ns.Kubectl("patch", "pod", name, "--subresource=status", "--patch", `{"status": {"conditions": [{"type": "example.com/open", "status": "`+status+`"}]}}`)
	}
	gate("True")
	var address string
	e2e.Wait(t, "the runtime to listen", func() bool {
		if address = v.await(name, backend.Pending, "").Pod.DirectAddress; address == "" {
			return false
		}
		_, err := e2e.Get(address, "/")
		return strings.Contains(err.Error(), "not specialized")
	})
	must(t, e2e.LoadName(address, "f"))
	v.await(name, backend.Ready, "")
	gate("False")
	v.await(name, backend.Pending, "")
	gate("True")
	v.await(name, backend.Ready, "")
}

func TestACreateThatIsTurnedDownIsRefused(t *testing.T) {
	ns := parallel(t)
	in := newInstance(t, newBackend(t, ns, false))
	wantRefused := func(err error, text string) {
		t.Helper()
		if !errors.Is(err, backend.ErrRefused) || errors.Is(err, backend.ErrNotFound) || !strings.Contains(err.Error(), text) {
			t.Errorf("got %v, want ErrRefused with %q", err, text)
		}
	}
	invalid := tiny()
	invalid.Pod.Spec.Containers[0].Name = "Not A Name"
	wantRefused(in.tryCreate("invalid", invalid), "spec.containers[0].name")

	ns.Kubectl("run", "stranger", "--image", e2e.TinyImage)
	wantRefused(in.tryCreate("stranger", tiny()), "taken")

	first := in.create(tiny())
	setQuota(t, ns, "pods", 2)
	wantRefused(in.tryCreate("third", tiny()), "exceeded quota")
	if err := in.tryCreate(first, tiny()); err != nil {
		t.Errorf("repeating a create under a full quota: %v", err)
	}

	nowhere, err := kube.New(kube.Config{REST: ns.REST, Namespace: ns.Name + "-absent"})
	must(t, err)
	wantRefused(nowhere.CreateHeartbeat(patient(t), in.heartbeat), ns.Name+"-absent")
}

// setQuota returns once a quota on pods or services is in force. Its controller counts from one
// cache, and admission reads the count from another.
func setQuota(t *testing.T, ns *e2e.Namespace, what string, limit int) {
	ns.Kubectl("create", "quota", "quota", "--hard", fmt.Sprint(what, "=", limit))
	var existing metav1.PartialObjectMetadataList
	must(t, ns.Do(http.MethodGet, what, nil, &existing))
	e2e.Wait(t, "the quota to be counted", func() bool {
		var quota corev1.ResourceQuota
		must(t, ns.Do(http.MethodGet, "resourcequotas/quota", nil, &quota))
		used, counted := quota.Status.Used[corev1.ResourceName(what)]
		return counted && used.Value() == int64(len(existing.Items))
	})
	// A quota with room left refuses no probe. But admission learns of quotas in the order of their
	// writes, so once it enforces a later one, it has this one's count.
	ns.Kubectl("create", "quota", "later", "--hard", "configmaps=0")
	e2e.Wait(t, "admission to know the count", func() bool {
		err := ns.Do(http.MethodPost, "configmaps?dryRun=All", corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "probe"}}, nil)
		return err != nil && strings.Contains(err.Error(), "exceeded quota: later")
	})
}

func TestAPodHasSafeDefaultsThatATemplateCanOverride(t *testing.T) {
	const evict, disrupt = "cluster-autoscaler.kubernetes.io/safe-to-evict", "karpenter.sh/do-not-disrupt"
	type settings struct {
		Token, Links                                       bool
		Grace                                              int64
		Spread                                             string
		WarmEvict, WarmDisrupt, ServedEvict, ServedDisrupt string
	}
	ns := parallel(t)
	in := newInstance(t, newBackend(t, ns, false))
	check := func(template kube.Template, want settings) {
		t.Helper()
		name := in.create(template)
		warm, _ := findPod(ns, name)
		in.claim(name, in, "f")
		served, _ := findPod(ns, name)
		got := settings{
			len(warm.Spec.Volumes) > 0, *warm.Spec.EnableServiceLinks, *warm.Spec.TerminationGracePeriodSeconds,
			warm.Spec.TopologySpreadConstraints[0].TopologyKey,
			warm.Annotations[evict], warm.Annotations[disrupt], served.Annotations[evict], served.Annotations[disrupt],
		}
		if diff := cmp.Diff(want, got); diff != "" {
			t.Errorf("(-want +got):\n%s", diff)
		}
	}
	check(tiny(), settings{false, false, 5, corev1.LabelHostname, "true", "", "false", "true"})

	own := tiny()
	own.Pod.Annotations = map[string]string{evict: "true", disrupt: "false"}
	spec := &own.Pod.Spec
	spec.AutomountServiceAccountToken, spec.EnableServiceLinks, spec.TerminationGracePeriodSeconds = new(true), new(true), new(int64(1))
	spec.TopologySpreadConstraints = []corev1.TopologySpreadConstraint{{MaxSkew: 2, TopologyKey: "zone", WhenUnsatisfiable: corev1.ScheduleAnyway}}
	check(own, settings{true, true, 1, "zone", "true", "false", "true", "false"})
}

func TestClaimsAndHeartbeatsDoNotShareTheHostsRateLimit(t *testing.T) {
	ns := parallel(t)
	for _, limit := range []func(*rest.Config){
		func(c *rest.Config) { c.QPS, c.Burst = 0.001, 12 },
		func(c *rest.Config) { c.RateLimiter = flowcontrol.NewTokenBucketRateLimiter(0.001, 13) },
	} {
		config := rest.CopyConfig(ns.REST)
		limit(config)
		b, err := kube.New(kube.Config{REST: config, Namespace: ns.Name})
		must(t, err)
		in := newInstance(t, b)
		template := tiny()
		template.Pod.Spec.SchedulerName = "none"
		name := in.create(template)
		// A limiter fails a request at once if its turn would come after its deadline.
		for i := 0; err == nil; i++ {
			if err = in.tryCreate(name, template); i > 20 {
				t.Fatal("the host's rate limit is not applied")
			}
		}
		in.claim(name, in, "f")
		must(t, b.RenewHeartbeat(patient(t), in.heartbeat))
	}
}

func TestAPodIsReadyOnlyOnceItsServiceWorksAndThenStaysReady(t *testing.T) {
	ns := parallel(t)
	b := newBackend(t, ns, true)
	in := newInstance(t, b)
	var tried sync.Map
	v := watch(t, b, func(s backend.Status) {
		if s.Phase != backend.Ready {
			return
		}
		if _, again := tried.LoadOrStore(s.Pod.Name, true); !again {
			if err := e2e.LoadName(s.Pod.Address, "f"); err != nil {
				t.Errorf("the moment that pod %s was ready: %v", s.Pod.Name, err)
			}
		}
	})
	names := []string{in.create(tiny()), in.create(tiny("-listen-after=3s"))}
	for range 4 {
		time.Sleep(300 * time.Millisecond) // to meet kube-proxy at different points of its cycle
		names = append(names, in.create(tiny()))
	}
	for _, name := range names {
		if got, want := v.await(name, backend.Ready, "").Pod.Address, name+"."+ns.Name+".svc:8888"; got != want {
			t.Errorf("the address is %s, want %s", got, want)
		}
	}
	elsewhere := e2e.NewNamespace(t)
	elsewhere.Kubectl("run", "client", "--image", e2e.RouterImage, "--restart=Never", "--command", "--",
		"wget", "-qO-", "http://"+v.await(names[0], backend.Ready, "").Pod.Address)
	e2e.Wait(t, "a client in another namespace to finish", func() bool {
		phase := elsewhere.Pods()[0].Status.Phase
		return phase == corev1.PodSucceeded || phase == corev1.PodFailed
	})
	if got := elsewhere.Kubectl("logs", "client"); got != "f" {
		t.Errorf("a client in another namespace got %q", got)
	}

	v.stop()
	for _, next := range []*view{watch(t, b), watch(t, newBackend(t, ns, true))} {
		for _, name := range names {
			if first := next.reports(name)[0]; first.Phase != backend.Ready {
				t.Errorf("a new watch first reports pod %s as %v", name, first.Phase)
			}
		}
	}
}

func TestAServiceThatCannotWorkIsReportedWithItsCause(t *testing.T) {
	ns := parallel(t)
	b := newBackend(t, ns, true)
	in, v := newInstance(t, b), watch(t, b)
	deaf := in.create(tiny("-listen-after=1h"))
	e2e.Wait(t, "the first Service", func() bool { return len(ns.Services()) == 1 })
	setQuota(t, ns, "services", 1)
	second := in.create(tiny())
	v.await(second, backend.Blocked, "exceeded quota")
	ns.Kubectl("delete", "quota", "quota")
	v.await(second, backend.Ready, "")
	v.await(deaf, backend.Blocked, "the runtime does not accept connections on port 8888")
}

func TestAPeerFinishesTheServiceOfAnInstanceThatCrashed(t *testing.T) {
	ns := parallel(t)
	name := newInstance(t, newBackend(t, ns, true)).create(tiny())
	pod := watch(t, newBackend(t, ns, true)).await(name, backend.Ready, "").Pod
	must(t, e2e.LoadName(pod.Address, "f"))
}

func TestWhatTheBackendDidNotMakeIsLeftAlone(t *testing.T) {
	ns := parallel(t)
	b := newBackend(t, ns, false)
	in := newInstance(t, b)
	original := in.create(tiny())
	pod, _ := findPod(ns, original)
	pod.Name, pod.ResourceVersion, pod.OwnerReferences = "copy", "", nil
	must(t, ns.Do(http.MethodPost, "pods", pod, nil))

	if reports := watch(t, b).reports("copy"); len(reports) > 0 {
		t.Errorf("the watch reports a copy of a pod: %+v", reports)
	}
	owned := backend.Condition{Owner: in.heartbeat.Instance}
	_, updateErr := b.UpdatePod(patient(t), backend.UpdateRequest{Scope: "default", Name: "copy", If: owned, Record: in.record("f")})
	deleteErr := b.DeletePod(patient(t), backend.DeleteRequest{Scope: "default", Name: "copy", If: owned})
	if !errors.Is(updateErr, backend.ErrNotFound) || !errors.Is(deleteErr, backend.ErrNotFound) {
		t.Errorf("writes to the copy gave %v and %v, want ErrNotFound", updateErr, deleteErr)
	}
}
