//go:build linux || darwin

package local

import (
	"fmt"
	"io"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/poolmgr/poolmgr/backend"
)

func (h *host) output(name string, lines int, follow bool) io.Reader {
	r := must(h.ReadOutput(h.t.Context(), backend.OutputRequest{Scope: testScope, Name: name, Lines: lines, Follow: follow}))
	h.t.Cleanup(func() { r.Close() })
	return r
}

func wantNext(t *testing.T, r io.Reader, want string) {
	t.Helper()
	got := make([]byte, len(want))
	if n, err := io.ReadFull(r, got); string(got) != want {
		t.Fatalf("read %.60q and %v, want %.60q", got[:n], err, want)
	}
}

func wantRest(t *testing.T, r io.Reader, want string) {
	t.Helper()
	if got := string(must(io.ReadAll(r))); got != want {
		t.Fatalf("read %d bytes, %.60q, want %d, %.60q", len(got), got, len(want), want)
	}
}

func TestAnotherHostFollowsAPodAndLearnsItsExitCode(t *testing.T) {
	t.Parallel()
	dir := stateDir(t)
	a, b := newHost(t, dir, "a"), newHost(t, dir, "b")
	pod := a.run("p", role("runtime"), backend.Ready).Pod
	a.leave()
	call(pod, "/print", "one\ntwo\n")
	r := b.output("p", 1, true)
	call(pod, "/print", "unfinished")
	check(syscall.Kill(describe(pod).PID, syscall.SIGKILL))
	wantRest(t, r, "two\nunfinished")
	if got := b.await("p", backend.Failed).Cause; got != (backend.Cause{Kind: backend.Exited, ExitCode: 137}) {
		t.Errorf("the cause is %+v", got)
	}
}

func TestAFollowerGetsWhatAPodPrintsAsItIsDeleted(t *testing.T) {
	t.Parallel()
	h := newHost(t, stateDir(t), "a")
	h.run("p", shell(`exec 2>&-; trap 'echo bye; exit' TERM; echo hello; sleep 60 & wait`), backend.Pending)
	r := h.output("p", 0, true)
	wantNext(t, r, "hello\n")
	h.delete("p", "a")
	wantRest(t, r, "bye\n")
}

func TestAPodThatWasKilledWithItsSupervisorHasNoCause(t *testing.T) {
	t.Parallel()
	h := newHost(t, stateDir(t), "a")
	if got := h.run("p", shell("kill -s KILL 0"), backend.Failed).Cause; got != (backend.Cause{}) {
		t.Errorf("the cause is %+v", got)
	}
}

func TestTheEndOfTheOutputOutlastsTheEmptyingOfItsFile(t *testing.T) {
	t.Parallel()
	h := newHost(t, stateDir(t), "a")
	pod := h.run("p", role("runtime"), backend.Ready).Pod
	h.leave() // so that the test says when the file is emptied
	p, follower := folder(pod), h.output("p", 0, true)
	for round := range 2 {
		flood := strings.Repeat(strings.Repeat("x", 8191)+"\n", maxOutput/8192)
		call(pod, "/print", flood)
		wantNext(t, follower, flood)
		before, after := fmt.Sprintln("before", round), fmt.Sprintln("after", round)
		call(pod, "/print", before)
		h.logOutput(t.Context(), p, false)
		call(pod, "/print", after)
		wantNext(t, follower, before+after)
		wantRest(t, h.output("p", 2, false), before+after)
		all := flood + before + after
		wantRest(t, h.output("p", 0, false), all[len(all)-maxKept:])
		if size := must(os.Stat(p.path(outputFile))).Size() + must(os.Stat(p.path(keptFile))).Size(); size > maxKept+100 {
			t.Errorf("%d bytes are on disk", size)
		}
	}
	check(os.Truncate(p.path(outputFile), 0)) // as the first release does
	call(pod, "/print", "new\n")
	wantNext(t, follower, "new\n")
}

func TestTheOutputAndExitCodeOfFormatVersion1AreRead(t *testing.T) {
	t.Parallel()
	h := newHost(t, recordedState(t), "new")
	wantRest(t, h.output("crashed", 0, true), "seen\nunseen\n")
	if got := h.seen()["crashed"].Cause; got != (backend.Cause{Kind: backend.Exited, ExitCode: 2}) {
		t.Errorf("the cause is %+v", got)
	}
}
