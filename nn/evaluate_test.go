package nn_test

import (
	"testing"

	"github.com/stretchr/testify/require"
	"gorgonia.org/tensor"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/internal/tokens"
	"github.com/lockstep-ml/lockstep/nn"
)

const evaluatedBatch, evaluatedSeq = 4, 8

// evaluate is the loss of the data's first batch, from a program that shares the trainer's parameters.
func (s setup) evaluate(t *testing.T, model *nn.Model, r *trainer, data *tokens.Data) float64 {
	mesh, err := graph.ParseMesh(s.mesh)
	require.NoError(t, err)
	job, err := model.TraceEvaluation(nn.Step{Mesh: mesh, Batch: evaluatedBatch, Seq: evaluatedSeq, MicroBatch: s.microBatch, Recipe: s.recipe})
	require.NoError(t, err)
	program, err := lockstep.Compile(job, s.options)
	require.NoError(t, err)
	session, err := program.Open(t.Context(), lockstep.RunOptions{ShareState: r.Session})
	require.NoError(t, err)
	defer session.Close()

	inputs, targets := make([]int32, evaluatedBatch*evaluatedSeq), make([]int32, evaluatedBatch*evaluatedSeq)
	require.NoError(t, data.Batch(tokens.Order{Seq: evaluatedSeq}, 0, inputs, targets))
	for name, ids := range map[string][]int32{nn.Tokens: inputs, nn.Targets: targets} {
		require.NoError(t, session.Set(name, tensor.New(tensor.WithShape(r.shape...), tensor.WithBacking(ids))))
	}
	require.NoError(t, session.Step(t.Context()))
	loss, err := session.GetFloat(nn.Loss)
	require.NoError(t, err)
	return loss
}

func TestEvaluationIsTheNextStepsLossWithoutDropout(t *testing.T) {
	plain := modelOf(t, smallGPT2, config{"n_layer": 4})
	dropping := modelOf(t, smallGPT2, config{"n_layer": 4, "attn_pdrop": 0.3, "embd_pdrop": 0.3, "resid_pdrop": 0.3})
	data := tokens.Random(37, 1)
	want := setup{}.start(t, plain, evaluatedBatch, evaluatedSeq).train(data, 1).Loss[0]
	for _, s := range []setup{
		{microBatch: 1},
		{mesh: "fsdp=2,tp=2", recipe: nn.Recipe{ZeRO: 1}},
		{mesh: "dp=2,cp=2"},
		{mesh: "pp=3", recipe: nn.Recipe{Schedule: graph.GPipe}},
		{mesh: "pp=2,fsdp=2", recipe: nn.Recipe{Schedule: graph.ZeroBubble, Interleave: 2}},
	} {
		r := s.start(t, dropping, evaluatedBatch, evaluatedSeq)
		require.InEpsilon(t, want, s.evaluate(t, dropping, r, data), 1e-5, s.mesh)
		require.NotEqual(t, want, r.train(data, 1).Loss[0])
	}

	experts, s := open(t, "testdata/mixtral-balanced"), setup{mesh: "pp=2,ep=2"}
	r := s.start(t, experts, evaluatedBatch, evaluatedSeq)
	r.train(data, 2)
	require.InEpsilon(t, s.evaluate(t, experts, r, data), r.train(data, 1).Loss[0], 1e-5)
}
