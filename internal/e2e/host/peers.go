//go:build !first

package main

import (
	"github.com/poolmgr/poolmgr"
	"github.com/poolmgr/poolmgr/peers"
)

func addPeers(cfg *poolmgr.Config) (err error) {
	cfg.Peers, err = peers.New(peers.Config{Listen: ":8082"})
	return err
}
