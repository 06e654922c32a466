package ranked

import (
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/poolmgr/poolmgr/internal/seeded"
)

func TestTwoHeapsMatchTwoMaps(t *testing.T) {
	seeded.Run(t, 20, func(t *testing.T, random *rand.Rand) {
		var heaps [2]Heap[int]
		items, models := make([]Item[int], 1+random.IntN(30)), [2]map[int]int64{{}, {}}
		for range 300 {
			i := random.IntN(len(items))
			items[i].Value = i
			delete(models[0], i)
			delete(models[1], i)
			h, rank := random.IntN(3), random.Int64N(20)-10
			if h == 2 {
				items[i].Remove()
			} else {
				heaps[h].Set(&items[i], rank)
				models[h][i] = rank
			}
			if items[i].Queued() != (h < 2) || h < 2 && items[i].Rank() != rank {
				t.Fatalf("after a move to heap %d at rank %d: %+v", h, rank, items[i])
			}
			for h, model := range models {
				heap := &heaps[h]
				all := slices.Collect(heap.All())
				first, ok := heap.FirstRank()
				if heap.Len() != len(model) || ok != (len(model) > 0) || !slices.Equal(slices.Sorted(heap.All()), slices.Sorted(maps.Keys(model))) {
					t.Fatalf("got %v, want %v", all, model)
				}
				if ok && (first != slices.Min(slices.Collect(maps.Values(model))) || model[heap.First()] != first || all[0] != heap.First() ||
					(heap.Late() == heap.First()) != (len(model) == 1)) {
					t.Fatalf("of %v, First is %d at rank %d, and Late is %d", model, heap.First(), first, heap.Late())
				}
			}
		}
	})
}

func TestAppendMakesAQueueThatGivesItsMemoryBack(t *testing.T) {
	seeded.Run(t, 5, func(t *testing.T, random *rand.Rand) {
		var heap Heap[int]
		var queue []int
		items := make([]Item[int], 500)
		for range 1000 {
			i := random.IntN(len(items))
			items[i].Value = i
			heap.Append(&items[i])
			queue = append(slices.DeleteFunc(queue, func(j int) bool { return j == i }), i)
		}
		for _, want := range queue {
			if heap.First() != want {
				t.Fatalf("got %d, want %d", heap.First(), want)
			}
			items[want].Remove()
		}
		if heap.Len() != 0 || heap.First() != 0 || heap.Late() != 0 || cap(heap.items) > 64 {
			t.Errorf("%d items are left, in an array of %d", heap.Len(), cap(heap.items))
		}
	})
}
