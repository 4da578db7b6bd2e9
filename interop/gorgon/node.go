package gorgon

import (
	"errors"
	"fmt"
	"slices"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep-ml/lockstep/graph"
)

var errNilNode = errors.New("a node is nil")

var dtypes = map[tensor.Dtype]graph.DType{
	tensor.Float32: graph.F32, tensor.Float64: graph.F64, tensor.Bool: graph.Bool,
	tensor.Int32: graph.I32, tensor.Int64: graph.I64, tensor.Int: graph.I64,
}

// Name is what a job and its sessions call a node's tensor. That is the node's own name, if it is the first
// in its graph to bear it. Otherwise the node's ID is added, as in "w#7", or "node#7" if it has no name.
func Name(n *gorgonia.Node) string {
	if n == nil {
		return ""
	}
	name := n.Name()
	if n.Graph() == nil {
		return name
	}
	switch place := slices.Index(n.Graph().ByName(name), n); {
	case place < 0:
		name = "node"
	case place == 0 && name != LearningRate:
		return name
	}
	return fmt.Sprintf("%s#%d", name, n.ID())
}

// dependencies lists the roots and all that they are made from, operands first. It stops at known nodes.
func dependencies(roots gorgonia.Nodes, known func(*gorgonia.Node) bool) (gorgonia.Nodes, error) {
	var order gorgonia.Nodes
	seen := map[*gorgonia.Node]bool{}
	var visit func(nodes gorgonia.Nodes) error
	visit = func(nodes gorgonia.Nodes) error {
		for _, n := range nodes {
			if n == nil {
				return errNilNode
			}
			if seen[n] || known(n) {
				continue
			}
			seen[n] = true
			operands, err := operandsOf(n)
			if err == nil {
				err = visit(operands)
			}
			if err != nil {
				return err
			}
			order = append(order, n)
		}
		return nil
	}
	err := visit(roots)
	return order, err
}

// typeOf is a node's dtype and shape.
func typeOf(n *gorgonia.Node) (graph.DType, []int, error) {
	if n == nil {
		return 0, nil, errNilNode
	}
	if n.Type() == nil {
		return 0, nil, fmt.Errorf("%q is a statement, which has no value", Name(n))
	}
	d, ok := dtypes[n.Dtype()]
	switch shape := n.Shape(); {
	case !ok:
		return 0, nil, fmt.Errorf("%q holds %v, which Lockstep has no dtype for", Name(n), n.Dtype())
	case n.IsVar() && !n.IsScalar() && len(shape) == 0:
		return 0, nil, fmt.Errorf("%q has no shape; give it one with gorgonia.WithShape", Name(n))
	default:
		return d, shape, nil
	}
}

func elements(shape []int) int {
	count := 1
	for _, size := range shape {
		count *= size
	}
	return count
}

// withoutOnes is what a vector has in common with its row and its column, which Gorgonia takes for one another.
func withoutOnes(shape []int) []int {
	return slices.DeleteFunc(slices.Clone(shape), func(size int) bool { return size == 1 })
}

func alike(a, b []int) bool { return slices.Equal(withoutOnes(a), withoutOnes(b)) }
