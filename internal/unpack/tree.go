package unpack

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"math"
	"os"
	"path"
	"slices"
	"strings"
	"syscall"
)

const (
	folderMode  = 0o777 // Runtimes write beside the code, and may run as any user.
	fileMode    = 0o644
	programMode = 0o755
	unknownMode = 0o666 // What Windows says of every file, since it has no executable bit.

	maxPathBytes = 1024
	// The names and targets of all symbolic links wait in memory. They may take linkPerFile for each
	// file that Options allow, and linkSlack more. One of pnpm's takes about 120 bytes.
	linkPerFile, linkSlack = 128, 1 << 20
)

var errLeaves = errors.New("it leaves the folder")

// A tree writes entries into a folder. Symbolic links are made last, so that nothing is written
// through one, and every link's parent is a real folder.
type tree struct {
	root   *os.Root
	opts   Options
	writer *writer
	folder string // The last that was made or found.

	tally     tally
	links     map[string]string // The symbolic ones, from name to target.
	linkBytes int64

	top     string // The first element of the first path.
	wrapped bool   // Whether top is a folder that holds everything so far.
}

func newTree(root *os.Root, opts Options) *tree {
	return &tree{root: root, opts: opts, writer: newWriter(root), tally: tally{opts: opts}, links: map[string]string{}, wrapped: true}
}

func (t *tree) add(e entry) error {
	// Entries that are skipped count too: reading past them takes as long.
	if err := t.tally.add(e.size); err != nil {
		return err
	}
	name, err := cleanName(e.name)
	if err != nil {
		return err
	}
	isDir := e.mode.IsDir() || strings.HasSuffix(e.name, "/") || strings.HasSuffix(e.name, `\`)
	if isMacExtra(name) || name == "." && isDir {
		return nil
	}
	first, _, nested := strings.Cut(name, "/")
	if t.top == "" {
		t.top = first
	}
	t.wrapped = t.wrapped && first == t.top && (nested || isDir)

	if err := t.mkdir(path.Dir(name), true); err != nil {
		return err
	}
	switch {
	case isDir:
		delete(t.links, name)
		return t.mkdir(name, false)
	case e.mode.Type() == fs.ModeSymlink:
		return t.addSymlink(name, e.target)
	case !e.mode.IsRegular():
		return errors.New("it is not a file, a folder or a link")
	case e.target != "":
		return t.addHardLink(name, e.target)
	}
	delete(t.links, name)
	return t.writer.add(name, e)
}

func (t *tree) addSymlink(name, target string) error {
	most := linkSlack + linkPerFile*min(int64(t.opts.MaxFiles), math.MaxInt32)
	if t.linkBytes += int64(len(name) + len(target)); t.linkBytes > most {
		return fmt.Errorf("the archive's symbolic links take more than the limit of %d bytes, which grows with that on files", most)
	}
	t.links[strings.Clone(name)] = strings.Clone(target)
	return nil
}

func (t *tree) addHardLink(name, target string) error {
	target, err := cleanName(target)
	if err != nil || target == name { // GNU tar links a file to itself when it is named twice.
		return err
	}
	if text, ok := t.links[target]; ok {
		return t.addSymlink(name, text) // The same text, which is judged again from its new place.
	}
	delete(t.links, name)
	t.writer.await(target)
	t.writer.await(name)
	return replace(t.root, name, func() error { return t.root.Link(target, name) })
}

// mkdir makes a folder and its parents, unless they are there. One that no entry lists is implied,
// and counts towards the limit here.
func (t *tree) mkdir(name string, implied bool) error {
	if rest, ok := strings.CutPrefix(t.folder, name); name == "." || ok && (rest == "" || rest[0] == '/') {
		return nil
	}
	t.writer.await(name)
	err := t.root.Mkdir(name, folderMode)
	if errors.Is(err, fs.ErrNotExist) {
		if err = t.mkdir(path.Dir(name), true); err == nil {
			err = t.root.Mkdir(name, folderMode)
		}
	}
	if err == nil && implied {
		err = t.tally.add(0)
	} else if errors.Is(err, fs.ErrExist) {
		var info fs.FileInfo
		if info, err = t.root.Lstat(name); err == nil && !info.IsDir() {
			err = syscall.ENOTDIR
		}
	}
	if errors.Is(err, syscall.ENOTDIR) {
		return errors.New("an earlier entry on its path is not a directory")
	}
	t.folder = name
	return err
}

// finish makes the symbolic links, and returns the top folder to strip, if any.
func (t *tree) finish() (top string, err error) {
	if t.top == "" {
		return "", errors.New("the archive is empty")
	}
	if t.opts.StripTopFolder && t.wrapped {
		top = t.top
	}
	for _, name := range slices.Sorted(maps.Keys(t.links)) {
		if err := t.symlink(name, t.links[name], top); err != nil {
			return "", fmt.Errorf("link %.200q to %.200q: %w", name, t.links[name], err)
		}
	}
	return top, nil
}

// symlink makes a link that is absolute, as a virtualenv's to its interpreter, or stays in the
// folder. Once its target is cleaned, ".." comes only at the start, where it climbs real folders.
// So reading the text is enough, whatever other links the rest of the target passes through.
func (t *tree) symlink(name, target, top string) error {
	if target = strings.ReplaceAll(target, `\`, "/"); !isAbs(target) && t.climbsFromLink(name, target) {
		return errors.New(`it has ".." after another link`)
	}
	target = path.Clean(target)
	from := path.Dir(strings.TrimPrefix(name, top+"/"))
	if !isAbs(target) && climbs(path.Join(from, target)) {
		return errLeaves
	}
	return replace(t.root, name, func() error { return t.root.Symlink(target, name) })
}

// climbsFromLink reports whether cleaning a link's target could change where it leads.
func (t *tree) climbsFromLink(name, target string) bool {
	at, passed := path.Dir(name), false
	for element := range strings.SplitSeq(target, "/") {
		if passed && element == ".." {
			return true
		}
		at = path.Join(at, element)
		_, link := t.links[at]
		passed = passed || link
	}
	return false
}
