// The end of the kernel's body, after the arrays of `inputs` are filled in. MLX adds to the
// signature whatever the body names, comments included, so keep this file bare.
inputs.call.out = out;
inputs.call.rows = q_shape[2];
inputs.call.slots = k0_shape[2];
inputs.call.window = window;
inputs.call.scale = scale;
threadgroup autotune::T staged[autotune::STAGED_ITEMS];
threadgroup float scores[autotune::ROWS * autotune::SCORE_PITCH];
threadgroup float factors[autotune::ROWS];
const autotune::Team team = autotune::find_team(
    inputs.call.rows,
    threadgroup_position_in_grid,
    int(threadgroups_per_grid.z),
    int(simdgroup_index_in_threadgroup % uint(autotune::SIMDGROUPS)),
    int(thread_index_in_simdgroup % 32u));
autotune::compute(inputs, team, staged, scores, factors);
