//go:build linux || darwin

package local

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/backend/backendtest"
)

func TestBackendConforms(t *testing.T) {
	t.Parallel()
	backendtest.Run(t, backendtest.Config{
		Backend:       must(New(Config{Dir: stateDir(t)})),
		Template:      role("runtime"),
		OtherTemplate: role("runtime", "other"),
		BadTemplate:   Template{},
		Crash:         func(pod backend.Pod) { check(syscall.Kill(describe(pod).PID, syscall.SIGKILL)) },
		CrashCause:    backend.Cause{Kind: backend.Exited, ExitCode: 137},
		Print:         func(pod backend.Pod, text string) { call(pod, "/print", text) },
	})
}

func TestAPodGetsItsPortFolderAndArgumentsButNotTheHostsVariables(t *testing.T) {
	t.Setenv("HOST_SECRET", "1")
	t.Setenv("PORT", "80")
	h := newHost(t, stateDir(t), "a")
	template := role("runtime", "--port={port}", `$(touch x); "a b" *`, "")
	template.Env = []string{"GREETING=a=b c"}
	pod := h.run("plain", template, backend.Ready).Pod
	got, port := describe(pod), strings.TrimPrefix(pod.Address, "127.0.0.1:")
	if diff := cmp.Diff([]string{"--port=" + port, `$(touch x); "a b" *`, ""}, got.Args); diff != "" {
		t.Error(diff)
	}
	env := slices.DeleteFunc(got.Env, func(entry string) bool {
		name, _, _ := strings.Cut(entry, "=")
		return slices.Contains([]string{"PWD", "SHLVL", "_", "__CF_USER_TEXT_ENCODING"}, name) // the system's own
	})
	slices.Sort(env)
	want := []string{"GREETING=a=b c", "HOME=" + pod.Dir, "PATH=/usr/local/bin:/usr/bin:/bin", "PORT=" + port, "RUNTIME_HOST=127.0.0.1", "RUNTIME_PORT=" + port}
	if diff := cmp.Diff(want, env); diff != "" {
		t.Error(diff)
	}
	if mode := must(os.Stat(pod.Dir)).Mode().Perm(); got.Dir != pod.Dir || mode != 0o700 {
		t.Errorf("the pod runs in %s; want %s, whose mode is %o, to be that and private", got.Dir, pod.Dir, mode)
	}

	template.InheritEnv = true
	env = describe(h.run("heir", template, backend.Ready).Pod).Env
	if !slices.Contains(env, "HOST_SECRET=1") || slices.Contains(env, "PORT=80") {
		t.Error("InheritEnv must pass on the host's variables, but not its PORT")
	}
}

func TestDeletingAPodEndsItsWholeGroupAndRemovesItsFolder(t *testing.T) {
	t.Parallel()
	for _, kind := range []string{"runtime", "stubborn"} {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			h := newHost(t, stateDir(t), "a")
			pod := h.run("p", role(kind), backend.Ready).Pod
			main, child := describe(pod).PID, spawn(pod)
			check(os.MkdirAll(filepath.Join(pod.Dir, "read-only", "inner"), 0o700))
			check(os.Chmod(filepath.Join(pod.Dir, "read-only"), 0o500))
			h.delete("p", "a")
			awaitEnd(t, main, child)
			s := folder(pod).scope()
			if left := append(must(s.list(podsDir)), must(s.list(trashDir))...); len(left) > 0 {
				t.Errorf("left %q", left)
			}
		})
	}
}

func TestARuntimeIsAskedToEndBeforeItIsKilled(t *testing.T) {
	t.Parallel()
	h := newHost(t, stateDir(t), "a")
	h.run("p", shell(`trap 'printf bye; exit' TERM; (echo up; exec sleep 60) & wait`), backend.Pending)
	eventually(t, "the runtime is up", func() bool { return len(h.lines()) > 0 })
	h.delete("p", "a")
	if diff := cmp.Diff([]string{"up", "bye"}, h.lines()); diff != "" {
		t.Error(diff)
	}
}

func TestTheGroupEndsWithItsMainProcessThoughNoHostIsWatching(t *testing.T) {
	t.Parallel()
	dir := stateDir(t)
	startOtherHost(t, "host", dir).kill()
	h := newHost(t, dir, "a")
	pod := h.await("p", backend.Ready).Pod
	h.leave()
	child := spawn(pod)
	check(syscall.Kill(describe(pod).PID, syscall.SIGKILL))
	awaitEnd(t, child)
	wantText(t, newHost(t, dir, "b").await("p", backend.Failed).Reason, "status 137 (killed)")
}

func TestAPodEndsWhenItsSupervisorIsKilled(t *testing.T) {
	t.Parallel()
	h := newHost(t, stateDir(t), "a")
	pod := h.run("p", role("runtime"), backend.Ready).Pod
	main := describe(pod).PID
	check(syscall.Kill(must(syscall.Getpgid(main)), syscall.SIGKILL))
	h.await("p", backend.Failed)
	awaitEnd(t, main)
}

func TestAFrozenPodCanBeDeleted(t *testing.T) {
	t.Parallel()
	h := newHost(t, stateDir(t), "a")
	main := describe(h.run("p", role("runtime"), backend.Ready).Pod).PID
	check(syscall.Kill(-must(syscall.Getpgid(main)), syscall.SIGSTOP))
	h.delete("p", "a")
	awaitEnd(t, main)
}

func TestAPodEndsWhenItsFolderIsRemoved(t *testing.T) {
	t.Parallel()
	dir := stateDir(t)
	h := newHost(t, dir, "a")
	main := describe(h.run("p", role("runtime"), backend.Ready).Pod).PID
	check(os.Rename(dir, dir+"-removed"))
	awaitEnd(t, main)
}

func TestAMissingCommandIsRefusedByName(t *testing.T) {
	t.Parallel()
	h := newHost(t, stateDir(t), "a")
	plain := filepath.Join(t.TempDir(), "plain")
	check(os.WriteFile(plain, nil, 0o600))
	for program, cause := range map[string]string{"no-such-program": "not found", "./missing": "no such file", plain: "permission denied"} {
		err := h.CreatePod(t.Context(), createRequest("a", "p", Template{Command: []string{program}}))
		if !errors.Is(err, backend.ErrRefused) {
			t.Errorf("got %v, want ErrRefused", err)
		}
		wantText(t, err, "Template.Command", program, cause)
	}
	if left := must(must(h.scope(testScope)).list(podsDir)); len(left) > 0 {
		t.Errorf("left %q", left)
	}
}

func TestACommandThatExitsAtOnceFailsWithItsStatusAndLastWords(t *testing.T) {
	t.Parallel()
	h := newHost(t, stateDir(t), "a")
	s := h.run("p", shell("echo no such module >&2; exit 3"), backend.Failed)
	wantText(t, s.Reason, "status 3", "no such module")
	if must(folder(s.Pod).read()).Ready {
		t.Error("the pod was ready, though it never listened")
	}
}

func TestAFunctionsOutputIsNotQuotedInAFailureEvenBeforeItsClaimIsRecorded(t *testing.T) {
	t.Parallel()
	h := newHost(t, stateDir(t), "a")
	s := h.run("p", role("runtime"), backend.Ready)
	call(s.Pod, "/print", "password\n")
	check(syscall.Kill(describe(s.Pod).PID, syscall.SIGKILL))
	if diff := cmp.Diff("the process exited with status 137 (killed)", h.await("p", backend.Failed).Reason); diff != "" {
		t.Error(diff)
	}
}

func TestAPortIsReservedUntilItsPodEnds(t *testing.T) {
	t.Parallel()
	h := newHost(t, stateDir(t), "a")
	port := must(folder(h.run("p", role("idle"), backend.Pending).Pod).read()).Port
	if _, err := reserve(port); err == nil {
		t.Error("the port of a pod that is not listening yet was given out again")
	}
	h.delete("p", "a")
	eventually(t, "the port is free", func() bool {
		f, err := reserve(port)
		f.Close()
		return err == nil
	})
}

func TestAPortInUseIsNotReserved(t *testing.T) {
	t.Parallel()
	other := must(net.Listen("tcp4", "127.0.0.1:0"))
	defer other.Close()
	if _, err := reserve(other.Addr().(*net.TCPAddr).Port); err == nil {
		t.Error("reserved a port that has a listener")
	}
}

func TestAPodWhosePortAStrangerTookIsNeverReady(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("only Linux tells who listens on a port")
	}
	t.Parallel()
	h := newHost(t, stateDir(t), "a")
	stranger := must(net.Listen("tcp4", h.run("p", role("idle"), backend.Pending).Pod.Address))
	defer stranger.Close()
	wantText(t, h.await("p", backend.Failed).Reason, "taken by a process that is not the pod's")
}

func TestARuntimeBehindAWrapperScriptIsNoStranger(t *testing.T) {
	t.Parallel()
	template := shell(`"$0" runtime; exit`)
	template.Command = append(template.Command, must(os.Executable()))
	newHost(t, stateDir(t), "a").run("p", template, backend.Ready)
}

func TestOutputIsLoggedInWholeLinesOfBoundedLength(t *testing.T) {
	t.Parallel()
	h := newHost(t, stateDir(t), "a")
	pod := h.run("p", role("runtime"), backend.Ready).Pod
	long := strings.Repeat("x", maxLine)
	call(pod, "/print", "one\r\ntw")
	eventually(t, "a line is logged", func() bool { return len(h.lines()) > 0 })
	call(pod, "/print", "o\n"+long+"rest\nunfinished")
	h.delete("p", "a")
	if diff := cmp.Diff([]string{"one", "two", long, "rest", "unfinished"}, h.lines()); diff != "" {
		t.Error(diff)
	}
}

func TestOutputDoesNotFillTheDisk(t *testing.T) {
	t.Parallel()
	h := newHost(t, stateDir(t), "a")
	h.leave()
	p := podDir(t.TempDir())
	check(os.WriteFile(p.path(outputFile), []byte(strings.Repeat(strings.Repeat("x", 8191)+"\n", maxOutput/8192+1)), 0o600))
	h.logOutput(t.Context(), p, false)
	if size := must(os.Stat(p.path(outputFile))).Size(); size != 0 {
		t.Errorf("%d bytes are left", size)
	}
	if !strings.Contains(h.logged.String(), `"bytes":8192`) {
		t.Error("the dropped line was not reported")
	}
	h.logged.Reset()
	check(os.WriteFile(p.path(outputFile), []byte("next\n"), 0o600))
	h.logOutput(t.Context(), p, false)
	if diff := cmp.Diff([]string{"next"}, h.lines()); diff != "" {
		t.Error(diff)
	}
}

func TestAnUnsafeStateFolderIsRefused(t *testing.T) {
	t.Parallel()
	const other = 12345
	for want, spoil := range map[string]func(dir string) error{
		"mode 770":         func(dir string) error { return os.Chmod(dir, 0o770) },
		"mode 707":         func(dir string) error { return os.Chmod(dir, 0o707) },
		"all can write to": func(dir string) error { return os.Chmod(filepath.Dir(dir), 0o777) },
		"not a directory":  func(dir string) error { return errors.Join(os.Remove(dir), os.WriteFile(dir, nil, 0o600)) },
		"belongs to user":  func(dir string) error { return os.Chown(dir, other, other) },
		"is a link that": func(dir string) error {
			return errors.Join(os.Remove(dir), os.Symlink(t.TempDir(), dir), os.Lchown(dir, other, other))
		},
	} {
		t.Run(want, func(t *testing.T) {
			dir := filepath.Join(t.TempDir(), "state")
			check(os.Mkdir(dir, 0o700))
			if err := spoil(dir); errors.Is(err, os.ErrPermission) {
				t.Skip("only root can give a file away")
			}
			_, err := New(Config{Dir: dir})
			wantText(t, err, "Config.Dir", dir, want)
		})
	}
}

func TestAStateFolderThatTurnsUnsafeIsRefused(t *testing.T) {
	t.Parallel()
	dir := stateDir(t)
	b := must(New(Config{Dir: dir}))
	check(os.Chmod(dir, 0o777))
	if err := b.CreateHeartbeat(t.Context(), backend.Heartbeat{Scope: testScope, Instance: "a", Beat: 1}); !errors.Is(err, backend.ErrRefused) {
		t.Errorf("got %v, want ErrRefused", err)
	}
}

func TestTheDefaultStateFolderIsTheUsersOwn(t *testing.T) {
	tmp := t.TempDir()
	t.Setenv("TMPDIR", tmp)
	must(New(Config{}))
	if mode := must(os.Stat(fmt.Sprintf("%s/poolmgr-%d", tmp, os.Geteuid()))).Mode().Perm(); mode != 0o700 {
		t.Errorf("its mode is %o", mode)
	}
}

func TestANameCannotLeaveTheStateFolder(t *testing.T) {
	t.Parallel()
	h := newHost(t, stateDir(t), "a")
	for _, name := range []string{"", "..", "../x", "a/b", "a\n"} {
		wantText(t, h.CreatePod(t.Context(), createRequest("a", name, role("idle"))), "not a DNS label")
		wantText(t, h.CreateHeartbeat(t.Context(), backend.Heartbeat{Scope: name, Instance: "a"}), "not a DNS label")
	}
}

func TestABadTemplateIsRefusedByFieldWithoutItsValue(t *testing.T) {
	t.Parallel()
	b := must(New(Config{Dir: stateDir(t)}))
	env := func(entry string) Template { return Template{Command: []string{"x"}, Env: []string{entry}} }
	for _, c := range []struct {
		template any
		want     string
	}{
		{nil, "must be a local.Template"},
		{"python3", "is string"},
		{(*Template)(nil), "nil pointer"},
		{&Template{}, "Command is required"},
		{Template{Command: []string{"x", "secret\x00"}}, "Command[1]"},
		{env("secret"), "Env[0] must be NAME=value"},
		{env("A-B=secret"), "Env[0] must be NAME=value"},
		{env("A=secret\x00"), "Env[0] contains a NUL"},
		{env("PORT=secret"), "Env[0] sets PORT"},
	} {
		_, err := b.Fingerprint(c.template)
		if wantText(t, err, c.want); strings.Contains(fmt.Sprint(err), "secret") {
			t.Errorf("%q shows a value", err)
		}
	}
}
