package lower

import (
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep/internal/lir"
)

func TestPlaceKeepsLiveBuffersApart(t *testing.T) {
	const nodes = 40
	random := rand.New(rand.NewPCG(1, 2))
	for range 300 {
		m := &memory{end: nodes}
		for range 1 + random.IntN(60) {
			b := &buffer{first: random.IntN(nodes), permanent: random.IntN(10) == 0}
			b.last, b.Bytes = min(b.first+random.IntN(12), nodes), lir.Alignment*(1+random.Int64N(20))
			m.buffers = append(m.buffers, b)
		}
		size := m.place()
		for i, a := range m.buffers {
			require.LessOrEqual(t, a.offset+a.Bytes, size)
			for _, b := range m.buffers[:i] {
				together := a.permanent || b.permanent || a.first <= b.last && b.first <= a.last
				require.False(t, together && a.offset < b.offset+b.Bytes && b.offset < a.offset+a.Bytes)
			}
		}
		var live int64
		for _, r := range peak(m.buffers) {
			live += r.Bytes
		}
		require.LessOrEqual(t, size, live*3/2, "little is lost between buffers")
	}
}
