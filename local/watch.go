//go:build linux || darwin

package local

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/poolmgr/poolmgr/backend"
)

// pollInterval bounds how late another host's changes are seen, and how late output is logged.
const pollInterval = 200 * time.Millisecond

// An object names a pod or a heartbeat within a scope.
type object struct{ folder, name string }

// A watch is one call of Watch. It reads each object afresh, from one goroutine, so what it
// reports never goes back.
type watch struct {
	m    *machine
	dir  scopeDir
	to   backend.Watcher
	jobs sync.WaitGroup

	wake  chan bool
	dirty map[object]bool // guarded by m.mu

	pods       map[string]backend.Status // as last reported
	heartbeats map[string]backend.Heartbeat
	attended   sync.Map // the attention that a job is giving to a pod, as a key
}

type attention struct {
	pod   podDir
	phase backend.Phase
}

func (m *machine) Watch(ctx context.Context, scope string, to backend.Watcher) (err error) {
	defer wrap(&err, "watch scope", scope)
	dir, err := m.scope(scope)
	if err != nil {
		return err
	}
	w := &watch{
		m: m, dir: dir, to: to,
		wake: make(chan bool, 1), dirty: map[object]bool{},
		pods: map[string]backend.Status{}, heartbeats: map[string]backend.Heartbeat{},
	}
	m.mu.Lock()
	m.watches[w] = true
	m.mu.Unlock()
	ctx, cancel := context.WithCancel(ctx)
	defer func() {
		cancel()
		w.jobs.Wait()
		m.mu.Lock()
		defer m.mu.Unlock()
		delete(m.watches, w)
	}()
	return w.run(ctx)
}

// changed has this host's watches look at an object now, rather than at their next poll.
func (m *machine) changed(s scopeDir, o object) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for w := range m.watches {
		if w.dir == s {
			w.dirty[o] = true
			select {
			case w.wake <- true:
			default:
			}
		}
	}
}

func (m *machine) podChanged(p podDir) { m.changed(p.scope(), object{podsDir, p.name()}) }

func (w *watch) run(ctx context.Context) error {
	err := w.poll(ctx)
	if err != nil {
		return err
	}
	w.to.Synced()
	w.jobs.Go(w.emptyTrash)
	w.jobs.Go(func() { w.followOutput(ctx) })
	ticker := time.NewTicker(pollInterval)
	defer ticker.Stop()
	for err == nil {
		select {
		case <-ctx.Done():
			err = ctx.Err()
		case <-ticker.C:
			err = w.poll(ctx)
		case <-w.wake:
			w.m.mu.Lock()
			dirty := w.dirty
			w.dirty = map[object]bool{}
			w.m.mu.Unlock()
			err = w.refresh(ctx, dirty)
		}
	}
	return err
}

// poll looks at all that exists, and at all that did.
func (w *watch) poll(ctx context.Context) error {
	if err := errors.Join(ctx.Err(), w.m.prepare(w.dir)); err != nil {
		return err
	}
	all := map[object]bool{}
	for folder, known := range map[string][]string{
		podsDir:       slices.Collect(maps.Keys(w.pods)),
		heartbeatsDir: slices.Collect(maps.Keys(w.heartbeats)),
	} {
		names, err := w.dir.list(folder)
		if err != nil {
			return err
		}
		for _, name := range append(names, known...) {
			all[object{folder, name}] = true
		}
	}
	return w.refresh(ctx, all)
}

func (w *watch) refresh(ctx context.Context, objects map[object]bool) error {
	for o := range objects {
		refresh := w.refreshPod
		if o.folder == heartbeatsDir {
			refresh = w.refreshHeartbeat
		}
		if err := refresh(ctx, o.name); err != nil {
			return err
		}
	}
	return nil
}

func (w *watch) refreshHeartbeat(ctx context.Context, instance string) error {
	hb, err := w.dir.readHeartbeat(instance)
	old, known := w.heartbeats[instance]
	switch {
	case errors.Is(err, errDamaged):
		return w.m.dropDamagedHeartbeat(ctx, hb)
	case errors.Is(err, backend.ErrNotFound):
		if known {
			delete(w.heartbeats, instance)
			w.to.HeartbeatGone(instance)
		}
	case err != nil:
		return err
	case hb != old:
		w.heartbeats[instance] = hb
		w.to.Heartbeat(hb)
	}
	return nil
}

func (w *watch) refreshPod(ctx context.Context, name string) error {
	p := w.dir.pod(name)
	sp, err := w.m.examine(ctx, p)
	old, known := w.pods[name]
	if errors.Is(err, backend.ErrNotFound) {
		if known {
			w.m.stopChild(p) // in case the folder was removed behind our back
			delete(w.pods, name)
			w.to.PodGone(name)
		}
		return nil
	}
	if err != nil {
		return err
	}
	status := sp.status(p)
	if status != old {
		w.pods[name] = status
		w.to.Pod(status)
	}
	switch status.Phase {
	case backend.Pending:
		w.attend(attention{p, status.Phase}, func() error { return w.m.awaitListener(ctx, p) })
	case backend.Deleting:
		w.attend(attention{p, status.Phase}, func() error { return w.m.remove(ctx, p) })
	}
	return nil
}

// attend runs a job that takes a pod out of a passing phase, unless one is at it already. If the
// job fails, the next poll starts another.
func (w *watch) attend(a attention, job func() error) {
	if _, busy := w.attended.LoadOrStore(a, true); busy {
		return
	}
	w.jobs.Go(func() {
		defer w.attended.Delete(a)
		if err := job(); err != nil {
			w.m.log.Debug(fmt.Sprintf("pod is still %v", a.phase), "pod", a.pod.name(), "error", err)
		}
	})
}

// emptyTrash finishes the removals of hosts that died.
func (w *watch) emptyTrash() {
	names, _ := w.dir.list(trashDir) // what is missed here, the next watch finds
	for _, name := range names {
		w.m.discard(w.dir.path(trashDir, name))
	}
}

// followOutput logs what the pods of this host's instances print. It runs apart from the watch,
// which a slow logger must not hold up.
func (w *watch) followOutput(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(pollInterval):
		}
		names, _ := w.dir.list(podsDir) // the watch itself reports this error
		for _, name := range names {
			sp, err := w.dir.pod(name).read()
			w.m.mu.Lock()
			ours := w.m.instances[w.dir.heartbeat(sp.Record.Owner)]
			w.m.mu.Unlock()
			if err == nil && ours {
				w.m.logOutput(ctx, w.dir.pod(name), sp.Failure != "")
			}
		}
	}
}
