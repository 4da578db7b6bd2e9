// The grouped products of runs.cu for any type and size, with a thread for each element.
//
// Parameters: those of runs.cu. Null scales are left out.

KERNEL(256) grouped(const i32* ends, i64 m, i64 n, i64 k, i64 groups, const i32* indices, u32 table_rows,
                    EPILOGUE_PARAMETERS const T* a, const B* b, const f32* a_scale, const f32* b_scale) {
  await_previous_kernel();
  const i64 i = thread_index<i64>(), column = i % n, row = OUTER ? i / n / groups : i / n;
  if (row >= m) return;
  const u32 picked = GATHERED ? indices[row] : row;
  const Run run = find_run(ends, groups, OUTER ? k : m, [&](Run run) { return OUTER ? run.group == i / n % groups : row < run.end; });
  Pack<Sum, 1> sums[PARTS];
  UNROLLED(part, PARTS) {
    const i64 own = part * n + column;
    Wide<T> sum[1] = {};
    if (OUTER) {
      for (i64 j = run.from; j < run.end; j++) sum[0] += widen(a[j * m + row]) * widen(b[j * n + column]);
    } else if (run.group < groups) {
      for (i64 j = 0; j < k; j++) {
        const i64 at = TRANSPOSED ? (own * groups + run.group) * k + j : (j * groups + run.group) * PARTS * n + own;
        sum[0] += (picked < table_rows ? widen(a[picked * k + j]) : 0) * widen(b[at]);
      }
      if (a_scale) sum[0] *= *a_scale * *b_scale;
    }
    sums[part].fill(sum);
  }
  Epilogue{EPILOGUE_ARGUMENTS}.apply(i / n, column, sums);
}
