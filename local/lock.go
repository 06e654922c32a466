//go:build linux || darwin

package local

import (
	"context"
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"
)

// locked runs write while no other writer of the scope runs, in any process. The system frees
// the lock of a host that dies. Readers take no lock, since every write ends in one rename.
func (m *machine) locked(ctx context.Context, s scopeDir, write func() error) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	m.mu.Lock()
	gate := m.gates[s]
	if gate == nil {
		gate = make(chan bool, 1)
		m.gates[s] = gate
	}
	m.mu.Unlock()
	select {
	case gate <- true:
		defer func() { <-gate }()
	case <-ctx.Done():
		return ctx.Err()
	}

	if err := m.prepare(s); err != nil {
		return err
	}
	return withFileLock(ctx, s.path(lockFile), func(*os.File) error { return write() })
}

// withFileLock calls use with the file open and locked. It makes the file if need be.
func withFileLock(ctx context.Context, path string, use func(*os.File) error) error {
	f, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	defer f.Close()
	return withLock(ctx, f, func() error { return use(f) })
}

func withLock(ctx context.Context, f *os.File, use func() error) error {
	fd := int(f.Fd())
	err := await(ctx, func() (bool, error) {
		err := syscall.Flock(fd, syscall.LOCK_EX|syscall.LOCK_NB)
		if errors.Is(err, syscall.EWOULDBLOCK) {
			return false, nil
		}
		return true, err
	})
	if err != nil {
		return fmt.Errorf("lock %s: %w", f.Name(), err)
	}
	// Closing is not enough while a child that another goroutine has just forked shares the file.
	defer func() { _ = syscall.Flock(fd, syscall.LOCK_UN) }()
	return use()
}

// await polls for what the system offers no cancellable wait for, quickly at first.
func await(ctx context.Context, done func() (bool, error)) error {
	for pause := 100 * time.Microsecond; ; pause = min(2*pause, 10*time.Millisecond) {
		if ok, err := done(); ok || err != nil {
			return err
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}
