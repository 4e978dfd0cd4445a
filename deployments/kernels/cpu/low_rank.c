// The adapters' part of a product: y += scale × B A x, where each row has its own A and B, or none.
//
// A x is a loop of its own before the product. B joins each of the product's panels, before the
// activation. Neighbours with the same adapter share its loads, and a row's sums are the same alone.
#include "kernels.h"

#define RUN_ROWS (TILE_ROWS / 2) // each has four sums
#define FEW_ROWS 32              // up to here, each row is a task
#define LINE(format) (COLUMNS * ELEMENT_BYTES(format))

// Half of a line of COLUMNS numbers. In 16 bits, a lane has one number of each half.
INLINE floats half_of(Format format, const char *line, int half) {
    return format == F32 ? ((const floats *)line)[half] : bfloat16s(*(const ints *)line, half);
}

static const LowRank *adapter_of(const Weights *w, const Input *input, int64_t row) {
    const LowRank *all = input->adapters[input->origins ? input->origins[row] : row];
    return all && all[w->index].rank ? all + w->index : NULL;
}

static float *shrunk_row(const Weights *w, const Input *input, int64_t row) {
    return input->step->shrunk + row * input->step->ranks[w->index];
}

// How many rows from `row` on have the same adapter.
static int run_length(const Weights *w, const Input *input, int64_t row, int64_t end) {
    int rows = 1;
    const LowRank *first = adapter_of(w, input, row);
    while (rows < RUN_ROWS && row + rows < end && adapter_of(w, input, row + rows) == first) rows++;
    return rows;
}

// `format` and `rows` become constants, so that the sums live in registers.
#define FOR_SHAPE(format, rows, call, ...)                                                         \
    UNROLLED for (int n = 1; n <= RUN_ROWS; n++)                                                   \
        if (n == rows) format == F32 ? call(F32, n, __VA_ARGS__) : call(BF16, n, __VA_ARGS__)

INLINE void shrink_rows(Format format, int rows, const LowRank *l, const Weights *w,
                        const Input *input, int64_t first) {
    const float *x[RUN_ROWS];
    UNROLLED for (int r = 0; r < rows; r++)
        x[r] = input->x + (input->picked ? input->picked[first + r] : first + r) * w->inputs;
    const char *line = l->a;
    for (int64_t rank = 0; rank < l->rank; rank += RANK_GROUP) {
        floats sums[RUN_ROWS][RANK_GROUP] = {0};
        for (int64_t k = 0; k < w->inputs; k += COLUMNS, line += RANK_GROUP * LINE(format)) {
            UNROLLED for (int at = 0; at < RANK_GROUP * LINE(format); at += LINE_BYTES)
                __builtin_prefetch(line + at + 2048);
            UNROLLED for (int half = 0; half < 2; half++)
                UNROLLED for (int r = 0; r < rows; r++) {
                    int64_t at = k + half * LANES;
                    floats own = load_some(x[r] + at, MAX(0, w->inputs - at));
                    UNROLLED for (int i = 0; i < RANK_GROUP; i++)
                        sums[r][i] = fused(own, half_of(format, line + i * LINE(format), half), sums[r][i]);
                }
        }
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int i = 0; i < RANK_GROUP; i++)
                shrunk_row(w, input, first + r)[rank + i] = l->scale * lane_sum(sums[r][i])[0];
    }
}

void shrink(Worker *worker, const Weights *w, const Input *input) {
    int64_t height = input->rows <= FEW_ROWS ? 1 : 2 * RUN_ROWS;
    FOR_TASKS(worker, task, CEIL_DIV(input->rows, height)) {
        int64_t end = MIN((task + 1) * height, input->rows);
        for (int64_t row = task * height, rows; row < end; row += rows) {
            const LowRank *l = adapter_of(w, input, row);
            rows = run_length(w, input, row, end);
            if (l) FOR_SHAPE(l->format, rows, shrink_rows, l, w, input, row);
        }
    }
}

INLINE void expand_rows(Format format, int rows, const LowRank *l, const Weights *w, int64_t column,
                        const float *shrunk, int64_t stride, float (*sums)[CHUNK]) {
    const char *line = (const char *)l->b + column / COLUMNS * l->rank * LINE(format);
    floats parts[RUN_ROWS][4] = {0}; // of even and odd ranks, so that one row need not wait
    for (int64_t rank = 0; rank < l->rank; rank += 2, line += 2 * LINE(format)) {
        UNROLLED for (int at = 0; at < 2 * LINE(format); at += LINE_BYTES)
            __builtin_prefetch(line + l->rank * LINE(format) + at, 0, 2); // the next panel's
        UNROLLED for (int i = 0; i < 4; i++)
            UNROLLED for (int r = 0; r < rows; r++) {
                floats own = splat(shrunk[r * stride + rank + i / 2]);
                parts[r][i] = fused(own, half_of(format, line + i / 2 * LINE(format), i % 2), parts[r][i]);
            }
    }
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int half = 0; half < 2; half++) {
            floats update = parts[r][half] + parts[r][2 + half];
            if (w->scales) update /= ((const floats *)(w->scales + column))[half]; // they come later
            ((floats *)sums[r])[half] += update;
        }
}

void expand(const Weights *w, const Input *input, int64_t column, int64_t start, int64_t end,
            float (*sums)[CHUNK]) {
    int64_t stride = input->step->ranks[w->index];
    for (int64_t row = start, rows; row < end; row += rows) {
        const LowRank *l = adapter_of(w, input, row);
        const float *shrunk = shrunk_row(w, input, row);
        rows = run_length(w, input, row, end);
        if (l) FOR_SHAPE(l->format, rows, expand_rows, l, w, column, shrunk, stride, sums + row - start);
    }
}
