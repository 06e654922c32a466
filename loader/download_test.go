package loader_test

import (
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/loader"
)

func signed(url string) string {
	return strings.Replace(url, "://", "://HUSH:HUSH@", 1) + "/code.zip?signature=HUSH#HUSH"
}

// raw answers with these bytes, where %s is the request's query.
func raw(format string) http.HandlerFunc {
	return func(w http.ResponseWriter, req *http.Request) {
		conn, _, _ := http.NewResponseController(w).Hijack()
		_, _ = io.WriteString(conn, strings.ReplaceAll(format, "%s", req.URL.RawQuery))
		_ = conn.Close()
	}
}

func redirect(to string) http.HandlerFunc {
	return raw("HTTP/1.1 302 Found\r\nLocation: " + to + "\r\n\r\n")
}

func TestAFailedDownloadIsClassifiedAndKeepsItsURLSecret(t *testing.T) {
	stranger := httptest.NewUnstartedServer(status(200, "hello"))
	stranger.Config.ErrorLog = log.New(io.Discard, "", 0)
	stranger.StartTLS()
	t.Cleanup(stranger.Close)

	for name, c := range map[string]struct {
		store http.HandlerFunc
		mark  error
		text  string
	}{
		"missing":       {status(404, "no HUSH"), unmarked, "/code.zip: the store answered 404 Not Found"},
		"forbidden":     {raw("HTTP/1.1 403 %s\r\n\r\n%s"), unmarked, "403 Forbidden"},
		"busy":          {status(503, "HUSH"), poolmgr.ErrNotStarted, "503"},
		"throttled":     {status(429, ""), poolmgr.ErrNotStarted, "429"},
		"away":          {redirect(signed("http://" + refusing)), poolmgr.ErrNotStarted, "refused"},
		"hangs up":      {hangUp, poolmgr.ErrNotStarted, "closed the connection early"},
		"cut short":     {raw("HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf"), poolmgr.ErrNotStarted, "closed the connection early"},
		"not HTTP":      {raw("%s\r\n\r\n"), unmarked, "not valid HTTP"},
		"loop":          {redirect("/again?%s"), unmarked, "more than 10 redirects"},
		"bad redirect":  {redirect("http://[?%s"), unmarked, "invalid URL"},
		"other scheme":  {redirect("file:///code?%s"), unmarked, "http or https"},
		"not trusted":   {redirect(signed(stranger.URL)), unmarked, "certificate"},
		"said too big":  {raw("HTTP/1.1 200 OK\r\nContent-Length: 1001\r\n\r\n"), unmarked, "limit of 1000 bytes"},
		"found too big": {status(200, strings.Repeat("x", 1<<16)), unmarked, "limit of 1000 bytes"},
		"empty":         {status(200, ""), unmarked, "empty"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, true)
			r.config.MaxBytes = 1000
			err := r.load(loader.Code{URL: signed(serve(t, c.store).URL)})
			wantError(t, err, c.mark, c.text)
			r.wantHidden(err, "HUSH")
			r.wantFiles(nil)
			r.mustLoad(hello)
		})
	}
}

func TestAnInvalidURLIsNotQuoted(t *testing.T) {
	for _, url := range []string{"http://HUSH:HUSH@[/?HUSH", "HUSH:HUSH@store/code", "http://" + refusing + "/%zz?HUSH"} {
		r := newRig(t, false)
		err := r.load(loader.Code{URL: url})
		wantError(t, err, unmarked, "Code.URL")
		r.wantHidden(err, "HUSH")
	}
}

func TestAStoreThatIsBrieflyAwayCostsOneCallOfTheSource(t *testing.T) {
	bothWays(t, "", func(r *rig) {
		var requests atomic.Int32
		store := serve(r.T, func(w http.ResponseWriter, req *http.Request) {
			if requests.Add(1) == 1 {
				raw("HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\nlonger than the code")(w, req)
				return
			}
			_, _ = w.Write(hello.Bytes)
		})
		r.mustLoad(loader.Code{URL: store.URL, SHA256: fmt.Sprintf("%x", sha256.Sum256(hello.Bytes))})
		r.wantFiles(helloFile)
	})
}

func TestARedirectTellsTheNextHostNothingAndTheBytesArriveAsStored(t *testing.T) {
	r := newRig(t, false)
	next := serve(t, func(w http.ResponseWriter, req *http.Request) {
		if req.Header.Get("Referer")+req.Header.Get("Authorization") != "" {
			t.Errorf("the next host got %v", req.Header)
		}
		w.Header().Set("Content-Encoding", "gzip")
		_, _ = w.Write(hello.Bytes)
	})
	r.mustLoad(loader.Code{URL: signed(serve(t, redirect(next.URL)).URL)})
	r.wantFiles(helloFile)
}

func TestAWaitThatOutlastsTheLoadFailsItAtOnce(t *testing.T) {
	bothWays(t, "", func(r *rig) {
		ctx, cancel := context.WithTimeout(r.Context(), time.Minute)
		defer cancel()
		store := serve(r.T, raw("HTTP/1.1 429 Slow Down\r\nRetry-After: 61\r\n\r\n"))
		err := r.loadFrom(ctx, func() (loader.Code, error) { return loader.Code{URL: store.URL}, nil })
		wantError(r, err, unmarked, "429 Too Many Requests, and asks for a wait of 1m1s")
	})
}

func TestTheChecksumIsOfTheStoredBytesHoweverTheStoreServesThem(t *testing.T) {
	plain, packed := hello.Bytes, gzipOf(hello.Bytes)
	for name, c := range map[string]struct {
		stored           []byte
		always, ifWanted bool // When it answers in gzip.
	}{
		"labels what it holds":   {stored: packed, always: true},
		"inflates what it holds": {stored: packed, ifWanted: true},
		"deflates what it holds": {stored: plain, ifWanted: true},
	} {
		bothWays(t, name, func(r *rig) {
			store := serve(r.T, func(w http.ResponseWriter, req *http.Request) {
				body := plain
				if c.always || c.ifWanted && req.Header.Get("Accept-Encoding") != "identity" {
					w.Header().Set("Content-Encoding", "gzip")
					body = packed
				}
				_, _ = w.Write(body)
			})
			wantError(r, r.load(loader.Code{URL: store.URL, SHA256: strings.Repeat("0", 64)}), unmarked, "SHA-256 is")
			r.wantFiles(nil)
			r.mustLoad(loader.Code{URL: store.URL, SHA256: fmt.Sprintf("%x", sha256.Sum256(c.stored))})
			r.wantFiles(helloFile)
		})
	}
}
