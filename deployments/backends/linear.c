// y = x W^T + bias in float32, for weights that were packed once. Compiled for the machine it
// runs on, and called from packing.py.
//
// A decode step is bound by reading the weights, which general matrix libraries do poorly for a
// few rows. Here they lie in the order of use, as panels of COLUMNS outputs, [panel][input][column],
// and the next panel is fetched while this one is multiplied.
//
// Weights that bfloat16 holds exactly are stored "narrow", two to a word, and widened in registers.
// That halves the traffic and changes no bit of the result. Nor does the number of rows. int8
// codes are stored four to a word, for two inputs, and their sums are scaled at the end.

#include "kernels.h"

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#define COLUMNS (2 * LANES)
#define TILE_ROWS 6   // 12 sums, 2 weights and an input fit in 16 registers
#define BLOCK_ROWS 96 // of x, which then stay in the L2 cache across panels
#define INLINE static inline __attribute__((always_inline))

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

const int panel_columns = COLUMNS;

// The weights of input k for one half of the panel's columns.
INLINE floats widen(int bytes, const words *panel, int64_t k, int half) {
    if (bytes == 4) return (floats)panel[2 * k + half];
    if (bytes == 2) return half ? (floats)(panel[k] & 0xffff0000u) : (floats)(panel[k] << 16);
    words pair = panel[k >> 1] << (uint32_t)(k & 1 ? 0 : 16);
    return __builtin_convertvector((ints)(pair << (half ? 0 : 8)) >> 24, floats);
}

// `rows` and `bytes` are constants after inlining, so the sums live in registers.
INLINE void tile(int rows, int bytes, const float *x, const words *panel, int64_t inputs,
                 const char *ahead, int64_t ahead_step, floats out[][2]) {
    floats low[TILE_ROWS], high[TILE_ROWS];
    for (int r = 0; r < rows; r++) low[r] = high[r] = (floats){0};
    for (int64_t k = 0; k < inputs; k++, ahead += ahead_step) {
        __builtin_prefetch(ahead, 0, 2);
        floats first = widen(bytes, panel, k, 0), second = widen(bytes, panel, k, 1);
        for (int r = 0; r < rows; r++) {
            low[r] += x[r * inputs + k] * first;
            high[r] += x[r * inputs + k] * second;
        }
    }
    for (int r = 0; r < rows; r++) {
        out[r][0] = low[r];
        out[r][1] = high[r];
    }
}

INLINE void block(int bytes, const Weights *w, int64_t index, const float *x, float *y, int rows) {
    int64_t inputs = w->inputs, column = index * COLUMNS, vectors = inputs * bytes / 2;
    const words *panel = (const words *)w->panels + index * vectors;
    const char *ahead = (const char *)(panel + vectors);
    int tiles = (rows + TILE_ROWS - 1) / TILE_ROWS;
    int64_t step = (COLUMNS * bytes + tiles - 1) / tiles; // each tile fetches its part

    for (; tiles; tiles--, ahead += step * inputs) {
        int count = (rows + tiles - 1) / tiles;
        floats out[TILE_ROWS][2];
#define CASE(n) \
    case n: tile(n, bytes, x, panel, inputs, ahead, step, out); break;
        switch (count) { CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) }
        for (int r = 0; r < count; r++, x += inputs, y += w->outputs) {
            for (int half = 0; half < 2; half++) {
                if (bytes == 1) out[r][half] *= ((const floats *)(w->scales + column))[half];
                out[r][half] += ((const floats *)(w->bias + column))[half];
            }
            if (column + COLUMNS <= w->outputs)
                memcpy(y + column, out[r], sizeof out[r]);
            else
                memcpy(y + column, out[r], (w->outputs - column) * sizeof(float));
        }
        rows -= count;
    }
}

void multiply(const Weights *w, const float *x, float *y, int64_t rows) {
    int64_t panels = (w->outputs + COLUMNS - 1) / COLUMNS;
    int64_t blocks = (rows + BLOCK_ROWS - 1) / BLOCK_ROWS;
    // Guided: long runs keep the reads sequential, and a thread that loses its core is covered for.
#pragma omp for schedule(guided, 2) nowait
    for (int64_t task = 0; task < blocks * panels; task++) {
        int64_t start = rows * (task / panels) / blocks, end = rows * (task / panels + 1) / blocks;
        const float *in = x + start * w->inputs;
        float *out = y + start * w->outputs;
        switch (w->weight_bytes) {
        case 1: block(1, w, task % panels, in, out, end - start); break;
        case 2: block(2, w, task % panels, in, out, end - start); break;
        default: block(4, w, task % panels, in, out, end - start);
        }
    }
}

void linear(const Weights *w, const float *x, float *y, int64_t rows, int threads) {
#pragma omp parallel num_threads(threads)
    multiply(w, x, y, rows);
}
