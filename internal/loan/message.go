// Package loan is the protocol by which instances borrow pods from a function's home.
//
// Every instance is a [Borrower], of its own pods too, and a [Lender] of the shards that it holds.
// A borrower opens one ordered stream to each lender. Nothing on it is repeated. Instead, when the
// stream or a shard's term is new, the lender sends a Survey, and the borrower answers with all
// that it has in that shard.
//
// Both are passive: messages and ticks go in, and messages and events come out.
package loan

import (
	"time"

	"github.com/poolmgr/poolmgr/backend"
	"github.com/poolmgr/poolmgr/internal/format"
	"github.com/poolmgr/poolmgr/internal/identity"
	"github.com/poolmgr/poolmgr/internal/shard"
)

// Version is the protocol's. Instances of different versions do not connect. Within one, a later
// release may add fields and kinds, so ignore those that you do not know.
const Version = 1

// Own is where a shard's number stands for the lender's own pods, which belong to no shard. A
// borrower asks itself for one when a function's home cannot answer.
const Own = shard.Count

// A Kind is a kind of Message. Its number is part of the protocol.
type Kind uint8

// What a borrower sends.
const (
	Hello  Kind = iota + 1 // the first on a stream: from Instance to Text; Term is Version, and ID grows with each stream
	Ask                    // for a pod of Function, under a new ID
	Return                 // ends the ask or the loan ID, which was last used IdleFor ago
	Used                   // answers a Probe or a Recall of a loan that stays
	Hold                   // answering a Survey: it has loan ID on Pod
	Floor                  // it wants Count pods of Function kept
	Clock                  // answering a Survey: what it knew of Pod as the shard's holder; Count loans were out, and Patience is what is left of a write-off
	Synced                 // ends the answer to a Survey
	Evict                  // a call: drain the pods of Function's tenant, its name if any, and its version unless All, and record that
	Await                  // a call: wait until no borrower would hand out such a pod that drains
	Note                   // a call: Pod may run requests for BusyFor, was Discarded, is Hung, or was lost with Failure
	Loaded                 // answers a Load, or with Text a Redact
	Gift                   // answers a Beg in Function's environment: a warm Pod whose fingerprint is Text, or a Failure
	Has                    // it has the environment Text, whose MaxPods is Count and SpecializeTimeout is Patience; All ends the list
	Doubt                  // a probe of the pod named Text has failed
)

// What a lender sends.
const (
	Survey Kind = iota + 32 // it is ready to lend in Shard under Term
	Grant                   // ask ID gets Pod
	Refuse                  // ask ID fails
	Recall                  // loan ID is to give no new lease, and to be returned after its last; with Failure, its pod is lost
	Probe                   // loan ID is to be returned once it has been unused for IdleFor
	Done                    // call ID has been carried out
	Load                    // the borrower is to load Function into Pod within Patience, under a new ID
	Beg                     // for a warm pod of the environment Text, which the lender lacks, under a new ID
	Abort                   // the Load or the Beg ID is no longer wanted
	Redact                  // the borrower is to take Function's secrets out of Text, which Pod printed, under a new ID
)

// What either sends.
const (
	Ping  Kind = iota + 64
	Table      // a newer table: Term is its revision, and Text its details
)

// A Message has the fields that its Kind names.
type Message struct {
	Kind     Kind
	Shard    int
	Term     int64
	ID       uint64
	Function *Function
	Pod      *Pod
	Failure  *Failure

	Instance  string
	Borrowers []string // in a Clock: who had loans on the pod
	Text      string
	Count     int

	IdleFor  time.Duration
	BusyFor  time.Duration
	Patience time.Duration // in an Ask: until the caller's deadline, or zero

	Standing     bool // the loan stands until it is recalled, and is not for one lease
	Stopped      bool // the loan gives no new lease
	Declined     bool // in a Loaded: the load could not be made; in a Has: the environment was removed
	Again        bool // in a Floor: it is no new call
	ExistingOnly bool
	Discard      bool
	Hung         bool
	Peek         bool // in an Ask: it wants no loan, only to hear that there is a pod
	Reserved     bool // in a Gift: the pod is known to be recorded as that
	All          bool
}

// A Key is a function's identity.
type Key = identity.Key

// A Function is an identity and its limits.
type Function struct {
	Key
	Concurrency int
	MaxPods     int
	IdleTimeout time.Duration
	Mode        int
	MaxLife     time.Duration
	Labels      string
	// Exact says that only its home may give it a pod.
	Exact bool
}

// A Pod is sent whole, with its token.
type Pod backend.Pod

// A Failure is an error.
type Failure struct {
	Text      string
	Sentinels []string // the texts of the library's errors that it wraps
	End       *End     // how a pod ended, if the error tells that
	Err       error    // the error itself, if it has not left the process
}

// An End is the library's EndError.
type End struct {
	Pod, Reason    string
	Cause          backend.Cause
	Detail, Output string
}

// Valid reports whether a message from outside has all that its kind needs.
func (m *Message) Valid() bool {
	has := m.Shard >= 0 && m.Shard <= Own && m.Count >= 0 &&
		min(m.IdleFor, m.BusyFor, m.Patience) >= 0 && max(m.IdleFor, m.BusyFor, m.Patience) <= 2*format.Longest
	switch m.Kind {
	case Ask, Floor, Evict, Await:
		return has && m.Function != nil && (m.Shard == Own || m.Shard == shard.For(m.Function.Key))
	case Gift:
		return has && m.Function != nil
	case Hold, Load, Redact:
		return has && m.Function != nil && m.Pod != nil
	case Clock, Grant:
		return has && m.Pod != nil
	case Refuse:
		return has && m.Failure != nil
	}
	return has
}

// ForHost reports whether a message that a lender or a borrower has received is not about loans.
func (m *Message) ForHost(lender bool) bool {
	if lender {
		return m.Kind == Loaded || m.Kind == Gift || m.Kind == Has || m.Kind == Doubt
	}
	return m.Kind == Load || m.Kind == Redact || m.Kind == Abort || m.Kind == Beg
}

// Selection returns the functions that an Evict or an Await is meant for.
func (m *Message) Selection() identity.Selection {
	s := identity.Selection{Tenant: m.Function.Tenant, Name: m.Function.Name}
	if !m.All {
		s.Versions = []string{m.Function.Version}
	}
	return s
}

// An Envelope is a message and the instance that it is for.
type Envelope struct {
	To string
	Message
}

// A queue is what has yet to come out of a Borrower or a Lender.
type queue[T any] struct {
	items []T
	head  int
}

func (q *queue[T]) push(item T) { q.items = append(q.items, item) }

func (q *queue[T]) pop() (item T, ok bool) {
	if q.head == len(q.items) {
		return item, false
	}
	item, q.items[q.head] = q.items[q.head], item
	if q.head++; q.head == len(q.items) {
		if q.items, q.head = q.items[:0], 0; cap(q.items) > 64 {
			q.items = nil
		}
	}
	return item, true
}
