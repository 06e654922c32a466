package proxy

import (
	"bytes"
	"encoding/json"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/poolmgr/poolmgr"
)

func TestARepeatedFailureIsLoggedAtABoundedRateWithACount(t *testing.T) {
	manager := newRig(t, Target{}, nil).manager // never called, since Route fails
	synctest.Test(t, func(t *testing.T) {
		var log bytes.Buffer
		h := &Handler{Manager: manager, Logger: slog.New(slog.NewJSONHandler(&log, &slog.HandlerOptions{Level: slog.LevelDebug}))}
		// expect fails n requests at once, each for a function of its own, and compares the logged counts.
		expect := func(n int, cause error, want ...int) {
			t.Helper()
			h.Route = func(r *http.Request) (Target, error) {
				return Target{Function: poolmgr.Function{Name: r.URL.Path}}, fmt.Errorf("%s: %w", r.URL.Path, cause)
			}
			var requests sync.WaitGroup
			for i := range n {
				requests.Go(func() { h.ServeHTTP(httptest.NewRecorder(), httptest.NewRequest("GET", fmt.Sprint("/f", i), nil)) })
			}
			requests.Wait()
			var got []int
			for lines := json.NewDecoder(&log); lines.More(); {
				var line struct{ Count int }
				if err := lines.Decode(&line); err != nil {
					t.Fatal(err)
				}
				got = append(got, line.Count)
			}
			slices.Sort(got)
			if diff := cmp.Diff(want, got); diff != "" {
				t.Errorf("counts for %d of %q (-want +got):\n%s", n, cause, diff)
			}
		}
		expect(100, poolmgr.ErrLoadFailed, 1, 2, 3, 4, 5, 6, 7, 8, 16, 32, 64)
		expect(1, poolmgr.ErrPodLost, 1)            // another kind, though of the same status
		expect(20, ErrNotFound, make([]int, 20)...) // every Debug line, with no count
		time.Sleep(30 * time.Second)
		expect(1, poolmgr.ErrLoadFailed)
		time.Sleep(30 * time.Second)
		expect(1, poolmgr.ErrLoadFailed, 102)
		time.Sleep(time.Minute)
		expect(1, poolmgr.ErrLoadFailed, 1)
	})
}
