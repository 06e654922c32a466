package install

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"path"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"
)

// The limits on code, unless a Manifest sets others.
const (
	DefaultMaxBytes = 512 << 20
	DefaultMaxFiles = 100_000
)

// Fixed limits, which keep a Manifest small.
const (
	maxURLBytes        = 16 << 10
	maxEntryPointBytes = 1024
	maxNameBytes       = 255
	maxPathBytes       = 1024
	maxExtraFiles      = 256      // Secret and configuration files, each.
	maxExtraBytes      = 16 << 20 // Likewise.
)

// A Manifest describes one function. Its payload is the code, unless there is a URL, then the
// content of each secret file, then of each configuration file, with nothing in between.
//
// It travels as JSON between releases that may differ. A new field must be one that an older
// sidecar can safely ignore; anything else needs a new path in package sidecar.
type Manifest struct {
	URL            string `json:"url,omitempty"`
	Size           int64  `json:"size,omitempty"` // Of the code in the payload.
	SHA256         string `json:"sha256,omitempty"`
	KeepPacked     bool   `json:"keepPacked,omitempty"`
	StripTopFolder bool   `json:"stripTopFolder,omitempty"`
	FileName       string `json:"fileName,omitempty"`
	EntryPoint     string `json:"entryPoint,omitempty"`
	V1             bool   `json:"v1,omitempty"`
	MaxBytes       int64  `json:"maxBytes,omitempty"`
	MaxFiles       int    `json:"maxFiles,omitempty"`
	Secrets        []File `json:"secrets,omitempty"`
	Configs        []File `json:"configs,omitempty"`

	// TimeLeft is how long the manager will wait for the load, or zero if that is unknown.
	TimeLeft time.Duration `json:"timeLeft,omitempty"`

	// Env is secret. The first release would ignore it, so it takes a path of its own.
	Env map[string]string `json:"env,omitempty"`

	// WebSocketEvents is for the sidecar itself. One that ignores it still serves all but WebSockets.
	WebSocketEvents bool `json:"webSocketEvents,omitempty"`
}

// A File is a secret or configuration file in the payload.
type File struct {
	Path string `json:"path"`
	Size int64  `json:"size"`
}

func (m *Manifest) maxBytes() int64 { return cmp.Or(m.MaxBytes, DefaultMaxBytes) }

func (m *Manifest) tooLarge() error {
	return fmt.Errorf("the code is larger than the limit of %d bytes", m.maxBytes())
}

// Validate checks all that can be checked without the code. Its errors name the fields of
// loader.Code, which is what the user wrote.
func (m *Manifest) Validate() error {
	sum, sumErr := hex.DecodeString(m.SHA256)
	switch {
	case m.MaxBytes < 0 || m.MaxFiles < 0 || m.Size < 0:
		return errors.New("a size or a limit is negative")
	case (m.URL == "") == (m.Size == 0):
		return errors.New("exactly one of Code.Bytes and Code.URL must be set; empty code counts as not set")
	case m.Size > m.maxBytes():
		return m.tooLarge()
	case m.SHA256 != "" && (sumErr != nil || len(sum) != sha256.Size):
		return errors.New("Code.SHA256 must be 64 hexadecimal digits")
	case m.KeepPacked && m.StripTopFolder:
		return errors.New("Code.StripTopFolder cannot be used with Code.KeepPacked")
	case m.V1 && (m.FileName != "" || m.EntryPoint != ""):
		return errors.New("protocol V1 cannot carry Code.FileName or Code.EntryPoint")
	case m.V1 && len(m.Env) > 0:
		return errors.New("protocol V1 cannot carry Code.Env; use Code.Secrets, or the template's variables")
	case m.FileName != "" && (!isPlainPath(m.FileName) || strings.Contains(m.FileName, "/")):
		return fmt.Errorf("Code.FileName %.200q is not a plain name of at most %d bytes", m.FileName, maxNameBytes)
	case len(m.EntryPoint) > maxEntryPointBytes || !utf8.ValidString(m.EntryPoint):
		return fmt.Errorf("Code.EntryPoint must be UTF-8 of at most %d bytes", maxEntryPointBytes)
	}
	return cmp.Or(checkURL(m.URL), checkFiles("Code.Secrets", m.Secrets), checkFiles("Code.Configs", m.Configs), checkEnv(m.Env))
}

func checkURL(raw string) error {
	if raw == "" {
		return nil
	}
	if len(raw) > maxURLBytes {
		return fmt.Errorf("Code.URL is longer than the limit of %d bytes", maxURLBytes)
	}
	// The parser's error would quote the URL.
	u, err := url.Parse(raw)
	if err != nil || !isWeb(u) || !utf8.ValidString(raw) || strings.Contains(u.RawQuery, " ") {
		return errors.New("Code.URL is not a valid http or https URL")
	}
	return nil
}

func isWeb(u *url.URL) bool { return (u.Scheme == "http" || u.Scheme == "https") && u.Hostname() != "" }

func checkFiles(field string, files []File) error {
	if len(files) > maxExtraFiles {
		return fmt.Errorf("%s has %d files; the limit is %d", field, len(files), maxExtraFiles)
	}
	paths := make(map[string]bool, len(files))
	room := int64(maxExtraBytes)
	for _, f := range files {
		if !isPlainPath(f.Path) {
			return fmt.Errorf(`%s: %.200q is not a plain relative path such as "default/db/password"`, field, f.Path)
		}
		if f.Size < 0 || f.Size > room {
			return fmt.Errorf("%s is larger than the limit of %d bytes", field, maxExtraBytes)
		}
		room -= f.Size
		paths[f.Path] = true
	}
	for _, f := range files {
		for dir := path.Dir(f.Path); dir != "."; dir = path.Dir(dir) {
			if paths[dir] {
				return fmt.Errorf("%s: %.200q is both a file and a folder", field, dir)
			}
		}
	}
	return nil
}

func isPlainPath(p string) bool {
	for name := range strings.SplitSeq(p, "/") {
		if len(name) > maxNameBytes {
			return false
		}
	}
	return fs.ValidPath(p) && p != "." && len(p) <= maxPathBytes &&
		!strings.Contains(p, `\`) && !strings.ContainsFunc(p, unicode.IsControl)
}
