//go:build unix

package e2e_test

import (
	"errors"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/e2e"
	"github.com/poolmgr/poolmgr/kube"
)

const strictRules = `
apiVersion: v1
kind: ResourceQuota
metadata: {name: limits}
spec: {hard: {limits.cpu: "8", limits.memory: 8Gi}}
---
apiVersion: v1
kind: LimitRange
metadata: {name: least}
spec: {limits: [{type: Container, min: {memory: 32Mi}}]}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: NAMESPACE}
spec:
  matchConstraints:
    namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: NAMESPACE}}
    resourceRules: [{apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE, UPDATE]}]
  validations:
    - expression: object.spec.containers.all(c, c.?securityContext.?runAsUser.orValue(1000000) >= 1000000)
      message: a user id is out of range
    - expression: object.metadata.?annotations.orValue({}).all(key, !key.startsWith('karpenter.sh/') && !key.startsWith('cluster-autoscaler.'))
      message: no pod may pin a node
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: NAMESPACE}
spec: {policyName: NAMESPACE, validationActions: [Deny]}
`

func TestAHostCanMeetAStrictNamespacesRulesAndGuaranteedStaysGuaranteed(t *testing.T) {
	ns := parallel(t)
	ns.Apply(strings.ReplaceAll(strictRules, "NAMESPACE", ns.Name))
	t.Cleanup(func() { ns.Kubectl("delete", "validatingadmissionpolicy,validatingadmissionpolicybinding", ns.Name) })
	// The quota is the last rule to be met below, so once it is in force no pod gets in early.
	e2e.Wait(t, "the quota to be in force", func() bool {
		out, _ := ns.TryKubectl("", "run", "probe", "--image", e2e.TinyImage, "--dry-run=server")
		return strings.Contains(out, "must specify limits.cpu")
	})
	wantRefused := func(in *instance, template kube.Template, cause string) {
		t.Helper()
		e2e.Wait(t, "a refusal with "+cause, func() bool {
			err := in.tryCreate("refused", template)
			if !errors.Is(err, backend.ErrRefused) {
				t.Fatalf("got %v, want ErrRefused with %q", err, cause)
			}
			return strings.Contains(err.Error(), cause)
		})
	}
	limits := corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("200m"), corev1.ResourceMemory: resource.MustParse("64Mi")}
	base := tiny()
	base.Pod.Spec.SecurityContext = &corev1.PodSecurityContext{RunAsUser: new(int64(1000000))} // as the cluster would assign it
	dropUser := func(t *kube.Template) {
		t.Sidecar().SecurityContext.RunAsUser, t.Sidecar().SecurityContext.RunAsGroup = nil, nil
	}

	in, burstable := newInstance(t, newBackend(t, ns, false)), kube.WithLoader(base, e2e.LoaderImage)
	wantRefused(in, burstable, "minimum memory usage per Container is 32Mi")
	burstable.Sidecar().Resources.Requests[corev1.ResourceMemory] = resource.MustParse("32Mi")
	wantRefused(in, burstable, "a user id is out of range")
	dropUser(&burstable)
	wantRefused(in, burstable, "no pod may pin a node")
	b, err := kube.New(kube.Config{REST: ns.REST, Namespace: ns.Name, NoAutoscalerAnnotations: true, NoSpread: true})
	must(t, err)
	wantRefused(newInstance(t, b), burstable, "must specify limits.cpu")
	burstable.Pod.Spec.Containers[0].Resources.Limits, burstable.Sidecar().Resources.Limits = limits, limits

	base.Pod.Spec.Containers[0].Resources.Limits = limits
	guaranteed := kube.WithLoader(base, e2e.LoaderImage)
	dropUser(&guaranteed)
	for class, template := range map[corev1.PodQOSClass]kube.Template{corev1.PodQOSBurstable: burstable, corev1.PodQOSGuaranteed: guaranteed} {
		h := newHost(t, poolmgr.Config{Backend: b, Scope: strings.ToLower(string(class)), Environments: pool(template, -1)})
		if pod, _ := findPod(ns, h.call("f").Name); pod.Status.QOSClass != class || pod.Spec.TopologySpreadConstraints != nil {
			t.Errorf("the pod is %s with the spread %v, want %s with none", pod.Status.QOSClass, pod.Spec.TopologySpreadConstraints, class)
		}
	}
}
