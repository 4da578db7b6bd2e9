package check_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/lockstep-ml/lockstep/fake/check"
	"github.com/lockstep-ml/lockstep/internal/fault"
	"github.com/lockstep-ml/lockstep/internal/ir"
)

// A generator writes a job as a sequence of events that every rank takes in the same order, which cannot
// deadlock, and then may break it. A line's result is always %y, to be numbered at the end.
type generator struct {
	*rand.Rand
	mesh  ir.Mesh
	parts []string
	ranks [][]int // by program
}

func pick[T any](g *generator, items ...T) T { return items[g.IntN(len(items))] }

func newGenerator(seed uint64) *generator {
	g := &generator{Rand: rand.New(rand.NewPCG(seed, 0))}
	g.mesh = ir.Mesh{{Name: "a", Size: 1 + g.IntN(3)}, {Name: "b", Size: pick(g, 1, 2, 4, 4)}}
	if g.parts = []string{"a", "b"}; g.mesh[1].Size == 4 {
		g.parts = append(g.parts, "b/2", "b%2")
	}
	part, odd := g.part(pick(g, g.parts...)), g.IntN(g.mesh.Ranks())
	classOf := pick(g,
		func(int) any { return 0 },
		func(rank int) any { return rank },
		func(rank int) any { return rank == odd },
		func(rank int) any { return part.Coord(rank) },
		func(rank int) any { return part.Coord(rank) == part.Coord(odd) },
		func(int) any { return g.IntN(3) })
	programs := map[any]int{}
	for rank := range g.mesh.Ranks() {
		class := classOf(rank)
		if _, known := programs[class]; !known {
			programs[class], g.ranks = len(g.ranks), append(g.ranks, nil)
		}
		g.ranks[programs[class]] = append(g.ranks[programs[class]], rank)
	}
	return g
}

func (g *generator) part(name string) ir.Part {
	part, _ := g.mesh.Part(name)
	return part
}

// event returns a line, or none, for each program.
func (g *generator) event() []string {
	lines := make([]string, len(g.ranks))
	op := pick(g, "all_reduce %x", "all_reduce %x op=max", "all_gather %x", "barrier")
	switch g.IntN(5) {
	case 0:
		g.onAxes(lines, pick(g, op, "broadcast %x"))
	case 1:
		var members []int
		for p, ranks := range g.ranks {
			if g.IntN(2) == 0 {
				members, lines[p] = append(members, ranks...), op
			}
		}
		slices.Sort(members)
		for p := range lines {
			if lines[p] != "" {
				lines[p] += " group=[" + ir.FormatRanks(members) + "]"
			}
		}
	case 2:
		part, offset := pick(g, g.parts...), g.IntN(3)
		for p := range lines {
			lines[p] = fmt.Sprintf("%%y: f32[8] = exchange %%x to=%s+%d from=%[1]s-%[2]d", part, offset)
		}
	default:
		g.transfers(lines)
	}
	return lines
}

// onAxes gives every program a collective, which a program of one rank may write with a listed group.
func (g *generator) onAxes(lines []string, op string) {
	first, second := pick(g, g.parts...), pick(g, g.parts...)
	for p, ranks := range g.ranks {
		lines[p] = op + " group=" + first + "," + second
		if len(ranks) == 1 && g.IntN(3) == 0 {
			members := ir.Group{Axes: ir.AxesOf(g.part(first), g.part(second))}.Members(ranks[0])
			if lines[p] = op + " group=[" + ir.FormatRanks(members) + "]"; strings.HasPrefix(op, "broadcast") {
				lines[p] += fmt.Sprint(" root=", members[0])
			}
		}
	}
}

// transfers makes one group of a few transfers between programs, wherever one peer can name the other.
func (g *generator) transfers(lines []string) {
	to, from := make([][]string, len(lines)), make([][]string, len(lines))
	for range 1 + g.IntN(4) {
		p, q, name := g.IntN(len(lines)), g.IntN(len(lines)), pick(g, g.parts...)
		peer := ir.Peer{Along: g.part(name), Offset: 1 + g.IntN(3)}
		reached := make([]int, len(g.ranks[p]))
		for i, rank := range g.ranks[p] {
			reached[i] = peer.Of(rank)
		}
		slices.Sort(reached)
		other := slices.IndexFunc(g.ranks, func(r []int) bool { return slices.Equal(r, reached) })
		if other >= 0 && g.IntN(3) > 0 {
			to[p] = append(to[p], fmt.Sprint(name, "+", peer.Offset))
			from[other] = append(from[other], fmt.Sprint(name, "-", peer.Offset))
		} else if len(g.ranks[p]) == 1 && len(g.ranks[q]) == 1 {
			to[p], from[q] = append(to[p], fmt.Sprint(g.ranks[q][0])), append(from[q], fmt.Sprint(g.ranks[p][0]))
		}
	}
	for p := range lines {
		if len(from[p]) > 0 {
			lines[p] = strings.Join(slices.Repeat([]string{"%y: f32[8]"}, len(from[p])), ", ") + " = "
		}
		if len(to[p])+len(from[p]) > 0 {
			lines[p] += fmt.Sprintf("exchange%s to=[%s] from=[%s]",
				strings.Repeat(" %x", len(to[p])), strings.Join(to[p], ","), strings.Join(from[p], ","))
		}
	}
}

// repeated writes count trips of a body, with some peeled off and the rest unrolled by a factor.
func (g *generator) repeated(body []string, count int) []string {
	factor, peeled := 1+g.IntN(3), g.IntN(3)
	trips := (count - peeled) / factor
	if trips < 1 {
		return slices.Repeat(body, count)
	}
	return slices.Concat(slices.Repeat(body, peeled), []string{fmt.Sprintf("repeat %d {", trips)},
		slices.Repeat(body, factor), []string{"}"}, slices.Repeat(body, count-peeled-trips*factor))
}

// damage changes a body in a way that may or may not matter.
func (g *generator) damage(body []string) []string {
	if len(body) == 0 {
		return body
	}
	i, j := g.IntN(len(body)), g.IntN(len(body))
	switch g.IntN(5) {
	case 0:
		return slices.Delete(body, i, i+1)
	case 1, 2:
		body[i], body[j] = body[j], body[i]
	default:
		edit := pick(g, [2]string{"f32[8]", "f32[4]"}, [2]string{"max", "min"}, [2]string{"b%2", "b"}, [2]string{"b/2", "b"},
			[2]string{"to=a+1", "to=0"}, [2]string{"to=b/2+1", "to=b+2"}, [2]string{"+1", "+2"}, [2]string{"=a,", "=b,"})
		for i := range body {
			body[i] = strings.Replace(body[i], edit[0], edit[1], 1)
		}
	}
	return body
}

func (g *generator) job(t require.TestingT) *ir.Job {
	lines := make([][]string, len(g.ranks))
	for range 1 + g.IntN(3) {
		bodies := make([][]string, len(g.ranks))
		for range 1 + g.IntN(4) {
			for p, line := range g.event() {
				if line != "" {
					bodies[p] = append(bodies[p], line)
				}
			}
		}
		count, victim := pick(g, 1, 1, 2, 7, 40), g.IntN(2*len(bodies))
		for p, body := range bodies {
			trips := count
			if p == victim && g.IntN(5) == 0 {
				trips++
			} else if p == victim {
				body = g.damage(body)
			}
			lines[p] = append(lines[p], g.repeated(body, trips)...)
		}
	}
	var programs []string
	for p, ranks := range g.ranks {
		pieces := strings.SplitAfter(strings.Join(lines[p], ";"), "%y")
		for i := range len(pieces) - 1 {
			pieces[i] += fmt.Sprint(i)
		}
		programs = append(programs, ir.FormatRanks(ranks), strings.Join(pieces, ""))
	}
	return jobOf(t, g.mesh.String(), programs...)
}

func TestJobAgreesWithAPlainExecutor(t *testing.T) {
	outcomes := map[string]int{}
	rapid.Check(t, func(t *rapid.T) {
		seed := rapid.Uint64().Draw(t, "seed")
		for i := range uint64(10) {
			job := newGenerator(10*seed + i).job(t)
			err := check.Job(job)
			if finishes(job) != (err == nil) {
				var text strings.Builder
				require.NoError(t, job.WriteText(&text))
				t.Fatalf("the executor disagrees with the verdict %v on\n%s", err, text.String())
			}
			if report, refused := errors.AsType[*fault.Report](err); refused {
				require.NotEmpty(t, report.Ranks)
				outcomes[string(report.Kind)]++
			} else {
				require.NoError(t, err)
				outcomes["accepted"]++
			}
		}
	})
	assert.Len(t, outcomes, 3, "the jobs should meet every outcome")
	t.Log(outcomes)
}
