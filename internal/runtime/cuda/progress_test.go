package cuda

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/lockstep-ml/lockstep/internal/lower"
)

func TestPublisherFollowsTheEventUnlessThatEndsItsStream(t *testing.T) {
	collective := lower.Instr{Kind: lower.Communicate, Stream: 1}
	record, wait := lower.Instr{Kind: lower.Record, Stream: 1}, lower.Instr{Kind: lower.Wait}
	for _, c := range []struct {
		name  string
		block []lower.Instr
		want  int
	}{
		{"more on its stream", []lower.Instr{collective, record, wait, collective, record, wait}, 1},
		{"last on its stream", []lower.Instr{collective, record, wait}, 0},
		{"no event", []lower.Instr{collective, collective, record, wait}, 0},
		{"another stream's event", []lower.Instr{collective, {Kind: lower.Record}, collective, record, wait}, 0},
		{"last of the block", []lower.Instr{collective}, 0},
	} {
		assert.Equal(t, c.want, publishAfter(c.block, 0), c.name)
	}
}
