package poolmgr

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/format"
	"github.com/poolmgr/poolmgr/internal/identity"
)

// OutputOptions say what [Manager.ReadOutput] reads. The zero value is all that one of the function's pods has printed so far.
type OutputOptions struct {
	// Pod names one of the function's pods, as [Manager.List] does.
	Pod string
	// Lines, if not zero, leaves out all but so many of the last lines that there are now.
	Lines int
	// Follow has the reader wait for more, until the pod ends.
	Follow bool
}

func (m *manager) ReadOutput(ctx context.Context, fn Function, opts OutputOptions) (io.ReadCloser, error) {
	r, err := m.output(ctx, &fn, opts)
	if err != nil {
		return nil, functionError(fn.key(), err)
	}
	return r, nil
}

func (m *manager) output(ctx context.Context, fn *Function, opts OutputOptions) (_ io.ReadCloser, err error) {
	reader, ok := m.cfg.Backend.(backend.OutputReader)
	if !ok {
		return nil, invalid("Config.Backend", "is a %T, which does not implement backend.OutputReader", m.cfg.Backend)
	}
	if err := notNegative("OutputOptions.Lines", opts.Lines); err != nil {
		return nil, err
	}
	if fn.ExistingOnly = true; opts.Pod == "" {
		opts.Pod, err = m.peek(ctx, fn)
	} else if err = m.checkOpen(ctx); err == nil && !m.serves(opts.Pod, fn.key()) {
		err = fmt.Errorf("%w named %.100q", ErrNoPod, opts.Pod)
	}
	if err != nil {
		return nil, err
	}
	r, err := reader.ReadOutput(ctx, backend.OutputRequest{Scope: m.cfg.Scope, Name: opts.Pod, Lines: opts.Lines, Follow: opts.Follow})
	if errors.Is(err, backend.ErrNotFound) {
		err = fmt.Errorf("%w: %w", ErrNoPod, err)
	}
	return r, err
}

// serves reports whether a pod of any instance's is the function's.
func (m *manager) serves(name string, k key) bool {
	m.lock()
	defer m.mu.Unlock()
	if p := m.fleet.pods.Get(name); p != nil {
		return p.function != nil && p.function.key == k
	}
	if m.replicas != nil { // a loan may be ahead of the pod's record
		for _, b := range m.replicas.callers.byPod.Get(name) {
			return b.client.key == k
		}
	}
	p := m.leftovers.view.Pod(name)
	return p != nil && p.Details != format.Pod{} && identity.Of(p.Status.Record, p.Details) == k
}
