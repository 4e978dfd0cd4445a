// The adapters' part of a product: y += scale × B A x, where each row has its own A and B, or none.
//
// The updates are a loop of their own, which reads each adapter's factors from end to end. The
// product adds them before its activation. Neighbours with the same adapter share its loads, and a
// row's sums are the same alone.
#include "kernels.h"

#define RUN_ROWS (TILE_ROWS / 2) // each has four sums
#define AHEAD_BYTES 768
#define LINE(format) (COLUMNS * ELEMENT_BYTES(format))

static const LowRank *adapter_of(const Weights *w, const Input *input, int64_t row) {
    const LowRank *all = input->adapters[input->origins ? input->origins[row] : row];
    return all && all[w->index].rank ? all + w->index : NULL;
}

float *updates_of(const Weights *w, const Input *input, int64_t row) {
    return input->step->updates + row * CEIL_DIV(w->outputs, COLUMNS) * COLUMNS;
}

// Half of a line of COLUMNS numbers. In 16 bits, a lane has one number of each half.
INLINE floats half_of(Format format, const char *line, int half) {
    return format == F32 ? ((const floats *)line)[half] : bfloat16s(*(const ints *)line, half);
}

INLINE void prefetch_lines(Format format, const char *line, int count) {
    UNROLLED for (int at = 0; at < count * LINE(format); at += LINE_BYTES)
        __builtin_prefetch(line + at + AHEAD_BYTES);
}

// shrunk = scale × A x. Returns where B begins.
INLINE const char *shrink(Format format, int rows, const LowRank *l, const float *const *x,
                          int64_t inputs, float *shrunk) {
    const char *line = l->factors;
    for (int64_t rank = 0; rank < l->rank; rank += RANK_GROUP) {
        floats sums[RUN_ROWS][RANK_GROUP] = {0};
        for (int64_t k = 0; k < inputs; k += COLUMNS, line += RANK_GROUP * LINE(format)) {
            prefetch_lines(format, line, RANK_GROUP);
            UNROLLED for (int half = 0; half < 2; half++)
                UNROLLED for (int r = 0; r < rows; r++) {
                    int64_t at = k + half * LANES;
                    floats own = load_some(x[r] + at, MAX(0, inputs - at));
                    UNROLLED for (int i = 0; i < RANK_GROUP; i++)
                        sums[r][i] = fused(own, half_of(format, line + i * LINE(format), half), sums[r][i]);
                }
        }
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int i = 0; i < RANK_GROUP; i++)
                shrunk[(rank + i) * rows + r] = l->scale * lane_sum(sums[r][i])[0];
    }
    return line;
}

// y = B shrunk, in rows of `width`.
INLINE void expand(Format format, int rows, const char *line, int64_t ranks, const float *shrunk,
                   float *y, int64_t width) {
    for (int64_t column = 0; column < width; column += COLUMNS) {
        floats sums[RUN_ROWS][4] = {0}; // of even and odd ranks, so that one row need not wait
        for (int64_t rank = 0; rank < ranks; rank += 2, line += 2 * LINE(format)) {
            prefetch_lines(format, line, 2);
            UNROLLED for (int i = 0; i < 4; i++)
                UNROLLED for (int r = 0; r < rows; r++) {
                    floats own = splat(shrunk[(rank + i / 2) * rows + r]);
                    sums[r][i] = fused(own, half_of(format, line + i / 2 * LINE(format), i % 2), sums[r][i]);
                }
        }
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int half = 0; half < 2; half++)
                ((floats *)(y + r * width + column))[half] = sums[r][half] + sums[r][2 + half];
    }
}

// `format` and `rows` are constants after inlining, so the sums live in registers.
INLINE void update_run(Format format, int rows, const LowRank *l, const Weights *w,
                       const Input *input, int64_t first) {
    const float *x[RUN_ROWS];
    float shrunk[l->rank * rows];
    UNROLLED for (int r = 0; r < rows; r++)
        x[r] = input->x + (input->picked ? input->picked[first + r] : first + r) * w->inputs;
    const char *b = shrink(format, rows, l, x, w->inputs, shrunk);
    float *y = updates_of(w, input, first);
    expand(format, rows, b, l->rank, shrunk, y, updates_of(w, input, first + 1) - y);
}

void compute_updates(Worker *worker, const Weights *w, const Input *input) {
    int64_t height = MIN(RUN_ROWS, CEIL_DIV(input->rows, 4 * worker->queues));
    FOR_TASKS(worker, task, CEIL_DIV(input->rows, height)) {
        int64_t end = MIN((task + 1) * height, input->rows);
        for (int64_t row = task * height, rows; row < end; row += rows) {
            const LowRank *l = adapter_of(w, input, row);
            for (rows = 1; row + rows < end && adapter_of(w, input, row + rows) == l;) rows++;
            float *y = updates_of(w, input, row);
            if (!l) memset(y, 0, (updates_of(w, input, row + rows) - y) * sizeof(float));
            UNROLLED for (int n = 1; n <= RUN_ROWS; n++) {
                if (l && n == rows && l->format == F32) update_run(F32, n, l, w, input, row);
                if (l && n == rows && l->format == BF16) update_run(BF16, n, l, w, input, row);
            }
        }
    }
}

Range next_factors(const Weights *w, const Input *input, int64_t index, int64_t count) {
    float rows_per_part = (float)input->rows / count, place = index * rows_per_part;
    int64_t row = MIN((int64_t)place, input->rows - 1);
    const LowRank *l = adapter_of(w, input, row);
    if (!l || (row && l == adapter_of(w, input, row - 1))) return (Range){0};
    int64_t lines = l->next_bytes * rows_per_part / LINE_BYTES + 1;
    return (Range){l->next + (int64_t)((place - row) * l->next_bytes), lines * LINE_BYTES};
}
