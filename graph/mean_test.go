package graph_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep/graph"
)

func TestAMeanDoesNotOverflowWhereItsSumWould(t *testing.T) {
	s := run(t, "r=2", func(b *graph.Builder) {
		b.Output("mean", byRank(b, graph.F16, "r", []float64{49152}, []float64{32768}).AllReduce(graph.Over("r"), graph.Mean))
	})
	require.Equal(t, []float64{40960}, get(t, s, "mean"))
}
