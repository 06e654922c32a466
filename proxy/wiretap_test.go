package proxy

import (
	"fmt"
	"net"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
)

// A wiretap is one end of a connection. It tells what it has received without the help of package
// http, whose parser would hide some differences.
type wiretap struct {
	conn     net.Conn
	bodiless bool // it has sent a HEAD

	mu       sync.Mutex // guards the rest
	received []byte
	closed   bool
}

func tap(conn net.Conn, bodiless bool) *wiretap {
	w := &wiretap{conn: conn, bodiless: bodiless}
	go func() {
		for buf, closed := make([]byte, 64<<10), false; !closed; {
			n, err := conn.Read(buf)
			closed = err != nil
			w.mu.Lock()
			w.received, w.closed = append(w.received, buf[:n]...), closed
			w.mu.Unlock()
		}
	}()
	return w
}

func (w *wiretap) state() (received string, closed bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return string(w.received), w.closed
}

// view describes the messages so far, apart from their framing and the order and case of names.
func (w *wiretap) view() (view string) {
	rest, closed := w.state()
	for {
		head, body, whole := strings.Cut(rest, "\r\n\r\n")
		if !whole {
			return view
		}
		first, fields, _ := strings.Cut(head, "\r\n")
		text, h := describeFields(fields)
		view += first + "\n" + text
		status := 0
		if strings.HasPrefix(first, "HTTP/") {
			status, _ = strconv.Atoi(first[9:12])
		}
		length, err := strconv.Atoi(h.Get("Content-Length"))
		switch {
		case status/100 == 1 && status != http.StatusSwitchingProtocols:
			rest = body
			continue
		case status != 0 && w.bodiless, status == http.StatusNoContent, status == http.StatusNotModified:
		case h.Get("Transfer-Encoding") != "":
			body, whole = dechunk(body)
		case err == nil:
			whole = len(body) >= length
		case status != 0:
			whole = closed
		}
		switch view += "\n" + body; {
		case whole:
			return view + " (end)"
		case closed:
			return view + " (cut)"
		}
		return view
	}
}

// describeFields leaves out what the docs say of every message: the headers of the connection,
// X-Forwarded-*, and a Date of today.
func describeFields(fields string) (text string, h http.Header) {
	h = http.Header{}
	var shown []string
	for line := range strings.Lines(fields) {
		name, value, _ := strings.Cut(line, ":")
		name, value = http.CanonicalHeaderKey(name), strings.TrimSpace(value)
		h.Add(name, value)
		if name != "Connection" && name != "Transfer-Encoding" && !strings.HasPrefix(name, "X-Forwarded-") &&
			(name != "Date" || value == longAgo) {
			shown = append(shown, name)
		}
	}
	slices.Sort(shown)
	for _, name := range slices.Compact(shown) {
		text += fmt.Sprintf("%s: %s\n", name, strings.Join(h[name], " | "))
	}
	return text, h
}

const longAgo = "Mon, 01 Jan 2001 00:00:00 GMT"

func dechunk(rest string) (body string, whole bool) {
	var data strings.Builder
	for {
		line, after, found := strings.Cut(rest, "\r\n")
		digits, _, _ := strings.Cut(line, ";")
		size, _ := strconv.ParseInt(digits, 16, 0)
		if !found {
			return data.String(), false
		}
		if size == 0 {
			fields, _, whole := strings.Cut("\r\n"+after, "\r\n\r\n")
			if whole {
				trailers, _ := describeFields(strings.TrimSpace(fields))
				data.WriteString(trailers)
			}
			return data.String(), whole
		}
		data.WriteString(after[:min(int(size), len(after))])
		rest = after[min(int(size)+2, len(after)):]
	}
}
