// Command grpcecho is both ends of the end-to-end test of gRPC, made with grpc-go.
//
// With no argument it is a runtime: it takes the v2 protocol's load and gRPC on one port, and answers each
// message with the function's name and the message. With an address it is a client, and prints what it sees.
package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/poolmgr/poolmgr/internal/interop"
)

func main() {
	if len(os.Args) < 2 {
		log.Fatal(newRuntime(":8888").ListenAndServe())
	}
	if err := call(os.Stdout, os.Args[1]); err != nil {
		log.Fatal(err)
	}
}

func newRuntime(address string) *http.Server {
	var name atomic.Value
	mux := http.NewServeMux()
	mux.HandleFunc("POST /v2/specialize", func(w http.ResponseWriter, r *http.Request) {
		var load struct{ FunctionName string }
		if err := json.NewDecoder(r.Body).Decode(&load); err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		name.Store(load.FunctionName)
	})
	mux.Handle("/", grpc.NewServer(grpc.ForceServerCodec(interop.Text{}), grpc.UnknownServiceHandler(func(_ any, s grpc.ServerStream) error {
		_, hasDeadline := s.Context().Deadline()
		s.SetTrailer(metadata.Pairs("deadline", fmt.Sprint(hasDeadline)))
		for {
			var message string
			err := s.RecvMsg(&message)
			switch {
			case err == io.EOF:
				return nil
			case message == "fail":
				err = status.Error(codes.FailedPrecondition, "asked to")
			case err == nil:
				err = s.SendMsg(fmt.Sprint(name.Load(), ": ", message))
			}
			if err != nil {
				return err
			}
		}
	})))
	server := &http.Server{Addr: address, Handler: mux, Protocols: new(http.Protocols)}
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetUnencryptedHTTP2(true)
	return server
}

func call(out io.Writer, address string) error {
	conn, err := grpc.NewClient("passthrough:///"+address, grpc.WithNoProxy(),
		grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithDefaultCallOptions(grpc.ForceCodec(interop.Text{})))
	if err != nil {
		return err
	}
	defer conn.Close()
	ctx, cancel := context.WithTimeout(context.Background(), 90*time.Second)
	defer cancel()
	for _, c := range [][2]string{{"/v2/specialize", "other"}, {"/test.Echo/Call", "hi"}, {"/test.Echo/Call", "fail"}} {
		var reply string
		var trailer metadata.MD
		err := conn.Invoke(ctx, c[0], c[1], &reply, grpc.Trailer(&trailer))
		fmt.Fprintf(out, "%s %s: %v %q, deadline %v\n", c[0], c[1], status.Code(err), reply, trailer["deadline"])
	}

	s, err := conn.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, "/test.Echo/Call")
	if err != nil {
		return err
	}
	for _, message := range []string{"one", "two"} { // each answer comes before the next message goes
		var reply string
		if err := s.SendMsg(message); err != nil {
			return err
		}
		if err := s.RecvMsg(&reply); err != nil {
			return err
		}
		fmt.Fprintf(out, "stream: %q\n", reply)
	}
	cancel()
	fmt.Fprintf(out, "stream: %v\n", status.Code(s.RecvMsg(new(string))))
	return nil
}
