// Package kube is the backend that runs pods on Kubernetes.
//
// Pods are bare, and owned by their instance's heartbeat, which is a coordination.k8s.io Lease.
// Everything is in one namespace and carries the label poolmgr.dev/scope. To see what each pod
// serves:
//
//	kubectl get pods -L poolmgr.dev/state,poolmgr.dev/function,poolmgr.dev/version
//
// The host needs the verbs create, get, list, watch, patch and delete on pods and leases in that
// namespace, and with [Config.Services] also create and get on services. A Manager that lacks one
// fails to start, and names it. If it may also list events, errors name a Secret or ConfigMap that a
// pod cannot mount. To read what pods print, it needs get on pods/log.
package kube

import (
	"cmp"
	"fmt"
	"strings"
	"sync/atomic"

	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/poolmgr/poolmgr/backend"
)

// Config sets up the backend. The zero value works inside a cluster, and wherever kubectl does.
type Config struct {
	// REST says how to reach the API server. The default is the pod's service account inside a
	// cluster, and otherwise the kubeconfig's current context. It is not changed.
	//
	// There is no rate limit unless it sets QPS or RateLimiter. If it does, claims and heartbeats
	// each get that rate to themselves, so that they never queue behind creates and deletes.
	// Its Timeout is ignored: each call's context bounds it.
	REST *rest.Config

	// Namespace is where pods, Services and heartbeats are made. It must exist. The default is the
	// host's own namespace or its kubeconfig's, or "default" if REST is set.
	Namespace string

	// Services gives each pod a Service, and makes its address NAME.NAMESPACE.svc:PORT. The pod is
	// ready once that name accepts connections from the host, which adds about a second to its
	// start and nothing to a cold start from a warm pod. By default, addresses are pod IPs.
	Services bool

	// NoSpread leaves out the constraint that spreads an environment's pods over nodes. To change
	// the constraint instead, give the template its own.
	NoSpread bool

	// NoAutoscalerAnnotations leaves out cluster-autoscaler.kubernetes.io/safe-to-evict and
	// karpenter.sh/do-not-disrupt, which some clusters deny. By default they keep a specialized pod's
	// node from being scaled down. A template's own values are kept either way.
	NoAutoscalerAnnotations bool
}

// cluster is the backend. It keeps no copy of any object: see hints.
type cluster struct {
	*clients
	services, noSpread, noProtections bool        // from Config
	permitted                         atomic.Bool // the permission check has passed
	hints                             hints
}

// New returns a backend whose templates are of type [Template]. It does not contact the cluster.
// Several Managers may share one. It is also a [backend.Replicated], a [backend.Nodes] and a
// [backend.Labeler], which need no more permissions, and a [backend.OutputReader].
func New(cfg Config) (backend.Backend, error) {
	if cfg.REST == nil {
		var namespace string
		var err error
		if cfg.REST, namespace, err = findCluster(); err != nil {
			return nil, fmt.Errorf("kube: Config.REST is nil, and there is no service account or usable kubeconfig: %w", err)
		}
		cfg.Namespace = cmp.Or(cfg.Namespace, namespace)
	}
	cfg.Namespace = cmp.Or(cfg.Namespace, "default")
	if problems := validation.IsDNS1123Label(cfg.Namespace); len(problems) > 0 {
		return nil, fmt.Errorf("kube: Config.Namespace %.100q: %s", cfg.Namespace, strings.Join(problems, "; "))
	}
	clients, err := newClients(cfg.REST, cfg.Namespace)
	if err != nil {
		return nil, fmt.Errorf("kube: Config.REST: %w", err)
	}
	return &cluster{clients: clients, services: cfg.Services, noSpread: cfg.NoSpread, noProtections: cfg.NoAutoscalerAnnotations}, nil
}

func findCluster() (config *rest.Config, namespace string, err error) {
	// With no files to load, the loader falls back to the service account.
	rules := &clientcmd.ClientConfigLoadingRules{}
	if _, err := rest.InClusterConfig(); err != nil {
		rules = clientcmd.NewDefaultClientConfigLoadingRules()
		rules.MigrationRules, rules.WarnIfAllMissing = nil, false // no writes, no log
	}
	loader := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, &clientcmd.ConfigOverrides{})
	if config, err = loader.ClientConfig(); err != nil {
		return nil, "", err
	}
	namespace, _, err = loader.Namespace()
	return config, namespace, err
}
