// Package replicas is the simulation of whole Managers that have Config.Peers, beside some that
// have none. It has only tests.
package replicas
