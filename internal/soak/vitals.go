package main

import (
	"errors"
	"fmt"
	"io"
	"slices"
)

// vitals are what a leak would make grow.
type vitals struct{ HeapBytes, Goroutines int }

// mostGrowth is how far they may rise from the second quarter of a run to the last.
const mostGrowth = 1.25

// checkFlat prints the medians of one router's vitals in each quarter of the run, and returns an error if they grow.
func checkFlat(summary io.Writer, samples []vitals) error {
	if len(samples) < 4 {
		return fmt.Errorf("there are only %d samples of heap and goroutines", len(samples))
	}
	check := func(what string, of func(vitals) int) error {
		var medians [4]int
		for q := range medians {
			var values []int
			for _, v := range samples[q*len(samples)/4 : (q+1)*len(samples)/4] {
				values = append(values, of(v))
			}
			slices.Sort(values)
			medians[q] = values[len(values)/2]
		}
		fmt.Fprintf(summary, "%s in each quarter: %v\n", what, medians)
		if float64(medians[3]) > mostGrowth*float64(medians[1]) {
			return fmt.Errorf("%s grew from %d to %d", what, medians[1], medians[3])
		}
		return nil
	}
	return errors.Join(check("bytes of heap", func(v vitals) int { return v.HeapBytes }), check("goroutines", func(v vitals) int { return v.Goroutines }))
}
