package unpack

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
)

// None of these tests is parallel: a fork in one would hold open the program that another has just written.

// shell runs a script in a bare environment, which keeps out the user's settings and a surrounding git repository.
func shell(t *testing.T, dir, script string) string {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), "sh", "-ec", script)
	cmd.Dir, cmd.Env = dir, []string{"PATH=" + os.Getenv("PATH"), "LC_ALL=C.UTF-8", "TZ=UTC", "HOME=" + t.TempDir()}
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v: %s", script, err, out)
	}
	return strings.TrimSpace(string(out))
}

// need skips a test unless a command succeeds.
func need(t *testing.T, command string) {
	if err := exec.CommandContext(t.Context(), "sh", "-c", command).Run(); err != nil {
		t.Skipf("%s: %v", command, err)
	}
}

// folderOf returns a folder in which "app" holds the members.
func folderOf(t *testing.T, members ...string) string {
	code, err := extract(t, tarOf(members...), roomy)
	must(err)
	dir := filepath.Dir(code)
	must(os.Rename(code, filepath.Join(dir, "app")))
	return dir
}

// unpackOut returns the folder that dir's file "out" unpacks to, having removed dir.
func unpackOut(t *testing.T, dir string) string {
	t.Helper()
	archive, err := os.ReadFile(filepath.Join(dir, "out"))
	must(err)
	must(os.RemoveAll(dir))
	if IsGzippedFile(section(archive)) {
		t.Error("it is taken for a single file")
	}
	code, err := extract(t, archive, Options{MaxBytes: 1 << 20, MaxFiles: 100, StripTopFolder: true})
	if err != nil {
		t.Fatal(err)
	}
	return code
}

func TestPackagesFromRealToolsUnpackAndRun(t *testing.T) {
	const (
		commit   = "cd app; git init -q; git add .; GIT_COMMITTER_DATE='2020-02-02 02:02:02' git -c user.name=test -c user.email= commit -qm test; "
		writestr = `import os, zipfile
with zipfile.ZipFile("out", "w") as z:
	for name in [folder + "/" + name for folder, _, names in os.walk("app") for name in names]:
		z.writestr(zipfile.ZipInfo(name, (2020, 2, 2, 2, 2, 2)), open(name).read())`
	)
	long := "lib/" + strings.Repeat("n", 120) + "=long"
	members := []string{
		"bin/run*=#!/bin/sh\necho ran", long, "link->main.py", "main.py=" + strings.Repeat("code ", 99),
		`package.json={"name":"app","version":"1.0.0"}`, "é.txt=accent",
	}
	for name, c := range map[string]struct {
		tool, script string
		followsLinks bool
		drops        string // A member that the tool cannot or will not pack.
		ownTime      bool
	}{
		"GNU tar":          {tool: "tar", script: "tar -czf out app"},
		"GNU tar of dot":   {tool: "tar", script: "tar -C app -cf out ."},
		"GNU tar, pax":     {tool: "tar", script: "tar --format=pax -czf - ./app | cat >out"},
		"GNU tar, v7":      {tool: "tar", script: "rm -r app/lib; tar --format=v7 -cf out app", drops: long},
		"GNU tar.gz, v7":   {tool: "tar", script: "rm -r app/lib; tar --format=v7 -czf out app", drops: long},
		"GNU tar, twice":   {tool: "tar", script: "tar -cf out app app; tar -rf out app"},
		"BSD tar":          {tool: "bsdtar", script: "bsdtar -czf - app | cat >out"},
		"BSD tar of macOS": {tool: "bsdtar", script: "touch ._app app/._main.py app/.DS_Store; bsdtar --format=pax -czf out ._app app"},
		"BSD tar's zip":    {tool: "bsdtar", script: "bsdtar --format=zip -cf - app | cat >out"},
		"zip":              {tool: "zip", script: "zip -qry out. app; mv out. out"},
		"zip, 64-bit":      {tool: "zip", script: "cd app; zip -qryD -fz ../out. .; mv ../out. ../out"},
		"zip, commented":   {tool: "zip", script: "echo a comment | zip -qryz out. app; mv out. out"},
		"zip, piped":       {tool: "zip", script: "zip -qr - app | cat >out", followsLinks: true},
		"zip of macOS":     {tool: "zip", script: "mkdir -p __MACOSX/app; touch __MACOSX/app/._main.py; zip -qry out. app __MACOSX; mv out. out"},
		"git tar.gz":       {tool: "git", script: commit + "git archive --format=tar.gz --prefix=app-1/ HEAD >../out"},
		"git zip":          {tool: "git", script: commit + "git archive --format=zip HEAD >../out"},
		"Python tarfile":   {tool: "python3", script: "python3 -m tarfile -c out.tgz app; mv out.tgz out"},
		"Python zipfile":   {tool: "python3", script: "python3 -m zipfile -c out app", followsLinks: true},
		"Python writestr":  {tool: "python3", script: "python3 -c '" + writestr + "'", followsLinks: true},
		"npm":              {tool: "npm", script: "npm pack --offline --no-update-notifier ./app; mv app-1.0.0.tgz out", drops: members[2], ownTime: true},
		"jar":              {tool: "jar", script: "jar cMf out app", followsLinks: true},
		"7-Zip":            {tool: "7zz", script: "7zz a -tzip -snl out.zip app; mv out.zip out"},
		"7-Zip's tar.gz":   {tool: "7zz", script: "7zz a -snl out.tar app; 7zz a out.gz out.tar; mv out.gz out"},
	} {
		t.Run(name, func(t *testing.T) {
			need(t, "command -v "+c.tool)
			dir := folderOf(t, members...)
			shell(t, dir, "find app -exec touch -h -t 202002020202.02 {} +; "+c.script)
			code := unpackOut(t, dir)

			want := slices.Clone(members)
			if c.followsLinks {
				want[2] = strings.Replace(members[3], "main.py", "link", 1)
			}
			if diff := cmp.Diff(slices.DeleteFunc(want, func(m string) bool { return m == c.drops }), list(t, code)); diff != "" {
				t.Fatalf("(-want +got):\n%s", diff)
			}
			info, err := os.Stat(filepath.Join(code, "main.py"))
			must(err)
			if !c.ownTime && !info.ModTime().Equal(time.Date(2020, 2, 2, 2, 2, 2, 0, time.UTC)) {
				t.Errorf("main.py is of %v", info.ModTime())
			}
			if got := shell(t, code, "bin/run"); got != "ran" {
				t.Errorf("the program said %q", got)
			}
		})
	}
}

func TestOtherCompressionsAreRefusedByName(t *testing.T) {
	need(t, "command -v bsdtar")
	for _, option := range []string{"--xz", "--bzip2", "--zstd", "--format=7zip"} {
		dir := folderOf(t, "a=1")
		shell(t, dir, "bsdtar "+option+" -cf out app")
		archive, err := os.ReadFile(filepath.Join(dir, "out"))
		must(err)
		if !IsArchive(section(archive)) {
			t.Errorf("%s is taken for a single file", option)
		}
		wantRefusal(t, archive, roomy, "not zip, tar or tar.gz")
	}
}

func TestAVirtualenvRunsFromItsBytecode(t *testing.T) {
	need(t, "command -v zip && python3 -c 'import pip'")
	wheel := zipOf(
		`greet.py=print("compiled")`, "greet-1.dist-info/RECORD=",
		"greet-1.dist-info/METADATA=Metadata-Version: 2.1\nName: greet\nVersion: 1\n",
		"greet-1.dist-info/WHEEL=Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
	build := t.TempDir()
	must(os.WriteFile(filepath.Join(build, "greet-1-py3-none-any.whl"), wheel, 0o600))
	// The source then changes, but not its size or time. So what it prints shows which was used.
	shell(t, build, `python3 -m venv --without-pip app/venv
		python3 -m pip --isolated --python app/venv/bin/python install --no-index --disable-pip-version-check *.whl
		file=$(echo app/venv/lib/*/site-packages/greet.py)
		sed 's/compiled/a source/' $file >changed
		touch -r $file changed; mv changed $file`)
	for _, pack := range []string{"tar -czf - app", "zip -qry out.zip app; cat out.zip"} {
		dir := t.TempDir()
		shell(t, build, "("+pack+") >'"+dir+"/out'")
		got := shell(t, unpackOut(t, dir), `venv/bin/python -c 'import greet, os; print(os.path.relpath(greet.__file__)[:5])'`)
		if got != "compiled\nvenv/" {
			t.Errorf("after %s it said %q", pack, got)
		}
	}
}
