package poolmgr

import (
	"maps"
	"regexp"
	"slices"
	"strings"
)

// Labels are put on a function's pods, for a NetworkPolicy or a person to select them by. They are
// written as kubectl takes them, as in "egress=none,example.com/plan=free", in at most 1024 bytes.
// Keys and values follow the rules of Kubernetes on every backend, and keys under poolmgr.dev/ are
// the library's own. If any part comes from a user, use [NewLabels].
type Labels string

// NewLabels returns the Labels for a map. Its error wraps [ErrInvalid].
func NewLabels(labels map[string]string) (Labels, error) {
	var pairs []string
	for _, key := range slices.Sorted(maps.Keys(labels)) {
		if err := checkLabel(key, labels[key]); err != nil {
			return "", err
		}
		pairs = append(pairs, key+"="+labels[key])
	}
	l := Labels(strings.Join(pairs, ","))
	_, err := l.parse()
	return l, err
}

const (
	labelName = `[A-Za-z0-9]([-_.A-Za-z0-9]{0,61}[A-Za-z0-9])?`
	dnsLabel  = `[a-z0-9]([-a-z0-9]*[a-z0-9])?`
)

var (
	labelKey   = regexp.MustCompile(`^(` + dnsLabel + `(\.` + dnsLabel + `)*/)?` + labelName + `$`)
	labelValue = regexp.MustCompile(`^(` + labelName + `)?$`)
)

func checkLabel(key, value string) error {
	switch {
	case strings.HasPrefix(key, "poolmgr.dev/"):
		return invalid("Function.Labels", "has the key %.100q, but those under poolmgr.dev/ are the library's own", key)
	case len(key) > maxNameBytes || strings.Index(key, "/") > 253 || !labelKey.MatchString(key):
		return invalid("Function.Labels", "has the key %.100q; use at most 63 letters, digits and -_. from a letter or digit to another, after an optional domain and slash", key)
	case !labelValue.MatchString(value):
		return invalid("Function.Labels", "has the value %.100q for %.100q; use at most 63 letters, digits and -_. from a letter or digit to another", value, key)
	}
	return nil
}

// parse returns nil if there are none.
func (l Labels) parse() (map[string]string, error) {
	if err := checkText("Function.Labels", string(l)); err != nil || l == "" {
		return nil, err
	}
	labels := map[string]string{}
	for pair := range strings.SplitSeq(string(l), ",") {
		key, value, ok := strings.Cut(pair, "=")
		if _, twice := labels[key]; twice || !ok {
			return nil, invalid("Function.Labels", "has %.100q; write each key once, as key=value", pair)
		}
		if err := checkLabel(key, value); err != nil {
			return nil, err
		}
		labels[key] = value
	}
	return labels, nil
}
