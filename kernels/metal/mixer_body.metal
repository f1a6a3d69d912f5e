// The lines before these give each letter its arrays (autotune/families/metal/mixer.py).
threadgroup autotune::Shared shared;
const int simd = int(simdgroup_index_in_threadgroup);
const int lane = int(thread_index_in_simdgroup);
const int index = 32 * simd + lane;
const int sequence = int(threadgroup_position_in_grid.z);
const autotune::Work work = autotune::work_of(
    int(threadgroup_position_in_grid.y), sequence, int(tokens), padded ? int(paddings[sequence]) : 0);

autotune::convolve_all(shared, work, q, k, v, q_convolution, k_convolution, v_convolution, index);
// The last threads have the fewest channels, so they take the decays.
autotune::store_decays(
    shared, work, a, b, float(a_log[work.head]), dt_bias, autotune::THREADS - 1 - index);
threadgroup_barrier(mem_flags::mem_threadgroup);
if (autotune::DELTA) {
  autotune::store_norms(shared, work.tokens, simd, lane);
  threadgroup_barrier(mem_flags::mem_threadgroup);
}
autotune::recur(
    shared, work, state, new_state, autotune::DELTA ? 0.0f : float(skip[work.head]), index);
threadgroup_barrier(mem_flags::mem_threadgroup);
autotune::finish(shared, work, z, norm, out, simd, lane);
