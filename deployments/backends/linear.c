// y = x W^T + bias in float32, for weights that were packed once. Compiled for the machine it
// runs on, and called from packing.py.
//
// A decode step is bound by reading the weights, which general matrix libraries do poorly for a
// few rows. Here they lie in the order of use, as panels of COLUMNS outputs, [panel][input][column],
// and the next panel is fetched while this one is multiplied.
//
// Weights that bfloat16 holds exactly are stored "narrow", two to a word, and widened in registers.
// That halves the traffic and changes no bit of the result. Nor does the number of rows.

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
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

const int panel_columns = COLUMNS;

// `rows` and `narrow` are constants after inlining, so the sums live in registers.
INLINE void tile(int rows, int narrow, const float *x, const words *panel, const float *bias,
                 int64_t inputs, const char *ahead, int64_t ahead_step, floats out[][2]) {
    floats low[TILE_ROWS], high[TILE_ROWS];
    for (int r = 0; r < rows; r++) {
        low[r] = *(const floats *)bias;
        high[r] = *(const floats *)(bias + LANES);
    }
    for (int64_t k = 0; k < inputs; k++, ahead += ahead_step) {
        __builtin_prefetch(ahead, 0, 2);
        floats first = narrow ? (floats)(panel[k] << 16) : (floats)panel[2 * k];
        floats second = narrow ? (floats)(panel[k] & 0xffff0000u) : (floats)panel[2 * k + 1];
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

INLINE void block(int narrow, const Weights *w, int64_t index, const float *x, float *y, int rows) {
    int64_t inputs = w->inputs, column = index * COLUMNS, vectors = narrow ? 1 : 2;
    const words *panel = (const words *)w->panels + index * inputs * vectors;
    const char *ahead = (const char *)(panel + inputs * vectors);
    int tiles = (rows + TILE_ROWS - 1) / TILE_ROWS;
    int64_t step = (vectors * sizeof(words) + tiles - 1) / tiles; // each tile fetches its part

    for (; tiles; tiles--, ahead += step * inputs) {
        int count = (rows + tiles - 1) / tiles;
        floats out[TILE_ROWS][2];
#define CASE(n) \
    case n: tile(n, narrow, x, panel, w->bias + column, inputs, ahead, step, out); break;
        switch (count) { CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) }
        for (int r = 0; r < count; r++, x += inputs, y += w->outputs) {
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
        if (w->narrow)
            block(1, w, task % panels, in, out, end - start);
        else
            block(0, w, task % panels, in, out, end - start);
    }
}

void linear(const Weights *w, const float *x, float *y, int64_t rows, int threads) {
#pragma omp parallel num_threads(threads)
    multiply(w, x, y, rows);
}
