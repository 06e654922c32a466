package plan

import "github.com/poolmgr/poolmgr/internal/quota"

const (
	// RollWidth is how many extra pods a roll starts at a time.
	RollWidth = 4
	// keptStarts is how many pods a pool starts for callers who have given up.
	keptStarts = 4
)

// A Side is one of a pool's two templates.
type Side int

// The sides. A pool has a Previous template from a change until the Current one has loaded a function.
const (
	Current Side = iota
	Previous
)

// A Stock is one template's generic pods, and how they have fared.
type Stock struct {
	Starting, Blocked, Warm int
	Troubled                bool // its latest pod did not start, or is blocked
	Flawed                  bool // even its warm pods are suspect
	Allowance               int  // how many more may start now
}

// Size returns the number of pods.
func (s Stock) Size() int { return s.Starting + s.Blocked + s.Warm }

// A Pool is a snapshot of one environment's generic pods, and of what is wanted of them.
//
// During a roll, old warm pods go as new ones become ready. While the new template does not work,
// the pool falls back: it is filled from the previous one, and keeps one new pod as a probe.
type Pool struct {
	Stocks  [2]Stock          // by Side
	Rolling bool              // there is a Previous template
	Claims  [quota.Refill]int // the pods that functions wait for, by class
	Kept    int               // functions whose callers gave up, and may try again
	Target  int
	Nodes   int  // those that the scope has pods on
	HasRoom bool // one more pod fits under the caps
}

// FallingBack reports whether the current template is being passed over.
func (p *Pool) FallingBack() bool {
	now := p.Stocks[Current]
	return p.Rolling && (now.Flawed || now.Troubled && now.Warm == 0)
}

// Source returns the side that the pool is filled from.
func (p *Pool) Source() Side {
	if p.FallingBack() {
		return Previous
	}
	return Current
}

// Claimed counts the source's pods that are wanted for a class and those before it.
func (p *Pool) Claimed(upTo quota.Class) (n int) {
	for _, claims := range p.Claims[:min(upTo, quota.Ahead)+1] {
		n += claims
	}
	if upTo >= quota.Roll && !p.FallingBack() {
		n += min(p.Claims[quota.Roll], RollWidth)
	}
	return n
}

// Unserved counts the pods that callers wait for, and that are neither warm nor starting.
func (p *Pool) Unserved() int {
	source := p.Stocks[p.Source()]
	return p.Claimed(quota.Trial) - source.Warm - source.Starting
}

// Take returns the side whose warm pod a claim may have, and false if there is none.
func (p *Pool) Take(forRoll bool) (Side, bool) {
	now, old, side := p.Stocks[Current], p.Stocks[Previous], p.Source()
	switch {
	case forRoll:
		// A roll takes only what the pool can spare, unless a cap means that no more is coming.
		spare := now.Warm+now.Blocked > p.Target || p.FallingBack() || !p.HasRoom && now.Starting == 0
		return Current, now.Warm > 0 && spare
	case p.Stocks[side].Warm > 0:
	case side == Current:
		side = Previous
	case old.Starting == 0 && old.Troubled:
		side = Current // a doubted pod is better than none
	}
	return side, p.Stocks[side].Warm > 0
}

// Start returns the side of the next pod to start, why it is wanted, and how many of that class
// are lacking. Refill is how much of the target counts now.
func (p *Pool) Start(refill int) (side Side, why quota.Class, lack int) {
	side = p.Source()
	source, now := p.Stocks[side], p.Stocks[Current]
	kept := min(p.Kept, keptStarts)
	lack = min(p.Claimed(quota.Roll)+max(refill, kept)-source.Size(), source.Allowance)
	for class := range quota.Roll {
		n := p.Claimed(class) - source.Warm - source.Starting
		if class == quota.Ahead {
			n += kept
		}
		if n = min(n, lack); n > 0 {
			return side, class, n
		}
	}
	// A roll may take spare pods only to try the template, to begin, and to replace the pool's own.
	probes := side == Previous && now.Size() == 0 && now.Allowance > 0 && p.Target+p.Claims[quota.Roll]+p.Claimed(quota.Ahead) > 0
	begins := now.Size() == 0 && p.Claims[quota.Roll] > 0
	replaces := p.Stocks[Previous].Size() > 0 && now.Starting == 0
	if probes || side == Current && lack > 0 && (begins || replaces) {
		return Current, quota.Roll, 1
	}
	return side, quota.Refill, max(lack, 0)
}

// Outdated returns how many pods of the side that is not the source should go.
func (p *Pool) Outdated() (Side, int) {
	now, old := p.Stocks[Current], p.Stocks[Previous]
	if p.FallingBack() {
		return Current, max(now.Size()-1, 0)
	}
	return Previous, old.Size() - min(old.Warm, max(p.Target-now.Warm, 0))
}

// Excess returns how many of the source's pods are more than the given size needs.
func (p *Pool) Excess(pods, size int) int { return pods - p.Claimed(quota.Roll) - max(size, p.Kept) }

// Spare returns the side whose least ready pod would be missed least, and the class that it serves.
// Kept says that it is the last for callers who have given up, and that no mere trial has one. With
// no pod, ok is false.
func (p *Pool) Spare() (side Side, serves quota.Class, kept, ok bool) {
	side = p.Source()
	now, source, claimed := p.Stocks[Current], p.Stocks[side], p.Claimed(quota.Roll)
	switch {
	case side == Current && p.Stocks[Previous].Size() > 0:
		return Previous, quota.Useless, false, true
	case now.Blocked > 0:
		return Current, quota.Useless, false, true
	case source.Blocked > 0:
		return side, quota.Useless, false, true
	case source.Size() > claimed+p.Kept:
		return side, quota.Refill, false, true
	case side == Previous && now.Size() > 0:
		return Current, quota.Roll, false, true // the probe
	case source.Size() > claimed:
		return side, quota.Ahead, source.Size() == claimed+1 && p.Claims[quota.Trial] == 0, true
	}
	for p.Claimed(serves) < source.Size() {
		serves++
	}
	return side, serves, false, source.Size() > 0
}
