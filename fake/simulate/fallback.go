package simulate

import (
	"slices"

	"github.com/lockstep-ml/lockstep/internal/kernels"
	"github.com/lockstep-ml/lockstep/internal/lir"
	"github.com/lockstep-ml/lockstep/internal/perf"
)

func countFallback(s *perf.Step, in *lir.Instr, gpu kernels.Capability, seconds float64) {
	kernel := kernels.Of(in)
	if !kernel.Fallback {
		return
	}
	why := kernel.WhyNotBetter(in.Node, gpu)
	i := slices.IndexFunc(s.Fallbacks, func(f perf.Fallback) bool { return f.Kernel == kernel.Name && f.Why == why })
	if i < 0 {
		i = len(s.Fallbacks)
		s.Fallbacks = append(s.Fallbacks, perf.Fallback{Node: in.Node, Kernel: kernel.Name, Why: why})
	}
	s.Fallbacks[i].Seconds += seconds
}
