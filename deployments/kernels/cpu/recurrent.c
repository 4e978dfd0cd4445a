// The mixers that keep a state for each sequence: short convolutions and the gated delta rule.
//
// Both take one token after another, so a prompt and a decode step do the same arithmetic.
#include "kernels.h"

#define MOST_TAPS 16
#define STRIP 128 // channels in a task

// A sequence's part of state `index`. `spare` stands in for it in a step without a cache.
static float *find_state(const Step *step, const Sequence *sequence, int64_t index, int64_t size,
                         int64_t offset, float *spare) {
    return step->states ? step->states[index] + sequence->slot * size + offset : spare;
}

// The rows of a sequence are `stride` apart in x, and in its factors if it has them:
// y = after × convolution(before × x), or without them y = silu(convolution(x)).
typedef struct {
    const float *x, *before, *after;
    int64_t stride;
    float *y;
    int64_t y_stride;
} Convolved;

INLINE void convolve_strip(const Convolution *c, int taps, const Convolved *io, const Sequence *s,
                           float *state, int64_t first) {
    for (int64_t at = first; at < MIN(first + STRIP, c->channels); at += LANES) {
        int64_t left = c->channels - at;
        floats weights[MOST_TAPS], window[MOST_TAPS + 1];
        floats bias = c->bias ? load_some(c->bias + at, left) : splat(0);
        UNROLLED for (int i = 0; i < taps; i++) weights[i] = load_some(c->weight + i * c->channels + at, left);
        UNROLLED for (int i = 1; i < taps; i++)
            window[i] = s->start ? load_some(state + (i - 1) * c->channels + at, left) : splat(0);
        for (int64_t r = s->row; r < s->row + s->rows; r++) {
            floats x = load_some(io->x + r * io->stride + at, left), sum = bias;
            if (io->before) x *= load_some(io->before + r * io->stride + at, left);
            UNROLLED for (int i = 0; i < taps; i++) {
                window[i] = i < taps - 1 ? window[i + 1] : x;
                sum = fused(window[i], weights[i], sum);
            }
            if (io->after) sum *= load_some(io->after + r * io->stride + at, left);
            else sum = gated(sum, sum);
            store_some(io->y + r * io->y_stride + at, left, sum);
        }
        UNROLLED for (int i = 1; i < taps; i++)
            if (state) store_some(state + (i - 1) * c->channels + at, left, window[i]);
    }
}

static void convolve(Pass *pass, const Convolution *c, int64_t layer, Convolved io) {
    const Step *step = pass->step;
    int64_t strips = CEIL_DIV(c->channels, STRIP), size = (c->taps - 1) * c->channels;
    FOR_TASKS(pass->worker, task, strips * step->sequence_count) {
        const Sequence *s = step->sequences + task % step->sequence_count;
        float *state = find_state(step, s, 2 * layer, size, 0, NULL);
        int64_t first = task / step->sequence_count * STRIP;
        if (c->taps == 3) convolve_strip(c, 3, &io, s, state, first); // these two stay in registers
        else if (c->taps == 4) convolve_strip(c, 4, &io, s, state, first);
        else convolve_strip(c, MIN(c->taps, MOST_TAPS), &io, s, state, first);
    }
    await(pass->worker);
}

void mix_short_conv(Pass *pass, const ShortConv *layer, const float *x) {
    const Step *step = pass->step;
    int64_t width = layer->convolution.channels;
    float *bcx = step->wide;
    Input input = input_of(pass, x);
    multiply(pass->worker, &layer->input, &input, STORE, bcx, 3 * width);
    await(pass->worker);
    Convolved io = {bcx + 2 * width, bcx, bcx + width, 3 * width, step->inner, width};
    convolve(pass, &layer->convolution, layer->state, io);
}

static void to_unit_length(const float *restrict x, int64_t size, float scale, float *restrict y) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (int64_t i = 0; i < size; i++) squares += x[i] * x[i];
    scale /= sqrtf(squares + 1e-6f);
    for (int64_t i = 0; i < size; i++) y[i] = x[i] * scale;
}

// One token of the delta rule, on `vectors` of the state's columns, of which `left` exist.
INLINE void update_columns(const DeltaNet *net, int vectors, int64_t left, float *state,
                           const float *query, const float *key, const float *value, float decay,
                           float beta, float *out) {
    int64_t size = net->value_size;
    floats delta[4] = {0}, sums[4] = {0};
    for (int64_t i = 0; i < net->key_size; i++)
        UNROLLED for (int v = 0; v < vectors; v++)
            delta[v] = fused(load_some(state + i * size + v * LANES, left), splat(key[i]), delta[v]);
    UNROLLED for (int v = 0; v < vectors; v++)
        delta[v] = fused(delta[v], splat(-decay), load_some(value + v * LANES, left)) * beta;
    for (int64_t i = 0; i < net->key_size; i++)
        UNROLLED for (int v = 0; v < vectors; v++) {
            float *at = state + i * size + v * LANES;
            floats updated = fused(delta[v], splat(key[i]), load_some(at, left) * decay);
            store_some(at, left, updated);
            sums[v] = fused(updated, splat(query[i]), sums[v]);
        }
    UNROLLED for (int v = 0; v < vectors; v++) store_some(out + v * LANES, left, sums[v]);
}

// One value head of one sequence. A row of `wide` has q, k and v, the gates, beta and the decays.
static void delta_rule(const DeltaNet *net, const Step *step, const Sequence *s, int64_t head,
                       int64_t stride) {
    int64_t keys = net->key_size, size = net->value_size, heads = net->value_heads;
    float spare[step->states ? 1 : keys * size], query[keys], key[keys];
    float *state = find_state(step, s, 2 * net->state + 1, heads * keys * size, head * keys * size, spare);
    if (!s->start) memset(state, 0, keys * size * sizeof(float));
    int64_t key_head = net->tiled ? head % net->key_heads : head / (heads / net->key_heads);
    float rate = net->tiled ? net->decay_rate[head] : -expf(net->decay_rate[head]);
    for (int64_t r = s->row; r < s->row + s->rows; r++) {
        const float *row = step->wide + r * stride, *value = row + 2 * net->key_heads * keys + head * size;
        const float *gate = value + heads * size, *scalars = row + stride - 2 * heads + head;
        to_unit_length(row + key_head * keys, keys, 1 / sqrtf(keys), query);
        to_unit_length(row + (net->key_heads + key_head) * keys, keys, 1, key);
        float beta = 1 / (1 + expf(-scalars[0])), time = scalars[heads] + net->decay_bias[head];
        float decay = power_of_two(splat(MAX(-80, LOG2_E * rate * (time > 20 ? time : log1pf(expf(time))))))[0];
        float *out = step->inner + (r * heads + head) * size;
        int64_t at = 0;
        for (; at + 4 * LANES <= size; at += 4 * LANES)
            update_columns(net, 4, LANES, state + at, query, key, value + at, decay, beta, out + at);
        for (; at < size; at += LANES)
            update_columns(net, 1, size - at, state + at, query, key, value + at, decay, beta, out + at);
        normalise(&net->norm, out, out);
        for (at = 0; at < size; at += LANES) {
            floats z = load_some(gate + at, size - at);
            store_some(out + at, size - at, load_some(out + at, size - at) * gated(z, z));
        }
    }
}

void mix_delta_net(Pass *pass, const DeltaNet *net, const float *x) {
    const Step *step = pass->step;
    const Weights *projections[] = {&net->qkv, &net->gate, &net->beta, &net->decay};
    int64_t stride = net->qkv.outputs + net->gate.outputs + 2 * net->value_heads;
    Input input = input_of(pass, x);
    for (int64_t i = 0, column = 0; i < 4; column += projections[i++]->outputs)
        multiply(pass->worker, projections[i], &input, STORE, step->wide + column, stride);
    await(pass->worker);
    Convolved in_place = {.x = step->wide, .stride = stride, .y = step->wide, .y_stride = stride};
    convolve(pass, &net->convolution, net->state, in_place);
    FOR_TASKS(pass->worker, task, net->value_heads * step->sequence_count) {
        const Sequence *sequence = step->sequences + task % step->sequence_count;
        delta_rule(net, step, sequence, task / step->sequence_count, stride);
    }
    await(pass->worker);
}
