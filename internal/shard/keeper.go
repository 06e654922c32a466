package shard

import (
	"errors"
	"slices"

	"github.com/poolmgr/poolmgr/backend"
)

// A State is where a shard stands with this instance.
type State uint8

// The states. A shard moves in one way: its holder freezes it, waits until its writes are
// answered, and writes the table. The new holder lists its pods, takes them, and opens it.
const (
	Away   State = iota // another instance holds it, or none
	Taking              // this one does, and does not have all its pods yet
	Open
	Frozen // it is about to move, or may have: nothing is loaded, and only pods with no limit are lent
)

// A Step is one thing for the caller to do.
type Step struct {
	Kind  Kind
	Shard int
	Table *Table // for Write
}

// A Kind is a kind of Step.
type Kind uint8

// The kinds.
const (
	List   Kind = iota // list the store, then read the table from it, and call Listed
	Write              // replace the table, and call Written
	Begin              // the shard has become Taking
	Opened             // it has become Open, under a new term
	Freeze             // it has become Frozen
	Thaw               // it is Open again, under the same term
	Drop               // it has become Away: forget its pods and its loans
)

// A Keeper is one instance's part in the table.
type Keeper struct {
	self   string
	table  Table
	read   bool // the table has been read from the store
	shards [Count]held
	steps  []Step

	listing *Table          // the table as it was when the List in flight began
	dead    map[string]bool // holders that the store has shown to be gone
	// The store has shown that nobody could take over: in a listing that began while this instance was closing.
	alone, listingToClose bool
	orphans               bool // it stays, and some shard has no holder that it knows
	// write is in flight, or has not been seen to fail: it may land until the revision has moved on.
	write                        *Table
	writing, doubted, conflicted bool

	// Until the next Tick:
	listed, failed bool
	suspicious     bool // until the next List
	closingTicks   int  // from one, once it is closing
	restingTicks   int  // left until it may share shards out again
}

type held struct {
	state    State
	term     int64
	patching bool   // Taking: its pods have been listed
	relist   bool   // Taking: one of those has changed since
	audit    bool   // Open: a pod may be missing
	to       string // Frozen: who is to get it
}

// NewKeeper returns the Keeper of the instance with that id.
func NewKeeper(self string) *Keeper { return &Keeper{self: self} }

// Table returns the latest that is known.
func (k *Keeper) Table() *Table { return &k.table }

// State returns where a shard stands, and the term under which this instance has it.
func (k *Keeper) State(shard int) (State, int64) { return k.shards[shard].state, k.shards[shard].term }

// Next returns the next step, and false if there is none. Plan makes more.
func (k *Keeper) Next() (step Step, ok bool) {
	if ok = len(k.steps) > 0; ok {
		step, k.steps = k.steps[0], k.steps[1:]
	}
	return step, ok
}

func (k *Keeper) set(shard int, state State, kind Kind) {
	k.shards[shard] = held{state: state, term: k.table.Shards[shard].Term}
	k.steps = append(k.steps, Step{Kind: kind, Shard: shard})
}

// Saw takes in a table from anywhere, and reports whether it was news. No term goes back.
func (k *Keeper) Saw(t Table) bool {
	if t.Revision <= k.table.Revision {
		return false
	}
	before := k.table
	k.table = t
	if k.write != nil && t.Revision >= k.write.Revision {
		k.write, k.doubted, k.conflicted = nil, false, false
	}
	for i, holding := range t.Shards {
		if s := &k.shards[i]; s.state != Away && s.term != holding.Term {
			k.set(i, Away, Drop)
		}
		if k.shards[i].state == Away && holding.Holder == k.self {
			k.set(i, Taking, Begin)
			if from := before.Shards[i].Holder; from != "" && from != k.self {
				k.restingTicks = restTicks
			}
		}
	}
	return true
}

// Written takes in the outcome of a Write.
func (k *Keeper) Written(t *Table, err error) {
	switch k.writing = false; {
	case err == nil:
		k.Saw(*t)
	case k.write != t: // the revision has moved on
	case errors.Is(err, backend.ErrConflict):
		k.conflicted = true
	case errors.Is(err, backend.ErrRefused) && !k.doubted:
		k.write, k.failed = nil, true
	default:
		k.doubted, k.failed = true, true
	}
}

// Listed takes in the table that was read after a listing, and the instances that took part in
// that listing. The caller then takes the pods of the shards in take, and calls Taken for each. For
// those in audit, it calls Retake if it lacks a pod. Nothing is taken unless the instance is fresh:
// too recently alive to have been taken for dead.
func (k *Keeper) Listed(t Table, members []Peer, fresh bool) (take, audit Set) {
	before, alive := k.listing, map[string]bool{}
	k.listing, k.read, k.dead, k.alone = nil, true, map[string]bool{}, k.listingToClose
	for _, p := range members {
		alive[p.ID], k.alone = true, k.alone && (p.Closing || p.ID == k.self)
	}
	k.listed = t.Revision <= before.Revision // a newer table may name holders that this listing cannot judge
	k.Saw(t)
	for i, holding := range before.Shards {
		k.dead[holding.Holder] = !alive[holding.Holder] // it had a heartbeat before it could be given a shard
		switch s := &k.shards[i]; {
		case !fresh || !alive[k.self]:
			k.failed = true
		case s.term != holding.Term || s.term != t.Shards[i].Term: // the listing may be from before its old holder's last write
		case s.state == Taking && !s.patching:
			s.patching, take = true, take|1<<i
		case s.state == Open && s.audit:
			s.audit, audit = false, audit|1<<i
		}
	}
	k.failed = k.failed || k.conflicted // or a store that contradicts itself would be asked without a pause
	return take, audit
}

// ListFailed takes in the failure of a List.
func (k *Keeper) ListFailed() { k.listing, k.failed = nil, true }

// Relist says that a listed pod could not be taken as it was listed. After Taken, the shard is then
// listed again. Its term stays, since a new one would lose what the old holder has yet to tell.
func (k *Keeper) Relist(shard int) { k.shards[shard].relist = true }

// Taken says that the write to every listed pod of a shard has been answered.
func (k *Keeper) Taken(shard int) {
	switch s := &k.shards[shard]; {
	case s.state != Taking || !s.patching:
	case s.relist:
		s.patching, s.relist = false, false
	default:
		k.set(shard, Open, Opened)
	}
}

// Suspect asks for a listing, to learn who is alive.
func (k *Keeper) Suspect() { k.suspicious = true }

// Stir says that the facts have changed, so that a listing need not wait for the next Tick.
func (k *Keeper) Stir() { k.listed = false }

// Last reports whether a closing instance has nobody to leave its shards to.
func (k *Keeper) Last() bool { return k.alone }

// Settled reports whether the table has been read, and no shard is on its way in or out.
func (k *Keeper) Settled() bool {
	moving := slices.ContainsFunc(k.shards[:], func(s held) bool { return s.state == Taking || s.state == Frozen })
	return k.read && k.write == nil && !moving && !k.orphans
}

// Held returns the shards that are not Away.
func (k *Keeper) Held() (held Set) {
	for i, s := range k.shards {
		if s.state != Away {
			held |= 1 << i
		}
	}
	return held
}

// Audit asks for a listing, since one of a shard's pods seems to have another owner.
func (k *Keeper) Audit(shard int) { k.shards[shard].audit = true }

// Retake moves a shard to this instance itself, so that its pods and loans are learned afresh.
func (k *Keeper) Retake(shard int) {
	switch s := &k.shards[shard]; s.state {
	case Taking, Open:
		k.set(shard, Frozen, Freeze)
		fallthrough
	case Frozen:
		s.to = k.self
	}
}

// Tick is called about once a second. It ends the pauses between tries.
func (k *Keeper) Tick() {
	if k.listed, k.failed = false, false; k.closingTicks > 0 {
		k.closingTicks++
	}
	k.restingTicks = max(k.restingTicks-1, 0)
}
