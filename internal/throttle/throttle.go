// Package throttle decides which repeats of a failure are worth a line in the log.
// It is passive: it has no goroutine, lock or clock of its own.
package throttle

import (
	"math/bits"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"
)

const (
	// burst is how many repeats are all allowed at the start of a spell.
	burst = 8
	// period is the silence that ends a spell, and the time after which a repeat is allowed again.
	period = time.Minute
	// maxKeys bounds the spells that are remembered.
	maxKeys = 1024
)

// A Throttle counts the repeats of each key. The zero value is ready to use. It is not safe for
// concurrent use.
//
// It remembers the 1024 most recent keys, and one that it has forgotten starts a new spell. So
// the rate is bounded only if the keys are: leave out of them whatever a client can make up.
type Throttle struct {
	spells *simplelru.LRU[string, spell] // nil until the first call
}

// A spell is a run of one key's repeats, each less than a period after the one before.
type spell struct {
	count         int
	seen, allowed time.Time // the latest of each
}

// Allow notes that key has occurred, and reports whether to log it. A key's spell ends after a
// minute without it. Count is how often it has occurred in this spell, this time included. Ok is
// true for the first 8, whenever count is a power of two, and whenever a minute has passed since
// it was last true.
func (t *Throttle) Allow(key string, now time.Time) (count int, ok bool) {
	if t.spells == nil {
		t.spells, _ = simplelru.NewLRU[string, spell](maxKeys, nil) // fails only for a size below 1
	}
	s, _ := t.spells.Peek(key)
	if now.Sub(s.seen) >= period {
		s = spell{}
	}
	s.count++
	s.seen = now
	ok = s.count <= burst || bits.OnesCount(uint(s.count)) == 1 || now.Sub(s.allowed) >= period
	if ok {
		s.allowed = now
	}
	t.spells.Add(key, s)
	return s.count, ok
}
