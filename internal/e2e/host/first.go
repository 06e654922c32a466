//go:build first

package main

import "github.com/poolmgr/poolmgr"

func addPeers(*poolmgr.Config) error { return nil }
