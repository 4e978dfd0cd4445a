// What the CPU kernels share. They are compiled for the machine that they run on.
//
// Every sum is taken in one fixed order, so a row's result does not depend on the other rows of a
// call or on the number of threads, even in rounding.
#include <math.h>

#include "vectors.h"

#include "abi.h"
#include "team.h"

#define COLUMNS (2 * LANES) // outputs in a panel
#define CHUNK 32            // inputs are padded with zeros to a multiple of this
// A tile's sums take all but a few of the 32 or 16 vector registers.
#define TILE_ROWS (LANES == 16 ? 12 : 6)
// So few rows of narrow vectors wait for their own sums, unless they take two panels at once.
#define TWIN_ROWS (LANES == 16 ? 0 : 2)
#define LINE_BYTES 64

#define IS_INTEGER(format) ((format) >= Q4_0)
#define IN_PAIRS(format) ((format) == BF16_DOT || (format) == INT16) // x is staged in 16 bits
#define IS_K_QUANT(format) ((format) >= Q4_K && (format) <= Q6_K)
#define K_CHUNKS 8 // in a block of those
#define ELEMENT_BYTES(format) ((format) == F32 ? 4 : (format) == INT8 ? 1 : 2) // of the others

// A chunk of a row of x for an integer product: about codes × scale.
typedef struct __attribute__((may_alias)) {
    int8_t codes[CHUNK];
    float scale, sum;                   // the second is that of the codes
    int16_t half_sums[2], last_sums[2]; // of each half; of the chunk before and of this one
} Rounded;

// The size of a staged chunk.
#define STAGED_WORDS(format) \
    (IS_INTEGER(format) ? (int)sizeof(Rounded) / 4 : IN_PAIRS(format) ? CHUNK / 2 : CHUNK)

// tile.c

typedef struct {
    const char *start;
    int64_t bytes;
} Range;

// A few rows of x times one panel: the inner loop of both float products and attention.
typedef struct {
    const float *x; // [chunk][row][STAGED_WORDS], as `stage_chunk` writes it
    int64_t chunks, chunk_stride;
    const void *panel; // [input][column], or in 16 bits [pair of inputs][column][2]
    int64_t twin;      // if not 0, the bytes to a second panel, whose sums follow as further rows
    const char *ahead; // is prefetched, and moves on by `ahead_step` bytes for each pair of inputs
    int64_t ahead_step;
    const float *kept;    // each row's factor for what `sums` holds; if null, it is overwritten
    float (*sums)[CHUNK]; // the first COLUMNS of each row
    const float *scales;  // of each row of x, for INT16
    Range later;          // is prefetched in the first chunk, and what follows it in the others
} Tile;

void multiply_tile(Format format, int rows, const Tile *tile);
void widen_panel(Format format, const void *panel, int64_t inputs, floats *to); // to F32

// Up to CHUNK of the `count` inputs that are left, times `scale`, as a tile of `format` reads them.
INLINE void stage_chunk(Format format, const float *from, int64_t count, float scale, float *to) {
    _Alignas(64) float padded[CHUNK];
    if (count < CHUNK) from = memcpy(memset(padded, 0, sizeof padded), from, count * sizeof(float));
    floats *scaled = (floats *)(format == BF16_DOT ? padded : to);
    for (int i = 0; i < CHUNK / LANES; i++) scaled[i] = ((const floats *)from)[i] * scale;
    if (format != BF16_DOT) return;
#if defined(__AVX512BF16__) // it flushes subnormals, as `dot_pairs` would
    *(ints *)to = (ints)_mm512_cvtne2ps_pbh(scaled[1], scaled[0]);
#else
    to_bfloat16(padded, CHUNK, to);
#endif
}

// The rows of LANES outputs from `first`, for weights that lie in rows. The last one repeats.
INLINE void find_outputs(const Weights *w, int64_t first, const uint8_t *rows[LANES]) {
    for (int i = 0; i < LANES; i++)
        rows[i] = (const uint8_t *)w->data + MIN(first + i, w->outputs - 1) * w->row_bytes;
}

// integer.c

// Rounds `count` chunks with one scale, and writes them `stride` apart.
void round_chunks(const float *from, int count, Rounded *to, int64_t stride);
// x is [chunk][row]. Writes LANES outputs from `first` to each row of `sums`.
void multiply_integers(const Weights *w, int64_t first, const Rounded *x, int rows, float *sums);

// linear.c. None of these awaits the other workers at its end.

// The rows that one or more linear layers read. Each worker has its own copy of this struct.
typedef struct {
    const float *x;
    int64_t rows;
    float *room;           // shared, for x in the order of use: [rows, inputs padded to chunks]
    const int32_t *picked; // which rows of x; null for the first ones
    const Weights *staged_for;

    const Step *step;               // for its `updated` and `updates`
    const LowRank *const *adapters; // of each row; null for none
    const int32_t *origins;         // each row's index into those; null for its own
} Input;

int is_staged(const Weights *w, const Input *input);
void stage(Worker *worker, const Weights *w, Input *input);
// x W^T + bias, into rows of y that are `stride` apart. It stages x if need be.
void multiply(Worker *worker, const Weights *w, Input *input, Finish finish, float *y,
              int64_t stride);

// low_rank.c

// Writes each row's update, or zeros, to `updates_of` that row.
void compute_updates(Worker *worker, const Weights *w, const Input *input);
float *updates_of(const Weights *w, const Input *input, int64_t row);
// The `index`th of `count` parts of all the rows' factors for the next matrix. It may be empty.
Range next_factors(const Weights *w, const Input *input, int64_t index, int64_t count);

// attention.c

void attend(Worker *worker, const Attention *layer, const Operands *operands);

// The bodies of blocks. Each awaits the other workers at its end.

// One worker's way through a model.
typedef struct {
    Worker *worker;
    const Model *model;
    const Step *step;
    int64_t rows;            // fewer after the last mixer
    const int64_t *kept;     // then, the row of the step that each one was
    int32_t *expert_bounds;  // the next block of experts writes here
} Pass;

INLINE Input input_of(const Pass *pass, const float *x) {
    const Step *step = pass->step;
    return (Input){x, pass->rows, step->room, .step = step,
                   .adapters = pass->kept ? step->wanted_adapters : step->adapters};
}

void normalise(const Norm *norm, const float *x, float *y);

// A mixer leaves the input of its last product in `inner`.
void mix_attention(Pass *pass, const Attention *layer, const float *x);
void mix_short_conv(Pass *pass, const ShortConv *layer, const float *x);
void mix_delta_net(Pass *pass, const DeltaNet *layer, const float *x);

void run_mlp(Pass *pass, const Mlp *mlp, const float *x, Finish finish, float *y);
void run_experts(Pass *pass, const Experts *experts, const float *x, Finish finish, float *y);
