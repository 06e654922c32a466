package unpack

import (
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

var (
	tight = Options{MaxBytes: 4096, MaxFiles: 16}
	seeds = []string{"top/ top/a=1 top/d/b*=22 top/d/l->../a", `..\a=1`, "d/up->.. d/up/l->.. x->d/up/l", "a=1 b=>a a=2 ._a=3", "d/l->../a d/m=>d/l l=>d/m l=1 r->/"}
)

// FuzzBytes feeds the readers anything at all.
func FuzzBytes(f *testing.F) {
	for _, members := range seeds {
		for _, pack := range formats {
			f.Add(pack(split(members)...), true)
		}
	}
	f.Fuzz(checkContained)
}

// FuzzMembers makes sound archives of odd members, which checksums keep FuzzBytes from reaching.
func FuzzMembers(f *testing.F) {
	for _, members := range seeds {
		f.Add(members, true)
	}
	f.Fuzz(func(t *testing.T, members string, strip bool) {
		var archive []byte
		func() {
			defer func() { _ = recover() }() // The writer refuses some names.
			archive = tarOf(split(members)...)
		}()
		checkContained(t, archive, strip)
	})
}

func checkContained(t *testing.T, archive []byte, strip bool) {
	opts := tight
	opts.StripTopFolder = strip
	dir, err := extract(t, archive, opts)
	if err != nil {
		return
	}
	dir, err = filepath.EvalSymlinks(dir)
	must(err)
	files, size := -1, int64(0)
	var seen []fs.FileInfo
	var links []string
	must(filepath.Walk(dir, func(path string, info fs.FileInfo, err error) error {
		if err != nil {
			return err
		}
		files++
		if info.Mode().IsRegular() && !slices.ContainsFunc(seen, func(other fs.FileInfo) bool { return os.SameFile(info, other) }) {
			size, seen = size+info.Size(), append(seen, info)
		}
		if target, _ := os.Readlink(path); filepath.IsAbs(target) {
			return os.Remove(path) // It may lead anywhere, and so may a link through it.
		} else if target != "" {
			links = append(links, path)
		}
		return nil
	}))
	for _, path := range links {
		if real, err := filepath.EvalSymlinks(path); err == nil && !strings.HasPrefix(real+"/", dir+"/") {
			t.Errorf("%s leads to %s", path, real)
		}
	}
	if files > opts.MaxFiles || size > opts.MaxBytes {
		t.Errorf("%d files of %d bytes are past the limits", files, size)
	}
}
