package ir

import (
	"bufio"
	"io"
	"math"
	"reflect"
	"strconv"
	"strings"
)

// textVersion is the version of the text form that is written. text_version1.go reads the one before.
const textVersion = "2"

// WriteText writes the job in the form that ParseJob reads; docs/graph-format.md describes it.
func (j *Job) WriteText(w io.Writer) error {
	if err := j.writeAlone(w); err != nil || !j.Routing.CanOverflow() {
		return err
	}
	last, err := j.Routing.lastResort()
	if err != nil {
		return err
	}
	return last.writeAlone(w)
}

func (j *Job) writeAlone(w io.Writer) error {
	p := &printer{out: bufio.NewWriterSize(w, 64<<10), job: j, unlike: j.UnlikeAxes()}
	p.add(firstLine, textVersion).endLine()
	p.add(strings.TrimSpace("mesh " + j.Mesh.String())).endLine()
	if j.After != "" {
		p.add("after ", j.After).endLine()
	}
	p.room()
	if len(j.Programs) == 1 {
		p.graph(j.Programs[0], "")
		return p.out.Flush()
	}
	for i, ranks := range j.Ranks() {
		p.add("program ", j.Mesh.ranksName(ranks)).endLine()
		p.graph(j.Programs[i], "  ")
		p.add("end").endLine()
	}
	return p.out.Flush()
}

// ranksName names ascending ranks: by their coordinates where that spares a list of several runs.
func (m Mesh) ranksName(ranks []int) string {
	list := FormatRanks(ranks)
	if !strings.Contains(list, ",") {
		return list
	}
	var words []string
	product := 1
	for i, axis := range m {
		part, seen := m.AxisPart(i), make([]bool, axis.Size)
		for _, rank := range ranks {
			seen[part.Coord(rank)] = true
		}
		var coords []int
		for coord := range seen {
			if seen[coord] {
				coords = append(coords, coord)
			}
		}
		if product *= len(coords); len(coords) < axis.Size {
			words = append(words, axis.Name+"="+FormatRanks(coords))
		}
	}
	if product != len(ranks) {
		return list
	}
	return strings.Join(words, " ")
}

// A printer builds one line at a time. Its writer keeps the first error until it is flushed.
type printer struct {
	out    *bufio.Writer
	job    *Job
	unlike Axes
	line   []byte
}

func (p *printer) add(words ...string) *printer {
	for _, word := range words {
		p.line = append(p.line, word...)
	}
	return p
}

func (p *printer) integer(x int64) { p.line = strconv.AppendInt(p.line, x, 10) }

func (p *printer) quoted(s string) { p.line = strconv.AppendQuote(p.line, s) }

func (p *printer) float(x float64) {
	switch bits := math.Float64bits(x); {
	case bits == math.Float64bits(math.NaN()):
		p.add("nan")
	case math.IsNaN(x):
		p.add(nanPrefix, strconv.FormatUint(bits, 16))
	case math.IsInf(x, 1):
		p.add("inf")
	case math.IsInf(x, -1):
		p.add("-inf")
	default:
		p.line = strconv.AppendFloat(p.line, x, 'g', -1, 64)
	}
}

func (p *printer) endLine() {
	_, _ = p.out.Write(append(p.line, '\n'))
	p.line = p.line[:0]
}

func (p *printer) graph(g *Graph, indent string) {
	var context Context
	afterPlain := false // two plain sections in a row would read as one
	for i, nodes := range g.Sections() {
		block, inner := g.Repeats[i] != 1 || afterPlain, indent
		pipe, piped := g.Pipeline, g.Pipeline.Has(i)
		if afterPlain = !block && !piped; piped {
			if i == pipe.First {
				p.pipelineHead(pipe, indent)
			}
			p.add(indent, "  section ", pipe.Names[i-pipe.First]).endLine()
			inner += "    "
		} else if block {
			p.add(indent, "repeat ", strconv.FormatInt(g.Repeats[i], 10), " {").endLine()
			inner += "  "
		}
		for _, n := range nodes {
			if context.Pos, context.Section = n.Pos, n.Section; context != n.Context {
				context = n.Context
				p.add(inner).context(context)
			}
			p.add(inner).node(n)
		}
		if piped && i+1 == pipe.End() {
			p.pipelineTail(pipe, indent)
		} else if block && !piped {
			p.add(indent, "}").endLine()
		}
	}
}

func (p *printer) context(c Context) {
	p.add("context")
	if c.Layer != NoLayer {
		p.add(" layer=").quoted(c.Layer.String())
	}
	if c.AttentionCore {
		p.add(" attention_core")
	}
	if c.Phase != Forward {
		p.add(" stage=", c.Phase.String())
	}
	if c.Stream != "" {
		p.add(" stream=").quoted(c.Stream)
	}
	if c.Transient {
		p.add(" transient")
	}
	if c.Once {
		p.add(" once")
	}
	if c.Trip != 0 {
		p.add(" trip=").integer(int64(c.Trip))
	}
	p.endLine()
}

func (p *printer) node(n *Node) {
	for i, v := range n.Out {
		if i > 0 {
			p.add(", ")
		}
		p.add("%").integer(int64(v.ID))
		p.line = p.job.Mesh.appendType(p.add(": ").line, v.Type)
	}
	if len(n.Out) > 0 {
		p.add(" = ")
	}
	p.add(n.Op.Name)
	for _, v := range n.In {
		p.add(" %").integer(int64(v.ID))
	}
	for _, f := range n.Op.fields() {
		p.attribute(f.names[0], reflect.ValueOf(n.Attrs).FieldByIndex(f.index).Interface())
	}
	switch implied := n.impliedEffect(p.unlike); {
	case n.Effect && !implied:
		p.add(" effect")
	case !n.Effect && implied:
		p.add(" pure")
	}
	if n.Inserted {
		p.add(" inserted")
	}
	if n.Why != "" {
		p.add(" why ").quoted(n.Why)
	}
	p.add(" at ").quoted(n.Pos)
	if p.job.Comment != nil && p.job.Comment(n) != "" {
		p.add(" # ", p.job.Comment(n))
	}
	p.endLine()
}
