package nn

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/lockstep-ml/lockstep/internal/safetensors"
)

// This file finds the places that a LoRA's targets name, and lays their adapters out as PEFT stores them.

// allLinear is PEFT's name for every linear layer but the head.
const allLinear = "all-linear"

// PEFT stores the matrices of a module under peftPrefix, the module's name, and these endings.
const peftPrefix, endOfA, endOfB = "base_model.model.", ".lora_A.weight", ".lora_B.weight"

type siteKind int

const (
	linearSite siteKind = iota
	headSite
	routerSite
	// stackSite is one matrix of all of a layer's experts, or gate and up together, as transformers 5 keeps them.
	stackSite
	// expertsSite is one matrix of a layer's experts, which transformers 4 kept as a linear layer for each.
	expertsSite
)

// A site is a place that can take an adapter. Its parts, such as those of GPT-2's c_attn, share an A.
type site struct {
	kind siteKind
	// name is that of the module, or of a stack's parameter, and oldName what transformers 4 called it.
	name, oldName string
	// nested says that PEFT finds the site inside a multimodal model; see nestedName.
	nested  bool
	parts   []paramShape
	storage // of the weights
}

// parameter is the name by which PEFT's target_parameters knows the site.
func (s site) parameter() string {
	if s.kind == stackSite {
		return s.name
	}
	return s.name + ".weight"
}

// spellings lists the names by which an adapter's config may know the site, if the text model has the given ones.
func (s site) spellings(names ...string) []string {
	if s.nested {
		for _, name := range names {
			names = append(names, nestedName(name))
		}
	}
	return names
}

// isModule reports whether the site is a linear layer in transformers 5.
func (s site) isModule() bool { return s.kind == linearSite || s.kind == headSite }

func sitesOf(tensors []fileTensor, tied bool) (sites []site) {
	stacks := map[string]int{}
	for _, t := range tensors {
		p := t.parts[0]
		s := site{name: strings.TrimSuffix(t.runtimeName, ".weight"), oldName: strings.TrimSuffix(t.Name, ".weight"), parts: t.parts, storage: t.storage}
		switch {
		case t.Name == headName || t.isEmbedding && tied:
			module := strings.TrimSuffix(headName, ".weight")
			s = site{kind: headSite, name: module, oldName: module, parts: []paramShape{{name: headName, shape: p.shape}}}
		case p.routes:
			s.kind = routerSite
		case p.adaptable:
		case len(p.shape) != 3 || t.expert > 0 || !strings.HasSuffix(p.name, ".weight"):
			continue
		case !t.ofExpert():
			s.kind = stackSite
		default:
			s.kind = expertsSite
			stack := t.fused().Name
			if _, known := stacks[stack]; !known {
				stacks[stack] = len(sites)
				sites = append(sites, site{kind: stackSite, name: stack, oldName: stack})
			}
			sites[stacks[stack]].parts = append(sites[stacks[stack]].parts, p)
		}
		sites = append(sites, s)
	}
	return sites
}

func endsIn(name, target string) bool { return strings.HasSuffix("."+name, "."+target) }

// names reports whether one of a LoRA's Targets picks the site.
func (s site) names(target string) bool {
	switch {
	case target == allLinear:
		return s.kind == linearSite
	case s.kind == stackSite: // The bare name would be that of the dense layers too.
		return strings.Contains(target, ".") && endsIn(s.name, target)
	}
	return s.kind != expertsSite && (endsIn(s.name, target) || s.kind == routerSite && endsIn(s.parameter(), target))
}

func (l *LoRA) targets() []string {
	if len(l.Targets) == 0 {
		return []string{allLinear}
	}
	return l.Targets
}

func (l *LoRA) adapts(s site) bool {
	if l.stored != nil {
		return l.stored.adapts(s)
	}
	return slices.ContainsFunc(l.targets(), s.names)
}

// adapt gives the targets their adapters.
func (r *tuning) adapt(tensors []fileTensor, tied bool) {
	r.adapters = map[string]adapter{}
	sites := sitesOf(tensors, tied)
	r.expertNames = map[string]bool{}
	for i, s := range sites {
		sites[i].nested = r.nested
		if s.kind == expertsSite {
			r.expertNames[s.shortName()] = true
		}
	}
	r.sites = slices.DeleteFunc(slices.Clone(sites), func(s site) bool { return !r.LoRA.adapts(s) })
	for _, s := range r.sites {
		r.adaptSite(s)
	}
	if r.nested {
		for i, t := range r.adapterTensors {
			r.adapterTensors[i].Name = peftPrefix + nestedName(strings.TrimPrefix(t.Name, peftPrefix))
		}
	}
	for _, target := range r.LoRA.Targets {
		if r.LoRA.stored == nil && !slices.ContainsFunc(sites, func(s site) bool { return s.names(target) }) {
			r.faults = append(r.faults, fmt.Errorf("LoRA's target %q is no layer that takes an adapter; the model has %s", target, choices(sites)))
		}
	}
	if len(r.adapters) == 0 {
		r.faults = append(r.faults, fmt.Errorf("LoRA's targets match no layer that takes an adapter; the model has %s", choices(sites)))
	}
	if i := slices.IndexFunc(r.sites, func(s site) bool { return !s.isModule() }); i >= 0 && r.LoRA.Dropout > 0 {
		r.faults = append(r.faults, fmt.Errorf("lora_dropout is %v, but as in PEFT there is none for experts and routers, such as %s; set it to 0",
			r.LoRA.Dropout, r.sites[i].name))
	}
}

func (r *tuning) adaptSite(s site) {
	rank, scale := r.LoRA.sizeAt(s)
	// The parameters have the dimensions of the weights, which for experts are [out, experts, in].
	a := paramShape{name: s.name + endOfA, shape: slices.Concat([]int{rank}, s.parts[0].shape[1:])}
	var bs []paramShape
	for _, p := range s.parts {
		b := paramShape{name: strings.TrimSuffix(p.name, ".weight") + endOfB, shape: slices.Concat(p.shape[:len(p.shape)-1], []int{rank})}
		bs, r.adapters[p.name] = append(bs, b), adapter{a.name, b.name, rank, scale}
	}
	// B comes first, so that the file is not in the order of its names; see safetensors.IsExport.
	switch s.kind {
	case stackSite:
		r.adapterTensors = append(r.adapterTensors, r.stackTensors(s, a, bs)...)
	case expertsSite:
		r.adapterTensors = slices.Concat(r.adapterTensors, expertTensors(s, endOfB, bs[0]), expertTensors(s, endOfA, a))
	default:
		module := s.name
		if r.LoRA.stored != nil && r.LoRA.stored.expertByExpert {
			module = s.oldName
		}
		r.adapterTensors = append(r.adapterTensors, adapterTensor(module+endOfB, storage{}, bs...), adapterTensor(module+endOfA, storage{}, a))
	}
}

func adapterTensor(name string, stored storage, parts ...paramShape) fileTensor {
	t := fileTensor{Entry: safetensors.Entry{Name: peftPrefix + name}, storage: stored, parts: parts, runtimeName: name}
	t.Shape = t.joinedShape()
	return t
}

// stackTensors follows PEFT's ParamWrapper, whose lora_A is [experts × rank, columns] and lora_B [rows, rank × experts].
// Where it takes the stack's dimensions the wrong way round, those are our B and A, transposed.
func (r *tuning) stackTensors(s site, a paramShape, bs []paramShape) []fileTensor {
	module := s.name[:strings.LastIndexByte(s.name, '.')]
	// Each parameter has a wrapper around the module, and that of down_proj is the outer one.
	if outer := module + ".down_proj"; s.name != outer && slices.ContainsFunc(r.sites, func(other site) bool { return other.name == outer }) {
		module += ".base_layer"
	}
	if r.LoRA.stored.takesOutputsFirst(s) == s.transposed {
		return []fileTensor{
			adapterTensor(module+endOfB, storage{flattened: flattening{[3]int{2, 0, 1}, 1}}, a),
			adapterTensor(module+endOfA, storage{flattened: flattening{[3]int{1, 2, 0}, 2}, interleaved: s.interleaved}, bs...),
		}
	}
	return []fileTensor{
		adapterTensor(module+endOfB, storage{flattened: flattening{[3]int{0, 2, 1}, 1}, interleaved: s.interleaved}, bs...),
		adapterTensor(module+endOfA, storage{flattened: flattening{[3]int{1, 0, 2}, 2}}, a),
	}
}

// expertTensors stores a matrix for each expert, under the names of transformers 4.
func expertTensors(s site, end string, p paramShape) (tensors []fileTensor) {
	for expert := range p.shape[1] {
		name := strings.Replace(s.oldName, ".experts.0.", fmt.Sprint(".experts.", expert, "."), 1) + end
		entry := safetensors.Entry{Name: peftPrefix + name, Shape: []int64{int64(p.shape[0]), int64(p.shape[2])}}
		tensors = append(tensors, fileTensor{Entry: entry, parts: []paramShape{p}, expert: expert, runtimeName: name})
	}
	return tensors
}

var lastName = regexp.MustCompile(`(experts\.)?[^.]*$`)

// choices lists the shortest targets that pick the sites.
func choices(sites []site) string {
	names := map[string]bool{}
	for _, s := range sites {
		if s.kind == stackSite {
			names[lastName.FindString(s.name)] = true
		} else if s.kind != expertsSite {
			names[s.shortName()] = true
		}
	}
	return strings.Join(slices.Sorted(maps.Keys(names)), ", ")
}

func (s site) shortName() string { return s.name[strings.LastIndexByte(s.name, '.')+1:] }
