// Package runtimetest checks runtimes together with the loader. The example runtimes are tested
// wherever python3 and node are installed.
//
// Fission's own runtimes are not part of this project. Each of their tests is skipped unless its
// variable names one:
//
//	POOLMGR_E2E_NODE_IMAGE    an image of the node runtime
//	POOLMGR_E2E_BINARY_IMAGE  an image of the binary runtime
//	POOLMGR_E2E_NODE_COMMAND  a command that starts the node runtime, such as "node /abs/server.js"
//
// The images also need the cluster of package e2e. The command runs on the local backend. That
// runtime listens on every address of the machine and runs any code that it is pointed to, so use
// it only where nobody else can reach it.
package runtimetest
