// What the CPU kernels share. They are compiled for the machine that they run on, and abi.py
// mirrors the structs that Python fills in.
//
// Every sum is float32 and is taken in one fixed order, so a row's result does not depend on the
// other rows of a call or on the number of threads, even in rounding.
#include "vectors.h"

#include "team.h"

#define COLUMNS (2 * LANES) // outputs in a panel
#define CHUNK 32            // inputs are padded with zeros to a multiple of this
// A tile's sums take all but a few of the 32 or 16 vector registers.
#define TILE_ROWS (LANES == 16 ? 12 : 6)

// BFLOAT16 is widened as it is used, which changes no bit of the result. BFLOAT16_DOT is stored
// alike, but the other operand is rounded to bfloat16 too, for `dot_pairs`.
typedef enum { FLOAT32, BFLOAT16, INT8, Q8, BFLOAT16_DOT } Format;

#define STAGED_WORDS(format) ((format) == BFLOAT16_DOT ? CHUNK / 2 : CHUNK) // of a chunk

// A few rows of x times one panel: the inner loop of both linear layers and attention.
typedef struct {
    const float *x; // [chunk][row][STAGED_WORDS], as `stage_chunk` writes it
    int64_t chunks, chunk_stride;
    const void *panel; // [input][column], or for bfloat16 [pair of inputs][column][2]
    const char *ahead; // is prefetched, and moves on by `ahead_step` bytes for each input
    int64_t ahead_step;
    const float *kept;    // each row's factor for what `sums` holds; if null, it is overwritten
    float (*sums)[CHUNK]; // the first COLUMNS of each row
} Tile;

void multiply_tile(Format format, int rows, const Tile *tile);

// Up to CHUNK of the `count` inputs that are left, times `scale`, as a tile of `format` reads them.
INLINE void stage_chunk(Format format, const float *from, int64_t count, float scale, float *to) {
    _Alignas(64) float padded[CHUNK];
    if (count < CHUNK) from = memcpy(memset(padded, 0, sizeof padded), from, count * sizeof(float));
    floats *scaled = (floats *)(format == BFLOAT16_DOT ? padded : to);
    for (int i = 0; i < CHUNK / LANES; i++) scaled[i] = ((const floats *)from)[i] * scale;
    if (format != BFLOAT16_DOT) return;
#if defined(__AVX512BF16__) // it flushes subnormals, as `dot_pairs` would
    *(ints *)to = (ints)_mm512_cvtne2ps_pbh(scaled[1], scaled[0]);
#else
    to_bfloat16(padded, CHUNK, to);
#endif
}

typedef struct {
    const void *panels;
    const float *bias, *scales; // padded to whole panels; only integer weights have scales
    int64_t inputs, outputs;
    Format format;
} Weights;

// The rows that one or more linear layers read. Each worker has its own copy of this struct.
typedef struct {
    const float *x;
    int64_t rows;
    float *room; // shared, for x in the order of use: [rows, inputs padded to chunks]
    const Weights *staged_for;
} Input;

// What is done with each result while it is at hand: y = it, y += it, y *= it, or y = f(it).
typedef enum { STORE, ADD, SCALE, SILU, GELU, GELU_TANH } Finish;

// x W^T + bias, into rows of y that are `stride` apart. Does not await the other workers.
void multiply(Worker *worker, const Weights *w, Input *input, Finish finish, float *y,
              int64_t stride);

typedef struct {
    int64_t row;
    int64_t table; // where its sequence's cells start in `cells`
    int64_t end;   // it sees the positions below this
} Token;

// A span is tokens that read mostly the same cells: neighbours in a prompt, or decodes that share
// a prefix.
typedef struct {
    const Token *tokens;
    const int64_t *span_bounds; // into `tokens`; one more than there are spans
    const int64_t *cells;
    int64_t span_count;
} Spans;

typedef struct {
    Spans spans;
    int64_t heads, kv_heads, size;
    const float *query; // [rows, heads, size]
    const void *keys, *values;
    int64_t row_stride, cell_stride, head_stride; // in elements; the last two of keys and values
    float *out;                                   // [rows, heads, size], with no gaps
    int64_t window;
    float scale;
    Format format; // of keys and values
} Attention;

// Does not await the other workers.
void attend(Worker *worker, const Attention *attention);

#define EXPORT_SIZE(type) const int64_t sizeof_##type = sizeof(type)
