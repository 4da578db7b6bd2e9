package nn

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math"
	"regexp"
	"slices"
)

// expertLayoutVersion is the first release of PEFT that lays out the adapters of experts as new ones are here.
const expertLayoutVersion = "0.19.1"

// A storedLoRA picks and sizes sites as PEFT does for an adapter's config, in which a target may match nothing.
type storedLoRA struct {
	config adapterConfig
	// target_modules is one of these.
	modules []string
	pattern *regexp.Regexp

	ranks, alphas  overrides
	version        [3]int
	expertByExpert bool // The adapter is for transformers 4, where each expert has linear layers of its own.
}

func storedLoRAOf(c adapterConfig) (s *storedLoRA, err error) {
	s = &storedLoRA{config: c}
	_, _ = fmt.Sscanf(c.Version, "%d.%d.%d", &s.version[0], &s.version[1], &s.version[2]) // Releases before 0.18 wrote none.
	if err := s.readModules(); err != nil {
		return nil, fmt.Errorf("target_modules: %w", err)
	}
	if s.ranks, err = overridesOf(c.Ranks, func(r float64) bool { return r >= 1 && r <= maxRank && r == math.Trunc(r) }); err != nil {
		return nil, fmt.Errorf("rank_pattern: %w", err)
	}
	if s.alphas, err = overridesOf(c.Alphas, func(alpha float64) bool { return alpha > 0 && alpha <= math.MaxFloat32 }); err != nil {
		return nil, fmt.Errorf("alpha_pattern: %w", err)
	}
	return s, nil
}

func (s *storedLoRA) readModules() (err error) {
	value := s.config.Targets
	isList := value == nil || json.Unmarshal(value, &s.modules) == nil
	if isList && len(s.modules)+len(s.config.Parameters) > 0 {
		return nil
	}
	var pattern string
	if json.Unmarshal(value, &pattern) != nil || pattern == "" {
		return errors.New("it must be a list of names, or a regular expression")
	}
	if pattern == allLinear {
		s.modules = []string{allLinear}
	} else if s.pattern, err = regexp.Compile(pattern); err == nil {
		s.pattern.Longest() // PEFT matches the whole name.
	}
	return err
}

func (s *storedLoRA) adapts(at site) bool {
	byParameter := slices.ContainsFunc(s.config.Parameters, func(target string) bool {
		return slices.ContainsFunc(at.spellings(at.parameter()), func(name string) bool { return endsIn(name, target) })
	})
	byModule := slices.ContainsFunc(at.spellings(at.name, at.oldName), s.picks)
	everyLinear := slices.Contains(s.modules, allLinear)
	switch at.kind {
	case stackSite:
		return byParameter && !s.expertByExpert
	case expertsSite:
		return s.expertByExpert && (byModule || everyLinear)
	default:
		return byModule || byParameter || everyLinear && at.kind == linearSite
	}
}

// takesOutputsFirst reports whether PEFT takes a stack for [experts, out, in], and not for [experts, in, out]. Its
// releases differ in that. Without a stored config, it answers for expertLayoutVersion.
func (s *storedLoRA) takesOutputsFirst(stack site) bool {
	switch {
	case s == nil || slices.Compare(s.version[:], []int{0, 19, 0}) > 0:
		return !stack.saysTransposed
	case s.version == [3]int{0, 19, 0}:
		return stack.saysTransposed
	}
	return false
}

func (s *storedLoRA) picks(module string) bool {
	if s.pattern != nil {
		return s.pattern.FindString(module) == module
	}
	return slices.ContainsFunc(s.modules, func(target string) bool { return endsIn(module, target) })
}

// overrides are PEFT's rank_pattern or alpha_pattern. The first that matches the end of a name gives its value.
type overrides []override

type override struct {
	pattern *regexp.Regexp
	value   float64
}

// overridesOf sorts the patterns, as PEFT does when it saves them.
func overridesOf(values map[string]float64, valid func(float64) bool) (all overrides, err error) {
	for _, key := range slices.Sorted(maps.Keys(values)) {
		pattern, err := regexp.Compile(`^(.*\.)?(` + key + `)$`)
		if err != nil {
			return nil, err
		}
		if !valid(values[key]) {
			return nil, fmt.Errorf("%.100q has %v, which is out of range", key, values[key])
		}
		all = append(all, override{pattern, values[key]})
	}
	return all, nil
}

func (all overrides) at(s site, otherwise float64) float64 {
	for _, o := range all {
		if slices.ContainsFunc(s.spellings(s.name, s.oldName, s.parameter()), o.pattern.MatchString) {
			return o.value
		}
	}
	return otherwise
}
