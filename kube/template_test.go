package kube

import (
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	apiresource "k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/poolmgr/poolmgr/backend"
)

func plain() Template {
	return Template{Pod: corev1.PodTemplateSpec{Spec: corev1.PodSpec{
		Containers: []corev1.Container{{Name: "runtime", Image: "python-env:1"}},
	}}}
}

func changed(change func(*Template, *corev1.Container)) Template {
	t := plain()
	change(&t, &t.Pod.Spec.Containers[0])
	return t
}

func fingerprint(t *testing.T, template any) string {
	t.Helper()
	f, err := new(cluster).Fingerprint(template)
	if err != nil {
		t.Fatal(err)
	}
	return f
}

// If this fails, an upgraded host would replace every pod that it should adopt. Fix the code.
func TestFingerprintsNeverChange(t *testing.T) {
	rich := changed(func(t *Template, c *corev1.Container) {
		t.Port = 9000
		t.Pod.Labels = map[string]string{"b": "2", "a": "<1>"}
		t.Pod.Spec.AutomountServiceAccountToken = new(false)
		t.Pod.Spec.Volumes = []corev1.Volume{{Name: "scratch", VolumeSource: corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}}}}
		c.Resources.Limits = corev1.ResourceList{corev1.ResourceMemory: apiresource.MustParse("1024Mi")}
		c.ReadinessProbe = &corev1.Probe{ProbeHandler: corev1.ProbeHandler{TCPSocket: &corev1.TCPSocketAction{Port: intstr.FromInt32(9000)}}}
	})
	got := []string{fingerprint(t, plain()), fingerprint(t, rich), fingerprint(t, WithLoader(plain(), "poolmgr-loader:1"))}
	want := []string{"e4b4f5e2046388adeb18ac0c8a48a693", "55cf6de5c4b912644951db93a9811a11", "79e03088d0c816a035bb4f3e805b1db3"}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}

func TestTemplatesThatMakeTheSamePodHaveOneFingerprint(t *testing.T) {
	for name, template := range map[string]any{
		"a pointer":        new(plain()),
		"the default port": changed(func(t *Template, _ *corev1.Container) { t.Port = 8888 }),
		"empty for nil": changed(func(t *Template, c *corev1.Container) {
			t.Pod.Labels, c.Args, c.Resources.Limits = map[string]string{}, []string{}, corev1.ResourceList{}
		}),
	} {
		if fingerprint(t, template) != fingerprint(t, plain()) {
			t.Errorf("%s changes the fingerprint", name)
		}
	}
}

func TestTemplatesThatMakeDifferentPodsHaveDifferentFingerprints(t *testing.T) {
	spread := func(selector *metav1.LabelSelector) Template {
		return changed(func(t *Template, _ *corev1.Container) {
			t.Pod.Spec.TopologySpreadConstraints = []corev1.TopologySpreadConstraint{{LabelSelector: selector}}
		})
	}
	withServices, _ := (&cluster{services: true}).Fingerprint(plain())
	seen := map[string]string{withServices: "Services"}
	for name, template := range map[string]Template{
		"plain":             plain(),
		"a port":            changed(func(t *Template, _ *corev1.Container) { t.Port = 9000 }),
		"an image":          changed(func(_ *Template, c *corev1.Container) { c.Image = "python-env:2" }),
		"an empty argument": changed(func(_ *Template, c *corev1.Container) { c.Args = []string{""} }),
		"an empty label":    changed(func(t *Template, _ *corev1.Container) { t.Pod.Labels = map[string]string{"a": ""} }),
		"a zero":            changed(func(t *Template, _ *corev1.Container) { t.Pod.Spec.TerminationGracePeriodSeconds = new(int64(0)) }),
		"no selector":       spread(nil),
		"an empty selector": spread(&metav1.LabelSelector{}),
		"a sidecar":         WithLoader(plain(), "poolmgr-loader:1"),
	} {
		f := fingerprint(t, template)
		if other, ok := seen[f]; ok {
			t.Errorf("%s and %s have one fingerprint", name, other)
		}
		seen[f] = name
	}
}

func TestABadTemplateIsRefusedByTheNameOfItsField(t *testing.T) {
	tokenSet := WithLoader(plain(), "poolmgr-loader:1")
	tokenSet.Pod.Spec.Containers[1].Env = []corev1.EnvVar{{Name: "POOLMGR_TOKEN", Value: "shared"}}
	for want, template := range map[string]any{
		"type <nil>":              nil,
		"type v1.PodTemplateSpec": plain().Pod,
		"nil pointer":             (*Template)(nil),
		"Pod.Spec.Containers":     WithLoader(Template{}, "poolmgr-loader:1"),
		"Containers[1].Image":     WithLoader(plain(), ""),
		"Containers[1].Env":       tokenSet,
		"Containers[0].Name":      changed(func(_ *Template, c *corev1.Container) { c.Name = "" }),
		"Port is 70000":           changed(func(t *Template, _ *corev1.Container) { t.Port = 70000 }),
		"Port is -1":              changed(func(t *Template, _ *corev1.Container) { t.Port = -1 }),
		"Pod.Name ":               changed(func(t *Template, _ *corev1.Container) { t.Pod.GenerateName = "a" }),
		"Pod.Namespace":           changed(func(t *Template, _ *corev1.Container) { t.Pod.Namespace = "a" }),
		"OwnerReferences":         changed(func(t *Template, _ *corev1.Container) { t.Pod.OwnerReferences = make([]metav1.OwnerReference, 1) }),
		"RestartPolicy":           changed(func(t *Template, _ *corev1.Container) { t.Pod.Spec.RestartPolicy = "Always" }),
		"HostNetwork":             changed(func(t *Template, _ *corev1.Container) { t.Pod.Spec.HostNetwork = true }),
		`Labels sets "poolmgr.dev/scope"`: changed(func(t *Template, _ *corev1.Container) {
			t.Pod.Labels = map[string]string{"poolmgr.dev/scope": "other"}
		}),
		`Annotations sets "poolmgr.dev/later"`: changed(func(t *Template, _ *corev1.Container) {
			t.Pod.Annotations = map[string]string{"poolmgr.dev/later": ""}
		}),
	} {
		if _, err := new(cluster).Fingerprint(template); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}

func TestEachSidecarAloneGetsATokenOfItsOwn(t *testing.T) {
	template := WithLoader(plain(), "poolmgr-loader:1")
	before := fingerprint(t, template)
	var tokens []string
	for range 2 {
		pod := new(cluster).newPod(template, backend.CreateRequest{Name: "pod"})
		pod.Status.PodIP = "10.0.0.1"
		for i := range pod.Spec.Containers {
			pod.Spec.Containers[i].Lifecycle = nil // the kubelet's, which no container can read
		}
		token := statusOf(pod).Pod.Token
		if len(token) < 26 || strings.Count(pod.String(), token) != 1 || pod.Spec.Containers[1].Env[0].Value != token {
			t.Fatalf("want a long token that is only in the sidecar's environment, got %q in %v", token, pod)
		}
		tokens = append(tokens, token)
	}
	if tokens[0] == tokens[1] {
		t.Error("two pods share a token")
	}
	if fingerprint(t, template) != before {
		t.Error("making a pod changed the template")
	}
}

func TestWithLoaderFitsAroundTheTemplateAndLeavesItAlone(t *testing.T) {
	build := func() Template {
		return changed(func(t *Template, c *corev1.Container) {
			t.Port = 8889
			c.Ports = []corev1.ContainerPort{{ContainerPort: 8890}}
			c.VolumeMounts = []corev1.VolumeMount{{Name: "mine", MountPath: "/userfunc/", ReadOnly: true}}
			c.Resources.Limits = corev1.ResourceList{corev1.ResourceMemory: apiresource.MustParse("1Gi")}
			t.Pod.Spec.Volumes = []corev1.Volume{{Name: "mine"}}
		})
	}
	given := build()
	once := WithLoader(given, "poolmgr-loader:1")
	if diff := cmp.Diff(build(), given); diff != "" {
		t.Errorf("the argument changed:\n%s", diff)
	}
	sidecar := once.Pod.Spec.Containers[1]
	got := []any{sidecar.Args, sidecar.VolumeMounts[0], sidecar.Resources.Limits, len(once.Pod.Spec.Volumes)}
	want := []any{
		[]string{"-listen", ":8891", "-runtime", "127.0.0.1:8889"},
		corev1.VolumeMount{Name: "mine", MountPath: "/userfunc"},
		corev1.ResourceList{corev1.ResourceMemory: apiresource.MustParse("128Mi")},
		3,
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
	if diff := cmp.Diff(WithLoader(given, "poolmgr-loader:2"), WithLoader(once, "poolmgr-loader:2")); diff != "" {
		t.Errorf("a second call changes more than the image:\n%s", diff)
	}
}

func TestTheSidecarAloneNeverCostsAPodItsGuaranteedClass(t *testing.T) {
	amounts := func(cpu, memory string) corev1.ResourceList {
		return corev1.ResourceList{corev1.ResourceCPU: apiresource.MustParse(cpu), corev1.ResourceMemory: apiresource.MustParse(memory)}
	}
	for name, c := range map[string]struct {
		change func(*Template, *corev1.ResourceRequirements)
		want   corev1.ResourceList // nil for the template's
	}{
		"limits alone":   {func(*Template, *corev1.ResourceRequirements) {}, amounts("500m", "128Mi")},
		"equal requests": {func(_ *Template, r *corev1.ResourceRequirements) { r.Requests = amounts("2000m", "1024Mi") }, amounts("500m", "128Mi")},
		"little CPU":     {func(_ *Template, r *corev1.ResourceRequirements) { r.Limits = amounts("100m", "1Gi") }, amounts("100m", "128Mi")},
		"lower requests": {func(_ *Template, r *corev1.ResourceRequirements) { r.Requests = amounts("1", "1Gi") }, nil},
		"no CPU limit":   {func(_ *Template, r *corev1.ResourceRequirements) { delete(r.Limits, corev1.ResourceCPU) }, nil},
		"an init container with none": {func(t *Template, _ *corev1.ResourceRequirements) {
			t.Pod.Spec.InitContainers = []corev1.Container{{Name: "setup"}}
		}, nil},
		"the pod's own": {func(t *Template, r *corev1.ResourceRequirements) { t.Pod.Spec.Resources = r }, nil},
		"the host's choice": {func(t *Template, _ *corev1.ResourceRequirements) {
			t.Sidecar().Resources.Requests = amounts("20m", "16Mi")
		}, nil},
	} {
		template := WithLoader(changed(func(_ *Template, c *corev1.Container) { c.Resources.Limits = amounts("2", "1Gi") }), "poolmgr-loader:1")
		c.change(&template, &template.Pod.Spec.Containers[0].Resources)
		want := template.Sidecar().Resources
		if c.want != nil {
			want = corev1.ResourceRequirements{Requests: c.want, Limits: c.want}
		}
		if diff := cmp.Diff(want, new(cluster).newPod(template, backend.CreateRequest{}).Spec.Containers[1].Resources); diff != "" {
			t.Errorf("with %s (-want +got):\n%s", name, diff)
		}
	}
}

func TestTheSpreadAndTheAutoscalersAnnotationsCanBeLeftOut(t *testing.T) {
	c := &cluster{noSpread: true, noProtections: true}
	template := changed(func(t *Template, _ *corev1.Container) {
		t.Pod.Annotations = map[string]string{protections[1].key: "1h"}
	})
	for _, function := range []string{"", "f"} {
		pod := c.newPod(template, backend.CreateRequest{Record: backend.Record{Function: function}})
		var got []string
		for _, p := range protections {
			got = append(got, pod.Annotations[p.key], pod.Annotations[p.pending])
		}
		if diff := cmp.Diff([]string{"", "false", "1h", "1h"}, got); diff != "" || pod.Spec.TopologySpreadConstraints != nil {
			t.Errorf("the spread is %v, and the annotations (-want +got):\n%s", pod.Spec.TopologySpreadConstraints, diff)
		}
	}
}
