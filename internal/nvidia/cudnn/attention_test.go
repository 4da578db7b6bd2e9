package cudnn

import (
	"math"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep/internal/nvidia/driver/drivertest"
)

var small = Attention{Batch: 2, Heads: 4, KVHeads: 2, Seq: 128, HeadSize: 64, Scale: 0.125, Causal: true, Type: BFloat16}

func vary(change func(*Attention)) Attention {
	a := small
	change(&a)
	return a
}

func TestUnsupportedShapesAndVersions(t *testing.T) {
	require.NoError(t, small.check(91400))
	require.ErrorIs(t, small.check(91001), ErrUnsupported)
	require.ErrorIs(t, vary(func(a *Attention) { a.HeadSize = 20 }).check(91400), ErrUnsupported)
	require.ErrorIs(t, vary(func(a *Attention) { a.HeadSize = 264 }).check(91400), ErrUnsupported)

	invalid := vary(func(a *Attention) { a.KVHeads = 3 }).check(91400)
	require.Error(t, invalid)
	require.NotErrorIs(t, invalid, ErrUnsupported)
}

func TestOperationsAreWellFormed(t *testing.T) {
	drivertest.RequireLibrary(t, library.Load())
	for _, build := range []func(*graph){small.forward, small.backward, vary(func(a *Attention) { a.Seq = 100 }).backward} {
		var g graph
		build(&g)
		require.NoError(t, g.err)
		require.NoError(t, g.arena.destroy())
	}
}

func openHandle(t *testing.T) *Handle {
	handle, err := NewHandle()
	drivertest.RequireLibrary(t, err)
	t.Cleanup(func() { assert.NoError(t, handle.Close()) })
	return handle
}

func TestScratchLimit(t *testing.T) {
	drivertest.Open(t)
	_, err := openHandle(t).NewBackward(small, 1024)
	require.ErrorIs(t, err, ErrUnsupported)
}

func TestAttentionMatchesReference(t *testing.T) {
	for name, a := range map[string]Attention{
		"causal":        small,
		"full":          vary(func(a *Attention) { a.Causal = false }),
		"ragged":        vary(func(a *Attention) { a.Seq = 203 }),
		"ragged full":   vary(func(a *Attention) { a.Seq, a.Causal, a.KVHeads = 77, false, 4 }),
		"ragged short":  vary(func(a *Attention) { a.Seq, a.HeadSize, a.Batch = 5, 104, 5 }),
		"f16 ungrouped": vary(func(a *Attention) { a.Type, a.KVHeads, a.Batch, a.Seq = Float16, 4, 1, 256 }),
	} {
		t.Run(name, func(t *testing.T) {
			gpu := drivertest.Open(t)
			handle := openHandle(t)
			forward, err := handle.NewForward(a, 1<<30)
			require.NoError(t, err)
			defer func() { assert.NoError(t, forward.Close()) }()
			backward, err := handle.NewBackward(a, 1<<30)
			require.NoError(t, err)
			defer func() { assert.NoError(t, backward.Close()) }()

			// The later rounds show that plans keep no addresses.
			checkPasses(t, gpu, a, forward, backward, 1, func(enqueue func() error) { require.NoError(t, enqueue()) })
			for candidate := range forward.Candidates() {
				require.NoError(t, forward.Select(candidate))
				checkPasses(t, gpu, a, forward, backward, 2, gpu.Replay)
			}
		})
	}
}

func checkPasses(t *testing.T, gpu *drivertest.GPU, a Attention, forward, backward *Plan, seed uint64, run func(func() error)) {
	format := map[DataType]drivertest.Format{BFloat16: drivertest.BFloat16, Float16: drivertest.Float16}[a.Type]
	random := rand.New(rand.NewPCG(seed, 0))
	draw := func(heads int64) []float64 {
		values := make([]float64, a.Batch*a.Seq*heads*a.HeadSize)
		for i := range values {
			values[i] = float64(random.IntN(65)-32) / 16
		}
		return values
	}
	q, k, v, dO := draw(a.Heads), draw(a.KVHeads), draw(a.KVHeads), draw(a.Heads)
	want := reference(a, q, k, v, dO)
	like := func(values []float64) uintptr { return gpu.Alloc(int64(len(values) * format.Size)) }
	at := Tensors{
		Q: gpu.Upload(format, q), K: gpu.Upload(format, k), V: gpu.Upload(format, v), DO: gpu.Upload(format, dO),
		O: like(q), DQ: like(q), DK: like(k), DV: like(v), Stats: gpu.Alloc(int64(4 * len(want.stats))),
	}
	for _, plan := range []*Plan{forward, backward} {
		scratch := gpu.Alloc(plan.ScratchSize())
		run(func() error { return plan.Run(gpu.Stream, at, scratch) })
	}
	compare := func(name string, format drivertest.Format, address uintptr, want []float64, tolerance float64) {
		var distance, norm float64
		for i, got := range gpu.Download(format, address, len(want)) {
			distance, norm = math.Hypot(distance, got-want[i]), math.Hypot(norm, want[i])
		}
		assert.True(t, distance <= tolerance*norm, "%s has relative error %g", name, distance/norm)
	}
	compare("stats", drivertest.Float32, at.Stats, want.stats, 1e-4)
	compare("o", format, at.O, want.o, 1e-2)
	compare("dq", format, at.DQ, want.dQ, 1e-2)
	compare("dk", format, at.DK, want.dK, 1e-2)
	compare("dv", format, at.DV, want.dV, 1e-2)
}

type results struct{ o, stats, dQ, dK, dV []float64 }

func reference(a Attention, q, k, v, dO []float64) results {
	like := func(x []float64) []float64 { return make([]float64, len(x)) }
	r := results{o: like(q), dQ: like(q), dK: like(k), dV: like(v)}
	scale := float64(a.Scale)
	for n := range a.Batch * a.Heads * a.Seq {
		batch, head, i := n/(a.Heads*a.Seq), n/a.Seq%a.Heads, n%a.Seq
		query := func(x []float64) []float64 { return x[((batch*a.Seq+i)*a.Heads+head)*a.HeadSize:][:a.HeadSize] }
		key := func(x []float64, j int64) []float64 {
			return x[((batch*a.Seq+j)*a.KVHeads+head/(a.Heads/a.KVHeads))*a.HeadSize:][:a.HeadSize]
		}
		visible := a.Seq
		if a.Causal {
			visible = i + 1
		}
		p, total := make([]float64, visible), 0.0
		for j := range visible {
			p[j] = math.Exp(scale * dot(query(q), key(k, j)))
			total += p[j]
		}
		r.stats = append(r.stats, math.Log(total))
		for j := range visible {
			p[j] /= total
			addScaled(query(r.o), p[j], key(v, j))
		}
		delta := dot(query(dO), query(r.o))
		for j := range visible {
			dS := scale * p[j] * (dot(query(dO), key(v, j)) - delta)
			addScaled(key(r.dV, j), p[j], query(dO))
			addScaled(key(r.dK, j), dS, query(q))
			addScaled(query(r.dQ), dS, key(k, j))
		}
	}
	return r
}

func dot(x, y []float64) (sum float64) {
	for i := range x {
		sum += x[i] * y[i]
	}
	return sum
}

func addScaled(sum []float64, factor float64, x []float64) {
	for i := range sum {
		sum[i] += factor * x[i]
	}
}
