// Causal attention in float32, read straight from the KV pool's cells, for the few tokens per
// sequence of a decode step. Called from cpu_attention.py. torch would have to copy them out first.

#include <stdlib.h>

#include "kernels.h"

typedef struct {
    int64_t row;      // of `query` and `out`
    int64_t table;    // where its sequence's cells start in `cells`
    int64_t position; // the last of them that it may read
} Token;

// query and out are [rows, heads, size]; keys and values are [cells, kv_heads, size].
// Returns 0, or 1 if memory ran out.
int attend(const Token *tokens, int64_t count, const int64_t *cells, const float *query,
           const float *keys, const float *values, float *out, int64_t heads, int64_t kv_heads,
           int64_t size, int64_t window, float scale, int threads) {
    int64_t repeats = heads / kv_heads;
    int failed = 0;
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (int64_t task = 0; task < count * kv_heads; task++) {
        Token token = tokens[task / kv_heads];
        int64_t kv_head = task % kv_heads, length = token.position + 1;
        if (window && window < length) length = window;
        const int64_t *seen = cells + token.table + token.position + 1 - length;
        int64_t first = (token.row * heads + kv_head * repeats) * size;
        const float *q = query + first;
        float *restrict sums = out + first;
        float *weights = malloc(repeats * length * sizeof(float)); // [repeats, length]
        if (!weights) {
            failed = 1;
            continue;
        }
#define CELL(pool, i) (pool + (seen[i] * kv_heads + kv_head) * size)

        for (int64_t i = 0; i < length; i++) {
            const float *key = CELL(keys, i), *next = CELL(keys, i + 4 < length ? i + 4 : i);
            for (int64_t d = 0; d < size; d += 16) { // cells are scattered, so no hardware guesses
                __builtin_prefetch(next + d);
                __builtin_prefetch(CELL(values, i) + d, 0, 2);
            }
            for (int64_t r = 0; r < repeats; r++) {
                float dot = 0;
#pragma omp simd reduction(+ : dot)
                for (int64_t d = 0; d < size; d++) dot += q[r * size + d] * key[d];
                weights[r * length + i] = dot * scale;
            }
        }
        for (int64_t r = 0; r < repeats; r++) softmax(weights + r * length, length, 1);
        for (int64_t d = 0; d < repeats * size; d++) sums[d] = 0;
        for (int64_t i = 0; i < length; i++) {
            const float *restrict value = CELL(values, i);
            for (int64_t r = 0; r < repeats; r++) {
                float weight = weights[r * length + i];
#pragma omp simd
                for (int64_t d = 0; d < size; d++) sums[r * size + d] += weight * value[d];
            }
        }
        free(weights);
    }
    return failed;
}
