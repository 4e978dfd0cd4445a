// All the blocks of a model, as one call from executors/compiled.py.
#include "kernels.h"

void normalise(const Norm *norm, const float *x, float *y) {
    int64_t size = norm->size;
    float mean = 0, squares = 0;
    if (norm->centred) {
#pragma omp simd reduction(+ : mean)
        for (int64_t i = 0; i < size; i++) mean += x[i];
        mean /= size;
    }
#pragma omp simd reduction(+ : squares)
    for (int64_t i = 0; i < size; i++) squares += (x[i] - mean) * (x[i] - mean);
    float scale = 1 / sqrtf(squares / size + norm->epsilon);
    for (int64_t i = 0; i < size; i++) y[i] = (x[i] - mean) * scale * norm->weight[i];
    if (norm->bias)
        for (int64_t i = 0; i < size; i++) y[i] += norm->bias[i];
}

// y += norm(x), which overwrites x.
static void add_normalised(const Norm *norm, float *restrict x, float *restrict y, int64_t width) {
    if (norm->weight) normalise(norm, x, x);
    for (int64_t i = 0; i < width; i++) y[i] += x[i];
}

static const float *normalise_rows(Pass *pass, const Norm *norm, const float *x, float *y) {
    FOR_TASKS(pass->worker, r, pass->rows) normalise(norm, x + r * norm->size, y + r * norm->size);
    await(pass->worker);
    return y;
}

static void keep_wanted(const Step *step, float *tensor, int64_t width) {
    for (int64_t r = 0; r < step->wanted_count; r++)
        memmove(tensor + r * width, tensor + step->wanted[r] * width, width * sizeof(float));
}

static void run_mixer(Pass *pass, const Block *block, int is_last, const float *x, Finish finish,
                      float *y) {
    const Step *step = pass->step;
    const Attention *attention = block->body;
    const ShortConv *short_conv = block->body;
    const DeltaNet *delta_net = block->body;
    const Weights *output;
    switch (block->kind) {
    case ATTENTION: mix_attention(pass, attention, x), output = &attention->output; break;
    case SHORT_CONV: mix_short_conv(pass, short_conv, x), output = &short_conv->output; break;
    default: mix_delta_net(pass, delta_net, x), output = &delta_net->output;
    }
    if (is_last && step->wanted_count < step->rows) { // nothing reads the other rows any more
        FOR_TASKS(pass->worker, task, 2) {
            if (task) keep_wanted(step, step->x, output->outputs);
            else keep_wanted(step, step->inner, output->inputs);
        }
        await(pass->worker);
        pass->rows = step->wanted_count, pass->kept = step->wanted;
    }
    Input input = input_of(pass, step->inner);
    multiply(pass->worker, output, &input, finish, y, output->outputs);
    await(pass->worker);
}

static void run_feed_forward(Pass *pass, const Block *block, const float *x, Finish finish, float *y) {
    if (block->kind == MLP) run_mlp(pass, block->body, x, finish, y);
    else run_experts(pass, block->body, x, finish, y);
}

static void run_parallel(Pass *pass, const Parallel *parallel, const float *x, float *y) {
    int64_t width = pass->model->width;
    float *branch = pass->step->branch;
    for (int64_t index = 0; index < parallel->count; index++) {
        const Block *block = parallel->blocks + index;
        const float *in = block->norm_in.weight ? normalise_rows(pass, &block->norm_in, x, branch) : x;
        run_feed_forward(pass, block, in, STORE, branch);
        FOR_TASKS(pass->worker, r, pass->rows) {
            if (!index) memset(y + r * width, 0, width * sizeof(float));
            add_normalised(&block->norm_out, branch + r * width, y + r * width, width);
        }
        await(pass->worker);
    }
}

// `in` is the block's input after its norm. It ends by writing next(x) to `out`, if there is one.
static void run_block(Pass *pass, const Block *block, int is_last_mixer, const float *in,
                      const Norm *next, float *out) {
    int64_t width = pass->model->width;
    float *x = pass->step->x, *result = pass->step->result;
    int is_apart = block->norm_out.weight || block->kind == PARALLEL; // or it is added at once
    Finish finish = is_apart ? STORE : ADD;
    float *y = is_apart ? result : x;
    if (block->kind == PARALLEL) run_parallel(pass, block->body, in, y);
    else if (block->kind >= MLP) run_feed_forward(pass, block, in, finish, y);
    else run_mixer(pass, block, is_last_mixer, in, finish, y);

    int64_t index = block - pass->model->blocks; // a layer is two blocks
    const float *added = NULL;
    if (index % 2 && index / 2 < pass->step->deepstack_layers)
        added = pass->step->deepstack + index / 2 * pass->step->rows * width;
    FOR_TASKS(pass->worker, r, pass->rows) {
        float *row = x + r * width;
        if (is_apart) add_normalised(&block->norm_out, result + r * width, row, width);
        if (block->norm_sum.weight) normalise(&block->norm_sum, row, row);
        for (int64_t i = 0; block->scale && i < width; i++) row[i] *= *block->scale;
        for (int64_t i = 0; added && i < width; i++) row[i] += added[(pass->kept ? pass->kept[r] : r) * width + i];
        if (next->weight) normalise(next, row, out + r * width);
    }
    await(pass->worker);
}

// Whether a block is to run. The first thread to reach it decides for all, since a late one must
// count the same loops. `begun` counts the blocks, and is complemented when no more may start.
static int may_run(const Step *step, _Atomic int64_t *begun, int64_t index) {
    if (!step->interrupt) return 1;
    int64_t seen = index, verdict = *(const volatile char *)step->interrupt ? ~index : index + 1;
    if (atomic_compare_exchange_strong(begun, &seen, verdict)) seen = verdict;
    return index < (seen < 0 ? ~seen : seen);
}

static void run_blocks(Worker *worker, const Model *model, const Step *step, _Atomic int64_t *begun) {
    Pass pass = {worker, model, step, step->rows, .expert_bounds = step->expert_bounds};
    const Block *first = model->blocks, *last = first + model->count - 1, *last_mixer = last;
    while (last_mixer > first && last_mixer->kind >= MLP) last_mixer--;
    if (first->norm_in.weight) normalise_rows(&pass, &first->norm_in, step->x, step->normed);
    for (const Block *block = first; block <= last && may_run(step, begun, block - first); block++) {
        const float *in = block->norm_in.weight ? step->normed : step->x;
        const Norm *next = block < last ? &block[1].norm_in : &model->norm;
        run_block(&pass, block, block == last_mixer, in, next, block < last ? step->normed : step->x);
    }
}

void run_model(const Model *model, const Step *step, int threads) {
    _Atomic int64_t begun = 0;
    IN_TEAM(threads, run_blocks(worker, model, step, &begun))
}
