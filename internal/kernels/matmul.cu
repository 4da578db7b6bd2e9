// The plainest matrix product, a thread to an element, for the odd problems that cuBLASLt refuses.
//
// Parameters: A, B and Out, the types of the factors and of the result. Null scales, bias or addend are left out.

struct Strides { i64 batch, row, column; };
struct Problem {
  i64 count, m, n, k;
  Strides a, b;
};

KERNEL(256) matmul(const A* a, const B* b, const f32* a_scale, const f32* b_scale, const Out* bias, const Out* addend,
                   Out* out, Problem p) {
  await_previous_kernel();
  const i64 i = thread_index<i64>();
  if (i >= p.count) return;
  const i64 column = i % p.n, row = i / p.n % p.m, batch = i / p.n / p.m;
  a += batch * p.a.batch + row * p.a.row;
  b += batch * p.b.batch + column * p.b.column;
  Wide<A> sum = 0;
  for (i64 j = 0; j < p.k; j++) sum += widen(a[j * p.a.column]) * widen(b[j * p.b.row]);
  if (a_scale) sum *= *a_scale * *b_scale;
  if (bias) sum += widen(bias[column]);
  if (addend) sum += widen(addend[i]);
  out[i] = narrow<Out>(sum);
}
