package kube

import (
	"context"
	"errors"
	"math"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/poolmgr/poolmgr/backend"
)

func TestTheGraceCoversTheLongestRequestUnlessTheTemplateHasItsOwn(t *testing.T) {
	for _, c := range []struct {
		own             *int64
		longest         time.Duration
		evicted, delete int64 // -1 for none
	}{
		{nil, time.Minute, 65, 5},
		{nil, 1001 * time.Millisecond, 7, 5},
		{nil, math.MaxInt64, 9223372042, 5},
		{new(int64(0)), time.Minute, 0, -1},
		{new(int64(65)), time.Minute, 65, -1},
	} {
		template := plain()
		template.Pod.Spec.TerminationGracePeriodSeconds = c.own
		pod := new(cluster).newPod(template, backend.CreateRequest{MaxFunctionTimeout: c.longest})
		deleted := int64(-1)
		if grace := hintOf(pod).grace; grace != nil {
			deleted = *grace
		}
		if evicted := *pod.Spec.TerminationGracePeriodSeconds; evicted != c.evicted || deleted != c.delete {
			t.Errorf("%+v: the pod has %d s, and a delete asks for %d", c, evicted, deleted)
		}
	}
}

func TestTheRuntimeAndTheSidecarGetTheHookUnlessTheyHaveTheirOwn(t *testing.T) {
	own := &corev1.LifecycleHandler{Sleep: &corev1.SleepAction{Seconds: 1}}
	for _, given := range []corev1.Lifecycle{{}, {PostStart: own}, {PreStop: own}} {
		template := WithLoader(changed(func(t *Template, c *corev1.Container) {
			t.Port, c.Lifecycle = 8889, &given
			t.Pod.Spec.Containers = append(t.Pod.Spec.Containers, corev1.Container{Name: "other"})
		}), "poolmgr-loader:1")
		containers := new(cluster).newPod(template, backend.CreateRequest{}).Spec.Containers
		hook := &corev1.LifecycleHandler{HTTPGet: &corev1.HTTPGetAction{
			Port: intstr.FromInt32(8890), Path: "/v1/drain",
			HTTPHeaders: []corev1.HTTPHeader{{Name: "Authorization", Value: "Bearer " + containers[2].Env[0].Value}},
		}}
		if given.PreStop == nil {
			given.PreStop = hook
		}
		got := []*corev1.Lifecycle{containers[0].Lifecycle, containers[1].Lifecycle, containers[2].Lifecycle}
		if diff := cmp.Diff([]*corev1.Lifecycle{&given, nil, {PreStop: hook}}, got); diff != "" {
			t.Errorf("(-want +got):\n%s", diff)
		}
	}
	if got := new(cluster).newPod(plain(), backend.CreateRequest{}).Spec.Containers[0].Lifecycle; got != nil {
		t.Errorf("with no sidecar, the runtime has %v", got)
	}
}

func podWithSidecar(t *testing.T, sidecar http.HandlerFunc) backend.Pod {
	server := httptest.NewServer(sidecar)
	t.Cleanup(server.Close)
	return backend.Pod{Name: "pod", LoaderAddress: server.Listener.Addr().String(), Token: "sesame"}
}

func TestAHoldOutlastsBrokenConnectionsAndEndsWithItsContext(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	steps, hungUp := make(chan int, 3), make(chan struct{})
	for i := range cap(steps) {
		steps <- i
	}
	pod := podWithSidecar(t, func(w http.ResponseWriter, r *http.Request) {
		if got := r.Method + " " + r.URL.Path + " " + r.Header.Get("Authorization"); got != "POST /v1/hold Bearer sesame" {
			t.Errorf("the request is %s", got)
		}
		step := <-steps
		if step > 0 {
			w.(http.Flusher).Flush()
		}
		if step < 2 {
			panic(http.ErrAbortHandler)
		}
		select {
		case <-r.Context().Done():
			t.Error("the caller hung up before its context ended")
		case <-time.After(holdPause):
		}
		cancel()
		<-r.Context().Done()
		close(hungUp)
	})
	if err := new(cluster).Hold(ctx, pod); !errors.Is(err, context.Canceled) {
		t.Fatalf("got %v, want the context's error", err)
	}
	<-hungUp
}

func TestAPodThatCannotBeHeldEndsTheHoldAtOnce(t *testing.T) {
	if err := new(cluster).Hold(t.Context(), backend.Pod{Name: "pod"}); err != nil {
		t.Errorf("with no sidecar, got %v", err)
	}
	err := new(cluster).Hold(t.Context(), podWithSidecar(t, http.NotFound))
	if err == nil || !strings.Contains(err.Error(), "404; update the sidecar's image") {
		t.Errorf("with an older sidecar, got %v", err)
	}
}
