package nn

// An extension is a change to a model's decoder, which follows any earlier one.
type extension struct {
	earlier *extension
	change  func(s *Sequences, d *Decoder)
}

// Extended returns the model with a change to its layers or its loss. In each trace, change gets the decoder that the
// family has declared. It may wrap or replace layers, set Decoder.Loss, and declare parameters, buffers and metrics.
//
// Checkpoints hold whatever change declares, but OpenWeights, Export and Parameters know only the family's own
// tensors. A search for a layout traces the model with fewer blocks than it has.
func (m *Model) Extended(change func(s *Sequences, d *Decoder)) *Model {
	extended := *m
	extended.extension = &extension{m.extension, change}
	return &extended
}

// decoder declares the model's layers, with its changes.
func (m *Model) decoder(s *Sequences) Decoder {
	d := m.blueprint.declare(s, *m.config)
	m.extension.apply(s, &d)
	return d
}

func (e *extension) apply(s *Sequences, d *Decoder) {
	if e == nil {
		return
	}
	if e.change == nil {
		s.b.Fail("the model is extended by a nil function")
	}
	e.earlier.apply(s, d)
	e.change(s, d)
}
