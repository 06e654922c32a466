package kube

import (
	"context"
	"fmt"
	"strings"

	"golang.org/x/sync/errgroup"
	authorizationv1 "k8s.io/api/authorization/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/poolmgr/poolmgr/backend"
)

// checkPermissions names all that is missing now, rather than one verb at the first cold start.
func (c *cluster) checkPermissions(ctx context.Context) error {
	if c.permitted.Load() {
		return nil
	}
	type need struct {
		verb    string
		on      resource
		allowed bool
	}
	var needs []need
	for _, on := range []resource{c.pods, c.leases} {
		for _, verb := range []string{"create", "get", "list", "watch", "patch", "delete"} {
			needs = append(needs, need{verb: verb, on: on})
		}
	}
	if c.services {
		needs = append(needs, need{verb: "create", on: c.podServices}, need{verb: "get", on: c.podServices})
	}
	group, ctx := errgroup.WithContext(ctx)
	for i, n := range needs {
		group.Go(func() error {
			var question, answer authorizationv1.SelfSubjectAccessReview
			question.Spec.ResourceAttributes = &authorizationv1.ResourceAttributes{
				Namespace: c.namespace, Verb: n.verb, Group: n.on.Group, Resource: n.on.Resource,
			}
			err := c.reviews.create(ctx, &question, &answer)
			needs[i].allowed = answer.Status.Allowed
			return err
		})
	}
	if err := group.Wait(); apierrors.IsForbidden(err) {
		return nil // this cluster does not let its users ask, so the calls themselves will tell
	} else if err != nil {
		return err
	}
	var missing []string
	for _, n := range needs {
		if !n.allowed {
			missing = append(missing, n.verb+" "+n.on.String())
		}
	}
	if len(missing) > 0 {
		return fmt.Errorf("%w: the host's role must also allow: %s", backend.ErrRefused, strings.Join(missing, ", "))
	}
	c.permitted.Store(true)
	return nil
}
