package shrink

import (
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/poolmgr/poolmgr/internal/seeded"
)

func TestAnIndexMatchesASetOfPairs(t *testing.T) {
	seeded.Run(t, 20, func(t *testing.T, random *rand.Rand) {
		var index Index[int, int]
		var pairs [5][4]bool
		for range 300 {
			k, v := random.IntN(5), random.IntN(4)
			if pairs[k][v] = random.IntN(3) == 0; pairs[k][v] {
				index.Add(k, v)
			} else {
				index.Remove(k, v)
			}
			keys := 0
			for k, values := range pairs {
				var want []int
				for v, in := range values {
					if in {
						want = append(want, v)
					}
				}
				got := index.Get(k)
				if slices.Sort(got); !slices.Equal(got, want) {
					t.Fatalf("key %d has %v, want %v", k, got, want)
				}
				keys += min(len(want), 1)
			}
			if index.sets.Len() != keys {
				t.Fatalf("%d keys are kept, and %d have values", index.sets.Len(), keys)
			}
		}
	})
}

func TestAMapMatchesABuiltInOneAsItGrowsAndShrinks(t *testing.T) {
	seeded.Run(t, 5, func(t *testing.T, random *rand.Rand) {
		var m Map[int, int]
		model := map[int]int{}
		for i := range 4000 {
			if k := random.IntN(200); i%2000 < 500 || random.IntN(50) == 0 {
				m.Set(k, i)
				model[k] = i
			} else {
				m.Delete(k)
				delete(model, k)
			}
			k := random.IntN(200)
			want, there := model[k]
			if got, ok := m.Find(k); got != want || ok != there || m.Get(k) != want || m.Len() != len(model) {
				t.Fatalf("key %d of %d has %d, %v, want %d, %v", k, m.Len(), got, ok, want, there)
			}
			if m.peak > max(64, 8*len(model)+7) {
				t.Fatalf("%d keys are in a map that has held %d", len(model), m.peak)
			}
		}
		if !slices.Equal(slices.Sorted(m.Values()), slices.Sorted(maps.Values(model))) {
			t.Errorf("got %v, want %v", m.items, model)
		}
	})
}
