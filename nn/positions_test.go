package nn_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/tensor"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/nn"
)

// packedStep runs one step on two sequences, and gives the named outputs.
func packedStep(t *testing.T, model *nn.Model, meshText string, inputs map[string][]int32, outputs ...string) (values []float64) {
	mesh, err := graph.ParseMesh(meshText)
	require.NoError(t, err)
	step := nn.Step{Mesh: mesh, Batch: 2, Seq: len(inputs[nn.Tokens]) / 2, Packed: inputs[nn.Positions] != nil}
	job, err := model.Trace(step)
	require.NoError(t, err)
	shape, err := step.InputShape()
	require.NoError(t, err)
	program, err := lockstep.Compile(job, lockstep.Options{})
	require.NoError(t, err)
	r := startProgram(t, model, program, shape)
	for name, ids := range inputs {
		require.NoError(t, r.Set(name, tensor.New(tensor.WithShape(shape...), tensor.WithBacking(ids))))
	}
	require.NoError(t, r.Step(t.Context()))
	for _, name := range outputs {
		value, err := r.GetFloat(name)
		require.NoError(t, err)
		values = append(values, value)
	}
	return values
}

func TestTheTargetsOfPaddingCountInNeitherTheSumNorTheMean(t *testing.T) {
	model := modelOf(t, smallLlama)
	want := packedStep(t, model, "", map[string][]int32{nn.Tokens: {3, 1, 4, 15, 9, 26}, nn.Targets: {1, 4, 15, 9, 26, 5}}, nn.Loss, nn.GradNorm)
	for _, mesh := range []string{"", "pp=2,cp=2"} {
		got := packedStep(t, model, mesh, map[string][]int32{
			nn.Tokens:    {3, 1, 4, 15, 9, 26, 0, 0, 0, 0, 0, 0, 0, 0},
			nn.Targets:   {1, 4, 15, 9, 26, 5, 0, 0, 0, 0, 0, 0, 0, 1000},
			nn.Positions: slices.Concat([]int32{0, 1, 2, 0, 1, 2}, slices.Repeat([]int32{nn.Padding}, 8)),
		}, nn.Loss, nn.GradNorm)
		require.InEpsilonSlice(t, want, got, 1e-5, mesh)
	}
}

func TestEachRowHasItsTokensPositionOnAnyMesh(t *testing.T) {
	model := modelOf(t, smallLlama).Extended(func(s *nn.Sequences, d *nn.Decoder) {
		embed, table := d.Embed, s.Param("positions.weight", []int{5, 10}, graph.Normal(0, 1))
		rows, matches := s.Metric("rows"), s.Metric("matches")
		d.Embed = nn.LayerFunc(func(ids graph.Value) graph.Value {
			positions := s.Positions()
			rows.Add(positions.AtLeast(ids.Builder().Scalar(graph.I32, 0)).Cast(graph.F32).Sum())
			matches.Add(positions.Equal(ids).Cast(graph.F32).Sum())
			return embed.Apply(ids).Add(table.Value().Gather(positions))
		})
	})
	whole, packed := []int32{0, 1, 2, 3, 4, 0, 1, 2, 3, 4}, []int32{0, 1, 0, 1, 2, 0, 1, 2, 7, 7}
	for rows, inputs := range map[float64]map[string][]int32{
		10: {nn.Tokens: whole, nn.Targets: whole},
		8:  {nn.Tokens: packed, nn.Targets: packed, nn.Positions: {0, 1, 0, 1, 2, 0, 1, 2, nn.Padding, nn.Padding}},
	} {
		want := append(packedStep(t, model, "", inputs, nn.Loss, nn.GradNorm), rows, rows)
		require.InEpsilonSlice(t, want, packedStep(t, model, "fsdp=2,cp=2,tp=2", inputs, nn.Loss, nn.GradNorm, "rows", "matches"), 1e-5)
	}
}

func TestMistakesWithTheInputsOfADecoderAreExplained(t *testing.T) {
	same := nn.LayerFunc(func(x graph.Value) graph.Value { return x })
	d := nn.Decoder{Embed: same, Norm: same, Head: same}
	for want, mistake := range map[string]func(s *nn.Sequences, ids graph.Value){
		"the targets have the shape [2 4], not [micro-batches 2 4]": func(s *nn.Sequences, ids graph.Value) { s.Parts(d, ids, ids.Reshape(2, 4)) },
		"Pack must be called before Parts":                          func(s *nn.Sequences, ids graph.Value) { s.Parts(d, ids, ids); s.Pack(ids) },
		"only inside the layers":                                    func(s *nn.Sequences, ids graph.Value) { s.Pack(ids); s.Positions() },
	} {
		_, err := graph.Trace(nil, func(b *graph.Builder) {
			mistake(nn.NewNet(b, nn.Recipe{}).Sequences(2, 4), b.Input("ids", graph.I32, []int{1, 2, 4}, graph.Layout{}))
		})
		require.ErrorContains(t, err, want)
	}
}
