//go:build linux || darwin

package local

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"syscall"

	"github.com/poolmgr/poolmgr/backend"
)

// This file is stored format version 1, which docs/local.md describes. Later releases must read
// what this one wrote, so names and meanings here do not change.
const (
	formatDir = "v1"

	// In a scope's folder.
	lockFile      = "lock"
	tableFile     = "table" // the first release reads only the folders here, so it never sees this
	heartbeatsDir = "heartbeats"
	podsDir       = "pods"
	draftPath     = "draft" // the file or pod folder that the lock's holder is about to rename
	trashDir      = "trash"

	// In a pod's folder.
	recordFile  = "pod.json"
	workDir     = "work"
	stopPipe    = "stop"
	alivePipe   = "alive"
	processFile = "process"
	outputFile  = "output"
	loggedFile  = "logged"
	keptFile    = "kept" // the first release never reads this, and removes it with the folder

	// How a pod's failure starts if its exit status is known.
	exitedFormat = "the process exited with status %d"
)

var label = regexp.MustCompile(`^[a-z]([a-z0-9-]{0,61}[a-z0-9])?$`)

// errDamaged marks a file that does not parse. Writes are not synced, since no pod survives a
// loss of power, so that is what one can leave.
var errDamaged = errors.New("damaged file")

type scopeDir string

func (s scopeDir) path(elem ...string) string {
	return filepath.Join(string(s), filepath.Join(elem...))
}
func (s scopeDir) name() string               { return filepath.Base(string(s)) }
func (s scopeDir) pod(name string) podDir     { return podDir(s.path(podsDir, name)) }
func (s scopeDir) heartbeat(id string) string { return s.path(heartbeatsDir, id) }

type podDir string

func (p podDir) path(file string) string { return filepath.Join(string(p), file) }
func (p podDir) name() string            { return filepath.Base(string(p)) }
func (p podDir) scope() scopeDir         { return scopeDir(filepath.Dir(filepath.Dir(string(p)))) }

type storedHeartbeat struct {
	Beat    int64  `json:"beat"`
	Dead    bool   `json:"dead"`
	Details string `json:"details"`
}

func (s scopeDir) readHeartbeat(instance string) (backend.Heartbeat, error) {
	stored, err := readJSON[storedHeartbeat](s.heartbeat(instance))
	return backend.Heartbeat{Scope: s.name(), Instance: instance, Beat: stored.Beat, Dead: stored.Dead, Details: stored.Details}, err
}

type storedTable struct {
	Revision int64  `json:"revision"`
	Details  string `json:"details"`
}

// readTable takes a damaged table for none: no instance that knew it survived the loss of power.
func (s scopeDir) readTable() (backend.Table, error) {
	stored, err := readJSON[storedTable](s.path(tableFile))
	if errors.Is(err, backend.ErrNotFound) || err == nil && stored.Revision < 1 {
		return backend.Table{Scope: s.name()}, nil
	}
	return backend.Table{Scope: s.name(), Revision: stored.Revision, Details: stored.Details}, err
}

type storedRecord struct {
	Owner       string        `json:"owner"`
	State       backend.State `json:"state"`
	Environment string        `json:"environment"`
	Fingerprint string        `json:"fingerprint"`
	Function    string        `json:"function"`
	Version     string        `json:"version"`
	Details     string        `json:"details"`
}

// A storedPod holds the phase as well as the record, so that every host sees one history.
type storedPod struct {
	Record   storedRecord `json:"record"`
	Port     int          `json:"port"`
	Ready    bool         `json:"ready"`
	Failure  string       `json:"failure"`
	Deleting bool         `json:"deleting"`
}

func (sp storedPod) status(p podDir) backend.Status {
	address := net.JoinHostPort(loopback, strconv.Itoa(sp.Port))
	status := backend.Status{
		Pod:    backend.Pod{Name: p.name(), Address: address, DirectAddress: address, Dir: p.path(workDir)},
		Record: backend.Record(sp.Record),
	}
	if _, err := fmt.Sscanf(sp.Failure, exitedFormat, &status.Cause.ExitCode); err == nil {
		status.Cause.Kind = backend.Exited
	}
	switch {
	case sp.Deleting:
		status.Phase = backend.Deleting
	case sp.Failure != "":
		status.Phase, status.Reason = backend.Failed, sp.Failure
	case sp.Ready:
		status.Phase = backend.Ready
	}
	return status
}

// read takes a damaged record for that of a pod being deleted: nobody can own such a pod, and
// whoever sees it then removes it.
func (p podDir) read() (storedPod, error) {
	sp, err := readJSON[storedPod](p.path(recordFile))
	if errors.Is(err, errDamaged) {
		return storedPod{Deleting: true}, nil
	}
	return sp, err
}

func readJSON[T any](path string) (value T, err error) {
	data, err := os.ReadFile(path)
	if missing(err) {
		return value, backend.ErrNotFound
	}
	if err == nil && json.Unmarshal(data, &value) != nil {
		err = errors.Join(backend.ErrNotFound, errDamaged)
	}
	return value, err
}

func writeJSON(path string, value any) error {
	data, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return os.WriteFile(path, append(data, '\n'), 0o600)
}

// publish has build make a file or folder, which then appears at path whole. The caller holds
// the scope's lock.
func (s scopeDir) publish(path string, build func(draft string) error) error {
	draft := s.path(draftPath)
	if err := os.RemoveAll(draft); err != nil {
		return err
	}
	if err := build(draft); err != nil {
		return err
	}
	return os.Rename(draft, path)
}

// store replaces a file. The caller holds the scope's lock.
func (s scopeDir) store(path string, value any) error {
	return s.publish(path, func(draft string) error { return writeJSON(draft, value) })
}

// list returns the names in one of the scope's folders, without strays such as .DS_Store.
func (s scopeDir) list(folder string) ([]string, error) {
	entries, err := os.ReadDir(s.path(folder))
	if missing(err) {
		return nil, nil
	}
	var names []string
	for _, entry := range entries {
		if label.MatchString(entry.Name()) && entry.IsDir() == (folder != heartbeatsDir) {
			names = append(names, entry.Name())
		}
	}
	return names, err
}

func missing(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR)
}
