package hfconfig

import "errors"

const originalPositions = "original_max_position_embeddings"

// readRope reads both spellings: rope_theta beside rope_scaling, and rope_parameters for both.
// As in transformers, rope_scaling wins over rope_parameters, and their keys over the top level's.
func readRope(f fields, positions int64, defaultTheta float64) (theta float64, scaling RopeScaling) {
	rope := f.nested("rope_scaling")
	if len(rope.members) == 0 {
		rope = f.nested("rope_parameters")
	}
	for _, level := range []fields{f, rope} {
		if level.positive("partial_rotary_factor", 1) != 1 {
			level.unsupported("partial_rotary_factor", "1.0")
		}
	}
	if rope.has(fullLayer) || rope.has(slidingLayer) {
		f.fail(errors.New("rope_parameters for each layer type are not supported; supported: one set for all layers"))
	}
	theta = rope.positive("rope_theta", f.positive("rope_theta", defaultTheta))

	kindKey := "rope_type"
	if !rope.has(kindKey) && rope.has("type") {
		kindKey = "type"
	}
	if rope.has("factor") {
		rope.require(kindKey)
	}
	switch rope.text(kindKey, RopeNone.String()) {
	case RopeNone.String():
	case RopeLinear.String():
		scaling = RopeScaling{Kind: RopeLinear, Factor: ropeFactor(rope, "factor")}
	case RopeLlama3.String():
		scaling = readLlama3Scaling(rope)
		// For this key alone, the top level wins.
		scaling.OriginalPositions = f.sizeOr(originalPositions, rope.sizeOr(originalPositions, positions))
	default:
		rope.unsupported(kindKey, "default, linear, llama3")
	}
	return theta, scaling
}

func readLlama3Scaling(rope fields) RopeScaling {
	scaling := RopeScaling{
		Kind:           RopeLlama3,
		Factor:         ropeFactor(rope, "factor"),
		LowFreqFactor:  ropeFactor(rope, "low_freq_factor"),
		HighFreqFactor: ropeFactor(rope, "high_freq_factor"),
	}
	// The blend between the two bands divides by their difference.
	if scaling.HighFreqFactor <= scaling.LowFreqFactor {
		rope.reject("high_freq_factor", "greater than low_freq_factor")
	}
	return scaling
}

func ropeFactor(rope fields, key string) float64 {
	rope.require(key)
	return rope.positive(key, 1)
}
