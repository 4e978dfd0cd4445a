// y = x W^T + bias in float32, for weights that packed_linear.py has packed once.
//
// A decode step is bound by reading the weights, which general matrix libraries do poorly for a
// few rows. Here they lie in the order of use, as panels of COLUMNS outputs, and the next panel is
// fetched while this one is multiplied. Integer codes take a byte each, with a scale for each
// output (INT8) or for each GROUP of its inputs (Q8).
#include "kernels.h"
#include "q8.h"

#define BLOCK_BYTES (384 << 10) // of x, which then stays in the L2 cache across panels
#define LEAST_BLOCK_TILES 4     // with fewer, reading the weights again would take longer
// How far ahead to fetch when a panel is read only once. A few rows leave memory idle if it is less.
#define NEAR_BYTES(rows) (2048 * MIN(rows, 4))

const int panel_columns = COLUMNS;
EXPORT_SIZE(Weights);

// The exact form, with erf from Abramowitz and Stegun's 7.1.26, which is within 1.5e-7.
INLINE floats gelu(floats x) {
    floats size = (floats)((ints)x & INT32_MAX), t = 1 / (1 + 0.3275911f * 0.70710678f * size);
    floats series = 1.421413741f + t * (-1.453152027f + t * 1.061405429f);
    series = t * (0.254829592f + t * (-0.284496736f + t * series));
    floats tail = series * power_of_two(maximum(splat(-80), x * x * (-LOG2_E / 2) - 1));
    return maximum(splat(0), x) - size * tail;
}

// x times the sigmoid of `gate`.
INLINE floats gated(floats x, floats gate) {
    return x / (1 + power_of_two(maximum(splat(-80), -maximum(splat(-72), gate * LOG2_E))));
}

INLINE floats finished(Finish finish, floats x, floats y) {
    switch (finish) {
    case ADD: return y + x;
    case SCALE: return y * x;
    case SILU: return gated(x, x);
    case GELU: return gelu(x);
    case GELU_TANH: return gated(x, 1.59576912f * (x + 0.044715f * x * x * x));
    default: return x;
    }
}

static void finish_tile(const Weights *w, int64_t column, float (*sums)[CHUNK], int rows,
                        Finish finish, float *y, int64_t stride) {
    int64_t bytes = MIN(COLUMNS, w->outputs - column) * sizeof(float);
    floats partial[2] = {0}; // stands in for y in the last panel
    for (int r = 0; r < rows; r++, y += stride) {
        floats *out = bytes < sizeof partial ? memcpy(partial, y + column, bytes) : y + column;
        for (int half = 0; half < 2; half++) {
            floats x = ((floats *)sums[r])[half];
            if (w->format == INT8) x *= ((const floats *)(w->scales + column))[half];
            out[half] = finished(finish, x + ((const floats *)(w->bias + column))[half], out[half]);
        }
        if (out == partial) memcpy(y + column, partial, bytes);
    }
}

// Rows are cut into tiles of this many, so that the last one is not much smaller.
static int64_t tile_height(Format format, int64_t rows) {
    return CEIL_DIV(rows, CEIL_DIV(rows, format == Q8 ? Q8_TILE_ROWS : TILE_ROWS));
}

static int reads_floats(const Weights *w) { return w->format != Q8 && w->format != BFLOAT16_DOT; }

// Writes x to its room, a tile after another, unless it is there in the right form already.
static void stage(Worker *worker, const Weights *w, Input *input) {
    const Weights *last = input->staged_for;
    if (last && (last->format == w->format || (reads_floats(last) && reads_floats(w)))) return;
    input->staged_for = w;
    int64_t chunks = CEIL_DIV(w->inputs, CHUNK), height = tile_height(w->format, input->rows);
    int64_t words = STAGED_WORDS(w->format);
    await(worker);
    FOR_SHARED(worker, tile, CEIL_DIV(input->rows, height)) {
        int64_t rows = MIN(height, input->rows - tile * height);
        const float *from = input->x + tile * height * w->inputs;
        float *to = input->room + tile * height * chunks * words;
        if (w->format == Q8) {
            round_groups(from, rows * chunks, (Group *)to);
            continue;
        }
        for (int64_t k = 0; k < w->inputs; k += CHUNK)
            for (int64_t r = 0; r < rows; r++, to += words)
                stage_chunk(w->format, from + r * w->inputs + k, w->inputs - k, 1, to);
    }
    await(worker);
}

// The rows from `start` to `end`, times one panel.
static void block(const Weights *w, int64_t index, const Input *input, int64_t start, int64_t end,
                  int64_t height, Finish finish, float *y, int64_t stride) {
    int64_t chunks = CEIL_DIV(w->inputs, CHUNK), inputs = chunks * CHUNK, column = index * COLUMNS;
    int64_t input_bytes = COLUMNS * (w->format == FLOAT32 ? 4 : w->scales ? 1 : 2);
    const char *panel = (const char *)w->panels + index * inputs * input_bytes;
    int tiles = CEIL_DIV(end - start, height), words = STAGED_WORDS(w->format);
    _Alignas(64) float sums[TILE_ROWS][CHUNK];
    Tile tile = {.chunks = chunks, .panel = panel, .sums = sums};
    tile.ahead = panel + (tiles > 1 ? inputs * input_bytes : NEAR_BYTES(height));
    tile.ahead_step = CEIL_DIV(input_bytes, tiles); // each tile fetches its part
    for (int64_t row = start; row < end; row += height, tile.ahead += tile.ahead_step * inputs) {
        int rows = MIN(height, end - row);
        tile.x = input->room + row * chunks * words, tile.chunk_stride = rows * words;
        for (int i = 0; i < 2 * rows; i++) // rows lie too far apart for the processor to foresee
            __builtin_prefetch(y + (row + i / 2) * stride + column + i % 2 * LANES, 0, 2);
        if (w->format == Q8)
            multiply_q8_tile(rows, &tile, (const floats *)(w->scales + column * chunks));
        else
            multiply_tile(w->format, rows, &tile);
        finish_tile(w, column, sums, rows, finish, y + row * stride, stride);
    }
}

void multiply(Worker *worker, const Weights *w, Input *input, Finish finish, float *y,
              int64_t stride) {
    if (!input->rows) return;
    stage(worker, w, input);
    int64_t height = tile_height(w->format, input->rows), tiles = CEIL_DIV(input->rows, height);
    int64_t tile_bytes = height * CEIL_DIV(w->inputs, CHUNK) * STAGED_WORDS(w->format) * 4;
    int64_t block_tiles = MAX(BLOCK_BYTES / tile_bytes, LEAST_BLOCK_TILES);
    int64_t blocks = CEIL_DIV(tiles, block_tiles), panels = CEIL_DIV(w->outputs, COLUMNS);
    if (tiles >= LEAST_BLOCK_TILES * worker->shares) // then each thread has rows of its own
        blocks = CEIL_DIV(blocks, worker->shares) * worker->shares;
    FOR_SHARED(worker, task, blocks * panels) {
        int64_t first = task / panels * tiles / blocks, last = (task / panels + 1) * tiles / blocks;
        int64_t end = MIN(last * height, input->rows);
        block(w, task % panels, input, first * height, end, height, finish, y, stride);
    }
}

void linear(const Weights *w, const float *x, float *room, float *y, int64_t rows, int threads) {
    Counter counters[1 + threads];
    memset(counters, 0, sizeof counters);
#pragma omp parallel num_threads(threads)
    {
        Worker worker = join(counters, threads);
        multiply(&worker, w, &(Input){x, rows, room}, STORE, y, w->outputs);
    }
}
