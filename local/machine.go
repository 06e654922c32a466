//go:build linux || darwin

package local

import (
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/throttle"
)

// A machine is the backend. All that it knows of pods is in the state folder; what it holds in
// memory only makes this host quicker to notice things.
type machine struct {
	dir string
	log *slog.Logger

	mu           sync.Mutex             // guards all below; never held during I/O
	gates        map[scopeDir]chan bool // queues this host's writers, so that they need not poll the lock
	watches      map[*watch]bool
	tableWatches map[chan bool]scopeDir // by the channel that wakes each
	instances    map[string]bool        // files of the heartbeats made here: their pods' output is ours to log
	children     map[podDir]*os.File    // the stop pipes of the running pods that were started here
	warnings     throttle.Throttle
}

func open(cfg Config) (backend.Backend, error) {
	dir, err := resolveStateDir(cfg.Dir)
	if err != nil {
		return nil, fmt.Errorf("local: Config.Dir: %w", err)
	}
	return &machine{
		dir:          dir,
		log:          cfg.Logger,
		gates:        map[scopeDir]chan bool{},
		watches:      map[*watch]bool{},
		tableWatches: map[chan bool]scopeDir{},
		instances:    map[string]bool{},
		children:     map[podDir]*os.File{},
	}, nil
}

func (m *machine) Fingerprint(template any) (string, error) {
	t, err := asTemplate(template)
	if err != nil {
		return "", err
	}
	return t.fingerprint(), nil
}

// scope returns a scope's folder. The Manager has checked the scope and the names in it, but
// they become paths, and other callers may not have.
func (m *machine) scope(scope string, names ...string) (scopeDir, error) {
	for _, name := range append(names, scope) {
		if !label.MatchString(name) {
			return "", fmt.Errorf("%w: %.80q is not a DNS label", backend.ErrRefused, name)
		}
	}
	return scopeDir(filepath.Join(m.dir, formatDir, scope)), nil
}

// warn logs a failure with its count, unless that message has been repeating.
func (m *machine) warn(message string, args ...any) {
	m.mu.Lock()
	count, ok := m.warnings.Allow(message, time.Now())
	m.mu.Unlock()
	if ok {
		m.log.Warn(message, append(args, "count", count)...)
	}
}

// wrap makes *err, if any, name the object.
func wrap(err *error, action, name string) {
	if *err != nil {
		*err = fmt.Errorf("local: %s %s: %w", action, name, *err)
	}
}
