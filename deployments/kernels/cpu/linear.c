// y = x W^T + bias in float32, for weights in any format.
//
// A decode step is bound by reading the weights, which general matrix libraries do poorly for a
// few rows. Here a task is one panel of COLUMNS outputs, and the next panel is fetched while this
// one is multiplied. Float weights are packed as panels once, or transposed a slab at a time from
// the rows of a mapped file. Quantised ones go to integer.c.
#include "kernels.h"

#define BLOCK_BYTES (256 << 10) // of x, which then stays in the L2 cache across panels
#define MOST_BLOCK_ROWS 192
#define LEAST_BLOCK_ROWS 24 // with fewer, reading the weights again would take longer
#define INTEGER_TILE_ROWS 64
#define SLAB (4096 / COLUMNS) // inputs: as float32, their weights take half of an L1 cache
#define WIDENING_TILES 3      // from here on, widening a slab once beats each tile's doing it
// How far ahead to fetch when a panel is read only once. A few rows leave memory idle if it is less.
#define NEAR_BYTES(rows) (2048 * MIN(rows, 4))

int panel_columns = COLUMNS;

// The exact form, with erf from Abramowitz and Stegun's 7.1.26, which is within 1.5e-7.
INLINE floats gelu(floats x) {
    floats size = (floats)((ints)x & INT32_MAX), t = 1 / (1 + 0.3275911f * 0.70710678f * size);
    floats series = 1.421413741f + t * (-1.453152027f + t * 1.061405429f);
    series = t * (0.254829592f + t * (-0.284496736f + t * series));
    floats tail = series * power_of_two(maximum(splat(-80), x * x * (-LOG2_E / 2) - 1));
    return maximum(splat(0), x) - size * tail;
}

INLINE floats finished(Finish finish, floats x, floats y) {
    switch (finish) {
    case ADD: return y + x;
    case SCALE: return y * x;
    case CLAMPED_SCALE: return y * (maximum(splat(-7), minimum(splat(7), x)) + 1);
    case SILU: return gated(x, x);
    case GELU: return gelu(x);
    case GELU_TANH: return gated(x, 1.59576912f * (x + 0.044715f * x * x * x));
    case CLAMPED_SILU: return x = minimum(splat(7), x), gated(x, 1.702f * x);
    default: return x;
    }
}

INLINE void finish_with(const Weights *w, int64_t column, float (*sums)[CHUNK], int rows,
                        Finish finish, float *y, int64_t stride) {
    floats scales[2], bias[2];
    int64_t left = w->outputs - column;
    UNROLLED for (int half = 0; half < 2; half++) {
        scales[half] = w->scales ? ((const floats *)(w->scales + column))[half] : splat(1);
        bias[half] = w->bias ? ((const floats *)(w->bias + column))[half] : splat(0);
    }
    _Alignas(64) float partial[COLUMNS] = {0}; // stands in for y in the last panel
    y += column;
    for (int r = 0; r < rows; r++, y += stride) {
        floats *out = left < COLUMNS ? memcpy(partial, y, left * sizeof(float)) : y;
        UNROLLED for (int half = 0; half < 2; half++) {
            floats x = fused(((floats *)sums[r])[half], scales[half], bias[half]);
            out[half] = finished(finish, x, out[half]);
        }
        if (left < COLUMNS) memcpy(y, partial, left * sizeof(float));
        UNROLLED for (int at = 0; at < COLUMNS; at += LINE_BYTES / sizeof(float))
            __builtin_prefetch(y + COLUMNS + at, 0, 2); // rows lie too far apart to be foreseen
    }
}

#define FINISH(name) case name: return finish_with(w, column, sums, rows, name, y, stride);

static void finish_rows(const Weights *w, int64_t column, float (*sums)[CHUNK], int rows,
                        Finish finish, float *y, int64_t stride) {
    switch (finish) {
        FINISH(STORE) FINISH(ADD) FINISH(SCALE) FINISH(CLAMPED_SCALE)
        FINISH(SILU) FINISH(GELU) FINISH(GELU_TANH) FINISH(CLAMPED_SILU)
    }
}

// Rows are cut into tiles of this many, so that the last one is not much smaller.
static int64_t tile_height(const Weights *w, int64_t rows) {
    int64_t most = TILE_ROWS, row_bytes = w->inputs / CHUNK * sizeof(Rounded);
    if (IS_INTEGER(w->format))
        most = MIN(INTEGER_TILE_ROWS, MAX(LEAST_BLOCK_ROWS, BLOCK_BYTES / row_bytes));
    return CEIL_DIV(rows, CEIL_DIV(rows, most));
}

int is_staged(const Weights *w, const Input *input) {
    const Weights *last = input->staged_for;
    return last && STAGED_WORDS(last->format) == STAGED_WORDS(w->format) &&
           IS_K_QUANT(last->format) == IS_K_QUANT(w->format) && last->order == w->order &&
           (last->format == INT16) == (w->format == INT16);
}

// An INT16 input's scales follow its rows, which take only half of the room.
static float *row_scales(const Weights *w, const Input *input) {
    return input->room + input->rows * CEIL_DIV(w->inputs, CHUNK) * STAGED_WORDS(INT16);
}

// Rounds a row to a length of at most INT16_LENGTH, in chunks `stride` apart. Returns its scale.
// The weights' rows are as short, so by Cauchy and Schwarz their product fits 32 bits.
static float round_row(const float *x, int64_t count, float *to, int64_t stride) {
    floats peak = {0}, squares = {0};
    for (int64_t i = 0; i < count; i += LANES) {
        floats own = load_some(x + i, count - i);
        peak = maximum(peak, maximum(own, -own)), squares += own * own;
    }
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += squares[lane];
    float scale = MAX(largest(peak)[0] / INT16_MAX, sqrtf(sum) / INT16_LENGTH); // NaN if x has one
    float inverse = 1 / MAX(scale, 1e-30f);
    for (int64_t k = 0; k < count; k += CHUNK, to += stride) {
        _Alignas(64) float scaled[CHUNK];
        stage_chunk(F32, x + k, count - k, inverse, scaled);
#pragma omp simd
        for (int i = 0; i < CHUNK; i++) ((half_word *)to)[i] = (int32_t)__builtin_rintf(scaled[i]);
    }
    return scale;
}

// Writes x to its room, a tile after another.
void stage(Worker *worker, const Weights *w, Input *input) {
    input->staged_for = w;
    int64_t chunks = CEIL_DIV(w->inputs, CHUNK), height = tile_height(w, input->rows);
    int64_t words = STAGED_WORDS(w->format), together = IS_INTEGER(w->format) ? 4 : height;
    int count = IS_K_QUANT(w->format) ? K_CHUNKS : 1;
    FOR_TASKS(worker, task, CEIL_DIV(input->rows, together))
        for (int64_t r = task * together; r < MIN((task + 1) * together, input->rows); r++) {
            int64_t top = r / height * height, rows = MIN(height, input->rows - top);
            const float *row = input->x + (input->picked ? input->picked[r] : r) * w->inputs;
            float *to = input->room + (top * chunks + r - top) * words, ordered[CHUNK];
            if (w->format == INT16) {
                row_scales(w, input)[r] = round_row(row, w->inputs, to, rows * words);
                continue;
            }
            for (int64_t k = 0; k < w->inputs; k += count * CHUNK, to += count * rows * words) {
                for (int i = 0; w->order && i < CHUNK; i++) ordered[i] = row[w->order[k + i]];
                if (IS_INTEGER(w->format))
                    round_chunks(w->order ? ordered : row + k, count, (Rounded *)to, rows);
                else
                    stage_chunk(w->format, row + k, w->inputs - k, 1, to);
            }
        }
}

// A slab of a panel, from weights that lie in rows.
static void transpose_slab(const Weights *w, int64_t column, int64_t first, int64_t count, ints *to) {
    int64_t start = first * ELEMENT_BYTES(w->format), bytes = count * ELEMENT_BYTES(w->format);
    for (int half = 0; half < 2; half++) {
        const uint8_t *outputs[LANES];
        find_outputs(w, column + half * LANES, outputs);
        for (int64_t at = 0; at < bytes; at += 16) {
            ints words[4];
            load_words(outputs, start + at, words);
            UNROLLED for (int i = 0; i < 4; i++) to[at / 2 + 2 * i + half] = words[i];
        }
    }
}

// `rows` of staged x, in tiles of `height`, times the panel that starts at `column`.
static void multiply_floats(const Weights *w, int64_t column, int has_twin, const Input *input,
                            const float *x, const float *scales, int64_t rows, float (*sums)[CHUNK]) {
    static const float ones[12] = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};
    _Alignas(64) floats transposed[2 * SLAB], widened[2 * SLAB];
    int64_t inputs = CEIL_DIV(w->inputs, CHUNK) * CHUNK, words = STAGED_WORDS(w->format);
    int64_t height = tile_height(w, input->rows);
    int64_t input_bytes = COLUMNS * ELEMENT_BYTES(w->format), tiles = CEIL_DIV(rows, height);
    const char *panel = (const char *)w->data + column / COLUMNS * inputs * input_bytes;
    int widens = tiles >= WIDENING_TILES && w->format != F32 && !IN_PAIRS(w->format);
    widens &= w->format != BF16 || TILE_ROWS < 12; // one shift for so many rows costs less than slabs
    int64_t slab = widens || w->row_bytes ? SLAB : inputs;
    Tile tile = {.ahead_step = CEIL_DIV(2 * input_bytes, tiles)}; // each tile fetches its part
    tile.twin = has_twin * inputs * input_bytes;
    tile.ahead = panel + (tiles > 1 || w->row_bytes ? inputs * input_bytes : NEAR_BYTES(rows));
    // With several tiles, memory has time to spare, in which the adapters' next factors come.
    int fetches = input->adapters && tiles > 1 && rows == input->rows;
    int64_t chunks = inputs / CHUNK * tiles, done = column / COLUMNS * chunks;
    int64_t panels = CEIL_DIV(w->outputs, COLUMNS);
    for (int64_t k = 0; k < inputs; k += slab, tile.kept = ones) {
        int64_t count = MIN(slab, inputs - k);
        tile.panel = panel + k * input_bytes, tile.chunks = count / CHUNK;
        if (w->row_bytes) transpose_slab(w, column, k, count, (ints *)transposed), tile.panel = transposed;
        if (widens) widen_panel(w->format, tile.panel, count, widened), tile.panel = widened;
        if (fetches) tile.later = next_factors(w, input, done + k / CHUNK * tiles, chunks * panels);
        for (int64_t top = 0; top < rows; top += height, tile.ahead += tile.ahead_step * count / 2) {
            int own = MIN(height, rows - top);
            tile.x = x + (top * inputs + k * own) / CHUNK * words, tile.chunk_stride = own * words;
            tile.sums = sums + top, tile.scales = scales + top;
            multiply_tile(widens ? F32 : w->format, own, &tile);
            tile.later.start += tile.later.bytes * tile.chunks;
        }
    }
}

static int is_adapted(const Weights *w, const Input *input) {
    return input->adapters && input->step->updated[w->index];
}

static void add_updates(const Weights *w, const Input *input, int64_t column, int64_t start,
                        int64_t rows, float (*sums)[CHUNK]) {
    const float *from = updates_of(w, input, start);
    int64_t stride = updates_of(w, input, start + 1) - from;
    for (int64_t r = 0; r < rows; r++)
        UNROLLED for (int half = 0; half < 2; half++) {
            floats update = ((const floats *)(from + r * stride + column))[half];
            if (w->scales) update /= ((const floats *)(w->scales + column))[half]; // they come later
            ((floats *)sums[r])[half] += update;
            __builtin_prefetch(from + r * stride + column + COLUMNS + half * LANES);
        }
}

// The rows from `start` to `end`, times one panel, or with `has_twin` two.
static void multiply_panel(const Weights *w, int64_t column, int has_twin, const Input *input,
                           int64_t start, int64_t end, Finish finish, float *y, int64_t stride) {
    _Alignas(64) float sums[MOST_BLOCK_ROWS][CHUNK];
    int64_t rows = end - start;
    const float *x = input->room + start * CEIL_DIV(w->inputs, CHUNK) * STAGED_WORDS(w->format);
    if (IS_INTEGER(w->format))
        for (int at = 0; at < COLUMNS; at += LANES)
            multiply_integers(w, column + at, (const Rounded *)x, rows, sums[0] + at);
    else
        multiply_floats(w, column, has_twin, input, x, row_scales(w, input) + start, rows, sums);
    for (int i = 0; i <= has_twin; i++) {
        if (is_adapted(w, input)) add_updates(w, input, column + i * COLUMNS, start, rows, sums + i * rows);
        finish_rows(w, column + i * COLUMNS, sums + i * rows, rows, finish, y + start * stride, stride);
    }
}

void multiply(Worker *worker, const Weights *w, Input *input, Finish finish, float *y,
              int64_t stride) {
    if (!input->rows) return;
    if (!is_staged(w, input) || is_adapted(w, input)) {
        await(worker);
        if (!is_staged(w, input)) stage(worker, w, input);
        if (is_adapted(w, input)) compute_updates(worker, w, input);
        await(worker);
    }
    int64_t height = tile_height(w, input->rows), tiles = CEIL_DIV(input->rows, height);
    int64_t row_bytes = CEIL_DIV(w->inputs, CHUNK) * STAGED_WORDS(w->format) * 4;
    int64_t most_rows = MIN(MOST_BLOCK_ROWS, MAX(BLOCK_BYTES / row_bytes, LEAST_BLOCK_ROWS));
    int64_t blocks = IS_INTEGER(w->format) ? tiles : CEIL_DIV(tiles, most_rows / height);
    if (input->rows >= 2 * LEAST_BLOCK_ROWS * worker->queues) // then each thread has its own rows
        blocks = MIN(tiles, CEIL_DIV(blocks, worker->queues) * worker->queues);
    int twins = input->rows <= TWIN_ROWS && !IS_INTEGER(w->format) && !w->row_bytes;
    twins &= !IN_PAIRS(w->format);
    int64_t width = COLUMNS << twins, panels = CEIL_DIV(w->outputs, width);
    FOR_TASKS(worker, task, blocks * panels) {
        int64_t first = task / panels * tiles / blocks, last = (task / panels + 1) * tiles / blocks;
        int64_t end = MIN(last * height, input->rows), column = task % panels * width;
        int has_twin = twins && column + COLUMNS < w->outputs;
        multiply_panel(w, column, has_twin, input, first * height, end, finish, y, stride);
    }
}

void linear(const Weights *w, const float *x, float *room, float *y, int64_t rows, Finish finish,
            int threads) {
    IN_TEAM(threads, multiply(worker, w, &(Input){x, rows, room}, finish, y, w->outputs))
}
