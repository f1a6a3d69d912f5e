threadgroup float shares[autotune::VALUES][autotune::SIMDGROUPS];
float values[autotune::VALUES][autotune::EACH];
const int first_column = int(threadgroup_position_in_grid.z) * autotune::THREADS * autotune::EACH;
const autotune::Place place = {
    long(threadgroup_position_in_grid.y), first_column + int(thread_index_in_threadgroup)};
