package cost

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"unicode"
)

// GPU is a hardware profile. Rates are per second and latencies in seconds.
type GPU struct {
	Name string `json:"name"`
	// MemoryBytes is the total that the driver reports.
	MemoryBytes     int64 `json:"memory_bytes"`
	Multiprocessors int   `json:"multiprocessors"`
	// BF16Flops is the dense tensor-core peak; the other two use no tensor cores.
	BF16Flops       float64 `json:"bf16_flops"`
	F32Flops        float64 `json:"f32_flops"`
	F64Flops        float64 `json:"f64_flops"`
	MemoryBandwidth float64 `json:"memory_bandwidth"`
	// MatmulEfficiency is the share of BF16Flops that a large matmul sustains in training.
	MatmulEfficiency float64 `json:"matmul_efficiency"`
	// AttentionEfficiency is the share of BF16Flops that fused attention sustains.
	AttentionEfficiency float64 `json:"attention_efficiency"`

	// LinkBandwidth is what NCCL achieves within a node, for one GPU in one direction.
	LinkBandwidth float64 `json:"link_bandwidth"`
	// NVLSBandwidth is the same when the switch reduces; 0 if it cannot.
	NVLSBandwidth float64 `json:"nvls_bandwidth"`
	// LaunchLatency is the fixed cost of a collective.
	LaunchLatency float64 `json:"launch_latency"`
	// LinkLatency and NetworkLatency are one hop within a node and between nodes.
	LinkLatency    float64 `json:"link_latency"`
	NetworkLatency float64 `json:"network_latency"`
	// CommMultiprocessors is how many multiprocessors an NCCL kernel takes from compute.
	CommMultiprocessors int `json:"comm_multiprocessors"`
}

// ProfileVersion is the version of the JSON format that ParseProfile reads.
const ProfileVersion = 1

const mib = 1 << 20

// defaultNetworkLatency is a ring step on ALCF's Slingshot cluster; it serves for every network.
const defaultNetworkLatency = 8e-6

// The profiles describe SXM boards on NVSwitch. "Published" marks the maker's
// specification, and "fitted" a fit to the timings that docs/costs.md lists.
var (
	a100 = GPU{
		Name:                "a100-80gb",
		MemoryBytes:         81920 * mib, // nvidia-smi
		Multiprocessors:     108,         // published, as are the next four
		BF16Flops:           312e12,
		F32Flops:            19.5e12,
		F64Flops:            9.7e12,
		MemoryBandwidth:     2039e9,
		MatmulEfficiency:    0.8, // assumed, as is the next
		AttentionEfficiency: 0.6,
		LinkBandwidth:       234e9, // fitted, as are the next two
		LaunchLatency:       9.6e-6,
		LinkLatency:         0.91e-6,
		NetworkLatency:      defaultNetworkLatency,
		CommMultiprocessors: 24, // NVIDIA/nccl#1225: 24 blocks; #689: each fills a multiprocessor
	}
	h100 = GPU{
		Name:                "h100-80gb",
		MemoryBytes:         81559 * mib, // nvidia-smi
		Multiprocessors:     132,         // published, as are the next four
		BF16Flops:           989e12,
		F32Flops:            67e12,
		F64Flops:            34e12,
		MemoryBandwidth:     3350e9,
		MatmulEfficiency:    0.7, // assumed, as is the next
		AttentionEfficiency: 0.6,
		LinkBandwidth:       392e9, // fitted, as are the next three
		NVLSBandwidth:       292e9,
		LaunchLatency:       5.6e-6,
		LinkLatency:         0.76e-6,
		NetworkLatency:      defaultNetworkLatency,
		CommMultiprocessors: 24, // NCCL logs "24 coll channels" on 8 H100s
	}
	b200 = GPU{
		Name:                "b200",
		MemoryBytes:         183359 * mib, // nvidia-smi
		Multiprocessors:     148,          // published, as are the next four
		BF16Flops:           2250e12,
		F32Flops:            75e12,
		F64Flops:            37e12,
		MemoryBandwidth:     7700e9,
		MatmulEfficiency:    0.65, // assumed, as is the next
		AttentionEfficiency: 0.6,
		LinkBandwidth:       745e9, // fitted, as are the next three
		NVLSBandwidth:       479e9,
		LaunchLatency:       8.1e-6,
		LinkLatency:         1.2e-6,
		NetworkLatency:      defaultNetworkLatency,
		CommMultiprocessors: 32, // NCCL's NVLS_NCHANNELS_SM100; assumed for rings
	}

	builtins = []GPU{
		a100.withMemory("a100-40gb", 40960*mib, 1555e9), // nvidia-smi; published
		a100,
		h100,
		powerCappedH100(),
		h100.withMemory("h200", 143771*mib, 4800e9), // nvidia-smi; published
		b200,
	}
)

func (g GPU) withMemory(name string, size int64, bandwidth float64) GPU {
	g.Name, g.MemoryBytes, g.MemoryBandwidth = name, size, bandwidth
	return g
}

// powerCappedH100 is the part of torchtitan's benchmarks: HBM2e and 500 W.
func powerCappedH100() GPU {
	g := h100.withMemory("h100-96gb", 97871*mib, 2400e9) // nvidia-smi's total on other 96 GB Hoppers
	g.MatmulEfficiency = 0.6                             // assumed: the cap lowers the clock
	return g
}

// Names lists the built-in profiles.
func Names() []string {
	names := make([]string, len(builtins))
	for i, g := range builtins {
		names[i] = g.Name
	}
	return names
}

// Lookup finds a built-in profile by its name, in any case.
func Lookup(name string) (GPU, bool) {
	for _, g := range builtins {
		if strings.EqualFold(g.Name, name) {
			return g, true
		}
	}
	return GPU{}, false
}

// Match finds the built-in profile for a device as its driver describes it,
// such as "NVIDIA H100 80GB HBM3". PCIe and NVL cards, which have other clocks
// and links, and MIG slices match none.
func Match(deviceName string, memoryBytes int64) (GPU, bool) {
	words := strings.FieldsFunc(strings.ToLower(deviceName), func(r rune) bool {
		return !unicode.IsLetter(r) && !unicode.IsDigit(r)
	})
	if slices.ContainsFunc(words, func(w string) bool { return w == "pcie" || w == "nvl" || w == "mig" }) {
		return GPU{}, false
	}
	// The total moves a little with the driver's version and the call that reads it.
	const memoryTolerance = 0.05
	for _, g := range builtins {
		model, _, _ := strings.Cut(g.Name, "-")
		if slices.Contains(words, model) && math.Abs(float64(memoryBytes)/float64(g.MemoryBytes)-1) <= memoryTolerance {
			return g, true
		}
	}
	return GPU{}, false
}

type profileHeader struct {
	Version *int    `json:"version"`
	Base    *string `json:"base"`
}

// ParseProfile reads a JSON profile: GPU's keys, a "version", and optionally a
// built-in "base" that supplies whatever is left out.
func ParseProfile(data []byte) (GPU, error) {
	g, err := decodeProfile(data)
	if err == nil {
		err = g.validate()
	}
	if err != nil {
		return GPU{}, fmt.Errorf("GPU profile: %w", err)
	}
	return g, nil
}

func decodeProfile(data []byte) (GPU, error) {
	var file struct {
		profileHeader
		GPU
	}
	// The header is read first, so that a newer file is refused for its version
	// and not for its keys.
	if err := json.Unmarshal(data, &file.profileHeader); err != nil {
		return GPU{}, explainJSON(err)
	}
	if file.Version == nil {
		return GPU{}, fmt.Errorf(`"version" is missing; write "version": %d`, ProfileVersion)
	}
	if *file.Version != ProfileVersion {
		return GPU{}, fmt.Errorf("unknown version %d; this build reads version %d", *file.Version, ProfileVersion)
	}
	if file.Base != nil {
		var ok bool
		if file.GPU, ok = Lookup(*file.Base); !ok {
			return GPU{}, fmt.Errorf("unknown base %q; choose from %s", *file.Base, strings.Join(Names(), ", "))
		}
	}
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(&file); err != nil {
		return GPU{}, explainJSON(err)
	}
	return file.GPU, nil
}

// explainJSON words a type mismatch by the file's key rather than by Go's types.
func explainJSON(err error) error {
	mismatch, ok := errors.AsType[*json.UnmarshalTypeError](err)
	if !ok {
		return err
	}
	if mismatch.Field == "" {
		return fmt.Errorf("expected a JSON object, found %s", mismatch.Value)
	}
	key := mismatch.Field[strings.LastIndex(mismatch.Field, ".")+1:]
	return fmt.Errorf("%q takes %s, not %s", key, mismatch.Type.Kind(), mismatch.Value)
}

func (g GPU) validate() error {
	if g.Name == "" {
		return errors.New(`"name" is missing`)
	}
	unbounded := math.Inf(1)
	for _, figure := range []struct {
		key          string
		value, limit float64
	}{
		{"memory_bytes", float64(g.MemoryBytes), unbounded},
		{"multiprocessors", float64(g.Multiprocessors), unbounded},
		{"bf16_flops", g.BF16Flops, unbounded},
		{"f32_flops", g.F32Flops, unbounded},
		{"f64_flops", g.F64Flops, unbounded},
		{"memory_bandwidth", g.MemoryBandwidth, unbounded},
		{"matmul_efficiency", g.MatmulEfficiency, 1},
		{"attention_efficiency", g.AttentionEfficiency, 1},
		{"link_bandwidth", g.LinkBandwidth, unbounded},
		{"launch_latency", g.LaunchLatency, unbounded},
		{"link_latency", g.LinkLatency, unbounded},
		{"network_latency", g.NetworkLatency, unbounded},
		{"comm_multiprocessors", float64(g.CommMultiprocessors), float64(g.Multiprocessors - 1)},
	} {
		if figure.value <= 0 {
			return fmt.Errorf("%q is missing or not positive", figure.key)
		}
		if figure.value > figure.limit {
			return fmt.Errorf("%q is %g, above its limit of %g", figure.key, figure.value, figure.limit)
		}
	}
	if g.NVLSBandwidth < 0 {
		return errors.New(`"nvls_bandwidth" is negative; 0 means that the switch does not reduce`)
	}
	return nil
}
