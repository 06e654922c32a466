package main

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

func TestTheExampleTemplateIsTheDefaultWithALabel(t *testing.T) {
	want, _ := podTemplate("", "image", []string{"command"})
	want.Pod.Labels = map[string]string{"team": "functions"}
	got, err := podTemplate("template.yaml", "image", []string{"command"})
	if diff := cmp.Diff(want, got); err != nil || diff != "" {
		t.Errorf("error %v, template (-want +got):\n%s", err, diff)
	}
}

func TestATemplateIsReadStrictly(t *testing.T) {
	for text, want := range map[string]string{
		"spec: {containers: [{image: own, command: [mine]}]}":         "own [mine]",
		"\ufeff---\r\nspec:\r\n  containers:\r\n  - name: a\r\n":      "image [command]",
		`{"spec": {"containers": [{"image": "json"}]}}`:               "json [command]",
		"spec: {containers: [{imagee: own}]}":                         `unknown field "imagee"`,
		"spec: {containers: [{image: a, image: b}]}":                  `"image" already set`,
		"spec: {containers: [{resources: {limits: {memory: lots}}}]}": "quantities must match",
		"kind: Pod\nspec: {containers: [{image: own}]}":               "which has only metadata and spec",
		"": "has no spec.containers",
	} {
		file := filepath.Join(t.TempDir(), "pod.yaml")
		if err := os.WriteFile(file, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		template, err := podTemplate(file, "image", []string{"command"})
		got := fmt.Sprint(err)
		if err == nil {
			got = fmt.Sprint(template.Pod.Spec.Containers[0].Image, " ", template.Pod.Spec.Containers[0].Command)
		}
		if !strings.Contains(got, want) {
			t.Errorf("%q gave %q, want %q", text, got, want)
		}
	}
}
