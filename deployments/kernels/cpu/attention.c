// Flash attention over a paged KV cache, read straight from the cells.
//
// Keys are taken a block at a time, with a running softmax, so no memory grows with the context.
// Each block is laid out as panels once for all the queries that read it, and both products are
// tiles. Keyss start at fixed positions, so a token's result is the same to the bit whether it
// comes in a prompt, in a chunk of one or in a decode step.
#include "kernels.h"

#define KEYS 128   // in a block; a multiple of CHUNK
#define QUERIES 96 // in a task
#define HIDDEN -1e30f
#define VECTORS (CHUNK / LANES)

// Queries that read one KV head: in grouped-query attention, several heads of each token.
typedef struct {
    const Attention *layer;
    Format stored, format; // of the cells, and of the panels that tiles read
    const char *keys, *values; // of that head, in cell 0
    int64_t chunks, element_bytes, cell_bytes;
    const int64_t *cells[QUERIES];
    int32_t from[QUERIES], to[QUERIES];   // the positions that each sees, `to` excluded
    int32_t position[QUERIES], head[QUERIES];
    float *query;                         // [chunk of a head][query][STAGED_WORDS]
    float (*sums)[QUERIES][CHUNK];        // by chunk of a head
    floats peak[QUERIES], total[QUERIES]; // of the running softmax
} Queries;

typedef struct {
    int32_t start, count; // of its keys
    ints *keys;           // panels of [word of a head][key]
    floats *values;       // panels of [key, or pair of keys for `dot_pairs`][element of a head]
    const char *next_keys, *next_values; // where the next block is, if its cells are neighbours
} Keys;

// The rows of a block's keys or values, to whole chunks both ways. `spare` holds padded copies.
static void find_rows(const Queries *q, const char *head, const int64_t *cells, int count,
                      const uint8_t **rows, char *spare) {
    int64_t bytes = q->layer->size * q->element_bytes;
    int64_t padded = q->chunks * CHUNK * q->element_bytes;
    for (int i = 0; i < CEIL_DIV(count, CHUNK) * CHUNK; i++) {
        const void *row = head + cells[MIN(i, count - 1)] * q->cell_bytes;
        rows[i] = bytes < padded ? memcpy(memset(spare + i * padded, 0, padded), row, bytes) : row;
    }
}

static void load_keys(const Queries *q, const uint8_t *const *rows, int count, ints *panels) {
    int words = q->chunks * CHUNK * q->element_bytes / 4, widening = q->stored == F16 ? 2 : 1;
    for (int key = 0; key < count; key += LANES) {
        ints *to = panels + key / COLUMNS * words * widening * 2 + key / LANES % 2, four[4];
        for (int at = 0; at < words; at += 4, to += 8 * widening) {
            load_words(rows + key, 4 * at, four);
            if (widening == 1) {
                UNROLLED for (int i = 0; i < 4; i++) to[2 * i] = four[i];
            } else {
                UNROLLED for (int i = 0; i < 8; i++) to[2 * i] = (ints)float16s(four[i / 2], i % 2);
            }
        }
    }
}

// Of 16-bit values, a panel has the even elements and then the odd ones, until `write_out`.
INLINE void load_values(Format stored, const uint8_t *const *rows, int count, int panels, floats *all) {
    int step = stored == BF16_DOT ? 2 : 1;
    for (int key = 0; key < count; key += step)
        for (int panel = 0; panel < panels; panel++) {
            floats *to = all + (panel * KEYS + key / step) * 2;
            const ints *from = (const ints *)rows[key];
            ints first = from[stored == F32 ? 2 * panel : panel];
            if (stored == F32) {
                to[0] = (floats)first, to[1] = (floats)from[2 * panel + 1];
            } else if (stored == F16) {
                to[0] = float16s(first, 0), to[1] = float16s(first, 1);
            } else if (stored == BF16) {
                to[0] = bfloat16s(first, 0), to[1] = bfloat16s(first, 1);
            } else {
                ints second = ((const ints *)rows[key + 1])[panel];
                to[0] = (floats)((first & 0xffff) | second << 16);
                to[1] = (floats)((first >> 16 & 0xffff) | (second & ~0xffff));
            }
        }
}

static void load_block(const Queries *q, const int64_t *cells, Keys *block) {
    const uint8_t *keys[KEYS], *values[KEYS];
    char spare[2][q->layer->size % CHUNK ? KEYS * q->chunks * CHUNK * 4 : 1];
    find_rows(q, q->keys, cells, block->count, keys, spare[0]);
    find_rows(q, q->values, cells, block->count, values, spare[1]);
    int count = CEIL_DIV(block->count, CHUNK) * CHUNK, panels = q->chunks * CHUNK / COLUMNS;
    load_keys(q, keys, count, block->keys);
    if (q->stored == F32) load_values(F32, values, count, panels, block->values);
    if (q->stored == F16) load_values(F16, values, count, panels, block->values);
    if (q->stored == BF16) load_values(BF16, values, count, panels, block->values);
    if (q->stored == BF16_DOT) load_values(BF16_DOT, values, count, panels, block->values);
}

#define SCORES(v) ((floats *)scores[v / VECTORS][r])[v % VECTORS]

// The soft cap and the position bias. Scores are in units of ln 2.
static void adjust_scores(const Queries *q, int first, int rows, const Keys *block, int chunks,
                          float (*scores)[TILE_ROWS][CHUNK]) {
    float cap = q->layer->softcap * LOG2_E;
    PositionBias bias = q->layer->position_bias;
    for (int r = 0; r < rows; r++) {
        for (int v = 0; cap && v < chunks * VECTORS; v++) // tanh(x) = 2 sigmoid(2x) - 1
            SCORES(v) = gated(splat(2 * cap), SCORES(v) * (2 / cap)) - cap;
        if (!bias.reach) continue;
        int64_t distance = MAX(block->start - q->position[first + r], -bias.reach);
        const float *row = bias.by_distance + (2 * q->head[first + r] + 1) * bias.reach;
        const floats *added = (const floats *)(row + MIN(distance, bias.reach - KEYS));
        for (int v = 0; v < chunks * VECTORS; v++) SCORES(v) += added[v] * LOG2_E;
    }
}

// Turns a tile's scores into staged weights, and gives each row's factor for its earlier sums.
// Each loop's rows are independent, so the processor overlaps them.
INLINE void online_softmax(Queries *q, int first, int rows, const Keys *block, int chunks,
                           Format format, float (*scores)[TILE_ROWS][CHUNK], float *kept) {
    floats *peak = q->peak + first, *total = q->total + first;
    for (int r = 0; r < rows; r++) {
        int32_t from = q->from[first + r], to = q->to[first + r];
        if (from > block->start || to < block->start + KEYS)
            for (int v = 0; v < chunks * VECTORS; v++) {
                ints position = (ints){LANE_INDEXES} + block->start + v * LANES;
                SCORES(v) = choose((position >= from) & (position < to), SCORES(v), splat(2 * HIDDEN));
            }
        floats top = peak[r];
        for (int v = 0; v < chunks * VECTORS; v++) top = maximum(SCORES(v), top);
        top = largest(top);
        kept[r] = peak[r][0] - top[0], peak[r] = top;
    }
    for (int r = 0; r < rows; r += LANES) *(floats *)(kept + r) = power_of_two(*(floats *)(kept + r));
    for (int r = 0; r < rows; r++) {
        floats sum = {0}, top = peak[r];
        for (int c = 0; c < chunks; c++) {
            floats weights[VECTORS];
            for (int v = 0; v < VECTORS; v++)
                sum += weights[v] = power_of_two(((floats *)scores[c][r])[v] - top);
            stage_chunk(format, (float *)weights, CHUNK, 1, scores[c][0] + r * STAGED_WORDS(format));
        }
        total[r] = total[r] * kept[r] + sum;
    }
}

static void attend_tile(Queries *q, int first, int rows, const Keys *block, int prefetches) {
    _Alignas(64) float scores[KEYS / CHUNK][TILE_ROWS][CHUNK];
    Format format = q->format;
    int64_t key_chunks = CEIL_DIV(block->count, CHUNK), words = STAGED_WORDS(format);
    Tile tile = {q->query + first * words, q->chunks, QUERIES * words};
    tile.ahead_step = prefetches ? 2 * COLUMNS * q->element_bytes : 0;
    for (int key = 0; key < key_chunks * CHUNK; key += COLUMNS) {
        tile.panel = (const char *)block->keys + key * q->chunks * CHUNK * ELEMENT_BYTES(format);
        tile.ahead = block->next_keys + key * q->chunks * CHUNK * q->element_bytes;
        tile.sums = (void *)&scores[key / CHUNK][0][key % CHUNK];
        multiply_tile(format, rows, &tile);
    }
    if (q->layer->softcap || q->layer->position_bias.reach)
        adjust_scores(q, first, rows, block, key_chunks, scores);
    float kept[CEIL_DIV(TILE_ROWS, LANES) * LANES] = {0};
    online_softmax(q, first, rows, block, key_chunks, format, scores, kept);
    tile.x = scores[0][0], tile.chunks = key_chunks, tile.chunk_stride = TILE_ROWS * CHUNK;
    tile.kept = kept;
    for (int element = 0; element < q->layer->size; element += COLUMNS) {
        tile.panel = block->values + element / LANES * KEYS;
        tile.ahead = block->next_values + element * KEYS * q->element_bytes;
        tile.sums = (void *)&q->sums[element / CHUNK][first][element % CHUNK];
        multiply_tile(format == BF16 ? F32 : format, rows, &tile);
    }
}

static int sees_block(const Queries *q, int r, int32_t start) {
    return q->to[r] > start && q->from[r] < start + KEYS;
}

static int have_same_cells(const Queries *q, int a, int b, int32_t start) {
    if (q->cells[a] == q->cells[b]) return 1;
    return MIN(q->to[a], q->to[b]) >= start + KEYS &&
           !memcmp(q->cells[a] + start, q->cells[b] + start, KEYS * sizeof(int64_t));
}

// Each run of queries that have the same cells in this block loads it once.
static void attend_block(Queries *q, int count, Keys *block) {
    int32_t start = block->start;
    for (int first = 0, end; first < count; first = end) {
        end = first + 1;
        if (!sees_block(q, first, start)) continue;
        int32_t to = q->to[first];
        for (; end < count && sees_block(q, end, start) && have_same_cells(q, first, end, start); end++)
            to = MAX(to, q->to[end]);
        block->count = MIN(KEYS, to - start);
        load_block(q, q->cells[first] + start, block);
        int has_next = q->to[first] > start + KEYS;
        int64_t next = q->cells[first][start + has_next * KEYS] * q->cell_bytes;
        block->next_keys = q->keys + next, block->next_values = q->values + next;
        int height = CEIL_DIV(end - first, CEIL_DIV(end - first, TILE_ROWS));
        for (int r = first; r < end; r += height)
            attend_tile(q, r, MIN(height, end - r), block, has_next && r + height >= end);
    }
}

static void write_out(const Queries *q, int r, float *out) {
    float total = 0;
    for (int lane = 0; lane < LANES; lane++) total += q->total[r][lane];
    for (int64_t element = 0, size = q->layer->size; element < size; element += COLUMNS) {
        const floats *sums = (const floats *)&q->sums[element / CHUNK][r][element % CHUNK];
        ints a = (ints)(sums[0] * (1 / total)), b = (ints)(sums[1] * (1 / total)), both[2] = {a, b};
        if (q->element_bytes == 2) both[0] = interleave(a, b, 0), both[1] = interleave(a, b, 1);
        if (size - element >= COLUMNS) memcpy(out + element, both, sizeof both);
        else memcpy(out + element, both, (size - element) * sizeof(float));
    }
}

// `count` queries from the `first`, counted over each token's heads that read `kv_head`.
static void attend_queries(const Attention *a, const Operands *o, const Token *tokens, int kv_head,
                           int first, int count) {
    int64_t chunks = CEIL_DIV(a->size, CHUNK), element_bytes = ELEMENT_BYTES(o->format);
    _Alignas(64) float query[chunks][QUERIES][STAGED_WORDS(o->format)];
    _Alignas(64) float sums[chunks][QUERIES][CHUNK], *out[QUERIES];
    _Alignas(64) floats keys[chunks * VECTORS * KEYS], values[chunks * VECTORS * KEYS];
    _Alignas(64) Queries q;
    q.layer = a, q.chunks = chunks, q.query = query[0][0], q.sums = sums;
    q.stored = o->format, q.format = o->format == F16 ? F32 : o->format;
    q.element_bytes = element_bytes, q.cell_bytes = o->cell_stride * element_bytes;
    q.keys = (const char *)o->keys + kv_head * o->head_stride * element_bytes;
    q.values = (const char *)o->values + kv_head * o->head_stride * element_bytes;
    int32_t from = INT32_MAX, to = 0, repeats = a->heads / a->kv_heads;
    for (int r = 0; r < count; r++) {
        Token token = tokens[(first + r) / repeats];
        int64_t head = kv_head * repeats + (first + r) % repeats;
        const float *row = o->query + token.row * o->row_stride + head * o->query_head_stride;
        for (int64_t c = 0; c < chunks; c++) {
            stage_chunk(q.format, row + c * CHUNK, a->size - c * CHUNK, a->scale * LOG2_E, query[c][r]);
            memset(sums[c][r], 0, sizeof sums[c][r]);
        }
        out[r] = o->out + (token.row * a->heads + head) * a->size;
        q.cells[r] = o->spans.cells + token.table, q.position[r] = token.position, q.head[r] = head;
        // A sink is a first score that has no value.
        q.peak[r] = splat(a->sinks ? a->sinks[head] * LOG2_E : HIDDEN);
        q.total[r] = (floats){a->sinks != NULL};
        int64_t window = a->window ? MIN(a->window, token.length) : token.length;
        q.from[r] = MAX(0, token.position + 1 - window);
        q.to[r] = MIN(token.length, o->causal ? token.horizon + 1 : token.position + window);
        from = MIN(from, q.from[r]), to = MAX(to, q.to[r]);
    }
    Keys block = {.keys = (ints *)keys, .values = values};
    for (block.start = from / KEYS * KEYS; block.start < to; block.start += KEYS)
        attend_block(&q, count, &block);
    for (int r = 0; r < count; r++) write_out(&q, r, out[r]);
}

void attend(Worker *worker, const Attention *a, const Operands *o) {
    const int64_t *bounds = o->spans.span_bounds, repeats = a->heads / a->kv_heads;
    for (int64_t span = 0; span < o->spans.span_count; span++) {
        int queries = (bounds[span + 1] - bounds[span]) * repeats, parts = CEIL_DIV(queries, QUERIES);
        FOR_TASKS(worker, task, a->kv_heads * parts) {
            int first = (int)task % parts * QUERIES, count = MIN(QUERIES, queries - first);
            attend_queries(a, o, o->spans.tokens + bounds[span], (int)task / parts, first, count);
        }
    }
}

void attention(const Attention *layer, const Operands *operands, int threads) {
    IN_TEAM(threads, attend(worker, layer, operands))
}
