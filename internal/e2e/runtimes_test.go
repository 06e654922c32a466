//go:build unix

package e2e_test

import (
	"archive/zip"
	"bytes"
	"context"
	"errors"
	"syscall"
	"testing"
	"testing/fstest"

	corev1 "k8s.io/api/core/v1"

	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/internal/e2e"
	"github.com/poolmgr/poolmgr/kube"
	"github.com/poolmgr/poolmgr/loader"
)

func TestTheRouterServesNodeFromATemplateInYAML(t *testing.T) {
	ns := parallel(t)
	restrict(t, ns)
	r := startRouter(t, ns, "-functions=../../examples/functions", "-python-image=",
		"-node-image="+e2e.NodeImage, "-node-template=../../examples/router/template.yaml")
	waitWarm(t, r, 1)
	if got, err := e2e.Get(r.Address, "/count?to=2"); got != "1 from Node\n2 from Node\n" {
		t.Errorf("the function answered %q, %v", got, err)
	}
	if len(living(ns, "team=functions")) == 0 {
		t.Error("no pod has the template's label")
	}
	must(t, r.Stop(syscall.SIGTERM))
}

// nodeHost runs Node as a user who is not the sidecar's.
func nodeHost(t *testing.T, ns *e2e.Namespace, code func(name string) loader.Code) *host {
	t.Helper()
	specializer, err := loader.New(loader.Config{Source: func(_ context.Context, fn poolmgr.Function) (loader.Code, error) {
		return code(fn.Name), nil
	}})
	must(t, err)
	template := tiny()
	template.Pod.Spec.TerminationGracePeriodSeconds = new(int64(e2e.Patience.Seconds()))
	template.Pod.Spec.Containers[0].Image = e2e.NodeImage
	template.Pod.Spec.Containers[0].SecurityContext = &corev1.SecurityContext{RunAsUser: new(int64(1234))}
	return newHost(t, poolmgr.Config{Backend: newBackend(t, ns, false), Specializer: specializer, Environments: pool(kube.WithLoader(template, e2e.LoaderImage), -1)})
}

func TestANodePackageFindsItsFilesAndFinishesARequestOnSIGTERM(t *testing.T) {
	var archive bytes.Buffer
	w := zip.NewWriter(&archive)
	must(t, errors.Join(w.AddFS(fstest.MapFS{
		"package.json":              {Data: []byte(`{"type": "module"}`)},
		"data.txt":                  {Data: []byte("data")},
		"node_modules/dep/index.js": {Data: []byte("module.exports = 'dependency'")},
		"index.js": {Data: []byte(`
import { once } from "node:events";
import { readFileSync as read } from "node:fs";
import { setImmediate } from "node:timers/promises";
import dep from "dep";
export default async function* () {
  const signalled = once(process, "SIGTERM");
  yield [dep, read("data.txt"), read("secrets/key"), read("/secrets/key")].join(" ");
  await signalled;
  await setImmediate(); // By now a runtime that did not wait has exited.
  yield " finished";
}`)},
	}), w.Close()))
	ns := parallel(t)
	h := nodeHost(t, ns, func(string) loader.Code {
		return loader.Code{Bytes: archive.Bytes(), Secrets: map[string][]byte{"key": []byte("sesame")}}
	})
	lease, err := h.Acquire(patient(t), function("f"))
	must(t, err)
	pod := lease.Pod()
	resp, err := e2e.Client.Get("http://" + lease.Address())
	lease.Release() // or the sidecar would hold the signal back
	must(t, err)
	must(t, tryEvict(ns, pod.Name))
	if got, err := e2e.Answer(resp, nil); got != "dependency data sesame sesame finished" || err != nil {
		t.Errorf("the function answered %q, %v", got, err)
	}
	waitGone(t, ns, pod.Name)
}

func TestTheSidecarTakesThePortForWebSocketEventsOnlyWhenAsked(t *testing.T) {
	const source = `
const answer = await fetch("http://127.0.0.1:8000/wsevent/start").then((r) => r.status, (error) => error.cause.code);
export default () => String(answer);`
	h := nodeHost(t, parallel(t), func(name string) loader.Code {
		return loader.Code{Bytes: []byte(source), WebSocketEvents: name == "asks"}
	})
	for name, want := range map[string]string{"asks": "200", "does not ask": "ECONNREFUSED"} {
		lease, err := h.Acquire(patient(t), function(name))
		must(t, err)
		if got, err := e2e.Get(lease.Address(), "/"); got != want {
			t.Errorf("a function that %s got %q, %v; want %s", name, got, err, want)
		}
		lease.Release()
	}
}
