package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net"
	"net/http"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/metadata"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
)

const (
	instanceLabel = "poolmgr.dev/instance"
	functionLabel = "poolmgr.dev/function"
	tenantLabel   = "poolmgr.dev/tenant"
	tableLabel    = "poolmgr.dev/table"
	tinyImage     = "localhost/poolmgr-tiny:1"
	loaderImage   = "localhost/poolmgr-loader:1"
)

// A cluster is the run's own namespace, and the script that can kill the cluster's parts.
type cluster struct {
	script, namespace string
	core              *rest.RESTClient // the typed client would add every API group to the build
	metadata          metadata.Interface
}

func openCluster(ctx context.Context, script string) (*cluster, error) {
	// Asking the script means that no other cluster can be hit by accident.
	kubeconfig, err := exec.CommandContext(ctx, script, "exec", "printenv", "KUBECONFIG").Output()
	if err != nil || string(kubeconfig) != os.Getenv("KUBECONFIG")+"\n" {
		return nil, fmt.Errorf("not running under %s exec; use hack/soak", script)
	}
	config, err := clientcmd.BuildConfigFromFlags("", os.Getenv("KUBECONFIG"))
	if err != nil {
		return nil, err
	}
	config.QPS, config.Timeout = -1, 30*time.Second
	c := &cluster{script: script, metadata: metadata.NewForConfigOrDie(config)}
	scheme := runtime.NewScheme()
	if err := corev1.AddToScheme(scheme); err != nil {
		return nil, err
	}
	config.APIPath, config.GroupVersion = "/api", &corev1.SchemeGroupVersion
	config.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	if c.core, err = rest.RESTClientFor(config); err != nil {
		return nil, err
	}
	namespace := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{GenerateName: "soak-"}}
	if err := c.core.Post().Resource("namespaces").Body(namespace).Do(ctx).Into(namespace); err != nil {
		return nil, err
	}
	c.namespace = namespace.Name
	return c, c.awaitPodsStart(ctx, nodes...)
}

func (c *cluster) close() {
	if err := c.core.Delete().Resource("namespaces").Name(c.namespace).Do(context.Background()).Error(); err != nil {
		log.Printf("namespace %s is left: %v", c.namespace, err)
	}
}

func (c *cluster) pods(method string) *rest.Request {
	return c.core.Verb(method).Namespace(c.namespace).Resource("pods")
}

func functionOf(pod corev1.Pod) string {
	return pathOf(pod.Labels[tenantLabel], pod.Labels[functionLabel])
}

func (c *cluster) podsOn(ctx context.Context, node string) ([]corev1.Pod, error) {
	var list corev1.PodList
	err := c.pods(http.MethodGet).Param("fieldSelector", "spec.nodeName="+node).Do(ctx).Into(&list)
	return list.Items, err
}

// livePods waits for there to be wanted pods that are on a node and are not being deleted.
func (c *cluster) livePods(ctx context.Context, wanted func(function string) bool) (pods []corev1.Pod, err error) {
	err = await(ctx, "a pod to disturb", func() error {
		var list corev1.PodList
		if err := c.pods(http.MethodGet).Param("labelSelector", instanceLabel).Do(ctx).Into(&list); err != nil {
			return err
		}
		pods = slices.DeleteFunc(list.Items, func(pod corev1.Pod) bool {
			return pod.DeletionTimestamp != nil || pod.Spec.NodeName == "" || !wanted(functionOf(pod))
		})
		if len(pods) == 0 {
			return errors.New("there is none")
		}
		return nil
	})
	return pods, err
}

// run runs the script.
func (c *cluster) run(ctx context.Context, args ...string) error {
	if output, err := exec.CommandContext(ctx, c.script, args...).CombinedOutput(); err != nil {
		return fmt.Errorf("cluster %v: %w: %s", args, err, output)
	}
	return nil
}

func (c *cluster) worker(ctx context.Context, verb, node string, args ...string) error {
	return c.run(ctx, append([]string{"worker", verb, strings.TrimPrefix(node, "worker-")}, args...)...)
}

// awaitPodsStart returns once, on each node, a pod that owes nothing to the routers has started and
// can be reached through a Service. After an outage, the kubelets, the name server and kube-proxy
// each come back to the API server in their own time.
func (c *cluster) awaitPodsStart(ctx context.Context, nodes ...string) error {
	var all sync.WaitGroup
	errs := make([]error, len(nodes))
	for i, node := range nodes {
		all.Go(func() { errs[i] = c.awaitPodStart(ctx, node) })
	}
	all.Wait()
	return errors.Join(errs...)
}

func (c *cluster) awaitPodStart(ctx context.Context, node string) error {
	name := fmt.Sprint("probe-", node, "-", time.Now().UnixNano())
	probe := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{"probe": name}},
		Spec: corev1.PodSpec{
			NodeName:                     node,
			Containers:                   []corev1.Container{{Name: "probe", Image: tinyImage}},
			AutomountServiceAccountToken: new(false),
		},
	}
	err := await(ctx, node+" to start a pod", func() error {
		var pod corev1.Pod
		if err := c.pods(http.MethodGet).Name(probe.Name).Do(ctx).Into(&pod); err != nil {
			return errors.Join(err, c.pods(http.MethodPost).Body(probe).Do(ctx).Error())
		}
		if pod.Status.Phase != corev1.PodRunning {
			return fmt.Errorf("it is %s", pod.Status.Phase)
		}
		return nil
	})
	if err != nil {
		return err
	}
	if err := c.awaitService(ctx, probe); err != nil {
		return err
	}
	return c.pods(http.MethodDelete).Name(probe.Name).Do(ctx).Error()
}

func (c *cluster) awaitService(ctx context.Context, probe *corev1.Pod) error {
	service := &corev1.Service{
		ObjectMeta: probe.ObjectMeta,
		Spec:       corev1.ServiceSpec{Selector: probe.Labels, Ports: []corev1.ServicePort{{Port: 8888}}},
	}
	if err := c.core.Post().Namespace(c.namespace).Resource("services").Body(service).Do(ctx).Error(); err != nil {
		return err
	}
	began, dialer := time.Now(), net.Dialer{Timeout: 500 * time.Millisecond}
	var last error
	err := await(ctx, "a new Service to work", func() error {
		conn, err := dialer.DialContext(ctx, "tcp", service.Name+"."+c.namespace+".svc:8888")
		if err != nil {
			last = err
			return err
		}
		return conn.Close()
	})
	if err != nil {
		return err
	}
	if took := time.Since(began); took > 5*time.Second {
		log.Printf("a new Service took %v to work: %v", took.Round(time.Second), last)
	}
	return c.core.Delete().Namespace(c.namespace).Resource("services").Name(service.Name).Do(ctx).Error()
}

// expectNothing returns an error that lists the pods, Services and Leases that are not the
// instance's, or all of them if it is empty. The replicas' table is meant to stay.
func (c *cluster) expectNothing(ctx context.Context, but string) error {
	selector := "!" + tableLabel
	if but != "" {
		selector += "," + instanceLabel + "!=" + but
	}
	var left []string
	for _, kind := range []schema.GroupVersionResource{
		{Version: "v1", Resource: "pods"},
		{Version: "v1", Resource: "services"},
		{Group: "coordination.k8s.io", Version: "v1", Resource: "leases"},
	} {
		if kind.Resource == "services" && but != "" {
			continue // a Service keeps the label of the instance that made it
		}
		list, err := c.metadata.Resource(kind).Namespace(c.namespace).List(ctx, metav1.ListOptions{LabelSelector: selector})
		if err != nil {
			return err
		}
		for _, item := range list.Items {
			name := kind.Resource + "/" + item.Name
			if item.DeletionTimestamp != nil {
				name += "(terminating)"
			}
			left = append(left, name)
		}
	}
	if len(left) > 0 {
		return fmt.Errorf("left behind: %v", left)
	}
	return nil
}
