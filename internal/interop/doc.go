// Package interop tests the library against other projects' clients and servers. It is a module of
// its own, so that they stay out of the library's go.mod.
package interop
