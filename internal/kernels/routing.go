package kernels

import (
	_ "embed"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/lir"
)

var (
	//go:embed sort.cu
	sortFile string
	//go:embed dispatch.cu
	dispatchFile string
	//go:embed slots.cu
	slotsFile string
)

func sortIDs(in *lir.Instr, _ Target) []Launch {
	values := in.Node.Attrs.(ir.SortIDsAttrs).Groups
	return []Launch{specialize(sortFile, "").launch("sort_ids", values+1, warpThreads*warpThreads,
		append(addresses(in.In, in.Out), in.In[0].Elements(), values)...)}
}

func assignSlots(in *lir.Instr, _ Target) []Launch { return slotsLaunch(in, "assign_slots") }

// ExpectedSlots stands in for an ir.AssignSlots in a rehearsal, and routes as the estimate assumes.
func ExpectedSlots(in *lir.Instr) []Launch {
	launches := slotsLaunch(in, "expected_slots", in.Node.Attrs.(ir.AssignSlotsAttrs).ExpectedRows)
	launches[0].Awaits = false
	return launches
}

func slotsLaunch(in *lir.Instr, entry string, more ...int64) []Launch {
	a, shape := in.Node.Attrs.(ir.AssignSlotsAttrs), in.In[0].Shape
	args := append(addresses(in.In, in.Out), shape[0], a.PerRank, a.Block)
	return []Launch{specialize(slotsFile, "constexpr int K = %d;", shape[1]).launch(entry, a.Ranks, warpThreads*warpThreads, append(args, more...)...)}
}

// clearedByWarp is the most rows that one warp of a dispatch looks at, to clear those that are empty.
const clearedByWarp = 4

// dispatchSource also gives the packs in a row of x and y, which have one width.
func dispatchSource(in *lir.Instr, x, y lir.Operand) (Source, int64) {
	places, pack := in.In[0], packSize(x.Shape[1], x, y)
	return specialize(dispatchFile, "using T = %v; using Index = %s; constexpr int V = %d, K = %d; constexpr bool WEIGHTED = %t;",
		x.DType, indexType(max(x.Elements(), y.Elements(), places.Elements())), pack, places.Shape[1], len(in.In) == 4), x.Shape[1] / pack
}

func dispatchOrCombine(in *lir.Instr, _ Target) []Launch {
	source, packs := dispatchSource(in, in.In[2], in.Out[0])
	tokens, rows, weights := in.In[0].Shape[0], in.In[1].Elements(), int64(0)
	if len(in.In) == 4 {
		weights = in.In[3].Offset
	}
	threads := tokens * packs
	if in.Node.Op == ir.Dispatch {
		threads = max(threads, rows*warpThreads/clearedByWarp)
	}
	return []Launch{source.launch(in.Node.Op.Name+"_rows", ir.CeilDiv(threads, blockThreads), blockThreads,
		append(addresses(in.In[:3]), weights, in.Out[0].Offset, tokens, rows, packs)...)}
}

func choiceDots(in *lir.Instr, _ Target) []Launch {
	source, packs := dispatchSource(in, in.In[1], in.In[2])
	return []Launch{source.launch("choice_dots", ir.CeilDiv(in.In[0].Elements(), blockThreads/warpThreads), blockThreads,
		append(addresses(in.In, in.Out), in.In[0].Shape[0], in.In[1].Shape[0], packs)...)}
}
