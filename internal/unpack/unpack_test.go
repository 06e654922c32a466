package unpack

import (
	"archive/tar"
	"archive/zip"
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

var split = strings.Fields

func TestArchivesUnpackAsTheirMakersMeant(t *testing.T) {
	long := strings.Repeat("long", 40)
	for name, c := range map[string]struct {
		members, want string
		strip         bool
	}{
		"plain":             {members: "a=1 d/ d/b*=2 empty/ x/y/z= c=3", want: "a=1 c=3 d/b*=2 empty/ x/y/z="},
		"dot prefixes":      {members: "./ ./a=1 ./d//b=2 d/../c=3", want: "a=1 c=3 d/b=2"},
		"backslashes":       {members: `d\ d\e\a=1 .\b=2`, want: "b=2 d/e/a=1"},
		"long and Greek":    {members: long + "/λ=1", want: long + "/λ=1"},
		"folder last":       {members: "d/a=1 d/", want: "d/a=1"},
		"later wins":        {members: "a*=1 b=2 a=3", want: "a=3 b=2"},
		"links":             {members: "bin/x->../lib/./x lib/x=1 here->. lost->nowhere", want: "bin/x->../lib/x here->. lib/x=1 lost->nowhere"},
		"absolute link":     {members: "bin/python3->/usr/bin/python3 bin/python->python3 root->/", want: "bin/python->python3 bin/python3->/usr/bin/python3 root->/"},
		"link twice":        {members: "l->a l->b", want: "l->b"},
		"link, then file":   {members: "a=1 l->a l=2", want: "a=1 l=2"},
		"file, then link":   {members: "a=1 l=2 l->a", want: "a=1 l->a"},
		"link via link":     {members: "here->. l->d/../here/x", want: "here->. l->here/x"},
		"link, then folder": {members: "l->a l/ l/b=1", want: "l/b=1"},
		"macOS":             {members: "._top=m top/a=1 top/._a=m top/.DS_Store=m __MACOSX/ __MACOSX/top/._a=m", want: "a=1", strip: true},
		"top kept":          {members: "top/a=1", want: "top/a=1"},
		"top stripped":      {members: "./ ./top/ ./top/top/a=1 ./top/l->top/a", want: "l->top/a top/a=1", strip: true},
		"two tops":          {members: "one/a=1 two/b=2", want: "one/a=1 two/b=2", strip: true},
		"top is a file":     {members: "a=1", want: "a=1", strip: true},
		"top is one link":   {members: "a->.", want: "a->.", strip: true},
	} {
		for format, pack := range formats {
			t.Run(name+" "+format, func(t *testing.T) {
				opts := roomy
				opts.StripTopFolder = c.strip
				wantMembers(t, pack(split(c.members)...), opts, split(c.want)...)
			})
		}
	}
}

func TestBadEntriesAreRefused(t *testing.T) {
	const leaves = "leaves the folder"
	for members, text := range map[string]string{
		"../a=1":                         leaves,
		"d/../../a=1":                    leaves,
		`..\a=1`:                         leaves,
		"/a=1":                           leaves,
		`C:\a=1`:                         leaves,
		"l->..":                          leaves,
		"l->C:/../../a":                  leaves,
		"d/l->../../a a=1":               leaves,
		"top/l->../top/a top/a=1":        leaves, // Once top is stripped.
		"d/up->.. d/up/l->../a x=1":      "both a file and a folder",
		"l->d l/a=1 d/":                  "both a file and a folder",
		"a->d/e b->a/../f":               "after another link",
		"a=1 a/b=2":                      "not a directory",
		"a/b=2 a=1":                      "both a file and a folder",
		".=1":                            "both a file and a folder",
		"./ __MACOSX/":                   "empty",
		strings.Repeat("d/", 512) + "a=": "limit of 1024 bytes",
		strings.Repeat("d/", 101) + "a=": "limit of 100 files",
	} {
		for format, pack := range formats {
			t.Run(members[:min(30, len(members))]+" "+format, func(t *testing.T) {
				opts := roomy
				opts.StripTopFolder = true
				wantRefusal(t, pack(split(members)...), opts, text)
			})
		}
	}
}

func TestHardLinksReachOnlyEarlierFiles(t *testing.T) {
	wantMembers(t, tarOf("a*=1", "d/b=>./a", "a=>a"), roomy, "a*=1", "d/b*=1")
	wantRefusal(t, tarOf("b=>../a"), roomy, "leaves the folder")
	wantRefusal(t, tarOf("b=>a", "a=1"), roomy, "no such file")
	wantMembers(t, tarOf("a=1", "b->a", "b=>a", "a=2"), roomy, "a=2", "b=1")
}

func TestAHardLinkToASymbolicLinkIsJudgedFromItsOwnPlace(t *testing.T) {
	wantMembers(t, tarOf("d/l->../a", "e/m=>d/l", "d/l->b"), roomy, "d/l->b", "e/m->../a")
	wantRefusal(t, tarOf("d/l->../a", "b=>d/l"), roomy, "leaves the folder")
}

func TestAnAbsoluteLinkIsNeverFollowed(t *testing.T) {
	outside := t.TempDir()
	must(os.WriteFile(filepath.Join(outside, "a"), []byte("mine"), 0o600))
	folder, file := "l->"+outside, "l->"+outside+"/a"
	for _, next := range []string{"l/a=1", "l/b=1", "l/d/", "l/m->a", "h=>l/a"} {
		wantRefusal(t, tarOf(folder, next), roomy, "")
	}
	wantMembers(t, tarOf(file, "l=1"), roomy, "l=1")
	wantMembers(t, tarOf(file, "h=>l", "h=1"), roomy, "h=1", file)
	if got := list(t, outside); !slices.Equal(got, []string{"a=mine"}) {
		t.Errorf("the other folder holds %q", got)
	}
}

// Each name comes again in later batches, as a small file, one too large for a batch, or a link.
func TestFilesWrittenInParallelEndAsIfWrittenInOrder(t *testing.T) {
	const names = batchFiles + 30
	var members []string
	want := map[string]string{}
	for i := range 5 * names {
		name, rest := fmt.Sprintf("d%d/f%03d", i%names%3, i%names), fmt.Sprint("=", i)
		switch {
		case i%101 == 0:
			rest += strings.Repeat("x", batchBytes)
		case i%7 == 0:
			rest = fmt.Sprint("->", i)
		}
		members, want[name] = append(members, name+rest), rest
		if i%43 == 0 {
			hard := fmt.Sprintf("d0/h%03d", i)
			members, want[hard] = append(members, hard+"=>"+name), rest
		}
	}
	var listing []string
	for name, rest := range want {
		listing = append(listing, name+rest)
	}
	slices.Sort(listing)
	wantMembers(t, tarOf(members...), Options{MaxBytes: 1 << 30, MaxFiles: 1 << 20}, listing...)
}

func TestAZipsIndexHasALimitThatGrowsWithTheLimitOnFiles(t *testing.T) {
	var archive bytes.Buffer
	w := zip.NewWriter(&archive)
	for range 100 {
		_, err := w.CreateHeader(&zip.FileHeader{Name: "a", Comment: strings.Repeat("x", 60_000)})
		must(err)
	}
	must(w.Close())
	wantMembers(t, archive.Bytes(), Options{MaxBytes: 1, MaxFiles: 20_000}, "a=")

	for text, archive := range map[string][]byte{
		"index is larger than the limit of 1080576 bytes": archive.Bytes(),
		"limit of 100 files":                              zipOf(slices.Repeat([]string{"a/"}, 40_000)...),
	} {
		r := &countingReader{Reader: bytes.NewReader(archive)}
		_, err := readIndex(io.NewSectionReader(r, 0, r.Size()), roomy)
		if err == nil || !strings.Contains(err.Error(), text) || r.read > len(archive)/3 {
			t.Errorf("got %v after %d of %d bytes, want an early error with %q", err, r.read, len(archive), text)
		}
	}
}

func TestSymbolicLinksHaveALimitThatGrowsWithTheLimitOnFiles(t *testing.T) {
	link := "l->" + strings.Repeat("x", 200)
	archive := tarOf(slices.Repeat([]string{link}, 15_000)...)
	wantRefusal(t, archive, Options{MaxBytes: 1 << 30, MaxFiles: 15_000}, "symbolic links take more than the limit")
	wantMembers(t, archive, Options{MaxBytes: 1 << 30, MaxFiles: 20_000}, link)
}

type countingReader struct {
	*bytes.Reader
	read int
}

func (c *countingReader) ReadAt(p []byte, offset int64) (int, error) {
	c.read += len(p)
	return c.Reader.ReadAt(p, offset)
}

func TestArchivesAsWindowsWritesThemUnpack(t *testing.T) {
	const readOnly, folder, toBackUp, ntfs = 0x01, 0x10, 0x20, 11 << 8
	trueName := func(legacy, name string) []byte {
		return append(binary.LittleEndian.AppendUint32([]byte{'u', 'p', byte(5 + len(name)), 0, 1}, crc32.ChecksumIEEE([]byte(legacy))), name...)
	}
	for want, h := range map[string]zip.FileHeader{
		"bin/run*=#!/bin/sh": {Name: `bin\run`, ExternalAttrs: toBackUp},
		"tool*=\x7fELF":      {Name: "tool", ExternalAttrs: readOnly, CreatorVersion: ntfs},
		"main.py=code":       {Name: "main.py", ExternalAttrs: toBackUp},
		"empty/":             {Name: "empty", ExternalAttrs: folder},
		"Çé²=1":              {Name: "\x80\x82\xfd"},
		"я=1":                {Name: "\xef", Extra: trueName("\xef", "я")},
		"renamed=1":          {Name: "renamed", Extra: trueName("\xef", "я")},
	} {
		_, content, _ := strings.Cut(want, "=")
		h.CRC32, h.CompressedSize64, h.UncompressedSize64 = crc32.ChecksumIEEE([]byte(content)), uint64(len(content)), uint64(len(content))
		wantMembers(t, rawZip(&h, content), roomy, want)
	}
	wantRefusal(t, rawZip(&zip.FileHeader{Name: "a", Extra: trueName("a", "../a")}, ""), roomy, "leaves the folder")

	for mode, want := range map[int64]string{0o666: "run*=#!", 0o644: "run=#!"} {
		wantMembers(t, append(header(&tar.Header{Name: "run", Mode: mode, Size: 2}), "#!"+strings.Repeat("\x00", 510)...), roomy, want)
	}
}

func TestAGzipMayHaveSeveralMembersAndPadding(t *testing.T) {
	plain := tarOf("a=1", "b=2")
	for _, padding := range []int{0, 1, 5, 512} {
		wantMembers(t, slices.Concat(gzipOf(plain[:700]), gzipOf(plain[700:]), make([]byte, padding)), roomy, "a=1", "b=2")
	}
}

func TestLimitsHoldToTheByteAndTheFile(t *testing.T) {
	for format, pack := range formats {
		t.Run(format, func(t *testing.T) {
			archive := pack("a=12", "b=345")
			wantMembers(t, archive, Options{MaxBytes: 5, MaxFiles: 2}, "a=12", "b=345")
			wantRefusal(t, archive, Options{MaxBytes: 4, MaxFiles: 2}, "limit of 4 bytes")
			wantRefusal(t, archive, Options{MaxBytes: 5, MaxFiles: 1}, "limit of 1 files")
		})
	}
}

func TestAnArchivePastALimitIsRefusedBeforeMuchIsWritten(t *testing.T) {
	members := slices.Repeat([]string{"a=1"}, 2*surveyAfter)
	for _, pack := range formats {
		archive := section(pack(members...))
		for _, opts := range []Options{{MaxBytes: 1 << 20, MaxFiles: len(members) - 1}, {MaxBytes: int64(len(members)) - 1, MaxFiles: 1 << 20}} {
			visited := 0
			err := detect(archive)(archive, opts, func(entry) error { visited++; return nil })
			if err == nil || !strings.Contains(err.Error(), "limit") || visited >= surveyAfter {
				t.Errorf("got %v after %d entries, want an early refusal", err, visited)
			}
		}
	}
	wantMembers(t, tarGzipOf(append(members[:surveyAfter], "z=last")...), Options{MaxBytes: 1000, MaxFiles: 1000}, "a=1", "z=last")
}

func header(h *tar.Header) []byte {
	var out bytes.Buffer
	must(tar.NewWriter(&out).WriteHeader(h))
	return out.Bytes()
}

func rawZip(h *zip.FileHeader, packed string) []byte {
	var out bytes.Buffer
	w := zip.NewWriter(&out)
	f, err := w.CreateRaw(h)
	must(err)
	_, _ = f.Write([]byte(packed))
	must(w.Close())
	return out.Bytes()
}

func TestBrokenArchivesAreRefusedWithTheCause(t *testing.T) {
	wrongSum := tarGzipOf("a=1")
	wrongSum[len(wrongSum)-5]++
	undercounted := zipOf("a=1", "b=2")
	undercounted[len(undercounted)-12]--
	for name, c := range map[string]struct {
		archive []byte
		text    string
	}{
		"no archive":       {[]byte("print(1)"), "not zip, tar or tar.gz"},
		"gzip of no tar":   {gzipOf([]byte("print(1)")), "reading tar"},
		"gzip's checksum":  {wrongSum, "checksum"},
		"tar cut short":    {tarOf("a=12345")[:514], "unexpected EOF"},
		"endless padding":  {gzipOf(append(tarOf("a=1"), make([]byte, 8<<20)...)), "limit of"},
		"huge tar entry":   {header(&tar.Header{Name: "a", Size: 1 << 50}), "limit of"},
		"device":           {header(&tar.Header{Name: "a", Typeflag: tar.TypeChar}), "not a file"},
		"zip cut short":    {zipOf("a=1")[:60], "damaged"},
		"zip's checksum":   {bytes.Replace(zipOf("a=first"), []byte("first"), []byte("frost"), 1), "damaged"},
		"zip undercounted": {undercounted, "damaged"},
		"zip understated":  {rawZip(&zip.FileHeader{Name: "a", CompressedSize64: 4, UncompressedSize64: 1}, "1234"), "damaged"},
		"huge zip entry":   {rawZip(&zip.FileHeader{Name: "a", UncompressedSize64: 1 << 63}, ""), "limit of"},
		"encrypted":        {rawZip(&zip.FileHeader{Name: "a", Flags: 1}, ""), "encrypted"},
		"bzip2 in a zip":   {rawZip(&zip.FileHeader{Name: "a", Method: 12}, ""), "compression method is 12"},
		"zero in a name":   {zipOf("a\x00b=1"), "zero byte"},
	} {
		t.Run(name, func(t *testing.T) { wantRefusal(t, c.archive, Options{MaxBytes: 1000, MaxFiles: 1200}, c.text) })
	}
}

func TestSourceCodeIsNotTakenForAnArchive(t *testing.T) {
	for _, text := range []string{"", "P", "PK = 1", "BZh = 1", strings.Repeat(" ", 256) + "mustard = 1", strings.Repeat("0", 2000), strings.Repeat("\x00", 2000)} {
		if IsArchive(section([]byte(text))) {
			t.Errorf("%q is taken for an archive", text)
		}
	}
}

type cancelOnRead struct {
	*bytes.Reader
	cancel func()
}

func (c cancelOnRead) ReadAt(p []byte, offset int64) (int, error) {
	if offset > 0 {
		c.cancel()
	}
	return c.Reader.ReadAt(p, offset)
}

func TestExtractionStopsWhenItsContextEnds(t *testing.T) {
	for _, pack := range []func(...string) []byte{tarOf, zipOf} {
		ctx, cancel := context.WithCancel(t.Context())
		archive := bytes.NewReader(pack("a=" + strings.Repeat("x", 200_000)))
		parent, err := os.OpenRoot(t.TempDir())
		must(err)
		err = Extract(ctx, parent, "code", io.NewSectionReader(cancelOnRead{archive, cancel}, 0, archive.Size()), roomy)
		if !errors.Is(err, context.Canceled) {
			t.Errorf("got %v, want the context's error", err)
		}
		must(parent.Close())
	}
}
