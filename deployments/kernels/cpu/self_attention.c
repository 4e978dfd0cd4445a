// A block of attention: its projections, the norms and rotation of its heads, and the KV write.
#include "kernels.h"

static void rotate(const Rotary *rotary, const float *cos, float *x) {
    int64_t pairs = rotary->pairs;
    const float *sin = cos + pairs;
#define TURN(a, b)                                                                                \
    _Pragma("omp simd") for (int64_t i = 0; i < pairs; i++) {                                     \
        float first = x[a], second = x[b];                                                        \
        x[a] = first * cos[i] - second * sin[i], x[b] = second * cos[i] + first * sin[i];         \
    }
    if (rotary->interleaved) TURN(2 * i, 2 * i + 1)
    else TURN(i, pairs + i)
}

// One head's keys or values, into their cell.
static void store(const Step *step, const float *from, int64_t size, void *cache, int64_t at) {
    if (step->cache_format == F32) memcpy((float *)cache + at, from, size * sizeof(float));
    else if (step->cache_format == F16) to_float16(from, size, (uint16_t *)cache + at);
    else to_bfloat16(from, size, (uint16_t *)cache + at);
}

// `row` has the queries, the keys and the values of row r.
static void prepare_heads(const Attention *a, const Step *step, int64_t r, float *row) {
    int64_t size = a->size, keys = a->kv_heads * size;
    const float *cos = a->rotary.pairs ? step->rotations[a->rotary.table] + 2 * r * a->rotary.pairs : 0;
    const float *query_cos = cos;
    if (a->query_rotary.pairs) query_cos = step->rotations[a->query_rotary.table] + 2 * r * a->rotary.pairs;
    for (int64_t head = 0; head < a->heads; head++, row += size << a->gated) {
        if (a->query_norm.weight) normalise(&a->query_norm, row, row);
        if (cos) rotate(&a->rotary, query_cos, row);
    }
    for (int64_t head = 0; a->key.data && head < a->kv_heads; head++) {
        float *key = row + head * size, *value = key + keys;
        if (!a->value.data) memcpy(value, key, size * sizeof(float));
        if (a->key_norm.weight) normalise(&a->key_norm, key, key);
        if (a->value_norm.weight) normalise(&a->value_norm, value, value);
        if (cos) rotate(&a->rotary, cos, key);
        if (!step->cache) continue;
        int64_t at = (head * step->cache_cells + step->new_cells[r]) * size;
        store(step, key, size, step->cache[2 * a->cache], at);
        store(step, value, size, step->cache[2 * a->cache + 1], at);
    }
}

static void apply_gates(const Attention *a, const float *queries, float *out) {
    for (int64_t head = 0, size = a->size; head < a->heads; head++, out += size)
        for (int64_t i = 0; i < size; i += LANES) {
            floats gate = load_some(queries + (2 * head + 1) * size + i, size - i);
            store_some(out + i, size - i, gated(load_some(out + i, size - i), gate));
        }
}

void mix_attention(Pass *pass, const Attention *a, const float *x) {
    const Step *step = pass->step;
    Worker *worker = pass->worker;
    int64_t queries = a->query.outputs, keys = a->kv_heads * a->size, stride = queries + 2 * keys;
    float *qkv = step->wide;
    Input input = input_of(pass, x);
    multiply(worker, &a->query, &input, STORE, qkv, stride);
    if (a->key.data) multiply(worker, &a->key, &input, STORE, qkv + queries, stride);
    if (a->value.data) multiply(worker, &a->value, &input, STORE, qkv + queries + keys, stride);
    await(worker);
    FOR_TASKS(worker, r, step->rows) prepare_heads(a, step, r, qkv + r * stride);
    await(worker);

    Operands operands = {
        .spans = step->spans, .query = qkv, .keys = qkv + queries, .values = qkv + queries + keys,
        .out = step->inner, .row_stride = stride, .query_head_stride = a->size << a->gated,
        .cell_stride = stride, .head_stride = a->size, .format = F32, .causal = pass->model->causal,
    };
    if (step->cache) {
        operands.keys = step->cache[2 * a->cache], operands.values = step->cache[2 * a->cache + 1];
        operands.cell_stride = a->size, operands.head_stride = step->cache_cells * a->size;
        operands.format = step->cache_format;
    }
    attend(worker, a, &operands);
    await(worker);
    if (!a->gated) return;
    FOR_TASKS(worker, r, step->rows) apply_gates(a, qkv + r * stride, step->inner + r * queries / 2);
    await(worker);
}
