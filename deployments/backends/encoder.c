// A BERT layer in float32, as two calls, on sequences laid end to end with no padding. Called from
// fused_encoder.py. Every tensor is [rows, width].
#include <math.h>
#include <stdlib.h>

#include "kernels.h"

#define QUERIES 4 // attend at a time
#define SPAN 16   // columns of a tile; divides the head size

typedef struct {
    const float *weight, *bias;
} Norm;

typedef struct {
    const Weights *query, *key, *value, *output, *up, *down;
    Norm attention_norm, mlp_norm;
    int64_t head_size;
    float epsilon;
} Layer;

typedef float half_span __attribute__((vector_size(2 * SPAN), aligned(4), may_alias));

// c[r] = a[r] b, where b is [depth, columns] with its rows `stride` apart.
static void product(const float *a[QUERIES], const float *b, float *c[QUERIES], int64_t depth,
                    int64_t columns, int64_t stride) {
    for (int64_t column = 0; column < columns; column += SPAN) {
        half_span sums[QUERIES][2] = {0};
        for (int64_t k = 0; k < depth; k++) {
            const half_span *row = (const half_span *)(b + k * stride + column);
            for (int r = 0; r < QUERIES; r++) {
                sums[r][0] += a[r][k] * row[0];
                sums[r][1] += a[r][k] * row[1];
            }
        }
        for (int r = 0; r < QUERIES; r++) memcpy(c[r] + column, sums[r], sizeof sums[r]);
    }
}

// One head of one sequence. Returns 0, or 1 if memory ran out.
static int attend_head(const float *query, const float *key, const float *value, float *out,
                       int64_t length, int64_t size, int64_t width) {
    int64_t padded = (length + SPAN - 1) / SPAN * SPAN;
    float *keys = calloc((size + QUERIES) * padded, sizeof(float)); // [size, padded], then scores
    if (!keys) return 1;
    for (int64_t i = 0; i < length; i++)
        for (int64_t d = 0; d < size; d++) keys[d * padded + i] = key[i * width + d];
    for (int64_t first = 0; first < length; first += QUERIES) {
        const float *queries[QUERIES];
        float *scores[QUERIES], *outs[QUERIES];
        for (int r = 0; r < QUERIES; r++) {
            int64_t row = first + r < length ? first + r : first; // past the end, repeat one
            queries[r] = query + row * width;
            outs[r] = out + row * width;
            scores[r] = keys + (size + r) * padded;
        }
        product(queries, keys, scores, size, padded, padded);
        for (int r = 0; r < QUERIES; r++) softmax(scores[r], length, 1 / sqrtf(size));
        product((const float **)scores, value, outs, length, size, width);
    }
    free(keys);
    return 0;
}

// Sequence i has the rows from starts[i] to starts[i + 1]. Returns 0, or 1 if memory ran out.
int self_attention(const Layer *layer, const float *x, float *query, float *key, float *value,
                   float *attended, const int64_t *starts, int64_t sequences, int threads) {
    int64_t width = layer->query->outputs, size = layer->head_size, heads = width / size;
    int failed = 0;
#pragma omp parallel num_threads(threads) reduction(| : failed)
    {
        multiply(layer->query, x, query, starts[sequences]);
        multiply(layer->key, x, key, starts[sequences]);
        multiply(layer->value, x, value, starts[sequences]);
#pragma omp barrier
#pragma omp for schedule(dynamic) nowait
        for (int64_t task = 0; task < sequences * heads; task++) {
            const int64_t *start = starts + task / heads;
            int64_t at = start[0] * width + task % heads * size;
            failed |= attend_head(query + at, key + at, value + at, attended + at,
                                  start[1] - start[0], size, width);
        }
    }
    return failed;
}

// x = LayerNorm(x + y)
static void add_and_norm(float *restrict x, const float *restrict y, Norm norm, int64_t width,
                         float epsilon) {
    float mean = 0, squares = 0;
#pragma omp simd reduction(+ : mean)
    for (int64_t i = 0; i < width; i++) mean += x[i] += y[i];
    mean /= width;
#pragma omp simd reduction(+ : squares)
    for (int64_t i = 0; i < width; i++) squares += (x[i] - mean) * (x[i] - mean);
    float scale = 1 / sqrtf(squares / width + epsilon);
    for (int64_t i = 0; i < width; i++) x[i] = (x[i] - mean) * scale * norm.weight[i] + norm.bias[i];
}

// The exact form, with erf from Abramowitz and Stegun's 7.1.26, which is within 1.5e-7.
static inline float gelu(float x) {
    float t = 1 / (1 + 0.3275911f * 0.70710678f * fabsf(x));
    float series = 1.421413741f + t * (-1.453152027f + t * 1.061405429f);
    float tail = t * (0.254829592f + t * (-0.284496736f + t * series)) * exponential(-x * x / 2) / 2;
    return x * (x < 0 ? tail : 1 - tail);
}

// The rest of the layer, in place in x. `spare` is as large as x, and `up` is room for the MLP.
void feed_forward(const Layer *layer, float *x, float *spare, const float *attended, float *up,
                  int64_t rows, int threads) {
    int64_t width = layer->up->inputs, inner = layer->up->outputs;
    float epsilon = layer->epsilon;
#pragma omp parallel num_threads(threads)
    {
        multiply(layer->output, attended, spare, rows);
#pragma omp barrier
#pragma omp for
        for (int64_t r = 0; r < rows; r++)
            add_and_norm(x + r * width, spare + r * width, layer->attention_norm, width, epsilon);
        multiply(layer->up, x, up, rows);
#pragma omp barrier
#pragma omp for
        for (int64_t r = 0; r < rows; r++)
#pragma omp simd
            for (int64_t i = r * inner; i < (r + 1) * inner; i++) up[i] = gelu(up[i]);
        multiply(layer->down, up, spare, rows);
#pragma omp barrier
#pragma omp for nowait
        for (int64_t r = 0; r < rows; r++)
            add_and_norm(x + r * width, spare + r * width, layer->mlp_norm, width, epsilon);
    }
}
