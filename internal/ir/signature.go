package ir

import "slices"

// A factor is an index of an op's computation, as a letter is in an einsum.
type factor int

type factorInfo struct {
	size    int64
	dim     Dim
	fixed   bool   // dim is settled and operands must follow
	dirty   bool   // the op may write non-zeros into this factor's padding
	shardOf factor // if not zero, this factor has one element for each shard of that one
}

type result struct {
	dtype   DType
	factors []factor
	dirty   bool // the op may write non-zeros into any of this result's padding
}

// A Signature is what a meta rule fills in: which factors each operand and result is made of.
// Shapes follow from it (equal factors have equal sizes), and so do layouts: each factor gets one
// sharding, and a result that lacks a sharded factor is a partial sum over its axes.
type Signature struct {
	Attrs    Attrs
	In       []Type
	Declared []Type

	b        *Builder
	factors  []factorInfo // factor 0 is unused
	operands [][]factor
	results  []result
	// linear lists sets of operands, as bit masks, in which the op is jointly linear: when all of a
	// set are partial sums, the result may stay one.
	linear []uint64
	// computed holds result types that the rule worked out itself, for operands taken as they are.
	computed []Type
}

// require fails the trace unless ok.
func (s *Signature) require(ok bool, format string, args ...any) {
	if !ok {
		s.b.failOp(s.In, format, args...)
	}
}

func (s *Signature) requireFloat() {
	s.require(s.In[0].DType.IsFloat(), "operand 1 must be floating-point")
	s.require(!s.In[0].DType.IsFloat8(), "it does not compute in 8 bits; cast operand 1")
}

func (s *Signature) requireIndex(i int) {
	s.require(s.In[i].DType.IsInt(), "operand %d must be i32 or i64", i+1)
}

func (s *Signature) requireDType(d DType, operands ...int) {
	for _, i := range operands {
		if s.In[i].DType != d {
			s.require(false, "operand %d must be %v; cast it", i+1, d)
		}
	}
}

func (s *Signature) requireDim(i, dim int) {
	if dim < 0 || dim >= len(s.In[i].Shape) {
		s.require(false, "there is no dimension %d", dim)
	}
}

// free returns n new factors, which may be sharded and take their sizes from the operands.
func (s *Signature) free(n int) []factor {
	factors := make([]factor, n)
	for i := range factors {
		factors[i] = factor(len(s.factors))
		s.factors = append(s.factors, factorInfo{})
	}
	return factors
}

// fixed returns a new factor with the given layout. A size of 0 is taken from the operands.
func (s *Signature) fixed(size int64, d Dim) factor {
	s.factors = append(s.factors, factorInfo{size: size, dim: d, fixed: true})
	return factor(len(s.factors) - 1)
}

// whole returns a new factor that every rank must hold in full.
func (s *Signature) whole(size int64) factor { return s.fixed(size, Dim{}) }

// shardsOf returns a new factor with one element on each shard of f.
func (s *Signature) shardsOf(f factor) factor {
	s.factors = append(s.factors, factorInfo{fixed: true, shardOf: f})
	return factor(len(s.factors) - 1)
}

// dirties notes that the op does not keep zeros in the padding of these factors.
func (s *Signature) dirties(factors ...factor) {
	for _, f := range factors {
		s.factors[f].dirty = true
	}
}

// operand says which factors operand i is made of.
func (s *Signature) operand(i int, factors ...factor) {
	shape := s.In[i].Shape
	if len(shape) != len(factors) {
		s.require(false, "operand %d must have %d dimensions", i+1, len(factors))
	}
	for d, f := range factors {
		switch info := &s.factors[f]; {
		case info.size == 0:
			info.size = shape[d]
		case info.size != shape[d]:
			s.require(false, "dimension %d of operand %d is %d where %d is needed", d, i+1, shape[d], info.size)
		}
	}
	s.operands[i] = factors
}

// result adds a result made of the given factors.
func (s *Signature) result(dtype DType, factors ...factor) {
	s.results = append(s.results, result{dtype: dtype, factors: factors})
}

// broadcast describes operands that broadcast against each other as in NumPy, and returns the
// factors of the common shape.
func (s *Signature) broadcast() []factor {
	rank := 0
	for _, t := range s.In {
		rank = max(rank, len(t.Shape))
	}
	common := s.free(rank)
	for _, t := range s.In {
		for d, size := range t.Shape {
			info := &s.factors[common[rank-len(t.Shape)+d]]
			info.size = max(info.size, size)
		}
	}
	for i := range s.In {
		s.stretched(i, common)
	}
	return common
}

// stretched describes operand i as the trailing factors, except where its size 1 is stretched.
func (s *Signature) stretched(i int, factors []factor) {
	shape := s.In[i].Shape
	s.require(len(shape) <= len(factors), "operand %d has too many dimensions", i+1)
	own := slices.Clone(factors[len(factors)-len(shape):])
	for d, size := range shape {
		if size == 1 && s.factors[own[d]].size != 1 {
			own[d] = s.whole(1)
		}
	}
	s.operand(i, own...)
}

// outputDType is the dtype that a node asks for, which may widen a 16-bit operand type to f32. If it asks for
// none, it gets the operand's.
func (s *Signature) outputDType(asked, in DType) DType {
	if asked == 0 {
		return in
	}
	s.require(asked == in || asked == Wide(in), "it cannot give %v", asked)
	return asked
}

func with(factors []factor, more ...factor) []factor { return slices.Concat(factors, more) }
