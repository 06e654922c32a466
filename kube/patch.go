package kube

import "strings"

// A patch is a JSON patch (RFC 6902). A failed test is answered as "invalid", with no detail.
type patch []patchOp

type patchOp struct {
	Op    string `json:"op"`
	Path  string `json:"path"`
	From  string `json:"from,omitempty"`
	Value any    `json:"value,omitempty"`
}

func (p *patch) test(path string, value any) { *p = append(*p, patchOp{"test", path, "", value}) }
func (p *patch) set(path string, value any)  { *p = append(*p, patchOp{"add", path, "", value}) }
func (p *patch) copy(to, from string)        { *p = append(*p, patchOp{"copy", to, from, nil}) }

// testScope makes the patch fail on an object that is not the scope's.
func (p *patch) testScope(scope string) {
	p.test(labelPath(keyScope), scope)
	p.test(labelPath(keyFormat), format)
}

func labelPath(key string) string { return "/metadata/labels/" + strings.ReplaceAll(key, "/", "~1") }

func annotationPath(key string) string {
	return "/metadata/annotations/" + strings.ReplaceAll(key, "/", "~1")
}
