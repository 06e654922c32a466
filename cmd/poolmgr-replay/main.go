// Command poolmgr-replay replays an invocation trace against a real Manager on the fake backend,
// in virtual time, and prints what each keep-alive policy costs. Use it to size an installation.
//
//	poolmgr-replay [flags] FOLDER
//
// FOLDER holds a trace in the format of the Azure Functions 2019 data set. See docs/keep-alive.md.
package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/internal/trace"
)

// Virtual time is only to be had in a test, so the program runs as one. It exits before package
// testing can print a verdict.
func main() {
	// Virtual time runs one event after another, and a second core only adds hand-offs.
	runtime.GOMAXPROCS(1)
	_ = flag.CommandLine.Parse(nil) // or package testing would parse our flags as its own
	testing.Main(func(_, _ string) (bool, error) { return true, nil }, []testing.InternalTest{{
		Name: "replay",
		F:    func(t *testing.T) { os.Exit(run(t, os.Args[1:], os.Stdout, os.Stderr)) },
	}}, nil, nil)
}

type options struct {
	folder         string
	json           bool
	day, functions int
	seed           uint64
	policies       []policy

	minWarm, maxWarm, concurrency int
	start, load                   time.Duration
}

type policy struct {
	name        string
	idleTimeout time.Duration
	keepAlive   poolmgr.KeepAlive
}

// run returns the exit status: 1 for a bad trace or a failed replay, 2 for bad arguments.
func run(t *testing.T, args []string, stdout, stderr io.Writer) int {
	opts, err := parse(args, stdout)
	if errors.Is(err, flag.ErrHelp) {
		return 0
	}
	if err != nil {
		fmt.Fprintf(stderr, "poolmgr-replay: %v; see -h\n", err)
		return 2
	}
	if err := compare(t, opts, stdout, stderr); err != nil {
		fmt.Fprintln(stderr, "poolmgr-replay:", err)
		return 1
	}
	return 0
}

func compare(t *testing.T, opts options, stdout, stderr io.Writer) error {
	tr, err := trace.Read(opts.folder, opts.day)
	if err != nil {
		return err
	}
	for _, note := range tr.Notes {
		fmt.Fprintln(stderr, "note:", note)
	}
	if opts.functions > 0 {
		tr.Sample(opts.functions, opts.seed)
	}
	var calls int64
	for _, f := range tr.Functions {
		calls += f.Calls()
	}
	fmt.Fprintf(stderr, "%d functions, %d calls, %d minutes\n", len(tr.Functions), calls, tr.Minutes)
	if calls > 50_000_000 {
		fmt.Fprintln(stderr, "note: this will be slow; -functions replays a sample")
	}
	var results []*result
	for _, p := range opts.policies {
		r, err := replay(t, tr, p, opts, stderr)
		if err != nil {
			return fmt.Errorf("%s: %w", p.name, err)
		}
		results = append(results, r)
	}
	if opts.json {
		return writeJSON(stdout, results)
	}
	return writeTables(stdout, results)
}

func parse(args []string, help io.Writer) (o options, err error) {
	flags := flag.NewFlagSet("poolmgr-replay", flag.ContinueOnError)
	flags.SetOutput(io.Discard)
	flags.BoolVar(&o.json, "json", false, "print an object keyed by policy, with each function's figures")
	fixed := flags.String("fixed", "3m,10m", "idle `timeouts` to compare with the adaptive policy")
	budgets := flags.String("budget", "10m", "`timeouts` to give the adaptive policy as its Budget")
	flags.IntVar(&o.minWarm, "min-warm", 0, "the pool's MinWarm (0: the library's default; negative: none)")
	flags.IntVar(&o.maxWarm, "max-warm", 0, "the pool's MaxWarm (0: the library's default; negative: none)")
	flags.IntVar(&o.concurrency, "concurrency", 0, "calls that a pod serves at once (0: no limit)")
	flags.DurationVar(&o.start, "start", 2*time.Second, "how long a pod takes to start")
	flags.DurationVar(&o.load, "load", 100*time.Millisecond, "how long a function takes to load")
	flags.IntVar(&o.day, "day", 0, "the day to replay, if the folder has several (0: the first)")
	flags.IntVar(&o.functions, "functions", 0, "replay a random sample of this many functions (0: all)")
	flags.Uint64Var(&o.seed, "seed", 1, "seed for the sample and for the times within a minute")

	// Flags may come after the folder too.
	var folders []string
	for err = flags.Parse(args); err == nil && flags.NArg() > 0; err = flags.Parse(flags.Args()[1:]) {
		folders = append(folders, flags.Arg(0))
	}
	if errors.Is(err, flag.ErrHelp) {
		fmt.Fprint(help, "Usage: poolmgr-replay [flags] FOLDER\n\nReplays the trace in FOLDER (invocations.csv and durations.csv, in the Azure Functions\nformat) in virtual time, and prints what each keep-alive policy costs.\n\n")
		flags.SetOutput(help)
		flags.PrintDefaults()
	}
	switch {
	case err != nil:
		return o, err
	case len(folders) != 1:
		return o, errors.New("name one folder with a trace")
	case o.concurrency < 0 || o.day < 0 || o.functions < 0 || o.start < 0 || o.load < 0:
		return o, errors.New("-concurrency, -day, -functions, -start and -load cannot be negative")
	}
	o.folder = folders[0]
	o.policies, err = policies(*fixed, *budgets)
	return o, err
}

func policies(fixed, budgets string) ([]policy, error) {
	plain, err := timeouts("fixed", fixed)
	if err != nil {
		return nil, err
	}
	limited, err := timeouts("budget", budgets)
	for i, p := range plain {
		plain[i].name = "fixed-" + p.name
	}
	for i, p := range limited {
		limited[i].name, limited[i].keepAlive = "adaptive-"+p.name, poolmgr.Adaptive{Budget: p.idleTimeout}
	}
	return slices.Concat(plain, []policy{{name: "adaptive", keepAlive: poolmgr.Adaptive{}}}, limited), err
}

// timeouts returns a policy for each distinct duration in a flag's list, named as that is written.
func timeouts(flagName, list string) (all []policy, err error) {
	for _, text := range strings.FieldsFunc(list, func(r rune) bool { return r == ',' || r == ' ' }) {
		timeout, err := time.ParseDuration(text)
		if err != nil || timeout <= 0 {
			return nil, fmt.Errorf("-%s has %q, which is not a positive duration such as 10m", flagName, text)
		}
		if !slices.ContainsFunc(all, func(p policy) bool { return p.idleTimeout == timeout }) {
			all = append(all, policy{name: text, idleTimeout: timeout})
		}
	}
	return all, nil
}
