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

func TestRowsOfAreThoseThatSetGivesARank(t *testing.T) {
	mesh, err := graph.ParseMesh("ep=2,tp=2,dp=3,fsdp=2")
	require.NoError(t, err)
	step, rows := nn.Step{Mesh: mesh, Batch: 72, Seq: 1, MicroBatch: 2}, make([]int, 72)
	for i := range rows {
		rows[i] = i
	}
	shape, err := step.InputShape()
	require.NoError(t, err)
	job, err := graph.Trace(mesh, func(b *graph.Builder) {
		layout := graph.Layout{Dims: slices.Insert(nn.NewNet(b, nn.Recipe{}).Batch().Dims, 0, graph.Dim{})}
		b.Output("copy", b.Input(nn.Tokens, graph.I32, shape, layout).Shift(1))
	})
	require.NoError(t, err)
	program, err := lockstep.Compile(job, lockstep.Options{})
	require.NoError(t, err)
	session, err := program.Open(t.Context(), lockstep.RunOptions{Backend: lockstep.Host})
	require.NoError(t, err)
	defer session.Close()
	require.NoError(t, session.Set(nn.Tokens, tensor.New(tensor.WithShape(shape...), tensor.WithBacking(rows))))
	for rank := range mesh.Ranks() {
		share, err := session.GetOn(rank, nn.Tokens)
		require.NoError(t, err)
		want, err := share.Data()
		require.NoError(t, err)
		got, err := step.RowsOf(rank)
		require.NoError(t, err)
		require.Len(t, got, 6)
		for i, row := range want.Int32s() {
			require.EqualValues(t, row, got[i])
		}
	}
}
