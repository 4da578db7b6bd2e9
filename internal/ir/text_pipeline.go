package ir

// pipelineHead opens a pipeline's block.
func (p *printer) pipelineHead(pipe *Pipeline, indent string) {
	p.add(indent, "pipeline ").integer(int64(pipe.Trips()))
	p.add(" {").endLine()
}

// pipelineTail writes the calls and closes the block.
func (p *printer) pipelineTail(pipe *Pipeline, indent string) {
	for _, call := range pipe.Calls {
		p.add(indent, "  call")
		for _, section := range call {
			p.add(" ", pipe.Names[section])
		}
		p.endLine()
	}
	p.add(indent, "}").endLine()
}

// A pipelineText is the pipeline whose block is being read.
type pipelineText struct {
	trips    int64
	sections map[string]int
	runs     int
}

// pipeline reads "8 {", and the line that begins the first section.
func (p *parser) pipeline() {
	if p.inRepeat {
		p.fail("repeats and pipelines do not nest")
	}
	p.b.beginPipeline()
	p.inRepeat, p.piped = true, &pipelineText{trips: p.integer("the count", 1, MaxRepeat), sections: map[string]int{}}
	p.expect('{')
	if p.endLine(); !p.nextLine() || !p.acceptWord("section") {
		p.expected(`"section"`)
	}
	p.section()
}

func (p *parser) sectionName() string {
	if p.piped == nil {
		p.fail("sections and calls stand inside a pipeline")
	}
	name := p.token(nameByte)
	if name == "" {
		p.expected("the name of a section")
	}
	return name
}

func (p *parser) section() {
	name := p.sectionName()
	if _, taken := p.piped.sections[name]; taken {
		p.fail("section %.40s is defined twice", name)
	}
	p.piped.sections[name] = len(p.piped.sections)
	p.limit(len(p.piped.sections), maxRepeatBlocks, "sections in a pipeline")
	p.b.beginPipedSection(name, p.piped.trips)
}

func (p *parser) call() {
	var call []int
	for len(call) == 0 || !p.atEnd() {
		name := p.sectionName()
		section, known := p.piped.sections[name]
		if !known {
			p.fail("there is no section named %.40q", name)
		}
		call = append(call, section)
		p.piped.runs++
		p.limit(p.piped.runs, MaxRuns, "runs of sections")
	}
	pipe := p.b.graph.Pipeline
	pipe.Calls = append(pipe.Calls, call)
}
