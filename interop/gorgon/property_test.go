package gorgon_test

import (
	"slices"
	"testing"

	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"
	"pgregory.net/rapid"
)

// A move makes a matrix from x, and perhaps from another of x's shape. No move can overflow.
type move func(s *sketch, x, other *G.Node, size int) *G.Node

func applying(op unaryOp) move {
	return func(_ *sketch, x, _ *G.Node, _ int) *G.Node { return must(op(x)) }
}

func combining(op binaryOp) move {
	return func(_ *sketch, x, other *G.Node, _ int) *G.Node { return must(op(x, other)) }
}

var moves = []move{
	applying(G.Tanh), applying(G.Sigmoid), applying(G.Sin), applying(G.Softplus), applying(G.Rectify),
	combining(G.Add), combining(G.Sub), combining(G.HadamardProd),
	func(s *sketch, x, other *G.Node, _ int) *G.Node {
		return must(G.HadamardDiv(x, must(G.Add(must(G.Square(other)), s.constant(2)))))
	},
	func(s *sketch, x, _ *G.Node, _ int) *G.Node { return must(G.Mul(x, s.weight())) },
	func(s *sketch, x, _ *G.Node, size int) *G.Node { return s.layer(x, size) },
	func(s *sketch, x, _ *G.Node, size int) *G.Node { return must(G.Mul(s.weight(size, x.Shape()[0]), x)) },
	func(_ *sketch, x, _ *G.Node, _ int) *G.Node { return must(G.Transpose(x)) },
	// The tape machine may overwrite a value through its reshaped view, so a copy is reshaped.
	func(s *sketch, x, _ *G.Node, _ int) *G.Node {
		return must(G.Reshape(must(G.Mul(x, s.constant(0.5))), tensor.Shape{x.Shape()[1], x.Shape()[0]}))
	},
	func(_ *sketch, x, other *G.Node, size int) *G.Node { return must(G.Concat(size%2, x, other)) },
	func(_ *sketch, x, _ *G.Node, _ int) *G.Node {
		return must(G.Slice(x, G.S(x.Shape()[0]-2, x.Shape()[0])))
	},
	func(_ *sketch, x, other *G.Node, size int) *G.Node {
		return must(G.BroadcastSub(x, must(G.Mean(other, size%2)), nil, []byte{byte(size % 2)}))
	},
}

type choice struct{ Move, Operand, Other, Size int }

// randomExpression builds the same graph each time. The loss depends on every node.
func randomExpression(rows, columns int, choices []choice) expression {
	return func(s *sketch) *G.Node {
		nodes := G.Nodes{s.weight(rows, columns), s.weight(rows, columns)}
		for _, c := range choices {
			x := nodes[len(nodes)-1-c.Operand%len(nodes)]
			peers := slices.DeleteFunc(slices.Clone(nodes), func(n *G.Node) bool { return !n.Shape().Eq(x.Shape()) })
			nodes = append(nodes, moves[c.Move](s, x, peers[c.Other%len(peers)], c.Size))
		}
		var terms G.Nodes
		for _, n := range nodes {
			terms = append(terms, must(G.Sum(must(G.HadamardProd(n, s.variable(s.draw(-1, 1, n.Shape()...)))))))
		}
		return must(G.ReduceAdd(terms))
	}
}

func TestRandomGraphsAgreeWithTheTapeMachine(t *testing.T) {
	size := rapid.IntRange(2, 5)
	choices := rapid.SliceOfN(rapid.Custom(func(t *rapid.T) choice {
		return choice{rapid.IntRange(0, len(moves)-1).Draw(t, "move"), rapid.IntRange(0, 3).Draw(t, "operand"),
			rapid.IntRange(0, 7).Draw(t, "other"), size.Draw(t, "size")}
	}), 1, 8)
	rapid.Check(t, func(t *rapid.T) {
		e := randomExpression(size.Draw(t, "rows"), size.Draw(t, "columns"), choices.Draw(t, "choices"))
		requireAgreement(t, tensor.Float64, onHost(dp(rapid.IntRange(1, 3).Draw(t, "ranks"))), e)
	})
}
