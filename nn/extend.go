package nn

import "slices"

// Extended returns the model with a change to its layers or its loss. In each trace, change gets the decoder that the
// family has declared. It may wrap or replace layers, set Decoder.Loss, and declare parameters, buffers and metrics.
//
// Checkpoints hold whatever change declares, but OpenWeights, Export and Parameters know only the family's own
// tensors. A search for a layout traces the model with fewer blocks than it has.
func (m *Model) Extended(change func(s *Sequences, d *Decoder)) *Model {
	extended := *m
	extended.changes = append(slices.Clip(m.changes), change)
	return &extended
}

// decoder declares the model's layers, with its changes.
func (m *Model) decoder(s *Sequences) Decoder {
	d := m.blueprint.declare(s, *m.config)
	for _, change := range m.changes {
		if change == nil {
			s.b.Fail("the model is extended by a nil function")
		}
		change(s, &d)
	}
	return d
}
