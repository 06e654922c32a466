package shrink

import (
	"iter"
	"maps"
	"slices"
)

// An Index holds a set of values for each key. Its zero value is empty and ready.
type Index[K, V comparable] struct{ sets Map[K, map[V]struct{}] }

// Add puts a value in a key's set.
func (x *Index[K, V]) Add(k K, v V) {
	if x.sets.Get(k) == nil {
		x.sets.Set(k, map[V]struct{}{})
	}
	x.sets.Get(k)[v] = struct{}{}
}

// Remove takes a value out of a key's set, and the key with its last.
func (x *Index[K, V]) Remove(k K, v V) {
	set := x.sets.Get(k)
	if delete(set, v); set != nil && len(set) == 0 {
		x.sets.Delete(k)
	}
}

// Has reports whether a key has a value.
func (x *Index[K, V]) Has(k K) bool { return x.sets.Get(k) != nil }

// Keys yields the keys that have a value.
func (x *Index[K, V]) Keys() iter.Seq[K] { return maps.Keys(x.sets.items) }

// Get returns a copy of a key's set, in no set order.
func (x *Index[K, V]) Get(k K) []V { return slices.Collect(maps.Keys(x.sets.Get(k))) }
