package nn_test

import (
	"errors"
	"math"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/internal/tokens"
	"github.com/lockstep-ml/lockstep/nn"
)

type optimizerFunc func(u *nn.Update) error

func (f optimizerFunc) Step(u *nn.Update) error { return f(u) }

// factored scales a matrix's gradient by running sums over its rows and its columns, much as Adafactor does. The
// first state is sharded as the rows are and the second is whole, so it needs sums across shards.
var factored = optimizerFunc(func(u *nn.Update) error {
	t := u.Count("factored.updates")
	for _, p := range u.Params {
		like, grad := p.Weight.Type(), p.Grad()
		rows := p.StateOfType("factored.rows", graph.Type{DType: graph.F32, Shape: like.Shape[:1], Layout: graph.Layout{Dims: like.Layout.Dims[:1]}}, graph.Constant(1))
		columns := p.StateOfType("factored.columns", graph.Type{DType: graph.F32, Shape: like.Shape[1:]}, graph.Constant(1))
		momentum := p.State("factored.momentum")
		newRows, newColumns, newMomentum := rows.Add(grad.SumSquares(1)), columns.Add(grad.SumSquares(0)), momentum.Scale(0.5).Add(grad)
		u.Set(rows, newRows)
		u.Set(columns, newColumns)
		u.Set(momentum, newMomentum)
		u.Set(p.Weight, p.Weight.Sub(newMomentum.Mul(u.Rate.Div(t)).Div(newRows.Reshape(-1, 1).Mul(newColumns).Sqrt())))
	}
	return nil
})

func isMatrix(_ string, shape []int) bool { return len(shape) == 2 }

func named(part string) func(string, []int) bool {
	return func(name string, _ []int) bool { return strings.Contains(name, part) }
}

func TestAnOptimizerOfOnesOwnTrainsSkipsAndResumesOnAnyMesh(t *testing.T) {
	model := modelOf(t, smallLlama, config{"tie_word_embeddings": true})
	recipe := nn.Recipe{Optimizer: nn.Groups{{Match: isMatrix, Optimizer: factored, RateInput: "factored_rate"}, {}}}
	data := tokens.Random(int64(model.Vocabulary()), 1)
	start := func(mesh string) *trainer {
		r := setup{mesh: mesh, recipe: recipe}.start(t, model, 4, 6)
		require.NoError(t, r.SetFloat("factored_rate", 0.3))
		return r
	}
	whole := start("")
	first, second := whole.train(data, 2), whole.train(data, 3)
	require.Less(t, second.Loss[0], first.Loss[0]-0.1)

	folder, saved := t.TempDir(), start("fsdp=2,tp=2")
	requireFollows(t, first, saved.train(data, 2), 1e-4)
	require.NoError(t, saved.SetFloat("factored_rate", math.NaN()))
	saved.train(data, 1)
	require.NoError(t, saved.Save(t.Context(), folder, lockstep.Notes{}))
	for _, mesh := range []string{"pp=2,fsdp=2", "tp=3"} {
		resumed := start(mesh)
		_, err := resumed.Restore(t.Context(), folder, "")
		require.NoError(t, err)
		requireFollows(t, second, resumed.train(data, 3), 1e-4)
	}
}

// run opens a job on the CPU, with the given scalar inputs.
func run(t *testing.T, mesh string, o lockstep.Options, share *lockstep.Session, inputs map[string]float64, f func(*graph.Builder)) *lockstep.Session {
	t.Helper()
	parsed, err := graph.ParseMesh(mesh)
	require.NoError(t, err)
	job, err := graph.Trace(parsed, f)
	require.NoError(t, err)
	program, err := lockstep.Compile(job, o)
	require.NoError(t, err)
	s, err := program.Open(t.Context(), lockstep.RunOptions{Backend: lockstep.Host, ShareState: share})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, s.Close()) })
	for name, x := range inputs {
		require.NoError(t, s.SetFloat(name, x))
	}
	return s
}

func numbers(t *testing.T, s *lockstep.Session, name string) []float32 {
	t.Helper()
	x, err := (&trainer{Session: s}).weight(name)
	require.NoError(t, err)
	return x.Float32s()
}

// Every parameter is 2 and has the gradient 1, which clipping halves.
func TestGroupsHaveTheirOwnRatesDecaysAndOptimizers(t *testing.T) {
	descent := optimizerFunc(func(u *nn.Update) error {
		for _, p := range u.Params {
			u.Set(p.Weight, p.Weight.Sub(p.Grad().Mul(u.Rate)).Shift(10))
		}
		return nil
	})
	groups := nn.Groups{
		{Match: named("own"), Optimizer: descent},
		{Match: named("fast"), RateInput: "fast", Optimizer: nn.Groups{
			{Match: named("gain"), Optimizer: nn.SGD{}, DecayInput: "gain_decay", DecayVectors: true},
			{Optimizer: nn.SGD{}},
		}},
		{Optimizer: nn.SGD{}},
	}
	inputs := map[string]float64{nn.LearningRate: 0.1, nn.WeightDecay: 0.5, nn.Clip: 1, "fast": 1, "gain_decay": 0.125}
	s := run(t, "", lockstep.Options{}, nil, inputs, func(b *graph.Builder) {
		n := nn.NewNet(b, nn.Recipe{Optimizer: groups})
		declare := func(name string, shape ...int) *nn.Param { return n.Param(name, shape, graph.Constant(2)) }
		used := []*nn.Param{declare("own", 1), declare("fast.gain", 1), declare("fast.bias", 1), declare("matrix", 1, 1)}
		declare("own.unreached", 1)
		n.Train(1, func(graph.Value) graph.Value {
			loss := b.Scalar(graph.F32, 0)
			for _, p := range used {
				loss = loss.Add(p.Value().Sum())
			}
			return loss
		})
	})
	want := map[string]float64{"own": 11.95, "own.unreached": 2, "fast.gain": 1.25, "fast.bias": 1.5, "matrix": 1.85}
	for range 2 { // The second step is skipped in every group.
		require.NoError(t, s.Step(t.Context()))
		for name, x := range want {
			require.InDelta(t, x, numbers(t, s, name)[0], 1e-5, name)
		}
		require.NoError(t, s.SetFloat("gain_decay", math.Inf(1)))
	}
}

func TestMistakesInAnOptimizerAreExplained(t *testing.T) {
	each := func(f func(u *nn.Update, p nn.Trainable)) nn.Optimizer {
		return optimizerFunc(func(u *nn.Update) error {
			for _, p := range u.Params {
				f(u, p)
			}
			return nil
		})
	}
	elementwise := func(rule func(e *nn.Element)) nn.Optimizer {
		return optimizerFunc(func(u *nn.Update) error { u.Elementwise([]string{"m"}, rule); return nil })
	}
	late := optimizerFunc(nn.Groups{{RateInput: "late"}}.Step)
	for want, optimizer := range map[string]nn.Optimizer{
		`does not update parameter "a"`:                  each(func(*nn.Update, nn.Trainable) {}),
		"f32[2] and its new value is f32[]":              each(func(u *nn.Update, p nn.Trainable) { u.Set(p.Weight, u.Rate) }),
		"only a value that State returned":               each(func(u *nn.Update, p nn.Trainable) { u.Set(p.Grad(), p.Weight) }),
		"already updated":                                each(func(u *nn.Update, p nn.Trainable) { u.Set(p.Weight, p.Grad()); u.Set(p.Weight, p.Grad()) }),
		"its new value is bf16[2]":                       elementwise(func(e *nn.Element) { e.State[0] = e.Grad.Cast(graph.BF16) }),
		"given 1 states and left 0":                      elementwise(func(e *nn.Element) { e.State = nil }),
		`parameter "b" is in no group`:                   nn.Groups{{Match: named("a")}},
		"group 2 of 3 matches no parameter":              nn.Groups{{Match: named("a")}, {Match: named("a")}, {}},
		"group 1 of 1: SGD's momentum":                   nn.Groups{{Optimizer: nn.SGD{Momentum: 2}}},
		"its own complaint":                              optimizerFunc(func(*nn.Update) error { return errors.New("its own complaint") }),
		`input "late" after an optimizer has begun to u`: nn.Groups{{Match: named("a")}, {Optimizer: late}},
	} {
		_, err := graph.Trace(nil, func(b *graph.Builder) {
			n := nn.NewNet(b, nn.Recipe{Optimizer: optimizer})
			first, second := n.Param("a", []int{2}, graph.Init{}), n.Param("b", []int{2}, graph.Init{})
			n.Train(1, func(graph.Value) graph.Value { return first.Value().Add(second.Value()).Sum() })
		})
		require.ErrorContains(t, err, want)
		require.Regexp(t, `^nn/update_test.go:`, err.Error())
	}
}
