// The end of every kernel's body, after `operands` is filled in. MLX adds an attribute to the
// signature wherever its name occurs in the body, comments included, so keep this file bare.
threadgroup float4 staging[autotune::STAGING_BYTES / 16];
autotune::compute_tile(
    operands,
    (threadgroup float*)staging,
    threadgroup_position_in_grid,
    int(simdgroup_index_in_threadgroup % uint(autotune::SIMDGROUPS)),
    int(thread_index_in_simdgroup % 32u));
