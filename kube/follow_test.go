package kube

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
)

func TestAFollowerSyncsOnAWholeSnapshotAndResumesWhereItWas(t *testing.T) {
	pod := func(name, version string) corev1.Pod {
		return corev1.Pod{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Pod"}, ObjectMeta: metav1.ObjectMeta{Name: name, ResourceVersion: version}}
	}
	page := func(version, next string, names ...string) []any {
		list := corev1.PodList{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "PodList"}, ListMeta: metav1.ListMeta{ResourceVersion: version, Continue: next}}
		for _, name := range names {
			list.Items = append(list.Items, pod(name, "1"))
		}
		return []any{list}
	}
	event := func(kind string, object any) any { return map[string]any{"type": kind, "object": object} }
	expired := apierrors.NewResourceExpired("too old").Status()
	expired.TypeMeta = metav1.TypeMeta{APIVersion: "v1", Kind: "Status"}
	for name, c := range map[string]struct {
		answers   [][]any
		want, err string
	}{
		"the snapshot expires": {
			[][]any{page("1", "x", "a", "b", "stranger"), {expired}, page("2", "y", "b"), page("2", "", "c"), {event("ERROR", expired)}},
			"list a b list:x list b list:y c -a watch:2 synced", "too old",
		},
		"it expires every time": {
			[][]any{page("1", "x", "a"), {expired}, page("2", "x"), {expired}, page("3", "x"), {expired}},
			"list a list:x list list:x list list:x", "too old",
		},
		"streams end": {
			[][]any{page("1", "", "a"), {event("ADDED", pod("b", "2")), event("DELETED", pod("a", "3"))}, {event("BOOKMARK", pod("", "4"))}, {}},
			"list a watch:1 synced b -a watch:3 watch:4", "as soon as it was opened",
		},
		"the watch is refused": {[][]any{page("1", ""), {expired}}, "list watch:1", "too old"},
	} {
		t.Run(name, func(t *testing.T) {
			steps, answers := make(chan string, 100), make(chan []any, len(c.answers))
			for _, answer := range c.answers {
				answers <- answer
			}
			close(answers)
			server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				if query := r.URL.Query(); query.Has("watch") {
					steps <- "watch:" + query.Get("resourceVersion")
				} else {
					steps <- strings.TrimSuffix("list:"+query.Get("continue"), ":")
				}
				w.Header().Set("Content-Type", "application/json")
				for _, object := range <-answers {
					if status, ok := object.(metav1.Status); ok {
						w.WriteHeader(int(status.Code))
					}
					_ = json.NewEncoder(w).Encode(object)
				}
			}))
			defer server.Close()
			clients, err := newClients(&rest.Config{Host: server.URL}, "default")
			if err != nil {
				t.Fatal(err)
			}
			err = follower[*corev1.Pod]{
				resource: clients.pods, gone: func(name string) { steps <- "-" + name }, synced: func() { steps <- "synced" },
				saw: func(pod *corev1.Pod) bool {
					if pod.Name != "stranger" {
						steps <- pod.Name
					}
					return pod.Name != "stranger"
				},
			}.run(t.Context())
			var got []string
			for len(steps) > 0 {
				got = append(got, <-steps)
			}
			got = slices.Compact(got) // an empty stream is opened again if the machine is slow
			if diff := cmp.Diff(strings.Fields(c.want), got); diff != "" || !strings.Contains(err.Error(), c.err) {
				t.Errorf("got %v, want %q, and (-want +got):\n%s", err, c.err, diff)
			}
		})
	}
}
