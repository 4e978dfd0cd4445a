// Attention in float32, read straight from the cells that hold the keys and values. torch would
// have to copy them out first.
//
// Keys are taken a block at a time, with a running softmax, so no memory grows with the context.

#include "kernels.h"

#define KEYS 48    // in a block; a multiple of TILE_ROWS
#define DIMS 4     // of a value, summed at a time
#define FEW 4      // queries, up to which vectors run along a head and not across queries
#define HIDDEN -1e30f

// The queries that share one head's keys: each token of a span, times each repeat of that head.
typedef struct {
    const Attention *attention;
    const float *keys, *values;
    const int64_t *cells;
    int count;
    const float *query[COLUMNS];
    float *out[COLUMNS];
    int32_t from[COLUMNS], to[COLUMNS]; // the positions that each sees, `to` excluded
} Queries;

// Far below rounding it is 0, which also keeps later products from becoming slow subnormals.
static inline float weight_of(float score, float peak) {
    return score - peak < -50 ? 0 : exponential(score - peak);
}

static void attend_few(const Queries *q) {
    int64_t size = q->attention->size, stride = q->attention->cell_stride, end = q->to[q->count - 1];
    float peak[FEW], total[FEW], weights[FEW][KEYS];
    for (int r = 0; r < q->count; r++) {
        peak[r] = HIDDEN, total[r] = 0;
        memset(q->out[r], 0, size * sizeof(float));
    }
    for (int64_t first = q->from[0]; first < end; first += KEYS) {
        int keys = MIN(KEYS, end - first);
        const int64_t *cells = q->cells + first;
        for (int i = 0; i < keys; i++) {
            const float *key = q->keys + cells[i] * stride;
            const float *next = q->keys + cells[first + i + 6 < end ? i + 6 : i] * stride;
            for (int64_t d = 0; d < size; d += 16) { // cells are scattered, so no hardware guesses
                __builtin_prefetch(next + d);
                __builtin_prefetch(q->values + cells[i] * stride + d, 0, 2);
            }
            for (int r = 0; r < q->count; r++) {
                float dot = 0;
#pragma omp simd reduction(+ : dot)
                for (int64_t d = 0; d < size; d++) dot += q->query[r][d] * key[d];
                int seen = q->from[r] <= first + i && first + i < q->to[r];
                weights[r][i] = seen ? dot * q->attention->scale : 2 * HIDDEN;
            }
        }
        for (int r = 0; r < q->count; r++) {
            float top = peak[r], sum = 0, *restrict out = q->out[r], *weight = weights[r];
#pragma omp simd reduction(max : top)
            for (int i = 0; i < keys; i++) top = MAX(weight[i], top);
#pragma omp simd reduction(+ : sum)
            for (int i = 0; i < keys; i++) sum += weight[i] = weight_of(weight[i], top);
            float kept = weight_of(peak[r], top);
            peak[r] = top, total[r] = total[r] * kept + sum;
            for (int64_t d = 0; d < size; d++) out[d] *= kept;
            for (int i = 0; i < keys; i++) {
                const float *restrict value = q->values + cells[i] * stride;
#pragma omp simd
                for (int64_t d = 0; d < size; d++) out[d] += weight[i] * value[d];
            }
        }
    }
    for (int r = 0; r < q->count; r++)
        for (int64_t d = 0; d < size; d++) q->out[r][d] *= 1 / total[r];
}

// scores[i] = keys[i] · query, for a whole number of tiles.
static void score(const float **keys, int count, int64_t size, const floats (*query)[2],
                  floats (*scores)[2]) {
    for (int i = 0; i < count; i += TILE_ROWS) {
        floats low[TILE_ROWS] = {0}, high[TILE_ROWS] = {0};
        for (int64_t d = 0; d < size; d++)
            for (int r = 0; r < TILE_ROWS; r++) {
                low[r] += keys[i + r][d] * query[d][0];
                high[r] += keys[i + r][d] * query[d][1];
            }
        for (int r = 0; r < TILE_ROWS; r++) scores[i + r][0] = low[r], scores[i + r][1] = high[r];
    }
}

// sums[d] = kept × sums[d] + Σ values[i][d] × weights[i]. DIMS divides the size.
static void gather(const float **values, int count, int64_t size, const floats (*weights)[2],
                   const floats *kept, floats (*sums)[2]) {
    for (int64_t d = 0; d < size; d += DIMS) {
        floats low[DIMS], high[DIMS];
        for (int r = 0; r < DIMS; r++)
            low[r] = kept[0] * sums[d + r][0], high[r] = kept[1] * sums[d + r][1];
        for (int i = 0; i < count; i++)
            for (int r = 0; r < DIMS; r++) {
                low[r] += values[i][d + r] * weights[i][0];
                high[r] += values[i][d + r] * weights[i][1];
            }
        for (int r = 0; r < DIMS; r++) sums[d + r][0] = low[r], sums[d + r][1] = high[r];
    }
}

// Each query has a lane, so keys and values need no transposing.
static void attend_many(const Queries *q) {
    int64_t size = q->attention->size, stride = q->attention->cell_stride, end = q->to[q->count - 1];
    _Alignas(64) float query[size][COLUMNS], sums[size][COLUMNS], weights[KEYS][COLUMNS];
    _Alignas(64) float peak[COLUMNS], total[COLUMNS], top[COLUMNS], kept[COLUMNS];
    memset(query, 0, sizeof query);
    memset(sums, 0, sizeof sums);
    for (int r = 0; r < q->count; r++)
        for (int64_t d = 0; d < size; d++) query[d][r] = q->query[r][d] * q->attention->scale;
#define EACH_LANE _Pragma("omp simd") for (int r = 0; r < COLUMNS; r++)
    EACH_LANE peak[r] = top[r] = HIDDEN, total[r] = 0;
    for (int32_t first = q->from[0]; first < end; first += KEYS) {
        int count = MIN(KEYS, end - first);
        const float *keys[KEYS], *values[KEYS];
        for (int i = 0; i < KEYS; i++) {
            int64_t cell = q->cells[first + MIN(i, count - 1)] * stride;
            keys[i] = q->keys + cell, values[i] = q->values + cell;
        }
        score(keys, count, size, (const void *)query, (void *)weights);
        for (int i = 0; i < count; i++) EACH_LANE {
            int seen = (q->from[r] <= first + i) & (first + i < q->to[r]);
            weights[i][r] = seen ? weights[i][r] : 2 * HIDDEN;
            top[r] = MAX(weights[i][r], top[r]);
        }
        EACH_LANE total[r] *= kept[r] = weight_of(peak[r], top[r]), peak[r] = top[r];
        for (int i = 0; i < count; i++)
            EACH_LANE total[r] += weights[i][r] = weight_of(weights[i][r], top[r]);
        gather(values, count, size, (const void *)weights, (const void *)kept, (void *)sums);
    }
    for (int r = 0; r < q->count; r++)
        for (int64_t d = 0; d < size; d++) q->out[r][d] = sums[d][r] * (1 / total[r]);
}

void attend(Worker *worker, const Attention *a) {
    int64_t repeats = a->heads / a->kv_heads, most = a->size % DIMS ? FEW : COLUMNS;
    FOR_SHARED(worker, task, a->count * a->kv_heads) {
        Span span = a->spans[a->count - 1 - task / a->kv_heads]; // a prompt's longest come first
        int64_t kv_head = task % a->kv_heads, offset = kv_head * a->size;
        for (int64_t first = 0; first < span.tokens * repeats; first += most) {
            Queries q = {a, a->keys + offset, a->values + offset, a->cells + span.table};
            q.count = MIN(most, span.tokens * repeats - first);
            for (int r = 0; r < q.count; r++) {
                int64_t token = (first + r) / repeats, row = span.row + token;
                int64_t head = kv_head * repeats + (first + r) % repeats;
                q.query[r] = a->query + row * a->row_stride + head * a->size;
                q.out[r] = a->out + (row * a->heads + head) * a->size;
                q.to[r] = span.length ? span.length : span.position + token + 1;
                q.from[r] = a->window ? MAX(0, q.to[r] - a->window) : 0;
            }
            (q.count <= FEW ? attend_few : attend_many)(&q);
        }
    }
}

void attention(const Attention *a, int threads) {
    Team team = {0};
#pragma omp parallel num_threads(threads)
    attend(&(Worker){&team}, a);
}
