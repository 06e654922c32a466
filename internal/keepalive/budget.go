package keepalive

import (
	"math"
	"time"
)

const (
	// demandWindow is how far back spending counts in the price. The full price needs savings for that long again.
	demandWindow = 30 * time.Minute
	// mostSaved keeps the savings of many functions over years from overflowing.
	mostSaved = math.MaxInt64 / 2
)

// A Budget keeps functions' last pods within the time that a fixed timeout would have had them.
//
// It earns while a function has no pod and the fixed timeout would have kept one. A pod that the
// fixed timeout would not have is paid for in advance, a step at a time, and only from what has been
// earned. So the balance is never negative, whatever the calls and however wrong the plans. The
// price of a cold start only decides where the savings go.
type Budget struct {
	// Timeout is the fixed timeout.
	Timeout time.Duration

	saved   time.Duration
	asked   float64 // minutes that plans have wanted to spend, fading over demandWindow
	askedAt time.Duration
}

// A Look is the state of a function that is not in use.
type Look struct {
	Now, LastUsed time.Duration
	FixedUntil    time.Duration // when the fixed timeout would delete the pod
	StepUntil     time.Duration // how far ahead to pay: a time at which the pod can be deleted
	Fee           time.Duration // the pod time that it takes to replace the pod
}

// A tab is one function's account since its last use.
type tab struct {
	lastUsed, fixedUntil, paidUntil, fee time.Duration
	earningFrom, warmAt                  time.Duration // zero unless the function has no pod
	givenUp                              bool          // the pod went by choice, and was not lost or evicted
}

// open returns the tab of the present gap. The price is set once for each.
func (b *Budget) open(h *History, l Look) *tab {
	if h.tab.lastUsed != l.LastUsed {
		h.tab = tab{lastUsed: l.LastUsed, fixedUntil: l.FixedUntil, fee: l.Fee}
		h.setDiscount(coldStartCost - b.price(l.Now))
	}
	return &h.tab
}

// KeepUntil returns when the function's last pod should go, or else be looked at again.
func (b *Budget) KeepUntil(h *History, l Look) time.Duration {
	t := b.open(h, l)
	until := l.LastUsed + h.Plan(b.Timeout).KeepUntil(l.Now-l.LastUsed)
	if l.Now < until {
		if l.Now >= max(t.fixedUntil, t.paidUntil) {
			b.pay(t, l, 0)
		}
		until = min(until, max(t.fixedUntil, t.paidUntil))
	}
	t.givenUp = l.Now >= until
	return until
}

// Sleep notes that the function's last pod is gone. With warm, its plan may have another.
func (b *Budget) Sleep(h *History, l Look, warm bool) {
	t := b.open(h, l)
	if !t.givenUp {
		t.fixedUntil = l.Now // under the fixed timeout it would be gone too
	}
	t.earningFrom, t.warmAt = l.Now+t.fee, 0
	if at := l.LastUsed + h.Plan(b.Timeout).WarmAt; warm && at > l.Now {
		t.warmAt = at
	}
}

// Settle takes in what a function has earned, which ends when it needs a pod. It reports whether
// one should be specialized now for an expected call, and when to settle again, or zero.
func (b *Budget) Settle(h *History, l Look, needed bool) (warm bool, again time.Duration) {
	t := &h.tab
	if t.earningFrom == 0 {
		return false, 0
	}
	if until := min(l.Now, t.fixedUntil); until > t.earningFrom {
		b.saved, t.earningFrom = min(b.saved+until-t.earningFrom, mostSaved), until
	}
	switch {
	case needed:
	case t.warmAt != 0 && l.Now >= t.warmAt:
		warm = l.Now < t.fixedUntil || b.pay(t, l, t.fee)
	case l.Now < t.fixedUntil && (t.warmAt == 0 || t.fixedUntil < t.warmAt):
		return false, t.fixedUntil
	default:
		return false, t.warmAt
	}
	t.earningFrom = 0
	return warm, 0
}

// pay buys a pod's next step, if the savings allow.
func (b *Budget) pay(t *tab, l Look, fee time.Duration) bool {
	cost := l.StepUntil - l.Now + fee
	b.asked, b.askedAt = b.demand(l.Now)+cost.Minutes(), l.Now
	if cost > b.saved {
		return false
	}
	b.saved, t.paidUntil = b.saved-cost, l.StepUntil
	return true
}

func (b *Budget) demand(now time.Duration) float64 {
	return b.asked * math.Exp(-float64(now-b.askedAt)/float64(demandWindow))
}

// price returns what a cold start is worth, in minutes of an idle pod. It falls as savings run
// short of demand, so that the least useful pods go first, down to the fixed timeout's own price.
func (b *Budget) price(now time.Duration) float64 {
	least, covered := min(b.Timeout.Minutes(), coldStartCost), min((b.saved.Minutes()+1)/(b.demand(now)+1), 1)
	return least + (coldStartCost-least)*covered
}
