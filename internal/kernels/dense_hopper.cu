// A product of two matrices with a generated epilogue.
//
// Parameters: those of dense_problem.cu.

KERNEL(THREADS, 1) __cluster_dims__(CLUSTER) dense(i32 m, i32 columns, EPILOGUE_PARAMETERS u32* claimed, u32 retiring, u32 yielding,
                                                   const __grid_constant__ Factors factors) {
  run_matmul(Dense{factors, m, columns}, Epilogue{EPILOGUE_ARGUMENTS}, claimed, {retiring, yielding});
}
