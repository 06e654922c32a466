package kube

import (
	"bufio"
	"cmp"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/poolmgr/poolmgr/backend"
)

// An eviction sends SIGTERM as soon as a container's preStop hook returns. The hook asks the
// sidecar, which does not answer while an instance holds the pod.
const (
	drainPath = "/v1/drain"
	holdPath  = "/v1/hold"
	holdPause = 200 * time.Millisecond
	// stopSeconds is the grace of a pod that has no request left to finish.
	stopSeconds = 5
)

// deleteGrace returns the seconds that DeletePod asks for, or nil to leave them to the pod. A kubelet
// that has begun to stop a pod keeps to the first grace that it saw, which a runtime that ignores
// SIGTERM uses up. So after an eviction only zero has an effect: the pod leaves the API at once,
// and the kubelet goes on stopping it.
func deleteGrace(pod *corev1.Pod) *int64 {
	grace, err := strconv.ParseInt(pod.Annotations[keyDeleteGrace], 10, 32)
	if err != nil {
		return nil
	}
	if given := pod.DeletionGracePeriodSeconds; given != nil && *given > grace {
		grace = 0
	}
	return &grace
}

// setGrace gives an evicted pod the time for its longest request, and notes that DeletePod may
// ask for less. It leaves a template's own grace alone.
func setGrace(pod *corev1.Pod, longest time.Duration) {
	if pod.Spec.TerminationGracePeriodSeconds != nil {
		return
	}
	seconds := int64(longest / time.Second)
	if longest%time.Second > 0 {
		seconds++
	}
	pod.Spec.TerminationGracePeriodSeconds = new(seconds + stopSeconds)
	pod.Annotations[keyDeleteGrace] = strconv.Itoa(stopSeconds)
}

// addDrainHook leaves a container's own hook alone. The port is a number, because a name is looked
// up in the hook's own container.
func addDrainHook(c *corev1.Container, port int32, token string) {
	c.Lifecycle = cmp.Or(c.Lifecycle, &corev1.Lifecycle{})
	c.Lifecycle.PreStop = cmp.Or(c.Lifecycle.PreStop, &corev1.LifecycleHandler{HTTPGet: &corev1.HTTPGetAction{
		Port:        intstr.FromInt32(port),
		Path:        drainPath,
		HTTPHeaders: []corev1.HTTPHeader{{Name: "Authorization", Value: "Bearer " + token}},
	}})
}

// Hold keeps a request to the sidecar open, and makes it again whenever its connection fails.
func (c *cluster) Hold(ctx context.Context, pod backend.Pod) error {
	if pod.LoaderAddress == "" {
		return nil
	}
	req, err := http.NewRequest(http.MethodPost, "http://"+pod.LoaderAddress+holdPath, nil)
	if err != nil {
		return fmt.Errorf("kube: hold pod %s: %w", pod.Name, err)
	}
	req.Header.Set("Authorization", "Bearer "+pod.Token)
	for ; ctx.Err() == nil; sleep(ctx, holdPause) {
		if code := holdOnce(ctx, req); code != 0 && code != http.StatusOK {
			return fmt.Errorf("kube: hold pod %s: its sidecar answered %d; update the sidecar's image, or evictions will cut requests", pod.Name, code)
		}
	}
	return ctx.Err()
}

// holdOnce returns the answer's status when the hold ends, or 0 if there was no answer. On a bare
// connection the token meets no HTTP proxy and follows no redirect.
func holdOnce(ctx context.Context, req *http.Request) int {
	conn, err := (&net.Dialer{Timeout: connectTimeout}).DialContext(ctx, "tcp", req.URL.Host)
	if err != nil {
		return 0
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	if req.Write(conn) != nil {
		return 0
	}
	resp, err := http.ReadResponse(bufio.NewReader(conn), req)
	if err != nil {
		return 0
	}
	if resp.StatusCode == http.StatusOK {
		_, _ = io.Copy(io.Discard, resp.Body)
	}
	return resp.StatusCode
}
