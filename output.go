package poolmgr

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/format"
	"github.com/poolmgr/poolmgr/internal/identity"
	"github.com/poolmgr/poolmgr/internal/podlife"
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

const (
	// Of a pod's last lines, so many bytes are read, and so many of the last of those kept.
	mostOutputRead, mostOutputKept = 1 << 20, 2048
	// outputPatience bounds the reading and redacting of them.
	outputPatience = 2 * time.Second
)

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

// lastLines returns what a pod printed last, fit to be shown, or nothing if that cannot be had.
func (m *manager) lastLines(pod string, s Specializer, fn Function) string {
	ctx, cancel := context.WithTimeout(m.ctx, outputPatience)
	defer cancel()
	var text []byte
	r, err := m.cfg.Backend.(backend.OutputReader).ReadOutput(ctx, backend.OutputRequest{Scope: m.cfg.Scope, Name: pod, Lines: m.cfg.OutputLines})
	if err == nil {
		text, err = io.ReadAll(io.LimitReader(r, mostOutputRead))
		r.Close()
	}
	// A Redactor may not know a secret that is cut in two, so a line that is cut is not shown.
	lines := string(text[max(len(text)-mostOutputKept, 0):])
	if len(text) == mostOutputRead {
		err = errors.New("they are too long")
	} else if err == nil && lines != "" {
		lines, err = redact(ctx, s, fn, lines)
	}
	if len(text) > mostOutputKept {
		_, lines, _ = strings.Cut(lines, "\n")
	}
	if err != nil {
		m.lock()
		defer m.mu.Unlock()
		m.report.warn("a pod's last lines are not to be had", fn.Environment, "pod", pod, "error", err)
		return ""
	}
	return strings.TrimSpace(strings.ToValidUTF8(lines, "?"))
}

func redact(ctx context.Context, s Specializer, fn Function, output string) (string, error) {
	r, ok := s.(Redactor)
	if !ok {
		return output, nil
	}
	return shield(ctx, "the Redactor", func() (string, error) { return r.Redact(ctx, fn, output) })
}

// An autopsy is the reading of a dead pod's last lines, for which its deletion waits.
type autopsy uint8

const (
	autopsyOpen autopsy = iota + 1
	autopsyOver
)

// examine begins the autopsy of a draining pod that should have one, and reports whether that is still open.
func (m *manager) examine(p *pod) bool {
	f := p.function
	if m.cfg.OutputLines == 0 || p.autopsy != 0 || p.template != nil || p.death == nil ||
		p.death.Cause.Kind != backend.Exited && p.death.Cause.Kind != backend.OutOfMemory {
		return p.autopsy == autopsyOpen
	}
	s := f.pool.env.Specializer
	if m.replicas != nil {
		s = m.replicas.loads.sponsored(f, p)
	}
	if p.autopsy = autopsyOver; s == nil || !f.called { // without its Spec, its secrets are unknown
		return false
	}
	p.autopsy = autopsyOpen
	fn, name := f.current(), p.info.Name
	m.wg.Go(func() {
		lines := m.lastLines(name, s, fn)
		m.lock()
		defer m.unlock()
		death := *p.death
		death.Output, p.death, p.autopsy = lines, &death, autopsyOver
		if p.life.State() == podlife.Draining {
			m.fleet.ends.note(p)
			f.retell(p)
			p.task.MarkDirty()
		}
	})
	return true
}
