package ir

import (
	"math"
	"regexp"
)

// A text cannot be traced again. So that of a job whose exchanges can overflow goes on with a second job, its
// last resort, which begins with a header of its own.

const firstLine = "lockstep graph "

var nextJob = regexp.MustCompile(`[\r\n][ \t]*` + firstLine)

func (p *printer) room() {
	r := p.job.Routing
	if r == nil {
		return
	}
	p.add("room ").float(r.Imbalance)
	p.add(" worst ").float(r.Worst)
	if r.Turns > 0 {
		p.add(" turns ").integer(int64(r.Turns))
	}
	p.endLine()
}

// lastResort is the one that was compiled or read with the job, or else one that takes a single turn.
func (r *Routing) lastResort() (*Job, error) {
	if r.LastResort != nil {
		return r.LastResort, nil
	}
	return r.Retrace(RoomForAll(1))
}

// room reads the rest of a header's room line. It holds back the text of the last resort, if the job needs one.
func (p *parser) room() {
	r := &Routing{Room: Room{Imbalance: p.float()}}
	if !(r.Imbalance >= 1) {
		p.fail("the room must be at least 1")
	}
	if !p.acceptWord("worst") {
		p.expected(`"worst"`)
	}
	r.Worst = p.float()
	if !(r.Worst >= 0) || math.IsInf(r.Worst, 1) {
		p.fail("the worst imbalance must be finite, and not negative")
	}
	if p.acceptWord("turns") {
		r.Turns = int(p.integer("the number of turns", 1, math.MaxInt32))
	}
	p.endLine()
	p.routing = r
	if !r.CanOverflow() {
		return
	}
	found := nextJob.FindStringIndex(p.rest)
	if found == nil {
		p.fail("a job whose room is less than the worst must be followed by a second job, its last resort")
	}
	p.rest, p.following = p.rest[:found[0]+1], p.rest[found[0]+1:]
}

// lastResort reads the job that follows this parser's own.
func (p *parser) lastResort() *Job {
	first := *p
	*p = parser{scanner: first.scanner, filename: first.filename, lists: first.lists, effects: map[*Node]bool{},
		nodes: first.nodes, listed: first.listed, distinctListed: first.distinctListed, isLastResort: true}
	p.rest = first.following
	last := p.job()
	if last.Routing == nil || last.Routing.CanOverflow() || last.Mesh.String() != first.mesh.String() {
		p.fail("a last resort must have the first job's mesh, and room for the worst")
	}
	return last
}
