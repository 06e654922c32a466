package kube

import (
	"context"
	"errors"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/poolmgr/poolmgr/backend"
)

// CreatePod leaves the pod's Service to Watch, so that a crash between the two loses nothing.
func (c *cluster) CreatePod(ctx context.Context, req backend.CreateRequest) error {
	t, err := checkTemplate(req.Template)
	if err != nil {
		return fmt.Errorf("%w: %w", backend.ErrRefused, err)
	}
	pod := c.newPod(t, req)
	if pod.OwnerReferences, err = c.ownedBy(ctx, req.Scope, req.Record.Owner); err != nil {
		return failure("create pod", req.Name, err)
	}
	err = refusal(c.pods.create(ctx, pod, new(corev1.Pod)))
	// A full quota answers before the name is looked at, so a refusal too may be for a repeat.
	if taken := apierrors.IsAlreadyExists(err); taken || errors.Is(err, backend.ErrRefused) {
		switch _, getErr := getPod(ctx, c.pods, req.Scope, req.Name); {
		case getErr == nil:
			return nil
		case taken && errors.Is(getErr, backend.ErrNotFound):
			err = fmt.Errorf("%w: the name is taken outside scope %s", backend.ErrRefused, req.Scope)
		}
	}
	return failure("create pod", req.Name, err)
}

func (c *cluster) UpdatePod(ctx context.Context, req backend.UpdateRequest) (backend.Status, error) {
	return c.update(ctx, req, nil)
}

// update writes the record, and more in the same patch.
func (c *cluster) update(ctx context.Context, req backend.UpdateRequest, more patch) (backend.Status, error) {
	pod, err := c.updatePod(ctx, req, more)
	if err != nil {
		return backend.Status{}, failure("update pod", req.Name, err)
	}
	c.hints.sawPod(pod, false)
	return statusOf(pod), nil
}

func (c *cluster) updatePod(ctx context.Context, req backend.UpdateRequest, more patch) (*corev1.Pod, error) {
	p, err := c.recordPatch(ctx, req)
	// The second round is for a condition that came true between the patch and the read.
	for range 2 {
		if p != nil {
			pod := new(corev1.Pod)
			if err = c.claims.patch(ctx, req.Name, append(p, more...), pod); !apierrors.IsInvalid(err) {
				return pod, err
			}
		}
		switch pod, getErr := getPod(ctx, c.claims, req.Scope, req.Name); {
		case getErr != nil:
			return nil, getErr
		case decodeRecord(pod) == req.Record:
			return pod, nil
		case !req.If.Holds(decodeRecord(pod)):
			return nil, conflict(hintOf(pod))
		}
	}
	return nil, err
}

// recordPatch returns a patch that tests the request's condition and writes its record.
func (c *cluster) recordPatch(ctx context.Context, req backend.UpdateRequest) (patch, error) {
	var p patch
	p.testScope(req.Scope)
	p.test(labelPath(keyPod), req.Name)
	p.test(labelPath(keyInstance), req.If.Owner)
	if req.If.State != "" {
		p.test(labelPath(keyState), req.If.State)
	}
	labels, annotations := encodeRecord(req.Record)
	for key, value := range labels {
		p.set(labelPath(key), value)
	}
	for key, value := range annotations {
		p.set(annotationPath(key), value)
	}
	// This is how field ownership is cleared. Nobody applies to these pods, and working out who
	// owns what is much of the API server's time for this write and for every later one.
	p.set("/metadata/managedFields", []struct{}{{}})
	if req.Record.Function != "" && req.Record.State != backend.StateReserved && !c.noProtections {
		for _, protection := range protections {
			p.copy(annotationPath(protection.key), annotationPath(protection.pending))
		}
	}
	if req.Record.Owner != req.If.Owner {
		owners, err := c.ownedBy(ctx, req.Scope, req.Record.Owner)
		if err != nil {
			return nil, err
		}
		p.set("/metadata/ownerReferences", owners)
	}
	return p, nil
}

// DeletePod has no way to send a condition on labels. It names a resource version at which the
// condition held instead, and reads the pod only if that is out of date.
func (c *cluster) DeletePod(ctx context.Context, req backend.DeleteRequest) error {
	hint := c.hints.pod(req.Name)
	var err error
	for range 10 {
		if !hint.meets(req) {
			pod, err := getPod(ctx, c.pods, req.Scope, req.Name)
			if err != nil {
				return failure("delete pod", req.Name, err)
			}
			if hint = hintOf(pod); !hint.meets(req) {
				return failure("delete pod", req.Name, conflict(hint))
			}
		}
		err = c.pods.delete(ctx, req.Name, metav1.Preconditions{ResourceVersion: new(hint.version)}, hint.grace)
		if !apierrors.IsConflict(err) {
			break
		}
		hint = podHint{}
	}
	return failure("delete pod", req.Name, err)
}

// owns reports whether the pod's owner made its heartbeat through this backend.
func (c *cluster) owns(pod *corev1.Pod) bool {
	return c.hints.lease(leaseName(pod.Labels[keyScope], pod.Labels[keyInstance])) != ""
}

func conflict(is podHint) error {
	return fmt.Errorf("%w: it is %s and belongs to %s", backend.ErrConflict, is.state, is.owner)
}

// getPod reads from the store. A pod outside the scope is not found.
func getPod(ctx context.Context, pods resource, scope, name string) (*corev1.Pod, error) {
	pod := new(corev1.Pod)
	err := pods.get(ctx, name, pod)
	if notFound(err) || err == nil && !podInScope(pod, scope) {
		err = backend.ErrNotFound
	}
	return pod, err
}
