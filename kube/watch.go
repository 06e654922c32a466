package kube

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"

	"golang.org/x/sync/errgroup"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/poolmgr/poolmgr/backend"
)

// Watch follows the scope's pods and its heartbeats until either breaks.
func (c *cluster) Watch(ctx context.Context, scope string, w backend.Watcher) error {
	if w.Pod == nil || w.PodGone == nil || w.Heartbeat == nil || w.HeartbeatGone == nil || w.Synced == nil {
		return fmt.Errorf("kube: watch: %w: every function of the Watcher must be set", backend.ErrRefused)
	}
	defer c.closeIdle()
	defer c.hints.forgetPods(scope)
	group, groupCtx := errgroup.WithContext(ctx)
	services := serviceKeeper{cluster: c, jobs: map[string]*serviceJob{}}
	defer services.running.Wait()
	mounts := &mountKeeper{cluster: c, wake: make(chan struct{}, 1), waiting: map[string]mountWait{}}
	group.Go(func() error { mounts.run(groupCtx); return nil })

	var started atomic.Int32
	synced := func() {
		if started.Add(1) == 2 {
			w.Synced()
		}
	}
	pods := follower[*corev1.Pod]{
		resource: c.pods, selector: scopeSelector(scope), synced: synced,
		saw: func(pod *corev1.Pod) bool {
			if !podInScope(pod, scope) {
				return false
			}
			c.hints.sawPod(pod, true)
			services.saw(groupCtx, pod)
			mounts.saw(pod)
			w.Pod(statusOf(pod))
			return true
		},
		gone: func(name string) {
			c.hints.forgetPod(name)
			services.stop(name)
			mounts.forget(name)
			w.PodGone(name)
		},
	}
	heartbeats := follower[*coordinationv1.Lease]{
		resource: c.leases, selector: scopeSelector(scope), synced: synced,
		saw: func(lease *coordinationv1.Lease) bool {
			h, ok := decodeHeartbeat(lease, scope)
			if ok {
				w.Heartbeat(h)
			}
			return ok
		},
		gone: func(name string) {
			c.hints.forgetLease(name)
			w.HeartbeatGone(strings.TrimPrefix(name, leaseName(scope, "")))
		},
	}
	broke := func(what string, err error) error {
		return fmt.Errorf("kube: watch %s in namespace %s: %w", what, c.namespace, refusal(err))
	}
	group.Go(func() error { return broke("pods", pods.run(groupCtx)) })
	group.Go(func() error { return broke("leases", heartbeats.run(groupCtx)) })
	err := group.Wait()
	if ctx.Err() != nil {
		return fmt.Errorf("kube: watch: %w", ctx.Err())
	}
	return err
}
