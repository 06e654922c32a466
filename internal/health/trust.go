package health

import "time"

const (
	mostDoubts = 3
	doubtsLast = 10 * time.Second
)

// Trust is how one environment's trials have gone lately. A trial is the load of a function that
// is not Proven. One at a time may take room as any cold start does. Each that works while more
// are waiting allows one more, so a burst of good functions doubles its pace with every round. One
// that fails ends that, and for a while leaves the rest only pods that are not in use.
type Trust struct {
	credit int
	until  time.Duration // when a debt is forgiven
}

// Passed notes a trial that worked.
func (t *Trust) Passed() { t.credit = max(t.credit, 0) + 1 }

// Failed notes one that did not.
func (t *Trust) Failed(now time.Duration) {
	t.credit, t.until = max(min(t.balance(now), 0)-1, -mostDoubts), now+doubtsLast
}

// Rest notes that no trial is waiting. Credit is not saved for a later burst.
func (t *Trust) Rest() { t.credit = min(t.credit, 0) }

// Allowance returns how many trials at once may take room as any cold start does. Below zero, it
// says how far the environment is from being allowed one.
func (t *Trust) Allowance(now time.Duration) int { return 1 + t.balance(now) }

func (t *Trust) balance(now time.Duration) int {
	if now >= t.until {
		return max(t.credit, 0)
	}
	return t.credit
}
