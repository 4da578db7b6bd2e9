package frameworks

import (
	"fmt"
	"slices"
	"strings"

	"github.com/lockstep-ml/lockstep"
	"github.com/lockstep-ml/lockstep/graph"
)

// The rules are those of torchtitan's config/job_config.py, distributed/{parallel_dims,pipeline_parallel,utils}.py
// and models/*/infra/parallelize.py, and of PyTorch's distributed/pipelining/{schedules,stage}.py.
var torchtitan = Framework{
	Name:       "torchtitan v0.2.2",
	Recomputes: []lockstep.Recompute{lockstep.RecomputeNone, lockstep.RecomputeSelective, lockstep.RecomputeFull},
	Refuses:    titanRefuses, Arguments: titanArguments, Caveats: titanCaveats,
}

// titanSchedules has a schedule's names with one chunk for each stage, and with several.
var titanSchedules = map[graph.Schedule][2]string{
	graph.OneForwardOneBackward: {"1F1B", "Interleaved1F1B"},
	graph.GPipe:                 {"GPipe", ""},
	graph.ZeroBubble:            {"", "InterleavedZeroBubble"},
}

func titanSchedule(l Layout) string {
	return titanSchedules[l.Recipe.Schedule][min(l.Recipe.Interleave, 2)-1]
}

func titanRefuses(l Layout) string {
	usesFSDP, splitsModel := l.fsdp*l.ep*l.cp > 1, l.tp*l.pp > 1
	switch {
	case l.Recipe.FP8:
		return fp8Refusal
	case l.Recipe.ReduceDType != graph.F32:
		return "it reduces gradients in f32 only"
	case l.tp > 1 && l.Recipe.NoSequenceParallel:
		return "its tp always shards the sequence"
	case l.Seq%(2*l.cp*l.tp) != 0:
		return "the sequence length must divide by 2 × cp × tp"
	case l.model.KeyValueHeads%l.tp != 0:
		return "the key and value heads must divide by tp"
	case !usesFSDP && splitsModel && l.dp > 1:
		return "its DDP does not mix with other axes"
	case !usesFSDP && splitsModel && l.Recipe.DType != graph.F32:
		return "it has mixed precision with tp or pp only when FSDP is on"
	case l.pp > 1:
		return titanRefusesPipeline(l)
	case l.zero() == 1:
		return "without pp, FSDP always shards the gradients"
	case l.zero() == 2 && l.microBatches() > 1:
		return "FSDP gathers the weights again for each micro-batch"
	}
	return ""
}

func titanRefusesPipeline(l Layout) string {
	passes, interleaved := l.microBatches(), l.Recipe.Interleave > 1
	switch {
	case l.zero() > 1:
		return "in a pipeline FSDP keeps whole weights and gradients until the step's end, which is ZeRO-1"
	case l.model.TiedEmbedding || strings.HasPrefix(l.model.Family, "qwen3") || l.model.Family == "gpt_oss":
		return "it has no pipeline for tied embeddings, Qwen3 or gpt-oss"
	case titanSchedule(l) == "":
		return "its gpipe has one chunk for each stage, and its zero-bubble several"
	case !interleaved && l.Recipe.Schedule == graph.OneForwardOneBackward && passes < l.pp:
		return "its 1f1b needs a micro-batch for each stage"
	case interleaved && passes%max(1, passes/l.pp) != 0:
		return "its interleaved schedules need rounds of equal size"
	}
	return ""
}

func titanArguments(l Layout, recompute lockstep.Recompute, cut []int) []string {
	var c commandLine
	// Expert parallelism has no ranks of its own there, but borrows them from the sharded axis.
	c.number("--parallelism.data_parallel_replicate_degree", l.dp)
	c.number("--parallelism.data_parallel_shard_degree", l.fsdp*l.ep)
	c.number("--parallelism.tensor_parallel_degree", l.tp)
	c.number("--parallelism.context_parallel_degree", l.cp)
	c.number("--parallelism.pipeline_parallel_degree", l.pp)
	if l.model.Experts > 0 {
		c.number("--parallelism.expert_parallel_degree", l.ep)
		c.number("--parallelism.expert_tensor_parallel_degree", l.tp)
	}
	switch l.zero() {
	case 1, 2:
		c.add("--parallelism.fsdp_reshard_after_forward", "never")
	case 3:
		c.add("--parallelism.fsdp_reshard_after_forward", "default")
	}
	localBatch := l.MicroBatch
	if l.pp > 1 {
		localBatch *= l.microBatches()
		c.add("--parallelism.pipeline_parallel_schedule", titanSchedule(l))
		c.add(titanCut(cut)...)
		// Its parser ends a list only at an option spelt with hyphens, and would take in all that follows.
		c.number("--parallelism.pipeline-parallel-microbatch-size", l.MicroBatch)
	}
	c.number("--training.local_batch_size", localBatch)
	c.number("--training.global_batch_size", l.Batch)
	c.number("--training.seq_len", l.Seq)
	if l.Recipe.DType == graph.F32 {
		c.add("--training.mixed_precision_param", "float32")
	}
	switch recompute {
	case lockstep.RecomputeNone:
		c.add("--activation_checkpoint.mode", "none")
	case lockstep.RecomputeSelective:
		c.add("--activation_checkpoint.mode", "selective", "--activation_checkpoint.selective_ac_option", "op")
	default:
		c.add("--activation_checkpoint.mode", "full")
	}
	return c
}

// titanCut uses the short form if the chunks are even but for the two at the ends, and otherwise names every module.
func titanCut(cut []int) (c commandLine) {
	most, last := slices.Max(cut), len(cut)-1
	if !slices.ContainsFunc(cut[1:last], func(layers int) bool { return layers != most }) {
		c.number("--parallelism.pipeline_parallel_layers_per_stage", most)
		c.number("--parallelism.pipeline_parallel_first_stage_less_layers", most-cut[0])
		c.number("--parallelism.pipeline_parallel_last_stage_less_layers", most-cut[last])
		return c
	}
	c.add("--parallelism.module_fqns_per_model_part")
	next := 0
	for chunk, layers := range cut {
		var modules []string
		if chunk == 0 {
			modules = append(modules, "tok_embeddings")
		}
		for range layers {
			modules = append(modules, fmt.Sprint("layers.", next))
			next++
		}
		if chunk == last {
			modules = append(modules, "norm", "output")
		}
		c.add(strings.Join(modules, ","))
	}
	return c
}

func titanCaveats(l Layout) (caveats []string) {
	if l.cp*l.ep > 1 {
		caveats = append(caveats, "torchtitan also shards the weights over cp and ep, so it will hold less memory and gather more than was priced.")
	}
	return caveats
}
