package seeded

import (
	"math/rand/v2"
	"slices"
	"testing"
)

func TestOneSeedDrawsWhatItDrewInARange(t *testing.T) {
	draws := func(seeds string) (all []uint64) {
		t.Setenv(variable, seeds)
		Run(t, 5, func(_ *testing.T, random *rand.Rand) { all = append(all, random.Uint64()) })
		return all
	}
	all := draws("")
	if len(all) != 5 || all[0] == all[1] || !slices.Equal(draws("3"), all[2:3]) || !slices.Equal(draws("2-4"), all[1:4]) {
		t.Errorf("by default %v, seed 3 %v, seeds 2 to 4 %v", all, draws("3"), draws("2-4"))
	}
}

func TestABadRangeIsAnError(t *testing.T) {
	for _, text := range []string{"x", "-1", "1-", "5-4", "1-2-3"} {
		if _, _, err := parse(text, 1); err == nil {
			t.Errorf("%q was accepted", text)
		}
	}
}
