package loader

import (
	"bytes"
	"encoding/base64"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"html"
	"maps"
	"net/url"
	"slices"
	"strings"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"

	"github.com/poolmgr/poolmgr/internal/specialize"
)

const (
	// A runtime may quote only part of a file, so any run of this many bytes counts as an echo.
	echoBytes = 8
	// So does a whole word of this many, such as a short password from a file of settings.
	echoWordBytes = 4
	// A file's spellings are made a piece at a time, so that a large one needs little memory.
	pieceBytes = 48 << 10
	// Searching more than this would hold up the error for seconds, so the message is dropped.
	maxSearchBytes = 2 << 20
)

const tooLarge = "[redacted whole, since the secret and configuration files are too large to search]"

// redact returns a runtime's message as one printable line, without what it repeats of the code's
// files and variables.
func redact(output []byte, code Code) string {
	m := newMask(output)
	if !m.hideCode(code) {
		return tooLarge
	}
	end, suffix := len(output), ""
	if end >= specialize.MaxOutput {
		// The cut may have left too little of a secret to recognize.
		end, suffix = end-echoBytes, "..."
	}
	words := strings.FieldsFunc(m.show(0, end), func(r rune) bool { return r == ' ' || !unicode.IsPrint(r) })
	return strings.Join(words, " ") + suffix
}

// redactLines is redact for the end of a pod's output. It keeps line breaks and indentation.
func redactLines(output []byte, code Code) string {
	m := newMask(output)
	if !m.hideCode(code) {
		return tooLarge
	}
	start, prefix := 0, ""
	if len(output) > specialize.MaxOutput-utf8.UTFMax { // A cut may have been moved to a character's start.
		start, prefix = echoBytes, "..."
	}
	for i, b := range output {
		m.hidden[i] = m.hidden[i] && b != '\n'
	}
	return prefix + strings.Map(func(r rune) rune {
		if r == '\n' || r == '\t' || unicode.IsPrint(r) {
			return r
		}
		return ' '
	}, strings.ReplaceAll(m.show(start, len(output)), "\r\n", "\n"))
}

// A mask notes which bytes of a message to hide.
type mask struct {
	message []byte
	hidden  []bool
	// Where in the message each run of echoBytes starts, and each word.
	runs, words map[string][]int
}

func newMask(message []byte) *mask {
	m := &mask{message, make([]bool, len(message)), map[string][]int{}, map[string][]int{}}
	for i := 0; i+echoBytes <= len(message); i++ {
		run := string(message[i : i+echoBytes])
		m.runs[run] = append(m.runs[run], i)
	}
	at := 0
	for word := range bytes.FieldsFuncSeq(message, isSeparator) {
		at += bytes.Index(message[at:], word)
		if len(word) >= echoWordBytes {
			m.words[string(word)] = append(m.words[string(word)], at)
		}
		at += len(word)
	}
	return m
}

func isSeparator(r rune) bool { return !unicode.IsLetter(r) && !unicode.IsDigit(r) }

// show returns a part of the message as UTF-8, with a mark for each stretch that is hidden.
func (m *mask) show(start, end int) string {
	var text strings.Builder
	for i := start; i < end; i++ {
		if !m.hidden[i] {
			text.WriteByte(m.message[i])
		} else if i == start || !m.hidden[i-1] {
			text.WriteString("[redacted]")
		}
	}
	return strings.ToValidUTF8(text.String(), "?")
}

// hideCode reports false if there is too much to search.
func (m *mask) hideCode(code Code) bool {
	secrets := slices.AppendSeq(slices.Collect(maps.Values(code.Secrets)), maps.Values(code.Configs))
	for _, value := range code.Env {
		secrets = append(secrets, []byte(value))
	}
	room := maxSearchBytes
	for _, content := range secrets {
		if room -= len(content); room < 0 {
			return false
		}
		m.hideFile(content)
	}
	return true
}

func (m *mask) hideFile(content []byte) {
	for word := range bytes.FieldsFuncSeq(content, isSeparator) {
		m.hideAll(m.words, word)
	}
	for start := 0; start < len(content); start += pieceBytes {
		m.hideSpellings(content[start:min(start+pieceBytes+2*echoBytes, len(content))])
	}
	if trimmed := bytes.TrimSpace(content); len(trimmed) < len(content) && len(trimmed) < pieceBytes {
		m.hideSpellings(trimmed)
	}
}

func (m *mask) hideSpellings(secret []byte) {
	for _, spelling := range spellings(secret) {
		s := []byte(spelling)
		for i := 0; i+echoBytes <= len(s); i++ {
			m.hideAll(m.runs, s[i:i+echoBytes])
		}
		for at := 0; len(s) < echoBytes && at < len(m.message); at++ {
			if bytes.HasPrefix(m.message[at:], s) {
				m.hide(at, len(s))
			}
		}
	}
}

func (m *mask) hideAll(index map[string][]int, text []byte) {
	if places, ok := index[string(text)]; ok {
		for _, at := range places {
			m.hide(at, len(text))
		}
		delete(index, string(text)) // A repetitive secret would otherwise cost the product of both lengths.
	}
}

func (m *mask) hide(at, n int) {
	for i := range n {
		m.hidden[at+i] = true
	}
}

// spellings returns the ways in which runtimes commonly print a value.
func spellings(secret []byte) []string {
	text := string(secret)
	asJSON, _ := json.Marshal(text) // Strings always encode.
	all := []string{
		text,
		string(asJSON[1 : len(asJSON)-1]),
		asciiJSON(text),
		pythonBytes(secret),
		html.EscapeString(text),
		url.QueryEscape(text),
		url.PathEscape(text),
		hex.EncodeToString(secret),
		fmt.Sprintf("% x", secret), // A Buffer in Node.
	}
	// Within a longer text, as after a user's name, a secret starts at any of base64's three steps.
	for skip := 0; skip == 0 || skip < 3 && len(secret) >= echoBytes; skip++ {
		all = append(all, base64.RawStdEncoding.EncodeToString(secret[skip:]), base64.RawURLEncoding.EncodeToString(secret[skip:]))
	}
	return all
}

func asciiJSON(text string) string {
	var out []byte
	for _, unit := range utf16.Encode([]rune(text)) {
		if i := strings.IndexRune("\"\\\t\n\r", rune(unit)); i >= 0 {
			out = append(out, '\\', `"\tnr`[i])
		} else if unit < ' ' || unit > unicode.MaxASCII {
			out = hex.AppendEncode(append(out, `\u`...), []byte{byte(unit >> 8), byte(unit)})
		} else {
			out = append(out, byte(unit))
		}
	}
	return string(out)
}

func pythonBytes(secret []byte) string {
	var out []byte
	for _, b := range secret {
		if i := strings.IndexByte("\\\t\n\r", b); i >= 0 {
			out = append(out, '\\', `\tnr`[i])
		} else if b < ' ' || b > '~' {
			out = hex.AppendEncode(append(out, `\x`...), []byte{b})
		} else {
			out = append(out, b)
		}
	}
	return string(out)
}
