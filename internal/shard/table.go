// Package shard decides which instance is home to which functions.
//
// Functions fall into shards, and one stored table gives each shard a holder and a term. A
// [Keeper] is one instance's part in that. It makes no call itself: it is told what was read and
// how each write ended, and says what to do next.
package shard

import (
	"cmp"
	"encoding/json"
	"fmt"
	"hash/fnv"
	"slices"

	"github.com/poolmgr/poolmgr/internal/identity"
)

// For returns a function's shard: that of its tenant, or else of its name. So a tenant's quota is
// one home's business, and so are all versions of a name. It is part of the stored format.
func For(k identity.Key) int { return Of(cmp.Or(k.Tenant, k.Name)) }

// Of returns the shard of a tenant or a name.
func Of(name string) int {
	h := fnv.New32a()
	_, _ = h.Write([]byte(name)) // it cannot fail
	sum := h.Sum32()
	return int((sum ^ sum>>16) % Count)
}

// A Set is some shards.
type Set uint64

// Has reports whether the shard is in the set.
func (s Set) Has(shard int) bool { return s&(1<<shard) != 0 }

// A Holding says who holds a shard, if anyone, and the revision that last assigned it.
type Holding struct {
	Holder string
	Term   int64
}

// A Table is the scope's agreement. The zero value is one that has never been written.
type Table struct {
	Revision int64
	Shards   [Count]Holding
}

// Held returns how many shards an instance holds.
func (t *Table) Held(id string) (n int) {
	for _, h := range t.Shards {
		if h.Holder == id {
			n++
		}
	}
	return n
}

// stored is a table's details. Each shard is an index into Holders, and a term.
type stored struct {
	Format  int        `json:"format"`
	Holders []string   `json:"holders"`
	Shards  [][2]int64 `json:"shards"`
}

// Encode returns the details to store.
func (t *Table) Encode() string {
	s := stored{Format: 1}
	for _, h := range t.Shards {
		i := slices.Index(s.Holders, h.Holder)
		if i < 0 {
			i, s.Holders = len(s.Holders), append(s.Holders, h.Holder)
		}
		s.Shards = append(s.Shards, [2]int64{int64(i), h.Term})
	}
	text, _ := json.Marshal(s) // plain fields cannot fail
	return string(text)
}

// Decode reads a stored table. Shards that it does not list have no holder.
func Decode(revision int64, details string) (Table, error) {
	t, s := Table{Revision: revision}, stored{}
	if revision == 0 {
		return t, nil
	}
	if err := json.Unmarshal([]byte(details), &s); err != nil {
		return t, fmt.Errorf("the table of shards is damaged: %w", err)
	}
	if s.Format != 1 || len(s.Shards) > Count {
		return t, fmt.Errorf("the table of shards has format %d and %d shards, which this release cannot use", s.Format, len(s.Shards))
	}
	for i, shard := range s.Shards {
		if shard[0] < 0 || shard[0] >= int64(len(s.Holders)) || shard[1] < 0 || shard[1] > revision {
			return t, fmt.Errorf("the table of shards is damaged: shard %d is %v", i, shard)
		}
		t.Shards[i] = Holding{s.Holders[shard[0]], shard[1]}
	}
	return t, nil
}
