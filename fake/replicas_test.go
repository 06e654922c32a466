package fake_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/fake"
)

func table(revision int64) backend.Table { return backend.Table{Scope: "s", Revision: revision} }

// watchTable is like watch, for the table.
func watchTable(t *testing.T, b *fake.Backend) func(want ...string) {
	lines, start := make(chan string, 10), time.Now()
	add := func(what any) { lines <- fmt.Sprint(time.Since(start), " ", what) }
	go func() { add(b.WatchTable(t.Context(), "s", func(table backend.Table) { add(table.Revision) })) }()
	synctest.Wait()
	return func(want ...string) {
		t.Helper()
		time.Sleep(time.Minute)
		var got []string
		for len(lines) > 0 {
			got = append(got, <-lines)
		}
		equal(t, want, got)
	}
}

func TestAConnectionsFaultsApplyToTheTable(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		good := fake.New()
		bad := good.Connect()
		equal(t, nil, good.ReplaceTable(t.Context(), table(1)))
		bad.SetLag(3 * time.Second)
		expectGood, expectBad := watchTable(t, good), watchTable(t, bad)
		equal(t, nil, bad.ReplaceTable(t.Context(), table(2)))
		stored, _ := bad.ReadTable(t.Context(), "s")
		equal(t, table(2), stored)
		create(t, good, "a") // a pod's events are not for these watches
		good.Remove("a")
		expectGood("0s 1", "0s 2")
		expectBad("3s 1", "3s 2")

		equal(t, nil, good.ReplaceTable(t.Context(), table(3)))
		bad.BreakWatches()
		expectBad("2m0s fake: the watch broke")

		expectBad = watchTable(t, bad)
		bad.SetOutage(true)
		_, readErr := bad.ReadTable(t.Context(), "s")
		_, _, listErr := bad.List(t.Context(), "s")
		for _, err := range []error{readErr, listErr, bad.ReplaceTable(t.Context(), table(4))} {
			equal(t, "fake: the cluster cannot be reached", fmt.Sprint(err))
		}
		expectBad("0s fake: the cluster cannot be reached")
		watchTable(t, bad)("0s fake: the cluster cannot be reached")
		expectGood("2m0s 3")
		equal(t, []backend.Table{table(3)}, bad.Tables())
	})
}

func TestAHookSeesTheCallsOfReplicasAndCanLandThemLate(t *testing.T) {
	b := fake.New()
	var (
		calls []fake.Call
		late  sync.WaitGroup
	)
	b.SetHook(func(_ context.Context, call fake.Call, do func() error) error {
		if calls = append(calls, call); call.Op != fake.OpWatchTable {
			late.Go(func() { equal(t, nil, do()) })
		}
		return io.EOF
	})
	_, readErr := b.ReadTable(t.Context(), "s")
	_, _, listErr := b.List(t.Context(), "s")
	for _, err := range []error{readErr, listErr, b.ReplaceTable(t.Context(), table(1)), b.WatchTable(t.Context(), "s", func(backend.Table) {})} {
		equal(t, true, errors.Is(err, io.EOF))
	}
	late.Wait()
	equal(t, []fake.Call{{Op: fake.OpReadTable}, {Op: fake.OpList}, {Op: fake.OpReplaceTable, Table: table(1)}, {Op: fake.OpWatchTable}}, calls)
	equal(t, []backend.Table{table(1)}, b.Tables())

	b.SetHook(func(context.Context, fake.Call, func() error) error { return nil })
	if _, err := b.ReadTable(t.Context(), "s"); err == nil {
		t.Error("a read that the hook dropped says that there is no table")
	}
}
