package gorgon_test

import (
	"maps"
	"math"
	"testing"

	"github.com/stretchr/testify/require"
	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep-ml/lockstep/interop/gorgon"
)

type (
	unaryOp  = func(*G.Node) (*G.Node, error)
	binaryOp = func(a, b *G.Node) (*G.Node, error)
)

// listed is a value of the sketch's dtype with the given elements.
func (s *sketch) listed(values ...float64) *tensor.Dense {
	t := tensor.New(tensor.Of(s.dtype), tensor.WithShape(len(values)))
	for i, x := range values {
		t.Set(i, s.number(x))
	}
	return t
}

func elementwiseCases() map[string]expression {
	cases := map[string]expression{}
	for name, op := range map[string]unaryOp{
		"abs": G.Abs, "neg": G.Neg, "sin": G.Sin, "cos": G.Cos, "exp": G.Exp, "square": G.Square, "cube": G.Cube,
		"tanh": G.Tanh, "sigmoid": G.Sigmoid, "expm1": G.Expm1, "softplus": G.Softplus, "mish": G.Mish, "rectify": G.Rectify,
		"leaky": func(x *G.Node) (*G.Node, error) { return G.LeakyRelu(x, 0.1) },
	} {
		cases[name] = func(s *sketch) *G.Node { return must(op(s.learn(s.listed(-3, -0.4, 0, 0.7, 2)))) }
	}
	for name, op := range map[string]unaryOp{"log2": G.Log2, "inverse sqrt": G.InverseSqrt} {
		cases[name] = func(s *sketch) *G.Node { return must(op(s.batch(3, 2))) }
	}
	for name, op := range map[string]unaryOp{"log": G.Log, "log1p": G.Log1p, "sqrt": G.Sqrt, "inverse": G.Inverse} {
		cases[name] = func(s *sketch) *G.Node { return must(op(s.positive(3, 2))) }
	}
	for name, op := range map[string]unaryOp{"sign": G.Sign, "floor": G.Floor, "ceil": G.Ceil} {
		cases[name] = func(s *sketch) *G.Node { return must(op(s.variable(s.listed(-1e30, -2, -1.5, 0, 0.2, 3, 1e30)))) }
	}
	for name, op := range map[string]binaryOp{"add": G.Add, "sub": G.Sub, "mul": G.HadamardProd, "div": G.HadamardDiv, "pow": G.Pow} {
		cases[name] = func(s *sketch) *G.Node { return must(op(s.positive(3, 2), s.positive(3, 2))) }
		cases[name+" of scalars"] = func(s *sketch) *G.Node { return must(op(s.positive(), s.positive())) }
		cases[name+" with a scalar"] = func(s *sketch) *G.Node { return must(op(s.positive(3, 2), s.positive())) }
		cases[name+" with a constant"] = func(s *sketch) *G.Node { return must(op(s.positive(4), s.constant(3))) }
	}
	for name, op := range map[string]binaryOp{"min between": G.MinBetween, "max between": G.MaxBetween} {
		cases[name] = func(s *sketch) *G.Node { return must(op(s.learn(s.listed(1, 2, 3)), s.learn(s.listed(3, 2, 1)))) }
	}
	for name, op := range map[string]func(a, b *G.Node, same bool) (*G.Node, error){
		"lt": G.Lt, "lte": G.Lte, "gt": G.Gt, "gte": G.Gte, "eq": G.Eq, "ne": G.Ne,
	} {
		for kind, same := range map[string]bool{" as bools": false, " as numbers": true} {
			cases[name+kind] = func(s *sketch) *G.Node {
				return must(op(s.variable(s.listed(1, 2, 3)), s.variable(s.listed(3, 2, 1)), same))
			}
		}
	}
	return cases
}

var linearCases = map[string]expression{
	"matrix by matrix": func(s *sketch) *G.Node { return must(G.Mul(s.weight(5, 3), s.weight(3, 4))) },
	"matrix by vector": func(s *sketch) *G.Node { return must(G.Mul(s.weight(5, 3), s.weight(3))) },
	"matrix by column": func(s *sketch) *G.Node { return must(G.Mul(s.weight(5, 3), s.weight(3, 1))) },
	"vector by matrix": func(s *sketch) *G.Node { return must(G.Mul(s.weight(3), s.weight(3, 4))) },
	"inner product":    func(s *sketch) *G.Node { return must(G.Mul(s.weight(3), s.weight(3))) },
	"outer product":    func(s *sketch) *G.Node { return must(G.OuterProd(s.batch(3), s.batch(4))) },
	"batched":          func(s *sketch) *G.Node { return must(G.BatchedMatMul(s.weight(2, 3, 4), s.weight(2, 4, 5))) },
	"batched, flipped": func(s *sketch) *G.Node {
		return must(G.BatchedMatMul(s.weight(2, 3, 4), s.weight(2, 5, 4), false, true))
	},
	"tensordot": func(s *sketch) *G.Node {
		return must(G.Tensordot([]int{0, 2}, []int{1, 0}, s.batch(2, 3, 4), s.batch(4, 2, 5)))
	},
	"sum":             func(s *sketch) *G.Node { return must(G.Sum(s.weight(3, 4))) },
	"sum along":       func(s *sketch) *G.Node { return must(G.Sum(s.weight(3, 4), 0)) },
	"mean":            func(s *sketch) *G.Node { return must(G.Mean(s.weight(5, 4))) },
	"mean along":      func(s *sketch) *G.Node { return must(G.Mean(s.weight(3, 4), 1)) },
	"max along":       func(s *sketch) *G.Node { return must(G.Max(s.weight(3, 4), 1)) },
	"max with a tie":  func(s *sketch) *G.Node { return must(G.Max(s.learn(s.listed(2, -1, 2)))) },
	"norm":            func(s *sketch) *G.Node { return must(G.Norm(s.weight(3, 4), 1, 2)) },
	"softmax":         func(s *sketch) *G.Node { return must(G.SoftMax(s.weight(3, 4))) },
	"softmax along":   func(s *sketch) *G.Node { return must(G.SoftMax(s.weight(3, 4), 0)) },
	"softmax, column": func(s *sketch) *G.Node { return must(G.SoftMax(s.batch(4, 1))) },
	"log softmax":     func(s *sketch) *G.Node { return must(G.LogSoftMax(s.weight(3, 4))) },
	"log of softmax":  func(s *sketch) *G.Node { return must(G.Log(must(G.SoftMax(s.weight(4))))) },
	"cross-entropy":   func(s *sketch) *G.Node { return must(G.BinaryXent(must(G.Sigmoid(s.weight(3, 2))), s.batch(3, 2))) },
}

var shapeCases = map[string]expression{
	"vector and column": func(s *sketch) *G.Node { return must(G.Add(s.batch(4), s.batch(4, 1))) },
	"row and vector":    func(s *sketch) *G.Node { return must(G.Sub(s.batch(1, 4), s.batch(4))) },
	"broadcast a row":   func(s *sketch) *G.Node { return must(G.BroadcastAdd(s.weight(5, 3), s.weight(1, 3), nil, []byte{0})) },
	"broadcast a vector": func(s *sketch) *G.Node {
		return must(G.BroadcastHadamardProd(s.weight(5), s.weight(5, 3), []byte{1}, nil))
	},
	"broadcast both": func(s *sketch) *G.Node {
		return must(G.BroadcastSub(s.weight(5, 1), s.weight(1, 3), []byte{1}, []byte{0}))
	},
	"repeat": func(s *sketch) *G.Node {
		repeated, _, err := G.Broadcast(s.batch(2, 3), s.batch(2, 3), G.NewBroadcastPattern([]byte{0}, nil))
		return must(repeated, err)
	},
	"reshape":     func(s *sketch) *G.Node { return must(G.Reshape(s.weight(3, 4), tensor.Shape{2, 6})) },
	"transpose":   func(s *sketch) *G.Node { return must(G.Transpose(s.weight(2, 3, 4), 1, 2, 0)) },
	"concat":      func(s *sketch) *G.Node { return must(G.Concat(1, s.weight(3, 2), s.weight(3, 4))) },
	"concat rows": func(s *sketch) *G.Node { return must(G.Concat(0, s.weight(2, 3), s.weight(1, 3), s.weight(2, 3))) },
	"row":         func(s *sketch) *G.Node { return must(G.Slice(s.weight(4, 3), G.S(2))) },
	"columns":     func(s *sketch) *G.Node { return must(G.Slice(s.weight(4, 5), nil, G.S(1, 4))) },
	"element":     func(s *sketch) *G.Node { return must(G.Slice(s.weight(4), G.S(3))) },
	"every other": func(s *sketch) *G.Node { return must(G.Slice(s.weight(7, 2), G.S(1, 5, 2))) },
	"size":        func(s *sketch) *G.Node { return must(G.SizeOf(1, s.batch(3, 4))) },
	"identity":    func(s *sketch) *G.Node { return must(G.ApplyOp(G.Iop{}, s.batch(3))) },
	"to integers": func(s *sketch) *G.Node { return must(G.ConvType(s.variable(s.listed(-1.5, 2.7)), s.dtype, tensor.Int)) },
	"one-hot":     func(s *sketch) *G.Node { return must(G.HadamardProd(s.weight(4), G.OneHotVector(2, 4, s.dtype))) },
	"broadcast twice": func(s *sketch) *G.Node {
		return must(G.BroadcastAdd(s.batch(4, 3, 6), s.batch(6), nil, []byte{0, 1}))
	},
	"unconcat": func(s *sketch) *G.Node {
		halves, err := G.Unconcat(s.weight(4, 6), 1, 2)
		return must(G.HadamardProd(must(halves[0], err), halves[1]))
	},
	"by indices": func(s *sketch) *G.Node {
		return must(G.ByIndices(s.weight(4, 3), s.variable(dense([]int{3, 0, 1}, 3)), 0))
	},
	"columns by indices": func(s *sketch) *G.Node {
		return must(G.ByIndices(s.batch(4, 3), G.NewConstant(dense([]int{2, 0}, 2)), 1))
	},
}

func TestOpsAgreeWithTheTapeMachine(t *testing.T) { opsAgree(t, onHost(dp(1)), onHost(dp(2))) }

func TestGPUOpsAgreeWithTheTapeMachine(t *testing.T) { opsAgree(t, onGPU(t), onGPU(t)) }

func opsAgree(t *testing.T, forF32, forF64 place) {
	cases := elementwiseCases()
	maps.Copy(cases, linearCases)
	maps.Copy(cases, shapeCases)
	for name, e := range cases {
		t.Run(name, func(t *testing.T) {
			requireAgreement(t, tensor.Float32, forF32, e)
			requireAgreement(t, tensor.Float64, forF64, e)
		})
	}
}

func evaluate(t *testing.T, ranks int, batch G.Nodes, nodes ...*G.Node) (values [][]float64) {
	session := openModel(t, gorgon.Model{Batch: batch, Outputs: nodes}, onHost(dp(ranks)))
	defer session.Close()
	require.NoError(t, session.Step(t.Context()))
	for _, n := range nodes {
		values = append(values, read(t, session, whole, gorgon.Name(n)))
	}
	return values
}

// Gorgonia's symbolic gradients of these two are wrong, so the formulas are the reference.
func TestGradientsOfLog2AndInverseSqrt(t *testing.T) {
	s := newSketch(tensor.Float64)
	x, y := s.learn(4.0), s.learn(4.0)
	s.Loss = must(G.Add(must(G.Log2(x)), must(G.InverseSqrt(y))))
	session := openModel(t, s.Model, onHost(nil))
	defer session.Close()
	require.NoError(t, session.SetFloat(gorgon.LearningRate, 1))
	require.NoError(t, session.Step(t.Context()))
	require.InDelta(t, 4-1/(4*math.Ln2), read(t, session, whole, x.Name())[0], 1e-12)
	require.InDelta(t, 4+1.0/16, read(t, session, whole, y.Name())[0], 1e-12)
}

// Gorgonia's tape machine skips At, so the element itself is the reference.
func TestAt(t *testing.T) {
	x := G.NodeFromAny(G.NewGraph(), dense([]float64{1, 2, 3, 4, 5, 6}, 3, 2))
	require.Equal(t, [][]float64{{5}}, evaluate(t, 2, G.Nodes{x}, must(G.At(x, 2, 0))))
}

func TestAnEmbeddingAddsTheGradientsOfARepeatedIndex(t *testing.T) {
	s := newSketch(tensor.Float64)
	table, indices := s.learn(s.draw(0, 0, 3, 2)), s.variable(dense([]int{1, 1, 2, 1, 2}, 5))
	s.Batch, s.Loss = G.Nodes{indices}, must(G.Sum(must(G.ByIndices(table, indices, 0))))
	session := openModel(t, s.Model, onHost(dp(2)))
	defer session.Close()
	require.NoError(t, session.SetFloat(gorgon.LearningRate, 1))
	require.NoError(t, session.Step(t.Context()))
	require.Equal(t, []float64{0, 0, -3, -3, -2, -2}, read(t, session, whole, table.Name()))
}

func TestComposedFunctionsKeepTheirPrecision(t *testing.T) {
	s := newSketch(tensor.Float64)
	points := []float64{-0.999, -1e-20, 1e-12, 1e-5, 30, 700}
	x := s.variable(s.listed(points...))
	got := evaluate(t, 1, nil, must(G.Log1p(x)), must(G.Expm1(x)), must(G.Softplus(must(G.Neg(x)))))
	for i, p := range points {
		require.InEpsilon(t, math.Log1p(p), got[0][i], 1e-14)
		require.InEpsilon(t, math.Expm1(p), got[1][i], 1e-14)
		require.InEpsilon(t, math.Log1p(math.Exp(-p)), got[2][i], 1e-14)
	}
}

func TestRandomNodesHaveTheirDistributions(t *testing.T) {
	const count = 20000
	g := G.NewGraph()
	nodes := G.Nodes{ // Gorgonia takes random nodes of one shape for the same
		G.UniformRandomNode(g, tensor.Float32, 1, 4, count),
		G.GaussianRandomNode(g, tensor.Float64, -1, 2, count),
		G.BinomialRandomNode(g, tensor.Float64, 4, 0.25, count, 1),
	}
	got := evaluate(t, 1, nil, nodes...)
	require.Equal(t, got, evaluate(t, 2, nil, nodes...))
	for i, want := range []struct{ mean, variance float64 }{{2.5, 0.75}, {-1, 4}, {1, 0.75}} {
		var mean, variance float64
		for _, x := range got[i] {
			mean, variance = mean+x/count, variance+(x-want.mean)*(x-want.mean)/count
		}
		require.InDelta(t, want.mean, mean, 0.05)
		require.InEpsilon(t, want.variance, variance, 0.05)
	}
}

func TestDropout(t *testing.T) {
	s := newSketch(tensor.Float64)
	x := s.batch(1000)
	y := must(G.Dropout(x, 0.2))
	gradients, err := G.Grad(must(G.Sum(y)), x)
	require.NoError(t, err)

	got, dropped := evaluate(t, 1, s.Batch, x, y, gradients[0]), 0
	require.Equal(t, got, evaluate(t, 3, s.Batch, x, y, gradients[0]))
	for i, slope := range got[2] {
		require.Contains(t, []float64{0, 1.25}, slope)
		require.InDelta(t, slope*got[0][i], got[1][i], 1e-12)
		if slope == 0 {
			dropped++
		}
	}
	require.InDelta(t, 200, dropped, 50)

	require.NoError(t, y.Op().(G.TrainModeOp).SetTraining(false))
	require.Equal(t, got[0], evaluate(t, 1, nil, y)[0])
}
