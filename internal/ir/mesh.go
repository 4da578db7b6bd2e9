package ir

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// MaxRanks bounds the size of a mesh.
const MaxRanks = 1 << 20

// An Axis is one named dimension of a mesh.
type Axis struct {
	Name string
	Size int
}

// A Mesh arranges ranks on axes, the last one innermost. The empty mesh has one rank.
type Mesh []Axis

var identifier = regexp.MustCompile(`^[A-Za-z_][A-Za-z0-9_]*$`)

// Validate refuses meshes with bad names or sizes.
func (m Mesh) Validate() error {
	ranks := 1
	for i, a := range m {
		switch {
		case !identifier.MatchString(a.Name):
			return fmt.Errorf("mesh axis %q: a name is made of letters, digits and underscores", a.Name)
		case slices.ContainsFunc(m[:i], func(b Axis) bool { return b.Name == a.Name }):
			return fmt.Errorf("mesh axis %s is given twice", a.Name)
		case a.Size < 1:
			return fmt.Errorf("mesh axis %s has size %d; it must be at least 1", a.Name, a.Size)
		case a.Size > MaxRanks/ranks:
			return fmt.Errorf("mesh axis %s takes the mesh past the limit of %d ranks", a.Name, MaxRanks)
		}
		ranks *= a.Size
	}
	return nil
}

// Ranks is the number of ranks in the mesh.
func (m Mesh) Ranks() int {
	ranks := 1
	for _, a := range m {
		ranks *= a.Size
	}
	return ranks
}

func (m Mesh) String() string {
	words := make([]string, len(m))
	for i, a := range m {
		words[i] = a.Name + "=" + strconv.Itoa(a.Size)
	}
	return strings.Join(words, ",")
}

// All is the set of every axis.
func (m Mesh) All() Axes { return AxesOf(Part{1, m.Ranks()}) }

// AxisPart is the part that covers the whole of axis i.
func (m Mesh) AxisPart(i int) Part {
	lo := m[i+1:].Ranks()
	return Part{lo, lo * m[i].Size}
}

// Part resolves an axis name. "tp/2" is the outer 2 ways of tp, "tp%2" the inner 2, and the two
// suffixes combine from left to right.
func (m Mesh) Part(name string) (Part, error) {
	axis, suffixes := name, ""
	if i := strings.IndexAny(name, "/%"); i >= 0 {
		axis, suffixes = name[:i], name[i:]
	}
	i := slices.IndexFunc(m, func(a Axis) bool { return a.Name == axis })
	if i < 0 {
		return Part{}, fmt.Errorf("the mesh [%v] has no axis %q", m, axis)
	}
	p := m.AxisPart(i)
	for suffixes != "" {
		end := strings.IndexAny(suffixes[1:]+"/", "/%") + 1
		ways, err := strconv.Atoi(suffixes[1:end])
		if err != nil || ways < 1 || p.Size()%ways != 0 {
			return Part{}, fmt.Errorf("axis part %q: %q does not divide %d", name, suffixes[1:end], p.Size())
		}
		if suffixes[0] == '/' {
			p.Lo = p.Hi / ways
		} else {
			p.Hi = p.Lo * ways
		}
		suffixes = suffixes[end:]
	}
	return p, nil
}

// Split cuts a set of axes at the boundaries between mesh axes, outermost first.
func (m Mesh) Split(axes Axes) []Part {
	var parts []Part
	for i := range m {
		for _, p := range slices.Backward(axes.Intersect(AxesOf(m.AxisPart(i)))) {
			parts = append(parts, p)
		}
	}
	return parts
}

// axisOf finds the mesh axis that a part lies in.
func (m Mesh) axisOf(p Part) int {
	lo := 1
	for i := len(m) - 1; i > 0; i-- {
		if lo *= m[i].Size; p.Hi <= lo {
			return i
		}
	}
	return 0
}

// PartName is the inverse of Part, for a part that lies within one axis.
func (m Mesh) PartName(p Part) string {
	i := m.axisOf(p)
	name, whole := m[i].Name, m.AxisPart(i)
	if p.Lo != whole.Lo {
		name += "/" + strconv.Itoa(whole.Hi/p.Lo)
	}
	if p.Hi != whole.Hi {
		name += "%" + strconv.Itoa(p.Size())
	}
	return name
}

// AxesName names a set of axes, outermost first: "dp,fsdp".
func (m Mesh) AxesName(axes Axes) string {
	var names []string
	for _, p := range m.Split(axes) {
		names = append(names, m.PartName(p))
	}
	return strings.Join(names, ",")
}
