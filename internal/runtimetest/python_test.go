package runtimetest

import (
	"testing"

	"github.com/poolmgr/poolmgr/loader"
)

func TestAPythonLoadFailureBlamesTheFunctionAndSaysWhy(t *testing.T) {
	python.try(t, map[string]trial{
		"syntax":    {code: single("\ndef main(:"), fails: "line 2"},
		"no main":   {code: single("x = 1"), fails: "has no attribute 'main'"},
		"no module": {code: archive("", "other.py", ""), fails: "No module named 'main'"},
		"exit":      {code: single("import sys\nsys.exit(3)"), fails: "SystemExit: 3 (deployarchive, line 2)"},
		"secret": {
			code:  loader.Code{Bytes: []byte("int(open('secrets/key', 'rb').read())"), Secrets: map[string][]byte{"key": []byte("pä\tß\n")}},
			fails: "ValueError: invalid literal for int() with base 10: b'[redacted]'",
		},
	})
}

func TestPythonFindsModulesAsItDoesForAScript(t *testing.T) {
	const answersX = "\ndef main(r): return X"
	withPath := archive("", "main.py", "from dep import X"+answersX, "vendor/dep.py", "X = 'vendored'")
	withPath.Env = map[string]string{"PYTHONPATH": "vendor"}
	withSecrets := archive("app.web.handle", "app/web.py", "import secrets, util\ndef handle(r): return util.KEY + secrets.token_hex(0)",
		"util.py", "KEY = open('secrets/default/db/password').read()")
	withSecrets.Secrets = secrets
	python.try(t, map[string]trial{
		"its own modules and secrets": {code: withSecrets, answer: password},
		"names that the runtime has imported": {
			code: archive("", "main.py", "import email.utils, html, json, queue\nX = email.utils.X + html.X + queue.X + json.dumps(4)"+answersX,
				"email/__init__.py", "", "email/utils.py", "X = '1'", "html.py", "X = '2'", "queue.py", "X = '3'", "json/data.txt", ""),
			answer: "1234",
		},
		"an entry point with such a name": {code: archive("http.main", "http.py", "X = __name__"+answersX), answer: "http"},
		"one with a built-in's name":      {code: archive("time.main", "time.py", "import time\nX = time.strftime('ok')"+answersX), answer: "ok"},
		"one in __main__.py":              {code: archive("__main__.main", "__main__.py", "X = 'ok'"+answersX), answer: "ok"},
		"a module beside the entry point": {code: archive("src.app.main", "src/app.py", "from near import X"+answersX, "src/near.py", "X = 'near'"), answer: "near"},
		"PYTHONPATH":                      {code: withPath, answer: "vendored"},
		"a virtualenv": {
			code: archive("", "main.py", "from dep import X"+answersX, ".venv/pyvenv.cfg", "",
				".venv/lib/python3.8/site-packages/dep.py", "from extra import X",
				".venv/lib/python3.8/site-packages/more.pth", "more", ".venv/lib/python3.8/site-packages/more/extra.py", "X = 'installed'"),
			answer: "installed",
		},
		"no slow imports": {code: single("import sys\ndef main(r): yield str('asyncio' in sys.modules)"), answer: "False"},
	})
}

func TestPythonCodeRunsAsItDoesInAScript(t *testing.T) {
	const spawns = `
import multiprocessing
def square(n): return n * n
def main(r):
    with multiprocessing.get_context("spawn").Pool(1) as pool: return str(pool.map(square, [2, 3]))`
	python.try(t, map[string]trial{
		"spawning from a file":    {code: single(spawns), answer: "[4, 9]"},
		"spawning from a package": {code: archive("", "main.py", spawns), answer: "[4, 9]"},
		"arguments": {
			code:   archive("", "main.py", "import sys\ndef main(r): return str(sys.argv == [__file__] and __file__ == sys.path[0] + '/main.py')"),
			answer: "True",
		},
		"a pickle that a script made": {
			code:   single("import pickle\nclass Request: name = 'mine'\nkept = pickle.loads(b'c__main__\\nRequest\\n)R.')\ndef main(r): return kept.name"),
			answer: "mine",
		},
		"another encoding": {code: single("# coding: latin-1\ndef main(r): return '\xe9' + __spec__.name"), answer: "émain"},
		"an alarm": {code: single(`
import signal, time
def ring(*_): raise TimeoutError
signal.signal(signal.SIGALRM, ring)
def main(r):
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.001)
        time.sleep(600)
    except TimeoutError: return "rang"`), answer: "rang"},
		"the import's event loop": {code: single(`
import asyncio
asyncio.set_event_loop(loop := asyncio.new_event_loop())
async def main(r): return str(asyncio.get_running_loop() is loop)`), answer: "True"},
		"a loop of its own": {code: single("import asyncio\ndef main(r): return asyncio.run(asyncio.sleep(0, 'ran'))"), answer: "ran"},
	})
}

func TestPythonRequestsInTurnRunOnTheThreadThatImported(t *testing.T) {
	p := python.serve(t, `
import sqlite3
db = sqlite3.connect(":memory:")
def main(r):
    rows = (str(n) for n, in db.execute("select 1 union select 2"))
    return rows if r.body else "".join(rows)`)
	for range 10 {
		p.expect(t, "POST", "/", "", "200 12")
		p.expect(t, "POST", "/", "stream", "200 12")
	}
}

func TestAForkedChildOfPythonEndsAsItWouldInAScript(t *testing.T) {
	p := python.serve(t, `
import os, signal, sys, time
def main(r):
    if (child := os.fork()) == 0:
        exec(r.body or "time.sleep(600)")
    if not r.body: os.kill(child, signal.SIGTERM)
    return str(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))`)
	for range 2 {
		p.expect(t, "POST", "/", "", "200 -15")
		p.expect(t, "POST", "/", "sys.exit(7)", "200 7")
		p.expect(t, "POST", "/", "1/0", "200 1")
		p.expect(t, "POST", "/", "signal.signal(15, lambda *_: sys.exit(5)); signal.raise_signal(15)", "200 5")
	}
}
