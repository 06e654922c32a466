// Package seeded runs a property test for a range of seeds, so that a failure can be replayed.
//
// POOLMGR_SEEDS replaces each test's own range with one seed, such as 17, or a range, such as 1-10000.
package seeded

import (
	"fmt"
	"math/rand/v2"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"
)

const variable = "POOLMGR_SEEDS"

// Run calls test for the seeds from 1 to n, and stops at the first that fails. The test must take
// all of its randomness from the source that it is given.
func Run(t *testing.T, n uint64, test func(t *testing.T, random *rand.Rand)) {
	t.Helper()
	first, last, err := parse(os.Getenv(variable), n)
	if err != nil {
		t.Fatal(err)
	}
	name, _, _ := strings.Cut(t.Name(), "/")
	seed, ended := first, false
	defer func() { // after Fatal or a panic too
		if !ended {
			t.Logf("seed %d failed. To replay, in the package's folder: %s=%[1]d go test -run '^%[3]s$'", seed, variable, name)
		}
	}()
	for ; !ended; seed++ {
		if test(t, rand.New(rand.NewPCG(seed, 0))); t.Failed() {
			t.FailNow()
		}
		ended = seed == last
	}
}

func parse(text string, n uint64) (first, last uint64, err error) {
	if text == "" {
		return 1, max(n, 1), nil
	}
	from, to, isRange := strings.Cut(text, "-")
	if !isRange {
		to = from
	}
	if first, err = strconv.ParseUint(from, 10, 64); err == nil {
		last, err = strconv.ParseUint(to, 10, 64)
	}
	if err != nil || last < first {
		return 0, 0, fmt.Errorf("%s is %q: want a seed such as 17, or a range such as 1-10000", variable, text)
	}
	return first, last, nil
}

// Pick returns one of the values.
func Pick[T any](random *rand.Rand, values ...T) T { return values[random.IntN(len(values))] }

// UpTo returns a duration above zero, and no longer than most.
func UpTo(random *rand.Rand, most time.Duration) time.Duration {
	return 1 + time.Duration(random.Int64N(int64(most)))
}
