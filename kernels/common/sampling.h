// Applies top-p, min-p and top-k to rows of log-probabilities, without sorting them.
// cuda/sampling.cu and metal/sampling.metal define the few words in which their languages differ.
//
// Each filter keeps a row's largest values, so together they keep those from one threshold up.
// `summarize` notes the peak and the probability mass of each segment of a row. `filter_row` then
// finds the threshold bit by bit, and reads only the segments whose peak reaches a trial value.
// Every sum has a fixed order, so all the blocks that share a row find the same threshold.
#pragma once

// A thread's place in its block, and two floats of shared memory for each warp.
struct Thread {
  int warp, lane;
  SHARED float* partial;
};

// How many tokens, and their probability as a multiple of the likeliest token's.
struct Tally {
  float count, mass;
};

// A lane's share of a segment. Its elements lie 32 apart, so that a warp's loads coalesce.
struct Segment {
  float at[PER_LANE];
};

// The summaries of the segments that one thread looks after.
struct Summaries {
  float peak[OWNED], mass[OWNED];
};

DEVICE int column_of(int segment, int item, int lane) {
  return (segment * PER_LANE + item) * 32 + lane;
}

// Likely tokens are often neighbours, so neighbouring segments belong to different warps.
DEVICE int owned_segment(int index, int warp, int lane) {
  return (index * 32 + lane) * WARPS + warp;
}

DEVICE Segment read_segment(const GLOBAL Element* row, int segment, int lane) {
  Segment values;
  UNROLLED for (int item = 0; item < PER_LANE; item++) {
    const int column = column_of(segment, item, lane);
    values.at[item] = column < VOCABULARY ? read_element(row + column) : -INFINITY;
  }
  return values;
}

DEVICE float ratio(float value, float top) {
  return two_to_the((value - top) * 1.44269504f);
}

// Keys are ordered as their values are. Elements differ only in a key's first KEY_BITS bits.
DEVICE unsigned key_of(float value) {
  const unsigned bits = bits_of(value);
  return bits >> 31 ? ~bits : bits | 0x80000000u;
}

DEVICE float value_of(unsigned key) {
  return float_of((key >> 31 ? key & 0x7fffffffu : ~key) & (~0u << (32 - KEY_BITS)));
}

DEVICE void summarize(const GLOBAL Element* row, GLOBAL float* summaries, int segment, int lane) {
  if (segment >= SEGMENTS) return;
  const Segment values = read_segment(row, segment, lane);
  // A finite peak gives a wholly masked segment a mass of zero, and not NaN.
  float peak = -FLT_MAX, mass = 0.0f;
  UNROLLED for (int item = 0; item < PER_LANE; item++) peak = larger(peak, values.at[item]);
  peak = warp_max(peak);
  UNROLLED for (int item = 0; item < PER_LANE; item++) mass += ratio(values.at[item], peak);
  mass = warp_sum(mass);
  if (lane == 0) {
    summaries[2 * segment] = peak;
    summaries[2 * segment + 1] = mass;
  }
}

// Each warp gives a pair of numbers, and lane i of every warp gets warp i's, or else `absent`.
DEVICE Tally exchange(Thread self, Tally given, float absent) {
  sync_block();
  if (self.lane == 0) {
    self.partial[self.warp] = given.count;
    self.partial[WARPS + self.warp] = given.mass;
  }
  sync_block();
  if (self.lane >= WARPS) return Tally{absent, absent};
  return Tally{self.partial[self.lane], self.partial[WARPS + self.lane]};
}

DEVICE Tally block_sum(Thread self, Tally own) {
  const Tally each = exchange(self, Tally{warp_sum(own.count), warp_sum(own.mass)}, 0.0f);
  return Tally{warp_sum(each.count), warp_sum(each.mass)};
}

DEVICE float block_max(Thread self, float own) {
  return warp_max(exchange(self, Tally{0.0f, warp_max(own)}, -FLT_MAX).mass);
}

// A lower bound on `tally_from`, from the summaries alone. It spares reading most of a row for a
// trial value that is far too low.
DEVICE Tally bound_from(Thread self, Summaries owned, float least, float top) {
  const float most_below = float(32 * PER_LANE - 1) * ratio(least, top);
  Tally own = {0.0f, 0.0f};
  UNROLLED for (int i = 0; i < OWNED; i++) {
    if (owned.peak[i] >= least) {
      own.count += 1.0f;
      own.mass += larger(ratio(owned.peak[i], top), owned.mass[i] - most_below);
    }
  }
  return block_sum(self, own);
}

// Tallies the row's values from `least` up.
DEVICE Tally tally_from(Thread self, const GLOBAL Element* row, Summaries owned, float least,
                        float top) {
  Tally own = {0.0f, 0.0f};
  UNROLLED for (int i = 0; i < OWNED; i++) {
    for (unsigned left = lanes_where(owned.peak[i] >= least); left; left &= left - 1) {
      const int segment = owned_segment(i, self.warp, first_lane(left));
      const Segment values = read_segment(row, segment, self.lane);
      float mass = 0.0f;
      UNROLLED for (int item = 0; item < PER_LANE; item++) {
        const bool counted = values.at[item] >= least;
        own.count += counted ? 1.0f : 0.0f;
        mass += counted ? ratio(values.at[item], top) : 0.0f;
      }
      own.mass += mass;
    }
  }
  return block_sum(self, own);
}

// The least value that is kept, and how many tokens of that value may be.
struct Cut {
  float threshold, room;
};

// Finds the largest threshold that keeps `enough` tokens or mass, or else `lowest`.
DEVICE Cut find_cut(Thread self, const GLOBAL Element* row, Summaries owned, Tally enough,
                    float lowest, float top) {
  unsigned found = 0;
  // The tokens from the least value that was too high, and from one that was not. If only one
  // token lies between them, the remaining bits change nothing.
  float above = 0.0f, reached = FLT_MAX;
  for (int bit = 31; bit >= 32 - KEY_BITS && reached != above + 1.0f; bit--) {
    const unsigned trial = found | 1u << bit;
    if (trial > key_of(top)) continue;
    if (trial > key_of(lowest)) {
      Tally tally = bound_from(self, owned, value_of(trial), top);
      if (!(tally.count >= enough.count || tally.mass >= enough.mass)) {
        tally = tally_from(self, row, owned, value_of(trial), top);
        if (!(tally.count >= enough.count || tally.mass >= enough.mass)) {
          above = tally.count;
          continue;
        }
        reached = tally.count;
      }
    }
    found = trial;
  }
  return Cut{value_of(found), enough.count - above};
}

// Notes in `ties` how many of each segment's values equal the threshold.
DEVICE void count_ties(Thread self, const GLOBAL Element* row, Summaries owned, float threshold,
                       bool needed, SHARED float* ties) {
  UNROLLED for (int i = 0; i < OWNED; i++) {
    float own = 0.0f;
    for (unsigned left = lanes_where(needed && owned.peak[i] >= threshold); left; left &= left - 1) {
      const int owner = first_lane(left);
      const Segment values = read_segment(row, owned_segment(i, self.warp, owner), self.lane);
      float count = 0.0f;
      UNROLLED for (int item = 0; item < PER_LANE; item++) {
        count += values.at[item] == threshold ? 1.0f : 0.0f;
      }
      count = warp_sum(count);
      own = self.lane == owner ? count : own;
    }
    const int segment = owned_segment(i, self.warp, self.lane);
    if (segment < SEGMENTS) ties[segment] = own;
  }
  sync_block();
}

// Of the tokens at the threshold, the first ones take the room that top-k leaves.
DEVICE void write_segment(const GLOBAL Element* row, GLOBAL Element* out, int segment, int lane,
                          Cut cut, SHARED float* ties) {
  const Segment values = read_segment(row, segment, lane);
  const bool ranked = ties[segment] > 0.0f;
  float earlier = 0.0f;
  if (ranked) {
    for (int other = lane; other < segment; other += 32) earlier += ties[other];
    earlier = warp_sum(earlier);
  }
  UNROLLED for (int item = 0; item < PER_LANE; item++) {
    const float value = values.at[item];
    bool dropped = value < cut.threshold;
    if (ranked) {
      const unsigned tied = lanes_where(value == cut.threshold);
      const float rank = earlier + float(count_lanes(tied & ((1u << lane) - 1)));
      dropped = dropped || (value == cut.threshold && rank >= cut.room);
      earlier += float(count_lanes(tied));
    }
    const int column = column_of(segment, item, lane);
    if (column < VOCABULARY) out[column] = to_element(dropped ? -INFINITY : value);
  }
}

// Each of a row's `blocks` finds the cut for itself, and writes its own share of the segments.
// `memory` holds 2 * WARPS + SEGMENTS floats.
DEVICE void filter_row(const GLOBAL Element* row, const GLOBAL float* summaries,
                       GLOBAL Element* out, SHARED float* memory, float top_p, float log_min_p,
                       float top_k, int block, int blocks, int warp, int lane) {
  const Thread self = {warp, lane, memory};
  Summaries owned;
  float top = -FLT_MAX;
  UNROLLED for (int i = 0; i < OWNED; i++) {
    const int segment = owned_segment(i, warp, lane);
    owned.peak[i] = segment < SEGMENTS ? summaries[2 * segment] : -INFINITY;
    owned.mass[i] = segment < SEGMENTS ? summaries[2 * segment + 1] : 0.0f;
    top = larger(top, owned.peak[i]);
  }
  top = block_max(self, top);
  Tally own = {0.0f, 0.0f};
  UNROLLED for (int i = 0; i < OWNED; i++) {
    owned.mass[i] *= ratio(owned.peak[i], top);
    own.mass += owned.mass[i];
  }
  const Tally enough = {top_k, top_p * block_sum(self, own).mass};
  // Stock rounds both the logarithm and the sum to the row's type.
  const float lowest = larger(rounded(top + rounded(log_min_p)), -FLT_MAX);
  const Cut cut = find_cut(self, row, owned, enough, lowest, top);
  SHARED float* const ties = memory + 2 * WARPS;
  count_ties(self, row, owned, cut.threshold, top_k < float(VOCABULARY), ties);
  for (int segment = block * WARPS + warp; segment < SEGMENTS; segment += blocks * WARPS) {
    write_segment(row, out, segment, lane, cut, ties);
  }
}
