package kernels

import (
	_ "embed"
	"fmt"

	"github.com/lockstep-ml/lockstep/internal/ir"
	"github.com/lockstep-ml/lockstep/internal/lir"
)

//go:embed epilogue.cu
var epilogueFile string

// An epilogue is the elementwise work that a product's kernel does on its sums.
type epilogue struct {
	// The body's operands are the product's parts, rounded to sum, and then in.
	body  *ir.Region
	sum   ir.DType
	parts int
	// Each of out is a matrix with contiguous rows. So is each of in, unless it is a row, a column or one number.
	in, out []lir.Operand
	// If totals is set, the body has one more result, whose columns are summed. The kernel stores a row of
	// totals there for each of its bands of rows.
	totals *lir.Operand
}

// arguments are the kernel's EPILOGUE_PARAMETERS.
func (e epilogue) arguments() []int64 {
	all := addresses(e.in, e.out)
	if e.totals != nil {
		all = append(all, e.totals.Offset)
	}
	return all
}

// source is the Epilogue struct, on packs of the given size. A kernel calls fetch_constants once for a pack of
// columns. Then it calls fetch and later finish for each row, so that it can have several loads in flight.
func (e epilogue) source(pack int64) string {
	w := epilogueWriter{regionWriter: regionWriter{region: e.body}, epilogue: e}
	w.line("struct Epilogue {\nstatic constexpr int V = %d;\nstatic constexpr bool TOTALS = %t;", pack, e.totals != nil)
	w.fetcher("Inputs", "fetch(i64 row, i32 column, bool wanted)", true)
	w.fetcher("Constants", "fetch_constants(i32 column, bool wanted)", false)
	w.line("INLINE void prefetch(i64 row, i32 column, bool wanted) const {")
	for i, o := range e.in {
		if variesByRow(o) && variesByColumn(o) && o.DType.Size() > 1 {
			w.line("prefetch_if(wanted, %s);", elementOf(fmt.Sprint("in", i), o))
		}
	}
	w.line("}")
	w.finish()
	w.line("INLINE void apply(i64 row, i32 column, const Pack<%v, V> (&sums)[%d]) const {", e.sum, e.parts)
	w.line("Wide<%v> unused[V];\nfinish(row, column, sums, fetch(row, column, true), fetch_constants(column, true), unused, true);\n}", e.sum)
	w.addresses()
	return fmt.Sprintf("#define QUICK_SIGMOID %d\n", flag(e.sum == ir.BF16)) + activationsFile + epilogueFile + w.text.String()
}

type epilogueWriter struct {
	regionWriter
	epilogue
}

func variesByRow(o lir.Operand) bool {
	return len(o.Shape) > 1 && ir.Product(o.Shape[:len(o.Shape)-1]) > 1
}

func variesByColumn(o lir.Operand) bool { return len(o.Shape) > 0 && o.Shape[len(o.Shape)-1] > 1 }

// elementOf is the address of an operand's element at row and column.
func elementOf(name string, o lir.Operand) string {
	if variesByRow(o) {
		name += fmt.Sprintf(" + row * %d", o.Strides[len(o.Strides)-2])
	}
	if variesByColumn(o) {
		name += " + column"
	}
	return name
}

// fetcher declares a struct of the operands that vary by row, or of those that do not, and the method that loads it.
func (w *epilogueWriter) fetcher(name, method string, byRow bool) {
	var fields, loads string
	for i, o := range w.in {
		if variesByRow(o) != byRow {
			continue
		}
		size := "1"
		if variesByColumn(o) {
			size = "V"
		}
		fields += fmt.Sprintf("Pack<%v, %s> x%d; ", o.DType, size, i)
		loads += fmt.Sprintf("load_if<%s, %t>(wanted, %s), ", size, byRow, elementOf(fmt.Sprint("in", i), o))
	}
	w.line("struct %s { %s};\nINLINE %[1]s %[3]s const { return {%s}; }", name, fields, method, loads)
}

// finish has no branch, so that the compiler can interleave the work on several rows.
func (w *epilogueWriter) finish() {
	w.line("INLINE void finish(i64 row, i32 column, const Pack<%v, V> (&sums)[%d], const Inputs& inputs, const Constants& constants,", w.sum, w.parts)
	w.line("Wide<%v> (&totals)[V], bool wanted) const {", w.sum)
	for i, o := range w.out {
		w.line("Wide<%v> y%d[V];", o.DType, i)
	}
	w.line("UNROLLED(j, V) {")
	for part := range w.parts {
		w.line("const auto v%d = sums[%[1]d][j];", part)
		w.dtypes = append(w.dtypes, w.sum)
	}
	for i, o := range w.in {
		from, index := "constants", "0"
		if variesByRow(o) {
			from = "inputs"
		}
		if variesByColumn(o) {
			index = "j"
		}
		w.line("const auto v%d = %s.x%d[%s];", len(w.dtypes), from, i, index)
		w.dtypes = append(w.dtypes, o.DType)
	}
	for _, step := range w.body.Steps {
		w.step(len(w.dtypes), step)
		w.dtypes = append(w.dtypes, step.DType)
	}
	for i := range w.out {
		w.line("y%d[j] = v%d;", i, w.body.Results[i])
	}
	if w.totals != nil {
		w.line("if (wanted) totals[j] += v%d;", w.body.Results[len(w.out)])
	}
	w.line("}")
	for i, o := range w.out {
		if result := w.body.Results[i]; result < w.parts {
			w.line("const auto& pack%d = sums[%d];", i, result)
		} else {
			w.line("Pack<%v, V> pack%d; pack%[2]d.fill(y%[2]d);", o.DType, i)
		}
		w.line("store_if(wanted, %s, pack%d);", elementOf(fmt.Sprint("out", i), o), i)
	}
	w.line("}")
}

// addresses ends the struct with its pointers, and defines the macros with which a kernel receives them.
func (w *epilogueWriter) addresses() {
	var parameters, arguments string
	declare := func(name string, d ir.DType) {
		w.line("%v* %s;", d, name)
		parameters += fmt.Sprintf("%v* %s, ", d, name)
		arguments += name + ", "
	}
	for i, o := range w.in {
		declare(fmt.Sprint("in", i), o.DType)
	}
	for i, o := range w.out {
		declare(fmt.Sprint("out", i), o.DType)
	}
	storeTotal := ""
	if w.totals != nil {
		declare("band_totals", w.totals.DType)
		storeTotal = "band_totals[at] = total;"
	}
	w.line("INLINE void store_total(i64 at, Wide<%v> total) const { %s }\n};", w.sum, storeTotal)
	w.line("#define EPILOGUE_PARAMETERS %s\n#define EPILOGUE_ARGUMENTS %s", parameters, arguments)
}
