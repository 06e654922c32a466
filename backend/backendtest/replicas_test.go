package backendtest

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/fake"
)

func (b *broken) ReplaceTable(ctx context.Context, t backend.Table) error {
	if b.replace != nil {
		b.replace(&t)
	}
	return b.Backend.ReplaceTable(ctx, t)
}

func (b *broken) WatchTable(ctx context.Context, scope string, seen func(backend.Table)) error {
	if b.seen != nil {
		seen = b.seen(seen)
	}
	return b.Backend.WatchTable(ctx, scope, seen)
}

func (b *broken) List(ctx context.Context, scope string) ([]backend.Status, []backend.Heartbeat, error) {
	pods, heartbeats, err := b.Backend.List(ctx, scope)
	if b.list != nil {
		b.list(&pods, &heartbeats)
	}
	return pods, heartbeats, err
}

// readsThenWrites makes the test of a table's revision and its write two steps.
func readsThenWrites(b *broken) {
	b.SetHook(func(ctx context.Context, call fake.Call, do func() error) error {
		if call.Op != fake.OpReplaceTable {
			return do()
		}
		if stored, _ := b.ReadTable(ctx, call.Table.Scope); stored.Revision != call.Table.Revision-1 {
			return backend.ErrConflict
		}
		time.Sleep(time.Millisecond)
		_ = do()
		return nil
	})
}

var replicatedDefects = []defect{
	{"a wrong revision seems to be stored", checkRevisions, "ReplaceTable of revision 0", hides(fake.OpReplaceTable, backend.ErrConflict)},
	{"a creation reads and then writes", checkRacingCreations, "4 calls won", readsThenWrites},
	{"a replacement reads and then writes", checkRacingReplacements, "4 calls won", readsThenWrites},
	{"a long table is cut short", checkAwkwardTables, "ReadTable returned", func(b *broken) {
		b.replace = func(t *backend.Table) { t.Details = fmt.Sprintf("%.4096s", t.Details) }
	}},
	{"scopes share a table", checkTableScopes, "another scope's next revision", func(b *broken) {
		b.replace = func(t *backend.Table) {
			if all := b.Tables(); len(all) > 0 {
				t.Scope = all[0].Scope
			}
		}
	}},
	{"a watch repeats an old table", checkTableWatch, "went back", func(b *broken) {
		b.seen = func(real func(backend.Table)) func(backend.Table) {
			var last backend.Table
			return func(t backend.Table) {
				if real(t); t.Revision == 5 {
					real(last)
				}
				last = t
			}
		}
	}},
	{"a list is one call behind", checkList, "List returned the pods", func(b *broken) {
		var cached []backend.Status
		b.list = func(pods *[]backend.Status, _ *[]backend.Heartbeat) { *pods, cached = cached, *pods }
	}},
	{"a list ignores the scope", checkListScopes, "List returned the pods", func(b *broken) {
		b.list = func(pods *[]backend.Status, _ *[]backend.Heartbeat) { *pods = b.Statuses() }
	}},
	{"a list takes the table for a heartbeat", checkTableIsApart, "List returned the heartbeats", func(b *broken) {
		b.list = func(_ *[]backend.Status, heartbeats *[]backend.Heartbeat) {
			*heartbeats = append(*heartbeats, backend.Heartbeat{Scope: b.Tables()[0].Scope})
		}
	}},
}

func TestABackendWithNoTableStillConforms(t *testing.T) {
	Run(t, Config{Backend: struct{ backend.Backend }{fake.New()}})
}
