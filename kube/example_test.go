package kube_test

import (
	"context"
	"fmt"
	"log"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/util/yaml"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/kube"
	"github.com/poolmgr/poolmgr/loader"
)

// This needs a cluster, so the tests compile it and do not run it.
func ExampleNew() {
	cluster, err := kube.New(kube.Config{Namespace: "functions"})
	if err != nil {
		log.Fatal(err)
	}
	python := kube.Template{Pod: corev1.PodTemplateSpec{Spec: corev1.PodSpec{
		Containers: []corev1.Container{{Name: "python", Image: "python-with-my-functions:1"}},
	}}}
	ctx := context.Background()
	manager, err := poolmgr.New(ctx, poolmgr.Config{
		Backend:      cluster,
		Specializer:  loader.OnDisk{},
		Environments: []poolmgr.Environment{{Name: "python", Template: python}},
	})
	if err != nil {
		log.Fatal(err)
	}
	defer manager.Close(ctx)
}

// UnmarshalStrict refuses a field that is unknown or repeated, which Unmarshal would drop.
func ExampleTemplate_yaml() {
	text := []byte(`
spec:
  containers:
    - name: python
      image: python-env:1
      resources:
        limits: {memory: 256Mi}
`)
	var template kube.Template
	if err := yaml.UnmarshalStrict(text, &template.Pod); err != nil {
		log.Fatal(err)
	}
	fmt.Println(template.Pod.Spec.Containers[0].Resources.Limits.Memory())
	// Output: 256Mi
}

func ExampleWithLoader() {
	python := kube.Template{Pod: corev1.PodTemplateSpec{Spec: corev1.PodSpec{
		Containers: []corev1.Container{{Name: "python", Image: "python-env:1"}},
	}}}
	python = kube.WithLoader(python, "poolmgr-loader:1")

	for _, c := range python.Pod.Spec.Containers {
		fmt.Println(c.Name, c.VolumeMounts[0].MountPath)
	}
	// Output:
	// python /userfunc
	// poolmgr-loader /userfunc
}

func ExampleTemplate_Sidecar() {
	python := kube.Template{Pod: corev1.PodTemplateSpec{Spec: corev1.PodSpec{
		Containers: []corev1.Container{{Name: "python", Image: "python-env:1"}},
	}}}
	python = kube.WithLoader(python, "poolmgr-loader:1")

	sidecar := python.Sidecar()
	sidecar.SecurityContext.RunAsUser, sidecar.SecurityContext.RunAsGroup = nil, nil // the namespace assigns them
	sidecar.Resources.Requests[corev1.ResourceMemory] = resource.MustParse("64Mi")

	fmt.Println(python.Pod.Spec.Containers[1].Resources.Requests.Memory())
	// Output: 64Mi
}
