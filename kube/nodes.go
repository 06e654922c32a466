package kube

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"syscall"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/poolmgr/poolmgr/backend"
)

var _ backend.Nodes = (*cluster)(nil)

// Probe prefers the sidecar, since a runtime may serve one connection at a time.
func (c *cluster) Probe(ctx context.Context, pod backend.Pod) error {
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", cmp.Or(pod.LoaderAddress, pod.DirectAddress))
	if err == nil {
		conn.Close()
	} else if isSilence(err) {
		return fmt.Errorf("kube: probe pod %s: %w", pod.Name, err)
	}
	return nil
}

// isSilence tells a dial that got no answer from a refusal, and from trouble on this side.
func isSilence(err error) bool {
	return errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded) || errors.Is(err, os.ErrDeadlineExceeded) ||
		errors.Is(err, syscall.ETIMEDOUT) || errors.Is(err, syscall.EHOSTUNREACH) || errors.Is(err, syscall.ENETUNREACH)
}

// avoid keeps a pod off the nodes. A pod may go where any one of its terms allows, so each term
// gets all of the requirements. A requirement on a field takes only one value.
func avoid(spec *corev1.PodSpec, nodes []string) {
	if len(nodes) == 0 {
		return
	}
	var extra []corev1.NodeSelectorRequirement
	require := func(operator corev1.NodeSelectorOperator, node string) {
		extra = append(extra, corev1.NodeSelectorRequirement{Key: metav1.ObjectNameField, Operator: operator, Values: []string{node}})
	}
	for _, node := range nodes {
		require(corev1.NodeSelectorOpNotIn, node)
	}
	// A pod that names its node passes the scheduler by, and would not be reported as unschedulable.
	if slices.Contains(nodes, spec.NodeName) {
		require(corev1.NodeSelectorOpIn, spec.NodeName)
		spec.NodeName = ""
	}
	spec.Affinity = cmp.Or(spec.Affinity, &corev1.Affinity{})
	spec.Affinity.NodeAffinity = cmp.Or(spec.Affinity.NodeAffinity, &corev1.NodeAffinity{})
	required := &spec.Affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution
	if *required == nil {
		*required = &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{{MatchFields: extra}}}
		return
	}
	for i, term := range (*required).NodeSelectorTerms {
		if len(term.MatchExpressions)+len(term.MatchFields) > 0 { // an empty term allows no node, and must go on so
			(*required).NodeSelectorTerms[i].MatchFields = slices.Concat(term.MatchFields, extra)
		}
	}
}
