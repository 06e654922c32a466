//go:build linux || darwin

package local

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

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
