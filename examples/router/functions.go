package main

import (
	"context"
	"crypto/sha256"
	"fmt"
	"io/fs"
	"log/slog"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/loader"
	"github.com/poolmgr/poolmgr/proxy"
)

// extensions says which files each environment runs.
var extensions = map[string][]string{"shell": {".sh"}, "python": {".py"}, "node": {".js", ".mjs", ".cjs"}}

// A folder holds one function in each file.
type folder struct {
	dir          string
	environments []poolmgr.Environment // of two files with one name, the first environment's wins
	timeout      time.Duration
	files        sync.Map // path to *file
}

// A file is one version of a function.
type file struct {
	info    fs.FileInfo
	code    []byte
	version string
}

func newFolder(dir string, environments []poolmgr.Environment, timeout time.Duration) *folder {
	return &folder{dir: dir, environments: environments, timeout: timeout}
}

// route sends /NAME/REST to the function NAME, as /REST.
func (f *folder) route(r *http.Request) (proxy.Target, error) {
	escapedName, _, _ := strings.Cut(strings.TrimPrefix(r.URL.EscapedPath(), "/"), "/")
	name, _ := url.PathUnescape(escapedName) // EscapedPath is always well escaped
	fn, err := f.find(name)
	return proxy.Target{Function: fn, Timeout: f.timeout, StripPrefix: "/" + name}, err
}

// source gives the loader the very bytes that were hashed, even if the file has changed since.
func source(_ context.Context, fn poolmgr.Function) (loader.Code, error) {
	file, ok := fn.Spec.(*file)
	if !ok {
		return loader.Code{}, fmt.Errorf("no request has brought the code of %s yet", fn.Name)
	}
	if len(file.code) == 0 {
		return loader.Code{}, fmt.Errorf("the file of %s is empty", fn.Name)
	}
	return loader.Code{Bytes: file.code}, nil
}

// find returns the current version of a function. The pod of an earlier one idles out.
func (f *folder) find(name string) (poolmgr.Function, error) {
	if name == "" || name[0] == '.' || strings.ContainsAny(name, `/\`) {
		return poolmgr.Function{}, proxy.ErrNotFound
	}
	for _, env := range f.environments {
		for _, ext := range extensions[env.Name] {
			path := filepath.Join(f.dir, name+ext)
			info, err := os.Stat(path) // follows links, which is what the files of a ConfigMap are
			if err != nil || !info.Mode().IsRegular() {
				f.files.Delete(path)
				continue
			}
			file, err := f.read(path, info)
			if err != nil {
				return poolmgr.Function{}, err
			}
			return poolmgr.Function{Name: name, Version: file.version, Environment: env.Name, Spec: file}, nil
		}
	}
	return poolmgr.Function{}, proxy.ErrNotFound
}

func (f *folder) read(path string, info fs.FileInfo) (*file, error) {
	if cached, ok := f.files.Load(path); ok {
		if old := cached.(*file); os.SameFile(old.info, info) && old.info.Size() == info.Size() && old.info.ModTime().Equal(info.ModTime()) {
			return old, nil
		}
	}
	// A file's time is coarse, so a fresh file could change again and look the same.
	settled := time.Since(info.ModTime()) > 2*time.Second
	code, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	current := &file{info: info, code: code, version: fmt.Sprintf("%.8x", sha256.Sum256(code))}
	if settled {
		f.files.Store(path, current)
	}
	return current, nil
}

// list returns the functions' names as they appear in a URL, and logs the files that are not served.
func (f *folder) list(log *slog.Logger) ([]string, error) {
	entries, err := os.ReadDir(f.dir)
	var names []string
	for _, entry := range entries {
		if entry.IsDir() || entry.Name()[0] == '.' {
			continue
		}
		ext := filepath.Ext(entry.Name())
		switch fn, err := f.find(strings.TrimSuffix(entry.Name(), ext)); {
		case err == proxy.ErrNotFound:
			log.Warn("not served: a function is a .sh file, a .py file if there is a Python, or a .js, .mjs or .cjs file if there is a recent Node", "file", entry.Name())
		case err != nil:
			log.Warn("not served", "file", entry.Name(), "error", err)
		case fn.Spec.(*file).info.Name() != entry.Name():
			log.Warn("not served: another file has its name", "file", entry.Name())
		default:
			names = append(names, url.PathEscape(fn.Name))
		}
	}
	return names, err
}
