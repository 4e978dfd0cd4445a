// What Python and C both know. cffi reads this file as it is, so it has no directives.
//
// The structs from Norm to Block have the fields of the classes in models/description.py, which
// says what they mean. A part that is absent is all zeros.

// BF16_DOT is stored as BF16, but the other operand is rounded to bfloat16 too, for `dot_pairs`.
// With INT16 it is rounded to such integers. From Q4_0 on, it is rounded to 8 bits.
typedef enum {
    F32, F16, BF16, BF16_DOT, INT16, INT8,
    Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, MXFP4, U4, U8
} Format;

enum { INT16_LENGTH = 46000 }; // of a row of such integers, as a vector, before its rounding

// What is done with each result while it is at hand: y = it, y += it, y *= it, or y = f(it).
typedef enum { STORE, ADD, SCALE, CLAMPED_SCALE, SILU, GELU, GELU_TANH, CLAMPED_SILU } Finish;

typedef struct {
    const void *data;           // packed as panels, or with `row_bytes` in rows as a file has them
    const float *bias, *scales; // may be null; padded to whole panels. INT8 and INT16 have scales
    const int32_t *order;       // the input that each column multiplies; may be null
    int64_t inputs, outputs, row_bytes, block_weights;
    Format format;
    int64_t index; // among its model's matrices
} Weights;

enum { RANK_GROUP = 4 };

// One adapter's update of one matrix, in F32 or BF16. A line is as many numbers as a panel is wide.
typedef struct {
    // A as [rank group][line of inputs][RANK_GROUP][line], and then B as [panel][rank][line].
    const char *factors;
    int64_t rank; // padded to whole groups; 0 for no update
    float scale;
    Format format;
    const char *next; // the adapter's A and B for the next matrix that it updates
    int64_t next_bytes;
} LowRank;

typedef struct {
    const float *weight, *bias; // the first is the whole gain
    int64_t size;
    float epsilon;
    int centred;
} Norm;

typedef struct {
    int64_t table, pairs; // the first is an index into the step's `rotations`
    int interleaved;
} Rotary;

typedef struct {
    const float *by_distance; // [heads, 2 × reach]
    int64_t reach;
} PositionBias;

typedef struct {
    Weights query, key, value, output;
    int64_t heads, kv_heads, size, cache, window;
    float scale, softcap;
    Rotary rotary, query_rotary;
    Norm query_norm, key_norm, value_norm;
    const float *sinks;
    PositionBias position_bias;
    int gated;
} Attention;

typedef struct {
    const float *weight, *bias; // the first is [taps, channels]
    int64_t channels, taps;
} Convolution;

typedef struct {
    Weights input, output;
    Convolution convolution;
    int64_t state;
} ShortConv;

typedef struct {
    Weights qkv, gate, beta, decay, output;
    Convolution convolution;
    const float *decay_bias, *decay_rate;
    Norm norm;
    int64_t key_heads, value_heads, key_size, value_size, state;
    int tiled;
} DeltaNet;

typedef struct {
    Weights gate, up, down, output_gate;
    Finish activation;
    int64_t per_layer_input; // -1 for none
} Mlp;

typedef struct {
    Weights router;
    const Mlp *mlps;
    int64_t count, top_k;
    int renormalizes;
    Norm router_norm;
    const float *gains;
} Experts;

typedef enum { ATTENTION, SHORT_CONV, DELTA_NET, MLP, EXPERTS, PARALLEL } Kind;

typedef struct {
    Kind kind;
    const void *body;
    Norm norm_in, norm_out, norm_sum;
    const float *scale;
} Block;

typedef struct {
    const Block *blocks;
    int64_t count;
} Parallel;

typedef struct {
    const Block *blocks;
    int64_t count, width;
    Norm norm;
    int causal;
} Model;

typedef struct {
    int64_t row, position;
    int64_t horizon;       // the last position that it sees, in causal attention
    int64_t table, length; // where its sequence's cells start in `cells`, and how many they are
} Token;

// A span is tokens that read mostly the same cells: neighbours in a prompt, or decodes that share
// a prefix.
typedef struct {
    const Token *tokens;
    const int64_t *span_bounds; // into `tokens`; one more than there are spans
    const int64_t *cells;
    int64_t span_count;
} Spans;

// The tensors of one layer's attention. Strides are in elements.
typedef struct {
    Spans spans;
    const float *query;
    const void *keys, *values;
    float *out; // [rows, heads, size], with no gaps
    int64_t row_stride, query_head_stride, cell_stride, head_stride;
    Format format; // of keys and values
    int causal;
} Operands;

typedef struct {
    int64_t row, rows, slot, start;
} Sequence;

// Sequences lie end to end with no padding, and every activation is float32 [rows, width].
typedef struct {
    float *x;
    int64_t rows;
    const int64_t *wanted; // rows, ascending. Their results become the first rows of x
    int64_t wanted_count;
    Spans spans;
    const Sequence *sequences;
    int64_t sequence_count;
    const float *const *rotations; // each is [rows, cos then sin, pairs]
    const float *per_layer_inputs; // [layers, rows, size]
    const float *deepstack;        // [deepstack_layers, rows, width]: added after the first layers
    int64_t deepstack_layers;
    const char *interrupt; // if given: no further block starts once its first byte is not 0

    // Without these, the sequences are whole and their cells are rows of this step.
    void *const *cache;    // each layer's keys, then its values, as [kv heads, cache_cells, size]
    float *const *states;  // each layer's [slots, taps - 1, channels], then [slots, heads, k, v]
    const int64_t *new_cells;
    int64_t cache_cells;
    Format cache_format;

    // Each row's adapter, or null: a LowRank for each matrix. Null if no row has one.
    const LowRank *const *adapters, *const *wanted_adapters;
    const uint8_t *updated; // for each matrix, whether any of them has an update
    float *updates;         // room for the rows of any of those, in whole panels

    // Scratch, as executors/compiled.py sizes it.
    float *normed, *result, *branch, *wide, *inner, *room;
    int32_t *routes, *expert_bounds;
} Step;

extern int panel_columns, has_bfloat16_dot, has_int16_dot;

void linear(const Weights *w, const float *x, float *room, float *y, int64_t rows, Finish finish,
            int threads);
void attention(const Attention *layer, const Operands *operands, int threads);
void run_model(const Model *model, const Step *step, int threads);
