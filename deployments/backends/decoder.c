// A Llama-style decoder layer in float32, as two calls around its attention. Called from
// fused_decoder.py. Every tensor is [rows, width], and no row depends on another.
#include <math.h>

#include "kernels.h"

typedef struct {
    const Weights *query, *key, *value, *output, *gate, *up, *down;
    const float *attention_norm, *mlp_norm;
    const float *query_norm, *key_norm; // of each head; may be null
    int64_t head_size;
    float epsilon;
} Layer;

static void rms_norm(const float *x, const float *weight, float *y, int64_t width, float epsilon) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (int64_t i = 0; i < width; i++) squares += x[i] * x[i];
    float scale = 1 / sqrtf(squares / width + epsilon);
    for (int64_t i = 0; i < width; i++) y[i] = weight[i] * (x[i] * scale);
}

static void rotate(const Layer *layer, float *heads, int64_t width, const float *norm,
                   const float *cos, const float *sin) {
    int64_t half = layer->head_size / 2;
    for (float *x = heads; x < heads + width; x += layer->head_size) {
        if (norm) rms_norm(x, norm, x, layer->head_size, layer->epsilon);
#pragma omp simd
        for (int64_t i = 0; i < half; i++) {
            float first = x[i], second = x[half + i];
            x[i] = first * cos[i] - second * sin[i];
            x[half + i] = second * cos[i] + first * sin[i];
        }
    }
}

static void add(float *restrict x, const float *restrict y, int64_t width) {
    for (int64_t i = 0; i < width; i++) x[i] += y[i];
}

// Fills query, key and value. `spare` is as large as x.
void before_attention(const Layer *layer, const float *x, float *spare, const float *cos,
                      const float *sin, float *query, float *key, float *value, int64_t rows,
                      int threads) {
    int64_t width = layer->query->inputs, size = layer->head_size;
    int64_t queries = layer->query->outputs, keys = layer->key->outputs;
#pragma omp parallel num_threads(threads)
    {
#pragma omp for
        for (int64_t r = 0; r < rows; r++)
            rms_norm(x + r * width, layer->attention_norm, spare + r * width, width, layer->epsilon);
        multiply(layer->query, spare, query, rows);
        multiply(layer->key, spare, key, rows);
        multiply(layer->value, spare, value, rows);
#pragma omp barrier
#pragma omp for nowait
        for (int64_t r = 0; r < rows; r++) {
            const float *c = cos + r * size, *s = sin + r * size;
            rotate(layer, query + r * queries, queries, layer->query_norm, c, s);
            rotate(layer, key + r * keys, keys, layer->key_norm, c, s);
        }
    }
}

// Adds the attention's and then the MLP's result to x. `gate` and `up` are room for the MLP.
void after_attention(const Layer *layer, float *x, float *spare, const float *attended, float *gate,
                     float *up, int64_t rows, int threads) {
    int64_t width = layer->gate->inputs, inner = layer->gate->outputs;
#pragma omp parallel num_threads(threads)
    {
        multiply(layer->output, attended, spare, rows);
#pragma omp barrier
#pragma omp for
        for (int64_t r = 0; r < rows; r++) {
            add(x + r * width, spare + r * width, width);
            rms_norm(x + r * width, layer->mlp_norm, spare + r * width, width, layer->epsilon);
        }
        multiply(layer->gate, spare, gate, rows);
        multiply(layer->up, spare, up, rows);
#pragma omp barrier
#pragma omp for
        for (int64_t r = 0; r < rows; r++)
#pragma omp simd
            for (int64_t i = r * inner; i < (r + 1) * inner; i++)
                gate[i] = gate[i] / (1 + exponential(-gate[i])) * up[i];
        multiply(layer->down, gate, spare, rows);
#pragma omp barrier
#pragma omp for nowait
        for (int64_t r = 0; r < rows; r++) add(x + r * width, spare + r * width, width);
    }
}
