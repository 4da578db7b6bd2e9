package torchcost

import (
	"compress/gzip"
	"encoding/json"
	"maps"
	"math"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/lockstep-ml/lockstep/cost"
)

func gpuNamed(t require.TestingT, name string) cost.GPU {
	gpu, ok := cost.Lookup(name)
	require.True(t, ok, name)
	return gpu
}

// A script builds a step. Each result has a storage of its own, which lives until its last use.
type script struct {
	ops      []Op
	storages map[int]Storage
	region   int
	backward bool
}

func (s *script) input(dtype string, shape ...int64) Tensor {
	if s.storages == nil {
		s.storages = map[int]Storage{}
	}
	t := Tensor{DType: dtype, Shape: shape, Storage: len(s.storages)}
	s.storages[t.Storage] = Storage{Bytes: int64(t.bytes()), Born: -1}
	return t
}

// call adds an op whose arguments are named self and mat2, and whose result is like the given tensor.
func (s *script) call(name string, like Tensor, inputs ...Tensor) Tensor {
	result := s.input(like.DType, like.Shape...)
	s.storages[result.Storage] = Storage{Bytes: int64(result.bytes()), Born: len(s.ops), Freed: len(s.ops) + 1}
	o := Op{Name: "aten." + name + ".default", Results: []Tensor{result}, Region: s.region, Backward: s.backward}
	for i, t := range inputs {
		o.Args = append(o.Args, named([]string{"self", "mat2"}[i], t))
		used := s.storages[t.Storage]
		used.Freed = len(s.ops) + 1
		s.storages[t.Storage] = used
	}
	s.ops = append(s.ops, o)
	return result
}

func (s *script) price(t *testing.T, gpu string) Step {
	return PriceStep(gpuNamed(t, gpu), s.ops, s.storages)
}

// A measuredLoop is a step that ran on the GPU. None of its timings is among the samples. Its ops do not
// mark what a compiled function returns, so an unused result's gradient is missing from its memory.
type measuredLoop struct {
	Name                   string
	Ops                    []Op
	Storages               []Storage
	Seconds, KernelSeconds float64
	PeakBytes              int64
}

func readLoops(t *testing.T) (loops []measuredLoop) {
	file, err := os.Open("testdata/loops.json.gz")
	require.NoError(t, err)
	defer file.Close()
	text, err := gzip.NewReader(file)
	require.NoError(t, err)
	require.NoError(t, json.NewDecoder(text).Decode(&loops))
	return loops
}

// play runs a step on one stream, and returns its duration and its peak memory.
func play(step Step) (seconds float64, peak int64) {
	change := make([]int64, len(step.Prices)+2)
	for _, s := range step.Storages {
		change[s.Born+1] += s.Bytes
		change[s.Freed+1] -= s.Bytes
	}
	host, live := 0.0, change[0]+LibraryBytes
	for i, p := range step.Prices {
		host += p.HostSeconds
		if seconds = max(seconds, host) + p.Seconds; p.Class == Transfer {
			host = seconds
		}
		live += change[i+1]
		peak = max(peak, live+p.Workspace)
	}
	return seconds, peak
}

func TestPricesAgainstMeasuredLoops(t *testing.T) {
	times, sizes := map[string][]float64{}, map[string][]float64{}
	for _, l := range readLoops(t) {
		step := PriceStep(gpuNamed(t, "h200"), l.Ops, maps.Collect(slices.All(l.Storages)))
		seconds, peak := play(step)
		late, large := seconds/l.Seconds-1, float64(peak)/float64(l.PeakBytes)-1
		t.Logf("%-18s %5.1f ms %+5.1f%%   %5.2f GB %+5.1f%%", l.Name, 1e3*l.Seconds, 100*late, float64(l.PeakBytes)/1e9, 100*large)
		_, mode, _ := strings.Cut(l.Name, " ")
		times[mode], sizes[mode] = append(times[mode], late), append(sizes[mode], large)
		for i, p := range step.Prices {
			assert.False(t, p.Guessed, l.Ops[i].Name)
		}
	}
	mean := func(errors []float64) (sum float64) {
		for _, e := range errors {
			sum += math.Abs(e) / float64(len(errors))
		}
		return sum
	}
	require.Len(t, times, 2)
	assert.Less(t, mean(times["eager"]), 0.10)
	assert.Less(t, mean(sizes["eager"]), 0.04)
	assert.Less(t, mean(times["compiled"]), 0.15)
	assert.Less(t, mean(sizes["compiled"]), 0.20)
}

func TestALongRunSlowsMatmulsAsMeasured(t *testing.T) {
	var s script
	x := s.input("bfloat16", 16384, 3072)
	s.call("mm", x, x, s.input("bfloat16", 3072, 3072))
	busy := s.price(t, "h200").Prices[0].Seconds
	for range 100 {
		s.call("neg", x, x)
	}
	points := measured().Sustained
	assert.InEpsilon(t, points[len(points)-1].Slowdown, busy/s.price(t, "h200").Prices[0].Seconds, 0.03)
}

func TestEveryFamilyWasMeasured(t *testing.T) {
	wanted := []string{"_foreach", "index_put accumulate", "inductor softmax", "grouped matmul", "matmul 8-bit"}
	for _, table := range []map[string]string{reductions, rowOps, indexOps, rearrangements, listOps} {
		wanted = slices.AppendSeq(wanted, maps.Values(table))
	}
	for _, family := range imageOps {
		wanted = append(wanted, imageFamily(family, true), imageFamily(family, false))
	}
	for _, family := range wanted {
		assert.NotNil(t, measured().families[family], family)
	}
}

func TestAnUnknownOpIsNeverFree(t *testing.T) {
	var s script
	x := s.input("bfloat16", 4096, 4096)
	ops := []Op{
		{Name: "aten._fft_r2c.default", Args: []Arg{named("self", x)}, Results: []Tensor{s.input("complex64", 4096, 2049)}},
		{Name: "mine.returns_nothing.default", Args: []Arg{named("x", x)}},
		{Name: "mine.returns_its_input.default", Args: []Arg{named("x", x)}, Results: []Tensor{x}},
		{Name: "aten.view.default", Args: []Arg{named("self", x)}, Results: []Tensor{x}},
	}
	for _, region := range []int{0, 1} {
		for i := range ops {
			ops[i].Region = region
		}
		prices := PriceStep(gpuNamed(t, "h200"), ops, s.storages).Prices
		for i, p := range prices[:3] {
			assert.True(t, p.Guessed, ops[i].Name)
			assert.Greater(t, p.Seconds, x.bytes()/4.8e12, ops[i].Name)
		}
		assert.Zero(t, prices[3].Seconds)
		assert.False(t, prices[3].Guessed)
	}
}

func TestStridesAndAlignmentCost(t *testing.T) {
	var s script
	x := s.input("bfloat16", 8192, 4096)
	s.call("add", x, x, s.input("bfloat16", 8192, 4096))
	s.call("add", x, x, s.input("bfloat16", 4096))
	transposed := s.input("bfloat16", 8192, 4096)
	transposed.Strides = []int64{1, 8192}
	s.call("add", x, x, transposed)
	for _, columns := range []int64{30000, 30001} {
		s.call("mm", Tensor{DType: "bfloat16", Shape: []int64{8192, columns}}, x, s.input("bfloat16", 4096, columns))
	}
	p := s.price(t, "h200").Prices
	assert.Greater(t, p[1].Seconds, 1.3*p[0].Seconds, "a broadcast loses its vector loads")
	assert.Greater(t, p[2].Seconds, 2*p[1].Seconds, "a transpose wastes cache lines")
	assert.Greater(t, p[4].Seconds, 2*p[3].Seconds, "an odd size loses Hopper's matmul")
}

func TestOtherGPUsStayUnderTheirPeaks(t *testing.T) {
	var s script
	x := s.input("bfloat16", 8192, 8192)
	s.call("mm", x, x, s.input("bfloat16", 8192, 8192))
	s.call("neg", x, x)
	for _, name := range cost.Names() {
		gpu, p := gpuNamed(t, name), s.price(t, name).Prices
		assert.InDelta(t, 0.7, p[0].Flops/p[0].Seconds/gpu.BF16Flops, 0.3, name)
		assert.InDelta(t, 0.85, 2*x.bytes()/p[1].Seconds/gpu.MemoryBandwidth, 0.15, name)
		assert.Equal(t, name != "h200", strings.Contains(Assumption(gpu), "scaled"))
	}
}

// A captured job is a file, so an op may have any name with any tensors.
func TestEmptyOperandsGetFinitePrices(t *testing.T) {
	shaped := func(name string, shape ...int64) Arg { return named(name, Tensor{DType: "bfloat16", Shape: shape}) }
	const attention = "aten._scaled_dot_product_cudnn_attention.default"
	for name, o := range map[string]Op{
		"no keys":     {Name: attention, Args: []Arg{shaped("key", 0, 0)}},
		"empty heads": {Name: attention, Args: []Arg{shaped("query", 1, 1, 0)}},
		"no groups":   {Name: "aten._grouped_mm.default", Args: []Arg{shaped("self", 0, 0), shaped("offs", 0)}},
	} {
		o.Results = []Tensor{{DType: "bfloat16", Storage: 1}}
		assert.False(t, math.IsNaN(PriceStep(gpuNamed(t, "h200"), []Op{o}, nil).Prices[0].Seconds), name)
	}
}

func TestAnyOpsGetFinitePrices(t *testing.T) {
	names := []string{"_scaled_dot_product_cudnn_attention", "_scaled_dot_product_flash_attention_backward", "alias", "_foreach_add_", "copy_"}
	for _, table := range []map[string]string{reductions, rowOps, imageOps, indexOps, rearrangements, listOps} {
		names = slices.AppendSeq(names, maps.Keys(table))
	}
	names = slices.Sorted(slices.Values(slices.AppendSeq(names, maps.Keys(union(elementwise, matmuls, convolutions)))))
	argNames := strings.Fields("self mat2 input weight grad_output query key value indices dim groups output_mask out is_causal offs")
	sizes := rapid.SliceOfN(rapid.SampledFrom([]int64{0, 1, 3, 64, 1 << 30}), 0, 4)
	tensors := rapid.SliceOfN(rapid.Custom(func(t *rapid.T) Tensor {
		return Tensor{
			DType: rapid.SampledFrom([]string{"bfloat16", "float32", "bool", "int64"}).Draw(t, "dtype"), Shape: sizes.Draw(t, "shape"),
			Strides: sizes.Draw(t, "strides"), Storage: rapid.IntRange(0, 7).Draw(t, "storage"), Host: rapid.IntRange(0, 9).Draw(t, "host") == 9,
		}
	}), 0, 2)
	args := rapid.SliceOfN(rapid.Custom(func(t *rapid.T) Arg {
		numbers := rapid.SliceOfN(rapid.SampledFrom([]float64{-9, -1, 0, 1, 2}), 0, 2).Draw(t, "numbers")
		return Arg{rapid.SampledFrom(argNames).Draw(t, "name"), tensors.Draw(t, "tensors"), numbers}
	}), 0, 4)
	gpu := gpuNamed(t, "a100-80gb")
	rapid.Check(t, func(t *rapid.T) {
		ops := rapid.SliceOfN(rapid.Custom(func(t *rapid.T) Op {
			return Op{
				Name: "aten." + rapid.SampledFrom(names).Draw(t, "op") + ".default", Args: args.Draw(t, "args"), Results: tensors.Draw(t, "results"),
				Region: rapid.IntRange(0, 2).Draw(t, "region"), Backward: rapid.Bool().Draw(t, "backward"),
			}
		}), 1, 30).Draw(t, "ops")
		storages := map[int]Storage{}
		for id := range 7 {
			born := rapid.IntRange(-1, len(ops)-1).Draw(t, "born")
			storages[id] = Storage{512, born, rapid.IntRange(born+1, len(ops)).Draw(t, "freed")}
		}
		step := PriceStep(gpu, ops, storages)
		for i, p := range step.Prices {
			require.True(t, p.Seconds >= 0 && p.HostSeconds >= 0 && p.Flops >= 0 && p.Workspace >= 0, "%v costs %v", ops[i], p)
			require.False(t, math.IsInf(p.Seconds, 0))
		}
		for _, s := range step.Storages {
			require.True(t, -1 <= s.Born && s.Born <= s.Freed && s.Freed <= len(ops), s)
		}
	})
}
