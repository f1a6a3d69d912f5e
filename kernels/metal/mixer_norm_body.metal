autotune::norm_team(
    left,
    out,
    int(threadgroup_position_in_grid.y),
    long(threadgroup_position_in_grid.z),
    32 * int(simdgroup_index_in_threadgroup) + int(thread_index_in_simdgroup));
