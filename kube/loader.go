package kube

import (
	"cmp"
	"fmt"
	"path"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apiresource "k8s.io/apimachinery/pkg/api/resource"
)

const (
	defaultLoaderPort = 8889
	loaderUser        = 65532
)

// WithLoader returns a copy of t with the sidecar that package loader talks to, as its last
// container. The image is one whose entrypoint is cmd/poolmgr-loader. If t has the sidecar already,
// only the image changes.
//
// The sidecar shares /userfunc, /secrets and /configs with the runtime. Each is an emptyDir, in
// memory for /secrets, unless the runtime mounts a volume there already. It listens on port 8889,
// or the next that t does not use, and obeys a random token that each pod's sidecar alone is given.
// It runs as user 65532, whatever the runtime runs as, and meets the "restricted" Pod Security level.
// It requests 10m of CPU and 16Mi of memory, and has a limit (500m, 128Mi) on each that the runtime
// has a limit on. If those alone would keep a pod from the Guaranteed class, the pod's sidecar gets
// 128Mi and 500m, or the runtime's CPU limit if that is less, as both requests and limits.
// [Template.Sidecar] lets you change any of this.
func WithLoader(t Template, image string) Template {
	t.Pod = *t.Pod.DeepCopy()
	spec := &t.Pod.Spec
	if len(spec.Containers) == 0 {
		return t // the Manager will say what is missing
	}
	if sidecar := findLoader(spec); sidecar != nil {
		sidecar.Image = image
		return t
	}
	port := freePort(t)
	spec.Containers = append(spec.Containers, corev1.Container{
		Name:  loaderName,
		Image: image,
		Args: []string{
			"-listen", fmt.Sprintf(":%d", port),
			"-runtime", fmt.Sprintf("127.0.0.1:%d", cmp.Or(t.Port, defaultPort)),
		},
		Ports: []corev1.ContainerPort{{Name: loaderName, ContainerPort: port}},
		VolumeMounts: []corev1.VolumeMount{
			share(spec, "userfunc", corev1.StorageMediumDefault),
			share(spec, "secrets", corev1.StorageMediumMemory),
			share(spec, "configs", corev1.StorageMediumDefault),
		},
		Resources: loaderResources(spec.Containers[0].Resources),
		SecurityContext: &corev1.SecurityContext{
			RunAsUser:                new(int64(loaderUser)),
			RunAsGroup:               new(int64(loaderUser)),
			RunAsNonRoot:             new(true),
			AllowPrivilegeEscalation: new(false),
			ReadOnlyRootFilesystem:   new(true),
			Capabilities:             &corev1.Capabilities{Drop: []corev1.Capability{"ALL"}},
			SeccompProfile:           &corev1.SeccompProfile{Type: corev1.SeccompProfileTypeRuntimeDefault},
		},
	})
	return t
}

// Sidecar returns the container that [WithLoader] added to t, to be changed in place, or nil if t
// has none. Where the namespace assigns user ids, set its RunAsUser and RunAsGroup to nil.
func (t *Template) Sidecar() *corev1.Container { return findLoader(&t.Pod.Spec) }

// share makes sure that the runtime has a volume at /folder, and returns the sidecar's mount of it.
func share(spec *corev1.PodSpec, folder string, medium corev1.StorageMedium) corev1.VolumeMount {
	runtime := &spec.Containers[0]
	mount := corev1.VolumeMount{Name: "poolmgr-" + folder, MountPath: "/" + folder}
	for _, theirs := range runtime.VolumeMounts {
		if path.Clean(theirs.MountPath) == mount.MountPath {
			mount.Name, mount.SubPath = theirs.Name, theirs.SubPath
			return mount
		}
	}
	runtime.VolumeMounts = append(runtime.VolumeMounts, mount)
	spec.Volumes = append(spec.Volumes, corev1.Volume{
		Name:         mount.Name,
		VolumeSource: corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{Medium: medium}},
	})
	return mount
}

func freePort(t Template) int32 {
	used := map[int]bool{t.Port: true}
	for _, c := range slices.Concat(t.Pod.Spec.InitContainers, t.Pod.Spec.Containers) {
		for _, p := range c.Ports {
			used[int(p.ContainerPort)] = true
		}
	}
	port := int32(defaultLoaderPort)
	for used[int(port)] {
		port++
	}
	return port
}

// loaderResources follows the runtime, because a quota on limits refuses a pod unless every
// container has one.
func loaderResources(runtime corev1.ResourceRequirements) corev1.ResourceRequirements {
	own := corev1.ResourceRequirements{Requests: corev1.ResourceList{}, Limits: corev1.ResourceList{}}
	add := func(name corev1.ResourceName, request, limit string) {
		own.Requests[name] = apiresource.MustParse(request)
		if _, ok := runtime.Limits[name]; ok {
			own.Limits[name] = apiresource.MustParse(limit)
		}
	}
	add(corev1.ResourceCPU, "10m", "500m")
	add(corev1.ResourceMemory, "16Mi", "128Mi")
	return own
}

// keepGuaranteed is not part of WithLoader, whose output is fingerprinted. It leaves alone resources
// that the host has changed, and a pod whose class comes from resources of its own.
func keepGuaranteed(spec *corev1.PodSpec, sidecar *corev1.Container) {
	if spec.Resources != nil || !equality.Semantic.DeepEqual(sidecar.Resources, loaderResources(sidecar.Resources)) {
		return
	}
	for _, c := range slices.Concat(spec.InitContainers, spec.Containers) {
		for _, name := range []corev1.ResourceName{corev1.ResourceCPU, corev1.ResourceMemory} {
			limit := c.Resources.Limits[name]
			request, set := c.Resources.Requests[name] // or else it is the limit
			if c.Name != loaderName && (limit.IsZero() || set && !request.Equal(limit)) {
				return
			}
		}
	}
	runtime := spec.Containers[0].Resources
	limits := loaderResources(runtime).Limits
	if cpu := runtime.Limits.Cpu(); cpu.Cmp(*limits.Cpu()) < 0 {
		limits[corev1.ResourceCPU] = *cpu
	}
	sidecar.Resources = corev1.ResourceRequirements{Requests: limits, Limits: limits}
}

func findLoader(spec *corev1.PodSpec) *corev1.Container {
	for i := range spec.Containers {
		if spec.Containers[i].Name == loaderName {
			return &spec.Containers[i]
		}
	}
	return nil
}

func loaderPort(sidecar *corev1.Container) int32 {
	for _, p := range sidecar.Ports {
		if p.Name == loaderName {
			return p.ContainerPort
		}
	}
	return 0
}

func isToken(v corev1.EnvVar) bool { return v.Name == tokenEnv }
