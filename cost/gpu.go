package cost

import (
	"errors"
	"fmt"
	"math"
	"reflect"
	"strconv"
)

// GPU is the figures of a hardware profile. Rates are per second, latencies are in seconds, and an
// efficiency is a share of a peak at the full clock. A figure is positive unless it is tagged optional.
type GPU struct {
	Name string `json:"name"`
	// MemoryBytes is the total that nvidia-smi reports. Target.Reserve is the part that a job cannot use.
	MemoryBytes     int64 `json:"memory_bytes"`
	Multiprocessors int   `json:"multiprocessors" most:"1e5"`
	// ComputeCapability is the architecture, such as 90 for 9.0, or 0 if it is not known.
	ComputeCapability int `json:"compute_capability" most:"1e4" optional:""`
	// BF16Flops is the dense tensor-core peak; the other two use no tensor cores.
	BF16Flops       float64 `json:"bf16_flops"`
	F32Flops        float64 `json:"f32_flops"`
	F64Flops        float64 `json:"f64_flops"`
	MemoryBandwidth float64 `json:"memory_bandwidth"`

	// StepLatency is the host's part of a step: inputs, the graph's launch, and reading results back.
	StepLatency float64 `json:"step_latency" most:"1"`
	// These are what a kernel of each kind takes inside a CUDA graph, however little it does.
	KernelLatency    float64 `json:"kernel_latency" most:"1"`
	ReductionLatency float64 `json:"reduction_latency" most:"1"`
	MatmulLatency    float64 `json:"matmul_latency" most:"1"`
	AttentionLatency float64 `json:"attention_latency" most:"1"`

	// StreamEfficiency is the share of MemoryBandwidth that an elementwise kernel gets, and
	// ReductionEfficiency that of one whose threads must combine their results, such as a norm.
	StreamEfficiency    float64 `json:"stream_efficiency" most:"1"`
	ReductionEfficiency float64 `json:"reduction_efficiency" most:"1"`
	// MemoryExposure is how much of the shorter of a kernel's arithmetic and traffic the longer fails to hide.
	MemoryExposure float64 `json:"memory_exposure" most:"1" optional:""`

	// MatmulEfficiency is that of a matmul's inner loop. Starting and storing a tile costs as much as
	// MatmulRamp more of the inner dimension, and the last wave of tiles leaves MatmulTail of a wave idle.
	MatmulEfficiency float64 `json:"matmul_efficiency" most:"1"`
	MatmulRamp       float64 `json:"matmul_ramp" most:"1e5" optional:""`
	MatmulTail       float64 `json:"matmul_tail" most:"1" optional:""`
	// F32Efficiency serves for f64 too. GroupedEfficiency is that of the experts' matmuls, relative to a plain one's,
	// on any GPU but Hopper.
	F32Efficiency     float64 `json:"f32_efficiency" most:"1"`
	GroupedEfficiency float64 `json:"grouped_efficiency" most:"1"`

	// FP8Speedup is how many times as fast a matmul's inner loop runs in 8 bits as in bf16, at the same clock. If it is 0,
	// an H200's is assumed.
	FP8Speedup float64 `json:"fp8_speedup" most:"10" optional:""`

	// AttentionEfficiency is that of fused attention's products. A score's softmax costs as much as
	// AttentionSoftmax more of the head size, and starting on a query as much as AttentionRamp more keys.
	AttentionEfficiency float64 `json:"attention_efficiency" most:"1"`
	AttentionSoftmax    float64 `json:"attention_softmax" most:"1e5" optional:""`
	AttentionRamp       float64 `json:"attention_ramp" most:"1e5" optional:""`
	// The same for the backward pass.
	AttentionGradEfficiency float64 `json:"attention_grad_efficiency" most:"1"`
	AttentionGradSoftmax    float64 `json:"attention_grad_softmax" most:"1e5" optional:""`
	AttentionGradRamp       float64 `json:"attention_grad_ramp" most:"1e5" optional:""`

	// Power is counted as a share of what the tensor cores draw at their peak. The memory draws MemoryPower
	// at its own. The GPU meets its limit at ThrottleLoad; past that the clock falls, until at a load
	// of 1 arithmetic takes 1 + Throttle times as long.
	MemoryPower  float64 `json:"memory_power" most:"10" optional:""`
	ThrottleLoad float64 `json:"throttle_load" most:"0.99" optional:""`
	Throttle     float64 `json:"throttle" most:"10" optional:""`
	// ClockSpread is the relative standard deviation of that clock among GPUs. A job keeps the slowest one's pace.
	ClockSpread float64 `json:"clock_spread" most:"1" optional:""`

	// CommMultiprocessors is how many multiprocessors an NCCL kernel takes from compute. Contention
	// is what that costs a kernel, relative to the loss of so many multiprocessors' work.
	CommMultiprocessors int     `json:"comm_multiprocessors"`
	Contention          float64 `json:"contention" most:"10" optional:""`
	// LinkBandwidth is what NCCL achieves within a node, for one GPU in one direction.
	LinkBandwidth float64 `json:"link_bandwidth"`
	// NVLSBandwidth is the same when the switch reduces; 0 if it cannot.
	NVLSBandwidth float64 `json:"nvls_bandwidth" optional:""`
	// LaunchLatency is the fixed cost of a collective.
	LaunchLatency float64 `json:"launch_latency" most:"1"`
	// LinkLatency and NetworkLatency are one hop within a node and between nodes.
	LinkLatency    float64 `json:"link_latency" most:"1"`
	NetworkLatency float64 `json:"network_latency" most:"1"`
	// NetworkEfficiency is the share of a card's line rate that carries payload.
	NetworkEfficiency float64 `json:"network_efficiency" most:"1"`
	// FabricEfficiency is the share of that which is left when all of a job's groups cross the switches at once.
	FabricEfficiency float64 `json:"fabric_efficiency" most:"1"`
}

// A Figure is one of a GPU's numbers.
type Figure struct {
	Key         string
	Value, Most float64
	// At is nil for a count.
	At       *float64
	optional bool
}

// Figures lists the GPU's numbers in order.
func (g *GPU) Figures() (figures []Figure) {
	for field, value := range reflect.ValueOf(g).Elem().Fields() {
		f := Figure{Key: field.Tag.Get("json"), Most: math.Inf(1)}
		switch {
		case value.CanFloat():
			f.Value, f.At = value.Float(), value.Addr().Interface().(*float64)
		case value.CanInt():
			f.Value = float64(value.Int())
		default:
			continue
		}
		if most, err := strconv.ParseFloat(field.Tag.Get("most"), 64); err == nil {
			f.Most = most
		}
		_, f.optional = field.Tag.Lookup("optional")
		figures = append(figures, f)
	}
	return figures
}

func (g *GPU) validate() error {
	if g.Name == "" {
		return errors.New(`"name" is missing`)
	}
	for _, f := range g.Figures() {
		switch {
		case math.IsNaN(f.Value):
			return fmt.Errorf("%q is not a number", f.Key)
		case f.Value < 0:
			return fmt.Errorf("%q is negative", f.Key)
		case f.Value == 0 && !f.optional:
			return fmt.Errorf("%q is missing or zero", f.Key)
		case f.Value > f.Most:
			return fmt.Errorf("%q is %g, above its limit of %g", f.Key, f.Value, f.Most)
		}
	}
	if g.CommMultiprocessors >= g.Multiprocessors {
		return errors.New(`"comm_multiprocessors" leaves none for compute`)
	}
	return nil
}
