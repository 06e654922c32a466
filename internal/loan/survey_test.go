package loan

import (
	"slices"
	"testing"
)

// A listing can lack a borrower before the watch has shown how it went.
func TestABorrowerThatAClockNamesIsWrittenOffOnlyIfItLeftNoWord(t *testing.T) {
	for _, clear := range []bool{true, false} {
		l := NewLender()
		l.Connected("self")
		l.Connected("leaver")
		l.Begin(0, 2, []string{"self"})
		l.Presume(0, "pod", "self", false)
		l.Open(0)
		l.Receive("self", Message{Kind: Clock, Term: 2, Pod: &Pod{Name: "pod"}, Borrowers: []string{"leaver"}})
		l.Receive("self", Message{Kind: Synced, Term: 2})
		if got := eventsOf(l, "leaver"); !slices.Equal(got, []EventKind{Held}) {
			t.Errorf("before it is known to have gone, its events are %v, want only Held", got)
		}
		want := map[bool]EventKind{true: Ended, false: WrittenOff}[clear]
		l.Gone("leaver", clear)
		if got := eventsOf(l, "leaver"); !slices.Equal(got, []EventKind{want}) {
			t.Errorf("once it has gone with clear %t, its events are %v, want %v", clear, got, want)
		}
	}
}

func eventsOf(l *Lender, borrower string) (kinds []EventKind) {
	for e, ok := l.NextEvent(); ok; e, ok = l.NextEvent() {
		if e.Entry != nil && e.Entry.Borrower == borrower {
			kinds = append(kinds, e.Kind)
		}
	}
	return kinds
}
