package install

import (
	"context"
	"errors"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/poolmgr/poolmgr/internal/specialize"
)

// A busyStore refuses with each of its values of Retry-After, and then serves. Its clock is years off.
type busyStore struct {
	waits []string
	start time.Time
	asked []string // When, since start.
}

func (s *busyStore) RoundTrip(*http.Request) (*http.Response, error) {
	resp := &http.Response{StatusCode: http.StatusOK, Body: io.NopCloser(strings.NewReader("code"))}
	if n := len(s.asked); n < len(s.waits) {
		resp.StatusCode = []int{http.StatusTooManyRequests, http.StatusServiceUnavailable}[n%2]
		resp.Header = http.Header{"Retry-After": {s.waits[n]}, "Date": {"Mon, 01 Jan 2024 00:00:00 GMT"}}
	}
	s.asked = append(s.asked, time.Since(s.start).String())
	return resp, nil
}

func downloadFrom(ctx context.Context, waits ...string) (asked []string, err error) {
	store := &busyStore{waits: waits, start: time.Now()}
	defer func(real http.RoundTripper) { client.Transport = real }(client.Transport)
	client.Transport = store
	err = download(ctx, &Manifest{URL: "http://127.0.0.1/code", TimeLeft: time.Minute}, func(io.Reader) error { return nil })
	return store.asked, err
}

func TestAStoresWaitIsHonouredWithinTheLoadsTime(t *testing.T) {
	for name, c := range map[string]struct {
		waits   []string
		asked   string
		failure specialize.Kind
	}{
		"seconds, again and again": {[]string{"1", "20", "1", "2"}, "0s 1s 21s 22s 24s", ""},
		"a date":                   {[]string{"Mon, 01 Jan 2024 00:00:07 GMT"}, "0s 7s", ""},
		"no wait to speak of":      {[]string{"0", "-5", "soon"}, "0s 50ms 250ms", specialize.NotStarted},
		"too long in all":          {[]string{"40", "40"}, "0s 40s", specialize.BadFunction},
		"for ever":                 {[]string{"99999999999999999999"}, "0s", specialize.BadFunction},
	} {
		synctest.Test(t, func(t *testing.T) {
			asked, err := downloadFrom(t.Context(), c.waits...)
			if kind, _ := specialize.Classify(err); (err != nil) != (c.failure != "") || err != nil && kind != c.failure {
				t.Errorf("%s: got %v, want a failure of kind %q", name, err, c.failure)
			}
			if !slices.Equal(asked, strings.Fields(c.asked)) {
				t.Errorf("%s: the store was asked at %v, want %s", name, asked, c.asked)
			}
		})
	}
}

func TestAWaitForTheStoreEndsWithItsContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		start := time.Now()
		if _, err := downloadFrom(ctx, "30"); !errors.Is(err, context.DeadlineExceeded) || time.Since(start) != time.Second {
			t.Errorf("got %v after %v, want the context's error after 1s", err, time.Since(start))
		}
	})
}
