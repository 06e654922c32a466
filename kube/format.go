package kube

import (
	"crypto/sha256"
	"encoding/hex"
	"strconv"
	"strings"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/poolmgr/poolmgr/backend"
)

// This file is docs/format.md in code. Later releases read what this one wrote, so nothing here
// may change its meaning.
const (
	format = "1"
	prefix = "poolmgr.dev/"

	// Labels.
	keyFormat   = prefix + "format"
	keyScope    = prefix + "scope"
	keyInstance = prefix + "instance"
	keyPod      = prefix + "pod"
	keyState    = prefix + "state"
	keyDead     = prefix + "dead"
	keyTable    = prefix + "table"

	// Labels for people, and annotations with the exact names.
	keyEnvironment = prefix + "environment"
	keyFunction    = prefix + "function"
	keyVersion     = prefix + "version"
	keyTenant      = prefix + "tenant"

	// Annotations.
	keyFingerprint = prefix + "fingerprint"
	keyDetails     = prefix + "details"
	keyPort        = prefix + "port"
	keyService     = prefix + "service"
	keyDeleteGrace = prefix + "delete-grace"
	keyMount       = prefix + "mount"
	keyBeat        = prefix + "beat"
	keyRevision    = prefix + "revision"

	// The sidecar's container and port have this name, and the token is in its environment.
	loaderName = "poolmgr-loader"
	tokenEnv   = "POOLMGR_TOKEN"
)

// The values of keyService. The last two are followed by a reason.
const (
	servicePending = "pending"
	serviceReady   = "ready"
	serviceBlocked = "blocked: "
	serviceFailed  = "failed: "
)

// protections are the annotations that keep node autoscalers from evicting a specialized pod.
// A pod carries from its start, under a key of ours, the value that each is to have then. A claim
// copies it, and so honours the template's choice without having read the pod.
var protections = [...]struct{ key, pending, generic, specialized string }{
	{"cluster-autoscaler.kubernetes.io/safe-to-evict", prefix + "specialized-safe-to-evict", "true", "false"},
	{"karpenter.sh/do-not-disrupt", prefix + "specialized-do-not-disrupt", "", "true"},
}

func scopeLabels(scope, instance string) map[string]string {
	return map[string]string{keyFormat: format, keyScope: scope, keyInstance: instance}
}

func scopeSelector(scope string) string {
	return keyFormat + "=" + format + "," + keyScope + "=" + scope
}

func inScope(m *metav1.ObjectMeta, scope string) bool {
	return m.Labels[keyFormat] == format && m.Labels[keyScope] == scope
}

// podInScope also tells a pod of ours from a copy that someone made of one.
func podInScope(pod *corev1.Pod, scope string) bool {
	return inScope(&pod.ObjectMeta, scope) && pod.Labels[keyPod] == pod.Name
}

func encodeRecord(r backend.Record) (labels, annotations map[string]string) {
	labels = map[string]string{
		keyInstance:    r.Owner,
		keyState:       string(r.State),
		keyEnvironment: labelValue(r.Environment),
		keyFunction:    labelValue(r.Function),
		keyVersion:     labelValue(r.Version),
	}
	annotations = map[string]string{
		keyEnvironment: r.Environment,
		keyFingerprint: r.Fingerprint,
		keyFunction:    r.Function,
		keyVersion:     r.Version,
		keyDetails:     r.Details,
	}
	return labels, annotations
}

func decodeRecord(pod *corev1.Pod) backend.Record {
	return backend.Record{
		Owner:       pod.Labels[keyInstance],
		State:       backend.State(pod.Labels[keyState]),
		Environment: pod.Annotations[keyEnvironment],
		Fingerprint: pod.Annotations[keyFingerprint],
		Function:    pod.Annotations[keyFunction],
		Version:     pod.Annotations[keyVersion],
		Details:     pod.Annotations[keyDetails],
	}
}

// labelValue returns the name if a label can hold it, and otherwise what is legible of it and a hash.
func labelValue(name string) string {
	if len(validation.IsValidLabelValue(name)) == 0 {
		return name
	}
	sum := sha256.Sum256([]byte(name))
	hash := hex.EncodeToString(sum[:6])
	legible := strings.Join(strings.FieldsFunc(name, func(r rune) bool {
		return (r < 'a' || r > 'z') && (r < 'A' || r > 'Z') && (r < '0' || r > '9')
	}), "-")
	legible = strings.TrimSuffix(legible[:min(len(legible), validation.LabelValueMaxLength-len(hash)-1)], "-")
	return strings.TrimPrefix(legible+"-"+hash, "-")
}

// leaseName is unambiguous because neither part can hold a dot.
func leaseName(scope, instance string) string { return "poolmgr." + scope + "." + instance }

func encodeHeartbeat(h backend.Heartbeat) *coordinationv1.Lease {
	labels := scopeLabels(h.Scope, h.Instance)
	labels[keyDead] = strconv.FormatBool(h.Dead)
	return &coordinationv1.Lease{
		ObjectMeta: metav1.ObjectMeta{
			Name:        leaseName(h.Scope, h.Instance),
			Labels:      labels,
			Annotations: map[string]string{keyBeat: strconv.FormatInt(h.Beat, 10), keyDetails: h.Details},
		},
		// The spec is for people. No instance reads another's clock.
		Spec: coordinationv1.LeaseSpec{HolderIdentity: &h.Instance, RenewTime: new(metav1.NowMicro())},
	}
}

// decodeHeartbeat reports false for a Lease that is not a heartbeat of the scope.
func decodeHeartbeat(lease *coordinationv1.Lease, scope string) (backend.Heartbeat, bool) {
	beat, err := strconv.ParseInt(lease.Annotations[keyBeat], 10, 64)
	h := backend.Heartbeat{
		Scope:    scope,
		Instance: lease.Labels[keyInstance],
		Beat:     beat,
		Dead:     lease.Labels[keyDead] == "true",
		Details:  lease.Annotations[keyDetails],
	}
	return h, err == nil && inScope(&lease.ObjectMeta, scope) && lease.Name == leaseName(scope, h.Instance)
}

// tableName is no heartbeat's, since those have a dot where this has its first hyphen.
func tableName(scope string) string { return "poolmgr-table." + scope }

func tableSelector(scope string) string {
	return keyTable + "=" + format + "," + keyScope + "=" + scope
}

// encodeTable leaves out keyFormat and keyBeat, so that no release takes the Lease for a heartbeat.
func encodeTable(t backend.Table) *coordinationv1.Lease {
	return &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{
		Name:        tableName(t.Scope),
		Labels:      map[string]string{keyTable: format, keyScope: t.Scope},
		Annotations: map[string]string{keyRevision: strconv.FormatInt(t.Revision, 10), keyDetails: t.Details},
	}}
}

// decodeTable reports false for a Lease that is not the scope's table.
func decodeTable(lease *coordinationv1.Lease, scope string) (backend.Table, bool) {
	revision, err := strconv.ParseInt(lease.Annotations[keyRevision], 10, 64)
	t := backend.Table{Scope: scope, Revision: revision, Details: lease.Annotations[keyDetails]}
	return t, err == nil && revision > 0 && lease.Name == tableName(scope) &&
		lease.Labels[keyTable] == format && lease.Labels[keyScope] == scope
}
