package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/util/yaml"

	"github.com/poolmgr/poolmgr/kube"
)

// podTemplate reads a template from file, or has a default if that is empty. The image and the
// command are for a runtime that names none.
func podTemplate(file, image string, command []string) (kube.Template, error) {
	template := restrictedTemplate()
	if file != "" {
		text, err := os.ReadFile(file)
		if err != nil {
			return template, err
		}
		template = kube.Template{}
		if err := yaml.UnmarshalStrict(text, &template.Pod); err != nil {
			return template, fmt.Errorf("%s must be a pod template, which has only metadata and spec: %w", file, err)
		}
		if len(template.Pod.Spec.Containers) == 0 {
			return template, errors.New(file + " has no spec.containers")
		}
	}
	runtime := &template.Pod.Spec.Containers[0]
	runtime.Image = cmp.Or(runtime.Image, image)
	if runtime.Command == nil {
		runtime.Command = command
	}
	return template, nil
}

// restrictedTemplate meets the "restricted" Pod Security level.
func restrictedTemplate() kube.Template {
	return kube.Template{Pod: corev1.PodTemplateSpec{Spec: corev1.PodSpec{
		SecurityContext: &corev1.PodSecurityContext{
			RunAsNonRoot:   new(true),
			RunAsUser:      new(int64(10001)),
			SeccompProfile: &corev1.SeccompProfile{Type: corev1.SeccompProfileTypeRuntimeDefault},
		},
		Containers: []corev1.Container{{
			Name: "runtime",
			Resources: corev1.ResourceRequirements{
				Requests: corev1.ResourceList{"cpu": resource.MustParse("10m"), "memory": resource.MustParse("32Mi")},
				Limits:   corev1.ResourceList{"memory": resource.MustParse("256Mi")},
			},
			SecurityContext: &corev1.SecurityContext{
				AllowPrivilegeEscalation: new(false),
				Capabilities:             &corev1.Capabilities{Drop: []corev1.Capability{"ALL"}},
			},
		}},
	}}}
}
