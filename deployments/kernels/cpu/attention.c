// Flash attention over a paged KV cache, read straight from the cells.
//
// Keys are taken a block at a time, with a running softmax, so no memory grows with the context.
// Each block is laid out as panels once for all the queries that read it, and both products are
// tiles. Blocks start at fixed positions, so a token's result is the same to the bit whether it
// comes in a prompt, in a chunk of one or in a decode step.
#include "kernels.h"

#define KEYS 128   // in a block; a multiple of CHUNK
#define QUERIES 96 // in a task
#define HIDDEN -1e30f
#define VECTORS (CHUNK / LANES)

EXPORT_SIZE(Token);
EXPORT_SIZE(Spans);
EXPORT_SIZE(Attention);

// Queries that read one KV head: in grouped-query attention, several heads of each token.
typedef struct {
    const Attention *attention;
    const char *keys, *values; // of that head, in cell 0
    int64_t chunks, element_bytes, cell_bytes;
    const int64_t *cells[QUERIES];
    int32_t from[QUERIES], to[QUERIES]; // the positions that each sees, `to` excluded
    float *query;                         // [chunk of a head][query][STAGED_WORDS]
    float (*sums)[QUERIES][CHUNK];        // by chunk of a head
    floats peak[QUERIES], total[QUERIES]; // of the running softmax
} Queries;

typedef struct {
    int32_t start, count; // of its keys
    ints *keys;           // panels of [word of a head][key]
    floats *values;       // panels of [key, or pair of keys for `dot_pairs`][element of a head]
    const char *next_keys, *next_values; // where the next block is, if its cells are neighbours
} Block;

// The rows of a block's keys or values, to whole chunks both ways. `spare` holds padded copies.
static void find_rows(const Queries *q, const char *head, const int64_t *cells, int count,
                      const ints **rows, char *spare) {
    int64_t bytes = q->attention->size * q->element_bytes;
    int64_t padded = q->chunks * CHUNK * q->element_bytes;
    for (int i = 0; i < CEIL_DIV(count, CHUNK) * CHUNK; i++) {
        const void *row = head + cells[MIN(i, count - 1)] * q->cell_bytes;
        rows[i] = bytes < padded ? memcpy(memset(spare + i * padded, 0, padded), row, bytes) : row;
    }
}

static void load_block(const Queries *q, const int64_t *cells, Block *block) {
    const ints *keys[KEYS], *values[KEYS];
    char spare[2][q->attention->size % CHUNK ? KEYS * q->chunks * CHUNK * 4 : 1];
    find_rows(q, q->keys, cells, block->count, keys, spare[0]);
    find_rows(q, q->values, cells, block->count, values, spare[1]);
    int count = CEIL_DIV(block->count, CHUNK) * CHUNK;
    int words = q->chunks * CHUNK * q->element_bytes / 4, panels = q->chunks * CHUNK / COLUMNS;
    for (int key = 0; key < count; key += LANES)
        for (int at = 0; at < words; at += LANES) {
            ints square[LANES];
            UNROLLED for (int i = 0; i < LANES; i++) square[i] = keys[key + i][at / LANES];
            transpose(square);
            ints *to = block->keys + (key / COLUMNS * words + at) * 2 + key / LANES % 2;
            UNROLLED for (int i = 0; i < LANES; i++) to[2 * i] = square[i];
        }
    // Of bfloat16 values, a panel has the even elements and then the odd ones, until `write_out`.
    Format format = q->attention->format;
    int step = format == BFLOAT16_DOT ? 2 : 1;
    for (int key = 0; key < count; key += step)
        for (int panel = 0; panel < panels; panel++) {
            floats *to = block->values + (panel * KEYS + key / step) * 2;
            const ints *from = values[key];
            if (format == FLOAT32) {
                to[0] = (floats)from[2 * panel], to[1] = (floats)from[2 * panel + 1];
            } else if (format == BFLOAT16) {
                to[0] = low_bfloat16s(from[panel]), to[1] = high_bfloat16s(from[panel]);
            } else {
                ints first = from[panel], second = values[key + 1][panel];
                to[0] = (floats)((first & 0xffff) | second << 16);
                to[1] = (floats)((first >> 16 & 0xffff) | (second & ~0xffff));
            }
        }
}

// Turns a tile's scores into staged weights, and gives each row's factor for its earlier sums.
// Each loop's rows are independent, so the processor overlaps them.
INLINE void soften(Queries *q, int first, int rows, const Block *block, int chunks, Format format,
                   float (*scores)[TILE_ROWS][CHUNK], float *kept) {
#define SCORES(v) ((floats *)scores[v / VECTORS][r])[v % VECTORS]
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

static void attend_tile(Queries *q, int first, int rows, const Block *block, int prefetches) {
    _Alignas(64) float scores[KEYS / CHUNK][TILE_ROWS][CHUNK];
    int64_t key_chunks = CEIL_DIV(block->count, CHUNK), head_bytes = q->chunks * CHUNK * q->element_bytes;
    Format format = q->attention->format;
    int words = STAGED_WORDS(format);
    Tile tile = {q->query + first * words, q->chunks, QUERIES * words};
    tile.ahead_step = prefetches ? COLUMNS * q->element_bytes : 0;
    for (int key = 0; key < key_chunks * CHUNK; key += COLUMNS) {
        tile.panel = (const char *)block->keys + key * head_bytes;
        tile.ahead = block->next_keys + key * head_bytes;
        tile.sums = (void *)&scores[key / CHUNK][0][key % CHUNK];
        multiply_tile(format, rows, &tile);
    }
    float kept[CEIL_DIV(TILE_ROWS, LANES) * LANES] = {0};
    soften(q, first, rows, block, key_chunks, format, scores, kept);
    tile.x = scores[0][0], tile.chunks = key_chunks, tile.chunk_stride = TILE_ROWS * CHUNK;
    tile.kept = kept;
    for (int element = 0; element < q->attention->size; element += COLUMNS) {
        tile.panel = block->values + element / LANES * KEYS;
        tile.ahead = block->next_values + element * KEYS * q->element_bytes;
        tile.sums = (void *)&q->sums[element / CHUNK][first][element % CHUNK];
        multiply_tile(format == BFLOAT16 ? FLOAT32 : format, rows, &tile);
    }
}

static int sees_block(const Queries *q, int r, int32_t start) {
    return q->to[r] > start && q->from[r] < start + KEYS;
}

static int share_block(const Queries *q, int a, int b, int32_t start) {
    if (q->cells[a] == q->cells[b]) return 1;
    return MIN(q->to[a], q->to[b]) >= start + KEYS &&
           !memcmp(q->cells[a] + start, q->cells[b] + start, KEYS * sizeof(int64_t));
}

// Each run of queries that have the same cells in this block loads it once.
static void attend_block(Queries *q, int count, Block *block) {
    int32_t start = block->start;
    for (int first = 0, end; first < count; first = end) {
        end = first + 1;
        if (!sees_block(q, first, start)) continue;
        int32_t to = q->to[first];
        for (; end < count && sees_block(q, end, start) && share_block(q, first, end, start); end++)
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
    for (int64_t element = 0, size = q->attention->size; element < size; element += COLUMNS) {
        const floats *sums = (const floats *)&q->sums[element / CHUNK][r][element % CHUNK];
        ints a = (ints)(sums[0] * (1 / total)), b = (ints)(sums[1] * (1 / total)), both[2] = {a, b};
        if (q->element_bytes == 2) both[0] = interleave(a, b, 0), both[1] = interleave(a, b, 1);
        if (size - element >= COLUMNS) memcpy(out + element, both, sizeof both);
        else memcpy(out + element, both, (size - element) * sizeof(float));
    }
}

// `count` queries from the `first`, counted over each token's heads that read `kv_head`.
static void attend_queries(const Attention *a, const Token *tokens, int kv_head, int first, int count) {
    int64_t chunks = CEIL_DIV(a->size, CHUNK), element_bytes = a->format == FLOAT32 ? 4 : 2;
    _Alignas(64) float query[chunks][QUERIES][STAGED_WORDS(a->format)];
    _Alignas(64) float sums[chunks][QUERIES][CHUNK], *out[QUERIES];
    _Alignas(64) floats keys[chunks * VECTORS * KEYS], values[chunks * VECTORS * KEYS];
    _Alignas(64) Queries q;
    q.attention = a, q.chunks = chunks, q.query = query[0][0], q.sums = sums;
    q.element_bytes = element_bytes, q.cell_bytes = a->cell_stride * element_bytes;
    q.keys = (const char *)a->keys + kv_head * a->head_stride * element_bytes;
    q.values = (const char *)a->values + kv_head * a->head_stride * element_bytes;
    int32_t from = INT32_MAX, to = 0, repeats = a->heads / a->kv_heads;
    for (int r = 0; r < count; r++) {
        Token token = tokens[(first + r) / repeats];
        int64_t head = kv_head * repeats + (first + r) % repeats;
        const float *row = a->query + token.row * a->row_stride + head * a->size;
        for (int64_t c = 0; c < chunks; c++) {
            stage_chunk(a->format, row + c * CHUNK, a->size - c * CHUNK, a->scale * LOG2_E, query[c][r]);
            memset(sums[c][r], 0, sizeof sums[c][r]);
        }
        out[r] = a->out + (token.row * a->heads + head) * a->size;
        q.cells[r] = a->spans.cells + token.table, q.peak[r] = splat(HIDDEN), q.total[r] = splat(0);
        q.to[r] = token.end, q.from[r] = a->window ? MAX(0, token.end - a->window) : 0;
        from = MIN(from, q.from[r]), to = MAX(to, q.to[r]);
    }
    Block block = {.keys = (ints *)keys, .values = values};
    for (block.start = from / KEYS * KEYS; block.start < to; block.start += KEYS)
        attend_block(&q, count, &block);
    for (int r = 0; r < count; r++) write_out(&q, r, out[r]);
}

void attend(Worker *worker, const Attention *a) {
    const int64_t *bounds = a->spans.span_bounds, repeats = a->heads / a->kv_heads;
    for (int64_t span = 0; span < a->spans.span_count; span++) {
        int queries = (bounds[span + 1] - bounds[span]) * repeats, parts = CEIL_DIV(queries, QUERIES);
        FOR_SHARED(worker, task, a->kv_heads * parts) {
            int first = (int)task % parts * QUERIES, count = MIN(QUERIES, queries - first);
            attend_queries(a, a->spans.tokens + bounds[span], (int)task / parts, first, count);
        }
    }
}

void attention(const Attention *a, int threads) {
    Counter counters[1 + threads];
    memset(counters, 0, sizeof counters);
#pragma omp parallel num_threads(threads)
    {
        Worker worker = join(counters, threads);
        attend(&worker, a);
    }
}
