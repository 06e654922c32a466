package kube

import (
	"context"

	"github.com/poolmgr/poolmgr/backend"
)

var _ backend.Labeler = (*cluster)(nil)

func (c *cluster) LabelPod(ctx context.Context, req backend.UpdateRequest, labels backend.Labels) (backend.Status, error) {
	var p patch
	for key, value := range labels.Own {
		p.set(labelPath(key), value)
	}
	if labels.Tenant != "" {
		p.set(labelPath(keyTenant), labelValue(labels.Tenant))
		p.set(annotationPath(keyTenant), labels.Tenant)
	}
	return c.update(ctx, req, p)
}
