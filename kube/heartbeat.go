package kube

import (
	"context"
	"errors"
	"fmt"
	"strconv"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/poolmgr/poolmgr/backend"
)

func (c *cluster) CreateHeartbeat(ctx context.Context, h backend.Heartbeat) error {
	if err := c.checkPermissions(ctx); err != nil {
		return fmt.Errorf("kube: check permissions in namespace %s: %w", c.namespace, refusal(err))
	}
	lease := new(coordinationv1.Lease)
	err := refusal(c.leases.create(ctx, encodeHeartbeat(h), lease))
	if apierrors.IsAlreadyExists(err) {
		if lease, _, err = c.getHeartbeat(ctx, h); errors.Is(err, backend.ErrNotFound) {
			err = fmt.Errorf("%w: the name is taken by a Lease that is not a heartbeat", backend.ErrRefused)
		}
	}
	if err == nil {
		c.hints.madeLease(lease)
	}
	return failure("create heartbeat", h.Instance, err)
}

func (c *cluster) RenewHeartbeat(ctx context.Context, h backend.Heartbeat) error {
	want := encodeHeartbeat(h)
	var p patch
	p.testScope(h.Scope)
	p.test(labelPath(keyDead), "false")
	p.set(labelPath(keyDead), want.Labels[keyDead])
	for key, value := range want.Annotations {
		p.set(annotationPath(key), value)
	}
	p.set("/spec/renewTime", want.Spec.RenewTime)
	err := c.leases.patch(ctx, want.Name, p, new(coordinationv1.Lease))
	if apierrors.IsInvalid(err) {
		switch _, stored, getErr := c.getHeartbeat(ctx, h); {
		case getErr != nil:
			err = getErr
		case stored.Dead:
			err = fmt.Errorf("%w: it is marked dead", backend.ErrConflict)
		}
	}
	return failure("renew heartbeat", h.Instance, err)
}

func (c *cluster) MarkDead(ctx context.Context, h backend.Heartbeat) error {
	var p patch
	p.testScope(h.Scope)
	p.test(annotationPath(keyBeat), strconv.FormatInt(h.Beat, 10))
	p.set(labelPath(keyDead), "true")
	err := c.leases.patch(ctx, leaseName(h.Scope, h.Instance), p, new(coordinationv1.Lease))
	if apierrors.IsInvalid(err) {
		switch _, stored, getErr := c.getHeartbeat(ctx, h); {
		case getErr != nil || stored.Dead:
			err = getErr
		case stored.Beat != h.Beat:
			err = fmt.Errorf("%w: it has been renewed", backend.ErrConflict)
		}
	}
	return failure("mark dead the heartbeat", h.Instance, err)
}

// DeleteHeartbeat looks for pods first, because Kubernetes deletes what a deleted Lease owns.
func (c *cluster) DeleteHeartbeat(ctx context.Context, h backend.Heartbeat) error {
	defer c.closeIdle() // this is an instance's last call
	lease, _, err := c.getHeartbeat(ctx, h)
	if err == nil {
		selector := scopeSelector(h.Scope) + "," + keyInstance + "=" + h.Instance
		listing, found := context.WithCancelCause(ctx)
		defer found(nil)
		_, err = list(listing, c.pods, selector, "", func(pod *corev1.Pod) {
			if podInScope(pod, h.Scope) && pod.DeletionTimestamp == nil {
				found(fmt.Errorf("%w: it still owns pod %s", backend.ErrConflict, pod.Name))
			}
		}, func() {})
		if cause := context.Cause(listing); errors.Is(cause, backend.ErrConflict) {
			err = cause
		}
	}
	if err == nil {
		err = c.leases.delete(ctx, lease.Name, metav1.Preconditions{UID: &lease.UID}, nil)
	}
	if err = failure("delete heartbeat", h.Instance, err); err == nil || errors.Is(err, backend.ErrNotFound) {
		c.hints.forgetLease(leaseName(h.Scope, h.Instance))
	}
	return err
}

// getHeartbeat reads from the store. A Lease that is not a heartbeat of the scope is not found.
func (c *cluster) getHeartbeat(ctx context.Context, h backend.Heartbeat) (*coordinationv1.Lease, backend.Heartbeat, error) {
	lease := new(coordinationv1.Lease)
	err := c.leases.get(ctx, leaseName(h.Scope, h.Instance), lease)
	stored, ok := decodeHeartbeat(lease, h.Scope)
	if notFound(err) || err == nil && !ok {
		err = backend.ErrNotFound
	}
	return lease, stored, err
}

// ownedBy makes the instance's heartbeat a pod's controller, without which kubectl drain
// would need --force.
func (c *cluster) ownedBy(ctx context.Context, scope, instance string) ([]metav1.OwnerReference, error) {
	name := leaseName(scope, instance)
	uid := c.hints.lease(name)
	if uid == "" {
		lease, _, err := c.getHeartbeat(ctx, backend.Heartbeat{Scope: scope, Instance: instance})
		if errors.Is(err, backend.ErrNotFound) {
			return nil, fmt.Errorf("%w: instance %s has no heartbeat", backend.ErrRefused, instance)
		} else if err != nil {
			return nil, err
		}
		uid = lease.UID
	}
	return []metav1.OwnerReference{{
		APIVersion: coordinationv1.SchemeGroupVersion.String(), Kind: "Lease", Name: name, UID: uid, Controller: new(true),
	}}, nil
}
