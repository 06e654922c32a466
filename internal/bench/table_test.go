package bench

import (
	"fmt"
	"log"
	"math"
	"os"
	"runtime"
	"slices"
	"testing"
	"time"
)

var (
	table  []string
	missed bool
)

// TestMain prints the table after the benchmarks, and fails if a target was missed.
func TestMain(m *testing.M) {
	if namespace := os.Getenv("HOST_NAMESPACE"); namespace != "" {
		if err := beStartingHost(namespace); err != nil {
			log.Fatal(err)
		}
		return
	}
	code := m.Run()
	if len(table) > 0 {
		fmt.Println("\n| Work | Figure | Floor or peer | Ratio | Target | Met |\n|---|---|---|---|---|---|")
	}
	for _, line := range table {
		fmt.Println(line)
	}
	if missed {
		code = 1
	}
	os.Exit(code)
}

func row(work, figure, against, ratio, target string, met bool) {
	verdict := "yes"
	if !met {
		verdict, missed = "**no**", true
	}
	table = append(table, fmt.Sprintf("| %s | %s | %s | %s | %s | %s |", work, figure, against, ratio, target, verdict))
}

func atMost(work string, figure, against time.Duration, target float64) {
	ratio := float64(figure) / float64(against)
	row(work, brief(figure), brief(against), fmt.Sprintf("%.2f×", ratio), fmt.Sprintf("≤ %g×", target), ratio <= target)
}

func atLeast(work string, perSecond, against, target float64) {
	rate := func(n float64) string {
		if n >= 1e6 {
			return fmt.Sprintf("%.1f M/s", n/1e6)
		}
		return fmt.Sprintf("%.1f k/s", n/1e3)
	}
	ratio := perSecond / against
	row(work, rate(perSecond), rate(against), fmt.Sprintf("%.2f×", ratio), fmt.Sprintf("≥ %g×", target), ratio >= target)
}

func within(work string, figure, limit float64, unit string) {
	row(work, fmt.Sprintf("%.3g%s", figure, unit), "", "", fmt.Sprintf("≤ %g%s", limit, unit), figure <= limit)
}

// brief rounds to three digits.
func brief(d time.Duration) string {
	return d.Round(time.Duration(math.Pow10(len(fmt.Sprint(int64(d))) - 3))).String()
}

// quantile is by nearest rank.
func quantile[T time.Duration | float64](samples []T, q float64) T {
	return slices.Sorted(slices.Values(samples))[int(math.Ceil(q*float64(len(samples))))-1]
}

// alternate runs the measurements in turn, so that all meet the same noise, and returns their medians.
func alternate(rounds int, measures ...func() float64) []float64 {
	samples, medians := make([][]float64, len(measures)), make([]float64, len(measures))
	for range rounds {
		for i, measure := range measures {
			samples[i] = append(samples[i], measure())
		}
	}
	for i := range samples {
		medians[i] = quantile(samples[i], 0.5)
	}
	return medians
}

func timed(work func()) time.Duration {
	began := time.Now()
	work()
	return time.Since(began)
}

func heap() float64 {
	runtime.GC()
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapAlloc)
}

// check may be called from any goroutine. It ends that one.
func check(b *testing.B, err error) {
	if err != nil {
		b.Helper()
		b.Error(err)
		runtime.Goexit()
	}
}
