package gorgon

import (
	"fmt"
	"slices"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/lockstep-ml/lockstep"
)

// Load sets each node's input or state to the value that is bound to the node, as by gorgonia.Let.
func Load(s *lockstep.Session, nodes ...*gorgonia.Node) error {
	for _, n := range nodes {
		_, shape, err := typeOf(n)
		if err != nil {
			return err
		}
		if n.Value() == nil {
			return fmt.Errorf("%q has no value; give it one with gorgonia.WithInit or gorgonia.Let", Name(n))
		}
		t := asTensor(n.Value())
		if !slices.Equal(t.Shape(), shape) && alike(t.Shape(), shape) && elements(shape) > 1 {
			t = tensor.Materialize(t).Clone().(tensor.Tensor)
			if err := t.Reshape(shape...); err != nil {
				return fmt.Errorf("loading %q: %w", Name(n), err)
			}
		}
		if err := s.Set(Name(n), t); err != nil {
			return err
		}
	}
	return nil
}

// Store binds to each node a copy of its input, state or output, all of which this process must hold.
func Store(s *lockstep.Session, nodes ...*gorgonia.Node) error {
	for _, n := range nodes {
		if _, _, err := typeOf(n); err != nil {
			return err
		}
		stored, err := s.Get(Name(n))
		if err != nil {
			return err
		}
		t, err := stored.Data()
		if err != nil {
			return err
		}
		if err := gorgonia.UnsafeLet(n, asValue(n, t)); err != nil {
			return fmt.Errorf("storing %q: %w", Name(n), err)
		}
	}
	return nil
}

func asTensor(v gorgonia.Value) tensor.Tensor {
	if t, ok := v.(tensor.Tensor); ok {
		return t
	}
	return tensor.New(tensor.FromScalar(v.Data()))
}

// asValue gives t the Go type that Gorgonia binds to such a node.
func asValue(n *gorgonia.Node, t *tensor.Dense) any {
	if n.Dtype() == tensor.Int && t.Dtype() == tensor.Int64 {
		narrow := tensor.New(tensor.Of(tensor.Int), tensor.WithShape(t.Shape()...))
		for i, x := range t.Int64s() {
			narrow.SetI(i, int(x))
		}
		t = narrow
	}
	if n.IsScalar() && t.IsScalar() {
		return t.ScalarValue()
	}
	return t
}

// numbers lists a value's elements in row-major order, whatever view of its memory it is.
func numbers(v gorgonia.Value) ([]float64, error) {
	t, ok := asTensor(v).(*tensor.Dense)
	if !ok {
		return nil, fmt.Errorf("a constant is a %T, not a dense tensor", v)
	}
	var values []float64
	for it := t.Iterator(); len(values) < elements(t.Shape()); {
		i, err := it.Next()
		if err != nil {
			return nil, err
		}
		x, exact := number(t.Get(i))
		if !exact {
			return nil, fmt.Errorf("a constant holds %v, which is no float64; make it a variable", t.Get(i))
		}
		values = append(values, x)
	}
	return values, nil
}

func number(element any) (x float64, exact bool) {
	switch e := element.(type) {
	case float64:
		return e, true
	case float32:
		return float64(e), true
	case int32:
		return float64(e), true
	case int:
		return number(int64(e))
	case int64:
		return float64(e), -1<<53 <= e && e <= 1<<53
	case bool:
		if e {
			return 1, true
		}
		return 0, true
	}
	return 0, false
}
