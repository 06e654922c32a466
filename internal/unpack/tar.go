package unpack

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
)

const (
	readBuffer = 32 << 10
	// tarOverhead is what an entry may take beyond its content, on average: headers and padding.
	tarOverhead = 4 << 10
	// tarSlack is room for the padding at an archive's end.
	tarSlack = 1 << 20
	// surveyAfter is how many entries it takes to guess at a tar's whole.
	surveyAfter = 500
)

// isTar reports whether a file's head is a tar's. One of the v7 kind has no magic, but a checksum.
func isTar(head []byte) bool {
	if has(head, 257, "ustar\x0000") || has(head, 257, "ustar  \x00") {
		return true
	}
	h, _ := tar.NewReader(bytes.NewReader(head)).Next()
	return h != nil
}

// walkTar refuses early what is past a limit. A tar has no index, and making files takes far longer
// than reading past them. So once it looks set to reach a quarter of a limit, the whole is read
// through before the rest is made. Others are spared being inflated twice.
func walkTar(archive *io.SectionReader, opts Options, visit func(entry) error) error {
	source := fromStart(archive)
	seen, surveyed := tally{opts: opts}, false
	return readTar(source, opts, func(e entry) error {
		if err := seen.add(e.size); err != nil {
			return err
		}
		read, _ := source.Seek(0, io.SeekCurrent)
		used := max(float64(seen.files)/float64(opts.MaxFiles), float64(seen.bytes)/float64(opts.MaxBytes))
		if !surveyed && seen.files >= surveyAfter && 4*used > float64(read)/float64(archive.Size()) {
			surveyed = true
			whole := tally{opts: opts}
			if err := readTar(fromStart(archive), opts, func(e entry) error { return whole.add(e.size) }); err != nil {
				return err
			}
		}
		return visit(e)
	})
}

// readTar reads a tar, compressed or not.
func readTar(archive io.Reader, opts Options, visit func(entry) error) error {
	r, err := inflate(archive)
	if err != nil {
		return err
	}
	// Headers and padding can be inflated without end too, and no entry accounts for them.
	budget := min(opts.MaxBytes, math.MaxInt64/2) + min(int64(opts.MaxFiles), math.MaxInt32)*tarOverhead + tarSlack
	limited := &io.LimitedReader{R: r, N: budget}
	if err = visitTar(tar.NewReader(limited), visit); err == nil {
		_, err = io.Copy(io.Discard, limited) // Only the end of a gzip has its checksum.
	}
	if limited.N == 0 {
		return opts.tooLarge()
	}
	return err
}

func visitTar(r *tar.Reader, visit func(entry) error) error {
	for {
		h, err := r.Next()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil && !errors.Is(err, tar.ErrInsecurePath) { // Paths are judged by the tree.
			return fmt.Errorf("reading tar: %w", err)
		}
		e := entry{name: h.Name, body: r, size: h.Size, modified: h.ModTime}
		switch h.Typeflag {
		case tar.TypeXGlobalHeader: // git archive notes the commit in one.
			continue
		case tar.TypeReg, tar.TypeCont, tar.TypeGNUSparse:
			e.mode = fs.FileMode(h.Mode & 0o777)
		case tar.TypeDir:
			e.mode, e.size = fs.ModeDir, 0
		case tar.TypeSymlink:
			e.mode, e.size, e.target = fs.ModeSymlink, 0, h.Linkname
		case tar.TypeLink:
			e.size, e.target = 0, h.Linkname
		default:
			e.mode = fs.ModeIrregular
		}
		if err := visit(e); err != nil {
			return err
		}
	}
}
