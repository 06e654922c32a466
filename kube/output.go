package kube

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/poolmgr/poolmgr/backend"
)

// startPause is how often a follower asks whether the runtime has started. Until then there is no log.
const startPause = 500 * time.Millisecond

var _ backend.OutputReader = (*cluster)(nil)

// ReadOutput reads the pod first, since a request for a log can name no scope.
func (c *cluster) ReadOutput(ctx context.Context, req backend.OutputRequest) (io.ReadCloser, error) {
	ctx, cancel := context.WithCancel(ctx)
	r := &logReader{c: c, req: req, ctx: ctx, cancel: cancel}
	if err := r.open(); err != nil {
		cancel()
		return nil, err
	}
	return r, nil
}

type logReader struct {
	c      *cluster
	req    backend.OutputRequest
	ctx    context.Context
	cancel context.CancelFunc

	mu  sync.Mutex    // guards log; cancel ends a Read that holds it
	log io.ReadCloser // nil while a follower waits for the runtime to start
}

func (r *logReader) open() error {
	const what = "read the output of pod"
	pod, err := getPod(r.ctx, r.c.pods, r.req.Scope, r.req.Name)
	if err != nil {
		return failure(what, r.req.Name, err)
	}
	runtime := pod.Spec.Containers[0].Name
	if !slices.ContainsFunc(pod.Status.ContainerStatuses, func(c corev1.ContainerStatus) bool { return c.Name == runtime && c.ContainerID != "" }) {
		if phase, _ := phaseOf(pod); !r.req.Follow || phase >= backend.Failed {
			r.log = http.NoBody
		}
		r.req.Lines = 0 // all lines are yet to come
		return nil
	}
	request := r.c.pods.request(http.MethodGet).Name(pod.Name).SubResource("log").
		Param("container", runtime).Param("follow", strconv.FormatBool(r.req.Follow))
	if r.req.Lines > 0 {
		request.Param("tailLines", strconv.Itoa(r.req.Lines))
	}
	if r.log, err = request.MaxRetries(0).Stream(quiet(r.ctx)); apierrors.IsForbidden(err) {
		err = fmt.Errorf("the host needs the permission get pods/log in namespace %s: %w", r.c.namespace, err)
	}
	return failure(what, r.req.Name, err)
}

func (r *logReader) Read(p []byte) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for r.log == nil {
		if sleep(r.ctx, startPause); r.ctx.Err() != nil {
			return 0, r.ctx.Err()
		}
		if err := r.open(); errors.Is(err, backend.ErrNotFound) {
			r.log = http.NoBody
		} else if err != nil {
			return 0, err
		}
	}
	return r.log.Read(p)
}

func (r *logReader) Close() error {
	r.cancel()
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.log != nil {
		r.log.Close()
	}
	r.c.closeIdle()
	return nil
}
