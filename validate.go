package poolmgr

import (
	"cmp"
	"fmt"
	"reflect"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/poolmgr/poolmgr/internal/format"
)

const maxNameBytes = 1024

var errNilContext = invalid("the context", "is nil")

func invalid(field, problem string, args ...any) error {
	return fmt.Errorf("%w: %s %s", ErrInvalid, field, fmt.Sprintf(problem, args...))
}

func checkName(field, name string) error {
	if name == "" {
		return invalid(field, "is required")
	}
	return checkText(field, name)
}

func checkText(field, text string) error {
	switch {
	case len(text) > maxNameBytes:
		return invalid(field, "has %d bytes; the limit is %d", len(text), maxNameBytes)
	case !utf8.ValidString(text):
		return invalid(field, "is not valid UTF-8")
	case strings.ContainsFunc(text, unicode.IsControl):
		return invalid(field, "contains a control character")
	}
	return nil
}

func notNegative[T int | time.Duration](field string, value T) error {
	if value < 0 {
		return invalid(field, "is %v; it cannot be negative", value)
	}
	return nil
}

func setDefault[T int | time.Duration](field string, value *T, otherwise T) error {
	*value = cmp.Or(*value, otherwise)
	return notNegative(field, *value)
}

func setDuration(field string, value *time.Duration, otherwise time.Duration) error {
	*value = min(*value, format.Longest)
	return setDefault(field, value, otherwise)
}

// isNil also sees a nil pointer or function inside an interface.
func isNil(value any) bool {
	v := reflect.ValueOf(value)
	return value == nil || ((v.Kind() == reflect.Pointer || v.Kind() == reflect.Func) && v.IsNil())
}
