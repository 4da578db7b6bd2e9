// Package hfconfig reads and writes the config.json of Hugging Face language models.
package hfconfig

import (
	"fmt"
	"strings"

	"github.com/lockstep-ml/lockstep/internal/textfile"
	"github.com/lockstep-ml/lockstep/internal/units"
)

// Limits on a config.
const (
	MaxFileBytes = 1 << 20
	MaxNesting   = 32
	MaxLayers    = 1024
	MaxSize      = 1 << 24 // of every other size, and of Heads × HeadSize
)

// Config describes a decoder-only transformer.
type Config struct {
	// ModelType is gpt2 (learned positions, LayerNorm, a plain MLP), or llama, mistral, mixtral,
	// qwen2, qwen3 or qwen3_moe (rotary positions, RMSNorm, a gated MLP).
	ModelType string

	// Heads × HeadSize need not equal Hidden. KVHeads divides Heads.
	Layers, Hidden, Heads, KVHeads, HeadSize, FFN, Vocab, Positions int64

	Tied             bool // the output projection is the token embedding
	NormEps, InitStd float64
	Activation       Activation

	// With HasPad, a lookup of PadToken gives its row no gradient. A negative id counts from the end.
	HasPad   bool
	PadToken int64

	QKVBias, OutBias, MLPBias bool
	QKNorm                    bool // an RMSNorm over each head's queries and keys

	RopeTheta     float64 // 0 for gpt2
	RopeScaling   RopeScaling
	SlidingWindow int64    // 0 when none is in effect
	FullLayers    LayerSet // those that have no window all the same

	Mixture Mixture

	EmbedDropout, ResidualDropout, AttentionDropout float64

	UnscaledAttention   bool // scores are not divided by √HeadSize
	ScaleByInverseLayer bool // scores are also divided by the layer's number, from 1

	// WeightsFile is transformers_weights: the file or index to read in place of the usual ones.
	WeightsFile string

	source string // the JSON that this was parsed from, if any
}

// A Mixture replaces the MLP by experts, of which a router picks some for each token.
type Mixture struct {
	Experts, PerToken, FFN int64 // all 0 for a dense model
	// Normalized scales the weights of a token's experts to sum to 1.
	Normalized bool
	// BalanceLoss weighs the router's auxiliary loss. As in transformers, it is 0 unless
	// output_router_logits is set.
	BalanceLoss float64
	DenseLayers LayerSet // those that keep their plain MLP
}

// A LayerSet is a set of layer numbers.
type LayerSet [MaxLayers / 64]uint64

// Has reports whether the layer is in the set.
func (s LayerSet) Has(layer int64) bool { return s[layer/64]>>(layer%64)&1 != 0 }

func (s *LayerSet) add(layer int64) { s[layer/64] |= 1 << (layer % 64) }

// Activation is the MLP's nonlinearity.
type Activation int

// The activations.
const (
	SiLU     Activation = iota
	GELUTanh            // the tanh approximation
	GELU                // exact, by erf
	ReLU
)

// String returns the name that transformers gives the activation.
func (a Activation) String() string {
	return enumName(int(a), "silu", "gelu_new", "gelu", "relu")
}

// RopeKind is a way to stretch rotary frequencies over a longer context.
type RopeKind int

// The kinds of rotary scaling.
const (
	RopeNone RopeKind = iota
	RopeLinear
	RopeLlama3
)

// String returns the kind's rope_type in transformers.
func (k RopeKind) String() string {
	return enumName(int(k), "default", "linear", "llama3")
}

func enumName(value int, names ...string) string {
	if value < 0 || value >= len(names) {
		return fmt.Sprintf("unknown(%d)", value)
	}
	return names[value]
}

// RopeScaling holds the parameters of its Kind: none, Factor for RopeLinear, or all for RopeLlama3.
type RopeScaling struct {
	Kind                                  RopeKind
	Factor, LowFreqFactor, HighFreqFactor float64
	OriginalPositions                     int64
}

// Read parses the config.json at path. Errors name the path.
func Read(path string) (Config, error) {
	data, err := textfile.Read(path, MaxFileBytes)
	if err != nil {
		return Config{}, err
	}
	config, err := Parse(data)
	if err != nil {
		return Config{}, fmt.Errorf("%s: %w", path, err)
	}
	return config, nil
}

// Parse parses a config.json in any encoding that [textfile.Decode] reads.
//
// Settings that are absent or null take transformers' defaults. The sizes of weights never do:
// num_key_value_heads, head_dim and n_inner follow from the others, and the rest are required.
func Parse(data []byte) (Config, error) {
	if len(data) > MaxFileBytes {
		return Config{}, fmt.Errorf("%w: the limit is %s", textfile.ErrTooLarge, units.Bytes(MaxFileBytes))
	}
	decoded, err := textfile.Decode(data)
	if err != nil {
		return Config{}, err
	}
	// Bytes of a legacy encoding can only be in remarks, but would make an export unreadable.
	return parseText(strings.ToValidUTF8(string(decoded), "\ufffd"))
}
