// All the layers of a transformer in float32, as one call from fused_layers.py. Sequences lie end
// to end with no padding, and every tensor is [rows, width].
#include <math.h>

#include "kernels.h"

typedef struct {
    const float *weight, *bias; // the bias may be null
} Norm;

typedef struct {
    const Weights *projections[3]; // query, key and value, or one that holds all three
    const Weights *output, *gate, *up, *down; // the gate may be null
    Norm attention_norm, mlp_norm;
    Norm query_norm, key_norm; // of each head; may be null
    int64_t window;
} Layer;

typedef struct {
    const Layer *layers;
    int64_t count, heads, kv_heads, size;
    Finish activation;
    float epsilon;
    int centred;    // layer norms, or else RMS norms
    int norm_first; // before each half of a layer, as in GPT-2 and Llama, or after it, as in BERT
} Stack;

typedef struct {
    float *x, *spare, *qkv, *attended, *inner;
    const int64_t *wanted; // rows, ascending. Their results become the first rows of x
    const Span *spans;
    const int64_t *cells;
    int64_t rows, wanted_count, span_count;
    // Each may be null. Without a cache, the cells are rows of this step.
    const float *cos, *sin;
    const int64_t *new_cells;
    float *const *cache; // each layer's keys, then its values
} Step;

static void normalise(const Stack *stack, const float *x, Norm norm, float *y, int64_t width) {
    float mean = 0, squares = 0;
    if (stack->centred) {
#pragma omp simd reduction(+ : mean)
        for (int64_t i = 0; i < width; i++) mean += x[i];
        mean /= width;
    }
#pragma omp simd reduction(+ : squares)
    for (int64_t i = 0; i < width; i++) squares += (x[i] - mean) * (x[i] - mean);
    float scale = 1 / sqrtf(squares / width + stack->epsilon);
    for (int64_t i = 0; i < width; i++) y[i] = (x[i] - mean) * scale * norm.weight[i];
    if (norm.bias)
        for (int64_t i = 0; i < width; i++) y[i] += norm.bias[i];
}

static void rotate(float *x, int64_t half, const float *cos, const float *sin) {
#pragma omp simd
    for (int64_t i = 0; i < half; i++) {
        float first = x[i], second = x[half + i];
        x[i] = first * cos[i] - second * sin[i];
        x[half + i] = second * cos[i] + first * sin[i];
    }
}

static float *normalise_rows(Worker *worker, const Stack *stack, const float *x, Norm norm,
                             float *y, int64_t rows) {
    int64_t width = stack->layers->output->outputs;
    FOR_SHARED(worker, r, rows) normalise(stack, x + r * width, norm, y + r * width, width);
    await(worker);
    return y;
}

static void project(Worker *worker, const Weights *w, const float *x, int64_t rows, Finish finish,
                    float *y) {
    multiply(worker, w, x, rows, finish, y, w->outputs);
    await(worker);
}

// From the rows of x to those of `attended`.
static void self_attention(Worker *worker, const Stack *stack, int64_t index, const Step *step,
                           const float *x) {
    const Layer *layer = stack->layers + index;
    int64_t size = stack->size, queries = stack->heads * size, keys = stack->kv_heads * size;
    int64_t stride = queries + 2 * keys;
    for (int64_t i = 0, column = 0; column < stride; column += layer->projections[i++]->outputs)
        multiply(worker, layer->projections[i], x, step->rows, STORE, step->qkv + column, stride);
    await(worker);

    Attention attention = {
        step->spans, step->cells, step->span_count, stack->heads, stack->kv_heads, size,
        step->qkv, step->qkv + queries, step->qkv + queries + keys, stride, stride,
        step->attended, layer->window, 1 / sqrtf(size),
    };
    if (step->cache) {
        float *cached_keys = step->cache[2 * index], *cached_values = step->cache[2 * index + 1];
        FOR_SHARED(worker, r, step->rows) {
            float *row = step->qkv + r * stride;
            for (float *head = row; step->cos && head < row + queries + keys; head += size) {
                Norm norm = head < row + queries ? layer->query_norm : layer->key_norm;
                if (norm.weight) normalise(stack, head, norm, head, size);
                rotate(head, size / 2, step->cos + r * size, step->sin + r * size);
            }
            int64_t cell = step->new_cells[r] * keys;
            memcpy(cached_keys + cell, row + queries, keys * sizeof(float));
            memcpy(cached_values + cell, row + queries + keys, keys * sizeof(float));
        }
        await(worker);
        attention.keys = cached_keys, attention.values = cached_values, attention.cell_stride = keys;
    }
    attend(worker, &attention);
    await(worker);
}

static void keep_wanted(const Step *step, float *tensor, int64_t width) {
    for (int64_t r = 0; r < step->wanted_count; r++)
        memmove(tensor + r * width, tensor + step->wanted[r] * width, width * sizeof(float));
}

static void run_layer(Worker *worker, const Stack *stack, int64_t index, const Step *step) {
    const Layer *layer = stack->layers + index;
    int64_t rows = step->rows;
    float *x = step->x, *in = x;
    if (stack->norm_first)
        in = normalise_rows(worker, stack, x, layer->attention_norm, step->spare, rows);
    self_attention(worker, stack, index, step, in);
    if (index == stack->count - 1) { // nothing reads the other rows any more
        FOR_SHARED(worker, task, 1) {
            keep_wanted(step, x, layer->output->outputs);
            keep_wanted(step, step->attended, layer->output->inputs);
        }
        await(worker);
        rows = step->wanted_count;
    }
    project(worker, layer->output, step->attended, rows, ADD, x);

    Norm between = stack->norm_first ? layer->mlp_norm : layer->attention_norm;
    normalise_rows(worker, stack, x, between, in, rows);
    if (layer->gate) project(worker, layer->gate, in, rows, stack->activation, step->inner);
    project(worker, layer->up, in, rows, layer->gate ? SCALE : stack->activation, step->inner);
    project(worker, layer->down, step->inner, rows, ADD, x);
    if (!stack->norm_first) normalise_rows(worker, stack, x, layer->mlp_norm, x, rows);
}

void run_layers(const Stack *stack, const Step *step, int threads) {
    Team team = {0};
#pragma omp parallel num_threads(threads)
    {
        Worker worker = {&team};
        for (int64_t index = 0; index < stack->count; index++) run_layer(&worker, stack, index, step);
    }
}
