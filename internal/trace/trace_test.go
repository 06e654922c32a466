package trace

import (
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"
	"unicode/utf16"

	"github.com/google/go-cmp/cmp"
)

const (
	invocations = "HashOwner,HashApp,HashFunction,Trigger,1,2,3\no,a,f,http,1,0,1200\no,a,g,timer,0,2,0\no,a,unused,http,0,0,0\n"
	durations   = "HashOwner,HashApp,HashFunction,Average,Count\no,a,g,2000,2\no,a,f,12.5,9\n"
)

var want = &Trace{Minutes: 3, Functions: []Function{
	{Name: "f", Duration: 12500 * time.Microsecond, Counts: []int32{1, 0, 1200}},
	{Name: "g", Duration: 2 * time.Second, Counts: []int32{0, 2, 0}},
}}

// folder takes names and contents in turn.
func folder(t *testing.T, files ...string) string {
	dir := t.TempDir()
	for file := range slices.Chunk(files, 2) {
		if err := os.WriteFile(filepath.Join(dir, file[0]), []byte(file[1]), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	return dir
}

func wantTrace(t *testing.T, dir string, day int, want *Trace) {
	t.Helper()
	got, err := Read(dir, day)
	if err != nil {
		t.Fatal(err)
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Error(diff)
	}
}

func TestFilesAreReadAsPeopleSaveThem(t *testing.T) {
	replace := func(pairs ...string) func(string) string { return strings.NewReplacer(pairs...).Replace }
	encode := func(order binary.AppendByteOrder) func(string) string {
		return func(s string) string {
			var data []byte
			for _, unit := range utf16.Encode([]rune("\uFEFF" + s)) {
				data = order.AppendUint16(data, unit)
			}
			return string(data)
		}
	}
	for name, save := range map[string]func(string) string{
		"plain":                replace(),
		"byte-order mark":      func(s string) string { return "\uFEFF" + s },
		"UTF-16LE":             encode(binary.LittleEndian),
		"UTF-16BE":             encode(binary.BigEndian),
		"CRLF":                 replace("\n", "\r\n"),
		"CR":                   replace("\n", "\r"),
		"no final newline":     strings.TrimSpace,
		"blank rows":           replace("\n", "\n\n,,,\n  \n"),
		"semicolons":           replace(",", ";", ".", ","),
		"tabs":                 replace(",", "\t"),
		"header case":          replace("HashFunction", "hash_function", "Average", "AVERAGE"),
		"named minutes":        replace("Trigger,1,2,3", "Trigger,minute_1,minute_2,minute_3"),
		"minutes as typed":     replace("Trigger,1,2,3", "Trigger,Minute 1,minute-2,MINUTE.3"),
		"padding":              replace(",", " , "),
		"quotes":               replace(",f,", `,"f",`, "http", `"a,b"`),
		"empty last column":    replace("\n", ",\n"),
		"titles":               func(s string) string { return "sep=,\nThe \"big\" trace\n\n" + s },
		"counts with decimals": replace("1200", "1200.0", "Trigger,1,", "Trigger,1.0,"),
	} {
		t.Run(name, func(t *testing.T) {
			wantTrace(t, folder(t, "invocations.csv", save(invocations), "durations.csv", save(durations)), 0, want)
		})
	}
}

func TestMinutesAreOrderedByNumberAndOnlyHashFunctionIsNeeded(t *testing.T) {
	wantTrace(t, folder(t, "Invocations.CSV", "11,HashFunction,9,10\n1200,f,1,0\n0,g,0,2\n", "durations.csv", durations), 0,
		&Trace{Minutes: 3, Functions: want.Functions, Notes: []string{"read Invocations.CSV"}})
}

func TestAnIgnoredColumnIsReported(t *testing.T) {
	wantTrace(t, folder(t, "invocations.csv", "HashFunction,1,2,3,4x\nf,1,0,1200,7\ng,0,2,0,7\n", "durations.csv", durations), 0,
		&Trace{Minutes: 3, Functions: want.Functions, Notes: []string{`invocations.csv: ignored column 5, since "4x" is not the number of a minute`}})
}

func TestTheDataSetsOwnLayoutIsRead(t *testing.T) {
	dir := folder(t,
		"invocations_per_function_md.anon.d02.csv", invocations,
		"function_durations_percentiles.anon.d02.csv", durations,
		"invocations_per_function_md.anon.d03.csv", "HashOwner,HashApp,HashFunction,Trigger,1\no,a,f,http,1\no,b,f,http,2\no,a,f,queue,4\no,a,g,http,8\n",
		"function_durations_percentiles.anon.d03.csv", "HashOwner,HashApp,HashFunction,Average\no,a,f,1\no,b,f,2\no,a,g,-5\n",
		"app_memory_percentiles.anon.d02.csv", "")
	wantTrace(t, dir, 0, &Trace{Minutes: 3, Functions: want.Functions, Notes: []string{"read invocations_per_function_md.anon.d02.csv"}})
	wantTrace(t, dir, 3, &Trace{
		Minutes: 1,
		Functions: []Function{
			{Name: "o/a/f", Duration: time.Millisecond, Counts: []int32{5}},
			{Name: "o/b/f", Duration: 2 * time.Millisecond, Counts: []int32{2}},
			{Name: "g", Duration: time.Second, Counts: []int32{8}},
		},
		Notes: []string{
			"rows that repeat a function, and were added to it: 1",
			"no duration for 1 of 3 functions; their calls take 1s",
			"read invocations_per_function_md.anon.d03.csv",
		},
	})
	if _, err := Read(dir, 4); !strings.Contains(fmt.Sprint(err), "has no invocations_per_function_md.anon.d04.csv") {
		t.Errorf("a missing day: got %v", err)
	}
}

func TestAnErrorNamesTheFileLineAndCause(t *testing.T) {
	const head = "Title\nHashFunction,1,2\n\n"
	for _, c := range []struct{ invocations, durations, want string }{
		{"", durations, "invocations.csv:1: found no header"},
		{"HashFunction,Trigger\n", durations, "invocations.csv:1: the header has no column of a minute"},
		{"HashFunction,1,3\n", durations, "invocations.csv:1: the header has no column for minute 2"},
		{"HashFunction,1,1\n", durations, "invocations.csv:1: there are two columns for minute 1"},
		{"HashFunction,1,minute_1\n", durations, "invocations.csv:1: there are two columns for minute 1"},
		{"HashFunction,hashfunction,1\n", durations, "invocations.csv:1: there are two HashFunction columns"},
		{head + "f,0,0\n", durations, "invocations.csv has no calls"},
		{head + "f,1,x\n", durations, `invocations.csv:4: "x" in column "2" is not a plain number`},
		{head + "f,1,NaN\n", durations, `invocations.csv:4: "NaN" in column "2" is not a plain number`},
		{head + "f,1\n", durations, `invocations.csv:4: column "2" has no value`},
		{head + "f,1,2,3\n", durations, "invocations.csv:4: the row has 4 cells, but the header has 3"},
		{head + "f,1,-1\n", durations, `invocations.csv:4: "-1" in column "2" is not a count`},
		{head + "f,1,1.5\n", durations, `invocations.csv:4: "1.5" in column "2" is not a count`},
		{head + "f,1,1.000\n", durations, `invocations.csv:4: "1.000" in column "2" is not a count`},
		{head + "f,1,1e12\n", durations, `invocations.csv:4: "1e12" in column "2" is not a count`},
		{head + "f,1,\"1,234\"\n", durations, `invocations.csv:4: "1,234" in column "2" is ambiguous`},
		{head + ",1,1\n", durations, "invocations.csv:4: HashFunction is empty"},
		{head + "HashFunction,1,2\n", durations, "invocations.csv:4: the header appears again"},
		{head + "\"f,1,1\n", durations, "invocations.csv:4: extraneous or missing \""},
		{invocations, "HashFunction,Count\n", "durations.csv:1: the header has no Average column"},
		{invocations, "HashFunction;Average\nf;1.234\n", `durations.csv:2: "1.234" in column "average" is ambiguous`},
		{invocations, "HashFunction,Average\nf,1e30\n", "durations.csv:2: an Average of 1e30 milliseconds is longer than a day"},
	} {
		_, err := Read(folder(t, "invocations.csv", c.invocations, "durations.csv", c.durations), 0)
		if !strings.Contains(fmt.Sprint(err), c.want) {
			t.Errorf("got %v, want %s", err, c.want)
		}
	}
}

func TestArrivalsAreInOrderAndSpreadEvenlyOverTheirMinutes(t *testing.T) {
	f := Function{Name: "f", Counts: []int32{1, 0, 6000}}
	times := slices.Collect(f.Arrivals(1))
	counts, tenSeconds := make([]int32, 3), make([]int, 18)
	for _, at := range times {
		counts[at/time.Minute]++
		tenSeconds[at/(10*time.Second)]++
	}
	if diff := cmp.Diff(f.Counts, counts); diff != "" {
		t.Error(diff)
	}
	if busy := tenSeconds[12:]; !slices.IsSorted(times) || slices.Min(busy) < 900 || slices.Max(busy) > 1100 {
		t.Errorf("sorted: %v; calls in each ten seconds: %v", slices.IsSorted(times), busy)
	}
	if !slices.Equal(times, slices.Collect(f.Arrivals(1))) || slices.Equal(times, slices.Collect(f.Arrivals(2))) {
		t.Error("the times must follow from the seed")
	}
}

func FuzzRead(f *testing.F) {
	f.Add(invocations, durations)
	f.Add("a title\r\nHashFunction;minute_1;minute_2\r\nf;1,0; 2\r\n", "\xff\xfeH\x00")
	f.Fuzz(func(t *testing.T, invocations, durations string) {
		dir := folder(t, "invocations.csv", invocations, "durations.csv", durations)
		got, err := Read(dir, 0)
		if err != nil {
			if !strings.Contains(err.Error(), dir) {
				t.Errorf("the error names no file: %v", err)
			}
			return
		}
		for _, fn := range got.Functions {
			if len(fn.Counts) != got.Minutes || slices.Min(fn.Counts) < 0 || fn.Duration < 0 || fn.Duration > 24*time.Hour {
				t.Errorf("a trace of %d minutes has %+v", got.Minutes, fn)
			}
		}
	})
}
