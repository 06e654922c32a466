// Package unpack extracts zip and tar archives that nobody vouches for. It holds a zip's index in
// memory, up to a limit, and only a few hundred kilobytes of any archive's content.
package unpack

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"time"
)

// Options are the settings of one extraction.
type Options struct {
	// MaxBytes bounds the sum of the files' sizes.
	MaxBytes int64
	// MaxFiles bounds the number of files, folders and links.
	MaxFiles int
	// StripTopFolder drops the outermost folder, if everything is inside that one.
	StripTopFolder bool
}

// An entry is one member of an archive, of whichever format.
type entry struct {
	name     string
	mode     fs.FileMode
	size     int64
	target   string // Of a link; a hard one if mode is that of a regular file.
	body     io.Reader
	modified time.Time // Zero if unknown.
}

func entryError(name string, err error) error { return fmt.Errorf("entry %.200q: %w", name, err) }

// A walker calls visit for each entry of an archive, and stops at the first error.
type walker func(archive *io.SectionReader, opts Options, visit func(entry) error) error

// IsArchive reports whether a file starts as archives do, even one that Extract cannot read.
func IsArchive(file *io.SectionReader) bool { return detect(file) != nil }

func detect(file *io.SectionReader) walker {
	switch head := readHead(fromStart(file)); {
	case has(head, 0, "PK\x03\x04"), has(head, 0, "PK\x05\x06"):
		return walkZip
	case isTar(head), has(head, 0, gzipMagic):
		return walkTar
	case has(head, 0, "\xfd7zXZ\x00"), has(head, 0, "\x28\xb5\x2f\xfd"), has(head, 0, "7z\xbc\xaf\x27\x1c"), has(head, 0, "BZh") && has(head, 4, "1AY&SY"):
		return func(*io.SectionReader, Options, func(entry) error) error { return errFormat }
	}
	return nil
}

// readHead returns enough to tell a format by.
func readHead(r io.Reader) []byte {
	head := make([]byte, 512)
	n, _ := io.ReadFull(r, head) // A short file is simply no archive.
	return head[:n]
}

func has(head []byte, offset int, magic string) bool {
	return offset < len(head) && bytes.HasPrefix(head[offset:], []byte(magic))
}

func fromStart(r *io.SectionReader) *io.SectionReader { return io.NewSectionReader(r, 0, r.Size()) }

var errFormat = errors.New("the format is not zip, tar or tar.gz")

// Extract unpacks an archive into a new folder of the given name in parent. Folders are made
// writable and files readable by all, as far as the umask allows. After an error, nothing is left.
func Extract(ctx context.Context, parent *os.Root, name string, archive *io.SectionReader, opts Options) error {
	walk := detect(archive)
	if walk == nil {
		return errFormat
	}
	staging := name + ".partial"
	if err := parent.Mkdir(staging, folderMode); err != nil {
		return err
	}
	top, err := fill(ctx, parent, staging, walk, archive, opts)
	if err == nil {
		err = parent.Rename(path.Join(staging, top), name)
	}
	if err != nil || top != "" {
		err = errors.Join(err, parent.RemoveAll(staging))
	}
	return err
}

// fill writes the archive into a folder, and returns the folder within it to strip, if any.
func fill(ctx context.Context, parent *os.Root, folder string, walk walker, archive *io.SectionReader, opts Options) (top string, err error) {
	root, err := parent.OpenRoot(folder)
	if err != nil {
		return "", err
	}
	defer root.Close()
	t := newTree(root, opts)
	err = walk(cancellable(ctx, archive), opts, func(e entry) error {
		if err := t.add(e); err != nil {
			return entryError(e.name, err)
		}
		return t.writer.err
	})
	t.writer.wait()
	if err := cmp.Or(t.writer.err, err); err != nil { // The writer's is of an earlier entry.
		return "", err
	}
	return t.finish()
}

// cancellable is the one place that notices a cancellation, since every format reads all the time.
func cancellable(ctx context.Context, r *io.SectionReader) *io.SectionReader {
	return io.NewSectionReader(contextReader{ctx, r}, 0, r.Size())
}

type contextReader struct {
	ctx context.Context
	r   io.ReaderAt
}

func (c contextReader) ReadAt(p []byte, offset int64) (int, error) {
	if err := c.ctx.Err(); err != nil {
		return 0, err
	}
	return c.r.ReadAt(p, offset)
}

// A tally holds an archive to the limits.
type tally struct {
	opts  Options
	files int
	bytes int64
}

// add counts one file, folder or link.
func (t *tally) add(size int64) error {
	if t.files++; t.files > t.opts.MaxFiles {
		return t.opts.tooMany()
	}
	if size < 0 || size > t.opts.MaxBytes-t.bytes {
		return t.opts.tooLarge()
	}
	t.bytes += size
	return nil
}

func (o Options) tooLarge() error {
	return fmt.Errorf("the archive unpacks to more than the limit of %d bytes", o.MaxBytes)
}

func (o Options) tooMany() error {
	return fmt.Errorf("the archive has more than the limit of %d files", o.MaxFiles)
}
