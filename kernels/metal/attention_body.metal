// The end of the kernel's body, after `call` is filled in. MLX adds to the signature whatever the
// body names, comments included, so keep this file bare.
call.out = out;
call.rows = q_shape[2];
call.slots = k0_shape[2];
call.window = window;
call.scale = scale;
threadgroup autotune::T staged[autotune::QUERY_ITEMS];
threadgroup float scores[autotune::ROWS * autotune::SCORE_PITCH];
threadgroup float factors[autotune::ROWS];
autotune::attend(
    call,
    staged,
    scores,
    factors,
    threadgroup_position_in_grid,
    int(threadgroups_per_grid.z),
    int(simdgroup_index_in_threadgroup % uint(autotune::SIMDGROUPS)),
    int(thread_index_in_simdgroup % 32u));
