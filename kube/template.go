package kube

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/poolmgr/poolmgr/backend"
)

const (
	defaultPort = 8888
	// Karpenter launches nodes until none has more pods than the skew, even for a mere preference.
	// This is what a kubelet holds by default. The scheduler prefers the emptier node at any skew.
	spreadSkew = 110
)

// A Template describes an environment's pods. An Environment takes it by value or by pointer.
type Template struct {
	// Pod is the pod to make. Its first container is the runtime. Where it does not say otherwise:
	//
	//   - it gets no service account token and no service links;
	//   - it has 5 seconds to terminate, and MaxFunctionTimeout more if someone else deletes it;
	//   - with the sidecar, a preStop hook keeps the runtime and the sidecar until requests have ended;
	//   - an environment's pods are spread over nodes, as far as the scheduler can (see Config.NoSpread);
	//   - the cluster autoscaler and Karpenter may evict it only until it is specialized (see
	//     Config.NoAutoscalerAnnotations).
	//
	// No probe is added: it is ready once its containers run and pass any probes of their own.
	// It may not set a name, a namespace, owners, a label or annotation under poolmgr.dev/,
	// hostNetwork, or a restartPolicy other than Never.
	Pod corev1.PodTemplateSpec
	// Port is where the runtime listens. The default is 8888.
	Port int
}

// checkTemplate returns the template with its port filled in. It leaves to the API server what
// that will explain as well.
func checkTemplate(template any) (Template, error) {
	var t Template
	switch given := template.(type) {
	case Template:
		t = given
	case *Template:
		if given == nil {
			return t, errors.New("kube: Template is a nil pointer")
		}
		t = *given
	default:
		return t, fmt.Errorf("kube: Template has type %T; it must be a kube.Template", template)
	}
	t.Port = cmp.Or(t.Port, defaultPort)
	bad := func(field, problem string) (Template, error) {
		return t, fmt.Errorf("kube: Template.%s %s", field, problem)
	}
	switch spec := &t.Pod.Spec; {
	case t.Port < 1 || t.Port > 65535:
		return bad("Port", fmt.Sprintf("is %d; it must be from 1 to 65535", t.Port))
	case t.Pod.Name != "" || t.Pod.GenerateName != "":
		return bad("Pod.Name", "and GenerateName must be empty: the Manager names its pods")
	case t.Pod.Namespace != "":
		return bad("Pod.Namespace", "must be empty: set Config.Namespace")
	case len(t.Pod.OwnerReferences) > 0:
		return bad("Pod.OwnerReferences", "must be empty: a pod is owned by its instance's heartbeat")
	case len(spec.Containers) == 0 || spec.Containers[0].Name == loaderName:
		return bad("Pod.Spec.Containers", "must start with the runtime's container")
	case spec.RestartPolicy != "" && spec.RestartPolicy != corev1.RestartPolicyNever:
		return bad("Pod.Spec.RestartPolicy", "must be Never or empty: a restarted runtime has lost its function")
	case spec.HostNetwork:
		return bad("Pod.Spec.HostNetwork", "must be false: the pods of one node would share an address")
	}
	for i, c := range t.Pod.Spec.Containers {
		switch field := fmt.Sprintf("Pod.Spec.Containers[%d]", i); {
		case c.Name == "":
			return bad(field+".Name", "is required")
		case c.Image == "":
			return bad(field+".Image", "is required, for container "+c.Name)
		case c.Name == loaderName && loaderPort(&c) == 0:
			return bad(field+".Name", "is "+loaderName+", which is for the sidecar that WithLoader adds")
		case c.Name == loaderName && slices.ContainsFunc(c.Env, isToken):
			return bad(field+".Env", "sets "+tokenEnv+", which is made for each pod")
		}
	}
	return t, cmp.Or(checkKeys("Labels", t.Pod.Labels), checkKeys("Annotations", t.Pod.Annotations))
}

func checkKeys(field string, m map[string]string) error {
	for _, key := range slices.Sorted(maps.Keys(m)) {
		if strings.HasPrefix(key, prefix) {
			return fmt.Errorf("kube: Template.Pod.%s sets %.100q, but keys under %s are the library's own", field, key, prefix)
		}
	}
	return nil
}

// newPod makes the pod for a request, all but its owner.
func (c *cluster) newPod(t Template, req backend.CreateRequest) *corev1.Pod {
	own := t.Pod.DeepCopy()
	labels, annotations := encodeRecord(req.Record)
	maps.Copy(labels, own.Labels)
	maps.Copy(labels, scopeLabels(req.Scope, req.Record.Owner))
	labels[keyPod] = req.Name
	maps.Copy(annotations, own.Annotations)
	annotations[keyPort] = strconv.Itoa(t.Port)
	if c.services {
		annotations[keyService] = servicePending
	}
	for _, p := range protections {
		annotations[p.pending] = cmp.Or(own.Annotations[p.key], p.specialized)
		if c.noProtections {
			continue
		}
		if req.Record.Function != "" {
			annotations[p.key] = annotations[p.pending]
		} else if value := cmp.Or(own.Annotations[p.key], p.generic); value != "" {
			annotations[p.key] = value
		}
	}

	pod := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: req.Name, Labels: labels, Annotations: annotations, Finalizers: own.Finalizers},
		Spec:       own.Spec,
	}
	spec := &pod.Spec
	spec.RestartPolicy = corev1.RestartPolicyNever
	spec.AutomountServiceAccountToken = cmp.Or(spec.AutomountServiceAccountToken, new(false))
	spec.EnableServiceLinks = cmp.Or(spec.EnableServiceLinks, new(false))
	setGrace(pod, req.MaxFunctionTimeout)
	if req.Placement != nil {
		avoid(spec, req.Placement.Avoid)
	}
	if len(spec.TopologySpreadConstraints) == 0 && !c.noSpread {
		spec.TopologySpreadConstraints = []corev1.TopologySpreadConstraint{{
			MaxSkew:           spreadSkew,
			TopologyKey:       corev1.LabelHostname,
			WhenUnsatisfiable: corev1.ScheduleAnyway,
			LabelSelector: &metav1.LabelSelector{
				MatchLabels: map[string]string{keyScope: req.Scope, keyEnvironment: labels[keyEnvironment]},
			},
		}}
	}
	if sidecar := findLoader(spec); sidecar != nil {
		keepGuaranteed(spec, sidecar)
		token := rand.Text()
		sidecar.Env = append(sidecar.Env, corev1.EnvVar{Name: tokenEnv, Value: token})
		addDrainHook(&spec.Containers[0], loaderPort(sidecar), token)
		addDrainHook(sidecar, loaderPort(sidecar), token)
	}
	return pod
}
