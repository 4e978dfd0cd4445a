// y = x W^T + bias in float32, for weights that packed_linear.py has packed once.
//
// A decode step is bound by reading the weights, which general matrix libraries do poorly for a
// few rows. Here they lie in the order of use, as panels of COLUMNS outputs, [panel][input][column],
// and the next panel is fetched while this one is multiplied.
//
// Weights that bfloat16 holds exactly are stored two to a word, and widened as they are used. That
// halves the traffic and changes no bit of the result. Nor does the number of rows. Integer codes
// take a byte each, with a scale for each output (INT8) or for each GROUP of its inputs (Q8).

#include <math.h>

#include "kernels.h"
#include "q8.h"

#define BLOCK_ROWS 96       // of x, which then stay in the L2 cache across panels
#define ROUNDED_GROUPS 8192 // of x, on each thread's stack
#define NEAR_BYTES 2048     // how far ahead to fetch when a panel is read only once
#define WIDENED_INPUTS 4096 // a longer panel would not stay in the L2 cache as floats

typedef int8_t codes __attribute__((vector_size(LANES), aligned(1), may_alias));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

const int panel_columns = COLUMNS;

// The weights of input k for one half of the panel's columns.
INLINE floats widen(Format format, const void *panel, int64_t k, int half) {
    const words *pairs = panel;
    if (format == FLOAT32) return (floats)pairs[2 * k + half];
    if (format == BFLOAT16) return half ? (floats)(pairs[k] & 0xffff0000u) : (floats)(pairs[k] << 16);
    const void *from = (const codes *)panel + 2 * k + half;
#if defined(__AVX512F__) // gcc converts them one by one if left to itself
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from)));
#elif defined(__AVX2__)
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from)));
#else
    return __builtin_convertvector(*(const codes *)from, floats);
#endif
}

// `rows` and `format` are constants after inlining, so the sums live in registers.
INLINE void tile(int rows, Format format, const float *x, const void *panel, int64_t inputs,
                 const char *ahead, int64_t ahead_step, floats out[][2]) {
    floats low[TILE_ROWS], high[TILE_ROWS];
    for (int r = 0; r < rows; r++) low[r] = high[r] = (floats){0};
    for (int64_t k = 0; k < inputs; k++, ahead += ahead_step) {
        __builtin_prefetch(ahead, 0, 2);
        floats first = widen(format, panel, k, 0), second = widen(format, panel, k, 1);
        for (int r = 0; r < rows; r++) {
            low[r] += x[r * inputs + k] * first;
            high[r] += x[r * inputs + k] * second;
        }
    }
    for (int r = 0; r < rows; r++) out[r][0] = low[r], out[r][1] = high[r];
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

// Calls a tile with its first argument as a constant, so that it is compiled once for each.
#define WITH_ROWS(function, rows, ...)            \
    switch (rows) {                               \
    case 1: function(1, __VA_ARGS__); break;      \
    case 2: function(2, __VA_ARGS__); break;      \
    case 3: function(3, __VA_ARGS__); break;      \
    case 4: function(4, __VA_ARGS__); break;      \
    case 5: function(5, __VA_ARGS__); break;      \
    default: function(6, __VA_ARGS__);            \
    }

// Some rows of x, as floats or for Q8 as `rounded`, times one panel.
static void block(const Weights *w, int64_t index, const float *x, const Group *rounded, int rows,
                  Finish finish, float *y, int64_t stride) {
    Format format = w->format;
    int64_t inputs = w->inputs, groups = inputs / GROUP, column = index * COLUMNS;
    int64_t input_bytes = COLUMNS * (format == FLOAT32 ? 4 : format == BFLOAT16 ? 2 : 1);
    const void *panel = (const char *)w->panels + index * inputs * input_bytes;
    int tiles = (rows + TILE_ROWS - 1) / TILE_ROWS, columns = MIN(COLUMNS, w->outputs - column);
    const char *ahead = (const char *)panel + (tiles > 1 ? inputs * input_bytes : NEAR_BYTES);
    int64_t step = (input_bytes + tiles - 1) / tiles; // each tile fetches its part

    int widens = format == INT8 && inputs <= WIDENED_INPUTS && tiles > 2; // once, not in each tile
    _Alignas(64) floats widened[widens ? 2 * inputs : 1];
    if (widens) {
        for (int64_t i = 0; i < 2 * inputs; i++) widened[i] = widen(INT8, panel, i / 2, i % 2);
        panel = widened, format = FLOAT32;
    }
    for (int done = 0, count; tiles; tiles--, done += count, ahead += step * inputs) {
        count = (rows - done + tiles - 1) / tiles;
        const float *from = x + done * inputs;
        floats out[TILE_ROWS][2];
        if (format == FLOAT32) WITH_ROWS(tile, count, FLOAT32, from, panel, inputs, ahead, step, out)
        if (format == BFLOAT16) WITH_ROWS(tile, count, BFLOAT16, from, panel, inputs, ahead, step, out)
        if (format == INT8) WITH_ROWS(tile, count, INT8, from, panel, inputs, ahead, step, out)
        if (format == Q8) {
            const floats *scales = (const floats *)(w->scales + column * groups);
            WITH_ROWS(q8_tile, count, rounded + done * groups, panel, scales, groups, ahead, step, out)
        }
        for (int r = 0; r < count; r++)
            for (int half = 0; half < 2; half++) {
                if (w->format == INT8) out[r][half] *= ((const floats *)(w->scales + column))[half];
                out[r][half] += ((const floats *)(w->bias + column))[half];
            }
        finish_tile(finish, (float *)out, count, columns, y + done * stride + column, stride);
    }
}

void multiply(Worker *worker, const Weights *w, const float *x, int64_t rows, Finish finish,
              float *y, int64_t stride) {
    int64_t groups = w->format == Q8 ? w->inputs / GROUP : 0; // in a row
    int64_t most_rows = groups ? MAX(MIN(ROUNDED_GROUPS / groups, BLOCK_ROWS), 1) : BLOCK_ROWS;
    int64_t panels = (w->outputs + COLUMNS - 1) / COLUMNS, blocks = (rows + most_rows - 1) / most_rows;
    int64_t rounded_start = -1;
    Group rounded[1 + most_rows * groups];
    FOR_SHARED(worker, task, blocks * panels) {
        int64_t start = rows * (task / panels) / blocks, end = rows * (task / panels + 1) / blocks;
        const float *from = x + start * w->inputs;
        if (start != rounded_start) round_groups(from, (end - start) * groups, rounded);
        rounded_start = start;
        block(w, task % panels, from, rounded, end - start, finish, y + start * stride, stride);
    }
}

void linear(const Weights *w, const float *x, float *y, int64_t rows, int threads) {
    Team team = {0};
#pragma omp parallel num_threads(threads)
    multiply(&(Worker){&team}, w, x, rows, STORE, y, w->outputs);
}
