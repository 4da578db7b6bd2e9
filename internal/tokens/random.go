package tokens

import (
	"math"
	"math/bits"
)

// Random returns uniform ids below vocab. Each is a function of the seed and its position alone,
// so every rank and every resumed run sees the same data.
func Random(vocab int64, seed uint64) *Data {
	only := &shard{name: "random data", length: math.MaxInt64, source: randomSource{key: mix(seed), vocab: uint64(vocab)}}
	return &Data{name: only.name, vocab: vocab, length: only.length, shards: []*shard{only}}
}

const goldenGamma = 0x9e3779b97f4a7c15

// randomSource is SplitMix64, whose state at any position is one multiplication away.
type randomSource struct{ key, vocab uint64 }

func (r randomSource) read(start int64, dst []int32) error {
	state := r.key + uint64(start)*goldenGamma
	for i := range dst {
		state += goldenGamma
		id, _ := bits.Mul64(mix(state), r.vocab)
		dst[i] = int32(id)
	}
	return nil
}

func mix(x uint64) uint64 {
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}
