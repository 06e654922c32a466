package loader_test

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/poolmgr/poolmgr/loader"
)

var withEnv = loader.Code{Bytes: hello.Bytes, Env: map[string]string{"KEY": "swordfish", "_none": ""}}

const envCall = `POST /v2/specialize {"filepath":"/userfunc/deployarchive","functionName":"","env":{"KEY":"swordfish","_none":""}}`

func knowsEnv(code int, body string) http.HandlerFunc {
	return func(w http.ResponseWriter, req *http.Request) {
		w.Header().Set("Poolmgr-Env", "1")
		status(code, body)(w, req)
	}
}

func TestVariablesReachTheRuntimeAndNothingElse(t *testing.T) {
	bothWays(t, "", func(r *rig) {
		r.answer = knowsEnv(200, "")
		r.mustLoad(withEnv)
		r.wantCalls(envCall)
		r.wantFiles(helloFile)
		r.wantHidden(fmt.Errorf("%#v", withEnv), "swordfish")
	})
}

func TestVariablesGetThroughAMesh(t *testing.T) {
	r := newRig(t, true)
	r.answer = knowsEnv(200, "")
	r.behindMesh()
	r.mustLoad(withEnv)
	r.wantCalls(envCall)
}

// behindMesh puts a proxy that sends its own 100 before the sidecar, once the pod has booted.
func (r *rig) behindMesh() {
	proxy := serve(r.T, mesh{status: 503, eager: true}.before(r.pod.LoaderAddress))
	for range bootCalls {
		resp, err := proxy.Client().Get(proxy.URL)
		if err != nil {
			r.Fatal(err)
		}
		resp.Body.Close()
	}
	r.pod.LoaderAddress = address(proxy)
}

func TestALoadWithVariablesFailsClearlyAndShowsNoValue(t *testing.T) {
	for want, answer := range map[string]http.HandlerFunc{
		"the runtime answered 500: bad key [redacted]": knowsEnv(500, "bad key swordfish"),
		"the runtime does not know Code.Env":           status(200, ""),
		"500 with no Poolmgr-Env header: no KEY":       status(500, "no KEY"),
	} {
		bothWays(t, want, func(r *rig) {
			r.answer = answer
			err := r.load(withEnv)
			wantError(r, err, unmarked, want)
			r.wantHidden(err, "swordfish")
		})
	}
}

func TestASidecarOfTheFirstReleaseIsNotGivenVariablesToDrop(t *testing.T) {
	for _, meshed := range []bool{false, true} {
		r := newRig(t, true)
		r.pod.LoaderAddress = address(serve(t, func(w http.ResponseWriter, req *http.Request) {
			if req.URL.Path != "/v1/load" {
				status(404, `{"kind":"bad-pod","message":"the sidecar knows only POST /v1/load; update its image"}`)(w, req)
				return
			}
			req.Header.Del("Expect") // so that its 100 has no header
			r.sidecar.ServeHTTP(w, req)
		}))
		if meshed {
			r.behindMesh()
		}
		wantError(t, r.load(withEnv), unmarked, "the sidecar does not know Code.Env; update its image")
		r.mustLoad(hello)
		r.wantCalls(helloCall)
	}
}

func TestBadVariablesAreRefusedWithoutTheirValues(t *testing.T) {
	many := map[string]string{}
	for i := range 257 {
		many[fmt.Sprint("V", i)] = "HUSH"
	}
	for _, c := range []struct {
		env      map[string]string
		protocol loader.Protocol
		want     string
	}{
		{env: map[string]string{"KEY=HUSH": ""}, want: `a name that goes wrong after "KEY"`},
		{env: map[string]string{"KEY\x00": "HUSH"}, want: `a name that goes wrong after "KEY"`},
		{env: map[string]string{"1A": "HUSH"}, want: "no digit first"},
		{env: map[string]string{"": "HUSH"}, want: "a name"},
		{env: map[string]string{"KEY": "HUSH\x00"}, want: "the value of KEY must be UTF-8 with no NUL"},
		{env: map[string]string{"KEY": "HUSH\xff"}, want: "the value of KEY must be UTF-8"},
		{env: map[string]string{"K": strings.Repeat("HUSH", 16<<10)}, want: "limit of 65536 bytes"},
		{env: many, want: "257 variables"},
		{env: map[string]string{"KEY": "HUSH"}, protocol: loader.V1, want: "V1 cannot carry Code.Env"},
	} {
		r := newRig(t, false)
		err := r.load(loader.Code{Bytes: hello.Bytes, Env: c.env, Protocol: c.protocol})
		wantError(t, err, unmarked, c.want)
		r.wantHidden(err, "HUSH")
		r.wantCalls()
	}
}
