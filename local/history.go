//go:build linux || darwin

package local

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
)

const (
	maxKept    = 1 << 20 // how much output outlasts the emptying of its file
	headerSize = 21      // of the kept file's first line
)

// A history is the end of all that a pod has printed: the kept file's content, and then the output
// file's. Offsets count from the pod's first byte, so emptying the output file moves none. It can
// still be read once the pod's folder has gone.
type history struct{ kept, output *os.File }

func (p podDir) openHistory() (h history, err error) {
	if h.output, err = os.OpenFile(p.path(outputFile), os.O_RDWR, 0); err != nil {
		return h, err
	}
	if h.kept, err = os.OpenFile(p.path(keptFile), os.O_RDWR|os.O_CREATE, 0o600); err != nil {
		h.output.Close()
	}
	return h, err
}

func (h history) close() {
	h.kept.Close()
	h.output.Close()
}

// A span holds the offsets at which the kept content starts, the output file starts, and that ends.
type span struct{ start, middle, end int64 }

// locked calls use while no other host empties the output file.
func (h history) locked(ctx context.Context, use func(span) error) error {
	return withLock(ctx, h.kept, func() error {
		kept, err1 := h.kept.Stat()
		output, err2 := h.output.Stat()
		if err := errors.Join(err1, err2); err != nil {
			return err
		}
		var s span
		_, _ = fmt.Fscanf(io.NewSectionReader(h.kept, 0, headerSize), "%d", &s.start) // empty at first
		s.middle = s.start + max(kept.Size()-headerSize, 0)
		s.end = s.middle + output.Size()
		return use(s)
	})
}

// read returns at most limit bytes from an offset within s.
func (h history) read(s span, from, limit int64) ([]byte, error) {
	return io.ReadAll(io.LimitReader(io.MultiReader(
		io.NewSectionReader(h.kept, headerSize+from-s.start, max(s.middle-from, 0)),
		io.NewSectionReader(h.output, max(from-s.middle, 0), limit),
	), limit))
}

// last returns the last maxKept bytes, and the offset after them.
func (h history) last(ctx context.Context) (text []byte, next int64, err error) {
	err = h.locked(ctx, func(s span) error {
		from := max(s.start, s.end-maxKept)
		text, err = h.read(s, from, s.end-from)
		next = from + int64(len(text))
		return err
	})
	return text, next, err
}

// since returns some of what follows an offset, as far as that is kept, and the offset after it.
func (h history) since(ctx context.Context, from int64) (text []byte, next int64, err error) {
	err = h.locked(ctx, func(s span) error {
		if from > s.end {
			from = s.middle // the pod emptied the file, or a host of the first release did
		}
		from = max(from, s.start)
		text, err = h.read(s, from, maxKept)
		next = from + int64(len(text))
		return err
	})
	return text, next, err
}

// emptyOutput moves the end of the output to the kept file, and returns how long the output file was.
func (p podDir) emptyOutput(ctx context.Context) (size int64, err error) {
	h, err := p.openHistory()
	if err != nil {
		return 0, err
	}
	defer h.close()
	err = h.locked(ctx, func(s span) error {
		// The read goes on past s.end, since what is printed between it and the emptying is lost.
		from := max(s.start, s.end-maxKept)
		text, err := h.read(s, from, 2*maxKept)
		size = from + int64(len(text)) - s.middle
		// On a full disk, emptying matters more than keeping.
		if err := errors.Join(err, h.output.Truncate(0), h.kept.Truncate(0)); err != nil {
			return err
		}
		_, err = h.kept.WriteAt(append(fmt.Appendf(nil, "%020d\n", from), text...), 0)
		return err
	})
	return size, err
}
