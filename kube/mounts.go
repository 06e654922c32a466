package kube

import (
	"context"
	"errors"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/poolmgr/poolmgr/backend"
)

const (
	// Events are read this often, once a pod has had a node and no address for as long.
	mountInterval = 2 * time.Second
	// The permission to list events is optional, and may be granted later.
	mountRefusedPause = time.Minute
)

// missingSource matches the failures of a mount that waiting does not cure.
var missingSource = regexp.MustCompile(`(secret|configmap) "[^"]+" not found|references non-existent (secret|config) key`)

// awaitedMounts names what a pod that has a node and no address cannot start without. The volume
// of the service account's token is not the template's doing, and is left out.
func awaitedMounts(pod *corev1.Pod) (sources, claims []string) {
	if pod.Spec.NodeName == "" || pod.Status.PodIP != "" {
		return nil, nil
	}
	need := func(what string, optional *bool) {
		if (optional == nil || !*optional) && !slices.Contains(sources, what) {
			sources = append(sources, what)
		}
	}
	for _, v := range pod.Spec.Volumes {
		switch {
		case v.Secret != nil:
			need("Secret "+v.Secret.SecretName, v.Secret.Optional)
		case v.ConfigMap != nil:
			need("ConfigMap "+v.ConfigMap.Name, v.ConfigMap.Optional)
		case v.PersistentVolumeClaim != nil:
			claims = append(claims, "PersistentVolumeClaim "+v.PersistentVolumeClaim.ClaimName)
		case v.Projected != nil && !strings.HasPrefix(v.Name, "kube-api-access-"):
			for _, s := range v.Projected.Sources {
				if s.Secret != nil {
					need("Secret "+s.Secret.Name, s.Secret.Optional)
				} else if s.ConfigMap != nil {
					need("ConfigMap "+s.ConfigMap.Name, s.ConfigMap.Optional)
				}
			}
		}
	}
	return sources, claims
}

// mountPhase is the phase of a pod that is not ready and shows no obstacle in its status.
func mountPhase(pod *corev1.Pod) (backend.Phase, string) {
	switch sources, claims := awaitedMounts(pod); {
	case len(sources) > 0 && pod.Annotations[keyMount] != "":
		return backend.Blocked, pod.Annotations[keyMount]
	case len(sources)+len(claims) > 0:
		return backend.Pending, explain("it may be waiting for a mount", strings.Join(append(sources, claims...), ", "))
	}
	return backend.Pending, ""
}

// A mountKeeper finds out why pods wait for their Secrets and ConfigMaps, which only events say, and
// writes the cause on the pod, where every watch finds it.
type mountKeeper struct {
	*cluster
	wake chan struct{} // has room for one

	mu      sync.Mutex // guards waiting
	waiting map[string]mountWait
}

type mountWait struct {
	uid   types.UID
	since time.Time
	cause string // as the pod has it
}

func (k *mountKeeper) saw(pod *corev1.Pod) {
	if sources, _ := awaitedMounts(pod); len(sources) == 0 || !k.owns(pod) || statusOf(pod).Phase >= backend.Failed {
		k.forget(pod.Name)
		return
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	wait := mountWait{pod.UID, time.Now(), pod.Annotations[keyMount]}
	if old, ok := k.waiting[pod.Name]; ok {
		wait.since = old.since
	}
	k.waiting[pod.Name] = wait
	select {
	case k.wake <- struct{}{}:
	default:
	}
}

func (k *mountKeeper) forget(name string) {
	k.mu.Lock()
	defer k.mu.Unlock()
	delete(k.waiting, name)
}

// next returns how long it is until some pod has waited for mountInterval, if any waits.
func (k *mountKeeper) next() (due time.Duration, waiting bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	due = mountInterval
	for _, wait := range k.waiting {
		due = min(due, mountInterval-time.Since(wait.since))
	}
	return due, len(k.waiting) > 0
}

// run makes no request while every pod starts in good time.
func (k *mountKeeper) run(ctx context.Context) {
	for ctx.Err() == nil {
		switch due, waiting := k.next(); {
		case !waiting:
			select {
			case <-k.wake:
			case <-ctx.Done():
			}
		case due > 0:
			sleep(ctx, due)
		case errors.Is(refusal(k.poll(ctx)), backend.ErrRefused):
			sleep(ctx, mountRefusedPause)
		default:
			sleep(ctx, mountInterval)
		}
	}
}

// poll gives each waiting pod the latest cause. A write that fails is made again by the next poll.
func (k *mountKeeper) poll(ctx context.Context) error {
	latest := map[types.UID]*corev1.Event{}
	_, err := list(ctx, k.events, "", "reason=FailedMount", func(e *corev1.Event) {
		old := latest[e.InvolvedObject.UID]
		if missingSource.MatchString(e.Message) && (old == nil || old.LastTimestamp.Before(&e.LastTimestamp)) {
			latest[e.InvolvedObject.UID] = e
		}
	}, func() {})
	for uid, e := range latest {
		k.mu.Lock()
		wait, ok := k.waiting[e.InvolvedObject.Name]
		k.mu.Unlock()
		if cause := explain(e.Reason, e.Message); ok && wait.uid == uid && wait.cause != cause {
			var p patch
			p.test("/metadata/uid", uid)
			p.set(annotationPath(keyMount), cause)
			_ = k.pods.patch(ctx, e.InvolvedObject.Name, p, new(corev1.Pod))
		}
	}
	return err
}
