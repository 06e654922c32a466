// Package claim decides how many warm pods a function should ask its pool for, and whose turn it
// is to get one.
package claim

import (
	"time"

	"github.com/poolmgr/poolmgr/internal/quota"
	"github.com/poolmgr/poolmgr/internal/ranked"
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

// Lines is the functions that wait for one pool. Within a line they take turns. The zero value is empty.
type Lines[F any] struct {
	lines [lines]ranked.Heap[*Claim[F]]
	pods  [lines]int
	turns int64
}

// Set changes a claim, and reports whether it was different. It keeps its place while it stays in one line.
func (l *Lines[F]) Set(c *Claim[F], owner F, d Demand, now time.Duration, round uint64) bool {
	if d.Pods == 0 {
		d.Line = c.Line
		c.place.Remove()
	} else if c.Pods == 0 || d.Line != c.Line {
		c.Since, c.Round, c.owner, c.place.Value = now, round, owner, c
		l.toBack(c, d.Line)
	}
	l.pods[c.Line] -= c.Pods
	l.pods[d.Line] += d.Pods
	changed := c.Demand != d
	c.Demand = d
	return changed
}

func (l *Lines[F]) toBack(c *Claim[F], line Line) {
	l.turns++
	l.lines[line].Set(&c.place, l.turns)
}

// Next returns the line whose turn it is, and false if nobody waits for a warm pod. As many trials
// as are allowed go with the cold starts, and the rest after the functions that are known to work.
func (l *Lines[F]) Next(trials int) (Line, bool) {
	cold, anyCold := l.lines[Cold].FirstRank()
	if trial, ok := l.lines[Trial].FirstRank(); ok && trials > 0 && (!anyCold || trial < cold) {
		return Trial, true
	}
	for _, line := range [...]Line{Cold, Spread, Trial, Ahead, Roll} {
		if l.pods[line] > 0 {
			return line, true
		}
	}
	return 0, false
}

// TakeTurn returns the first function of a line that has one, and sends it to the back.
func (l *Lines[F]) TakeTurn(line Line) F {
	c := l.lines[line].First()
	l.toBack(c, line)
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
func (l *Lines[F]) Waiting() int {
	return l.lines[Cold].Len() + l.lines[Trial].Len() + l.lines[Spread].Len()
}

// AllBut returns those functions, less the given number, which are cold ones if possible.
func (l *Lines[F]) AllBut(spared int) (functions []F) {
	n := l.Waiting() - spared
	for _, line := range [...]Line{Spread, Trial, Cold} {
		for c := range l.lines[line].All() {
			if len(functions) >= n {
				return functions
			}
			functions = append(functions, c.owner)
		}
	}
	return functions
}
