package check_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/lockstep-ml/lockstep/fake/check"
	"github.com/lockstep-ml/lockstep/internal/fault"
	"github.com/lockstep-ml/lockstep/internal/ir"
)

// jobOf parses a mesh and pairs of ranks and programs. Each program may use %x, of 8 f32, and separates
// its lines with ";". Nodes are placed at "p0.go:1": the program, from 0, and its line, from 1.
func jobOf(t require.TestingT, mesh string, programs ...string) *ir.Job {
	var text strings.Builder
	fmt.Fprintf(&text, "lockstep graph 1\nmesh %s\n", mesh)
	for i := 0; i < len(programs); i += 2 {
		fmt.Fprintf(&text, "program %s\n%%x: f32[8] = input name=\"x\"\n", programs[i])
		for j, line := range strings.Split(programs[i+1], ";") {
			if line = strings.TrimSpace(line); line != "" && !strings.ContainsAny(line, "{}") {
				line += fmt.Sprintf(" at \"p%d.go:%d\"", i/2, j+1)
			}
			text.WriteString(line + "\n")
		}
		text.WriteString("end\n")
	}
	job, err := ir.ParseJob("job", []byte(text.String()))
	require.NoError(t, err, text.String())
	return job
}

func reportOf(t *testing.T, err error) *fault.Report {
	var report *fault.Report
	require.ErrorAs(t, err, &report)
	return report
}

func reduceOf(valueType string) string {
	return `%g: ` + valueType + ` = input name="g"; all_reduce %g group=dp`
}

const (
	sumDP, sumTP = "all_reduce %x group=dp;", "all_reduce %x group=tp;"
	sendNext     = "send %x to=dp+1;"
	recvPrevious = "%y: f32[8] = recv from=dp-1;"
	shift        = "%y: f32[8] = exchange %x to=dp+1 from=dp-1;"
)

var refusals = []struct {
	name, mesh string
	programs   []string
	ranks      []int
	report     string
}{
	{"sizes", "dp=8", []string{"0", reduceOf("f32[409600]"), "1-7", reduceOf("f32[409598]")}, []int{0}, `
disagreement: rank 0 differs from the rest of the group in the element count
  rank 0: all_reduce (sum) of 409600 f32 on dp at p0.go:2
  ranks 1-7: all_reduce (sum) of 409598 f32 on dp at p1.go:2`},
	{"dtypes of one width", "dp=4", []string{"0-2", reduceOf("bf16[64]"), "3", reduceOf("f16[64]")}, []int{3}, `
disagreement: rank 3 differs from the rest of the group in the dtype
  rank 3: all_reduce (sum) of 64 f16 on dp at p1.go:2
  ranks 0-2: all_reduce (sum) of 64 bf16 on dp at p0.go:2`},
	{"sum and max", "dp=2", []string{"0", sumDP, "1", "all_reduce %x group=dp op=max"}, []int{0, 1}, `
disagreement: ranks 0-1 differ in the reduction
  rank 0: all_reduce (sum) of 8 f32 on dp at p0.go:1
  rank 1: all_reduce (max) of 8 f32 on dp at p1.go:1`},
	{"one rank broadcasts", "dp=6", []string{"0-3,5", sumDP, "4", "broadcast %x group=dp"}, []int{4}, `
disagreement: rank 4 differs from the rest of the group in the kind of collective
  rank 4: broadcast of 8 f32 with root 0 on dp at p1.go:1
  ranks 0-3,5: all_reduce (sum) of 8 f32 on dp at p0.go:1`},
	{"roots", "dp=2,tp=3", []string{"0-4", "broadcast %x group=tp root=1", "5", "broadcast %x group=[3-5] root=3"},
		[]int{5}, `
disagreement: rank 5 differs from the rest of the group in the root
  rank 5: broadcast of 8 f32 with root 3 on ranks 3-5 at p1.go:1
  ranks 3-4: broadcast of 8 f32 with root 4 on tp at p0.go:1`},
	{"buckets", "dp=3", []string{"0-1", sumDP + sumDP, "2", "%a: f32[8], %b: f32[8] = all_reduce %x %x group=dp"},
		[]int{2}, `
disagreement: rank 2 differs from the rest of the group in the number of operands
  rank 2: all_reduce (sum) of 8 f32, 8 f32 on dp at p1.go:1
  ranks 0-1: all_reduce (sum) of 8 f32 on dp at p0.go:1`},
	{"a send and its receive", "dp=2", []string{"0", "send %x to=1", "1", "%y: i32[8] = recv from=0"}, []int{0, 1}, `
disagreement: a send and its receive differ in the dtype
  rank 0: send of 8 f32 to rank 1 at p0.go:1
  rank 1: recv of 8 i32 from rank 0 at p1.go:1`},
	{"transfers match in order", "dp=2", []string{
		"0", `%z: f32[2] = input name="z"; exchange %x %z to=[1, 1]`,
		"1", "%a: f32[2], %b: f32[8] = exchange from=[0, 0]"}, []int{0, 1}, `
disagreement: a send and its receive differ in the element count
  rank 0: exchange of 8 f32 to rank 1 at p0.go:2
  rank 1: exchange of 2 f32 from rank 0 at p1.go:1`},
	{"a group without the rank", "dp=4", []string{"0-3", "all_reduce %x group=[0-2]"}, []int{3}, `
disagreement: rank 3 is not in the group that it calls a collective on
  rank 3: all_reduce (sum) of 8 f32 on ranks 0-2 at p0.go:1`},
	{"communicators in two orders", "dp=3", []string{
		"0", "all_reduce %x group=[0,1]; all_reduce %x group=dp",
		"1", "all_reduce %x group=dp; all_reduce %x group=[0,1]", "2", sumDP}, []int{0}, `
deadlock: rank 0 is in a cycle of waits
  rank 0 waits for rank 1 in all_reduce (sum) of 8 f32 on ranks 0-1 at p0.go:1
  ranks 1-2 wait for rank 0 in all_reduce (sum) of 8 f32 on dp at p1.go:1`},
	{"one odd order among many ranks", "dp=2048,tp=8", []string{
		"0-3,5-16383", "barrier group=dp,tp;" + sumTP, "4", sumTP + "barrier group=dp,tp"}, []int{4}, `
deadlock: rank 4 is in a cycle of waits
  rank 4 waits for ranks 0-3,5-7 in all_reduce (sum) of 8 f32 on tp at p1.go:1
  ranks 0-3,5-16383 wait for rank 4 in barrier on dp,tp at p0.go:1`},
	{"both send first", "dp=2", []string{"0-1", sendNext + recvPrevious}, []int{0, 1}, `
deadlock: ranks 0-1 are in a cycle of waits
  rank 0 waits for rank 1 in send of 8 f32 to rank 1 at p0.go:1
  rank 1 waits for rank 0 in send of 8 f32 to rank 0 at p0.go:1
  a send blocks until its receive: reorder the transfers, or make them one exchange on each side`},
	{"a ring that sends first", "dp=16384", []string{"0-16383", sendNext + recvPrevious}, ir.Iotas(16384), `
deadlock: ranks 0-16383 are in a cycle of waits
  rank 0 waits for rank 1 in send of 8 f32 to rank 1 at p0.go:1
  rank 1 waits for rank 2 in send of 8 f32 to rank 2 at p0.go:1
  rank 2 waits for rank 3 in send of 8 f32 to rank 3 at p0.go:1
  ... and so on through 16380 more
  rank 16383 waits for rank 0 in send of 8 f32 to rank 0 at p0.go:1
  a send blocks until its receive: reorder the transfers, or make them one exchange on each side`},
	{"an exchange against its parts", "dp=2", []string{"0", shift, "1", recvPrevious + sendNext}, []int{0, 1}, `
deadlock: ranks 0-1 are in a cycle of waits
  rank 0 waits for rank 1 in exchange of 8 f32 to rank 1, 8 f32 from rank 1 at p0.go:1
  rank 1 waits for rank 0 in recv of 8 f32 from rank 0 at p1.go:1
  an exchange starts only when each peer is at one call with all the matching transfers`},
	{"peers that match on some ranks only", "dp=4", []string{"0-3", "%y: f32[8] = exchange %x to=dp+1 from=dp%2-1"},
		[]int{0, 1}, `
deadlock: ranks 0-1 are in a cycle of waits
  rank 0 waits for rank 1 in exchange of 8 f32 to rank 1, 8 f32 from rank 1 at p0.go:1
  rank 1 waits for ranks 0,2 in exchange of 8 f32 to rank 2, 8 f32 from rank 0 at p0.go:1
  an exchange starts only when each peer is at one call with all the matching transfers`},
	{"a send to itself", "dp=1", []string{"0", sendNext + recvPrevious}, []int{0}, `
deadlock: rank 0 is in a cycle of waits
  rank 0 waits for itself in send of 8 f32 to rank 0 at p0.go:1
  a send blocks until its receive: reorder the transfers, or make them one exchange on each side`},
	{"a receive with no send", "dp=2", []string{"0", "", "1", recvPrevious}, []int{0, 1}, `
deadlock: rank 0 finishes its step without the matching call
  rank 1 waits for rank 0 in recv of 8 f32 from rank 0 at p1.go:1`},
	{"one rank skips a collective", "dp=6", []string{"0-3,5", sumDP, "4", ""}, []int{4}, `
deadlock: rank 4 finishes its step without the matching call
  ranks 0-3,5 wait for rank 4 in all_reduce (sum) of 8 f32 on dp at p0.go:1`},
	{"one trip too many", "dp=8192,tp=2", []string{
		"0-16382", "repeat 1048575 {;" + sumDP + "}", "16383", "repeat 1048576 {;" + sumDP + "}"}, []int{16383}, `
deadlock: rank 16383 makes a call, but ranks 1,3,5,...,16381 (8191 in all) finish their step without the matching call
  rank 16383 waits for ranks 1,3,5,...,16381 (8191 in all) in all_reduce (sum) of 8 f32 on dp at p1.go:2`},
}

func TestRefusals(t *testing.T) {
	for _, c := range refusals {
		t.Run(c.name, func(t *testing.T) {
			report := reportOf(t, check.Job(jobOf(t, c.mesh, c.programs...)))
			assert.Equal(t, c.ranks, report.Ranks)
			assert.Equal(t, c.report, "\n"+report.Error())
		})
	}
}

const (
	evenPartner = "barrier group=dp; send %x to=dp%2+1; %y: f32[8] = recv from=dp%2+1"
	oddPartner  = "barrier group=dp; %y: f32[8] = recv from=dp%2+1; send %x to=dp%2+1"
)

var acceptances = []struct {
	name, mesh string
	programs   []string
}{
	{"a swap as one exchange", "dp=2", []string{"0-1", shift}},
	{"a ring shift", "dp=16384", []string{"0-16383", "repeat 1048576 {;" + shift + "}"}},
	{"an exchange with itself", "dp=1", []string{"0", shift}},
	{"even ranks send first", "dp=4", []string{"0,2", evenPartner, "1,3", oddPartner}},
	{"one communicator written two ways", "dp=2,tp=2", []string{
		"0-2", "broadcast %x group=tp root=1", "3", "broadcast %x group=[2,3] root=3"}},
	{"shapes differ but counts agree", "dp=2", []string{"0", reduceOf("f32[2, 4]"), "1", sumDP}},
	{"repeats cut differently", "dp=2", []string{
		"0", "repeat 1048576 {;" + sumDP + "}", "1", sumDP + "repeat 349525 {;" + sumDP + sumDP + sumDP + "}"}},
	{"a pipeline", "dp=4,tp=4096", []string{
		"dp=0", "repeat 1048576 {;" + sumTP + sendNext + "}",
		"dp=1-2", "repeat 1048576 {;" + recvPrevious + sumTP + sendNext + "}",
		"dp=3", "repeat 1048576 {;" + recvPrevious + sumTP + "}"}},
	{"two orders that close no cycle", "dp=2048,tp=8", []string{"0-3,5-16383", sumDP + sumTP, "4", sumTP + sumDP}},
	{"one rank apart among many", "dp=2048,tp=8", []string{
		"0", strings.Repeat(sumDP+sumTP, 100) + "barrier group=self", "1-16383", strings.Repeat(sumDP+sumTP, 100)}},
}

// The limit on steps shows that ranks are collapsed and repeats skipped.
func TestAcceptances(t *testing.T) {
	for _, c := range acceptances {
		t.Run(c.name, func(t *testing.T) {
			assert.NoError(t, check.JobWithin(jobOf(t, c.mesh, c.programs...), 100_000))
		})
	}
}

func TestReportsStayShort(t *testing.T) {
	var programs []string
	for tp := range 64 {
		programs = append(programs, fmt.Sprint("tp=", tp),
			fmt.Sprintf(`%%g: f32[%d] = input name="g"; all_reduce %%g group=dp,tp`, max(tp, 10)))
	}
	report := reportOf(t, check.Job(jobOf(t, "dp=256,tp=64", programs...)))
	assert.Len(t, report.Ranks, 256*53)
	assert.Equal(t, 5, strings.Count(report.Text, "\n"))
	assert.Less(t, len(report.Text), 700, report.Text)
}

func TestWorkIsBounded(t *testing.T) {
	job := jobOf(t, "dp=64", "0", shift+"barrier group=self", "1-63", shift)
	require.NoError(t, check.Job(job))
	assert.ErrorContains(t, check.JobWithin(job, 100), "too large to check: its 64 kinds of rank")
}
