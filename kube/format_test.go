package kube

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/poolmgr/poolmgr/backend"
)

func TestALabelShowsWhatItCanOfAName(t *testing.T) {
	for name, want := range map[string]string{
		"":              "",
		"Resize_v1.2-b": "Resize_v1.2-b",
		"team/resize":   "team-resize-218849ef5f4a",
		"関数":            "e272ad108e92",
	} {
		if got := labelValue(name); got != want {
			t.Errorf("the label of %q is %q, want %q", name, got, want)
		}
	}
}

func FuzzEveryNameHasAValidLabelOfItsOwn(f *testing.F) {
	for _, name := range []string{"-", "a/", " a", strings.Repeat("a", 253), strings.Repeat("a/", 40), strings.Repeat("a", 49) + "/" + strings.Repeat("b", 20)} {
		f.Add(name)
	}
	f.Fuzz(func(t *testing.T, name string) {
		label := labelValue(name)
		if problems := validation.IsValidLabelValue(label); len(problems) > 0 || label == labelValue(name+"x") {
			t.Errorf("the label of %q is %q: %v", name, label, problems)
		}
	})
}

// The recordings are what the first release left in a real cluster. They are never made again:
// every later release must read them. The end-to-end tests have a Manager adopt them.
type recording struct {
	Leases []coordinationv1.Lease
	Pods   []corev1.Pod
}

func readRecording(t testing.TB, name string) (r recording) {
	t.Helper()
	text, err := os.ReadFile(filepath.Join("testdata", "format1", name+".json"))
	if err == nil {
		err = json.Unmarshal(text, &r)
	}
	if err != nil {
		t.Fatal(err)
	}
	return r
}

func TestWhatFormatOneRecordedDecodesWhole(t *testing.T) {
	template := WithLoader(changed(func(_ *Template, c *corev1.Container) { c.Image = "localhost/poolmgr-tiny:1" }), "localhost/poolmgr-loader:1")
	fingerprint, _ := (&cluster{services: true}).Fingerprint(template)
	const timeouts = `{"format":1,"heartbeatTimeout":6000000000,"maxFunctionTimeout":2000000000,"handover":true`
	for name, c := range map[string]struct {
		heartbeat     backend.Heartbeat
		warm, serving backend.State
	}{
		"crashed": {backend.Heartbeat{Beat: 20, Details: timeouts + "}"}, "warm", "serving"},
		"closed":  {backend.Heartbeat{Beat: 23, Details: timeouts + `,"closing":true}`, Dead: true}, "offered", "offered"},
	} {
		r := readRecording(t, name)
		c.heartbeat.Scope, c.heartbeat.Instance = "default", *r.Leases[0].Spec.HolderIdentity
		if got, ok := decodeHeartbeat(&r.Leases[0], "default"); !ok || got != c.heartbeat {
			t.Errorf("the %s heartbeat is %+v (%t), want %+v", name, got, ok, c.heartbeat)
		}
		records := map[string]backend.Record{
			"":            {State: c.warm},
			"team/resize": {State: c.serving, Version: "v1", Details: `{"format":1,"mode":"shared","maxPods":100}`},
			"limited":     {State: c.serving, Details: `{"format":1,"mode":"shared","concurrency":2,"maxPods":3,"idleTimeout":3600000000000}`},
			"sandbox":     {State: c.serving, Details: `{"format":1,"mode":"stateful","maxPods":100}`},
		}
		if len(r.Pods) != len(records) {
			t.Fatalf("the %s recording has %d pods, want %d", name, len(r.Pods), len(records))
		}
		for _, pod := range r.Pods {
			function := pod.Annotations["poolmgr.dev/function"]
			want := backend.Status{Phase: backend.Ready, Record: records[function], Pod: backend.Pod{
				Name:          pod.Name,
				Node:          "node",
				Address:       pod.Name + "." + pod.Namespace + ".svc:8888",
				DirectAddress: pod.Status.PodIP + ":8888",
				LoaderAddress: pod.Status.PodIP + ":8889",
				Token:         pod.Spec.Containers[1].Env[0].Value,
			}}
			want.Record.Owner, want.Record.Environment, want.Record.Fingerprint, want.Record.Function = c.heartbeat.Instance, "tiny", fingerprint, function
			if diff := cmp.Diff(want, statusOf(&pod)); diff != "" || !podInScope(&pod, "default") {
				t.Errorf("%s pod %s (-want +got):\n%s", name, pod.Name, diff)
			}
			if grace := hintOf(&pod).grace; grace != nil {
				t.Errorf("deleting %s pod %s would ask for %d s, want its own grace", name, pod.Name, *grace)
			}
		}
	}
}
