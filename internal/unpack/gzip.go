package unpack

import (
	"bufio"
	"cmp"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
)

const gzipMagic = "\x1f\x8b"

// IsGzippedFile reports whether a file is a gzip of anything but a tar.
func IsGzippedFile(file *io.SectionReader) bool {
	r, err := gzip.NewReader(fromStart(file))
	return err == nil && !isTar(readHead(r))
}

// Gunzip inflates a file, to at most opts.MaxBytes.
func Gunzip(ctx context.Context, dst io.Writer, file *io.SectionReader, opts Options) error {
	r, err := inflate(cancellable(ctx, file))
	if err != nil {
		return err
	}
	if _, err := io.Copy(dst, io.LimitReader(r, opts.MaxBytes)); err != nil {
		return err
	}
	more, err := io.Copy(io.Discard, io.LimitReader(r, 1))
	if more > 0 {
		return opts.tooLarge()
	}
	return err
}

// inflate returns r's content, which is inflated if it is a gzip.
func inflate(r io.Reader) (io.Reader, error) {
	g := &gzipMembers{packed: bufio.NewReaderSize(r, readBuffer)}
	if err := g.next(); !errors.Is(err, io.EOF) {
		return g, err
	}
	return g.packed, nil
}

// gzipMembers reads one member after another. Like gunzip it ignores what follows the last, such
// as the zeros with which BSD tar fills a block.
type gzipMembers struct {
	packed *bufio.Reader
	member gzip.Reader
}

func (g *gzipMembers) next() error {
	if magic, err := g.packed.Peek(len(gzipMagic)); string(magic) != gzipMagic {
		return cmp.Or(err, io.EOF)
	}
	if err := g.member.Reset(g.packed); err != nil {
		return fmt.Errorf("reading gzip: %v", err) // Not wrapped, since even EOF is damage here.
	}
	g.member.Multistream(false)
	return nil
}

func (g *gzipMembers) Read(p []byte) (int, error) {
	n, err := g.member.Read(p)
	if errors.Is(err, io.EOF) {
		err = g.next()
	}
	return n, err
}
