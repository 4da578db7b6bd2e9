package graph

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/lockstep-ml/lockstep/internal/ir"
)

// An Axis is one named dimension of a mesh.
type Axis struct {
	Name string
	Size int
}

// A Mesh arranges up to 2^20 ranks on axes. The last axis is innermost: its neighbours are
// consecutive ranks. The empty mesh has one rank.
type Mesh []Axis

// ParseMesh reads a mesh written as "dp=2,tp=4".
func ParseMesh(text string) (Mesh, error) {
	var m Mesh
	for field := range strings.SplitSeq(text, ",") {
		if strings.TrimSpace(field) == "" {
			continue
		}
		name, digits, _ := strings.Cut(field, "=")
		size, err := strconv.Atoi(strings.TrimSpace(digits))
		if err != nil {
			return nil, fmt.Errorf("mesh axis %q: write it as name=size", field)
		}
		m = append(m, Axis{strings.TrimSpace(name), size})
	}
	return m, m.internal().Validate()
}

// Ranks is the number of ranks.
func (m Mesh) Ranks() int { return m.internal().Ranks() }

// Size is the size of the named axis, or 1 if the mesh lacks it.
func (m Mesh) Size(axis string) int {
	for _, a := range m {
		if a.Name == axis {
			return a.Size
		}
	}
	return 1
}

// String is the inverse of ParseMesh.
func (m Mesh) String() string { return m.internal().String() }

func (m Mesh) internal() ir.Mesh {
	mesh := make(ir.Mesh, len(m))
	for i, a := range m {
		mesh[i] = ir.Axis(a)
	}
	return mesh
}

func publicMesh(mesh ir.Mesh) Mesh {
	m := make(Mesh, len(mesh))
	for i, a := range mesh {
		m[i] = Axis(a)
	}
	return m
}
