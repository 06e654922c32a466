//go:build linux || darwin

package local

import (
	"log/slog"
	"strings"
	"testing"
)

func TestAWarningThatRepeatsIsLoggedAtABoundedRate(t *testing.T) {
	var log strings.Builder
	m := &machine{log: slog.New(slog.NewTextHandler(&log, nil))}
	for pod := range 20 {
		m.warn("it failed", "pod", pod)
	}
	if got := log.String(); strings.Count(got, "\n") != 9 || !strings.HasSuffix(got, "pod=15 count=16\n") {
		t.Errorf("want the first 8 and the 16th; the log is:\n%s", got)
	}
}
