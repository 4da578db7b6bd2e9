package gorgon

import (
	"fmt"
	"reflect"

	"gorgonia.org/gorgonia"
)

// Gorgonia exports neither its op types nor their settings. This file alone looks inside them, and only reads.

// kindOf names an op's type, such as "gorgonia.sumOp".
func kindOf(op gorgonia.Op) string {
	return reflect.Indirect(reflect.ValueOf(op)).Type().String()
}

// field reads a field of a struct, or of one that it embeds or points to.
func field[T any](of any, name string) (value T, err error) {
	original := reflect.Indirect(reflect.ValueOf(of))
	addressable := original
	if !original.CanAddr() {
		addressable = reflect.New(original.Type()).Elem()
		addressable.Set(original)
	}
	f, want := addressable.FieldByName(name), reflect.TypeFor[T]()
	if !f.IsValid() || f.Kind() != want.Kind() || !f.CanConvert(want) {
		return value, fmt.Errorf("%v has no field %s of type %v, as it has in Gorgonia v0.9.18", original.Type(), name, want)
	}
	reflect.ValueOf(&value).Elem().Set(reflect.NewAt(f.Type(), f.Addr().UnsafePointer()).Elem().Convert(want))
	return value, nil
}

// operandsOf does not use ExprGraph.From, whose index goes stale when Gorgonia rewrites a node away.
func operandsOf(n *gorgonia.Node) (gorgonia.Nodes, error) {
	return field[gorgonia.Nodes](n, "children")
}
