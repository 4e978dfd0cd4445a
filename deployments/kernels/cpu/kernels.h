// What the CPU kernels share. They are compiled for the machine that they run on.
#include <stdint.h>
#include <string.h>

#include "team.h"

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#define COLUMNS (2 * LANES)
#define TILE_ROWS 6 // 12 sums, 2 vectors and a scalar fit in 16 registers
#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

typedef enum { FLOAT32, BFLOAT16, INT8, Q8 } Format;

typedef struct {
    const void *panels;
    const float *bias, *scales; // padded to whole panels; only integer weights have scales
    int64_t inputs, outputs;
    Format format;
} Weights;

// What is done with each result while it is at hand: y = it, y += it, y *= it, or y = f(it).
typedef enum { STORE, ADD, SCALE, SILU, GELU, GELU_TANH } Finish;

// x W^T + bias, into rows of y that are `stride` apart. Does not await the other workers.
void multiply(Worker *worker, const Weights *w, const float *x, int64_t rows, Finish finish,
              float *y, int64_t stride);

// A few neighbouring tokens of one sequence.
typedef struct {
    int64_t row, tokens;
    int64_t table;    // where the sequence's cells start in `cells`
    int64_t position; // of the first token
    int64_t length;   // how much of the sequence they all see; 0 if each sees up to itself
} Span;

typedef struct {
    const Span *spans;
    const int64_t *cells;
    int64_t count; // of spans
    int64_t heads, kv_heads, size;
    const float *query, *keys, *values; // [rows, heads, size], and twice [cells, kv_heads, size]
    int64_t row_stride, cell_stride;
    float *out; // [rows, heads, size], with no gaps
    int64_t window;
    float scale;
} Attention;

// Does not await the other workers.
void attend(Worker *worker, const Attention *attention);

// e^x to float32's precision, for x in [-87, 87]. Unlike expf, it vectorises.
static inline float exponential(float x) {
    x = x < -87 ? -87 : x > 87 ? 87 : x;
    float shifted = x * 1.44269504f + 12582912.f; // its low bits are now x / ln 2, rounded
    float n = shifted - 12582912.f, r = x - n * 0.693359375f + n * 2.12194440e-4f;
    float tail = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)));
    uint32_t bits;
    memcpy(&bits, &shifted, sizeof bits);
    bits = (bits + 127) << 23;
    float power_of_two;
    memcpy(&power_of_two, &bits, sizeof bits);
    return power_of_two * (1 + r * (1 + r * (0.5f + r * (1.f / 6 + r * tail))));
}
