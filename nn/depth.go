package nn

import (
	"fmt"

	"github.com/lockstep-ml/lockstep/graph"
)

// Layers is the number of the model's blocks.
func (m *Model) Layers() int { return int(m.config.Layers) }

// TraceLayers is Trace for the model cut to so many blocks, as a planner needs. It keeps the first ones, except
// that it drops the dense blocks with which a mixture begins before any other: they are not like the rest.
func (m *Model) TraceLayers(s Step, layers int) (*graph.Job, error) {
	if layers < 1 || layers > m.Layers() {
		return nil, fmt.Errorf("the model has %d layers, so it cannot be cut to %d", m.Layers(), layers)
	}
	cut := &Model{config: new(*m.config), blueprint: m.blueprint, extension: m.extension}
	cut.config.Layers = int64(layers)
	cut.config.Mixture.DenseLayers = max(m.config.Mixture.DenseLayers-int64(m.Layers()-layers), 0)
	if m.tuning != nil {
		tensors, err := cut.fileTensors()
		if err != nil {
			return nil, err
		}
		cut.tuning = m.tuning.resolve(tensors, m)
	}
	return cut.Trace(s)
}
