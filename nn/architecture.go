package nn

import "fmt"

// Architecture words what decides the model's function and does not show in the shapes of its parameters.
// Checkpoints keep it, to tell models apart, so the wording never changes.
func (m *Model) Architecture() string {
	c := m.config
	return fmt.Sprintf("%s, %d heads, %d key-value heads, %v, norm eps %g, rope theta %g",
		c.ModelType, c.Heads, c.KVHeads, c.Activation, c.NormEps, c.RopeTheta)
}
