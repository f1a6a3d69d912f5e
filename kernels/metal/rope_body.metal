autotune::rotate(
    {queries, query_norm, rotated_queries},
    {keys, key_norm, rotated_keys},
    offsets,
    freqs,
    tokens,
    length,
    offset_step,
    int(threadgroup_position_in_grid.y) * autotune::SIMDGROUPS + int(simdgroup_index_in_threadgroup),
    int(thread_index_in_simdgroup));
