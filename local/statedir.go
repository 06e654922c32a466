//go:build linux || darwin

package local

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"github.com/poolmgr/poolmgr/backend"
)

// resolveStateDir makes the state folder and returns its real path, so that a later change of
// a link or of the working directory cannot move it.
func resolveStateDir(dir string) (string, error) {
	dir, err := filepath.Abs(dir)
	if err != nil {
		return "", err
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return "", err
	}
	if link, err := os.Lstat(dir); err == nil && !link.IsDir() && owner(link) != os.Geteuid() && owner(link) != 0 {
		return "", fmt.Errorf("%s is a link that belongs to user %d; choose another folder", dir, owner(link))
	}
	if dir, err = filepath.EvalSymlinks(dir); err != nil {
		return "", err
	}
	for parent := dir; parent != "/"; {
		parent = filepath.Dir(parent)
		if info, err := os.Stat(parent); err == nil && info.Mode()&(fs.ModeSticky|0o002) == 0o002 {
			return "", fmt.Errorf("any user can replace %s, since all can write to %s; choose another folder", dir, parent)
		}
	}
	return dir, checkPrivate(dir)
}

// checkPrivate refuses a folder in which another user could plant a record, and so draw a
// function's code, secrets and requests to a port of their own.
func checkPrivate(dir string) error {
	info, err := os.Lstat(dir)
	switch {
	case err != nil:
		return err
	case !info.IsDir():
		return fmt.Errorf("%s is not a folder", dir)
	case owner(info) != os.Geteuid():
		return fmt.Errorf("%s belongs to user %d, not to user %d; choose another folder", dir, owner(info), os.Geteuid())
	case info.Mode()&0o022 != 0:
		return fmt.Errorf("other users can write to %s (mode %o); run chmod 700 on it, or choose another folder", dir, info.Mode().Perm())
	}
	return nil
}

func owner(info fs.FileInfo) int { return int(info.Sys().(*syscall.Stat_t).Uid) }

// prepare makes a scope's folders. It runs before every write and every poll, because a cleaner
// of temporary files may have removed the state folder, and anyone may have made it again.
func (m *machine) prepare(s scopeDir) error {
	err := os.MkdirAll(m.dir, 0o700)
	if err == nil {
		if err := checkPrivate(m.dir); err != nil {
			return fmt.Errorf("%w: %w", backend.ErrRefused, err)
		}
		err = errors.Join(os.MkdirAll(s.path(podsDir), 0o700), os.MkdirAll(s.path(heartbeatsDir), 0o700))
	}
	if errors.Is(err, fs.ErrPermission) {
		return fmt.Errorf("%w: %w", backend.ErrRefused, err)
	}
	return err
}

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

// removeTree is os.RemoveAll for a tree in which a function may have left read-only folders.
func removeTree(root string) error {
	if os.RemoveAll(root) == nil {
		return nil
	}
	_ = filepath.WalkDir(root, func(path string, d fs.DirEntry, err error) error {
		if err == nil && d.IsDir() {
			_ = os.Chmod(path, 0o700) // if this fails, so does the removal
		}
		return nil
	})
	return os.RemoveAll(root)
}
