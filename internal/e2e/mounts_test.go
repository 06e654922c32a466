//go:build unix

package e2e_test

import (
	"context"
	"net/http"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/rest"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/e2e"
	"github.com/poolmgr/poolmgr/kube"
)

var absentSecret = corev1.VolumeSource{Secret: &corev1.SecretVolumeSource{SecretName: "absent"}}

func mounting(sources ...corev1.VolumeSource) kube.Template {
	template := tiny()
	spec := &template.Pod.Spec
	for _, source := range sources {
		name := unique("volume")
		spec.Volumes = append(spec.Volumes, corev1.Volume{Name: name, VolumeSource: source})
		spec.Containers[0].VolumeMounts = append(spec.Containers[0].VolumeMounts, corev1.VolumeMount{Name: name, MountPath: "/" + name})
	}
	return template
}

func TestCallersHearWhichSecretIsMissingUntilItIsMade(t *testing.T) {
	ns := parallel(t)
	h := newHost(t, poolmgr.Config{Backend: newBackend(t, ns, false), Environments: pool(mounting(absentSecret), 1)})
	wantCannotStart(t, h, `secret "absent" not found`)
	ns.Kubectl("create", "secret", "generic", "absent")
	waitWarm(t, h, 1)
	h.call("f")
}

func TestAMissingKeyOrProjectedSourceBlocksAPodAndASlowMountDoesNot(t *testing.T) {
	ns := parallel(t)
	b := newBackend(t, ns, false)
	in, v := newInstance(t, b), watch(t, b)
	ns.Kubectl("create", "configmap", "empty")
	configMap := func(items ...corev1.KeyToPath) corev1.VolumeSource {
		return corev1.VolumeSource{ConfigMap: &corev1.ConfigMapVolumeSource{LocalObjectReference: corev1.LocalObjectReference{Name: "empty"}, Items: items}}
	}
	slow := in.create(mounting(configMap(), corev1.VolumeSource{HostPath: &corev1.HostPathVolumeSource{Path: "/" + ns.Name, Type: new(corev1.HostPathDirectory)}}))
	e2e.Wait(t, "the slow pod's event", func() bool {
		var events corev1.EventList
		must(t, ns.Do(http.MethodGet, "events?fieldSelector=reason=FailedMount", nil, &events))
		return len(events.Items) > 0
	})
	v.await(in.create(mounting(configMap(corev1.KeyToPath{Key: "key", Path: "key"}))), backend.Blocked, "non-existent config key: key")
	v.await(in.create(mounting(corev1.VolumeSource{Projected: &corev1.ProjectedVolumeSource{Sources: []corev1.VolumeProjection{
		{ConfigMap: &corev1.ConfigMapProjection{LocalObjectReference: corev1.LocalObjectReference{Name: "absent"}}},
	}}})), backend.Blocked, `configmap "absent" not found`)
	v.await(slow, backend.Pending, "ConfigMap empty")
}

func TestWithTheFirstReleasesRoleATimeoutNamesThePodsMounts(t *testing.T) {
	ns := parallel(t)
	ns.Kubectl("create", "role", "host", "--verb", "create,get,list,watch,patch,delete", "--resource", "pods,leases")
	ns.Kubectl("create", "rolebinding", "host", "--role", "host", "--serviceaccount", ns.Name+":default")
	config := rest.AnonymousClientConfig(ns.REST)
	config.BearerToken = strings.TrimSpace(ns.Kubectl("create", "token", "default"))
	b, err := kube.New(kube.Config{REST: config, Namespace: ns.Name})
	must(t, err)
	e2e.Wait(t, "the role to be in force", func() bool {
		_, err := b.(backend.Replicated).ReadTable(patient(t), "default")
		return err == nil
	})
	h := newHost(t, poolmgr.Config{Backend: b, Environments: pool(mounting(absentSecret), 1)})
	e2e.Wait(t, "the events to be refused", func() bool { return tally(ns.Requests())["list events"] > 0 })
	ctx, cancel := context.WithTimeout(t.Context(), time.Second)
	defer cancel()
	if _, err := h.Acquire(ctx, function("f")); err == nil || !strings.Contains(err.Error(), "may be waiting for a mount: Secret absent") {
		t.Errorf("got %v, want an error that names the mount", err)
	}
	if problem := h.Stats().BackendError; problem != "" {
		t.Errorf("the Manager reports %q", problem)
	}
}
