package nn_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/internal/tokens"
	"github.com/lockstep-ml/lockstep/nn"
)

func TestABuiltInModelTakesALossAndMetricsOfOnesOwn(t *testing.T) {
	plain := modelOf(t, smallLlama)
	model := plain.Extended(func(s *nn.Sequences, d *nn.Decoder) {
		entropy, counted := s.Metric("cross_entropy"), s.Metric("counted")
		d.Loss = func(logits, targets graph.Value) graph.Value {
			losses := logits.CrossEntropyByRow(targets, graph.IgnoredTarget)
			entropy.Add(losses.Sum())
			counted.Add(targets.AtLeast(targets.Builder().Scalar(graph.I32, 0)).Cast(graph.F32).Sum())
			return losses.Scale(2)
		}
	}).Extended(func(_ *nn.Sequences, d *nn.Decoder) {
		doubled := d.Loss
		d.Loss = func(logits, targets graph.Value) graph.Value { return doubled(logits, targets).Shift(1) }
	})
	cut, err := model.TraceLayers(nn.Step{Batch: 1, Seq: 1}, 1)
	require.NoError(t, err)
	_, hasMetric := cut.TypeOn(0, "counted")
	require.True(t, hasMetric)

	data := tokens.Random(int64(model.Vocabulary()), 1)
	want := setup{}.start(t, plain, 4, 7).train(data, 1)
	for _, s := range []setup{{}, {mesh: "pp=2,cp=2,tp=2", options: lockstep.Options{Recompute: lockstep.RecomputeFull}}} {
		r := s.start(t, model, 4, 7)
		got := r.train(data, 1)
		require.InEpsilon(t, 2*want.Loss[0]+1, got.Loss[0], 1e-5)
		require.InEpsilon(t, 2*want.GradNorm[0], got.GradNorm[0], 1e-4)
		require.InEpsilon(t, want.Loss[0], dataOn(t, r.Session, 0, "cross_entropy").Data().(float32)/dataOn(t, r.Session, 0, "counted").Data().(float32), 1e-5)
	}
}

func TestMistakesInAnExtensionAreExplained(t *testing.T) {
	for want, change := range map[string]func(*nn.Sequences, *nn.Decoder){
		"a nil function":        nil,
		"may not be nil":        func(_ *nn.Sequences, d *nn.Decoder) { d.Norm = nil },
		"a Chain or a Residual": func(_ *nn.Sequences, d *nn.Decoder) { d.Norm = nn.Residual{nil} },
		"a Parallel":            func(_ *nn.Sequences, d *nn.Decoder) { d.Norm = nn.Parallel{nil} },
		"a GatedMLP's Gate":     func(_ *nn.Sequences, d *nn.Decoder) { d.Norm = nn.GatedMLP{} },
		"a positive limit":      func(_ *nn.Sequences, d *nn.Decoder) { d.Norm = nn.SoftCap(0) },
		"a number for each of its 4 rows": func(_ *nn.Sequences, d *nn.Decoder) {
			d.Loss = func(logits, _ graph.Value) graph.Value { return logits.Mean() }
		},
	} {
		_, err := open(t, "tiny").Extended(change).Trace(nn.Step{Batch: 1, Seq: 4})
		require.ErrorContains(t, err, want)
	}
}
