package frameworks

import (
	"fmt"
	"slices"
	"strings"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/graph"
)

// The rules are those of Megatron-LM's training/arguments.py, and of core/parallel_state.py,
// core/pipeline_parallel/schedules.py and core/transformer/{transformer_config,pipeline_parallel_layer_layout}.py.
var megatron = Framework{
	Name:       "Megatron-LM core_v0.19.0",
	Recomputes: []lockstep.Recompute{lockstep.RecomputeNone, lockstep.RecomputeAttention, lockstep.RecomputeFull},
	Refuses:    megatronRefuses, Arguments: megatronArguments, Caveats: megatronCaveats,
}

func megatronRefuses(l Layout) string {
	shardsSequence := l.tp > 1 && !l.Recipe.NoSequenceParallel
	switch {
	case l.Recipe.FP8:
		return fp8Refusal
	case l.cp > 1 && l.Seq%(2*l.cp) != 0:
		return "the sequence length must divide by 2 × cp"
	case shardsSequence && l.Seq%(l.cp*l.tp) != 0:
		return "the sequence length must divide by cp × tp"
	case l.model.KeyValueHeads%l.tp != 0 && l.tp%l.model.KeyValueHeads != 0:
		return "the key and value heads must be a multiple or a divisor of tp"
	case l.model.FeedForward%l.tp != 0 || l.model.ExpertFeedForward%l.tp != 0:
		return "the feed-forward width must divide by tp"
	case l.tp > 1 && !shardsSequence && l.model.Experts > 0:
		return "experts with tp need sequence parallelism"
	case l.zero() > 1 && l.pp*l.dp > 1:
		return "ZeRO-2 and ZeRO-3 need Megatron-FSDP, which is offered only without pp and dp"
	case l.pp > 1 && l.Recipe.Schedule != graph.OneForwardOneBackward:
		return "its only pipeline schedule is 1f1b"
	case l.pp > 1 && l.Recipe.Interleave > 1 && l.microBatches()%l.pp != 0:
		return "its interleaved schedule needs the micro-batches to divide by pp"
	}
	return ""
}

func megatronArguments(l Layout, recompute lockstep.Recompute, cut []int) []string {
	var c commandLine
	// The ranks that these leave over are its data ranks, among which it places the experts.
	c.number("--tensor-model-parallel-size", l.tp)
	c.number("--pipeline-model-parallel-size", l.pp)
	c.number("--context-parallel-size", l.cp)
	if l.model.Experts > 0 {
		c.number("--expert-model-parallel-size", l.ep)
	}
	if l.tp > 1 && !l.Recipe.NoSequenceParallel {
		c.add("--sequence-parallel")
	}
	switch {
	case l.pp == 1:
	case slices.Min(cut) != slices.Max(cut):
		c.add("--pipeline-model-parallel-layout", megatronCut(cut))
	case l.Recipe.Interleave > 1:
		c.number("--num-virtual-stages-per-pipeline-rank", l.Recipe.Interleave)
	}
	if l.dp*l.fsdp*l.ep*l.cp > 1 {
		c.add("--overlap-grad-reduce")
	}
	if l.zero() > 0 {
		c.add("--use-distributed-optimizer", "--overlap-param-gather")
	}
	switch {
	case l.zero() == 1 && l.dp > 1:
		c.number("--num-distributed-optimizer-instances", l.dp)
	case l.zero() > 1:
		strategy := map[int]string{2: "optim_grads", 3: "optim_grads_params"}[l.zero()]
		c.add("--use-megatron-fsdp", "--data-parallel-sharding-strategy", strategy, "--ckpt-format", "fsdp_dtensor")
	}
	c.number("--micro-batch-size", l.MicroBatch)
	c.number("--global-batch-size", l.Batch)
	c.number("--seq-length", l.Seq)
	if l.Recipe.DType != graph.F32 {
		c.add("--bf16")
	}
	if l.Recipe.ReduceDType == graph.BF16 {
		c.add("--grad-reduce-in-bf16")
	}
	switch recompute {
	case lockstep.RecomputeAttention:
		c.add("--recompute-granularity", "selective")
	case lockstep.RecomputeFull:
		c.add("--recompute-granularity", "full", "--recompute-method", "uniform", "--recompute-num-layers", "1")
	}
	return c
}

// megatronCut writes a layout such as "Et*8|t*8|t*6L": the embedding, the layers of each chunk, and the loss.
func megatronCut(cut []int) string {
	chunks := make([]string, len(cut))
	for i, layers := range cut {
		if layers > 0 {
			chunks[i] = fmt.Sprint("t*", layers)
		}
	}
	return "E" + strings.Join(chunks, "|") + "L"
}

func megatronCaveats(l Layout) (caveats []string) {
	if l.zero() > 0 && l.cp*l.ep > 1 {
		caveats = append(caveats, "Megatron-LM also shards over cp and ep, so it will hold less memory than was priced.")
	}
	if l.zero() > 1 {
		caveats = append(caveats, "With --use-megatron-fsdp, CUDA_DEVICE_MAX_CONNECTIONS must not be 1.")
	} else if l.tp*l.cp > 1 {
		caveats = append(caveats, "With tp or cp and no Megatron-FSDP, GPUs before Blackwell need CUDA_DEVICE_MAX_CONNECTIONS=1.")
	}
	return caveats
}
