// A product of two matrices with an epilogue, for any GPU, type and size. A thread takes ROWS elements of one column.
//
// Parameters: T; Sum; PARTS; ROWS; PAIRS of factors, whose products are summed.

struct Strides { i64 row, column; };
struct Factors {
  struct {
    const T *a, *b;
    i64 k;
    Strides in_a, in_b;
  } pairs[PAIRS];
};

KERNEL(256) dense(i64 m, i64 columns, EPILOGUE_PARAMETERS Factors factors) {
  await_previous_kernel();
  const i64 i = thread_index<i64>(), column = i % columns, top = i / columns * ROWS;
  if (top >= m) return;
  const Epilogue epilogue{EPILOGUE_ARGUMENTS};
  Wide<T> total[1] = {};
  for (i64 row = top; row < min(top + ROWS, m); row++) {
    Pack<Sum, 1> sums[PARTS];
    UNROLLED(part, PARTS) {
      Wide<T> sum[1] = {};
      for (const auto [a, b, k, in_a, in_b] : factors.pairs) {
        for (i64 j = 0; j < k; j++) sum[0] += widen(a[row * in_a.row + j * in_a.column]) * widen(b[j * in_b.row + (part * columns + column) * in_b.column]);
      }
      sums[part].fill(sum);
    }
    epilogue.finish(row, column, sums, epilogue.fetch(row, column, true), epilogue.fetch_constants(column, true), total, true);
  }
  epilogue.store_total(i, total[0]);
}
