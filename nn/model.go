package nn

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/lockstep-ml/lockstep/graph"
	"github.com/lockstep-ml/lockstep/internal/hfconfig"
	"github.com/lockstep-ml/lockstep/internal/safetensors"
)

// The inputs of a Model's step: i32 token ids of the shape that Step.InputShape gives. The
// sequences of the batch stand in order. A target of graph.IgnoredTarget does not count in the loss.
// Only a packed step has Positions; see Sequences.Pack.
const (
	Tokens    = "tokens"
	Targets   = "targets"
	Positions = "positions"
)

// A Model is a decoder-only language model of one of the built-in families.
type Model struct {
	config    *hfconfig.Config
	blueprint *blueprint
	folder    string     // where its weights may be
	tuning    *tuning    // nil unless something is frozen
	extension *extension // nil unless it is Extended
}

// Open finds a model: a preset's name, a Hugging Face config.json, or a folder that holds one and
// perhaps weights. A path wins over a preset of the same name.
func Open(source string) (*Model, error) {
	m, err := OpenShapes(source)
	if err == nil && m.config.Inexact != nil {
		return nil, fmt.Errorf("%s: %w", source, m.config.Inexact)
	}
	return m, err
}

// OpenShapes is Open for a model that will be checked or priced, and not run. It also takes a config with a setting
// that is not implemented, as long as that changes neither shapes nor cost. Notes then names the setting.
func OpenShapes(source string) (*Model, error) {
	info, err := os.Stat(source)
	if config, ok := presetConfig(source); ok && (err != nil || info.IsDir() && !holds(source, configFile)) {
		return parseModel(config)
	}
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("model %q is neither a file nor a preset (%s)", source, strings.Join(Presets(), ", "))
	}
	folder, path := "", source
	if err == nil && info.IsDir() {
		if !holds(source, configFile) && holds(source, adapterConfigFile) {
			return nil, fmt.Errorf("%s holds a PEFT adapter and no %s; give its base model as the model, and this folder as the adapter", source, configFile)
		}
		folder, path = source, filepath.Join(source, configFile)
	}
	if filepath.Ext(path) != ".json" && safetensors.LooksLikeWeights(path) {
		return nil, fmt.Errorf("%s holds weights, not a config; give the folder that has it and its %s", path, configFile)
	}
	fields, err := hfconfig.Read(path)
	if err != nil {
		return nil, err
	}
	m, err := modelOf(fields)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	m.folder = folder
	return m, nil
}

func parseModel(config string) (*Model, error) {
	fields, err := hfconfig.Parse([]byte(config))
	if err != nil {
		return nil, err
	}
	return modelOf(fields)
}

const configFile = "config.json"

func holds(folder, file string) bool {
	_, err := os.Stat(filepath.Join(folder, file))
	return err == nil
}

// Notes say, a line each, where the model is not quite what its config describes. For example, a multimodal
// config stands for its text model, and a quantized one for the unquantized model.
func (m *Model) Notes() []string {
	notes := slices.Clone(m.config.Notes)
	if m.config.Inexact != nil {
		notes = append(notes, fmt.Sprintf("this model can be priced but not trained, because %v", m.config.Inexact))
	}
	return notes
}

// Vocabulary is the number of token ids.
func (m *Model) Vocabulary() int { return int(m.config.Vocab) }

// ContextLength is the longest sequence that the model was made for: max_position_embeddings in its config.
func (m *Model) ContextLength() int { return int(m.config.Positions) }

// Parameters counts the model's own weights: no padding and no buffers, and tied ones once.
func (m *Model) Parameters() (int64, error) {
	params, err := m.describe()
	var count int64
	for _, p := range params {
		if !p.isBuffer {
			count += p.elements()
		}
	}
	return count, err
}

// declare declares the model's parameters, for a caller that wants only their names and shapes.
func (m *Model) declare(n *Net) { m.blueprint.declare(n.Sequences(1, 1), *m.config) }

// maxMicroBatches is the most that graph.Builder.Accumulate counts to.
const maxMicroBatches = 1 << 20

// A Step sizes a training step.
type Step struct {
	Mesh graph.Mesh
	// Batch is the sequences of a step over all ranks, and Seq the tokens of each.
	Batch, Seq int
	// MicroBatch is the sequences that a data rank takes at a time; 0 is its whole share, or 1 with pp.
	MicroBatch int
	Recipe     Recipe
	// Packed lets a sequence hold several examples, whose borders the input Positions gives.
	Packed bool
	// Imbalance sizes the exchange of tokens over ep, unless the recipe drops tokens; see graph.TraceForImbalance.
	// 0 stands for DefaultImbalance.
	Imbalance float64
}

// DefaultImbalance is the multiple of an even share of the tokens that a Step's exchanges hold, unless it gives another.
const DefaultImbalance = 1.25

// trace traces a step of this size.
func (s Step) trace(step func(*graph.Builder)) (*graph.Job, error) {
	if s.Mesh.Size(ep) == 1 || s.Recipe.CapacityFactor != 0 {
		return graph.Trace(s.Mesh, step)
	}
	return graph.TraceForImbalance(s.Mesh, cmp.Or(s.Imbalance, DefaultImbalance), step)
}

// InputShape is the shape of Tokens and Targets: micro-batches, sequences in each, and Seq.
func (s Step) InputShape() ([]int, error) {
	p, err := place(s.Recipe, s.Mesh)
	if err != nil {
		return nil, err
	}
	ranks := p.dataRanks()
	if s.MicroBatch == 0 && s.Mesh.Size(pp) > 1 {
		s.MicroBatch = 1
	}
	switch share := s.Batch / max(ranks, 1); {
	case s.Batch < 1 || s.Seq < 1 || s.MicroBatch < 0 || ranks < 1:
		return nil, fmt.Errorf("the batch (%d), the sequence length (%d) and the micro-batch must be positive", s.Batch, s.Seq)
	case s.Batch%ranks != 0:
		return nil, fmt.Errorf("a batch of %d does not divide among %d data ranks (dp × fsdp × ep)", s.Batch, ranks)
	case s.MicroBatch == 0:
		return []int{1, s.Batch, s.Seq}, nil
	case share%s.MicroBatch != 0:
		return nil, fmt.Errorf("a micro-batch of %d does not divide each data rank's share of the batch, %d", s.MicroBatch, share)
	case share/s.MicroBatch > maxMicroBatches:
		return nil, fmt.Errorf("%d micro-batches are past the limit of %d", share/s.MicroBatch, maxMicroBatches)
	default:
		return []int{share / s.MicroBatch, s.MicroBatch * ranks, s.Seq}, nil
	}
}

// Trace traces one training step on the mean cross-entropy of the next token; see Net.Train.
func (m *Model) Trace(s Step) (*graph.Job, error) { return m.trace(s, (*Net).TrainParts) }

// TraceEvaluation traces the loss alone; see Net.Evaluate.
func (m *Model) TraceEvaluation(s Step) (*graph.Job, error) {
	// Every stage of ZeRO stores the parameters alike, and the third needs no second whole copy of them.
	// In a pipeline it could move the cuts, and frozen parameters are the exception.
	if s.Mesh.Size(pp) == 1 && m.tuning == nil && (s.Recipe.ZeRO == 1 || s.Recipe.ZeRO == 2) {
		s.Recipe.ZeRO = 3
	}
	return m.trace(s, (*Net).EvaluateParts)
}

func (m *Model) trace(s Step, run func(n *Net, microBatches int, parts ...graph.Part)) (*graph.Job, error) {
	shape, err := s.InputShape()
	c, seq, stages, chunks := *m.config, int64(s.Seq), s.Mesh.Size(pp), max(s.Recipe.Interleave, 1)
	switch ranks := s.Mesh.Size(tp); {
	case err != nil:
		return nil, err
	case ranks > 0 && c.Heads%int64(ranks) != 0:
		return nil, fmt.Errorf("the model's %d attention heads do not divide among tp=%d", c.Heads, ranks)
	case stages > 1 && int64(chunks) > (c.Layers+2)/int64(stages):
		return nil, fmt.Errorf("the model's %d layers are too few for pp=%d with interleave %d: each chunk needs a layer, the embedding or the head",
			c.Layers, stages, chunks)
	case m.blueprint.learnedPositions && seq > c.Positions:
		return nil, fmt.Errorf("a sequence of %d is longer than the model's %d positions", seq, c.Positions)
	case s.Mesh.Size(ep) > 1 && c.Mixture.Experts == 0:
		return nil, fmt.Errorf("ep=%d spreads experts, and the model has none; use dp or fsdp", s.Mesh.Size(ep))
	case s.Recipe.CapacityFactor != 0 && c.Mixture.Experts == 0:
		return nil, errors.New("a capacity factor limits experts, and the model has none")
	case s.Mesh.Size(ep) > 1 && c.Mixture.Experts%int64(s.Mesh.Size(ep)) != 0:
		return nil, fmt.Errorf("the model's %d experts do not divide among ep=%d", c.Mixture.Experts, s.Mesh.Size(ep))
	}
	if err := m.checkSizes(s.Mesh, float64(shape[1])*float64(s.Seq)); err != nil {
		return nil, err
	}
	return s.trace(func(b *graph.Builder) {
		n := NewNet(b, s.Recipe)
		layout := graph.Layout{Dims: append([]graph.Dim{{}}, n.Batch().Dims...)}
		tokens, targets := b.Input(Tokens, graph.I32, shape, layout), b.Input(Targets, graph.I32, shape, layout)
		sequences := n.Sequences(shape[1], s.Seq)
		if s.Packed {
			sequences.Pack(b.Input(Positions, graph.I32, shape, layout))
		}
		m.tuning.applyTo(sequences)
		run(n, shape[0], sequences.Parts(m.decoder(sequences), tokens, targets)...)
	})
}

// maxMatrixElements bounds a rank's share of one weight or activation. It is a quarter of the limit on any
// tensor, since the compiler may join the matrices of queries, keys and values.
const maxMatrixElements = 1 << 42

// checkSizes names the config key behind a matrix that is too large, given the tokens of a micro-batch on all ranks.
func (m *Model) checkSizes(mesh graph.Mesh, tokens float64) error {
	c := m.config
	rankTokens := tokens / float64(mesh.Size(dp)*mesh.Size(fsdp)*mesh.Size(ep)*mesh.Size(cp))
	for _, width := range []struct {
		key  string
		size int64
	}{
		{"vocab_size", c.Vocab}, {"hidden_size", c.Hidden}, {"intermediate_size", c.FFN},
		{"num_attention_heads × head_dim", c.Heads * c.HeadSize},
		{"num_experts_per_tok × an expert's width", c.Mixture.PerToken * c.Mixture.FFN},
	} {
		share := float64(width.size) / float64(mesh.Size(tp))
		if share*float64(c.Hidden) > maxMatrixElements {
			return fmt.Errorf("a weight of %s (%d) by hidden_size (%d) is past the limit of 2^42 elements on one rank", width.key, width.size, c.Hidden)
		}
		if share*rankTokens > maxMatrixElements {
			return fmt.Errorf("%.0f tokens by %s (%d) are past the limit of 2^42 elements on one rank; use a smaller micro-batch",
				rankTokens, width.key, width.size)
		}
	}
	return nil
}
