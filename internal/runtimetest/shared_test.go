package runtimetest

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/poolmgr/poolmgr/loader"
)

// These tests hold for both example runtimes.

func TestOneConnectionCarriesManyRequests(t *testing.T) {
	inBoth(t, func(t *testing.T, l language) {
		p := l.serve(t, l.pick(`
import json
def main(r): return f"{r.method} {r.path} {json.dumps(r.query, separators=',:')} {r.headers['x-name']} <{r.body.decode()}>"`,
			"module.exports = r => `${r.method} ${r.path} ${JSON.stringify(r.query)} ${r.headers['x-name'] ?? 'None'} <${r.body}>`"))
		conn := p.dial(t)
		answers := bufio.NewReader(conn)
		for _, step := range []struct{ method, rest, want string }{
			{"GET", "/a%20b?x=0&x=1+2&y= HTTP/1.1\r\nX-Name: é\r\n\r\n", `200 GET /a%20b {"x":"1 2","y":""} Ã© <>`},
			{"HEAD", "/ HTTP/1.1\r\n\r\n", "200 "},
			{"PATCH", "/ HTTP/1.1\r\nContent-Length: 2\r\n\r\nhi", "200 PATCH / {} None <hi>"},
			{"POST", "/ HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n2;x\r\nbc\r\n0\r\nT: v\r\n\r\n", "200 POST / {} None <abc>"},
			{"POST", "/ HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n", "413 the body is larger than 67108864 bytes"},
		} {
			fmt.Fprint(conn, step.method, " ", step.rest)
			resp, err := http.ReadResponse(answers, &http.Request{Method: step.method})
			if err != nil {
				t.Fatal(err)
			}
			if diff := cmp.Diff(step.want, read(resp)); diff != "" {
				t.Errorf("%s %q (-want +got):\n%s", step.method, step.rest, diff)
			}
		}
	})
}

// evaluates is a function that answers with the value of the expression that it is sent.
func (l language) evaluates() string {
	return l.pick(`
import asyncio, io, sys
async def later(f):
    await asyncio.sleep(0)
    return f()
def parts(*all):
    for part in all: yield part() if callable(part) else part
async def async_parts(*all):
    for part in parts(*all): yield await later(lambda: part)
def main(r): return eval(r.body)`, `
const fail = () => { throw new Error("failed") };
function* parts(...all) { for (const part of all) yield part.call ? part() : part }
async function* asyncParts(...all) { yield* parts(...all) }
module.exports = r => eval(String(r.body))`)
}

func TestAFunctionsResultOrFailureBecomesTheAnswer(t *testing.T) {
	const failed = "500 the function failed"
	inBoth(t, func(t *testing.T, l language) {
		p := l.serve(t, l.evaluates())
		for _, step := range [][3]string{
			{`1/0`, `fail()`, failed},
			{`sys.exit(1)`, `new Promise(() => setImmediate(fail))`, failed},
			{`None`, `undefined`, failed},
			{`{"a": 1}`, `({a: 1})`, failed},
			{`("x", 42)`, `({status: 42})`, failed},
			{`"é"`, `"é"`, "200 é"},
			{`b"raw"`, `Buffer.from("raw")`, "200 raw"},
			{`("gone", 410)`, `({body: "gone", status: 410})`, "410 gone"},
			{`("dropped", 204)`, `({body: "dropped", status: 204})`, "204 "},

			{`later(lambda: 1/0)`, `Promise.reject("no")`, failed},
			{`later(sys.exit)`, `new Promise(() => { Promise.reject(new Error("unhandled")) })`, failed},
			{`later(lambda: ("late", 201))`, `Promise.resolve({body: "late", status: 201})`, "201 late"},

			{`parts("é", "", b"b")`, `parts("é", "", Buffer.from("b"))`, "200 éb"},
			{`async_parts("a", "b"), 201`, `({body: asyncParts("a", "b"), status: 201})`, "201 ab"},
			{`io.BytesIO(b"a\nb")`, `require("stream").Readable.from(["a\n", "b"])`, "200 a\nb"},
			{`parts()`, `parts()`, "200 "},
			{`parts("dropped"), 204`, `({body: parts("dropped"), status: 204})`, "204 "},
			{`parts(7)`, `parts(7)`, failed},
			{`async_parts(lambda: 1/0)`, `require("fs").createReadStream("absent")`, failed},
			{`parts("half", lambda: 1/0)`, `parts("half", fail)`, "unexpected EOF"},
			{`async_parts("half", sys.exit)`, `asyncParts("half", fail)`, "unexpected EOF"},

			{`"", 200, {"X": "a\r\nSet-Cookie: b"}`, `({headers: {X: "a\r\nSet-Cookie: b"}})`, failed},
			{`"", 200, {"X: y": "a"}`, `({headers: {"X: y": "a"}})`, failed},
			{`"", 200, {"X": None}`, `({headers: {X: undefined}})`, failed},
			{`"whole", 200, {"content-length": 1}`, `({body: "whole", headers: {"content-length": 1}})`, "200 whole"},
		} {
			p.expect(t, "POST", "/", l.pick(step[0], step[1]), step[2])
		}
	})
}

func TestAFunctionSetsHeaders(t *testing.T) {
	inBoth(t, func(t *testing.T, l language) {
		p := l.serve(t, l.evaluates())
		for _, step := range [][4]string{
			{`"a"`, `"a"`, "Content-Type", "text/plain; charset=utf-8"},
			{`parts(b"a")`, `parts(Buffer.from("a"))`, "Content-Type", "application/octet-stream"},
			{`"a", 200, {"content-type": "text/html"}`, `({body: "a", headers: {"content-type": "text/html"}})`, "Content-Type", "text/html"},
			{`"", 200, {"Set-Cookie": ["a", "b"]}`, `({headers: {"Set-Cookie": ["a", "b"]}})`, "Set-Cookie", "a|b"},
			{`parts("a"), 200, [("X", 1), ("X", "é")]`, `({body: parts("a"), headers: [["X", 1], ["X", "é"]]})`, "X", "1|\xe9"},
			{`"a", 200, {"X": "é"}`, `({body: "a", headers: {X: "é"}})`, "X", "\xe9"},
		} {
			resp, err := p.send(t, "POST", "/", l.pick(step[0], step[1]))
			if err != nil {
				t.Fatal(err)
			}
			if got := strings.Join(resp.Header.Values(step[2]), "|"); got != step[3] {
				t.Errorf("%s: %s is %q, want %q", l.pick(step[0], step[1]), step[2], got, step[3])
			}
			resp.Body.Close()
		}
	})
}

func TestAStreamIsSentAsItComesAndClosedWhenItsClientLeaves(t *testing.T) {
	// /stream sends one line, waits for /more, and then never ends. /closed waits for its clean-up.
	const syncPython = `
import threading
more, closed = threading.Event(), threading.Event()
def stream():
    try:
        yield "first\n"
        more.wait()
        while True: yield "more\n"
    finally: closed.set()
def main(r):
    if r.path == "/stream": return stream()
    return str(more.set() if r.path == "/more" else closed.wait())`
	const asyncPython = `
import asyncio, contextvars
events, name = {}, contextvars.ContextVar("name")
def event(name): return events.setdefault(name, asyncio.Event())
async def stream():
    try:
        name.set("more\n")
        yield "first\n"
        await event("more").wait()
        while True: yield name.get()
    finally: event("closed").set()
async def main(r):
    if r.path == "/stream": return stream()
    return str(event("more").set() if r.path == "/more" else await event("closed").wait())`
	const forNode = `
let setMore, setClosed;
const more = new Promise(r => setMore = r), closed = new Promise(r => setClosed = r);
async function* stream() {
  try { yield "first\n"; await more; for (;;) yield "more\n" } finally { setClosed("True") }
}
module.exports = r => r.path == "/stream" ? stream() : r.path == "/more" ? (setMore(), "None") : closed`
	t.Parallel()
	for source, l := range map[string]language{syncPython: python, asyncPython: python, forNode: nodeJS} {
		t.Run(l.name, func(t *testing.T) {
			p := l.serve(t, source)
			resp, err := p.send(t, "GET", "/stream", "")
			if err != nil {
				t.Fatal(err)
			}
			lines := bufio.NewReader(resp.Body)
			for _, want := range []string{"first\n", "more\n"} {
				if got, err := lines.ReadString('\n'); got != want {
					t.Fatalf("got %q, %v; want %q", got, err, want)
				}
				p.expect(t, "GET", "/more", "", "200 None")
			}
			resp.Body.Close()
			p.expect(t, "GET", "/closed", "", "200 True")
		})
	}
}

func TestAStreamSuitsHEADAndHTTP10(t *testing.T) {
	inBoth(t, func(t *testing.T, l language) {
		conn := l.serve(t, l.pick("def main(r): yield from 'ab'", "module.exports = function* () { yield* 'ab' }")).dial(t)
		fmt.Fprint(conn, "HEAD / HTTP/1.1\r\n\r\nGET / HTTP/1.0\r\n\r\n")
		all, err := io.ReadAll(conn)
		if parts := strings.Split(string(all), "\r\n\r\n"); len(parts) != 3 || !strings.HasPrefix(parts[1], "HTTP/1.1 200") || parts[2] != "ab" {
			t.Errorf("got %q, %v; want two heads and then ab", all, err)
		}
	})
}

func TestRequestsRunSideBySide(t *testing.T) {
	inBoth(t, func(t *testing.T, l language) {
		p := l.serve(t, l.pick("import threading\nall = threading.Barrier(4)\ndef main(r):\n all.wait(20)\n return 'met'",
			"const all = []; module.exports = () => new Promise(r => all.push(r) == 4 && all.forEach(r => r('met')))"))
		var wg sync.WaitGroup
		for range 4 {
			wg.Go(func() { p.expect(t, "GET", "/", "", "200 met") })
		}
		wg.Wait()
	})
}

func TestOnlyTheFirstValidSpecializeCounts(t *testing.T) {
	inBoth(t, func(t *testing.T, l language) {
		p := l.start(t)
		p.expect(t, "GET", "/", "", "503 no function is loaded")
		for _, body := range []string{"", "[]", "{}", "null", `{"filepath": 1}`} {
			p.expect(t, "POST", "/v2/specialize", body, "400 the body must be JSON with a filepath")
		}
		p.mustLoad(t, loader.Code{Bytes: []byte(l.pick("def other(r): return 'first'", "exports.other = () => 'first'")), EntryPoint: "other"})
		p.expect(t, "POST", "/v2/specialize", `{"filepath": "x"}`, "400 already specialized")
		p.expect(t, "GET", "/", "", "200 first")
	})
}

func TestRelativePathsReachAPackagesFilesAndItsSecrets(t *testing.T) {
	for name, workDir := range map[string]string{"on local": "", "in a container": "/"} {
		t.Run(name, func(t *testing.T) {
			inBoth(t, func(t *testing.T, l language) {
				code := archive("",
					"main.py", "import os\nopen('data.txt')\ndef main(r): return open(r.path[1:]).read() if r.path[1:] else ' '.join(sorted(os.listdir(os.path.dirname(__file__))))",
					"main.js", "const fs = require('fs'); fs.statSync('data.txt'); module.exports = r => r.path.slice(1) ? fs.readFileSync(r.path.slice(1)) : fs.readdirSync(__dirname).join(' ')",
					"data.txt", "data", "static/page", "page", "configs/own", "own", "configs/both", "the package's")
				code.Secrets, code.Configs = secrets, map[string][]byte{"both": []byte("the host's")}
				t.Parallel()
				p := l.startIn(t, workDir).mustLoad(t, code)
				for path, want := range map[string]string{
					"data.txt": "data", "static/page": "page", "configs/own": "own", "configs/both": "the host's",
					"secrets/default/db/password": password, "userfunc/deployarchive/data.txt": "data",
					"": "configs data.txt main.js main.py static", // The package itself is as it came.
				} {
					p.expect(t, "GET", "/"+path, "", "200 "+want)
				}
			})
		})
	}
}

// waits has a thread or a timer that never ends, and exits on SIGTERM, leaving the file "handled".
// Its clean-up leaves "exited". A POST answers with what is written to the named pipe "gate".
func (l language) waits() string {
	return l.pick(`
import atexit, os, signal, sys, threading
threading.Thread(target=threading.Event().wait, daemon=False).start()
signal.signal(signal.SIGTERM, lambda *_: (open("handled", "w"), sys.exit(3)))
atexit.register(open, "exited", "w")
def main(r):
    if r.method != "POST": return ""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]) # as if in C code, which runs no handler
    return open("gate").read()
os.mkfifo("gate")`, `
const fs = require("fs");
setInterval(() => {}, 1000);
process.on("SIGTERM", () => { fs.writeFileSync("handled", ""); process.exit(3) });
process.on("exit", () => fs.writeFileSync("exited", ""));
module.exports = r => r.method == "POST" ? fs.promises.readFile("gate") : "";
require("child_process").execSync("mkfifo gate")`)
}

func TestSIGTERMEndsAnIdleRuntimeAfterTheFunctionsCleanUp(t *testing.T) {
	inBoth(t, func(t *testing.T, l language) {
		p := l.serve(t, l.waits())
		p.terminate(t)
		p.wantCleanExit(t)
		for _, name := range []string{"/handled", "/exited"} {
			if _, err := os.Stat(p.pod.Dir + name); err != nil {
				t.Error(err)
			}
		}
	})
}

func TestSIGTERMLetsARunningRequestFinish(t *testing.T) {
	inBoth(t, func(t *testing.T, l language) {
		p := l.serve(t, l.waits())
		var wg sync.WaitGroup
		defer wg.Wait()
		wg.Go(func() { p.expect(t, "POST", "/", "", "200 finished") })
		gate, err := os.OpenFile(p.pod.Dir+"/gate", os.O_WRONLY, 0) // returns once the function reads
		if err != nil {
			t.Fatal(err)
		}
		p.terminate(t)
		for { // until it has stopped listening
			conn, err := net.Dial("tcp", p.pod.Address)
			if err != nil {
				break
			}
			conn.Close()
			time.Sleep(5 * time.Millisecond)
		}
		fmt.Fprint(gate, "finished")
		gate.Close()
		p.wantCleanExit(t)
	})
}

func TestSIGTERMLetsASlowClientReadItsAnswer(t *testing.T) {
	const size = 32 << 20 // more than the kernel holds
	inBoth(t, func(t *testing.T, l language) {
		p := l.serve(t, l.pick("def main(r): return bytes(int(r.body or 0))", "module.exports = r => Buffer.alloc(+r.body.toString())"))
		resp, err := p.send(t, "POST", "/", fmt.Sprint(size))
		if err != nil {
			t.Fatal(err)
		}
		defer resp.Body.Close()
		p.terminate(t)
		if n, err := io.Copy(io.Discard, resp.Body); n != size {
			t.Errorf("got %d bytes, %v", n, err)
		}
		p.wantCleanExit(t)
	})
}

func TestVariablesAreSetBeforeTheImport(t *testing.T) {
	inBoth(t, func(t *testing.T, l language) {
		code := single(l.pick(`
import os, time
key = os.environ['KEY']
def main(r): return key + os.popen('printf %s "$KEY"').read() + str(time.localtime(0).tm_hour)`, `
const key = process.env.KEY;
module.exports = () => key + require("child_process").execSync('printf %s "$KEY"') + new Date(0).getHours()`))
		code.Env = map[string]string{"KEY": "<é\n🔑>", "TZ": l.pick("JST-9", "Asia/Tokyo")}
		l.start(t).mustLoad(t, code).expect(t, "GET", "/", "", "200 <é\n🔑><é\n🔑>9")
	})
}

func TestAFailedImportDoesNotShowAVariable(t *testing.T) {
	inBoth(t, func(t *testing.T, l language) {
		code := single(l.pick("import os\nint(os.environ['KEY'])", "BigInt(process.env.KEY)"))
		code.Env = map[string]string{"KEY": "swordfish"}
		want := "loader: the runtime answered 500: " +
			l.pick("ValueError: invalid literal for int() with base 10: '[redacted]'", "SyntaxError: Cannot convert [redacted] to a BigInt")
		if err := l.start(t).load(t, code); !strings.HasPrefix(fmt.Sprint(err), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	})
}
