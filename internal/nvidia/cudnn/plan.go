package cudnn

import (
	"errors"
	"fmt"
	"runtime"
	"unsafe"

	"github.com/lockstep-ml/lockstep/internal/nvidia/driver"
)

const (
	maxEngines = 16
	// firstSelfClearingVersion zeroes the dQ accumulator on its own.
	firstSelfClearingVersion = 90600
)

// Plan is one pass of attention, compiled for one shape.
type Plan struct {
	handle      *Handle
	graph       graph
	executions  []descriptor
	selected    int
	scratchSize int64 // enough for any of them
}

// NewForward compiles the forward pass with the first engines that need at
// most scratchLimit bytes, and selects the very first. It can take seconds.
func (h *Handle) NewForward(a Attention, scratchLimit int64) (*Plan, error) {
	plan, err := h.newPlan(a.check, a.forward, a.forwardCandidates(), scratchLimit)
	if err != nil {
		return nil, fmt.Errorf("plan forward attention %+v: %w", a, err)
	}
	return plan, nil
}

// forwardCandidates is how many engines are worth timing. For plain attention with small heads, cuDNN 9.14 has two
// kernels on Hopper, and ranks the slower first for short sequences. For larger heads, its second choice is far slower.
func (a Attention) forwardCandidates() int {
	if a.HeadSize <= 64 && max(a.Keys, a.KeyRoom) <= a.Seq && a.Tokens == 0 && a.Window == 0 && a.SoftCap == 0 && a.BiasBatch == 0 {
		return 2
	}
	return 1
}

// NewBackward is NewForward for the backward pass.
func (h *Handle) NewBackward(a Attention, scratchLimit int64) (*Plan, error) {
	plan, err := h.newPlan(a.check, a.backward, 1, scratchLimit)
	if err != nil {
		return nil, fmt.Errorf("plan backward attention %+v: %w", a, err)
	}
	return plan, nil
}

func (h *Handle) newPlan(supported func(version int) error, build func(*graph), candidates int, scratchLimit int64) (*Plan, error) {
	if err := supported(h.version); err != nil {
		return nil, err
	}
	p := &Plan{handle: h, graph: graph{version: h.version}}
	build(&p.graph)
	if err := p.compile(candidates, scratchLimit); err != nil {
		return nil, errors.Join(err, p.Close())
	}
	if err := p.uploadTable(); err != nil {
		return nil, errors.Join(err, p.Close())
	}
	return p, nil
}

func (p *Plan) uploadTable() (err error) {
	g := &p.graph
	if len(g.table) == 0 {
		return nil
	}
	data := unsafe.Slice((*byte)(unsafe.Pointer(&g.table[0])), 4*len(g.table))
	if g.tableAddress, err = driver.Alloc(int64(len(data))); err != nil {
		return err
	}
	stream, err := driver.NewStream()
	if err != nil {
		return err
	}
	return errors.Join(stream.CopyToDevice(g.tableAddress, data), stream.Synchronize(), stream.Destroy())
}

func (p *Plan) compile(candidates int, scratchLimit int64) error {
	configs, err := p.rankEngines()
	if err != nil {
		return err
	}
	reason := errors.New("none is offered")
	for _, config := range configs {
		if len(p.executions) < candidates {
			reason = p.addEngine(config, scratchLimit)
		}
	}
	if len(p.executions) == 0 {
		return fmt.Errorf("%w: no engine fits: %w", ErrUnsupported, reason)
	}
	return nil
}

func (p *Plan) rankEngines() ([]descriptor, error) {
	g := &p.graph
	operations := g.describe(kindOperationGraph, attr(attrGraphHandle, valueHandle, p.handle.raw), link(attrGraphOps, g.ops...))
	heuristics := g.describe(kindHeuristics,
		link(attrHeuristicsGraph, operations), attr(attrHeuristicsMode, valueHeuristicMode, heuristicModeA))
	configs := make([]descriptor, maxEngines)
	for i := 0; i < maxEngines && g.err == nil; i++ {
		configs[i], g.err = g.arena.create(kindEngineConfig)
	}
	if g.err != nil {
		return nil, g.err
	}
	return query(heuristics, attrHeuristicsResults, valueDescriptor, configs)
}

func (p *Plan) addEngine(config descriptor, scratchLimit int64) error {
	execution, err := p.graph.arena.describe(kindExecutionPlan,
		attr(attrPlanHandle, valueHandle, p.handle.raw), link(attrPlanEngineConfig, config))
	if err != nil {
		return err
	}
	var workspace [1]int64
	if _, err := query(execution, attrPlanWorkspaceSize, valueInt64, workspace[:]); err != nil {
		return err
	}
	// The spare bytes give even an empty workspace an address of its own.
	size := p.graph.helperBytes + workspace[0] + tensorAlignment
	if size > scratchLimit {
		return fmt.Errorf("%d bytes of scratch exceed the limit of %d", size, scratchLimit)
	}
	p.executions, p.scratchSize = append(p.executions, execution), max(p.scratchSize, size)
	return nil
}

// Candidates returns how many engines the plan holds.
func (p *Plan) Candidates() int { return len(p.executions) }

// Select makes Run use the given candidate. Candidates may differ in rounding.
func (p *Plan) Select(candidate int) error {
	if candidate < 0 || candidate >= len(p.executions) {
		return fmt.Errorf("attention plan has no candidate %d among its %d", candidate, len(p.executions))
	}
	p.selected = candidate
	return nil
}

// ScratchSize returns the bytes of scratch memory that Run needs.
func (p *Plan) ScratchSize() int64 { return p.scratchSize }

// Run enqueues the pass, and may be captured. scratch is aligned to 256 bytes;
// what it holds does not matter, before or after.
func (p *Plan) Run(stream driver.Stream, tensors Tensors, scratch uintptr) (err error) {
	if p.executions == nil {
		return errors.New("attention plan is closed")
	}
	g := &p.graph
	if p.handle.version < firstSelfClearingVersion && g.helperBytes > 0 {
		if err := stream.Memset(scratch, 0, g.helperBytes); err != nil {
			return err
		}
	}
	addresses := make([]uintptr, len(g.locators))
	for i, locate := range g.locators {
		addresses[i] = locate(&tensors, scratch)
	}
	var temporary arena
	defer func() { err = errors.Join(err, temporary.destroy()) }()
	pack, err := temporary.describe(kindVariantPack,
		attr(attrPackUIDs, valueInt64, g.uids...),
		attr(attrPackPointers, valuePointer, addresses...),
		attr(attrPackWorkspace, valuePointer, scratch+uintptr(g.helperBytes)))
	if err != nil {
		return err
	}
	if err := check("cudnnSetStream", cudnnSetStream(p.handle.raw, stream)); err != nil {
		return err
	}
	// cuDNN reads the scalars that the locators hold through bare addresses.
	defer runtime.KeepAlive(p)
	return check("cudnnBackendExecute", backendExecute(p.handle.raw, p.executions[p.selected], pack))
}

// Close releases the plan. Its kernels go with it, so wait for its work and
// destroy the graphs that captured it first.
func (p *Plan) Close() error {
	p.executions = nil
	err := p.graph.arena.destroy()
	if address := p.graph.tableAddress; address != 0 {
		p.graph.tableAddress = 0
		err = errors.Join(err, driver.Free(address))
	}
	return err
}
