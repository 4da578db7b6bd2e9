package gorgon_test

import (
	"context"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
	G "gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/interop/gorgon"
)

func meanSquare(x, y *G.Node) *G.Node { return must(G.Mean(must(G.Square(must(G.Sub(x, y)))))) }

func (s *sketch) layer(x *G.Node, width int) *G.Node {
	w := s.learn(s.draw(-0.1, 0.1, x.Shape()[1], width))
	return must(G.BroadcastAdd(must(G.Mul(x, w)), s.weight(1, width), nil, []byte{0}))
}

// mlp classifies with rectified layers and a softmax.
func mlp(batch int, widths ...int) expression {
	return func(s *sketch) *G.Node {
		x, last := s.batch(batch, widths[0]), len(widths)-1
		for _, width := range widths[1:last] {
			x = must(G.Rectify(s.layer(x, width)))
		}
		scores := must(G.LogSoftMax(s.layer(x, widths[last])))
		return must(G.Neg(must(G.Mean(must(G.HadamardProd(scores, s.batch(batch, widths[last])))))))
	}
}

// charRNN is an LSTM over one sentence, in vectors, with an embedding that is sliced for each character.
func charRNN(s *sketch) *G.Node {
	const letters, embedded, hidden = 5, 3, 4
	gate := func(activation unaryOp) func(x, h *G.Node) *G.Node {
		wx, wh, b := s.weight(hidden, embedded), s.weight(hidden, hidden), s.weight(hidden)
		return func(x, h *G.Node) *G.Node {
			return must(activation(must(G.Add(must(G.Add(must(G.Mul(wx, x)), must(G.Mul(wh, h)))), b))))
		}
	}
	input, forget, output, write := gate(G.Sigmoid), gate(G.Sigmoid), gate(G.Sigmoid), gate(G.Tanh)
	embedding, decoder, bias := s.weight(letters, embedded), s.weight(letters, hidden), s.weight(letters)
	h, cell := s.variable(s.draw(0, 0, hidden)), s.variable(s.draw(0, 0, hidden))
	var losses G.Nodes
	for sentence := []int{0, 3, 1, 4}; len(sentence) > 1; sentence = sentence[1:] {
		x := must(G.Slice(embedding, G.S(sentence[0])))
		cell = must(G.Add(must(G.HadamardProd(forget(x, h), cell)), must(G.HadamardProd(input(x, h), write(x, h)))))
		h = must(G.HadamardProd(output(x, h), must(G.Tanh(cell))))
		chances := must(G.SoftMax(must(G.Add(must(G.Mul(decoder, h)), bias))))
		losses = append(losses, must(G.Slice(must(G.Neg(must(G.Log(chances)))), G.S(sentence[1]))))
	}
	return must(G.ReduceAdd(losses))
}

// models are small versions of Gorgonia's examples.
var models = map[string]expression{
	"linear regression": func(s *sketch) *G.Node {
		return meanSquare(must(G.Add(must(G.Mul(s.batch(7), s.weight())), s.weight())), s.batch(7))
	},
	"iris": func(s *sketch) *G.Node { return meanSquare(must(G.Mul(s.batch(9, 5), s.weight(5))), s.batch(9)) },
	"logistic regression": func(s *sketch) *G.Node {
		w, y, one := s.weight(3), s.batch(8), s.constant(1)
		p := must(G.Sigmoid(must(G.Add(must(G.Mul(s.batch(8, 3), w)), s.weight()))))
		s.Outputs = G.Nodes{must(G.Gt(p, s.constant(0.5), false))}
		hits := must(G.HadamardProd(must(G.Neg(y)), must(G.Log(p))))
		misses := must(G.HadamardProd(must(G.Sub(one, y)), must(G.Log(must(G.Sub(one, p))))))
		penalty := must(G.Mul(s.constant(0.01), must(G.Sum(must(G.Square(w))))))
		return must(G.Add(must(G.Mean(must(G.Sub(hits, misses)))), penalty))
	},
	"mlp": mlp(8, 6, 5, 4, 3),
	"autoencoder": func(s *sketch) *G.Node {
		x, w := s.batch(6, 5), s.weight(5, 3)
		corrupted := must(G.HadamardProd(G.BinomialRandomNode(s.g, s.dtype, 1, 1), x))
		code := must(G.Sigmoid(must(G.Add(must(G.Mul(corrupted, w)), s.weight(6, 3)))))
		decoded := must(G.Sigmoid(must(G.Add(must(G.Mul(code, must(G.Transpose(w)))), s.weight(6, 5)))))
		return must(G.Mean(must(G.BinaryXent(decoded, x))))
	},
	"charRNN": charRNN,
}

const rate = 0.1

func modelOf(d tensor.Dtype, loss expression) *sketch {
	s := newSketch(d)
	s.Loss = loss(s)
	return s
}

// tapeTrainer gives a step of Gorgonia's tape machine and solver.
func tapeTrainer(t testing.TB, s *sketch) (step func() (loss float64)) {
	var loss G.Value
	G.Read(s.Loss, &loss)
	_, err := G.Grad(s.Loss, s.Learnables...)
	require.NoError(t, err)
	machine := G.NewTapeMachine(s.g, G.BindDualValues(s.Learnables...))
	t.Cleanup(func() { machine.Close() })
	solver, learnables := G.NewVanillaSolver(G.WithLearnRate(rate)), G.NodesToValueGrads(s.Learnables)
	return func() float64 {
		machine.Reset()
		require.NoError(t, machine.RunAll())
		require.NoError(t, solver.Step(learnables))
		return floats(loss)[0]
	}
}

func TestModelsTrainAsOnTheTapeMachine(t *testing.T) {
	modelsAgree(t, tensor.Float64, onHost(nil), onHost(dp(3)), onHost(graph.Mesh{{Name: "dp", Size: 2}, {Name: "more", Size: 2}}))
}

func TestGPUModelsTrainAsOnTheTapeMachine(t *testing.T) {
	modelsAgree(t, tensor.Float32, onGPU(t))
	modelsAgree(t, tensor.Float64, onGPU(t))
}

func modelsAgree(t *testing.T, d tensor.Dtype, places ...place) {
	for name, loss := range models {
		t.Run(name, func(t *testing.T) {
			theirs := modelOf(d, loss)
			step := tapeTrainer(t, theirs)
			losses := []float64{step(), step(), step()}
			for _, at := range places {
				ours := modelOf(d, loss)
				session := openModel(t, ours.Model, at)
				defer session.Close()
				require.NoError(t, session.SetFloat(gorgon.LearningRate, rate))
				for _, want := range losses {
					require.NoError(t, session.Step(t.Context()))
					require.NoError(t, gorgon.Store(session, ours.Loss))
					requireClose(t, ours.dtype, []float64{want}, floats(ours.Loss.Value()), "the loss")
				}
				require.NoError(t, gorgon.Store(session, ours.Learnables...))
				for i, n := range ours.Learnables {
					requireClose(t, ours.dtype, floats(theirs.Learnables[i].Value()), floats(n.Value()), n.Name())
				}
			}
		})
	}
}

func TestTrainingMovesBetweenTheTapeMachineAndASession(t *testing.T) {
	reference := tapeTrainer(t, modelOf(tensor.Float64, models["mlp"]))
	want := []float64{reference(), reference(), reference()}

	s := modelOf(tensor.Float64, models["mlp"])
	step := tapeTrainer(t, s)
	first := step()
	session := openModel(t, s.Model, onHost(dp(2)))
	defer session.Close()
	require.NoError(t, session.SetFloat(gorgon.LearningRate, rate))
	require.NoError(t, session.Step(t.Context()))
	require.NoError(t, gorgon.Store(session, s.Learnables...))
	requireClose(t, s.dtype, want, []float64{first, read(t, session, whole, gorgon.Name(s.Loss))[0], step()}, "the losses")
}

func TestDataParallelSendsOnlyGradientsAndTheLoss(t *testing.T) {
	s := modelOf(tensor.Float32, mlp(4096, 6, 5, 3))
	job, err := s.Trace(dp(64))
	var bytes int64
	for _, traffic := range compile(t, job, err).Estimate().Collectives {
		require.Equal(t, "all_reduce", traffic.Op)
		bytes += traffic.Bytes
	}
	require.Positive(t, bytes)
	require.Less(t, bytes, int64(2048))
}

// BenchmarkMLP times a step that takes a batch, updates the weights and gives the loss.
func BenchmarkMLP(b *testing.B) {
	for _, size := range []struct {
		name string
		loss expression
	}{{"small", mlp(32, 16, 32, 4)}, {"mnist", mlp(100, 784, 300, 100, 10)}} {
		for _, d := range []tensor.Dtype{tensor.Float32, tensor.Float64} {
			b.Run(fmt.Sprintf("%s/%v/tape", size.name, d), func(b *testing.B) {
				step := tapeTrainer(b, modelOf(d, size.loss))
				for b.Loop() {
					step()
				}
			})
			b.Run(fmt.Sprintf("%s/%v/lockstep", size.name, d), func(b *testing.B) {
				s := modelOf(d, size.loss)
				session := openModel(b, s.Model, onHost(nil))
				defer session.Close()
				require.NoError(b, session.SetFloat(gorgon.LearningRate, rate))
				for b.Loop() {
					require.NoError(b, gorgon.Load(session, s.Batch...))
					require.NoError(b, session.Step(context.Background()))
					require.NoError(b, gorgon.Store(session, s.Loss))
				}
			})
		}
	}
}
