package main

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"regexp"
	"sync/atomic"
	"time"

	"github.com/poolmgr/poolmgr"
)

// tenants is the latest sound content of the file of keys.
type tenants struct{ latest atomic.Pointer[directory] }

type directory struct {
	owners map[[sha256.Size]byte]string // by the hash of a key
	quotas map[string]poolmgr.Quota
}

// watchTenants reads the file now, and every second until ctx ends.
func watchTenants(ctx context.Context, path string) (*tenants, error) {
	t := new(tenants)
	if err := t.read(path); err != nil {
		return nil, err
	}
	go func() {
		var last error
		for ticks := time.Tick(time.Second); ; {
			select {
			case <-ctx.Done():
				return
			case <-ticks:
			}
			err := t.read(path)
			if err != nil && (last == nil || err.Error() != last.Error()) {
				slog.Error("the keys and quotas stay as they were", "file", path, "err", err)
			}
			last = err
		}
	}()
	return t, nil
}

// tenantName is what a pod's label can show unchanged. An empty name would mean no tenant.
var tenantName = regexp.MustCompile(`^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$`)

func (t *tenants) read(path string) error {
	text, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	var file map[string]struct {
		KeySHA256               []string
		MaxSessions, MaxWaiting int
		Wait                    bool
	}
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(&file); err != nil {
		return err
	}
	if decoder.More() {
		return errors.New("there is more than one JSON object")
	}
	d := &directory{owners: map[[sha256.Size]byte]string{}, quotas: map[string]poolmgr.Quota{}}
	for name, tenant := range file {
		if !tenantName.MatchString(name) {
			return fmt.Errorf("tenant %q: a name is up to 63 lower-case letters, digits and inner hyphens", name)
		}
		// A session never makes room, so a tenant with no limit could keep every pod.
		if tenant.MaxSessions < 1 || tenant.MaxWaiting < 0 {
			return fmt.Errorf("tenant %q: maxSessions must be at least 1, and maxWaiting at least 0", name)
		}
		d.quotas[name] = poolmgr.Quota{MaxPods: tenant.MaxSessions, MaxWaiters: tenant.MaxWaiting, FailFast: !tenant.Wait}
		for _, digits := range tenant.KeySHA256 {
			hash, err := hex.DecodeString(digits)
			if err != nil || len(hash) != sha256.Size { // it is not quoted, since it may be a key
				return fmt.Errorf("tenant %q: each keySHA256 must be 64 hexadecimal digits", name)
			}
			if other, taken := d.owners[[sha256.Size]byte(hash)]; taken {
				return fmt.Errorf("a key is listed twice, for tenants %q and %q", min(name, other), max(name, other))
			}
			d.owners[[sha256.Size]byte(hash)] = name
		}
	}
	t.latest.Store(d)
	return nil
}

// owner returns a key's tenant. It compares hashes, so its timing says nothing about any key.
func (t *tenants) owner(key string) (tenant string, ok bool) {
	tenant, ok = t.latest.Load().owners[sha256.Sum256([]byte(key))]
	return tenant, ok && key != ""
}

func (t *tenants) quota(_ context.Context, tenant string) (poolmgr.Quota, error) {
	quota, ok := t.latest.Load().quotas[tenant]
	if !ok { // another replica's file may be newer, and the zero Quota would limit nothing
		return quota, errors.New("it is not in the file of keys")
	}
	return quota, nil
}
