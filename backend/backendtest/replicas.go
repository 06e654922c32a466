package backendtest

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"runtime"
	"slices"
	"strconv"
	"sync"

	"github.com/poolmgr/poolmgr/backend"
)

// replicatedChecks are for a backend that is also a backend.Replicated.
var replicatedChecks = []check{
	{"a write to the table obeys its revision", checkRevisions},
	{"one of several racing creations of a table wins", checkRacingCreations},
	{"one of several racing writes to the table wins", checkRacingReplacements},
	{"a table is stored exactly", checkAwkwardTables},
	{"the tables of scopes are apart", checkTableScopes},
	{"a watch of the table starts with it and never goes back", checkTableWatch},
	{"a busy watcher of the table blocks no call", checkBusyTableWatcher},
	{"a list shows a write at once", checkList},
	{"a list has only its own scope", checkListScopes},
	{"the table is no pod or heartbeat and outlasts them", checkTableIsApart},
	{"every call for replicas returns when its context ends", checkReplicatedContexts},
}

func (s *suite) replicated() backend.Replicated { return s.Backend.(backend.Replicated) }

func (s *suite) table(revision int64, details string) backend.Table {
	return backend.Table{Scope: s.scope, Revision: revision, Details: details}
}

func (s *suite) replace(t backend.Table) error { return bounded(s, s.replicated().ReplaceTable, t) }

// mustReplace makes a write that has to succeed, and reads it back at once, which a cache would fail.
func (s *suite) mustReplace(revision int64, details string) backend.Table {
	s.Helper()
	t := s.table(revision, details)
	s.want(nil, s.replace(t), fmt.Sprintf("ReplaceTable with revision %d", revision))
	s.wantTable(t)
	return t
}

// wantTable checks what the store holds. The zero Table stands for none.
func (s *suite) wantTable(want backend.Table) {
	s.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), s.Timeout)
	defer cancel()
	got, err := s.replicated().ReadTable(ctx, s.scope)
	s.want(nil, err, "ReadTable")
	if got.Revision != want.Revision || want.Revision != 0 && got != want {
		s.Fatalf("ReadTable returned %s, want %s", describe(got), describe(want))
	}
}

func describe(t backend.Table) string {
	return fmt.Sprintf("revision %d of scope %q with the %d bytes %.60q", t.Revision, t.Scope, len(t.Details), t.Details)
}

// list returns what List does, by name.
func (s *suite) list() (map[string]backend.Status, map[string]backend.Heartbeat) {
	s.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), s.Timeout)
	defer cancel()
	allPods, allHeartbeats, err := s.replicated().List(ctx, s.scope)
	s.want(nil, err, "List")
	pods, heartbeats := map[string]backend.Status{}, map[string]backend.Heartbeat{}
	for _, p := range allPods {
		pods[p.Pod.Name] = p
	}
	for _, h := range allHeartbeats {
		heartbeats[h.Instance] = h
	}
	if len(pods) != len(allPods) || len(heartbeats) != len(allHeartbeats) {
		s.Fatalf("List returned an object twice: %+v and %+v", allPods, allHeartbeats)
	}
	return pods, heartbeats
}

// wantList checks all that List returns, but for pods that are being deleted.
func (s *suite) wantList(records map[string]backend.Record, heartbeats ...backend.Heartbeat) {
	s.Helper()
	pods, got := s.list()
	maps.DeleteFunc(pods, func(_ string, p backend.Status) bool { return p.Phase == backend.Deleting })
	if !maps.EqualFunc(pods, records, func(p backend.Status, r backend.Record) bool { return p.Record == r }) {
		s.Fatalf("List returned the pods %+v, want the records %+v", pods, records)
	}
	if len(got) != len(heartbeats) || slices.ContainsFunc(heartbeats, func(h backend.Heartbeat) bool { return got[h.Instance] != h }) {
		s.Fatalf("List returned the heartbeats %+v, want %+v", got, heartbeats)
	}
}

// watchTable starts a view of the table that lasts until the test ends. Nothing says when it has begun.
func (s *suite) watchTable(during func()) *view {
	v := s.newView(during)
	v.start("WatchTable", func(ctx context.Context) error {
		return s.replicated().WatchTable(ctx, s.scope, func(t backend.Table) {
			v.report("the table", func() {
				v.expect(t.Scope == s.scope && t.Revision > 0, "a watch of scope %s reported %s", s.scope, describe(t))
				v.expect(t == v.table || t.Revision > v.table.Revision, "the table went back from %s to %s", describe(v.table), describe(t))
				v.table = t
			})
		})
	})
	return v
}

func (v *view) awaitTable(t backend.Table) {
	v.s.Helper()
	v.await("the table's "+describe(t), func() bool { return v.table == t })
}

func checkRevisions(s *suite) {
	var stored backend.Table
	for next := int64(1); next <= 3; next++ {
		for _, wrong := range []int64{math.MinInt64, -1, 0, 1, next - 1, next + 1, 1<<32 + next, math.MaxInt64} {
			if wrong != next {
				s.want(backend.ErrConflict, s.replace(s.table(wrong, "wrong")), fmt.Sprintf("ReplaceTable of revision %d with %d", next-1, wrong))
			}
		}
		s.wantTable(stored)
		stored = s.mustReplace(next, "the same each time")
		s.want(backend.ErrConflict, s.replace(stored), "ReplaceTable repeated")
	}
	s.wantTable(stored)
}

// raceFor has several callers write one revision. With alike set, they all write the same.
func (s *suite) raceFor(revision int64, alike bool) {
	s.Helper()
	tables := make([]backend.Table, 4)
	var calls []func() error
	for i := range tables {
		if tables[i] = s.table(revision, "racer"); !alike {
			tables[i].Details += strconv.Itoa(i)
		}
		calls = append(calls, func() error {
			err := s.replace(tables[i])
			if errors.Is(err, backend.ErrNotFound) { // which race would let pass
				s.Errorf("ReplaceTable returned %v, want nil or ErrConflict", err)
			}
			return err
		})
	}
	s.wantTable(tables[s.race(fmt.Sprintf("writes of the table's revision %d", revision), calls...)])
}

func checkRacingCreations(s *suite) {
	for round := range 4 {
		s.in(unique("scope")).raceFor(1, round%2 == 1)
	}
}

func checkRacingReplacements(s *suite) {
	s.mustReplace(1, "first")
	for revision := int64(2); revision <= 12; revision++ {
		s.raceFor(revision, revision%2 == 1)
	}
}

func checkAwkwardTables(s *suite) {
	const limit = 8 << 10
	full := pad(" {\"a\": \"<\\>\"}\r\n\t\x00 é 関数 🙂 ", limit, "\n")
	escaped := string(make([]byte, limit)) // six times as long in JSON
	// The scopes are as long as they may be, and differ only at the end.
	scope := unique("scope")
	for end, texts := range [][]string{{full, "", escaped, "null", "007"}, {"", full}} {
		s := s.in(pad(scope, 63, strconv.Itoa(end)))
		v := s.watchTable(runtime.Gosched)
		for i, details := range texts {
			v.awaitTable(s.mustReplace(int64(i+1), details))
		}
	}
}

func checkTableScopes(s *suite) {
	other := s.in(s.scope + "-2") // one scope's name begins the other's
	here, there := s.watchTable(runtime.Gosched), other.watchTable(runtime.Gosched)
	here.awaitTable(s.mustReplace(1, "here"))
	other.wantTable(backend.Table{})
	s.want(backend.ErrConflict, other.replace(other.table(2, "there")), "ReplaceTable with another scope's next revision")
	there.awaitTable(other.mustReplace(1, "there"))
	theirs := other.mustReplace(2, "there")
	there.awaitTable(theirs)
	here.awaitTable(s.mustReplace(2, "here"))
	other.wantTable(theirs)
}

// The views do the checking. Some of them start in the midst of the writes.
func checkTableWatch(s *suite) {
	views := []*view{s.watchTable(runtime.Gosched)}
	views[0].awaitTable(s.mustReplace(1, "first"))
	for revision := int64(2); revision <= 30; revision++ {
		s.want(nil, s.replace(s.table(revision, strconv.FormatInt(revision, 10))), "ReplaceTable")
		if revision%12 == 0 {
			views = append(views, s.watchTable(runtime.Gosched))
		}
	}
	views[1].stop() // which must not end the others
	last := s.mustReplace(31, "last")
	for _, v := range []*view{views[0], views[2], s.watchTable(runtime.Gosched)} {
		v.awaitTable(last)
	}
}

func checkBusyTableWatcher(s *suite) {
	entered, release, done := make(chan struct{}), make(chan struct{}), make(chan struct{})
	enter, free := sync.OnceFunc(func() { close(entered) }), sync.OnceFunc(func() { close(release) })
	defer free()
	v := s.watchTable(func() {
		enter()
		<-release
	})
	s.mustReplace(1, "first")
	s.await(entered, "the table to be reported")
	second := s.table(2, "second")
	var err error
	go func() {
		defer close(done)
		err = bounded(s, func(ctx context.Context, t backend.Table) error {
			_, readErr := s.replicated().ReadTable(ctx, s.scope)
			_, _, listErr := s.replicated().List(ctx, s.scope)
			return errors.Join(readErr, listErr, s.replace(t))
		}, second)
	}()
	s.await(done, "calls that were made while a watcher of the table was busy")
	s.want(nil, err, "the calls made while a watcher of the table was busy")
	free()
	v.awaitTable(second)
}

// Each List here follows a write at once, which a cache would not have seen.
func checkList(s *suite) {
	v := s.watch()
	s.wantList(nil)
	owner, heir := s.newInstance(), s.newInstance()
	s.wantList(nil, owner, heir)
	name, r := s.newPod(owner)
	s.wantList(map[string]backend.Record{name: r}, owner, heir)
	for i := 1; i <= 5; i++ {
		r = specialized(r, "f")
		r.Owner, r.Details = []string{owner.Instance, heir.Instance}[i%2], strconv.Itoa(i)
		s.mustUpdate(name, owned([]string{heir.Instance, owner.Instance}[i%2]), r)
		s.wantList(map[string]backend.Record{name: r}, owner, heir)
		owner = renewed(owner)
		s.want(nil, s.renew(owner), "RenewHeartbeat")
		s.wantList(map[string]backend.Record{name: r}, owner, heir)
	}
	s.want(nil, s.markDead(owner), "MarkDead")
	s.wantList(map[string]backend.Record{name: r}, dead(owner), heir)

	v.awaitRecord(name, r)
	ready := v.awaitPhase(name, backend.Ready)
	if pods, _ := s.list(); pods[name] != ready {
		s.Errorf("List and Watch disagree on the phase, addresses, token or folder of pod %s", name)
	}
	s.want(nil, s.deleteHeartbeat(owner), "DeleteHeartbeat")
	s.wantList(map[string]backend.Record{name: r}, heir)
	s.want(nil, s.remove(name, as(r)), "DeletePod")
	s.wantList(nil, heir)
	v.awaitPodGone(name)
	if pods, _ := s.list(); len(pods) > 0 {
		s.Errorf("List returned a pod that has gone: %+v", pods)
	}
}

func checkListScopes(s *suite) {
	other := s.in(s.scope + "-2")
	h, g := s.newInstance(), other.newInstance()
	name, warm := s.newPod(h)
	otherName, otherWarm := other.newPod(g)
	s.wantList(map[string]backend.Record{name: warm}, h)
	other.wantList(map[string]backend.Record{otherName: otherWarm}, g)
}

func checkTableIsApart(s *suite) {
	v := s.watch()
	s.mustReplace(1, "first")
	s.wantList(nil)
	if pods, heartbeats := s.snapshot(); len(pods)+len(heartbeats) > 0 {
		s.Fatalf("a new watch of a scope that has only a table reports %+v and %+v", pods, heartbeats)
	}
	// These are the ids most likely to clash with where a backend keeps its table.
	for i, id := range []string{"table", s.scope} {
		h := backend.Heartbeat{Scope: s.scope, Instance: id, Beat: 1}
		s.wantMissing(h, "a heartbeat that was never made")
		s.want(nil, s.createHeartbeat(h), "CreateHeartbeat")
		t := s.mustReplace(int64(i+2), id)
		s.wantList(nil, h)
		v.awaitHeartbeat(h)
		s.want(nil, s.deleteHeartbeat(h), "DeleteHeartbeat")
		v.await("the heartbeat to go", func() bool { return v.gone[id] })
		s.wantTable(t)
	}
	if pods, heartbeats := v.all(); len(pods)+len(heartbeats) > 0 {
		s.Errorf("a running watch of a scope that has only a table reports %+v and %+v", pods, heartbeats)
	}
}

// A call may still take effect, so only its return is checked.
func checkReplicatedContexts(s *suite) {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	first := s.mustReplace(1, "first")
	v := s.watchTable(runtime.Gosched)
	v.awaitTable(first)
	v.stop()
	s.want(context.Canceled, v.cause, "WatchTable whose context was cancelled")

	b, done := s.replicated(), make(chan struct{})
	var watchErr error
	go func() {
		defer close(done)
		_, _ = b.ReadTable(ctx, s.scope)
		_ = b.ReplaceTable(ctx, s.table(2, "second"))
		_, _, _ = b.List(ctx, s.scope)
		watchErr = b.WatchTable(ctx, s.scope, func(backend.Table) {})
	}()
	s.await(done, "calls whose context had ended")
	s.want(context.Canceled, watchErr, "WatchTable with an ended context")
}
