// A panel is BK steps of K of one tile's operand. The whole threadgroup carries it through
// registers into threadgroup memory, where it keeps the orientation that it has in device memory.
#pragma once
#include "tile.h"

#define AUTOTUNE_STATIC static constant constexpr const

namespace autotune {

template <typename Run, int LENGTH, int OUTER, bool ALONG_K>
struct Panel {
  AUTOTUNE_STATIC int SPAN = ALONG_K ? BK : OUTER;
  // Padding moves each line to other banks than the line before.
  AUTOTUNE_STATIC int PITCH = SPAN + PAD / int(sizeof(Staged));
  AUTOTUNE_STATIC int SIZE = (ALONG_K ? OUTER : BK) * PITCH;
  AUTOTUNE_STATIC int OUTER_STEP = ALONG_K ? PITCH : 1;
  AUTOTUNE_STATIC int K_STEP = ALONG_K ? 1 : PITCH;
  AUTOTUNE_STATIC int RUNS = OUTER * BK / LENGTH;
  AUTOTUNE_STATIC int TURNS = (RUNS + THREADS - 1) / THREADS;
  static_assert(SPAN % LENGTH == 0 && LENGTH % 4 == 0, "a line is whole runs of whole vectors");

  Run runs[TURNS];
};

typedef Panel<DenseRun<X_RUN>, X_RUN, TILE_ROWS, X_ALONG_K> InputPanel;
typedef Panel<WeightRun<W_RUN>, W_RUN, TILE_COLUMNS, W_ALONG_K> WeightPanel;

template <bool WHOLE, typename Run, int LENGTH, int OUTER, bool ALONG_K, typename Matrix>
METAL_FUNC void load_panel(
    thread Panel<Run, LENGTH, OUTER, ALONG_K>& panel,
    const thread Matrix& matrix,
    int worker,
    int k) {
  using P = Panel<Run, LENGTH, OUTER, ALONG_K>;
  UNROLLED for (int turn = 0; turn < P::TURNS; turn++) {
    const int index = turn * THREADS + worker;
    if ((turn + 1) * THREADS <= P::RUNS || index < P::RUNS) {
      const int line = index / (P::SPAN / LENGTH);
      const int along = index % (P::SPAN / LENGTH) * LENGTH;
      load<WHOLE>(panel.runs[turn], matrix, ALONG_K ? line : along, k + (ALONG_K ? along : line));
    }
  }
}

template <typename Run, int LENGTH, int OUTER, bool ALONG_K>
METAL_FUNC void store_panel(
    const thread Panel<Run, LENGTH, OUTER, ALONG_K>& panel,
    threadgroup Staged* staged,
    int worker) {
  using P = Panel<Run, LENGTH, OUTER, ALONG_K>;
  UNROLLED for (int turn = 0; turn < P::TURNS; turn++) {
    const int index = turn * THREADS + worker;
    if ((turn + 1) * THREADS <= P::RUNS || index < P::RUNS) {
      const int at = index / (P::SPAN / LENGTH) * P::PITCH + index % (P::SPAN / LENGTH) * LENGTH;
      UNROLLED for (int i = 0; i < LENGTH; i += 4) {
        vec<Staged, 4> four;
        UNROLLED for (int j = 0; j < 4; j++) {
          four[j] = element<Staged>(panel.runs[turn], i + j);
        }
        *(threadgroup vec<Staged, 4>*)(staged + at + i) = four;
      }
    }
  }
}

struct WeightPanels {
  WeightPanel parts[PARTS];
};

template <bool WHOLE>
METAL_FUNC void load_panels(
    thread WeightPanels& panels, const thread TileViews& views, int worker, int k) {
  UNROLLED for (int part = 0; part < PARTS; part++) {
    load_panel<WHOLE>(panels.parts[part], views.weights[part], worker, k);
  }
}

METAL_FUNC void store_panels(
    const thread WeightPanels& panels, threadgroup Staged* staged, int worker) {
  UNROLLED for (int part = 0; part < PARTS; part++) {
    store_panel(panels.parts[part], staged + part * WeightPanel::SIZE, worker);
  }
}

// One step of K of all that a tile multiplies. In threadgroup memory x comes first, then each part.
struct Panels {
  InputPanel x;
  WeightPanels weights;
};

constant constexpr int PANELS_SIZE = InputPanel::SIZE + PARTS * WeightPanel::SIZE;

template <bool WHOLE>
METAL_FUNC void load_panels(
    thread Panels& panels, const thread TileViews& views, int worker, int k) {
  load_panel<WHOLE>(panels.x, views.x, worker, k);
  load_panels<WHOLE>(panels.weights, views, worker, k);
}

METAL_FUNC void store_panels(const thread Panels& panels, threadgroup Staged* staged, int worker) {
  store_panel(panels.x, staged, worker);
  store_panels(panels.weights, staged + InputPanel::SIZE, worker);
}

// Where the element at (row, k) of x, or (k, column) of a part, was stored.
METAL_FUNC int input_index(int row, int k) {
  return row * InputPanel::OUTER_STEP + k * InputPanel::K_STEP;
}

METAL_FUNC int weight_index(int part, int k, int column) {
  return InputPanel::SIZE + part * WeightPanel::SIZE + column * WeightPanel::OUTER_STEP +
      k * WeightPanel::K_STEP;
}

} // namespace autotune
