package shard

import (
	"fmt"
	"slices"
	"strings"
	"testing"
)

// These numbers are part of the stored format.
func TestANamesShardNeverChanges(t *testing.T) {
	got := []int{Of("f"), Of("team/resize"), Of("é"), Of(strings.Repeat("x", 1024))}
	if want := []int{21, 56, 28, 25}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestSimilarNamesSpreadOverTheShards(t *testing.T) {
	var counts [Count]int
	for i := range 1000 * Count {
		counts[Of(fmt.Sprintf("session-%06d", i))]++
	}
	if least, most := slices.Min(counts[:]), slices.Max(counts[:]); least < 800 || most > 1200 {
		t.Errorf("shards have from %d to %d names", least, most)
	}
}

func TestTheLargestTableFitsTheBackendsLimitAndComesBack(t *testing.T) {
	table := Table{Revision: 1<<63 - 1}
	for i := range table.Shards {
		table.Shards[i] = Holding{fmt.Sprintf("i%062d", i), table.Revision - int64(i)}
	}
	details := table.Encode()
	if got, err := Decode(table.Revision, details); got != table || err != nil || len(details) > 8<<10 {
		t.Errorf("%d bytes came back as %v, %v", len(details), got, err)
	}
}

func TestADamagedTableIsRefused(t *testing.T) {
	for _, details := range []string{
		"", `{"format":2}`, `{"format":1,"shards":[[0,1]]}`, `{"format":1,"holders":["a"],"shards":[[-1,1]]}`, `{"format":1,"holders":["a"],"shards":[[0,3]]}`,
		`{"format":1,"holders":["a"],"shards":[` + strings.Repeat("[0,1],", Count) + `[0,1]]}`,
	} {
		if _, err := Decode(2, details); err == nil {
			t.Errorf("%q was read", details)
		}
	}
}

func FuzzATableThatDecodesCanBeStoredAgain(f *testing.F) {
	f.Add(int64(2), `{"format":1,"holders":["a","b"],"shards":[[0,1],[1,2]]}`)
	f.Fuzz(func(t *testing.T, revision int64, details string) {
		table, err := Decode(revision, details)
		if err != nil || revision < 0 {
			return
		}
		if again, err := Decode(revision, table.Encode()); err != nil || again != table {
			t.Errorf("%+v came back as %+v, %v", table, again, err)
		}
	})
}

func TestShardsDoNotGoStraightBackToTheirGiver(t *testing.T) {
	k, facts := NewKeeper("b"), Facts{Healthy: true, Peers: []Peer{{ID: "a", Reachable: true}}}
	for revision, holder := range []string{"a", "b"} {
		table := Table{Revision: int64(revision + 1)}
		for i := range Count / 2 {
			table.Shards[i], table.Shards[Count/2+i] = Holding{"b", 1}, Holding{holder, table.Revision}
		}
		k.Saw(table)
	}
	k.Plan(facts)
	k.Listed(*k.Table(), []Peer{{ID: "a"}, {ID: "b"}}, true)
	for s := range Count {
		k.Taken(s)
	}
	for tick, want := range []State{Open, Open, Frozen} {
		k.Plan(facts)
		if got, _ := k.State(0); got != want {
			t.Errorf("after %d ticks the first shard is in state %d, want %d", tick, got, want)
		}
		k.Tick()
	}
}
