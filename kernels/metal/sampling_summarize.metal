const long row = long(threadgroup_position_in_grid.z);
autotune::summarize(
    logprobs + row * autotune::VOCABULARY,
    summaries + row * 2 * autotune::SEGMENTS,
    int(threadgroup_position_in_grid.y) * autotune::WARPS + int(simdgroup_index_in_threadgroup),
    int(thread_index_in_simdgroup));
