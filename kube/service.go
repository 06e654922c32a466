package kube

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/poolmgr/poolmgr/backend"
)

const (
	// A pod that runs but cannot be reached through its Service is Blocked after the first of these,
	// so that callers hear why, and Failed after the second, so that it is replaced.
	serviceBlockedAfter = 10 * time.Second
	serviceFailedAfter  = 2 * time.Minute
	// Each node learns of a Service in its own time, so a pod's owner is the one to try it. Others
	// step in after this long, in case the owner is gone.
	servicePeerDelay = 5 * time.Second

	serviceRefused = serviceBlocked + "its Service was refused: "
)

// A serviceKeeper makes each new pod's Service, tries it until it works, and writes the outcome on
// the pod, where every watch and every adopter finds it. Kubernetes deletes it with the pod.
// A keeper belongs to the goroutine that watches pods.
type serviceKeeper struct {
	*cluster
	jobs    map[string]*serviceJob // by pod name
	running sync.WaitGroup
}

type serviceJob struct {
	latest  atomic.Pointer[corev1.Pod]
	changed chan struct{}
	stop    context.CancelFunc
}

func (k *serviceKeeper) saw(ctx context.Context, pod *corev1.Pod) {
	state, ok := pod.Annotations[keyService]
	if !ok || !k.services || state == serviceReady || statusOf(pod).Phase >= backend.Failed {
		k.stop(pod.Name)
		return
	}
	if job := k.jobs[pod.Name]; job != nil {
		job.latest.Store(pod)
		select {
		case job.changed <- struct{}{}:
		default:
		}
		return
	}
	job := &serviceJob{changed: make(chan struct{}, 1)}
	job.latest.Store(pod)
	ctx, job.stop = context.WithCancel(ctx)
	k.jobs[pod.Name] = job
	k.running.Go(func() { k.establish(ctx, job) })
}

func (k *serviceKeeper) stop(name string) {
	if job := k.jobs[name]; job != nil {
		job.stop()
		delete(k.jobs, name)
	}
}

// establish works on one pod until the outcome is written, or its job is stopped.
func (c *cluster) establish(ctx context.Context, job *serviceJob) {
	if !c.owns(job.latest.Load()) {
		sleep(ctx, servicePeerDelay)
	}
	var ip string
	for pause := 100 * time.Millisecond; ip == "" && ctx.Err() == nil; pause = min(2*pause, 5*time.Second) {
		var err error
		if ip, err = c.createService(ctx, job.latest.Load()); err != nil {
			if errors.Is(refusal(err), backend.ErrRefused) {
				c.markService(ctx, job.latest.Load(), serviceRefused+err.Error())
			}
			sleep(ctx, pause)
		}
	}
	if pod := job.latest.Load(); ip != "" && strings.HasPrefix(pod.Annotations[keyService], serviceRefused) {
		c.markService(ctx, pod, servicePending)
	}
	for since := time.Now(); ctx.Err() == nil; sleep(ctx, min(20*time.Millisecond+time.Since(since)/100, time.Second)) {
		pod := job.latest.Load()
		if phase, _ := phaseOf(pod); phase != backend.Ready {
			select {
			case <-job.changed:
			case <-ctx.Done():
			}
			since = time.Now()
			continue
		}
		// Packets sent before the Service is routed may vanish, so early tries are brief.
		switch err := tryService(ctx, addressesOf(pod), ip, 250*time.Millisecond+time.Since(since)/10); {
		case err == nil:
			if c.markService(ctx, pod, serviceReady) {
				return
			}
			sleep(ctx, 200*time.Millisecond)
		case time.Since(since) > serviceFailedAfter:
			c.markService(ctx, pod, serviceFailed+err.Error())
		case time.Since(since) > serviceBlockedAfter:
			c.markService(ctx, pod, serviceBlocked+err.Error())
		}
	}
}

// createService returns the cluster IP of the pod's Service, which it makes if need be.
func (c *cluster) createService(ctx context.Context, pod *corev1.Pod) (ip string, err error) {
	port, _ := strconv.ParseInt(pod.Annotations[keyPort], 10, 32) // the API server refuses zero
	labels := scopeLabels(pod.Labels[keyScope], pod.Labels[keyInstance])
	labels[keyPod] = pod.Name
	var made corev1.Service
	err = c.podServices.create(ctx, &corev1.Service{
		ObjectMeta: metav1.ObjectMeta{
			Name:            pod.Name,
			Labels:          labels,
			OwnerReferences: []metav1.OwnerReference{{APIVersion: "v1", Kind: "Pod", Name: pod.Name, UID: pod.UID, Controller: new(true)}},
		},
		Spec: corev1.ServiceSpec{
			Selector: map[string]string{keyPod: pod.Name},
			Ports:    []corev1.ServicePort{{Port: int32(port), TargetPort: intstr.FromInt32(int32(port))}},
			// The Manager decides when a pod gets requests. Routes that followed would lag behind it.
			PublishNotReadyAddresses: true,
		},
	}, &made)
	if apierrors.IsAlreadyExists(err) || apierrors.IsForbidden(err) { // a full quota hides a repeat
		if c.podServices.get(ctx, pod.Name, &made) == nil {
			if !metav1.IsControlledBy(&made, pod) {
				return "", fmt.Errorf("%w: another Service has its name", backend.ErrRefused)
			}
			err = nil
		}
	}
	if err == nil && made.Spec.ClusterIP == "" {
		err = fmt.Errorf("%w: it has no cluster IP", backend.ErrRefused)
	}
	if err != nil {
		return "", err
	}
	return made.Spec.ClusterIP, nil
}

// tryService goes a request's way one step at a time, so that it can say which fails. The name is
// last, when it has long been published: a resolver that is asked too early remembers the miss.
func tryService(ctx context.Context, pod backend.Pod, ip string, timeout time.Duration) error {
	host, port, _ := net.SplitHostPort(pod.Address)
	connect := func(address string) error {
		conn, err := (&net.Dialer{Timeout: timeout}).DialContext(ctx, "tcp", address)
		if err == nil {
			conn.Close()
		}
		return err
	}
	if err := connect(net.JoinHostPort(ip, port)); err != nil {
		if err := connect(pod.DirectAddress); err != nil {
			return fmt.Errorf("the runtime does not accept connections on port %s: %w", port, err)
		}
		return fmt.Errorf("the runtime listens, but its Service does not accept connections: %w", err)
	}
	ctx, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	found, err := net.DefaultResolver.LookupHost(ctx, host)
	if err == nil && !slices.Contains(found, ip) {
		err = fmt.Errorf("it gives %v", found)
	}
	if err != nil {
		return fmt.Errorf("the name %s does not resolve to its Service: %w", host, err)
	}
	return nil
}

// markService moves the pod's Service on from the state that was last seen, so that a slow peer
// cannot undo a "ready". It reports whether the pod now has a state of that kind.
func (c *cluster) markService(ctx context.Context, pod *corev1.Pod, state string) bool {
	old := pod.Annotations[keyService]
	// Errors differ in their details from try to try, which is not worth a write.
	if gist(old) == gist(state) {
		return true
	}
	var p patch
	p.test("/metadata/uid", pod.UID)
	p.test(annotationPath(keyService), old)
	p.set(annotationPath(keyService), state)
	return c.pods.patch(ctx, pod.Name, p, new(corev1.Pod)) == nil
}

// gist is a Service's state and the first clause of its reason.
func gist(state string) string {
	parts := strings.SplitN(state, ": ", 3)
	return strings.Join(parts[:min(2, len(parts))], ": ")
}

func sleep(ctx context.Context, d time.Duration) {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
}
