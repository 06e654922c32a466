// Package trace reads invocation traces in the format of the Azure Functions 2019 data set.
package trace

import (
	"fmt"
	"hash/fnv"
	"iter"
	"maps"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
)

const (
	maxCallsAMinute = 10_000_000
	maxDuration     = 24 * time.Hour
	// defaultDuration is for a function whose duration the trace does not give.
	defaultDuration = time.Second
)

// A Trace says how often each function was called in each minute.
type Trace struct {
	// Minutes is the trace's length.
	Minutes int
	// Functions are those with a call, in the file's order.
	Functions []Function
	// Notes tell the user what was assumed.
	Notes []string
}

// A Function is one function's part of a trace.
type Function struct {
	// Name is its HashFunction, preceded by its owner and app if another has the same.
	Name string
	// Duration is how long a call takes, on average.
	Duration time.Duration
	// Counts has its calls in each minute.
	Counts []int32
}

// Calls returns how often the function is called.
func (f Function) Calls() (n int64) {
	for _, count := range f.Counts {
		n += int64(count)
	}
	return n
}

// Arrivals yields the times of the function's calls, in order. A trace does not record times
// within a minute, so they are uniformly random; they depend only on the seed and the name.
func (f Function) Arrivals(seed uint64) iter.Seq[time.Duration] {
	return func(yield func(time.Duration) bool) {
		random := f.random(seed)
		for minute, count := range f.Counts {
			left := 1.0 // of the minute
			for n := count; n > 0; n-- {
				left *= math.Exp(-random.ExpFloat64() / float64(n)) // to the earliest of n points
				offset := min(time.Duration((1-left)*float64(time.Minute)), time.Minute-1)
				if !yield(time.Duration(minute)*time.Minute + offset) {
					return
				}
			}
		}
	}
}

func (f Function) random(seed uint64) *rand.Rand {
	h := fnv.New64a()
	h.Write([]byte(f.Name))
	return rand.New(rand.NewPCG(seed, h.Sum64()))
}

// Sample keeps n functions, chosen at random, or all if there are no more.
func (t *Trace) Sample(n int, seed uint64) {
	if n < len(t.Functions) {
		rand.New(rand.NewPCG(seed, 0)).Shuffle(len(t.Functions), func(i, j int) {
			t.Functions[i], t.Functions[j] = t.Functions[j], t.Functions[i]
		})
		t.Functions = slices.Clone(t.Functions[:n])
	}
}

// An id names a function. Its owner and app are empty if the file has no such columns.
type id struct{ owner, app, function string }

// Read reads a folder with invocations.csv and durations.csv, or with the data set's own files
// for each day. Day 0 is the first that the folder has. An error names the file, line and cause.
func Read(folder string, day int) (*Trace, error) {
	invocations, durations, err := findFiles(folder, day)
	if err != nil {
		return nil, err
	}
	t := &Trace{}
	ids, err := t.readInvocations(invocations)
	if err != nil {
		return nil, err
	}
	known := map[id]time.Duration{}
	if durations != "" {
		if known, err = readDurations(durations); err != nil {
			return nil, err
		}
	}
	namesakes, unknown := map[string]int{}, 0
	for _, fn := range ids {
		namesakes[fn.function]++
	}
	for i, fn := range ids {
		f, ok := &t.Functions[i], false
		if namesakes[fn.function] > 1 {
			f.Name = fn.owner + "/" + fn.app + "/" + fn.function
		}
		if f.Duration, ok = known[fn]; !ok {
			f.Duration, ok = known[id{function: fn.function}]
		}
		if !ok {
			f.Duration = defaultDuration
			unknown++
		}
	}
	if unknown > 0 {
		t.Notes = append(t.Notes, fmt.Sprintf("no duration for %d of %d functions; their calls take %v", unknown, len(ids), defaultDuration))
	}
	if filepath.Base(invocations) != "invocations.csv" {
		t.Notes = append(t.Notes, "read "+filepath.Base(invocations))
	}
	return t, nil
}

var fileName = regexp.MustCompile(`^(?:(invocations)(?:_per_function_md)?|(?:function_)?durations(?:_percentiles)?)(?:\.anon\.d(\d+))?\.csv$`)

func findFiles(folder string, day int) (invocations, durations string, err error) {
	entries, err := os.ReadDir(folder)
	if err != nil {
		return "", "", fmt.Errorf("a trace is a folder with invocations.csv and durations.csv: %w", err)
	}
	calls, times := map[int]string{}, map[int]string{}
	for _, entry := range entries {
		if match := fileName.FindStringSubmatch(strings.ToLower(entry.Name())); match != nil {
			files := times
			if match[1] != "" {
				files = calls
			}
			n, _ := strconv.Atoi(match[2]) // 0 for a file of no particular day
			files[n] = filepath.Join(folder, entry.Name())
		}
	}
	if len(calls) == 0 {
		return "", "", fmt.Errorf("%s has no invocations.csv or invocations_per_function_md.anon.dNN.csv", folder)
	}
	if day == 0 {
		day = slices.Min(slices.Collect(maps.Keys(calls)))
	}
	if calls[day] == "" {
		return "", "", fmt.Errorf("%s has no invocations_per_function_md.anon.d%02d.csv", folder, day)
	}
	return calls[day], times[day], nil
}

// readInvocations fills in the functions' counts, and returns their ids.
func (t *Trace) readInvocations(path string) ([]id, error) {
	table, err := openTable(path)
	if err != nil {
		return nil, err
	}
	columns, err := minuteColumns(table)
	if err != nil {
		return nil, err
	}
	t.Minutes = len(columns)
	var ids []id
	index, repeats := map[id]int{}, 0
	strays := strayColumns(table, columns)
	err = table.each(func(fn id) error {
		strays = slices.DeleteFunc(strays, func(column int) bool {
			if table.cell(column) == "" {
				return false
			}
			t.Notes = append(t.Notes, fmt.Sprintf("%s: ignored column %d, since %.40q is not the number of a minute", filepath.Base(path), column+1, table.header[column]))
			return true
		})
		f := Function{Name: fn.function, Counts: make([]int32, len(columns))}
		i, repeated := index[fn]
		if repeated { // the data set has a row for each of a function's triggers
			f = t.Functions[i]
			repeats++
		}
		for minute, column := range columns {
			n, err := table.number(column)
			if err != nil {
				return err
			}
			cell := table.cell(column)
			if n < 0 || n != math.Trunc(n) || len(cell) > 4 && grouped.MatchString(cell) || n+float64(f.Counts[minute]) > maxCallsAMinute {
				return table.errorf("%.40q in column %q is not a count of calls: a whole number from 0 to %d, with no separator", cell, table.header[column], maxCallsAMinute)
			}
			f.Counts[minute] += int32(n)
		}
		if !repeated && f.Calls() > 0 {
			index[fn] = len(ids)
			ids, t.Functions = append(ids, fn), append(t.Functions, f)
		}
		return nil
	})
	if err == nil && len(ids) == 0 {
		err = fmt.Errorf("%s has no calls", path)
	}
	if repeats > 0 {
		t.Notes = append(t.Notes, fmt.Sprintf("rows that repeat a function, and were added to it: %d", repeats))
	}
	return ids, err
}

// minutePrefix takes in what joins the word to the number, or "minute-1" would count backwards.
var minutePrefix = regexp.MustCompile(`^minute[-.]?`)

// minuteColumns returns the columns that are named like "1" or "minute_1", in the order of their numbers.
func minuteColumns(t *table) ([]int, error) {
	byMinute := map[int]int{}
	for column, name := range t.header {
		if n, err := strconv.ParseFloat(minutePrefix.ReplaceAllString(name, ""), 64); err == nil && n == math.Trunc(n) && math.Abs(n) < math.MaxInt32 {
			minute := int(n)
			if _, twice := byMinute[minute]; twice {
				return nil, t.errorf("there are two columns for minute %d", minute)
			}
			byMinute[minute] = column
		}
	}
	minutes := slices.Sorted(maps.Keys(byMinute))
	if len(minutes) == 0 {
		return nil, t.errorf("the header has no column of a minute, such as 1 or minute_1")
	}
	var columns []int
	for i, minute := range minutes {
		if minute != minutes[0]+i {
			return nil, t.errorf("the header has no column for minute %d", minutes[0]+i)
		}
		columns = append(columns, byMinute[minute])
	}
	return columns, nil
}

// strayColumns returns the columns that the format does not have. One may be a mistyped minute.
func strayColumns(t *table, minutes []int) (strays []int) {
	for column, name := range t.header {
		if !slices.Contains([]string{"hashowner", "hashapp", "hashfunction", "trigger"}, name) && !slices.Contains(minutes, column) {
			strays = append(strays, column)
		}
	}
	return strays
}

// readDurations returns each duration under its id, and under its HashFunction alone. It leaves
// out an empty or negative one, which says that the measurement failed.
func readDurations(path string) (map[id]time.Duration, error) {
	table, err := openTable(path)
	if err != nil {
		return nil, err
	}
	average, err := table.column("Average")
	if err != nil {
		return nil, err
	}
	if average < 0 {
		return nil, table.errorf("the header has no Average column")
	}
	durations := map[id]time.Duration{}
	return durations, table.each(func(fn id) error {
		if table.cell(average) == "" {
			return nil
		}
		ms, err := table.number(average)
		if err != nil || ms < 0 {
			return err
		}
		if ms > float64(maxDuration.Milliseconds()) {
			return table.errorf("an Average of %.40s milliseconds is longer than a day", table.cell(average))
		}
		d := time.Duration(ms * float64(time.Millisecond))
		durations[fn], durations[id{function: fn.function}] = d, d
		return nil
	})
}
