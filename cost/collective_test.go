package cost

import (
	"math"
	"math/rand"
	"reflect"
	"testing"
	"testing/quick"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var (
	builtins    = lookUpAll()
	h100, _     = Lookup("h100-80gb")
	h100Cluster = Target{GPU: h100, GPUsPerNode: 8, Network: 50e9}
)

func lookUpAll() (gpus []GPU) {
	for _, name := range Names() {
		g, _ := Lookup(name)
		gpus = append(gpus, g)
	}
	return gpus
}

// call is a random collective of 2 to 16,384 ranks on a built-in GPU.
type call struct {
	target Target
	kind   Collective
	bytes  int64
	place  Placement
}

func (call) Generate(r *rand.Rand, _ int) reflect.Value {
	nodes := int(math.Exp2(r.Float64() * 11.001))
	return reflect.ValueOf(call{
		target: Target{GPU: builtins[r.Intn(len(builtins))], GPUsPerNode: 8, Network: 1e9 * math.Exp2(7*r.Float64())},
		kind:   Collective(r.Intn(len(collectiveNames))),
		bytes:  int64(math.Exp2(36 * r.Float64())),
		place:  Placement{Ranks: max(2, nodes*(1+r.Intn(8))), Nodes: nodes},
	})
}

func (c call) seconds() float64 { return c.target.CollectiveSeconds(c.kind, c.bytes, c.place) }

func checkCalls(t *testing.T, property func(call) bool) {
	t.Helper()
	require.NoError(t, quick.Check(property, &quick.Config{MaxCount: 20000, Rand: rand.New(rand.NewSource(1))}))
}

func TestMoreBytesTakeLonger(t *testing.T) {
	checkCalls(t, func(c call) bool {
		more := c
		more.bytes += 1 + c.bytes/16
		return 0 < c.seconds() && c.seconds() < more.seconds() && !math.IsInf(more.seconds(), 0)
	})
}

func TestAFasterNetworkNeverHurts(t *testing.T) {
	checkCalls(t, func(c call) bool {
		faster := c
		faster.target.Network *= 2
		return faster.seconds() <= c.seconds()
	})
}

func TestNeverFasterThanTheLinks(t *testing.T) {
	checkCalls(t, func(c call) bool {
		bytes, ranks, nodes := float64(c.bytes), float64(c.place.Ranks), float64(c.place.Nodes)
		// The least that must enter some GPU, and some node for each of its cards.
		perGPU, perCard := bytes, bytes*nodes/ranks
		switch c.kind {
		case AllGather, ReduceScatter:
			perGPU, perCard = bytes*(1-1/ranks), perCard*(1-1/nodes)
		case AllToAll:
			perGPU, perCard = bytes*(1-1/ranks), bytes*(1-1/nodes)
		case AllReduce:
			perCard *= 2 * (1 - 1/nodes)
		case SendRecv:
			perCard = bytes
		}
		return c.seconds() >= perGPU/c.target.GPU.LinkBandwidth && (nodes == 1 || c.seconds() >= perCard/c.target.Network)
	})
}

func TestGroupingCostsBetweenOneCallAndSeparateCalls(t *testing.T) {
	checkCalls(t, func(c call) bool {
		const operands = 12
		whole := c
		whole.bytes *= operands
		grouped := c.target.groupedSeconds(c.kind, whole.bytes, operands, c.place)
		return c.target.groupedSeconds(c.kind, c.bytes, 1, c.place) == c.seconds() &&
			whole.seconds() < grouped && grouped < operands*c.seconds()
	})
}

func TestOneRankCostsNothing(t *testing.T) {
	alone := Placement{Ranks: 1, Nodes: 1}
	for kind := AllReduce; kind <= SendRecv; kind++ {
		assert.Zero(t, h100Cluster.CollectiveSeconds(kind, 1<<30, alone), kind)
		assert.Zero(t, h100Cluster.groupedSeconds(kind, 1<<30, 4, alone), kind)
	}
}

func TestEachRankBringsACard(t *testing.T) {
	slow := Target{GPU: h100, GPUsPerNode: 8, Network: 10e9}
	oneCard := slow.CollectiveSeconds(AllGather, 1<<36, Placement{Ranks: 64, Nodes: 64})
	eightCards := slow.CollectiveSeconds(AllGather, 1<<36, Placement{Ranks: 64, Nodes: 8})
	assert.InEpsilon(t, 8, oneCard/eightCards, 0.01)
}

func TestLatencyIsLinearForRingsAndLogarithmicForTrees(t *testing.T) {
	growth := func(kind Collective) float64 {
		return h100Cluster.CollectiveSeconds(kind, 8, Placement{Ranks: 16384, Nodes: 2048}) /
			h100Cluster.CollectiveSeconds(kind, 8, Placement{Ranks: 1024, Nodes: 128})
	}
	assert.InEpsilon(t, 16, growth(AllGather), 0.1)
	assert.Less(t, growth(AllReduce), 2.0)
}

func TestPricingDoesNotAllocate(t *testing.T) {
	assert.Zero(t, testing.AllocsPerRun(10, func() {
		h100Cluster.groupedSeconds(AllReduce, 1<<24, 3, Placement{Ranks: 64, Nodes: 8})
	}))
}

func BenchmarkCollectiveSeconds(b *testing.B) {
	for b.Loop() {
		h100Cluster.CollectiveSeconds(AllReduce, 1<<24, Placement{Ranks: 64, Nodes: 8})
	}
}
