package unpack

import (
	"archive/zip"
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
)

const (
	// A zip's index is held in memory, so it may take indexPerFile for each file that Options allow,
	// and indexSlack more. An entry of an npm package takes about 140 bytes.
	indexPerFile = 320
	indexSlack   = 1 << 20

	recordMagic = "PK\x01\x02"
	// searchBytes is how much archive/zip reads, at most, as it looks for the index.
	searchBytes = 66 << 10
)

var errDamaged = errors.New("the zip is damaged or cut short")

func walkZip(archive *io.SectionReader, opts Options, visit func(entry) error) error {
	files, err := readIndex(archive, opts)
	if err != nil {
		return err
	}
	for i, f := range files {
		files[i] = nil // The index shrinks as the work goes on.
		if err := visitZip(f, visit); err != nil {
			return err
		}
	}
	return nil
}

// readIndex lists a zip's entries. The index states every size, so an archive past a limit is
// refused before any is written.
func readIndex(archive *io.SectionReader, opts Options) ([]*zip.File, error) {
	meter := &indexMeter{r: &window{r: archive}, opts: opts}
	r, err := zip.NewReader(meter, archive.Size())
	if err != nil && !errors.Is(err, zip.ErrInsecurePath) { // Paths are judged by the tree.
		return nil, explainZip(err)
	}
	meter.off = true
	files, sum, packedRoom := r.File, tally{opts: opts}, uint64(archive.Size())
	for _, f := range files {
		if err := sum.add(int64(f.UncompressedSize64)); err != nil {
			return nil, err
		}
		// Entries that share packed bytes would make a small archive take long.
		if f.CompressedSize64 > packedRoom {
			return nil, errDamaged
		}
		packedRoom -= f.CompressedSize64
		f.Name, f.Extra, f.Comment = zipName(&f.FileHeader), nil, "" // Extra keeps a second copy of the name alive.
	}
	return files, nil
}

func visitZip(f *zip.File, visit func(entry) error) error {
	e := entry{name: f.Name, mode: f.Mode(), size: int64(f.UncompressedSize64)}
	if e.mode&(fs.ModeDir|fs.ModeSymlink) == 0 {
		e.mode = e.mode.Perm() // Even a pipe: that is how zip records what it read from its standard input.
		if unixType := f.ExternalAttrs >> 28; unixType == 0 {
			e.mode |= unknownMode
		}
	}
	if f.Modified.Year() >= 1980 { // An earlier year stands for no date.
		e.modified = f.Modified
	}
	body, err := openZip(f)
	if err != nil {
		return entryError(f.Name, err)
	}
	defer body.Close()
	e.body = zipBody{body}
	if e.mode.Type() == fs.ModeSymlink {
		target, err := io.ReadAll(e.body)
		if err != nil {
			return entryError(f.Name, err)
		}
		e.target = string(target)
	}
	return visit(e)
}

func openZip(f *zip.File) (io.ReadCloser, error) {
	switch {
	case f.Flags&1 != 0:
		return nil, errors.New("it is encrypted")
	case f.Method != zip.Store && f.Method != zip.Deflate:
		return nil, fmt.Errorf("its compression method is %d; only store and deflate can be read", f.Method)
	case f.Mode().Type() == fs.ModeSymlink && f.UncompressedSize64 > maxPathBytes:
		return nil, fmt.Errorf("its target is longer than the limit of %d bytes", maxPathBytes)
	}
	body, err := f.Open()
	return body, explainZip(err)
}

func explainZip(err error) error {
	for _, damage := range []error{zip.ErrFormat, zip.ErrChecksum, io.ErrUnexpectedEOF, io.EOF} {
		if errors.Is(err, damage) {
			return errDamaged
		}
	}
	return err
}

// A zipBody is an entry's content, with plain words for damage.
type zipBody struct{ r io.Reader }

func (b zipBody) Read(p []byte) (int, error) {
	n, err := b.r.Read(p)
	if err != nil && !errors.Is(err, io.EOF) {
		err = explainZip(err)
	}
	return n, err
}

// An indexMeter stops archive/zip from reading too large an index. It goes by what is read, since
// that package reads on past the size and count that the archive states.
type indexMeter struct {
	r              io.ReaderAt
	opts           Options
	off            bool
	bytes, records int64
}

func (m *indexMeter) ReadAt(p []byte, offset int64) (int, error) {
	n, err := m.r.ReadAt(p, offset)
	if m.off {
		return n, err
	}
	m.bytes += int64(n)
	m.records += int64(bytes.Count(p[:n], []byte(recordMagic))) // Each takes far more memory than its bytes.
	files := min(int64(m.opts.MaxFiles), math.MaxInt32)
	if m.records > files+searchBytes/int64(len(recordMagic)) {
		return 0, m.opts.tooMany()
	}
	if limit := files*indexPerFile + indexSlack; m.bytes > limit+searchBytes {
		return 0, fmt.Errorf("the zip's index is larger than the limit of %d bytes, which grows with the limit on files", limit)
	}
	return n, err
}

// A window reads ahead, so that a small entry costs no system call. It is for one goroutine.
type window struct {
	r      io.ReaderAt
	offset int64
	held   []byte
	buf    [readBuffer]byte
}

func (w *window) ReadAt(p []byte, offset int64) (int, error) {
	if len(p) >= len(w.buf) {
		return w.r.ReadAt(p, offset)
	}
	if offset < w.offset || offset-w.offset > int64(len(w.held)-len(p)) {
		n, err := w.r.ReadAt(w.buf[:], offset)
		if w.offset, w.held = offset, w.buf[:n]; n < len(p) {
			return copy(p, w.held), err
		}
	}
	return copy(p, w.held[offset-w.offset:]), nil
}
