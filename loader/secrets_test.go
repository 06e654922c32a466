package loader_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/loader"
)

func TestARuntimesEchoOfASecretIsTakenOut(t *testing.T) {
	long := strings.Repeat("-", 2040)
	for name, c := range map[string]struct{ secret, echo, want string }{
		"whole":            {"hunter2hunter2", "bad key hunter2hunter2 at line 3", "bad key [redacted] at line 3"},
		"short":            {"p!n\n", "bad key <p!n>", "bad key <[redacted]>"},
		"one line of many": {"AAAA+BBBB\nCCCC/DDDD\n", "near CCCC/DDDD!", "near [redacted]!"},
		"its start":        {"sk-live-0123456789", `"sk-live-01"... is not JSON`, `"[redacted]"... is not JSON`},
		"a field":          {`{"pin":"4711"}`, "wrong: 4711", "wrong: [redacted]"},
		"JSON":             {`a"b\c`, `{"message":"a\"b\\c"}`, `{"message":"[redacted]"}`},
		"ASCII JSON":       {"密码🔑", `{"message":"\u5bc6\u7801\ud83d\udd11"}`, `{"message":"[redacted]"}`},
		"Python bytes":     {"\x00\xff\n\x80", `b'\x00\xff\n\x80'`, "b'[redacted]'"},
		"HTML":             {"a<b>&c", "<p>a&lt;b&gt;&amp;c</p>", "<p>[redacted]</p>"},
		"URL":              {"p@s/s w", "db://u:p%40s%2Fs+w@h", "db://u:[redacted]@h"},
		"base64":           {"hunter2hu", "got aHVudGVyMmh1.", "got [redacted]."},
		"basic auth":       {"hunter2hunter2", "Basic dXNlcjpodW50ZXIyaHVudGVyMg==", "Basic dXNlcjp[redacted]=="},
		"hexadecimal":      {"hunter2", "<Buffer 68 75 6e 74 65 72 32>", "<Buffer [redacted]>"},
		"at the cut":       {"hunter2hunter2", long + "x hunter2hunter2", long + "..."},
		"deep in a file":   {strings.Repeat(".", 48<<10-4) + "a-b-c-d-e", "got a-b-c-d-e", "got [redacted]"},
		"huge file":        {strings.Repeat("x", 3<<20), "xxxx", "[redacted whole, since the secret and configuration files are too large to search]"},
		"no echo":          {"hunter2", "SyntaxError: line 3", "SyntaxError: line 3"},
		"empty":            {"", "SyntaxError: line 3", "SyntaxError: line 3"},
	} {
		bothWays(t, name, func(r *rig) {
			r.answer = status(500, c.echo)
			code, files := hello, map[string][]byte{"key": []byte(c.secret)}
			if r.sidecar != nil {
				code.Secrets = files
			} else {
				code.Configs = files
			}
			err := r.load(code)
			if want := "loader: the runtime answered 500: " + c.want; err == nil || err.Error() != want {
				r.Errorf("got  %v\nwant %s", err, want)
			}
			if c.echo != c.want {
				r.wantHidden(err, c.echo)
			}
		})
	}
}

func TestSecretsAreInAFolderThatOnlyTheHostsUserCanEnter(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("needs modes")
	}
	r := newRig(t, false)
	r.mustLoad(loader.Code{Bytes: hello.Bytes, Secrets: map[string][]byte{"key": nil}})
	if info, err := os.Stat(filepath.Join(r.dir, "secrets")); err != nil || info.Mode().Perm() != 0o700 {
		t.Errorf("got %v and %v, want mode 700", info, err)
	}
}

func TestAnAnswerThatIsNotHTTPIsNotQuoted(t *testing.T) {
	bothWays(t, "", func(r *rig) {
		r.answer = raw("hunter2\r\n\r\n")
		err := r.load(hello)
		wantError(r, err, poolmgr.ErrBadPod, "not HTTP")
		r.wantHidden(err, "hunter2")
	})
}

func TestCodePrintsOnlyASummary(t *testing.T) {
	files := map[string][]byte{"key": []byte("HUSH")}
	code := loader.Code{URL: signed("https://store"), Secrets: files, Configs: files}
	const summary = "code(https://store/code.zip, 1 secret files, 1 configuration files)"
	for _, value := range []any{code, &code, []loader.Code{code}, struct{ Code loader.Code }{code}} {
		var text, asJSON bytes.Buffer
		slog.New(slog.NewTextHandler(&text, nil)).Info("", "code", value)
		slog.New(slog.NewJSONHandler(&asJSON, nil)).Info("", "code", value)
		encoded, _ := json.Marshal(value)
		printed := []string{text.String(), asJSON.String(), string(encoded)}
		for _, verb := range []string{"%v", "%+v", "%#v", "%s", "%q", "%x", "%d"} {
			printed = append(printed, fmt.Sprintf(verb, value))
		}
		for _, got := range printed {
			if !strings.Contains(got, summary) || strings.Contains(got, "HUSH") {
				t.Errorf("%T prints as %s", value, got)
			}
		}
	}
}

func TestAPodsLastLinesLoseTheirSecretsAndKeepTheirShape(t *testing.T) {
	s, _ := loader.New(loader.Config{Source: func(_ context.Context, fn poolmgr.Function) (loader.Code, error) {
		code := loader.Code{
			Secrets: map[string][]byte{"key": []byte("AAAA+BBBB\nCCCC/DDDD\n")},
			Configs: map[string][]byte{"settings": []byte(`{"pin":"4711"}`)},
			Env:     map[string]string{"KEY": "swordfish"},
		}
		switch fn.Name {
		case "huge":
			code.Secrets["more"] = make([]byte, 3<<20)
		case "gone":
			return code, errors.New("get https://store/f?HUSH: gone")
		}
		return code, nil
	}})
	rest := strings.Repeat("-", 2040)
	for _, c := range []struct{ function, output, want, err string }{
		{output: "Traceback:\r\n  pin 4711\n\tkey c3dvcmRmaXNo\n", want: "Traceback:\n  pin [redacted]\n\tkey [redacted]\n"},
		{output: "AAAA+BBBB\nCCCC/DDDD\nnext", want: "[redacted]\n[redacted]\nnext"},
		{output: "\x1b[2J\xff", want: " [2J?"},
		{output: "ordfish " + rest, want: "..." + rest},
		{},
		{function: "huge", output: "x", want: "[redacted whole, since the secret and configuration files are too large to search]"},
		{function: "gone", output: "swordfish", err: "loader: Source: get https://store/f gone"},
	} {
		got, err := s.(poolmgr.Redactor).Redact(t.Context(), poolmgr.Function{Name: c.function}, c.output)
		if got != c.want || (err != nil || c.err != "") && fmt.Sprint(err) != c.err {
			t.Errorf("%.40q became %q and %v, want %q and %q", c.output, got, err, c.want, c.err)
		}
	}
}
