// y = x W^T + bias in float32, for weights that packing.py has packed once.
//
// A decode step is bound by reading the weights, which general matrix libraries do poorly for a
// few rows. Here they lie in the order of use, as panels of COLUMNS outputs, [panel][input][column],
// and the next panel is fetched while this one is multiplied.
//
// Weights that bfloat16 holds exactly are stored "narrow", two to a word, and widened in registers.
// That halves the traffic and changes no bit of the result. Nor does the number of rows. int8
// codes are stored four to a word, for two inputs, and their sums are scaled at the end.

#include <math.h>

#include "kernels.h"

#define BLOCK_ROWS 96    // of x, which then stay in the L2 cache across panels
#define NEAR_BYTES 2048 // how far ahead to fetch when a panel is read only once

typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

const int panel_columns = COLUMNS;

// The weights of input k + odd, where k is even, for one half of the panel's columns.
INLINE floats widen(int bytes, const words *panel, int64_t k, int odd, int half) {
    if (bytes == 4) return (floats)panel[2 * (k + odd) + half];
    if (bytes == 2) return half ? (floats)(panel[k + odd] & 0xffff0000u) : (floats)(panel[k + odd] << 16);
    words codes = panel[k >> 1] << (24 - 16 * odd - 8 * half);
    return __builtin_convertvector((ints)codes >> 24, floats);
}

// `rows` and `bytes` are constants after inlining, so the sums live in registers.
INLINE void tile(int rows, int bytes, const float *x, const words *panel, int64_t inputs,
                 const char *ahead, int64_t ahead_step, floats out[][2]) {
    floats low[TILE_ROWS], high[TILE_ROWS];
    for (int r = 0; r < rows; r++) low[r] = high[r] = (floats){0};
#define INPUT(odd)                                                                          \
    {                                                                                       \
        floats first = widen(bytes, panel, k, odd, 0), second = widen(bytes, panel, k, odd, 1); \
        for (int r = 0; r < rows; r++) {                                                    \
            low[r] += x[r * inputs + k + odd] * first;                                      \
            high[r] += x[r * inputs + k + odd] * second;                                    \
        }                                                                                   \
    }
    int64_t k = 0;
    for (; k + 1 < inputs; k += 2, ahead += 2 * ahead_step) {
        __builtin_prefetch(ahead, 0, 2);
        if (bytes * COLUMNS > 32) __builtin_prefetch(ahead + ahead_step, 0, 2);
        INPUT(0) INPUT(1)
    }
    if (k < inputs) INPUT(0)
    for (int r = 0; r < rows; r++) {
        out[r][0] = low[r];
        out[r][1] = high[r];
    }
}

// The exact form, with erf from Abramowitz and Stegun's 7.1.26, which is within 1.5e-7.
static inline float gelu(float x) {
    float t = 1 / (1 + 0.3275911f * 0.70710678f * fabsf(x));
    float series = 1.421413741f + t * (-1.453152027f + t * 1.061405429f);
    float half_square = MIN(x * x / 2, 50); // further out, the tail would be a slow subnormal
    float tail = t * (0.254829592f + t * (-0.284496736f + t * series)) * exponential(-half_square) / 2;
    return x * (x < 0 ? tail : 1 - tail);
}

// x times the sigmoid of `gate`.
static inline float gated(float x, float gate) { return x / (1 + exponential(MIN(-gate, 50))); }

static void finish_tile(Finish finish, float *restrict sums, int rows, int columns,
                        float *restrict y, int64_t stride) {
#define EACH(value) \
    for (int i = 0; i < rows * COLUMNS; i++) { float x = sums[i]; sums[i] = value; }
    if (finish == SILU) EACH(gated(x, x))
    if (finish == GELU) EACH(gelu(x))
    if (finish == GELU_TANH) EACH(gated(x, 1.59576912f * (x + 0.044715f * x * x * x)))
    for (int r = 0; r < rows; r++, sums += COLUMNS, y += stride) {
        if (finish == ADD)
            for (int i = 0; i < columns; i++) y[i] += sums[i];
        else if (finish == SCALE)
            for (int i = 0; i < columns; i++) y[i] *= sums[i];
        else if (columns == COLUMNS)
            memcpy(y, sums, COLUMNS * sizeof(float));
        else
            memcpy(y, sums, columns * sizeof(float));
    }
}

INLINE void block(int bytes, const Weights *w, int64_t index, const float *x, int rows,
                  Finish finish, float *y, int64_t stride) {
    int64_t inputs = w->inputs, column = index * COLUMNS, vectors = inputs * bytes / 2;
    const words *panel = (const words *)w->panels + index * vectors;
    int tiles = (rows + TILE_ROWS - 1) / TILE_ROWS, columns = MIN(COLUMNS, w->outputs - column);
    const char *ahead = tiles > 1 ? (const char *)(panel + vectors) : (const char *)panel + NEAR_BYTES;
    int64_t step = (COLUMNS * bytes + tiles - 1) / tiles; // each tile fetches its part

    for (; tiles; tiles--, ahead += step * inputs) {
        int count = (rows + tiles - 1) / tiles;
        floats out[TILE_ROWS][2];
#define CASE(n) \
    case n: tile(n, bytes, x, panel, inputs, ahead, step, out); break;
        switch (count) { CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) }
        for (int r = 0; r < count; r++) {
            __builtin_prefetch(y + (count + r) * stride + column, 1);
            for (int half = 0; half < 2; half++) {
                if (bytes == 1) out[r][half] *= ((const floats *)(w->scales + column))[half];
                out[r][half] += ((const floats *)(w->bias + column))[half];
            }
        }
        finish_tile(finish, (float *)out, count, columns, y + column, stride);
        rows -= count, x += count * inputs, y += count * stride;
    }
}

void multiply(Worker *worker, const Weights *w, const float *x, int64_t rows, Finish finish,
              float *y, int64_t stride) {
    int64_t panels = (w->outputs + COLUMNS - 1) / COLUMNS;
    int64_t blocks = (rows + BLOCK_ROWS - 1) / BLOCK_ROWS;
    FOR_SHARED(worker, task, blocks * panels) {
        int64_t start = rows * (task / panels) / blocks, end = rows * (task / panels + 1) / blocks;
        const float *in = x + start * w->inputs;
        float *out = y + start * stride;
        switch (w->weight_bytes) {
        case 1: block(1, w, task % panels, in, end - start, finish, out, stride); break;
        case 2: block(2, w, task % panels, in, end - start, finish, out, stride); break;
        default: block(4, w, task % panels, in, end - start, finish, out, stride);
        }
    }
}

void linear(const Weights *w, const float *x, float *y, int64_t rows, int threads) {
    Team team = {0};
#pragma omp parallel num_threads(threads)
    multiply(&(Worker){&team}, w, x, rows, STORE, y, w->outputs);
}
