package proxy

import (
	"net/http"
	"strings"
)

// dropHopByHop removes the headers that are about one connection, or meant for a proxy.
func dropHopByHop(h http.Header) {
	for _, value := range h["Connection"] {
		for name := range strings.SplitSeq(value, ",") {
			h.Del(strings.TrimSpace(name))
		}
	}
	for _, name := range [...]string{
		"Connection", "Keep-Alive", "Te", "Trailer", "Transfer-Encoding", "Upgrade",
		"Proxy-Authenticate", "Proxy-Authorization", "Proxy-Connection",
	} {
		delete(h, name)
	}
}

// hasToken reports whether a header's lists have a word in them.
func hasToken(values []string, token string) bool {
	for _, value := range values {
		for word := range strings.SplitSeq(value, ",") {
			if strings.EqualFold(strings.TrimSpace(word), token) {
				return true
			}
		}
	}
	return false
}

// mediaType returns the Content-Type in lower case, without its parameters.
func mediaType(h http.Header) string {
	name, _, _ := strings.Cut(h.Get("Content-Type"), ";")
	return strings.ToLower(strings.TrimSpace(name))
}

// addHeaders may share the values of from.
func addHeaders(to, from http.Header) {
	for name, values := range from {
		if had := to[name]; had != nil {
			values = append(had[:len(had):len(had)], values...)
		}
		to[name] = values
	}
}
