package backendtest

import (
	"context"
	"io"

	"github.com/poolmgr/poolmgr/backend"
)

func (b *broken) LabelPod(ctx context.Context, req backend.UpdateRequest, labels backend.Labels) (backend.Status, error) {
	if b.label != nil {
		b.label(&req, &labels)
	}
	return b.Backend.LabelPod(ctx, req, labels)
}

func (b *broken) ReadOutput(ctx context.Context, req backend.OutputRequest) (io.ReadCloser, error) {
	if b.output != nil {
		b.output(&req)
	}
	return b.Backend.ReadOutput(ctx, req)
}

func changesCause(change func(*backend.Status)) func(*broken) {
	return func(b *broken) {
		b.watcher = func(w *backend.Watcher, real backend.Watcher) {
			w.Pod = func(s backend.Status) { change(&s); real.Pod(s) }
		}
	}
}

var extraDefects = []defect{
	{"labelling ignores the state", checkLabels, "LabelPod on condition of another state", func(b *broken) {
		b.label = func(req *backend.UpdateRequest, _ *backend.Labels) { req.If.State = "" }
	}},
	{"a tenant is cut short", checkLabels, "after LabelPod the labels are", func(b *broken) {
		b.label = func(_ *backend.UpdateRequest, l *backend.Labels) { l.Tenant = l.Tenant[:63] }
	}},
	{"output ignores Lines", checkOutput, "the last 2 lines", func(b *broken) {
		b.output = func(req *backend.OutputRequest) { req.Lines = 0 }
	}},
	{"output ignores Follow", checkOutput, "following what was printed", func(b *broken) {
		b.output = func(req *backend.OutputRequest) { req.Follow = false }
	}},
	{"output ignores the scope", checkOutput, "from another scope", func(b *broken) {
		b.output = func(req *backend.OutputRequest) { req.Scope = b.Heartbeats()[0].Scope }
	}},
	{"an exit code is lost", checkCrash, "has the cause", changesCause(func(s *backend.Status) { s.Cause.ExitCode = 0 })},
	{"a living pod has a cause", checkPodLife, "is ready with the cause", changesCause(func(s *backend.Status) { s.Cause.Kind = backend.Exited })},
}
