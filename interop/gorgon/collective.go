package gorgon

import (
	"fmt"
	"hash"
	"hash/fnv"
	"slices"
	"strings"

	"github.com/chewxy/hm"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep-ml/lockstep/graph"
)

// AllReduce combines the x of all ranks along an axis, and gives each the result.
//
// A graph that holds collectives is one rank's view: its nodes have the shapes that a rank holds, and
// gorgonia.Grad gives the gradient of the sum of all ranks' costs with respect to this rank's copy of a node.
// Sum and Mean have gradients in every collective, and Max and Min in this one.
func AllReduce(x *gorgonia.Node, over graph.Axis, r graph.Reduction) (*gorgonia.Node, error) {
	return collective{kind: allReduce, over: over, reduction: r}.of(x)
}

// AllGather joins the x of all ranks along a dimension, and gives each the result.
func AllGather(x *gorgonia.Node, over graph.Axis, dim int) (*gorgonia.Node, error) {
	return collective{kind: allGather, over: over, dim: dim}.of(x)
}

// ReduceScatter combines the x of all ranks, and gives the i-th rank chunk i along a dimension.
func ReduceScatter(x *gorgonia.Node, over graph.Axis, r graph.Reduction, dim int) (*gorgonia.Node, error) {
	return collective{kind: reduceScatter, over: over, reduction: r, dim: dim}.of(x)
}

// AllToAll cuts x along a dimension, sends chunk i to the i-th rank, and puts what comes from it in its place.
func AllToAll(x *gorgonia.Node, over graph.Axis, dim int) (*gorgonia.Node, error) {
	return collective{kind: allToAll, over: over, dim: dim}.of(x)
}

// Broadcast gives every rank the x of the one at position root.
func Broadcast(x *gorgonia.Node, over graph.Axis, root int) (*gorgonia.Node, error) {
	return collective{kind: broadcast, over: over, root: root}.of(x)
}

// Reduce combines the x of all ranks, and gives the one at position root the result and the others zeros.
func Reduce(x *gorgonia.Node, over graph.Axis, r graph.Reduction, root int) (*gorgonia.Node, error) {
	return collective{kind: reduce, over: over, reduction: r, root: root}.of(x)
}

type collectiveKind string

const (
	allReduce     collectiveKind = "AllReduce"
	allGather     collectiveKind = "AllGather"
	reduceScatter collectiveKind = "ReduceScatter"
	allToAll      collectiveKind = "AllToAll"
	broadcast     collectiveKind = "Broadcast"
	reduce        collectiveKind = "Reduce"
)

// adjoints carry each collective's gradient back.
var adjoints = map[collectiveKind]collectiveKind{
	allReduce: allReduce, allGather: reduceScatter, reduceScatter: allGather,
	allToAll: allToAll, broadcast: reduce, reduce: broadcast,
}

// A collective is a gorgonia.SDOp.
type collective struct {
	kind      collectiveKind
	over      graph.Axis
	reduction graph.Reduction
	dim, root int
}

func (op collective) of(x *gorgonia.Node) (*gorgonia.Node, error) {
	_, shape, err := typeOf(x)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", op.kind, err)
	}
	if op.dim < 0 && op.dim >= -len(shape) {
		op.dim += len(shape)
	}
	if _, err := op.shape(shape); err != nil {
		return nil, fmt.Errorf("%s of %q: %w", op.kind, Name(x), err)
	}
	return gorgonia.ApplyOp(op, x)
}

func (op collective) shape(in []int) (tensor.Shape, error) {
	size := op.over.Size
	switch {
	case op.over.Name == "" || size < 1:
		return nil, fmt.Errorf("the axis %+v needs a name and a positive size", op.over)
	case op.reduction > graph.Product:
		return nil, fmt.Errorf("there is no reduction %d", op.reduction)
	case op.root < 0 || op.root >= size:
		return nil, fmt.Errorf("there is no root %d among %d ranks", op.root, size)
	case op.kind == allReduce || op.kind == broadcast || op.kind == reduce:
		return slices.Clone(in), nil
	case op.dim < 0 || op.dim >= len(in):
		return nil, fmt.Errorf("the shape %v has no dimension %d", in, op.dim)
	case op.kind == allGather:
		return resized(in, op.dim, in[op.dim]*size), nil
	case in[op.dim]%size != 0:
		return nil, fmt.Errorf("dimension %d of the shape %v does not divide among %d ranks", op.dim, in, size)
	case op.kind == reduceScatter:
		return resized(in, op.dim, in[op.dim]/size), nil
	}
	return slices.Clone(in), nil
}

func (op collective) InferShape(in ...gorgonia.DimSizer) (tensor.Shape, error) {
	shape, _ := in[0].(tensor.Shape) // all else is the size of a dimension, which is a scalar
	return op.shape(shape)
}

// Do lets Gorgonia's own machines run a graph that is built for one rank.
func (op collective) Do(in ...gorgonia.Value) (gorgonia.Value, error) {
	if op.over.Size > 1 {
		return nil, fmt.Errorf("%v needs other ranks; import the graph with package gorgon to run it", op)
	}
	return gorgonia.CloneValue(in[0])
}

func (op collective) SymDiff(in gorgonia.Nodes, out, dOut *gorgonia.Node) (gorgonia.Nodes, error) {
	extreme := op.reduction == graph.Max || op.reduction == graph.Min
	if op.reduction == graph.Product || extreme && op.kind != allReduce {
		return nil, fmt.Errorf("%v has no gradient", op)
	}
	var err error
	if !slices.Equal(dOut.Shape(), out.Shape()) {
		if dOut, err = gorgonia.Reshape(dOut, out.Shape()); err != nil {
			return nil, err
		}
	}
	dIn, err := collective{kind: adjoints[op.kind], over: op.over, dim: op.dim, root: op.root}.of(dOut)
	if err != nil || op.reduction == graph.Sum {
		return gorgonia.Nodes{dIn}, err
	}
	var share *gorgonia.Node
	switch fraction := 1 / float64(op.over.Size); {
	case extreme:
		if share, err = gorgonia.Eq(in[0], out, true); err != nil {
			return nil, err
		}
	case out.Dtype() == tensor.Float32:
		// Gorgonia takes constants of one name for the same, whatever their dtypes.
		share = gorgonia.NewConstant(float32(fraction), gorgonia.WithName(fmt.Sprint("float32 ", fraction)))
	default:
		share = gorgonia.NewConstant(fraction, gorgonia.WithName(fmt.Sprint("float64 ", fraction)))
	}
	dIn, err = gorgonia.HadamardProd(dIn, share)
	return gorgonia.Nodes{dIn}, err
}

func (collective) Arity() int           { return 1 }
func (collective) Type() hm.Type        { return hm.NewFnType(hm.TypeVariable('a'), hm.TypeVariable('a')) }
func (collective) DiffWRT(int) []bool   { return []bool{true} }
func (collective) ReturnsPtr() bool     { return false }
func (collective) CallsExtern() bool    { return false }
func (collective) OverwritesInput() int { return -1 }

func (op collective) WriteHash(h hash.Hash) {
	fmt.Fprintln(h, op.kind, op.over, op.reduction, op.dim, op.root)
}

func (op collective) Hashcode() uint32 {
	h := fnv.New32a()
	op.WriteHash(h)
	return h.Sum32()
}

func (op collective) String() string {
	return fmt.Sprintf("%s{%s=%d}", op.kind, op.over.Name, op.over.Size)
}

// communicate is the rule that imports a collective.
func communicate(c call) graph.Value {
	op, x := c.node.Op().(collective), c.in(0)
	mesh := c.b.Mesh()
	if op.over.Size == 1 && mesh.Size(op.over.Name) == 1 {
		return x
	}
	if !slices.Contains(mesh, op.over) {
		c.refuse("the mesh is %q", mesh)
	}
	if spreadsOver(x.Type().Layout, op.over.Name) {
		c.refuse("its operand %v is one tensor spread over %s; declare inputs as graph.PerRank instead", x, op.over.Name)
	}
	switch group := graph.Over(op.over.Name); op.kind {
	case allReduce:
		return x.AllReduce(group, op.reduction)
	case allGather:
		return x.AllGather(group, op.dim)
	case reduceScatter:
		return x.ReduceScatter(group, op.reduction, op.dim)
	case allToAll:
		return x.AllToAll(group, op.dim)
	case broadcast:
		return x.Broadcast(group, op.root)
	default:
		return x.Reduce(group, op.reduction, op.root)
	}
}

// spreadsOver reports whether ranks along the axis hold shards or terms, which a node's shape does not describe.
func spreadsOver(l graph.Layout, axis string) bool {
	parts := slices.Clone(l.Partial)
	for _, d := range l.Dims {
		parts = append(parts, d.Axes...)
	}
	return slices.ContainsFunc(parts, func(part string) bool {
		return part == axis || strings.HasPrefix(part, axis+"/") || strings.HasPrefix(part, axis+"%")
	})
}
