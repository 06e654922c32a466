// Package node holds the example Node runtime, so that a Go program can run it from anywhere.
package node

import _ "embed" // for Runtime

// Runtime is the text of runtime.cjs, which needs Node 20.19, 22.12 or later. Functions written
// for it keep working in later releases.
//
//go:embed runtime.cjs
var Runtime string

// Command returns the Command of a local.Template that runs the runtime with the given Node: an
// absolute path, or a name in the pod's PATH. It saves the runtime in the pod's folder first,
// since "node -e" would give functions other globals than a script has.
func Command(node string) []string {
	return []string{"/bin/sh", "-c", `printf %s "$1" >.runtime.cjs && exec "$0" .runtime.cjs`, node, Runtime}
}
