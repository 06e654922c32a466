package main

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/examples/python"
	"github.com/poolmgr/poolmgr/kube"
	"github.com/poolmgr/poolmgr/local"
)

func newBackend(opts options) (pods backend.Backend, template any, err error) {
	switch opts.backend {
	case "local":
		pods, err = local.New(local.Config{Dir: opts.dir})
		return pods, local.Template{Command: []string{"python3", "-c", python.Runtime}}, err
	case "kube":
		pods, err = kube.New(kube.Config{Namespace: opts.namespace})
		return pods, kubeTemplate(opts), err
	}
	return nil, nil, fmt.Errorf("-backend is %q; use local or kube", opts.backend)
}

// kubeTemplate meets the "restricted" Pod Security level.
func kubeTemplate(opts options) kube.Template {
	spec := corev1.PodSpec{
		SecurityContext: &corev1.PodSecurityContext{
			RunAsNonRoot:   new(true),
			RunAsUser:      new(int64(10001)),
			SeccompProfile: &corev1.SeccompProfile{Type: corev1.SeccompProfileTypeRuntimeDefault},
		},
		Containers: []corev1.Container{{
			Name:  "runtime",
			Image: opts.pythonImage,
			Resources: corev1.ResourceRequirements{
				Requests: corev1.ResourceList{"cpu": resource.MustParse("10m"), "memory": resource.MustParse("32Mi")},
				Limits:   corev1.ResourceList{"cpu": resource.MustParse("1"), "memory": resource.MustParse("256Mi")},
			},
			SecurityContext: &corev1.SecurityContext{
				AllowPrivilegeEscalation: new(false),
				Capabilities:             &corev1.Capabilities{Drop: []corev1.Capability{"ALL"}},
			},
		}},
	}
	if opts.runtimeClass != "" {
		spec.RuntimeClassName = &opts.runtimeClass
	}
	return kube.WithLoader(kube.Template{Pod: corev1.PodTemplateSpec{Spec: spec}}, opts.loaderImage)
}
