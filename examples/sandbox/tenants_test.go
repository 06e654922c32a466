package main

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/poolmgr/poolmgr"
)

func TestABadFileOfKeysIsRefusedAndChangesNothing(t *testing.T) {
	var known tenants
	read := func(text string) error {
		path := filepath.Join(t.TempDir(), "keys")
		if err := os.WriteFile(path, []byte(strings.ReplaceAll(text, "HASH", fmt.Sprintf("%x", sha256.Sum256([]byte("secret"))))), 0o600); err != nil {
			t.Fatal(err)
		}
		return known.read(path)
	}
	if err := read(`{"acme": {"keySHA256": ["HASH"], "maxSessions": 10, "maxWaiting": 100, "wait": true}}`); err != nil {
		t.Fatal(err)
	}
	for text, want := range map[string]string{
		``:                         "EOF",
		`{} {}`:                    "more than one",
		`{"": {"maxSessions": 1}}`: "a name is",
		`{"a": {}}`:                "maxSessions",
		`{"a": {"maxSession": 1}}`: "unknown field",
		`{"a": {"maxSessions": 1, "maxWaiting": -1}}`:                                                      "maxWaiting",
		`{"a": {"maxSessions": 1, "keySHA256": ["secret"]}}`:                                               "64 hexadecimal",
		`{"a": {"maxSessions": 1, "keySHA256": ["HASH"]}, "b": {"maxSessions": 1, "keySHA256": ["HASH"]}}`: "twice",
	} {
		if err := read(text); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "secret") {
			t.Errorf("%s: got %v, want %q and no key", text, err, want)
		}
	}
	tenant, _ := known.owner("secret")
	if got, err := known.quota(t.Context(), tenant); got != (poolmgr.Quota{MaxPods: 10, MaxWaiters: 100}) || err != nil {
		t.Errorf("tenant %q has the quota %+v and %v", tenant, got, err)
	}
	if got, err := known.quota(t.Context(), "stranger"); err == nil {
		t.Errorf("an unknown tenant has the quota %+v", got)
	}
}
