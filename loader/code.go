package loader

import (
	"fmt"
	"io"
	"log/slog"
	"maps"
	"slices"

	"github.com/poolmgr/poolmgr/internal/install"
)

// A Protocol is a way to tell a runtime to load code.
type Protocol int

// The protocols.
const (
	// V2, the default, posts the code's path and an entry point to /v2/specialize.
	V2 Protocol = iota
	// V1 posts nothing to /specialize. The runtime looks for the code at /userfunc/user.
	V1
)

// String returns "v1" or "v2".
func (p Protocol) String() string {
	switch p {
	case V1:
		return "v1"
	case V2:
		return "v2"
	}
	return fmt.Sprintf("Protocol(%d)", int(p))
}

func (p Protocol) validate(field string) error {
	if p != V1 && p != V2 {
		return fmt.Errorf("%s is %v; use the constant V1 or V2", field, p)
	}
	return nil
}

// Code is one version of a function. The loader does not change it, or keep it after the cold
// start. Printing, logging or marshalling it gives only a summary that holds nothing secret.
type Code struct {
	// Bytes is the code: a zip, tar or tar.gz, told by its content, or else a single file. Any other
	// gzip is inflated first. Exactly one of Bytes and URL must be set.
	Bytes []byte
	// URL is an http or https address from which the pod downloads the same. Its user and query
	// may be secret, and never show in an error or a log.
	URL string
	// SHA256 is the hash of those bytes, in hexadecimal. Empty means that it is not checked.
	SHA256 string

	// KeepPacked leaves an archive or a gzip as it is, as a JAR needs.
	KeepPacked bool
	// StripTopFolder drops an archive's outermost folder if everything is inside that one, and
	// otherwise does nothing.
	StripTopFolder bool
	// FileName is a single file's name on disk, for runtimes that go by its extension. The
	// default is "deployarchive", which is always the name of an unpacked archive's folder.
	FileName string

	// EntryPoint tells the runtime what to call, in its own notation, such as "main.handler".
	// Empty means the runtime's default.
	EntryPoint string
	// Protocol is what the runtime speaks. The default is V2. V1 allows no FileName, EntryPoint or Env.
	Protocol Protocol

	// Secrets and Configs are files to write under /secrets and /configs before the code loads,
	// or under those names in a pod's own folder. A key is a relative path with slashes; functions
	// written for Fission expect "NAMESPACE/NAME/KEY". Each map holds at most 256 files and 16 MiB.
	// Their content is taken out of a runtime's error messages.
	Secrets, Configs map[string][]byte
	// Env holds environment variables, which the runtime sets before the code loads. The values are
	// as secret as Secrets are. Names are letters, digits and underscores, with no digit first, and
	// values are UTF-8 with no NUL: at most 256 variables and 64 KiB. If the runtime or the sidecar
	// does not know this field, as Fission's images do not, the load fails and says so.
	Env map[string]string

	// WebSocketEvents has the sidecar listen on the pod's 127.0.0.1:8000, for the calls that Fission's
	// images make there when a WebSocket opens. Without it, the port is the function's to use. It has
	// no effect in a pod with no sidecar, or with one from before this field.
	WebSocketEvents bool
}

// String says where the code comes from and how many files and variables go with it.
func (c Code) String() string {
	from := fmt.Sprintf("%d bytes", len(c.Bytes))
	if c.URL != "" {
		from = install.PublicURL(c.URL)
	}
	var env string
	if len(c.Env) > 0 {
		env = fmt.Sprintf(", %d variables", len(c.Env))
	}
	return fmt.Sprintf("code(%s, %d secret files, %d configuration files%s)", from, len(c.Secrets), len(c.Configs), env)
}

// Format prints String, whatever the verb.
func (c Code) Format(f fmt.State, _ rune) { _, _ = io.WriteString(f, c.String()) }

// LogValue logs String.
func (c Code) LogValue() slog.Value { return slog.StringValue(c.String()) }

// MarshalText returns String, so that encoding a value that holds a Code reveals nothing.
func (c Code) MarshalText() ([]byte, error) { return []byte(c.String()), nil }

// pack returns the code's manifest and payload, which shares the code's memory.
func (c Code) pack(cfg Config) (*install.Manifest, [][]byte, error) {
	if err := c.Protocol.validate("Code.Protocol"); err != nil {
		return nil, nil, err
	}
	payload := [][]byte{c.Bytes}
	list := func(files map[string][]byte) (listed []install.File) {
		for _, path := range slices.Sorted(maps.Keys(files)) {
			listed = append(listed, install.File{Path: path, Size: int64(len(files[path]))})
			payload = append(payload, files[path])
		}
		return listed
	}
	m := &install.Manifest{
		URL: c.URL, Size: int64(len(c.Bytes)), SHA256: c.SHA256,
		KeepPacked: c.KeepPacked, StripTopFolder: c.StripTopFolder, FileName: c.FileName,
		EntryPoint: c.EntryPoint, V1: c.Protocol == V1, WebSocketEvents: c.WebSocketEvents,
		MaxBytes: cfg.MaxBytes, MaxFiles: cfg.MaxFiles,
		Secrets: list(c.Secrets), Configs: list(c.Configs), Env: c.Env,
	}
	return m, payload, m.Validate()
}
