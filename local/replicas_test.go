//go:build linux || darwin

package local

import (
	"context"
	"errors"
	"os"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/poolmgr/poolmgr/backend"
)

// The file under testdata/replicas must never be edited to make a test pass.
const recordedTableFile = "/v1/test/table"

var recordedTable = backend.Table{Scope: testScope, Revision: 2, Details: `{"format":1,"holders":["iaaaaaaaaaaaa"],"shards":[[0,1]]}`}

func replicated(dir string) backend.Replicated {
	return must(New(Config{Dir: dir})).(backend.Replicated)
}

func recordedTableState(t *testing.T) string {
	dir := stateDir(t)
	check(os.Mkdir(dir, 0o700))
	check(os.CopyFS(dir, os.DirFS("testdata/replicas")))
	return dir
}

func TestTheRecordedTableIsRead(t *testing.T) {
	t.Parallel()
	if diff := cmp.Diff(recordedTable, must(replicated(recordedTableState(t)).ReadTable(t.Context(), testScope))); diff != "" {
		t.Error(diff)
	}
}

func TestTheTableIsWrittenAsRecorded(t *testing.T) {
	t.Parallel()
	dir := stateDir(t)
	b := replicated(dir)
	check(b.ReplaceTable(t.Context(), backend.Table{Scope: testScope, Revision: 1}))
	check(b.ReplaceTable(t.Context(), recordedTable))
	if diff := cmp.Diff(string(must(os.ReadFile("testdata/replicas"+recordedTableFile))), string(must(os.ReadFile(dir+recordedTableFile)))); diff != "" {
		t.Error(diff)
	}
}

func TestADamagedTableIsMadeAgain(t *testing.T) {
	t.Parallel()
	for _, text := range []string{"", `{"revision":2,"det`, `{"revision":2,"details":7}`, `{"revision":-1}`} {
		dir := recordedTableState(t)
		check(os.WriteFile(dir+recordedTableFile, []byte(text), 0o600))
		b := replicated(dir)
		if got := must(b.ReadTable(t.Context(), testScope)); got != (backend.Table{Scope: testScope}) {
			t.Errorf("the file %q reads as %+v, want no table", text, got)
		}
		check(b.ReplaceTable(t.Context(), backend.Table{Scope: testScope, Revision: 1}))
	}
}

func TestHostsThatRaceForTheTableWinEachRevisionOnceAndSeeTheLast(t *testing.T) {
	t.Parallel()
	const hosts, last = 3, 40
	dir, wins := stateDir(t), make(chan int)
	for range hosts {
		go func() {
			b, won := replicated(dir), 0
			for revision := range int64(last) {
				if err := b.ReplaceTable(t.Context(), backend.Table{Scope: testScope, Revision: revision + 1}); err == nil {
					won++
				} else if !errors.Is(err, backend.ErrConflict) {
					t.Error(err)
				}
			}
			wins <- won
		}()
	}
	ctx, cancel := context.WithTimeout(t.Context(), 100*pollInterval)
	defer cancel()
	err := replicated(dir).WatchTable(ctx, testScope, func(table backend.Table) {
		if table.Revision == last {
			cancel()
		}
	})
	total := 0
	for range hosts {
		total += <-wins
	}
	if total != last || !errors.Is(err, context.Canceled) {
		t.Errorf("%d writes won and the watch returned %v, want %d and the last one seen", total, err, last)
	}
}

func TestReplicasRefuseAStateFolderThatIsNoLongerPrivate(t *testing.T) {
	t.Parallel()
	dir := recordedTableState(t)
	b := replicated(dir)
	check(os.Chmod(dir, 0o777))
	_, readErr := b.ReadTable(t.Context(), testScope)
	_, _, listErr := b.List(t.Context(), testScope)
	for i, err := range []error{
		readErr, listErr, b.ReplaceTable(t.Context(), backend.Table{Scope: testScope, Revision: 3}),
		b.WatchTable(t.Context(), testScope, func(backend.Table) { t.Error("the table was reported") }),
	} {
		if !errors.Is(err, backend.ErrRefused) {
			t.Errorf("call %d returned %v, want ErrRefused", i, err)
		}
	}
}
