// MLPs, and experts. Tokens are grouped by expert, so that a step reads each one's weights once.
#include "kernels.h"

#include <stddef.h>

static Finish factor_of(const Mlp *mlp) {
    return mlp->activation == CLAMPED_SILU ? CLAMPED_SCALE : SCALE;
}

void run_mlp(Pass *pass, const Mlp *mlp, const float *x, Finish finish, float *y) {
    const Step *step = pass->step;
    Worker *worker = pass->worker;
    int64_t rows = pass->rows, size = mlp->gate.outputs;
    Input input = input_of(pass, x), inner = input_of(pass, step->inner);
    multiply(worker, &mlp->gate, &input, mlp->activation, step->inner, size);
    if (mlp->output_gate.data) multiply(worker, &mlp->output_gate, &input, STORE, step->wide, 1);
    await(worker);
    if (mlp->up.data) multiply(worker, &mlp->up, &input, factor_of(mlp), step->inner, size);
    await(worker);
    if (mlp->per_layer_input >= 0) {
        const float *inputs = step->per_layer_inputs + mlp->per_layer_input * step->rows * size;
        FOR_TASKS(worker, r, rows)
            for (int64_t i = 0; i < size; i++)
                step->inner[r * size + i] *= inputs[(pass->kept ? pass->kept[r] : r) * size + i];
    }
    multiply(worker, &mlp->down, &inner, mlp->output_gate.data ? STORE : finish, y, mlp->down.outputs);
    await(worker);
    if (!mlp->output_gate.data) return;
    FOR_TASKS(worker, r, rows) { // only a branch of a parallel block has one, so `finish` is STORE
        float gate = 1 / (1 + expf(-step->wide[r]));
        for (int64_t i = 0; i < mlp->down.outputs; i++) y[r * mlp->down.outputs + i] *= gate;
    }
    await(worker);
}

// A choice is one of a row's `top_k` experts. A slot is its place once they are sorted by expert.
typedef struct {
    int32_t *expert, *slot; // by choice
    float *weight;          // by choice
    int32_t *row;           // by slot
    int32_t *bounds;        // of each expert's slots
} Routes;

// Overwrites `logits`.
static void choose_experts(const Experts *e, float *logits, int32_t *chosen, float *weights) {
    float peak = logits[0], total = 0, chosen_total = 0;
    for (int64_t i = 1; i < e->count; i++) peak = MAX(peak, logits[i]);
    for (int64_t i = 0; !e->renormalizes && i < e->count; i++) total += expf(logits[i] - peak);
    for (int64_t k = 0; k < e->top_k; k++) {
        int32_t best = 0;
        for (int32_t i = 1; i < e->count; i++) best = logits[i] > logits[best] ? i : best;
        chosen_total += weights[k] = expf(logits[best] - peak);
        chosen[k] = best, logits[best] = -INFINITY;
    }
    for (int64_t k = 0; k < e->top_k; k++)
        weights[k] *= (e->gains ? e->gains[chosen[k]] : 1) / (e->renormalizes ? chosen_total : total);
}

static void sort_choices(const Experts *e, int64_t choices, const Routes *routes) {
    int32_t next[e->count], *bounds = memset(routes->bounds, 0, (e->count + 1) * sizeof(int32_t));
    for (int64_t i = 0; i < choices; i++) bounds[routes->expert[i] + 1]++;
    for (int64_t i = 0; i < e->count; i++) bounds[i + 1] += next[i] = bounds[i];
    for (int64_t i = 0; i < choices; i++)
        routes->row[routes->slot[i] = next[routes->expert[i]]++] = i / e->top_k;
}

static Routes route(Pass *pass, const Experts *e, const float *x) {
    const Step *step = pass->step;
    Worker *worker = pass->worker;
    int64_t rows = pass->rows, choices = rows * e->top_k, width = e->router.inputs;
    int32_t *at = step->routes;
    Routes routes = {at, at + choices, (float *)at + 2 * choices, at + 3 * choices, pass->expert_bounds};
    pass->expert_bounds += e->count + 1; // they decide the lengths of loops: see team.h
    if (e->router_norm.weight) {
        FOR_TASKS(worker, r, rows) normalise(&e->router_norm, step->x + r * width, step->wide + r * width);
        x = step->wide;
    }
    Input input = input_of(pass, x);
    multiply(worker, &e->router, &input, STORE, step->inner, e->count);
    await(worker);
    FOR_TASKS(worker, r, rows) {
        int64_t first = r * e->top_k;
        choose_experts(e, step->inner + r * e->count, routes.expert + first, routes.weight + first);
    }
    await(worker);
    FOR_TASKS(worker, task, 1) sort_choices(e, choices, &routes);
    await(worker);
    return routes;
}

// One matrix of each expert, which is `offset` into its Mlp, times that expert's input.
static void multiply_each(Pass *pass, const Experts *e, size_t offset, Input *inputs,
                          const Routes *routes, Finish finish, float *y) {
#define WEIGHTS(i) ((const Weights *)((const char *)&e->mlps[i] + offset))
    for (int64_t i = 0; i < e->count; i++)
        if (inputs[i].rows && !is_staged(WEIGHTS(i), inputs + i)) stage(pass->worker, WEIGHTS(i), inputs + i);
    await(pass->worker);
    for (int64_t i = 0, size = WEIGHTS(0)->outputs; i < e->count; i++)
        multiply(pass->worker, WEIGHTS(i), inputs + i, finish, y + routes->bounds[i] * size, size);
    await(pass->worker);
}

void run_experts(Pass *pass, const Experts *e, const float *x, Finish finish, float *y) {
    const Step *step = pass->step;
    Routes routes = route(pass, e, x);
    int64_t width = e->router.inputs, size = e->mlps->gate.outputs;
    int64_t room_words = CEIL_DIV(MAX(width, size), CHUNK) * CHUNK;
    Input outer[e->count], inner[e->count];
    for (int64_t i = 0; i < e->count; i++) {
        int64_t first = routes.bounds[i];
        Input own = input_of(pass, step->inner + first * size);
        own.rows = routes.bounds[i + 1] - first, own.room += first * room_words;
        own.origins = routes.row + first, inner[i] = own;
        own.x = x, own.picked = own.origins, outer[i] = own;
    }
    multiply_each(pass, e, offsetof(Mlp, gate), outer, &routes, e->mlps->activation, step->inner);
    multiply_each(pass, e, offsetof(Mlp, up), outer, &routes, factor_of(e->mlps), step->inner);
    multiply_each(pass, e, offsetof(Mlp, down), inner, &routes, STORE, step->wide);
    FOR_TASKS(pass->worker, r, pass->rows) {
        float *out = y + r * width;
        if (finish == STORE) memset(out, 0, width * sizeof(float));
        for (int64_t choice = r * e->top_k; choice < (r + 1) * e->top_k; choice++) {
            const float *own = step->wide + routes.slot[choice] * width, weight = routes.weight[choice];
#pragma omp simd
            for (int64_t i = 0; i < width; i++) out[i] += weight * own[i];
        }
    }
    await(pass->worker);
}
