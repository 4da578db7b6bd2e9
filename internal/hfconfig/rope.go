package hfconfig

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
)

// RopeKind is a way to stretch rotary frequencies over a longer context.
type RopeKind int

// The kinds of rotary scaling.
const (
	RopeNone RopeKind = iota
	RopeLinear
	RopeLlama3
	RopeYaRN
	RopeLong
)

// String returns the kind's rope_type in transformers.
func (k RopeKind) String() string {
	return enumName(int(k), "default", "linear", "llama3", "yarn", "longrope")
}

// Rope describes rotary position embedding.
type Rope struct {
	Theta float64
	// Size is how many of a head's features turn. They are the first.
	Size int64
	Kind RopeKind
	// Factor is how many times longer than OriginalPositions the context has become.
	Factor            float64
	OriginalPositions int64
	// A pair that turns SlowTurns times or fewer in the original context slows down by Factor, and one that turns
	// FastTurns times or more keeps its pace. These are Llama 3's frequency factors, and YaRN's betas.
	SlowTurns, FastTurns float64
	// Truncated rounds the ends of YaRN's ramp outwards to whole pairs.
	Truncated bool
	// ShortFactors slow each pair down in LongRoPE, or LongFactors if the sequence is longer than OriginalPositions.
	ShortFactors, LongFactors []float64
	// Magnitude, unless 0, multiplies the features that turn.
	Magnitude float64
	// ScoreFactor, unless 0, multiplies the scores of latent attention. Other attention ignores it.
	ScoreFactor float64
}

const originalPositions = "original_max_position_embeddings"

// readRope reads both spellings: rope_theta beside rope_scaling, and rope_parameters for both.
// As in transformers, rope_scaling wins over rope_parameters, and their keys over the top level's.
func readRope(f Fields, c Config, defaults Defaults) Rope {
	rope := f.nested("rope_scaling")
	if len(rope.members) == 0 {
		rope = f.nested("rope_parameters")
	}
	if rope.Has(fullLayer) || rope.Has(slidingLayer) {
		f.Fail(errors.New("rope_parameters for each layer type are not supported; supported: one set for all layers"))
	}
	defaults.RopeTheta = f.positive("rope_theta", cmp.Or(defaults.RopeTheta, 10000))
	return readRopeSet(f, rope, c, defaults)
}

// ReadRopeByLayerType reads one set of parameters for the layers with full attention, and one for those with a
// window. The older spelling has rope_scaling and rope_theta for the first, and rope_local_base_freq for the second.
func ReadRopeByLayerType(f Fields, c Config, fullTheta, slidingTheta float64) (full, sliding Rope) {
	sets := f.nested("rope_parameters")
	fullSet, scaling := sets.nested(fullLayer), f.nested("rope_scaling")
	if len(scaling.members) > 0 {
		if f.Absent("rope_parameters") && scaling.Absent("rope_type") && scaling.Has("type") {
			scaling.members["rope_type"] = scaling.members["type"]
			f.members["rope_scaling"] = scaling.members.format()
			f.Note("rope_scaling is applied, as in transformers 4; transformers 5 ignores it without the key rope_type, which an export adds")
		}
		fullSet.members, fullSet.prefix = merged(fullSet.members, scaling.members), scaling.prefix
	}
	return readRopeSet(f, fullSet, c, Defaults{RopeTheta: f.positive("rope_theta", fullTheta)}),
		readRopeSet(f, sets.nested(slidingLayer), c, Defaults{RopeTheta: f.positive("rope_local_base_freq", slidingTheta)})
}

func merged(under, over object) object {
	both := object{}
	maps.Copy(both, under)
	maps.Copy(both, over)
	return both
}

func readRopeSet(f, rope Fields, c Config, defaults Defaults) Rope {
	r := Rope{Theta: rope.positive("rope_theta", defaults.RopeTheta), Size: readRotarySize(f, rope, c.HeadSize, defaults.RotaryShare)}
	kindKey := "rope_type"
	if !rope.Has(kindKey) && rope.Has("type") {
		kindKey = "type"
	}
	if rope.Has("factor") {
		rope.require(kindKey)
	}
	kind := rope.Text(kindKey, RopeNone.String())
	kind = cmp.Or(defaults.RopeAliases[kind], kind)
	// For this key alone, the top level wins.
	original := func() int64 { return f.SizeOr(originalPositions, rope.SizeOr(originalPositions, c.Positions)) }
	switch kind {
	case RopeNone.String():
	case RopeLinear.String():
		r.Kind, r.Factor = RopeLinear, ropeFactor(rope, "factor")
	case RopeLlama3.String():
		r.OriginalPositions = original()
		r.readLlama3(rope)
	case RopeYaRN.String():
		r.OriginalPositions = original()
		r.readYaRN(rope, c.Positions)
	case RopeLong.String():
		r.OriginalPositions = original()
		r.readLong(rope, c.Positions)
	default:
		rope.Inexact(kindKey, "default, linear, llama3, yarn, longrope")
	}
	if weight := rope.NonNegative("mscale_all_dim", 0); r.Kind == RopeYaRN || r.Kind != RopeNone && weight > 0 {
		temperature := r.YaRNMagnitude(weight)
		r.ScoreFactor = temperature * temperature
	}
	return r
}

// readRotarySize reads partial_rotary_factor, whose default is share. A family whose share is 0 turns whole heads.
func readRotarySize(f, rope Fields, headSize int64, share float64) int64 {
	const key = "partial_rotary_factor"
	if share == 0 {
		for _, level := range []Fields{f, rope} {
			if level.positive(key, 1) != 1 {
				level.Inexact(key, "1.0")
			}
		}
		return headSize
	}
	share = rope.positive(key, f.positive(key, share))
	size := int64(float64(headSize) * min(share, 1))
	if share > 1 || size == 0 || size%2 != 0 {
		f.Fail(fmt.Errorf("%s is %g; it must leave an even number of a head's %d features", key, share, headSize))
	}
	return size
}

func ropeFactor(rope Fields, key string) float64 {
	rope.require(key)
	return rope.positive(key, 1)
}

func (r *Rope) readLlama3(rope Fields) {
	r.Kind, r.Factor = RopeLlama3, ropeFactor(rope, "factor")
	r.SlowTurns, r.FastTurns = ropeFactor(rope, "low_freq_factor"), ropeFactor(rope, "high_freq_factor")
	if r.FastTurns < r.SlowTurns {
		rope.Reject("high_freq_factor", "at least low_freq_factor")
	}
}

// readYaRN follows Peng et al., "YaRN: Efficient Context Window Extension of Large Language Models", 2023.
func (r *Rope) readYaRN(rope Fields, positions int64) {
	r.Kind, r.Factor = RopeYaRN, rope.positive("factor", float64(positions)/float64(r.OriginalPositions))
	r.SlowTurns, r.FastTurns = cmp.Or(rope.NonNegative("beta_slow", 0), 1), cmp.Or(rope.NonNegative("beta_fast", 0), 32)
	r.Truncated = rope.Flag("truncate", true)
	if r.Theta == 1 {
		rope.Fail(errors.New("rope_theta is 1, for which YaRN is not defined"))
	}
	temperature := r.YaRNMagnitude
	own, all := rope.NonNegative("mscale", 0), rope.NonNegative("mscale_all_dim", 0)
	magnitude := temperature(1)
	if own > 0 && all > 0 {
		magnitude = temperature(own) / temperature(all)
	}
	r.Magnitude = rope.positive("attention_factor", magnitude)
}

// YaRNMagnitude is the usual magnitude for Factor, if weight is 1.
func (r Rope) YaRNMagnitude(weight float64) float64 { return 1 + 0.1*weight*math.Log(max(r.Factor, 1)) }

// LongMagnitude is LongRoPE's usual magnitude for Factor and OriginalPositions.
func (r Rope) LongMagnitude() float64 {
	return math.Sqrt(1 + math.Log(max(r.Factor, 1))/math.Log(float64(max(r.OriginalPositions, 2))))
}

// readLong follows Ding et al., "LongRoPE: Extending LLM Context Window Beyond 2 Million Tokens", 2024.
func (r *Rope) readLong(rope Fields, positions int64) {
	r.Kind, r.Factor = RopeLong, rope.positive("factor", float64(positions)/float64(r.OriginalPositions))
	factors := func(key string) []float64 {
		rope.require(key)
		values := rope.Numbers(key)
		if int64(len(values)) != r.Size/2 || slices.ContainsFunc(values, func(x float64) bool { return x <= 0 }) {
			rope.Reject(key, fmt.Sprintf("a list of %d positive numbers", r.Size/2))
		}
		return values
	}
	r.ShortFactors, r.LongFactors = factors("short_factor"), factors("long_factor")
	r.Magnitude = rope.positive("attention_factor", r.LongMagnitude())
}

// Frequencies are the radians by which each pair of features turns from one position to the next, in sequences of the given length.
func (r Rope) Frequencies(length int64) []float64 {
	frequencies := make([]float64, r.Size/2)
	for pair := range frequencies {
		f := math.Pow(r.Theta, -2*float64(pair)/float64(r.Size))
		switch r.Kind {
		case RopeLinear:
			f /= r.Factor
		case RopeLlama3:
			kept := ramp(float64(r.OriginalPositions)*f/(2*math.Pi), r.SlowTurns, r.FastTurns)
			f *= kept + (1-kept)/r.Factor
		case RopeYaRN:
			first, last := r.yarnRange()
			slowed := ramp(float64(pair), first, last)
			f *= 1 - slowed + slowed/r.Factor
		case RopeLong:
			if length > r.OriginalPositions {
				f /= r.LongFactors[pair]
			} else {
				f /= r.ShortFactors[pair]
			}
		}
		frequencies[pair] = f
	}
	return frequencies
}

// yarnRange is the pairs between which YaRN blends the two paces.
func (r Rope) yarnRange() (first, last float64) {
	pairWith := func(turns float64) float64 {
		return float64(r.Size) * math.Log(float64(r.OriginalPositions)/(2*math.Pi*turns)) / (2 * math.Log(r.Theta))
	}
	first, last = pairWith(r.FastTurns), pairWith(r.SlowTurns)
	if r.Truncated {
		first, last = math.Floor(first), math.Ceil(last)
	}
	return max(first, 0), min(last, float64(r.Size-1))
}

// ramp rises from 0 at from to 1 at to. Where they are equal, it is a step.
func ramp(x, from, to float64) float64 {
	if x == from {
		return 0
	}
	return min(max((x-from)/(to-from), 0), 1)
}

// Words describes all but Theta. Checkpoints store these words, so they never change.
func (r Rope) Words(headSize int64) (words []string) {
	if r.Kind != RopeNone {
		words = append(words, fmt.Sprintf("%v rope scaling by %g", r.Kind, r.Factor))
	}
	switch r.Kind {
	case RopeLlama3:
		words = append(words, fmt.Sprintf("frequency factors %g and %g of %d positions", r.SlowTurns, r.FastTurns, r.OriginalPositions))
	case RopeYaRN:
		words = append(words, fmt.Sprintf("betas %g and %g of %d positions, truncated %t, magnitude %.6g, score factor %.6g",
			r.SlowTurns, r.FastTurns, r.OriginalPositions, r.Truncated, r.Magnitude, r.ScoreFactor))
	case RopeLong:
		words = append(words, fmt.Sprintf("factors %g and %g of %d positions, magnitude %.6g", r.ShortFactors, r.LongFactors, r.OriginalPositions, r.Magnitude))
	}
	if r.Size > 0 && r.Size != headSize {
		words = append(words, fmt.Sprintf("rope on %d features", r.Size))
	}
	return words
}
