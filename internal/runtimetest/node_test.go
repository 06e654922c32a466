package runtimetest

import (
	"testing"

	"github.com/poolmgr/poolmgr/examples/node"
	"github.com/poolmgr/poolmgr/local"
)

func TestOurNodeRuntimeServesFissionsFunctionsOnLocal(t *testing.T) {
	t.Parallel()
	trials := nodeTrials("")
	delete(trials, "v1")
	echoed := trials["echoed secret"]
	echoed.fails = "the code threw { key: '[redacted]' }"
	trials["echoed secret"] = echoed
	b, err := local.New(local.Config{Dir: t.TempDir()})
	if err != nil {
		t.Fatal(err)
	}
	run(t, b, local.Template{Command: node.Command(nodeJS.need(t))}, trials)
}

func TestANodeLoadFailureBlamesTheFunctionAndSaysWhy(t *testing.T) {
	nodeJS.try(t, map[string]trial{
		"syntax":             {code: single("\nlet = = 1"), fails: "SyntaxError: Unexpected token '=' (deployarchive, line 2)"},
		"a module's syntax":  {code: archive("", "index.mjs", "import './bad.mjs'", "bad.mjs", "\nlet x = = 1"), fails: "SyntaxError: Unexpected token '=' (bad.mjs, line 2)"},
		"a throw":            {code: single("export {};\nawait 0;\nnull.x"), fails: "(reading 'x') (deployarchive, line 3)"},
		"a callback's throw": {code: single("export {};\nawait new Promise(() => setImmediate(() => null.x))"), fails: "(reading 'x') (deployarchive, line 2)"},
		"no dependency":      {code: single("require('absent')"), fails: "Cannot find module 'absent' (deployarchive, line 1)"},
		"no function":        {code: single("exports.other = 1"), fails: "exports no function as its default or as main; it exports other"},
		"no file":            {code: archive("app.run", "index.js", ""), fails: "the package has no app (.js, .mjs or .cjs)"},
		"bad package.json":   {code: archive("", "package.json", "{,}"), fails: "package.json"},
		"exit":               {code: single("\nprocess.exit(3)"), fails: "the code called process.exit(3) (deployarchive, line 2)"},
	})
}

func TestNodeLoadsEachKindOfModule(t *testing.T) {
	const cjs, esm = "module.exports = () => 'ok'", "export default () => 'ok'"
	nodeJS.try(t, map[string]trial{
		"a module with no extension": {code: single("export const main = () => typeof require"), answer: "undefined"},
		"a top-level await":          {code: single("await 0;" + esm), answer: "ok"},
		"a compiler's default":       {code: single("exports.__esModule = true; exports.default = () => 'ok'"), answer: "ok"},
		"a file with dots":           {code: archive("lib/app.min.js", "lib/app.min.js", cjs), answer: "ok"},
		"an export alone":            {code: archive("run", "index.mjs", "export const run = () => 'ok'"), answer: "ok"},
		"main":                       {code: archive("", "package.json", "\ufeff"+`{"main": "dist"}`, "dist/index.js", cjs), answer: "ok"},
		"exports and node_modules": {
			code: archive("", "package.json", `{"type": "module", "exports": {".": {"import": "./src/app.js"}}}`,
				"src/app.js", "import a from 'a'; import b from 'b'; export default () => ({body: [a, b]})",
				"node_modules/a/index.js", "module.exports = 1",
				"node_modules/b/package.json", `{"exports": {"import": "./b.mjs"}}`, "node_modules/b/b.mjs", "export default 2"),
			answer: "[1,2]",
		},
		"a worker": {
			code: single(`const w = require("worker_threads");
if (w.isMainThread) module.exports = () => new Promise(r => new w.Worker(__filename).on("message", r));
else w.parentPort.postMessage("worked")`),
			answer: "worked",
		},
		"a Response": {code: single("module.exports = () => new Response('web', {headers: {a: 'b'}})"), answer: "web"},
	})
}
