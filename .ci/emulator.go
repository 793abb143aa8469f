// The Bigtable emulator as a command. Debian ships its server only as a library.
package main

import (
	"flag"
	"fmt"
	"log"
	"net"

	"cloud.google.com/go/bigtable/bttest"
)

func main() {
	host := flag.String("host", "127.0.0.1", "the address to listen on")
	port := flag.String("port", "0", "the port to listen on; 0 takes a free one")
	flag.Parse()
	server, err := bttest.NewServer(net.JoinHostPort(*host, *port))
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println("Bigtable emulator running on", server.Addr)
	select {}
}
