package cublas

import (
	"errors"
	"fmt"
	"math"

	"github.com/lockstep-ml/lockstep/internal/nvidia/driver"
)

const maxCandidates = 8

// Plan is a Problem with the algorithms that can solve it. It is not safe for
// concurrent use.
type Plan struct {
	handle  *Handle
	problem Problem

	desc                               uintptr
	aLayout, bLayout, cLayout, dLayout uintptr
	alpha, beta                        uint64 // bits of a float32 or a float64

	candidates []algorithm
	selected   int
}

// NewPlan finds algorithms for the problem, and selects the one that cuBLASLt
// expects to be fastest.
func (h *Handle) NewPlan(problem Problem) (*Plan, error) {
	p := &Plan{handle: h, problem: problem}
	o, err := problem.operands()
	if err == nil {
		err = p.describe(o)
	}
	if err == nil {
		err = p.findCandidates(o)
	}
	if err != nil {
		err = fmt.Errorf("plan %d×%d×%d matmul in a batch of %d: %w", problem.M, problem.N, problem.K, problem.Batch, err)
		return nil, errors.Join(err, p.Close())
	}
	return p, nil
}

func (p *Plan) describe(o operands) error {
	computeType, scaleType := int32(compute32F), Float32
	p.alpha = uint64(math.Float32bits(1))
	if p.problem.Input == Float64 {
		computeType, scaleType = compute64F, Float64
		p.alpha = math.Float64bits(1)
	}
	if p.problem.Addend {
		p.beta = p.alpha
	}
	if err := check("cublasLtMatmulDescCreate", ltDescCreate(&p.desc, computeType, dataTypes[scaleType].code)); err != nil {
		return err
	}
	err := errors.Join(
		setDesc(p.desc, matmulTransA, o.b.operation),
		setDesc(p.desc, matmulTransB, o.a.operation),
		p.createLayout(&p.aLayout, o.a),
		p.createLayout(&p.bLayout, o.b),
		p.createLayout(&p.cLayout, o.c),
		p.createLayout(&p.dLayout, o.d),
	)
	if err == nil && p.problem.FastSums {
		err = setDesc(p.desc, matmulFastAccum, int8(1))
	}
	if err == nil && p.problem.scaled() { // The heuristics only ask whether there are scales.
		err = p.SetScales(maxAlignment, maxAlignment)
	}
	if err != nil || !p.problem.Bias {
		return err
	}
	// The heuristics learn the bias's alignment from its address, unread.
	alignment := operand{dataType: p.problem.Output}.alignment(p.problem.Alignment)
	return errors.Join(
		setDesc(p.desc, matmulEpilogue, int32(epilogueBias)),
		setDesc(p.desc, matmulBiasPointer, uintptr(alignment)),
	)
}

func (p *Plan) createLayout(layout *uintptr, o operand) error {
	err := check("cublasLtMatrixLayoutCreate", ltLayoutCreate(layout, dataTypes[o.dataType].code, o.rows, o.cols, o.leading))
	if err != nil || p.problem.Batch == 1 {
		return err
	}
	return errors.Join(
		setLayout(*layout, layoutBatchCount, int32(p.problem.Batch)),
		setLayout(*layout, layoutBatchOffset, o.batchStride),
	)
}

func (p *Plan) findCandidates(o operands) (err error) {
	var preference uintptr
	if err := check("cublasLtMatmulPreferenceCreate", ltPreferenceCreate(&preference)); err != nil {
		return err
	}
	defer func() {
		err = errors.Join(err, check("cublasLtMatmulPreferenceDestroy", ltPreferenceDestroy(preference)))
	}()
	if err := errors.Join(
		setPreference(preference, preferenceMaxWorkspace, p.problem.WorkspaceLimit),
		// The other split-k schemes round partial sums to the output type.
		setPreference(preference, preferenceReductionMask, int32(reductionInComputeType)),
		setPreference(preference, preferenceAlignmentA, o.b.alignment(p.problem.Alignment)),
		setPreference(preference, preferenceAlignmentB, o.a.alignment(p.problem.Alignment)),
		setPreference(preference, preferenceAlignmentC, o.c.alignment(p.problem.Alignment)),
		setPreference(preference, preferenceAlignmentD, o.d.alignment(p.problem.Alignment)),
	); err != nil {
		return err
	}

	results := make([]heuristicResult, maxCandidates)
	var found int32
	code := ltHeuristic(p.handle.raw, p.desc, p.bLayout, p.aLayout, p.cLayout, p.dLayout, preference, maxCandidates, results, &found)
	if err := check("cublasLtMatmulAlgoGetHeuristic", code); err != nil {
		return err
	}
	for _, result := range results[:found] {
		if result.state == 0 {
			p.candidates = append(p.candidates, result.algorithm)
		}
	}
	if len(p.candidates) == 0 {
		return ErrUnsupported
	}
	return nil
}

// Candidates returns how many algorithms the plan holds, from 1 to 8.
func (p *Plan) Candidates() int { return len(p.candidates) }

// Select makes Run use the given candidate. Candidates may differ in rounding.
func (p *Plan) Select(candidate int) error {
	if candidate < 0 || candidate >= len(p.candidates) {
		return fmt.Errorf("matmul plan has no candidate %d among its %d", candidate, len(p.candidates))
	}
	p.selected = candidate
	return nil
}

// SetScales gives the addresses of the float32 scales of A and B, which 8-bit inputs need before each Run.
func (p *Plan) SetScales(a, b uintptr) error {
	return errors.Join(setDesc(p.desc, matmulScaleA, b), setDesc(p.desc, matmulScaleB, a))
}

// Run enqueues the product. c and bias are ignored unless the problem has
// them. workspace holds WorkspaceLimit bytes and is aligned to 256.
func (p *Plan) Run(stream driver.Stream, a, b, c, bias, d, workspace uintptr) error {
	if p.desc == 0 {
		return errors.New("matmul plan is closed")
	}
	if !p.problem.Addend {
		c = d
	}
	if p.problem.Bias {
		if err := setDesc(p.desc, matmulBiasPointer, bias); err != nil {
			return err
		}
	}
	return check("cublasLtMatmul", ltMatmul(p.handle.raw, p.desc,
		&p.alpha, b, p.bLayout, a, p.aLayout,
		&p.beta, c, p.cLayout, d, p.dLayout,
		&p.candidates[p.selected], workspace, p.problem.WorkspaceLimit, stream))
}

// Close releases the plan. Work that it has enqueued is not affected.
func (p *Plan) Close() error {
	var err error
	for _, layout := range []uintptr{p.aLayout, p.bLayout, p.cLayout, p.dLayout} {
		if layout != 0 {
			err = errors.Join(err, check("cublasLtMatrixLayoutDestroy", ltLayoutDestroy(layout)))
		}
	}
	if p.desc != 0 {
		err = errors.Join(err, check("cublasLtMatmulDescDestroy", ltDescDestroy(p.desc)))
	}
	*p = Plan{}
	return err
}
