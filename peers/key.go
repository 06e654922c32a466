package peers

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/hex"
	"errors"
)

var errWrongKey = errors.New("the instance there holds another key than the one that was published")

// newCertificate makes a key, and returns its fingerprint and a certificate that only carries it.
func newCertificate() (*tls.Certificate, string, error) {
	public, private, err := ed25519.GenerateKey(nil)
	if err != nil {
		return nil, "", err
	}
	blank := new(x509.Certificate)
	der, err := x509.CreateCertificate(rand.Reader, blank, blank, public, private)
	if err != nil {
		return nil, "", err
	}
	return &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: private}, fingerprint(public), nil
}

func fingerprint(key ed25519.PublicKey) string {
	sum := sha256.Sum256(key)
	return hex.EncodeToString(sum[:])
}

// keyOf returns the fingerprint of the key that the other end showed, or "" if it is not of our kind.
func keyOf(state tls.ConnectionState) string {
	if len(state.PeerCertificates) > 0 {
		if key, ok := state.PeerCertificates[0].PublicKey.(ed25519.PublicKey); ok {
			return fingerprint(key)
		}
	}
	return ""
}

// tlsConfig is for either end of a connection, and accepts only an other end whose key is trusted.
func tlsConfig(certificate *tls.Certificate, trusted func(key string) bool) *tls.Config {
	return &tls.Config{
		MinVersion:             tls.VersionTLS13,
		NextProtos:             []string{"h2"},
		Certificates:           []tls.Certificate{*certificate},
		SessionTicketsDisabled: true, // every connection proves its key afresh

		// These two skip chains, names and dates. The handshake still makes the other end sign
		// with the key that VerifyConnection checks.
		InsecureSkipVerify: true,
		ClientAuth:         tls.RequireAnyClientCert,
		VerifyConnection: func(state tls.ConnectionState) error {
			if key := keyOf(state); key == "" || !trusted(key) {
				return errWrongKey
			}
			if state.NegotiatedProtocol != "h2" {
				return errors.New("the other end does not speak HTTP/2")
			}
			return nil
		},
	}
}
