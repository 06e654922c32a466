package proxy

import (
	"fmt"
	"net/url"
	"strings"
)

// sentPath returns the path with the escapes that it came with. EscapedPath forgets them all, and so
// turns %2F into a slash, if the path has one character that should have been escaped, such as "|".
func sentPath(u *url.URL) string {
	if path, err := url.PathUnescape(u.RawPath); u.RawPath == "" || err != nil || path != u.Path {
		return u.EscapedPath()
	}
	var sent []byte
	for _, b := range []byte(u.RawPath) {
		if unusual(rune(b)) && strings.IndexByte("/%._~!$&'()*+,;=:@[]", b) < 0 {
			sent = fmt.Appendf(sent, "%%%02X", b)
		} else {
			sent = append(sent, b)
		}
	}
	return string(sent)
}

// stripPrefix applies Target.StripPrefix.
func stripPrefix(u *url.URL, prefix string) error {
	if prefix = strings.TrimSuffix(prefix, "/"); prefix == "" {
		return nil
	}
	if prefix[0] != '/' {
		return fmt.Errorf("%w: Target.StripPrefix is %.256q, which does not start with a slash", errHost, prefix)
	}
	if path, found := strings.CutPrefix(u.Path, prefix); found {
		rest := sentPath(u)
		for range len(prefix) {
			if rest[0] == '%' {
				rest = rest[2:]
			}
			rest = rest[1:]
		}
		if rest == "" || rest[0] == '/' {
			u.Path, u.RawPath = path, rest
			if rest == "" {
				u.Path = "/"
			}
			return nil
		}
	}
	return fmt.Errorf("proxy: %w: the path does not start with the segments of Target.StripPrefix, %.256q", ErrNotFound, prefix)
}
