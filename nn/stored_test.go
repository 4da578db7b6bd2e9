package nn_test

import (
	"compress/gzip"
	"io"
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/internal/tokens"
	"github.com/lockstep-ml/lockstep/nn"
)

func TestStoredGraphsStillTrainAsTheirModelDoes(t *testing.T) {
	model := modelOf(t, config{
		"model_type": "mixtral", "vocab_size": 11, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2,
		"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 8,
		"num_local_experts": 2, "num_experts_per_tok": 1, "tie_word_embeddings": true,
	})
	data := tokens.Random(11, 1)
	want := setup{}.start(t, model, 8, 4).train(data, 3)
	for _, name := range []string{"v1-traced", "v1-scheduled"} {
		file, err := os.Open("testdata/graphs/" + name + ".graph.gz")
		require.NoError(t, err)
		defer file.Close()
		unpacked, err := gzip.NewReader(file)
		require.NoError(t, err)
		text, err := io.ReadAll(unpacked)
		require.NoError(t, err)

		job, err := graph.Parse(name, text)
		require.NoError(t, err)
		program, err := lockstep.Compile(job, lockstep.Options{})
		require.NoError(t, err)
		input, _ := job.TypeOn(0, nn.Tokens)
		requireFollows(t, want, startProgram(t, model, program, input.Shape).train(data, 3), 1e-5)
	}
}
