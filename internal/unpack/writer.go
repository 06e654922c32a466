package unpack

import (
	"bytes"
	"cmp"
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"strings"
	"syscall"
	"time"
)

const (
	// A batch is large enough to be worth a goroutine, and to keep most of a folder to itself:
	// the system makes one file at a time in each.
	batchBytes = 128 << 10
	batchFiles = 128
	maxBatches = 4 // That are being written at once.
)

// A writer makes files in folders that exist, several at a time, while its caller reads on. The
// result is as if they were made in order, provided that the caller awaits a name before it does
// anything else with it. It is for one goroutine, which must call wait in the end.
type writer struct {
	root    *os.Root
	filling *batch
	running []*batch        // Oldest first.
	pending map[string]bool // The files of all those, by fold.
	err     error           // Of the earliest file that failed.
}

// A batch is a run of files that one goroutine writes.
type batch struct {
	files   []file
	content bytes.Buffer
	done    chan error
}

type file struct {
	name     string
	mode     fs.FileMode
	modified time.Time
	content  []byte
	rest     io.Reader // What follows content, in a file too large for a batch.
}

// fold gives one key to names that are one file on a disk that ignores case.
func fold(name string) string { return strings.ToLower(name) }

func newWriter(root *os.Root) *writer {
	return &writer{root: root, filling: new(batch), pending: map[string]bool{}}
}

// add reads an entry's content, and has it written under a clean name.
func (w *writer) add(name string, e entry) error {
	w.await(name)
	if b := w.filling; len(b.files) == batchFiles || e.size > int64(batchBytes-b.content.Len()) {
		w.start()
	}
	b := w.filling
	from := b.content.Len()
	if _, err := b.content.ReadFrom(io.LimitReader(e.body, batchBytes+1)); err != nil {
		return err
	}
	f := file{name: name, mode: fileMode, modified: e.modified, content: b.content.Bytes()[from:]}
	if e.mode&0o111 != 0 || e.mode == unknownMode && (has(f.content, 0, "#!") || has(f.content, 0, "\x7fELF")) {
		f.mode = programMode
	}
	if len(f.content) > batchBytes {
		defer b.content.Truncate(from)
		f.rest = e.body
		return f.write(w.root, name)
	}
	f.name = strings.Clone(name) // A name may be part of a tar's header of a megabyte.
	b.files, w.pending[fold(f.name)] = append(b.files, f), true
	return nil
}

// await returns once no file of this name is on its way.
func (w *writer) await(name string) {
	if w.pending[fold(name)] {
		w.wait()
	}
}

// wait returns once every file has been written, or has failed.
func (w *writer) wait() {
	w.start()
	for len(w.running) > 0 {
		w.collect()
	}
}

// start begins to write the batch that was being filled.
func (w *writer) start() {
	b := w.filling
	if len(b.files) == 0 {
		return
	}
	if len(w.running) == maxBatches {
		w.filling = w.collect()
	} else {
		w.filling = new(batch)
	}
	b.done, w.running = make(chan error, 1), append(w.running, b)
	go func() { b.done <- writeFiles(w.root, b.files) }()
}

// collect waits for the oldest batch, and returns it empty.
func (w *writer) collect() *batch {
	b := w.running[0]
	w.running, w.err = w.running[1:], cmp.Or(w.err, <-b.done)
	for _, f := range b.files {
		delete(w.pending, fold(f.name))
	}
	b.files = b.files[:0]
	b.content.Reset()
	return b
}

// writeFiles opens a folder once for each run of its files.
func writeFiles(root *os.Root, files []file) error {
	for len(files) > 0 {
		folder := path.Dir(files[0].name)
		dir, err := root.OpenRoot(folder)
		if err != nil {
			return entryError(files[0].name, err)
		}
		for ; len(files) > 0 && path.Dir(files[0].name) == folder; files = files[1:] {
			if err := files[0].write(dir, path.Base(files[0].name)); err != nil {
				_ = dir.Close()
				return entryError(files[0].name, err)
			}
		}
		_ = dir.Close()
	}
	return nil
}

func (f file) write(dir *os.Root, name string) error {
	var out *os.File
	err := replace(dir, name, func() (err error) {
		// O_NONBLOCK means nothing to a file, but saves the four calls with which os would set and clear it.
		out, err = dir.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL|syscall.O_NONBLOCK, f.mode)
		return err
	})
	if err != nil {
		return err
	}
	if _, err = out.Write(f.content); err == nil && f.rest != nil {
		_, err = io.Copy(out, f.rest)
	}
	if err := cmp.Or(err, out.Close()); err != nil {
		return err
	}
	return dir.Chtimes(name, time.Time{}, f.modified) // Python uses bytecode only if its source has the time that it had.
}

var errBoth = errors.New("it is both a file and a folder")

// replace runs create, and lets a later file win over an earlier one of the same name, as tar does.
func replace(dir *os.Root, name string, create func() error) error {
	err := create()
	if !errors.Is(err, fs.ErrExist) {
		return err
	}
	if info, statErr := dir.Lstat(name); statErr != nil || info.IsDir() {
		return errBoth
	}
	if err := dir.Remove(name); err != nil {
		return err
	}
	return create()
}
