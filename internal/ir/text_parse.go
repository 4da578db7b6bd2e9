package ir

import (
	"errors"
	"fmt"
	"slices"
)

// MaxTextBytes bounds the text of one job.
const MaxTextBytes = 256 << 20

// The other limits of the text form. With MaxNodes and MaxPrograms they bound the time and memory that
// a short text can ask for.
const (
	maxMeshAxes            = 64
	maxRepeatBlocks        = 1 << 12
	maxListItems           = MaxConstElements
	maxDistinctListedRanks = 1 << 24
	maxListedRanks         = 1 << 30
)

// keywords are the words that begin a line of the text form, and so cannot name an op.
var keywords = []string{"lockstep", "mesh", "after", "program", "end", "repeat", "context", "pipeline", "section", "call"}

// ParseJob reads the text form of a job, which docs/graph-format.md describes. The text is UTF-8 with
// LF or CRLF line ends. An error is an *Error that reads "file:line:column: what".
func ParseJob(filename string, text []byte) (*Job, error) {
	p := &parser{filename: filename, lists: map[string][]int{}, effects: map[*Node]bool{}}
	var job *Job
	err := Catch(func() {
		p.limit(len(text), MaxTextBytes, "bytes")
		p.rest = string(text)
		job = p.job()
	})
	if e, ok := errors.AsType[*Error](err); ok {
		e.Pos = filename + ":" + p.position()
	}
	return job, err
}

type parser struct {
	scanner
	filename     string
	version      string
	mesh         Mesh
	after        string
	routing      *Routing
	following    string // the text of the job's last resort
	isLastResort bool

	programs   []*Graph
	assignment []int32        // -1 until a program line names the rank
	nodes      int            // in the finished programs
	effects    map[*Node]bool // where a line overrides the node's Effect

	lists                  map[string][]int // listed groups, by their text
	listed, distinctListed int

	// The program being read.
	b        *Builder
	values   map[string]*Value
	inRepeat bool // or in a pipeline
	piped    *pipelineText
}

func (p *parser) job() *Job {
	more := p.header()
	if !p.acceptWord("program") {
		p.program(more, false)
	} else {
		p.programBlocks()
	}
	job := NewJob(p.mesh, p.programs, p.assignment)
	job.After, job.Routing = p.after, p.routing
	for n, effect := range p.effects {
		n.Effect = effect
	}
	if job.Routing.CanOverflow() && !p.isLastResort {
		job.Routing.LastResort = p.lastResort()
	}
	return job
}

// header reads the version, mesh, after and room lines, and reports whether it stands on a further line.
func (p *parser) header() bool {
	if !p.nextLine() || !p.acceptWord("lockstep") || !p.acceptWord("graph") {
		p.fail("a graph begins with the line %q", "lockstep graph "+textVersion)
	}
	p.version = p.token(nameByte)
	if p.version != textVersion && p.version != version1 {
		p.fail("the graph's version is %.40q; only versions %s and %s can be read", p.version, version1, textVersion)
	}
	p.endLine()
	more := p.nextLine()
	if p.acceptWord("mesh") {
		p.meshAxes()
		more = p.nextLine()
	}
	if p.acceptWord("after") {
		if p.after = p.token(nameByte); p.after == "" {
			p.expected("the name of a pass")
		}
		p.endLine()
		more = p.nextLine()
	}
	if p.version != version1 && p.acceptWord("room") {
		p.room()
		more = p.nextLine()
	}
	return more
}

func (p *parser) meshAxes() {
	for !p.atEnd() {
		if len(p.mesh) > 0 {
			p.accept(',')
		}
		name, start := p.token(wordByte), p.mark
		if name == "" {
			p.expected("an axis such as dp=2")
		}
		p.expect('=')
		p.mesh = append(p.mesh, Axis{name, int(p.integer("the size of an axis", 1, MaxRanks))})
		p.mark = start
		p.limit(len(p.mesh), maxMeshAxes, "mesh axes")
		if err := p.mesh.Validate(); err != nil {
			p.fail("%v", err)
		}
	}
}

// programBlocks reads program blocks to the end of the text, from just after the first "program".
func (p *parser) programBlocks() {
	p.assignment = slices.Repeat([]int32{-1}, p.mesh.Ranks())
	for {
		p.limit(len(p.programs)+1, MaxPrograms, "programs")
		p.assign()
		p.program(p.nextLine(), true)
		if !p.nextLine() {
			break
		}
		if !p.acceptWord("program") {
			p.expected(`"program"`)
		}
	}
	var idle []int
	for rank, program := range p.assignment {
		if program < 0 {
			idle = append(idle, rank)
		}
	}
	switch {
	case len(idle) == 1:
		p.fail("rank %d has no program", idle[0])
	case len(idle) > 1:
		p.fail("%d ranks have no program, the first being rank %d", len(idle), idle[0])
	}
}

// assign gives the next program to the ranks that the rest of the line names.
func (p *parser) assign() {
	first, start := p.peek(), p.mark
	var ranks []int
	if classes[first]&wordByte != 0 && classes[first]&digitByte == 0 {
		ranks = p.ranksAtCoordinates()
	} else {
		ranks = p.ranges("rank", p.mesh.Ranks())
	}
	p.endLine()
	p.mark = start
	for _, rank := range ranks {
		if p.assignment[rank] >= 0 {
			p.fail("rank %d has a program already", rank)
		}
		p.assignment[rank] = int32(len(p.programs))
	}
}

// ranksAtCoordinates reads "pp=0-2 tp=1". An axis that is left out may have any coordinate.
func (p *parser) ranksAtCoordinates() []int {
	coords := make([][]int, len(p.mesh))
	for ; !p.atEnd(); p.accept(',') {
		name := p.token(wordByte)
		i := p.mesh.axisIndex(name)
		switch {
		case i < 0:
			p.expected(fmt.Sprintf("an axis of the mesh [%v]", p.mesh))
		case coords[i] != nil:
			p.fail("axis %s is given twice", name)
		}
		p.expect('=')
		coords[i] = p.ranges("coordinate", p.mesh[i].Size)
	}
	ranks := []int{0}
	for i, axis := range p.mesh {
		if coords[i] == nil {
			coords[i] = Iotas(axis.Size)
		}
		outer := ranks
		ranks = make([]int, 0, len(outer)*len(coords[i]))
		for _, rank := range outer {
			for _, coord := range coords[i] {
				ranks = append(ranks, rank*axis.Size+coord)
			}
		}
	}
	return ranks
}

// program reads one program from the current line, if there is one: to its "end" if it is a block, and
// otherwise to the end of the text.
func (p *parser) program(more, block bool) {
	p.b, p.values = NewBuilder(p.mesh), map[string]*Value{}
	for ; more; more = p.nextLine() {
		if block && p.acceptWord("end") {
			break
		}
		p.statement()
	}
	switch {
	case p.piped != nil:
		p.fail(`a pipeline lacks its "}"`)
	case p.inRepeat:
		p.fail(`a repeat lacks its "}"`)
	case block && !more:
		p.fail(`a program lacks its "end"`)
	}
	p.endLine()
	p.nodes += len(p.b.graph.Nodes)
	p.programs = append(p.programs, p.b.Finish())
}

func (p *parser) statement() {
	switch word := p.token(wordByte); {
	case word == "context":
		p.context()
	case word == "repeat":
		if p.inRepeat {
			p.fail("repeats do not nest")
		}
		p.limit(p.b.Section/2+1, maxRepeatBlocks, "repeats in a program")
		p.b.BeginSection(p.integer("the count", 1, MaxRepeat))
		p.expect('{')
		p.inRepeat = true
	case word == "pipeline":
		p.pipeline()
	case word == "section":
		p.section()
	case word == "call":
		p.call()
	case word == "" && p.accept('}'):
		p.closeBlock()
	case word == "end":
		p.fail("there is no program block to end")
	case word == "program":
		p.fail(`a program block cannot begin inside another program; is an "end" missing, or a line outside any block?`)
	case slices.Contains(keywords, word):
		p.fail("the header's lines come first and once each: lockstep, mesh, after")
	default:
		p.at = p.mark
		p.node()
	}
	p.endLine()
}

func (p *parser) closeBlock() {
	switch {
	case !p.inRepeat:
		p.fail("there is no repeat to close")
	case p.piped != nil:
		p.b.endPipeline()
	default:
		p.b.BeginSection(1)
	}
	p.inRepeat, p.piped = false, nil
}

// context replaces all that the following nodes inherit.
func (p *parser) context() {
	c := Context{Section: p.b.Section}
	fields := []string{"layer", "stage", "stream", "attention_core", "transient", "once", "trip"}
	for !p.atEnd() {
		switch fields[p.choice("a field of the context", fields)] {
		case "layer":
			var name string
			p.attribute(&name)
			c.Layer = LayerNamed(name)
			if p.version == version1 {
				c.upgrade()
			}
		case "attention_core":
			c.AttentionCore = true
		case "stage":
			p.expect('=')
			c.Phase = Phase(p.choice("a stage", phaseNames))
		case "stream":
			p.attribute(&c.Stream)
		case "transient":
			p.attribute(&c.Transient)
		case "once":
			c.Once = true
		case "trip":
			p.expect('=')
			c.Trip = int(p.integer("the trip", 0, MaxNodes))
		}
	}
	p.b.Context = c
}
