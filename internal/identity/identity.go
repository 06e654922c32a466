// Package identity says which function is meant: in a call, a message, or a pod's record.
package identity

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/format"
	"github.com/poolmgr/poolmgr/internal/shrink"
)

// A Key is a function's identity. Its parts are never joined, so no two can be mistaken for each other.
type Key struct{ Tenant, Name, Version, Environment string }

// Of returns the function that a pod serves. Its Name is empty for a generic pod.
func Of(r backend.Record, d format.Pod) Key {
	return Key{d.Tenant, r.Function, r.Version, r.Environment}
}

// Compare orders keys by their parts.
func Compare(a, b Key) int {
	return cmp.Or(cmp.Compare(a.Tenant, b.Tenant), cmp.Compare(a.Name, b.Name), cmp.Compare(a.Version, b.Version), cmp.Compare(a.Environment, b.Environment))
}

// Clone copies the strings, which may be slices of something large, such as a request.
func (k Key) Clone() Key {
	return Key{strings.Clone(k.Tenant), strings.Clone(k.Name), strings.Clone(k.Version), strings.Clone(k.Environment)}
}

// Parts is the key as a sync.Map should have it, which hashes an array much faster than a struct.
func (k *Key) Parts() [4]string { return [4]string{k.Tenant, k.Name, k.Version, k.Environment} }

// Describe names the function for a person.
func (k Key) Describe() string {
	text := fmt.Sprintf("function %.256q version %.256q in environment %.256q", k.Name, k.Version, k.Environment)
	if k.Tenant != "" {
		text = fmt.Sprintf("tenant %.256q: %s", k.Tenant, text)
	}
	return text
}

// A Selection is some of one tenant's functions, in every environment.
type Selection struct {
	Tenant   string
	Name     string   // empty for all
	Versions []string // none for all
}

// Covers reports whether a function is among them.
func (s Selection) Covers(k Key) bool {
	return k.Tenant == s.Tenant && (s.Name == "" || k.Name == s.Name) && (len(s.Versions) == 0 || slices.Contains(s.Versions, k.Version))
}

// An Index finds values by their function's name, or by its tenant if it has one. Its zero value is empty.
type Index[V comparable] struct{ values shrink.Index[[2]string, V] }

// Add puts in a value of a function's.
func (x *Index[V]) Add(k Key, v V) {
	if x.values.Add([2]string{k.Tenant, k.Name}, v); k.Tenant != "" {
		x.values.Add([2]string{k.Tenant}, v)
	}
}

// Remove takes it out.
func (x *Index[V]) Remove(k Key, v V) {
	x.values.Remove([2]string{k.Tenant, k.Name}, v)
	x.values.Remove([2]string{k.Tenant}, v)
}

// Get returns the values of a tenant's functions with the name, or with none of them all, in no set order.
func (x *Index[V]) Get(tenant, name string) []V { return x.values.Get([2]string{tenant, name}) }
