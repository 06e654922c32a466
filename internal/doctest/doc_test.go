// Package doctest keeps the documentation true to the code.
package doctest

import (
	"io/fs"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"
)

var (
	repository = os.DirFS("../..")
	block      = regexp.MustCompile("(?ms)^```(\\w*)\n(.*?)^```$")
	link       = regexp.MustCompile(`\]\(([^)#:]*)(#[^)]*)?\)`)
	heading    = regexp.MustCompile(`(?m)^#+ (.*)$`)
)

// read returns the text of the files whose names match.
func read(t *testing.T, pattern string) map[string]string {
	files, wanted := map[string]string{}, regexp.MustCompile(pattern)
	err := fs.WalkDir(repository, ".", func(name string, entry fs.DirEntry, err error) error {
		if name == ".git" && entry.IsDir() {
			return fs.SkipDir
		}
		if err == nil && entry.Type().IsRegular() && wanted.MatchString(name) {
			var text []byte
			text, err = fs.ReadFile(repository, name)
			files[name] = strings.ReplaceAll(string(text), "\r\n", "\n")
		}
		return err
	})
	if err != nil || len(files) == 0 {
		t.Fatalf("found %d files like %s: %v", len(files), pattern, err)
	}
	return files
}

func squash(text string) string { return strings.Join(strings.Fields(text), " ") }

// Go and YAML blocks are excerpts of files that the tests compile or apply, and each command in
// a shell block is one that a test or a script of CI runs.
func TestEveryCodeBlockIsCompiledOrRun(t *testing.T) {
	sources := map[string]string{}
	for language, pattern := range map[string]string{"go": `\.go$`, "yaml": `\.ya?ml$`, "sh": `_test\.go$|^hack/|^\.ci/`} {
		for name, text := range read(t, pattern) {
			if !strings.HasPrefix(name, "internal/doctest/") {
				text = regexp.MustCompile(`(?m)^\s*#.*`).ReplaceAllString(text, "") // a script's comment runs nothing
				sources[language] += " " + squash(text)
			}
		}
	}
	for name, text := range read(t, `\.md$`) {
		for _, match := range block.FindAllStringSubmatch(text, -1) {
			language, code := match[1], regexp.MustCompile(`(?m)(^|\s)#.*`).ReplaceAllString(match[2], "")
			pieces := []string{code}
			switch language {
			case "text", "mermaid":
				continue
			case "sh":
				if strings.Contains(sources["sh"], "follow "+name) { // hack/check-guides runs the whole page
					continue
				}
				pieces = strings.Split(code, "\n")
			}
			for _, piece := range pieces {
				if !strings.Contains(sources[language], squash(piece)) {
					t.Errorf("%s: nothing compiles or runs this %q block:\n%s", name, language, piece)
				}
			}
		}
	}
}

func TestEveryLinkLeadsSomewhere(t *testing.T) {
	pages := read(t, `\.md$`)
	for name, text := range pages {
		for _, match := range link.FindAllStringSubmatch(block.ReplaceAllString(text, ""), -1) {
			target := name
			if match[1] != "" {
				target = path.Join(path.Dir(name), match[1])
			}
			if _, err := fs.Stat(repository, target); err != nil {
				t.Errorf("%s: %v", name, err)
			}
			isAnchor := func(h []string) bool {
				words := regexp.MustCompile(`[^\w -]`).ReplaceAllString(strings.ToLower(h[1]), "")
				return "#"+strings.ReplaceAll(words, " ", "-") == match[2]
			}
			if match[2] != "" && !slices.ContainsFunc(heading.FindAllStringSubmatch(pages[target], -1), isAnchor) {
				t.Errorf("%s: %s has no heading %s", name, target, match[2])
			}
		}
		if strings.HasPrefix(name, "docs/") && !strings.Contains(pages["README.md"], "("+name+")") {
			t.Errorf("the README does not list %s", name)
		}
	}
}
