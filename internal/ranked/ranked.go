// Package ranked is container/heap for items that know their place, so that one can be moved or
// removed without a search.
package ranked

import (
	"container/heap"
	"iter"
	"slices"
)

// An Item is in at most one Heap. It is meant to be a field of its Value, and must not be copied.
type Item[T any] struct {
	Value T
	rank  int64
	index int
	heap  *Heap[T]
}

// Rank is what the item was last given.
func (it *Item[T]) Rank() int64 { return it.rank }

// Queued reports whether the item is in a Heap.
func (it *Item[T]) Queued() bool { return it.heap != nil }

// Remove takes the item out of its Heap, if it is in one.
func (it *Item[T]) Remove() {
	if it.heap != nil {
		heap.Remove(&it.heap.items, it.index)
		it.heap = nil
	}
}

// A Heap keeps the item of lowest rank first. Its zero value is empty, and it must not be copied.
type Heap[T any] struct {
	items    items[T]
	appended int64
}

// Len returns the number of items.
func (h *Heap[T]) Len() int { return len(h.items) }

// Set gives an item a rank in this Heap, and takes it out of any other.
func (h *Heap[T]) Set(it *Item[T], rank int64) {
	switch {
	case it.heap != h:
		it.Remove()
		it.heap, it.rank = h, rank
		heap.Push(&h.items, it)
	case it.rank != rank:
		it.rank = rank
		heap.Fix(&h.items, it.index)
	}
}

// Append ranks an item after all that were appended before, which makes the Heap a queue.
func (h *Heap[T]) Append(it *Item[T]) {
	h.appended++
	h.Set(it, h.appended)
}

// First returns the value of lowest rank, or the zero value if there is none.
func (h *Heap[T]) First() (first T) {
	if len(h.items) > 0 {
		first = h.items[0].Value
	}
	return first
}

// FirstRank returns the lowest rank, and false if there is none.
func (h *Heap[T]) FirstRank() (int64, bool) {
	if len(h.items) == 0 {
		return 0, false
	}
	return h.items[0].rank, true
}

// Late returns a value of high rank, or the zero value. It is the first only if it is alone.
func (h *Heap[T]) Late() (late T) {
	if len(h.items) > 0 {
		late = h.items[len(h.items)-1].Value
	}
	return late
}

// All yields the first value, and then the rest in no set order. Collect them if the loop changes the Heap.
func (h *Heap[T]) All() iter.Seq[T] {
	return func(yield func(T) bool) {
		for _, it := range h.items {
			if !yield(it.Value) {
				return
			}
		}
	}
}

// items is a heap.Interface.
type items[T any] []*Item[T]

func (s items[T]) Len() int           { return len(s) }
func (s items[T]) Less(i, j int) bool { return s[i].rank < s[j].rank }

func (s items[T]) Swap(i, j int) {
	s[i], s[j] = s[j], s[i]
	s[i].index, s[j].index = i, j
}

func (s *items[T]) Push(x any) {
	it := x.(*Item[T])
	it.index = len(*s)
	*s = append(*s, it)
}

func (s *items[T]) Pop() any {
	last := len(*s) - 1
	(*s)[last], *s = nil, (*s)[:last]
	if cap(*s) > 64 && last < cap(*s)/4 {
		*s = slices.Clone(*s) // or a burst would keep its array for ever
	}
	return nil
}
