package tail

import "testing"

func TestLinesCountFromTheEnd(t *testing.T) {
	for _, tc := range []struct {
		text string
		n    int
		want string
	}{
		{"", 1, ""}, {"\n", 1, "\n"}, {"a\nb\n", 0, "a\nb\n"}, {"a\nb\n", 1, "b\n"},
		{"a\nb", 1, "b"}, {"a\n\n\n", 2, "\n\n"}, {"\na\nb\n", 9, "\na\nb\n"},
	} {
		if got := string(Lines([]byte(tc.text), tc.n)); got != tc.want {
			t.Errorf("the last %d lines of %q are %q, want %q", tc.n, tc.text, got, tc.want)
		}
	}
}
