// Package claim decides how many warm pods a function should ask its pool for, and whose turn it
// is to get one.
package claim

import (
	"time"

	"github.com/poolmgr/poolmgr/internal/quota"
	"github.com/poolmgr/poolmgr/internal/ranked"
	"github.com/poolmgr/poolmgr/internal/shrink"
)

// A Line is one of a pool's queues of functions. It says why they want a warm pod.
type Line int

// The lines.
const (
	Cold   Line = iota // callers wait, and the function has no pod
	Trial              // the same, but it has never loaded, or has been failing
	Spread             // callers wait, and its pods are full
	Ahead              // a floor, or an expected call
	Roll               // to replace a pod of an old template
	Swap               // the same at its MaxPods, where the old pod must go first
	Retry              // its caller gave up, so a generic pod is kept for the next try
	lines
)

// A Demand is a number of pods, and why they are wanted. The zero value is none.
type Demand struct {
	Pods int
	Line Line
}

// A Claim is a function's standing Demand. Only Lines changes it.
type Claim[F any] struct {
	Demand
	Since time.Duration // when it joined its line
	Round uint64        // what the caller passed with that time
	owner F
	place ranked.Item[*Claim[F]]
}

// Lines is the functions that wait for one pool. Tenants whose callers wait take turns, whatever
// lines those are in. Within a tenant the lines have an order, and within a line functions take
// turns. Functions with no tenant count as one tenant. The zero value is empty.
type Lines[F any] struct {
	tenants      shrink.Map[string, *tenant[F]] // those with a claim or a trial
	lines        [lines]ranked.Heap[*tenant[F]] // by each one's turn
	pods, claims [lines]int
	turns        int64

	untried int     // the tenants that wait for a trial, and have none open
	debtor  *string // the one whose trial failed last, which does not count among those
}

type tenant[F any] struct {
	name    string
	lines   [lines]ranked.Heap[*Claim[F]]
	places  [lines]ranked.Item[*tenant[F]]
	turn    int64
	trials  int
	untried bool
}

func (t *tenant[F]) waiting() int {
	return t.lines[Cold].Len() + t.lines[Trial].Len() + t.lines[Spread].Len()
}

func (l *Lines[F]) nextTurn() int64 {
	l.turns++
	return l.turns
}

func (l *Lines[F]) tenant(name string) *tenant[F] {
	t := l.tenants.Get(name)
	if t == nil {
		t = &tenant[F]{name: name, turn: l.nextTurn()}
		l.tenants.Set(name, t)
	}
	return t
}

// file puts a tenant, which may be nil, in the lines that it has a claim in, and forgets one that has nothing.
func (l *Lines[F]) file(t *tenant[F]) {
	if t == nil {
		return
	}
	held := t.trials
	for line := range lines {
		if t.places[line].Value = t; t.lines[line].Len() == 0 {
			t.places[line].Remove()
		} else {
			l.lines[line].Set(&t.places[line], t.turn)
			held++
		}
	}
	if t.untried {
		l.untried--
	}
	if t.untried = t.trials == 0 && t.lines[Trial].Len() > 0 && (l.debtor == nil || *l.debtor != t.name); t.untried {
		l.untried++
	}
	if held == 0 {
		l.tenants.Delete(t.name)
	}
}

// Set changes a claim of a tenant's function, and reports whether it was different. It keeps its
// place while it stays in one line.
func (l *Lines[F]) Set(c *Claim[F], owner F, tenant string, d Demand, now time.Duration, round uint64) bool {
	if d.Pods == 0 {
		d.Line = c.Line
	}
	if c.Demand == d {
		return false
	}
	t := l.tenant(tenant)
	if d.Pods == 0 {
		c.place.Remove()
	} else if c.Pods == 0 || d.Line != c.Line {
		c.Since, c.Round, c.owner, c.place.Value = now, round, owner, c
		t.lines[d.Line].Set(&c.place, l.nextTurn())
	}
	l.pods[c.Line], l.claims[c.Line] = l.pods[c.Line]-c.Pods, l.claims[c.Line]-min(c.Pods, 1)
	l.pods[d.Line], l.claims[d.Line] = l.pods[d.Line]+d.Pods, l.claims[d.Line]+min(d.Pods, 1)
	c.Demand = d
	l.file(t)
	return true
}

// BeginTrial notes that one of a tenant's claims in Trial has got its pod.
func (l *Lines[F]) BeginTrial(tenant string) {
	t := l.tenant(tenant)
	t.trials++
	l.file(t)
}

// EndTrial notes the end of that load.
func (l *Lines[F]) EndTrial(tenant string, failed bool) {
	if before := l.debtor; failed {
		if l.debtor = &tenant; before != nil {
			l.file(l.tenants.Get(*before))
		}
	}
	t := l.tenant(tenant)
	t.trials--
	l.file(t)
}

// Untried returns how many trials must be allowed, so that no tenant pays for another's that fail or hang.
func (l *Lines[F]) Untried() int { return l.untried }

// Next returns the line whose turn it is, and false if nobody waits for a warm pod. As many trials
// as are allowed go with the cold starts, and the rest after the functions that are known to work.
func (l *Lines[F]) Next(trials int) (Line, bool) {
	var first *tenant[F]
	for line := range Ahead {
		if t := l.lines[line].First(); t != nil && (first == nil || t.turn < first.turn) {
			first = t
		}
	}
	if first == nil {
		if l.pods[Ahead] > 0 {
			return Ahead, true
		}
		return Roll, l.pods[Roll] > 0
	}
	cold, anyCold := first.lines[Cold].FirstRank()
	switch trial, anyTrial := first.lines[Trial].FirstRank(); {
	case anyTrial && trials > 0 && (!anyCold || trial < cold):
		return Trial, true
	case anyCold:
		return Cold, true
	case first.lines[Spread].Len() > 0:
		return Spread, true
	}
	return Trial, true
}

// TakeTurn returns the first function of a line that has one, and sends it and its tenant to the back.
func (l *Lines[F]) TakeTurn(line Line) F {
	t := l.lines[line].First()
	c := t.lines[line].First()
	t.turn = l.nextTurn()
	t.lines[line].Set(&c.place, t.turn)
	l.file(t)
	return c.owner
}

// ByClass counts the claimed pods in the order of Next.
func (l *Lines[F]) ByClass(trials int) [quota.Refill]int {
	allowed := min(max(trials, 0), l.pods[Trial])
	return [quota.Refill]int{
		quota.Cold:   l.pods[Cold] + allowed,
		quota.Spread: l.pods[Spread],
		quota.Trial:  l.pods[Trial] - allowed,
		quota.Ahead:  l.pods[Ahead],
		quota.Roll:   l.pods[Roll] + min(l.pods[Swap], 1),
	}
}

// Pods returns how many are claimed in the given lines.
func (l *Lines[F]) Pods(lines ...Line) (n int) {
	for _, line := range lines {
		n += l.pods[line]
	}
	return n
}

// Waiting counts the functions that have callers waiting for the pool.
func (l *Lines[F]) Waiting() int { return l.claims[Cold] + l.claims[Trial] + l.claims[Spread] }

// Full reports whether one more of a tenant's functions would be too many to wait. A tenant that
// has none waiting may go on to twice the limit, so that no other shuts it out.
func (l *Lines[F]) Full(tenant string, most int) bool {
	t := l.tenants.Get(tenant)
	return l.Waiting() >= most && (t != nil && t.waiting() > 0 || l.Waiting()-most >= most)
}

// AllBut returns those functions, less the given number, which are cold ones if possible.
func (l *Lines[F]) AllBut(spared int) (functions []F) {
	n := l.Waiting() - spared
	for _, line := range [...]Line{Spread, Trial, Cold} {
		for t := range l.lines[line].All() {
			for c := range t.lines[line].All() {
				if len(functions) >= n {
					return functions
				}
				functions = append(functions, c.owner)
			}
		}
	}
	return functions
}
