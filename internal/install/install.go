// Package install puts a function's code, secrets and configuration on a pod's disk. The sidecar
// runs it inside a pod; for a pod on the host's own machine, the loader runs it directly.
package install

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/poolmgr/poolmgr/internal/specialize"
	"github.com/poolmgr/poolmgr/internal/unpack"
)

// Names in the code folder. Runtimes know the first two.
const (
	V1Name       = "user"
	V2Name       = "deployarchive"
	incomingName = ".poolmgr-incoming"
)

var (
	errEmpty    = specialize.BadFunction.Errorf("the code is empty")
	errChecksum = errors.New("the code's SHA-256")
)

// Folders are the absolute paths to write to, which the runtime sees under the same names. One
// that is missing is made when it is needed, for this user alone.
type Folders struct{ Code, Secrets, Configs string }

// Received is code that has arrived whole, and is not yet where a runtime would look.
type Received struct {
	manifest *Manifest
	folders  Folders
	payload  io.Reader
	root     *os.Root
	file     *os.File
	size     int64
}

// Receive reads or downloads the code of a valid manifest, and checks its SHA-256. After an error
// the pod is as it was. Otherwise the caller must call Install.
func Receive(ctx context.Context, folders Folders, m *Manifest, payload io.Reader) (*Received, error) {
	root, err := openFolder(folders.Code)
	if err != nil {
		return nil, err
	}
	file, err := createIncoming(root)
	if err != nil {
		_ = root.Close()
		return nil, err
	}
	r := &Received{manifest: m, folders: folders, payload: payload, root: root, file: file}
	if m.URL != "" {
		err = download(ctx, m, r.save)
	} else if err = r.save(io.LimitReader(payload, m.Size)); err == nil && r.size < m.Size {
		err = specialize.BadPod.Errorf("the code broke off after %d of %d bytes", r.size, m.Size)
	}
	if err != nil {
		r.discard()
		return nil, err
	}
	return r, nil
}

func createIncoming(root *os.Root) (*os.File, error) {
	// It is made executable, as a single file becomes the function by a rename.
	file, err := root.OpenFile(incomingName, os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o755)
	if err != nil {
		return nil, diskError(err)
	}
	return file, nil
}

// save replaces the incoming file's content. An error from src is returned as it is.
func (r *Received) save(src io.Reader) error {
	if r.size > 0 {
		if err := r.file.Truncate(0); err != nil {
			return diskError(err)
		}
	}
	var dst io.Writer = diskWriter{io.NewOffsetWriter(r.file, 0)}
	want, hash := r.manifest.SHA256, sha256.New()
	if want != "" {
		dst = io.MultiWriter(dst, hash)
	}
	var err error
	if r.size, err = io.Copy(dst, src); err != nil {
		return err
	}
	if r.size == 0 && r.manifest.URL != "" {
		return errEmpty
	}
	if got := hex.EncodeToString(hash.Sum(nil)); want != "" && r.size >= r.manifest.Size && !strings.EqualFold(got, want) {
		return specialize.BadFunction.Errorf("%w is %s, not %s", errChecksum, got, want)
	}
	return nil
}

// Size returns the code's size as it arrived.
func (r *Received) Size() int64 { return r.size }

func (r *Received) discard() {
	_ = r.file.Close()
	_ = r.root.Remove(incomingName)
	_ = r.root.Close()
}

// Install puts everything in place, and returns what to ask of the runtime. Whatever the
// outcome, the pod is no longer fit for another function.
func (r *Received) Install(ctx context.Context) (specialize.Request, error) {
	defer r.discard()
	m := r.manifest
	name, err := r.placeCode(ctx)
	if err == nil {
		err = writeFiles(r.folders.Secrets, m.Secrets, r.payload)
	}
	if err == nil {
		err = writeFiles(r.folders.Configs, m.Configs, r.payload)
	}
	return specialize.Request{V1: m.V1, Path: filepath.Join(r.folders.Code, name), EntryPoint: m.EntryPoint, Env: m.Env}, err
}

func (r *Received) placeCode(ctx context.Context) (name string, err error) {
	m := r.manifest
	name = V2Name
	if m.V1 {
		name = V1Name
	}
	opts := unpack.Options{MaxBytes: m.maxBytes(), MaxFiles: cmp.Or(m.MaxFiles, DefaultMaxFiles), StripTopFolder: m.StripTopFolder}
	if !m.KeepPacked && unpack.IsGzippedFile(r.code()) {
		if err := r.gunzip(ctx, opts); err != nil {
			return "", unpackError(err)
		}
	}
	if !m.KeepPacked && unpack.IsArchive(r.code()) {
		return name, unpackError(unpack.Extract(ctx, r.root, name, r.code(), opts))
	}
	name = cmp.Or(m.FileName, name)
	if name == incomingName {
		return "", fmt.Errorf("Code.FileName %q is reserved", name)
	}
	// A file that is open for writing cannot be executed.
	if err := errors.Join(r.file.Close(), r.root.Rename(incomingName, name)); err != nil {
		return "", diskError(err)
	}
	return name, nil
}

func (r *Received) code() *io.SectionReader { return io.NewSectionReader(r.file, 0, r.size) }

// gunzip replaces the incoming file with what it inflates to.
func (r *Received) gunzip(ctx context.Context, opts unpack.Options) error {
	if err := r.root.Remove(incomingName); err != nil {
		return diskError(err)
	}
	plain, err := createIncoming(r.root)
	if err != nil {
		return err
	}
	err = unpack.Gunzip(ctx, plain, r.code(), opts)
	_ = r.file.Close()
	r.file = plain
	if r.size, _ = plain.Seek(0, io.SeekCurrent); err == nil && r.size == 0 {
		return errEmpty
	}
	return err
}

// unpackError blames the function, unless another pod's disk might do better.
func unpackError(err error) error {
	if err == nil {
		return nil
	}
	err = fmt.Errorf("unpacking the code: %w", err)
	for _, cause := range []error{syscall.ENOSPC, syscall.EDQUOT, syscall.EROFS, syscall.EIO} {
		if errors.Is(err, cause) {
			return diskError(err)
		}
	}
	return err
}

func writeFiles(folder string, files []File, payload io.Reader) error {
	if len(files) == 0 {
		return nil
	}
	root, err := openFolder(folder)
	if err != nil {
		return err
	}
	defer root.Close()
	for _, f := range files {
		if err := writeFile(root, f, payload); err != nil {
			return specialize.BadPod.Errorf("writing %q in %s: %w", f.Path, folder, err)
		}
	}
	return nil
}

func writeFile(root *os.Root, f File, payload io.Reader) error {
	if err := root.MkdirAll(path.Dir(f.Path), 0o755); err != nil {
		return err
	}
	// The runtime may run as any user. What keeps others out is the pod, or its private folder.
	file, err := root.OpenFile(f.Path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o444)
	if err != nil {
		return err
	}
	_, err = io.CopyN(file, payload, f.Size)
	return errors.Join(err, file.Close())
}

func openFolder(folder string) (*os.Root, error) {
	root, err := os.OpenRoot(folder)
	// Not MkdirAll: that would bring back the folder of a pod that was just deleted.
	if errors.Is(err, os.ErrNotExist) {
		if err = os.Mkdir(folder, 0o700); err == nil {
			root, err = os.OpenRoot(folder)
		}
	}
	if err != nil {
		return nil, diskError(err)
	}
	return root, nil
}

func diskError(err error) error {
	return specialize.BadPod.Errorf("writing to the pod's disk: %w", err)
}

// A diskWriter marks its errors, so that a copy's can be told from those of its source.
type diskWriter struct{ w io.Writer }

func (d diskWriter) Write(p []byte) (int, error) {
	n, err := d.w.Write(p)
	if err != nil {
		err = diskError(err)
	}
	return n, err
}
