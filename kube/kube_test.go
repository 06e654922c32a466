package kube

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"k8s.io/client-go/rest"
)

func TestTheDefaultsComeFromTheKubeconfig(t *testing.T) {
	path := filepath.Join(t.TempDir(), "config")
	t.Setenv("KUBECONFIG", path)
	t.Setenv("KUBERNETES_SERVICE_HOST", "")
	if _, err := New(Config{}); err == nil || !strings.Contains(err.Error(), "kubeconfig") {
		t.Errorf("with no kubeconfig, got %v, want an error that says so", err)
	}
	err := os.WriteFile(path, []byte(`{"current-context": "c", "contexts": [{"name": "c", "context": {"cluster": "c", "namespace": "mine"}}],
		"clusters": [{"name": "c", "cluster": {"server": "https://127.0.0.1:1"}}]}`), 0o600)
	if err != nil {
		t.Fatal(err)
	}
	for want, cfg := range map[string]Config{"mine": {}, "given": {Namespace: "given"}, "default": {REST: &rest.Config{Host: "https://127.0.0.1:1"}}} {
		b, err := New(cfg)
		if err != nil {
			t.Fatal(err)
		}
		if got := b.(*cluster).namespace; got != want {
			t.Errorf("the namespace is %q, want %q", got, want)
		}
	}
}

func TestABadConfigIsRefusedByTheNameOfItsField(t *testing.T) {
	for want, cfg := range map[string]Config{
		"Config.Namespace": {REST: &rest.Config{}, Namespace: "a/b"},
		"Config.REST":      {REST: &rest.Config{TLSClientConfig: rest.TLSClientConfig{CAData: []byte("not a certificate")}}},
	} {
		if _, err := New(cfg); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}

func TestTheHostsRESTConfigIsNotChanged(t *testing.T) {
	given := &rest.Config{Host: "https://127.0.0.1:1", UserAgent: "host"}
	before := given.String()
	if _, err := New(Config{REST: given}); err != nil || given.String() != before {
		t.Errorf("got %v and the config\n%v\nwant\n%v", err, given, before)
	}
}

func TestThereIsNoRateLimitByDefault(t *testing.T) {
	c, err := newClients(&rest.Config{Host: "https://127.0.0.1:1"}, "default")
	if err != nil {
		t.Fatal(err)
	}
	for i, r := range []resource{c.pods, c.claims, c.podServices, c.events, c.leases, c.reviews} {
		if limiter := r.client.GetRateLimiter(); limiter != nil {
			t.Errorf("client %d, for %s, is limited to %v requests a second", i, r.Resource, limiter.QPS())
		}
	}
}
