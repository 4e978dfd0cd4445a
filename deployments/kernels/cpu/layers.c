// All the layers of a transformer, as one call from fused_layers.py. Sequences lie end to end with
// no padding, and every activation is float32 [rows, width].
#include "kernels.h"

#include <math.h>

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
    Format cache_format;
} Stack;

typedef struct {
    float *x, *spare, *qkv, *attended, *inner, *room;
    const int64_t *wanted; // rows, ascending. Their results become the first rows of x
    Spans spans;
    int64_t rows, wanted_count;
    // Each may be null. Without a cache, the cells are rows of this step.
    const float *cos, *sin;
    const int64_t *new_cells;
    void *const *cache; // each layer's keys, then its values, as [kv_heads, cache_cells, size]
    int64_t cache_cells;
} Step;

EXPORT_SIZE(Norm);
EXPORT_SIZE(Layer);
EXPORT_SIZE(Stack);
EXPORT_SIZE(Step);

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

static void project(Worker *worker, const Weights *w, Input *input, Finish finish, float *y) {
    multiply(worker, w, input, finish, y, w->outputs);
    await(worker);
}

// One row's keys or values, into their cell.
static void store(const Stack *stack, const Step *step, const float *heads, void *cache, int64_t cell) {
    for (int64_t head = 0, size = stack->size; head < stack->kv_heads; head++, heads += size) {
        int64_t at = (head * step->cache_cells + cell) * size;
        if (stack->cache_format == FLOAT32) memcpy((float *)cache + at, heads, size * sizeof(float));
        else to_bfloat16(heads, size, (uint16_t *)cache + at);
    }
}

// From the rows of x to those of `attended`.
static void self_attention(Worker *worker, const Stack *stack, int64_t index, const Step *step,
                           const float *x) {
    const Layer *layer = stack->layers + index;
    int64_t size = stack->size, queries = stack->heads * size, keys = stack->kv_heads * size;
    int64_t stride = queries + 2 * keys;
    Input input = {x, step->rows, step->room};
    for (int64_t i = 0, column = 0; column < stride; column += layer->projections[i++]->outputs)
        multiply(worker, layer->projections[i], &input, STORE, step->qkv + column, stride);
    await(worker);

    Attention attention = {
        .spans = step->spans, .heads = stack->heads, .kv_heads = stack->kv_heads, .size = size,
        .query = step->qkv, .keys = step->qkv + queries, .values = step->qkv + queries + keys,
        .row_stride = stride, .cell_stride = stride, .head_stride = size, .out = step->attended,
        .window = layer->window, .scale = 1 / sqrtf(size), .format = FLOAT32,
    };
    if (step->cache) {
        void *cached_keys = step->cache[2 * index], *cached_values = step->cache[2 * index + 1];
        FOR_SHARED(worker, r, step->rows) {
            float *row = step->qkv + r * stride;
            for (float *head = row; step->cos && head < row + queries + keys; head += size) {
                Norm norm = head < row + queries ? layer->query_norm : layer->key_norm;
                if (norm.weight) normalise(stack, head, norm, head, size);
                rotate(head, size / 2, step->cos + r * size, step->sin + r * size);
            }
            store(stack, step, row + queries, cached_keys, step->new_cells[r]);
            store(stack, step, row + queries + keys, cached_values, step->new_cells[r]);
        }
        await(worker);
        attention.keys = cached_keys, attention.values = cached_values;
        attention.cell_stride = size, attention.head_stride = step->cache_cells * size;
        attention.format = stack->cache_format;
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
    project(worker, layer->output, &(Input){step->attended, rows, step->room}, ADD, x);

    Norm between = stack->norm_first ? layer->mlp_norm : layer->attention_norm;
    normalise_rows(worker, stack, x, between, in, rows);
    Input input = {in, rows, step->room};
    if (layer->gate) project(worker, layer->gate, &input, stack->activation, step->inner);
    project(worker, layer->up, &input, layer->gate ? SCALE : stack->activation, step->inner);
    project(worker, layer->down, &(Input){step->inner, rows, step->room}, ADD, x);
    if (!stack->norm_first) normalise_rows(worker, stack, x, layer->mlp_norm, x, rows);
}

void run_layers(const Stack *stack, const Step *step, int threads) {
    Counter counters[1 + threads];
    memset(counters, 0, sizeof counters);
#pragma omp parallel num_threads(threads)
    {
        Worker worker = join(counters, threads);
        for (int64_t index = 0; index < stack->count; index++) run_layer(&worker, stack, index, step);
    }
}
