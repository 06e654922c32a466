package kube

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"net/http"
	"path"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/poolmgr/poolmgr/backend"
)

func mountingPod(name, owner string) *corev1.Pod {
	projected := func(name string) *corev1.ProjectedVolumeSource {
		source := corev1.LocalObjectReference{Name: name}
		return &corev1.ProjectedVolumeSource{Sources: []corev1.VolumeProjection{
			{Secret: &corev1.SecretProjection{LocalObjectReference: source}}, {ConfigMap: &corev1.ConfigMapProjection{LocalObjectReference: source}},
		}}
	}
	return &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: name, UID: types.UID(name), Labels: scopeLabels("s", owner), Annotations: map[string]string{}},
		Spec: corev1.PodSpec{NodeName: "node", Volumes: []corev1.Volume{
			{VolumeSource: corev1.VolumeSource{Secret: &corev1.SecretVolumeSource{SecretName: "a"}}},
			{VolumeSource: corev1.VolumeSource{Secret: &corev1.SecretVolumeSource{SecretName: "optional", Optional: new(true)}}},
			{VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: "b"}}},
			{VolumeSource: corev1.VolumeSource{Projected: projected("a")}},
			{Name: "kube-api-access-x", VolumeSource: corev1.VolumeSource{Projected: projected("token")}},
		}},
	}
}

func TestAPodSpeaksOfItsMountsOnlyWhileItHasANodeAndNoAddress(t *testing.T) {
	for _, c := range []struct {
		node, ip, cause string
		phase           backend.Phase
		reason          string
	}{
		{"", "", "", backend.Pending, ""},
		{"node", "", "", backend.Pending, "it may be waiting for a mount: Secret a, ConfigMap a, PersistentVolumeClaim b"},
		{"node", "", "no Secret", backend.Blocked, "no Secret"},
		{"node", "10.0.0.1", "no Secret", backend.Pending, ""},
	} {
		pod := mountingPod("pod", "own")
		pod.Spec.NodeName, pod.Status.PodIP, pod.Annotations[keyMount] = c.node, c.ip, c.cause
		if got := statusOf(pod); got.Phase != c.phase || got.Reason != c.reason {
			t.Errorf("%+v: the pod is %v (%q)", c, got.Phase, got.Reason)
		}
	}
}

type transport func(*http.Request) (*http.Response, error)

func (f transport) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }

func TestEventsAreReadOnlyWhileAnOwnPodIsLateAndOnlyAMissingSourceIsWritten(t *testing.T) {
	const missing = `secret "a" not found`
	events := corev1.EventList{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "EventList"}}
	for pod, message := range map[string]string{
		"missing": missing, "peers": missing,
		"slow": "failed to sync secret cache: timed out waiting for the condition",
		"csi":  "driver name disk not found in the list of registered CSI drivers",
	} {
		events.Items = append(events.Items, corev1.Event{
			InvolvedObject: corev1.ObjectReference{Name: pod, UID: types.UID(pod)}, Reason: "FailedMount", Message: message,
		})
	}
	for code, want := range map[int]string{
		http.StatusOK:        "12s:events 12s:missing 14s:events",
		http.StatusForbidden: "12s:events 1m12s:events",
	} {
		synctest.Test(t, func(t *testing.T) {
			var got []string
			began := time.Now()
			clients, err := newClients(&rest.Config{Host: "127.0.0.1", Transport: transport(func(r *http.Request) (*http.Response, error) {
				got = append(got, time.Since(began).String()+":"+path.Base(r.URL.Path))
				body, err := json.Marshal(events)
				return &http.Response{StatusCode: code, Header: http.Header{"Content-Type": {"application/json"}}, Body: io.NopCloser(bytes.NewReader(body))}, err
			})}, "default")
			if err != nil {
				t.Fatal(err)
			}
			k := &mountKeeper{cluster: &cluster{clients: clients}, wake: make(chan struct{}, 1), waiting: map[string]mountWait{}}
			k.hints.madeLease(&coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: leaseName("s", "own"), UID: "uid"}})
			ctx, stop := context.WithCancel(t.Context())
			var running sync.WaitGroup
			running.Go(func() { k.run(ctx) })

			k.saw(mountingPod("peers", "peer"))
			quick := mountingPod("quick", "own")
			k.saw(quick)
			time.Sleep(time.Second)
			quick.Status.PodIP = "10.0.0.1"
			k.saw(quick)
			time.Sleep(9 * time.Second)
			late := []*corev1.Pod{mountingPod("missing", "own"), mountingPod("slow", "own"), mountingPod("csi", "own")}
			for _, pod := range late {
				k.saw(pod)
			}
			time.Sleep(3 * time.Second)
			late[0].Annotations[keyMount] = "FailedMount: " + missing
			k.saw(late[0])
			time.Sleep(map[int]time.Duration{http.StatusOK: 2 * time.Second, http.StatusForbidden: time.Minute}[code])
			for _, pod := range late {
				k.forget(pod.Name)
			}
			time.Sleep(time.Hour)
			stop()
			running.Wait()
			if diff := cmp.Diff(strings.Fields(want), got); diff != "" {
				t.Errorf("with answers of %d, the requests (-want +got):\n%s", code, diff)
			}
		})
	}
}
