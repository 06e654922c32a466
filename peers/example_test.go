package peers_test

import (
	"context"
	"fmt"
	"io"
	"log"

	"github.com/poolmgr/poolmgr/peers"
)

// A host only calls New, and gives the result to its Manager. The rest is what two Managers do
// with theirs, except that they learn each other's contacts from their heartbeats.
func Example() {
	config := peers.Config{Listen: "127.0.0.1:0"} // in a pod, ":8082"
	a, err := peers.New(config)
	if err != nil {
		log.Fatal(err)
	}
	defer a.Close()
	b, err := peers.New(config)
	if err != nil {
		log.Fatal(err)
	}
	defer b.Close()

	echo := func(_ string, stream io.ReadWriteCloser) { _, _ = io.Copy(stream, stream) }
	contactA, err := a.Listen(func(string) bool { return false }, echo)
	if err != nil {
		log.Fatal(err)
	}
	contactB, err := b.Listen(func(key string) bool { return key == contactA.Key }, echo)
	if err != nil {
		log.Fatal(err)
	}

	stream, err := a.Dial(context.Background(), contactB)
	if err != nil {
		log.Fatal(err)
	}
	defer stream.Close()
	fmt.Fprintln(stream, "hello")
	var answer string
	if _, err := fmt.Fscanln(stream, &answer); err != nil {
		log.Fatal(err)
	}
	fmt.Println(answer)
	// Output: hello
}
