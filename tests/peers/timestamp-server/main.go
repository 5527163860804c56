// Sigstore's time-stamp authority on a loopback port, with keys that it makes in memory.
// Its own command would also open a fixed metrics port on every interface, and ask NTP servers.
package main

import (
	"flag"
	"log"
	"time"

	"github.com/sigstore/timestamp-authority/v2/pkg/server"
	"github.com/spf13/viper"
)

func main() {
	port := flag.Int("port", 0, "the port to listen on")
	flag.Parse()
	viper.Set("timestamp-signer", "memory")
	viper.Set("timestamp-signer-hash", "sha256")
	viper.Set("max-request-body-size", 1<<20)
	viper.Set("default-policy-oid", "1.3.6.1.4.1.57264.2")
	log.Fatal(server.NewRestAPIServer("127.0.0.1", *port, []string{"http"}, false, time.Minute, time.Minute).Serve())
}
