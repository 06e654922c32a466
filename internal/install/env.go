package install

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"
)

// The limits leave a runtime room to pass all the variables to a process that it starts.
const (
	maxVariables = 256
	maxEnvBytes  = 64 << 10 // Names and values together.
)

// variableName matches as much of a name as is valid.
var variableName = regexp.MustCompile(`^[A-Za-z_][A-Za-z0-9_]*`)

// checkEnv quotes no value, and no more of a name than is valid, since it may be NAME=value.
func checkEnv(env map[string]string) error {
	if len(env) > maxVariables {
		return fmt.Errorf("Code.Env has %d variables; the limit is %d", len(env), maxVariables)
	}
	room := maxEnvBytes
	for _, name := range slices.Sorted(maps.Keys(env)) {
		value := env[name]
		if room -= len(name) + len(value); room < 0 {
			return fmt.Errorf("Code.Env is larger than the limit of %d bytes", maxEnvBytes)
		}
		if valid := variableName.FindString(name); valid != name || name == "" {
			return fmt.Errorf("Code.Env has a name that goes wrong after %.200q; use letters, digits and underscores, and no digit first", valid)
		}
		if strings.ContainsRune(value, 0) || !utf8.ValidString(value) {
			return fmt.Errorf("Code.Env: the value of %.200s must be UTF-8 with no NUL; put other data in Code.Secrets", name)
		}
	}
	return nil
}
