threadgroup float shares[autotune::SIMDGROUPS];
autotune::add_normed(
    x,
    weight,
    residual,
    out,
    shares,
    long(threadgroup_position_in_grid.y),
    int(simdgroup_index_in_threadgroup),
    int(thread_index_in_simdgroup));
