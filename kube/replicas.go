package kube

import (
	"context"
	"fmt"
	"net/http"
	"strconv"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/poolmgr/poolmgr/backend"
)

var _ backend.Replicated = (*cluster)(nil)

func (c *cluster) ReadTable(ctx context.Context, scope string) (backend.Table, error) {
	t, err := c.getTable(ctx, scope)
	return t, failure("read the table of scope", scope, err)
}

// getTable reads from the store.
func (c *cluster) getTable(ctx context.Context, scope string) (backend.Table, error) {
	lease := new(coordinationv1.Lease)
	if err := c.leases.get(ctx, tableName(scope), lease); notFound(err) {
		return backend.Table{Scope: scope}, nil
	} else if err != nil {
		return backend.Table{}, err
	}
	t, ok := decodeTable(lease, scope)
	if !ok {
		// To say that there is none would have the caller try to create it for ever.
		return backend.Table{}, fmt.Errorf("%w: the name %s is taken by a Lease that is not a table", backend.ErrRefused, lease.Name)
	}
	return t, nil
}

// ReplaceTable never lets client-go repeat a write. If the first try had landed, the second would
// be turned down, and ErrConflict would wrongly promise that nothing was changed.
func (c *cluster) ReplaceTable(ctx context.Context, t backend.Table) error {
	var err error
	switch {
	case t.Revision < 1:
		err = fmt.Errorf("%w: revisions start at 1", backend.ErrConflict)
	case t.Revision == 1:
		err = c.createTable(ctx, t)
	default:
		err = c.patchTable(ctx, t)
	}
	return failure("replace the table of scope", t.Scope, err)
}

func (c *cluster) createTable(ctx context.Context, t backend.Table) error {
	err := c.leases.request(http.MethodPost).Body(encodeTable(t)).MaxRetries(0).Do(quiet(ctx)).Error()
	if apierrors.IsAlreadyExists(err) {
		return fmt.Errorf("%w: it exists already", backend.ErrConflict)
	}
	return refusal(err) // what is not found here is the namespace
}

func (c *cluster) patchTable(ctx context.Context, t backend.Table) error {
	var p patch
	p.test(labelPath(keyScope), t.Scope)
	p.test(labelPath(keyTable), format)
	p.test(annotationPath(keyRevision), strconv.FormatInt(t.Revision-1, 10))
	for key, value := range encodeTable(t).Annotations {
		p.set(annotationPath(key), value)
	}
	request, err := c.leases.patchRequest(tableName(t.Scope), p)
	if err != nil {
		return err
	}
	switch err = request.MaxRetries(0).Do(quiet(ctx)).Error(); {
	case notFound(err):
		return fmt.Errorf("%w: there is none", backend.ErrConflict)
	case apierrors.IsInvalid(err): // a failed test, or an admission rule
		stored, getErr := c.getTable(ctx, t.Scope)
		if getErr != nil {
			return getErr
		}
		if stored.Revision != t.Revision-1 {
			return fmt.Errorf("%w: it is at revision %d", backend.ErrConflict, stored.Revision)
		}
	}
	return err
}

// WatchTable says nothing of a table that someone deletes, and reports the next one that is made.
func (c *cluster) WatchTable(ctx context.Context, scope string, seen func(backend.Table)) error {
	if seen == nil {
		return fmt.Errorf("kube: watch the table: %w: the function must be set", backend.ErrRefused)
	}
	defer c.closeIdle()
	err := follower[*coordinationv1.Lease]{
		resource: c.leases, selector: tableSelector(scope), gone: func(string) {}, synced: func() {},
		saw: func(lease *coordinationv1.Lease) bool {
			t, ok := decodeTable(lease, scope)
			if ok {
				seen(t)
			}
			return ok
		},
	}.run(ctx)
	if ctx.Err() != nil {
		err = ctx.Err()
	}
	return fmt.Errorf("kube: watch the table in namespace %s: %w", c.namespace, refusal(err))
}

// List reads the heartbeats last, so a listed pod's owner is missing only if it has been deleted.
// Calls wait for it while a shard moves, so like a claim it does not queue behind creates.
func (c *cluster) List(ctx context.Context, scope string) ([]backend.Status, []backend.Heartbeat, error) {
	pods, err := listAll(ctx, c.claims, scopeSelector(scope), func(pod *corev1.Pod) (backend.Status, bool) {
		if !podInScope(pod, scope) {
			return backend.Status{}, false
		}
		return statusOf(pod), true
	})
	if err != nil {
		return nil, nil, err
	}
	heartbeats, err := listAll(ctx, c.leases, scopeSelector(scope), func(lease *coordinationv1.Lease) (backend.Heartbeat, bool) {
		return decodeHeartbeat(lease, scope)
	})
	if err != nil {
		return nil, nil, err
	}
	return pods, heartbeats, nil
}

// listAll returns all of one snapshot, or nothing.
func listAll[O metav1.Object, T any](ctx context.Context, r resource, selector string, decode func(O) (T, bool)) ([]T, error) {
	var all []T
	_, err := list(ctx, r, selector, "", func(object O) {
		if value, ok := decode(object); ok {
			all = append(all, value)
		}
	}, func() { all = nil })
	if err != nil {
		return nil, fmt.Errorf("kube: list %s in namespace %s: %w", r.Resource, r.namespace, refusal(err))
	}
	return all, nil
}
