package passes

import (
	"slices"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

// splitMatMuls cuts all-gather → matmul and matmul → reduce-scatter into pieces, so that one piece
// travels while another is multiplied. Gathers are cut by rows and reduce-scatters by columns: no
// sum is reordered.
//
//	before                      after
//	%rows = all_gather %h       %r0 = all_gather (the first half of %h)
//	%y = matmul %rows %w        %r1 = all_gather (the second half of %h)     runs beside the next line
//	                            %y0 = matmul %r0 %w
//	                            %y1 = matmul %r1 %w
//	                            %y = concat %y0 %y1                          with each rank's rows in order
//
// It pays only where the scheduler finds nothing else to hide the collective behind, so the pass
// first tries out a schedule.
func splitMatMuls(g *ir.Graph, c *Config) {
	s := &splitter{Config: c, users: g.Users(), pieces: map[*ir.Node]int64{}, parts: map[*ir.Node][]*ir.Value{}}
	fromLeaves := madeFromLeaves(g)
	var exposed []float64
	for _, n := range g.Nodes {
		matMuls, length := s.partners(n)
		if len(matMuls) == 0 || fromLeaves[n.ID] && !c.forces("split-matmul") {
			continue
		}
		if exposed == nil {
			exposed = exposure(g, c)
		}
		if pieces := s.bestPieces(n, matMuls, length, exposed[n.ID]); pieces > 1 {
			if slices.ContainsFunc(matMuls, func(m *ir.Node) bool { return s.pieces[m] > 0 }) {
				continue
			}
			for _, m := range append(matMuls, n) {
				s.pieces[m] = pieces
			}
		}
	}
	if len(s.pieces) == 0 {
		return
	}
	edit(g, func(e *editor, n *ir.Node) bool {
		switch {
		case s.pieces[n] == 0:
			return true
		case n.Op == ir.AllGather:
			s.splitGather(e, n)
		case n.Op == ir.ReduceScatter:
			s.splitScatter(e, n)
		case s.parts[n] != nil:
			s.splitRows(e, n)
		default:
			return true // dead once its reduce-scatter is split
		}
		return false
	})
	dropDead(g)
}

// exposure is the seconds, by node ID, that compute would wait for each collective.
func exposure(g *ir.Graph, c *Config) []float64 {
	seconds := make([]float64, len(g.Nodes))
	for _, t := range schedule(g, c) {
		seconds[t.node.ID] = t.exposed
	}
	return seconds
}

type splitter struct {
	*Config
	users  [][]*ir.Node
	pieces map[*ir.Node]int64       // for each collective to be split, and its matmuls
	parts  map[*ir.Node][]*ir.Value // the gathered pieces of a matmul's rows
}

func isDenseProduct(n *ir.Node) bool { return n.Op == ir.MatMul || n.Op == ir.ScaledMatMul }

// partners lists the matmuls that a collective could overlap with, and the length to be cut.
func (s *splitter) partners(n *ir.Node) (matMuls []*ir.Node, length int64) {
	if n.Op != ir.AllGather && n.Op != ir.ReduceScatter || len(n.In) != 1 || len(n.In[0].Local) != 2 || fixed(n) {
		return nil, 0
	}
	if n.Op == ir.AllGather {
		return s.rowReaders(n), n.In[0].Local[0]
	}
	for v := n.In[0]; len(s.users[v.ID]) == 1 && together(v.Node, n); {
		m := v.Node
		if m.Op == ir.Relabel {
			v = m.In[0]
			continue
		}
		if !isDenseProduct(m) || m.Accumulates() {
			break
		}
		matMuls = append(matMuls, m)
		if !m.Epilogue().Has(ir.AddTensor) {
			break
		}
		v = m.In[len(m.In)-1]
	}
	return matMuls, n.In[0].Local[1]
}

// rowReaders lists the matmuls whose rows are those of a gather.
func (s *splitter) rowReaders(gather *ir.Node) (matMuls []*ir.Node) {
	for _, m := range s.users[gather.Out[0].ID] {
		if isDenseProduct(m) && m.In[0] == gather.Out[0] && m.In[1] != m.In[0] && !m.Epilogue().Has(ir.AddTensor) && together(m, gather) {
			matMuls = append(matMuls, m)
		}
	}
	return matMuls
}

// bestPieces weighs the wait that pieces would hide against their latencies, launches and copies.
func (s *splitter) bestPieces(n *ir.Node, matMuls []*ir.Node, length int64, exposed float64) int64 {
	if s.forces("split-matmul") && length%2 == 0 {
		return 2
	}
	gpu, whole := s.Pricer.GPU, s.Pricer.Seconds(n)
	var work float64
	var copied int64
	for _, m := range matMuls {
		work += s.Pricer.Seconds(m)
		if n.Op == ir.AllGather {
			copied += m.Out[0].Bytes()
		}
	}
	// Gathered rows that a weight gradient reads are put in order too, but nothing waits for that, so it fills a wait.
	if n.Op == ir.ReduceScatter {
		copied += n.Out[0].Bytes()
	}
	best, most := int64(1), 0.0
	for _, pieces := range []int64{2, 4} {
		if length%(8*pieces) != 0 { // tensor cores want aligned pieces
			break
		}
		count, piece := float64(pieces), s.Pricer.Resized(n, n.Volume()/pieces, 1)
		hidden := min(piece, work/count) * (count - 1)
		saved := min(exposed, whole-piece*count+hidden)
		added := gpu.CopySeconds(2*float64(copied)) + 2*count*float64(len(matMuls))*gpu.CopySeconds(0) + hidden*(gpu.Slowdown(1)-1)
		if saved-added > most {
			best, most = pieces, saved-added
		}
	}
	return best
}

func resized(shape []int64, dim int, size int64) []int64 {
	shape = slices.Clone(shape)
	shape[dim] = size
	return shape
}

// piece is the i-th of so many equal slices of a dimension.
func (e *editor) piece(like *ir.Node, v *ir.Value, dim int, i, pieces int64) *ir.Value {
	size := v.Local[dim] / pieces
	return e.add(like, ir.Slice, ir.SliceAttrs{Dim: dim, Start: i * size, Size: size}, localType(v, resized(v.Local, dim, size)), v)
}

// repeat adds a node like n on other operands, with one dimension of its result cut.
func (e *editor) repeat(n *ir.Node, dim int, pieces int64, in ...*ir.Value) *ir.Value {
	out := n.Out[0]
	v := e.add(n, n.Op, n.Attrs, localType(out, resized(out.Local, dim, out.Local[dim]/pieces)), in...)
	v.Node.Inserted, v.Node.Why = n.Inserted, n.Why
	return v
}

func (s *splitter) splitGather(e *editor, n *ir.Node) {
	var parts []*ir.Value
	for i := range s.pieces[n] {
		parts = append(parts, e.repeat(n, 0, s.pieces[n], e.piece(n, n.In[0], 0, i, s.pieces[n])))
	}
	for _, m := range s.rowReaders(n) {
		s.parts[m] = parts
	}
	e.interleave(n, parts, n.Collective().Group.Size())
}

func (s *splitter) splitRows(e *editor, n *ir.Node) {
	var products []*ir.Value
	for _, part := range s.parts[n] {
		products = append(products, e.repeat(n, 0, s.pieces[n], slices.Concat([]*ir.Value{part}, n.In[1:])...))
	}
	e.interleave(n, products, s.parts[n][0].Node.Collective().Group.Size())
}

// interleave replaces n's result by the parts, each of which holds some rows from every rank.
func (e *editor) interleave(n *ir.Node, parts []*ir.Value, ranks int) {
	out := n.Out[0]
	shape := []int64{int64(ranks), out.Local[0] / int64(ranks), out.Local[1]}
	byRank := make([]*ir.Value, len(parts))
	for i, part := range parts {
		byRank[i] = e.add(n, ir.Reshape, nil, localType(out, resized(shape, 1, shape[1]/int64(len(parts)))), part)
	}
	joined := e.add(n, ir.Concat, ir.ConcatAttrs{Dim: 1}, localType(out, shape), byRank...)
	e.replace(out, e.add(n, ir.Reshape, nil, out.Type, joined))
}

func (s *splitter) splitScatter(e *editor, n *ir.Node) {
	pieces := s.pieces[n]
	var columns func(v *ir.Value, i int64) *ir.Value
	columns = func(v *ir.Value, i int64) *ir.Value {
		m := unlabelled(v).Node
		if !isDenseProduct(m) || s.pieces[m] == 0 {
			return e.piece(n, v, 1, i, pieces)
		}
		var in []*ir.Value
		if m.Op == ir.ScaledMatMul { // Its right factor is transposed, and the scales follow.
			in = []*ir.Value{m.In[0], e.piece(m, m.In[1], 0, i, pieces), m.In[2], m.In[3]}
		} else {
			in = []*ir.Value{m.In[0], e.piece(m, m.In[1], 1, i, pieces)}
		}
		if m.Epilogue().Has(ir.AddBias) {
			in = append(in, e.piece(m, m.In[m.EpilogueOperand(ir.AddBias)], 0, i, pieces))
		}
		if m.Epilogue().Has(ir.AddTensor) {
			in = append(in, columns(m.In[len(m.In)-1], i))
		}
		return e.repeat(m, 1, pieces, in...)
	}
	var parts []*ir.Value
	for i := range pieces {
		parts = append(parts, e.repeat(n, 1, pieces, columns(n.In[0], i)))
	}
	e.replace(n.Out[0], e.add(n, ir.Concat, ir.ConcatAttrs{Dim: 1}, n.Out[0].Type, parts...))
}
