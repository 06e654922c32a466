package kube

import (
	"cmp"
	"context"
	"encoding/json"
	"net"
	"net/http"
	"time"

	authorizationv1 "k8s.io/api/authorization/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apimachinery/pkg/types"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"
)

// A connection that has been quiet for pingAfter is pinged, and is dropped if pingTimeout passes
// with no answer. client-go's own settings take 45 s, which is three heartbeat timeouts.
const (
	pingAfter      = 2 * time.Second
	pingTimeout    = 3 * time.Second
	connectTimeout = 5 * time.Second
)

// clients reaches the API server. It uses client-go's REST client with a scheme of three groups,
// because any one of the typed clients links every API group into the host.
type clients struct {
	namespace string
	// Each has a rate limiter of its own, if there is any. Claims are pods too.
	pods, claims, podServices, events, leases, reviews resource
	// closeIdle ends the connections that are not in use, and so their goroutines.
	closeIdle func()
}

func newClients(given *rest.Config, namespace string) (*clients, error) {
	c := &clients{namespace: namespace, closeIdle: func() {}}
	config := rest.CopyConfig(given)
	config.UserAgent = "poolmgr"
	config.Timeout = 0 // it would cut watches short
	config.QPS = cmp.Or(config.QPS, -1)
	config.ContentType = runtime.ContentTypeProtobuf
	config.AcceptContentTypes = runtime.ContentTypeProtobuf + "," + runtime.ContentTypeJSON
	if config.WarningHandler == nil && config.WarningHandlerWithContext == nil {
		config.WarningHandler = rest.NoWarnings{}
	}
	if config.Transport == nil {
		c.usePings(config)
	}
	httpClient, err := rest.HTTPClientFor(config)
	if err != nil {
		return nil, err
	}

	scheme := runtime.NewScheme()
	groups := runtime.NewSchemeBuilder(corev1.AddToScheme, coordinationv1.AddToScheme, authorizationv1.AddToScheme)
	err = groups.AddToScheme(scheme)
	config.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	open := func(version schema.GroupVersion, name, namespace string) resource {
		config.GroupVersion, config.APIPath = &version, "/apis"
		if version.Group == "" {
			config.APIPath = "/api"
		}
		client, openErr := rest.RESTClientForConfigAndClient(config, httpClient)
		err = cmp.Or(err, openErr)
		return resource{client, version.WithResource(name).GroupResource(), namespace}
	}
	c.pods = open(corev1.SchemeGroupVersion, "pods", namespace)
	c.podServices = open(corev1.SchemeGroupVersion, "services", namespace)
	c.events = open(corev1.SchemeGroupVersion, "events", namespace)
	c.reviews = open(authorizationv1.SchemeGroupVersion, "selfsubjectaccessreviews", "")
	if config.RateLimiter != nil {
		config.QPS, config.RateLimiter = cmp.Or(config.RateLimiter.QPS(), -1), nil
	}
	c.claims = open(corev1.SchemeGroupVersion, "pods", namespace)
	c.leases = open(coordinationv1.SchemeGroupVersion, "leases", namespace)
	return c, err
}

// usePings adjusts the transport that client-go builds, rather than replace it, so that
// credential plugins and the reloading of certificates go on working.
func (c *clients) usePings(config *rest.Config) {
	// client-go shares transports between equal configs. One with a dialer is never shared.
	if config.Dial == nil {
		config.Dial = (&net.Dialer{Timeout: connectTimeout}).DialContext
	}
	theirs := config.WrapTransport
	config.WrapTransport = func(outer http.RoundTripper) http.RoundTripper {
		inner := outer
		for {
			wrapper, ok := inner.(utilnet.RoundTripperWrapper)
			if !ok {
				break
			}
			inner = wrapper.WrappedRoundTripper()
		}
		if t, ok := inner.(*http.Transport); ok {
			t.HTTP2 = &http.HTTP2Config{SendPingTimeout: pingAfter, PingTimeout: pingTimeout}
			t.TLSHandshakeTimeout = connectTimeout
			c.closeIdle = t.CloseIdleConnections
		}
		return outer
	}
	config.Wrap(theirs)
}

// A resource makes requests for one kind of object. Its errors are the API server's own.
type resource struct {
	client *rest.RESTClient
	schema.GroupResource
	namespace string
}

func (r resource) request(method string) *rest.Request {
	return r.client.Verb(method).NamespaceIfScoped(r.namespace, r.namespace != "").Resource(r.Resource)
}

func (r resource) create(ctx context.Context, object, into runtime.Object) error {
	return r.request(http.MethodPost).Body(object).Do(quiet(ctx)).Into(into)
}

func (r resource) get(ctx context.Context, name string, into runtime.Object) error {
	return r.request(http.MethodGet).Name(name).Do(quiet(ctx)).Into(into)
}

// patch applies all of p or none. Unlike an update, it never creates the object.
func (r resource) patch(ctx context.Context, name string, p patch, into runtime.Object) error {
	request, err := r.patchRequest(name, p)
	if err != nil {
		return err
	}
	return request.Do(quiet(ctx)).Into(into)
}

func (r resource) patchRequest(name string, p patch) (*rest.Request, error) {
	body, err := json.Marshal(p)
	if err != nil {
		return nil, err
	}
	return r.client.Patch(types.JSONPatchType).Namespace(r.namespace).Resource(r.Resource).Name(name).Body(body), nil
}

// delete asks for a grace in seconds, unless that is nil.
func (r resource) delete(ctx context.Context, name string, only metav1.Preconditions, grace *int64) error {
	options := &metav1.DeleteOptions{Preconditions: &only, GracePeriodSeconds: grace}
	return r.request(http.MethodDelete).Name(name).Body(options).Do(quiet(ctx)).Error()
}

// page returns part of a snapshot that is no older than the call. The first has no position.
func (r resource) page(ctx context.Context, labels, fields, position string) (runtime.Object, error) {
	request := r.request(http.MethodGet).Param("limit", "500")
	for name, value := range map[string]string{"labelSelector": labels, "fieldSelector": fields, "continue": position} {
		if value != "" {
			request.Param(name, value)
		}
	}
	return request.MaxRetries(0).Do(quiet(ctx)).Get()
}

// quiet keeps client-go from writing to the host's standard error. What matters is returned.
func quiet(ctx context.Context) context.Context { return klog.NewContext(ctx, klog.Logger{}) }
