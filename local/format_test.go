//go:build linux || darwin

package local

import (
	"bufio"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/poolmgr/poolmgr/backend"
)

// The files under testdata/v1 are format version 1. They must never be edited to make a test pass.

// recordedState returns a copy of those files as a restart of the machine would leave them.
func recordedState(t *testing.T) string {
	dir := stateDir(t)
	check(os.Mkdir(dir, 0o700))
	check(os.CopyFS(dir, os.DirFS("testdata")))
	for _, p := range must(filepath.Glob(dir + "/v1/test/pods/*")) {
		check(syscall.Mkfifo(p+"/stop", 0o600))
		check(syscall.Mkfifo(p+"/alive", 0o600))
	}
	return must(filepath.EvalSymlinks(dir))
}

var (
	recordedHeartbeat = backend.Heartbeat{Scope: testScope, Instance: "old", Beat: 7, Dead: true, Details: `{"timeout":15}`}
	recordedRecord    = backend.Record{Owner: "old", State: backend.StateServing, Environment: "python", Fingerprint: "f1", Function: "héllo/x", Version: "2", Details: `{"mode":1}`}
)

func TestFormatVersion1IsReadAndCleanedUp(t *testing.T) {
	t.Parallel()
	dir := recordedState(t)
	serving := dir + "/v1/test/pods/serving"
	// The test plays the supervisor of the pod that still runs.
	alive, stop := must(openPipe(serving+"/alive", syscall.O_RDWR)), must(openPipe(serving+"/stop", syscall.O_RDWR))
	go func() {
		must(bufio.NewReader(stop).ReadString('\n'))
		alive.Close()
		stop.Close()
	}()
	h := newHost(t, dir, "new")

	want := backend.Status{
		Pod:    backend.Pod{Name: "serving", Address: "127.0.0.1:20001", DirectAddress: "127.0.0.1:20001", Dir: serving + "/work"},
		Record: recordedRecord,
		Phase:  backend.Ready,
	}
	if diff := cmp.Diff(want, h.seen()["serving"]); diff != "" {
		t.Error(diff)
	}
	wantText(t, h.seen()["crashed"].Reason, "status 2")
	h.view(func() {
		if diff := cmp.Diff(recordedHeartbeat, h.heartbeats["old"]); diff != "" {
			t.Error(diff)
		}
	})
	h.delete("serving", "old")
	h.delete("crashed", "old")
	check(h.DeleteHeartbeat(t.Context(), recordedHeartbeat))
	if diff := cmp.Diff([]string{"unseen"}, h.lines()); diff != "" {
		t.Error(diff)
	}
}

func TestFormatVersion1IsWritten(t *testing.T) {
	t.Parallel()
	dir := stateDir(t)
	h := newHost(t, dir, "new")
	check(h.CreateHeartbeat(t.Context(), recordedHeartbeat))
	check(h.CreatePod(t.Context(), backend.CreateRequest{Scope: testScope, Name: "serving", Template: role("runtime"), Record: recordedRecord}))
	p := folder(h.await("serving", backend.Ready).Pod)
	must(h.change(t.Context(), p, func(sp *storedPod) error { sp.Port = 20001; return nil }))
	for _, file := range []string{"/v1/test/heartbeats/old", "/v1/test/pods/serving/pod.json"} {
		if diff := cmp.Diff(string(must(os.ReadFile("testdata"+file))), string(must(os.ReadFile(dir+file)))); diff != "" {
			t.Error(diff)
		}
	}
	fingerprint := must(h.Fingerprint(Template{Command: []string{"python3", "{port}"}, Env: []string{"A=b"}, InheritEnv: true}))
	if diff := cmp.Diff("d183cb7376bd8f163150bb24d5f270b1", fingerprint); diff != "" {
		t.Error(diff)
	}
}

// The file under testdata/kept must never be edited either.
func TestKeptOutputIsReadAndWrittenAsRecorded(t *testing.T) {
	t.Parallel()
	recorded := string(must(os.ReadFile("testdata/kept/kept")))
	p := podDir(t.TempDir())
	check(os.WriteFile(p.path(outputFile), []byte("before it was emptied\n"), 0o600))
	must(p.emptyOutput(t.Context()))
	if got := string(must(os.ReadFile(p.path(keptFile)))); got != recorded {
		t.Errorf("it wrote %q, want %q", got, recorded)
	}
	check(os.WriteFile(p.path(outputFile), []byte("and after\n"), 0o600))
	h := must(p.openHistory())
	defer h.close()
	if text, _, err := h.last(t.Context()); string(text) != "before it was emptied\nand after\n" {
		t.Errorf("it read %q, %v", text, err)
	}
}

func TestFilesThatAPowerCutDamagedAreRemovedAndStraysAreKept(t *testing.T) {
	t.Parallel()
	dir := recordedState(t)
	s := scopeDir(dir + "/v1/test")
	stray := s.path(podsDir, ".DS_Store")
	for _, file := range []string{s.heartbeat("old"), s.pod("serving").path(recordFile), stray} {
		check(os.WriteFile(file, nil, 0o600))
	}
	newHost(t, dir, "new")
	eventually(t, "only what is sound is left", func() bool {
		return cmp.Equal([]string{"crashed", "new"}, append(must(s.list(podsDir)), must(s.list(heartbeatsDir))...))
	})
	if _, err := os.Stat(stray); err != nil {
		t.Error(err)
	}
}
