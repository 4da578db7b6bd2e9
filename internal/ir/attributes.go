package ir

import (
	"math"
	"reflect"
	"slices"
)

// An attribute names one field of Attrs, so that the text form can print and parse them all alike.
type attribute struct {
	name  string
	field func(*Attrs) any // a pointer to the field
}

var (
	attrName     = &attribute{"name", func(a *Attrs) any { return &a.Name }}
	attrDim      = &attribute{"dim", func(a *Attrs) any { return &a.Dim }}
	attrDims     = &attribute{"dims", func(a *Attrs) any { return &a.Dims }}
	attrStart    = &attribute{"start", func(a *Attrs) any { return &a.Start }}
	attrSize     = &attribute{"size", func(a *Attrs) any { return &a.Size }}
	attrDType    = &attribute{"dtype", func(a *Attrs) any { return &a.DType }}
	attrValues   = &attribute{"values", func(a *Attrs) any { return &a.Values }}
	attrScale    = &attribute{"scale", func(a *Attrs) any { return &a.Scale }}
	attrEps      = &attribute{"eps", func(a *Attrs) any { return &a.Eps }}
	attrMean     = &attribute{"mean", func(a *Attrs) any { return &a.Mean }}
	attrStd      = &attribute{"std", func(a *Attrs) any { return &a.Std }}
	attrSalt     = &attribute{"salt", func(a *Attrs) any { return &a.Salt }}
	attrReducer  = &attribute{"op", func(a *Attrs) any { return &a.Reducer }}
	attrGroup    = &attribute{"group", func(a *Attrs) any { return &a.Group }}
	attrRoot     = &attribute{"root", func(a *Attrs) any { return &a.Root }}
	attrTo       = &attribute{"to", func(a *Attrs) any { return &a.To }}
	attrFrom     = &attribute{"from", func(a *Attrs) any { return &a.From }}
	attrCausal   = &attribute{"causal", func(a *Attrs) any { return &a.Causal }}
	attrCentered = &attribute{"centered", func(a *Attrs) any { return &a.Centered }}
	attrInverse  = &attribute{"inverse", func(a *Attrs) any { return &a.Inverse }}
	attrNormal   = &attribute{"normal", func(a *Attrs) any { return &a.Normal }}
	attrBias     = &attribute{"bias", func(a *Attrs) any { return &a.Bias }}
	attrAddend   = &attribute{"addend", func(a *Attrs) any { return &a.Addend }}
	attrRunning  = &attribute{"running", func(a *Attrs) any { return &a.Running }}
	attrBody     = &attribute{"body", func(a *Attrs) any { return &a.Body }}
)

// keywords are the words that begin a line of the text form, and so cannot name an op.
var keywords = []string{"lockstep", "mesh", "after", "program", "end", "repeat", "context", "pipeline", "section", "call"}

func attrs(list ...*attribute) []*attribute { return list }

// SameWork reports whether two nodes do the same thing to their operands, whatever those are.
func (n *Node) SameWork(m *Node) bool {
	if n.Op != m.Op || len(n.In) != len(m.In) || len(n.Out) != len(m.Out) {
		return false
	}
	for i, v := range n.Out {
		if !v.Type.Equal(m.Out[i].Type) {
			return false
		}
	}
	for _, a := range n.Op.Attrs {
		if a == attrValues {
			if !sameBits(n.Attrs.Values, m.Attrs.Values) {
				return false
			}
		} else if !reflect.DeepEqual(a.field(&n.Attrs), a.field(&m.Attrs)) {
			return false
		}
	}
	return true
}

// sameBits tells 0 from -0, and takes a NaN to equal itself.
func sameBits(a, b []float64) bool {
	return slices.EqualFunc(a, b, func(x, y float64) bool { return math.Float64bits(x) == math.Float64bits(y) })
}
