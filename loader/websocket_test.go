package loader_test

import (
	"net"
	"net/http"
	"syscall"
	"testing"

	"github.com/poolmgr/poolmgr/loader"
)

var withEvents = loader.Code{Bytes: hello.Bytes, WebSocketEvents: true}

func TestTheSidecarAnswersWebSocketEventsFromBeforeTheCodeLoads(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	r := newRig(t, true)
	r.sidecar.Listen = func(_, address string) (net.Listener, error) {
		if address != "127.0.0.1:8000" {
			t.Errorf("the sidecar listens on %s", address)
		}
		return listener, nil
	}
	sendEvents := func(http.ResponseWriter, *http.Request) {
		for path, want := range map[string]int{"/wsevent/start": 200, "/wsevent/end": 200, "/v1/load": 404} {
			resp, err := http.Get("http://" + listener.Addr().String() + path)
			if err != nil {
				t.Error(err)
				return
			}
			if resp.Body.Close(); resp.StatusCode != want {
				t.Errorf("%s answered %d, want %d", path, resp.StatusCode, want)
			}
		}
	}
	r.answer = sendEvents
	r.mustLoad(withEvents)
	r.wantCalls(helloCall)
	sendEvents(nil, nil)
}

func TestAPortInUseFailsOnlyAFunctionThatAsksForWebSocketEvents(t *testing.T) {
	taken := func() *rig {
		r := newRig(t, true)
		r.sidecar.Listen = func(string, string) (net.Listener, error) { return nil, syscall.EADDRINUSE }
		return r
	}
	taken().mustLoad(hello)
	r := taken()
	wantError(t, r.load(withEvents), unmarked, "Code.WebSocketEvents needs a port that is free")
	r.wantCalls()
}

func TestAPodWithNoSidecarIgnoresWebSocketEvents(t *testing.T) {
	r := newRig(t, false)
	r.mustLoad(withEvents)
	r.wantCalls(helloCall)
}
