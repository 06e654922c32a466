package poolmgr

import (
	"context"
	"errors"
	"io"
	"strings"
	"time"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/podlife"
)

// This file is Config.OutputLines: reading the last lines of a pod that has failed.

const (
	// Of a pod's last lines, so many bytes are read, and so many of the last of those kept.
	mostOutputRead, mostOutputKept = 1 << 20, 2048
	// outputPatience bounds the reading and redacting of them.
	outputPatience = 2 * time.Second
)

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
	if !m.fleet.beginAutopsy(p) {
		return p.autopsy == autopsyOpen
	}
	f, name := p.function, p.info.Name
	s := f.pool.env.Specializer
	if m.replicas != nil {
		s = m.replicas.loads.sponsored(f, p)
	}
	if s == nil || !f.called { // without its Spec, its secrets are unknown
		m.fleet.endAutopsy(p, "")
		return false
	}
	fn := f.current()
	m.wg.Go(func() {
		lines := m.lastLines(name, s, fn)
		m.lock()
		defer m.unlock()
		m.fleet.endAutopsy(p, lines)
	})
	return true
}

// beginAutopsy reports whether a pod has served and then died in a way that its last lines may explain, but only once.
func (fl *fleet) beginAutopsy(p *pod) bool {
	if fl.cfg.OutputLines == 0 || p.autopsy != 0 || p.template != nil || p.death == nil ||
		p.death.Cause.Kind != backend.Exited && p.death.Cause.Kind != backend.OutOfMemory {
		return false
	}
	p.autopsy = autopsyOpen
	return true
}

func (fl *fleet) endAutopsy(p *pod, lines string) {
	if p.autopsy = autopsyOver; lines != "" {
		death := *p.death
		death.Output, p.death = lines, &death
		if p.life.State() == podlife.Draining {
			fl.ends.note(p)
			p.function.retell(p)
		}
	}
	p.task.MarkDirty()
}
