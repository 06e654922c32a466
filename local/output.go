//go:build linux || darwin

package local

import (
	"bufio"
	"bytes"
	"context"
	"fmt"
	"io"
	"log/slog"
	"os"
	"strings"
)

const (
	maxLine   = 16 << 10 // a longer line is logged in pieces
	maxOutput = 8 << 20  // a longer output file is emptied
)

// logOutput logs the lines that a pod has printed since any host last did so. An unfinished line
// is left for later, unless the pod has ended.
func (m *machine) logOutput(ctx context.Context, p podDir, ended bool) {
	err := withFileLock(ctx, p.path(loggedFile), func(logged *os.File) error {
		var from int64
		_, _ = fmt.Fscanf(logged, "%d", &from) // empty at first
		to, err := m.logFrom(ctx, p, from, ended)
		if err == nil && to != from {
			_, err = logged.WriteAt(fmt.Appendf(nil, "%020d\n", to), 0)
		}
		return err
	})
	if err != nil && !missing(err) && ctx.Err() == nil {
		m.warn("cannot read a pod's output", "pod", p.name(), "error", err)
	}
}

// logFrom logs the output after an offset, and returns the next offset.
func (m *machine) logFrom(ctx context.Context, p podDir, offset int64, ended bool) (int64, error) {
	f, err := os.Open(p.path(outputFile))
	if err != nil {
		return 0, err
	}
	defer f.Close()
	size, err := f.Seek(0, io.SeekEnd)
	if err != nil || size == offset {
		return offset, err
	}
	if size < offset {
		offset = 0 // the pod emptied the file, as "echo >/dev/stderr" does on Linux
	}
	if m.log.Enabled(ctx, slog.LevelInfo) {
		sp, _ := p.read() // only for the names
		log := m.log.With("pod", p.name(), "environment", sp.Record.Environment, "function", sp.Record.Function)
		offset += logLines(ctx, log, io.NewSectionReader(f, offset, min(size-offset, maxOutput)), ended)
	} else {
		offset = size
	}
	if size < maxOutput || ctx.Err() != nil {
		return offset, nil
	}
	size, err = p.emptyOutput(ctx)
	if size > offset {
		m.warn("pod output dropped", "pod", p.name(), "bytes", size-offset)
	}
	return 0, err
}

// logLines returns how many bytes it logged.
func logLines(ctx context.Context, log *slog.Logger, r io.Reader, ended bool) (n int64) {
	lines := bufio.NewReaderSize(r, maxLine)
	for ctx.Err() == nil {
		line, err := lines.ReadSlice('\n')
		if len(line) == 0 || err == io.EOF && !ended {
			break
		}
		n += int64(len(line))
		log.Info("pod output", "line", string(bytes.TrimRight(line, "\r\n")))
	}
	return n
}

// lastWords returns the end of a pod's output.
func (p podDir) lastWords() string {
	f, err := os.Open(p.path(outputFile))
	if err != nil {
		return ""
	}
	defer f.Close()
	const length = 512
	_, _ = f.Seek(-length, io.SeekEnd) // a shorter file is read from its start
	words, _ := io.ReadAll(io.LimitReader(f, length))
	return strings.TrimSpace(string(words))
}
