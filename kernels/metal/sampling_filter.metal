threadgroup float memory[2 * autotune::WARPS + autotune::SEGMENTS];
const long row = long(threadgroup_position_in_grid.z);
autotune::filter_row(
    logprobs + row * autotune::VOCABULARY,
    summaries + row * 2 * autotune::SEGMENTS,
    out + row * autotune::VOCABULARY,
    memory,
    top_p,
    log_min_p,
    top_k,
    int(threadgroup_position_in_grid.y),
    int(threadgroups_per_grid.y),
    int(simdgroup_index_in_threadgroup),
    int(thread_index_in_simdgroup));
