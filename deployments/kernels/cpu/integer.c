// Products with quantised weights, in integers, straight from the blocks that a file has.
//
// Each lane computes one output. `load_words` transposes the blocks of LANES rows, so that a
// format's bit fields are taken apart for all of them at once. The codes of CHUNK inputs then stay
// in registers while every row of x passes by. That is the one path for any number of rows.
//
// Scaling a group's sum in floats takes a third of its time. So the K-quants, whose groups have
// integer scales, round x with one scale for a whole block, and leave integers only at its end.
#include "kernels.h"

#define WORDS (CHUNK / 4)
#define EACH_BYTE(value) ((int32_t)(0x01010101u * (value)))
#define SIGNED 128                            // as the largest code: the codes are int8s
#define STREAMS (LANES == 16 ? 4 : 1)         // of prefetches; several read memory faster
#define IN_ORDER(sum) __asm__("" : "+v"(sum)) // or gcc regroups the additions, and spills

void round_chunks(const float *restrict from, int count, Rounded *restrict to, int64_t stride) {
    // Compared as integers, a NaN is the largest, and so it reaches the result.
    union { int32_t bits; float value; } most = {0};
    for (int i = 0; i < count * CHUNK; i++) most.bits = MAX(most.bits, ((const word *)from)[i] & INT32_MAX);
    float inverse = INT8_MAX / MAX(most.value, 1e-30f);
    for (int32_t last_sum = 0; count--; from += CHUNK, to += stride) {
        int32_t codes[CHUNK], sum = 0, first_sum = 0;
#pragma GCC unroll 1 // unrolled, these loops would not be vectorised
        for (int i = 0; i < CHUNK; i++) {
            sum += codes[i] = __builtin_rintf(from[i] * inverse);
            first_sum += i < CHUNK / 2 ? codes[i] : 0;
        }
#pragma GCC unroll 1
        for (int i = 0; i < CHUNK; i++) to->codes[i] = codes[i];
        to->scale = most.value / INT8_MAX, to->sum = sum;
        to->half_sums[0] = first_sum, to->half_sums[1] = sum - first_sum;
        to->last_sums[0] = last_sum, to->last_sums[1] = last_sum = sum;
    }
}

// CHUNK weights of each lane's output, as code × scale + offset.
typedef struct {
    ints codes[WORDS];
    floats scale, offset;
} Group;

typedef struct {
    const uint8_t *outputs[LANES];
    const Rounded *x; // of the next group
    int64_t rows;
    float *sums;
    ints *block_sums; // a K-quant's, for each row
    int is_lone;      // a constant: there is one row, whose sums stay in registers
    floats lone_sum;
    ints lone_block_sum;
    const uint8_t *ahead;
    int64_t stream_bytes, block_weights;
} Product;

INLINE ints in_both_halves(ints factors) { return (factors & 0xffff) | factors << 16; }

// sums + factor × (some words of codes · those of x), exactly. No code is above `most`.
INLINE ints add_dot(ints sums, ints factor, const ints *codes, const int8_t *x, int words, int most) {
#ifdef add_quads
    ints dot = {0};
    UNROLLED for (int i = 0; i < words; i++) dot = add_quads(dot, codes[i], broadcast(x + 4 * i));
    return sums + dot * factor;
#else
    int run = MIN(words, most <= 16 ? 8 : most <= 32 ? 4 : most <= 64 ? 2 : 1); // fits in 16 bits
    shorts pairs = {0};
    UNROLLED for (int i = 0; i < words; i++) {
        ints a = codes[i], b = broadcast(x + 4 * i);
        if (most == SIGNED) b = with_signs(b, a), a = magnitudes(a); // or a pair would saturate
        pairs += byte_pairs(a, b);
        IN_ORDER(pairs);
        if (i % run < run - 1) continue;
        sums += pair_products((ints)pairs, in_both_halves(factor)), pairs = (shorts){0};
        IN_ORDER(sums);
    }
    return sums;
#endif
}

// The next LANES rows are fetched while these are multiplied. `size` is a group's, in one row.
INLINE void prefetch(Product *p, int size) {
    UNROLLED for (int at = 0; at < LANES / STREAMS * size; at += LINE_BYTES)
        UNROLLED for (int stream = 0; stream < STREAMS; stream++)
            __builtin_prefetch(p->ahead + stream * p->stream_bytes + at, 0, 2);
    p->ahead += LANES / STREAMS * size;
}

// Runs its statement with x at each row's part of the group, and `total` at that row's sums.
#define FOR_ROWS(p, first)                                                                        \
    floats *total = p->is_lone ? &p->lone_sum : (floats *)p->sums;                                \
    const Rounded *x = first, *end = x + p->rows;                                                 \
    if (x >= end) __builtin_unreachable();                                                        \
    _Pragma("GCC unroll 1") for (; x < end; x++, total += CHUNK / LANES)

INLINE void add_group(Product *p, Group g, int most, int has_offset, int size) {
    prefetch(p, size);
#ifdef add_quads // it takes unsigned codes
    if (most == SIGNED) {
        UNROLLED for (int i = 0; i < WORDS; i++) g.codes[i] ^= EACH_BYTE(0x80);
        g.offset = fused(g.scale, splat(-128), g.offset), has_offset = 1;
    }
#endif
    FOR_ROWS(p, p->x) {
        ints dot = add_dot((ints){0}, (ints){0} + 1, g.codes, x->codes, WORDS, most);
        floats sum = to_floats(dot) * g.scale;
        if (has_offset) sum = fused(g.offset, splat(x->sum), sum);
        *total = fused(sum, splat(x->scale), *total);
    }
    p->x = end;
}

// A group of a K-quant, which has an integer scale for each of its `parts`.
INLINE void add_to_block(Product *p, const ints codes[WORDS], int most, const ints *scales, int parts,
                         int size) {
    ints *sum = p->is_lone ? &p->lone_block_sum : p->block_sums;
    prefetch(p, size);
    FOR_ROWS(p, p->x) {
        ints own = *sum;
        UNROLLED for (int first = 0; first < WORDS; first += WORDS / parts)
            own = add_dot(own, scales[first > 0], codes + first, x->codes + 4 * first, WORDS / parts, most);
        *sum++ = own;
    }
    p->x = end;
}

// Adds d × the block's sums + m × (`factors` · the sums of x's codes). Those are pairs of int16s:
// for each two groups, or for the two halves of each.
INLINE void end_block(Product *p, floats d, floats m, const ints *factors, int count) {
    ints *sum = p->is_lone ? &p->lone_block_sum : p->block_sums;
    FOR_ROWS(p, p->x - K_CHUNKS * p->rows) {
        ints offset = {0};
        UNROLLED for (int i = 0; i < count; i++) {
            const int16_t *pair = count == K_CHUNKS ? x[i * p->rows].half_sums : x[(2 * i + 1) * p->rows].last_sums;
            offset += pair_products(factors[i], broadcast(pair));
        }
        *total = fused(fused(to_floats(*sum), d, to_floats(offset) * m), splat(x->scale), *total);
        *sum++ = (ints){0};
    }
}

// A bit field of each byte.
INLINE ints field(ints bytes, int shift, int bits) {
    return (ints)((uints)bytes >> shift) & EACH_BYTE((1 << bits) - 1);
}

INLINE ints load_word(const Product *p, int64_t at, int index) {
    ints words[4];
    load_words(p->outputs, at, words);
    return words[index];
}

INLINE void load_chunk(const Product *p, int64_t at, ints words[WORDS]) {
    load_words(p->outputs, at, words), load_words(p->outputs, at + 16, words + 4);
}

// 16 bytes, whose low nibbles are the first half of a group.
INLINE void load_nibbles(const Product *p, int64_t at, Group *g) {
    ints words[4];
    load_words(p->outputs, at, words);
    UNROLLED for (int i = 0; i < WORDS; i++) g->codes[i] = field(words[i % 4], i / 4 * 4, 4);
}

// Bit i of `bits` is the fifth of code i.
INLINE void add_fifth_bits(ints bits, Group *g) {
    UNROLLED for (int i = 0; i < WORDS; i++)
        g->codes[i] |= (bits >> 4 * i & 15) * 0x02040810 & EACH_BYTE(16);
}

INLINE void look_up_codes(const int8_t table[16], Group *g) {
    UNROLLED for (int i = 0; i < WORDS; i++) g->codes[i] = look_up(table, g->codes[i]);
}

// The formats. Each of these multiplies by the block that starts at byte `at`, and gives its size.

// d, 16 bytes of nibbles
INLINE int q4_0(Product *p, int64_t at) {
    floats d = float16s(load_word(p, at, 0), 0);
    Group g = {.scale = d, .offset = -8 * d};
    load_nibbles(p, at + 2, &g);
    return add_group(p, g, 15, 1, 18), 18;
}

// d, m, nibbles
INLINE int q4_1(Product *p, int64_t at) {
    ints head = load_word(p, at, 0);
    Group g = {.scale = float16s(head, 0), .offset = float16s(head, 1)};
    load_nibbles(p, at + 4, &g);
    return add_group(p, g, 15, 1, 20), 20;
}

// d, 32 fifth bits, nibbles
INLINE int q5_0(Product *p, int64_t at) {
    ints head = load_word(p, at, 0);
    floats d = float16s(head, 0);
    Group g = {.scale = d, .offset = -16 * d};
    load_nibbles(p, at + 6, &g);
    add_fifth_bits((ints)((uints)head >> 16) | load_word(p, at, 1) << 16, &g);
    return add_group(p, g, 31, 1, 22), 22;
}

// d, m, fifth bits, nibbles
INLINE int q5_1(Product *p, int64_t at) {
    ints head = load_word(p, at, 0);
    Group g = {.scale = float16s(head, 0), .offset = float16s(head, 1)};
    load_nibbles(p, at + 8, &g);
    add_fifth_bits(load_word(p, at, 1), &g);
    return add_group(p, g, 31, 1, 24), 24;
}

// d, 32 int8s
INLINE int q8_0(Product *p, int64_t at) {
    Group g = {.scale = float16s(load_word(p, at, 0), 0)};
    load_chunk(p, at + 2, g.codes);
    return add_group(p, g, SIGNED, 0, 34), 34;
}

// d, dmin, 12 bytes with a 6-bit scale and minimum for each of 8 groups, in Q5_K 32 bytes with a
// fifth bit for each group, and 32 bytes of nibbles for each two groups.
INLINE int k_quant(Product *p, int64_t at, int bits) {
    ints head[4], fifths[WORDS], nibbles[WORDS], codes[WORDS], minimums[4];
    load_words(p->outputs, at, head);
    if (bits == 5) load_chunk(p, at + 16, fifths);
    ints scales = field(head[1], 0, 6);
#pragma GCC unroll 1
    for (int pair = 0; pair < 4; pair++) {
        if (pair == 2) scales = field(head[3], 0, 4) | field(head[1], 6, 2) << 4;
        load_chunk(p, at + (bits == 5 ? 48 : 16) + 32 * pair, nibbles);
        UNROLLED for (int second = 0; second < 2; second++, scales >>= 8) {
            UNROLLED for (int i = 0; i < WORDS; i++) {
                codes[i] = field(nibbles[i], 4 * second, 4);
                if (bits == 5) codes[i] |= field(fifths[i], 0, 1) << 4, fifths[i] >>= 1;
            }
            ints scale = scales & 63;
            add_to_block(p, codes, (1 << bits) - 1, &scale, 1, 2 + 4 * bits);
        }
    }
    ints fours[2] = {field(head[2], 0, 6), field(head[3], 4, 4) | field(head[2], 6, 2) << 4};
    UNROLLED for (int i = 0; i < 4; i++)
        minimums[i] = byte_of(fours[i / 2], i % 2 * 2) | byte_of(fours[i / 2], i % 2 * 2 + 1) << 16;
    end_block(p, float16s(head[0], 0), -float16s(head[0], 1), minimums, 4);
    return 16 + 32 * bits;
}

INLINE int q4_k(Product *p, int64_t at) { return k_quant(p, at, 4); }
INLINE int q5_k(Product *p, int64_t at) { return k_quant(p, at, 5); }

// For each four groups 64 bytes of nibbles; for each four 32 bytes of upper bits; an int8 scale for
// each half of a group; d.
INLINE int q6_k(Product *p, int64_t at) {
    ints scales[4], nibbles[2][WORDS], upper[WORDS], codes[WORDS], both[K_CHUNKS];
    load_words(p->outputs, at + 192, scales);
#pragma GCC unroll 1
    for (int four = 0; four < 2; four++) {
        load_chunk(p, at + 64 * four, nibbles[0]), load_chunk(p, at + 64 * four + 32, nibbles[1]);
        load_chunk(p, at + 128 + 32 * four, upper);
        UNROLLED for (int index = 0; index < 4; index++) {
            ints word = scales[2 * four + index / 2];
            ints own[2] = {signed_byte_of(word, index % 2 * 2), signed_byte_of(word, index % 2 * 2 + 1)};
            both[4 * four + index] = (own[0] & 0xffff) | own[1] << 16;
            UNROLLED for (int i = 0; i < WORDS; i++) {
                ints high = upper[i] << MAX(0, 4 - 2 * index) >> MAX(0, 2 * index - 4);
                codes[i] = field(nibbles[index % 2][i], index / 2 * 4, 4) | (high & EACH_BYTE(48));
            }
            add_to_block(p, codes, 63, own, 2, 27);
        }
    }
    floats d = float16s(load_word(p, at + 194, 3), 1);
    end_block(p, d, -32 * d, both, K_CHUNKS);
    return 210;
}

static const int8_t IQ4_VALUES[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                      1,    13,   25,  38,  53,  69,  89,  113};

// d, nibbles that index IQ4_VALUES
INLINE int iq4_nl(Product *p, int64_t at) {
    Group g = {.scale = float16s(load_word(p, at, 0), 0)};
    load_nibbles(p, at + 2, &g), look_up_codes(IQ4_VALUES, &g);
    return add_group(p, g, SIGNED, 0, 18), 18;
}

// d, the upper 2 bits of 8 scales, their lower 4 bits, and 8 groups of such nibbles
INLINE int iq4_xs(Product *p, int64_t at) {
    ints head = load_word(p, at, 0), upper = head >> 12, lower = load_word(p, at, 1);
    floats d = float16s(head, 0);
#pragma GCC unroll 1
    for (int index = 0; index < 8; index++, upper >>= 2, lower >>= 4) {
        Group g = {.scale = d * to_floats(((upper & 48) | (lower & 15)) - 32)};
        load_nibbles(p, at + 8 + 16 * index, &g), look_up_codes(IQ4_VALUES, &g);
        add_group(p, g, SIGNED, 0, 17);
    }
    return 136;
}

// A byte of exponent, nibbles that are E2M1 floats. Here those are doubled, and raised by 12.
INLINE int mxfp4(Product *p, int64_t at) {
    static const int8_t values[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    ints exponent = byte_of(load_word(p, at, 0), 0);
    floats scale = (floats)((exponent - 1) << 23 & (exponent > 0));
    Group g = {.scale = scale, .offset = -12 * scale};
    load_nibbles(p, at + 1, &g), look_up_codes(values, &g);
    return add_group(p, g, 24, 1, 17), 17;
}

// A float32 scale whose last 9 bits are the zero point, then any number of groups.
INLINE int zero_point(Product *p, int64_t at, int bits) {
    ints head = load_word(p, at, 0);
    floats scale = (floats)(head & ~511);
    Group g = {.scale = scale, .offset = scale * to_floats((bits == 8) * 128 - (head & 511))};
    int64_t groups = p->block_weights / CHUNK;
    for (int64_t index = 0; index < groups; index++) {
        if (bits == 4) load_nibbles(p, at + 4 + 16 * index, &g);
        else load_chunk(p, at + 4 + 32 * index, g.codes);
        UNROLLED for (int i = 0; i < WORDS; i++) g.codes[i] ^= EACH_BYTE(bits == 8 ? 0x80 : 0);
        add_group(p, g, bits == 4 ? 15 : SIGNED, 1, 4 * bits + 1);
    }
    return 4 + groups * 4 * bits;
}

INLINE int u4(Product *p, int64_t at) { return zero_point(p, at, 4); }
INLINE int u8(Product *p, int64_t at) { return zero_point(p, at, 8); }

#define PRODUCT(format, block)                                                                    \
    INLINE void block##_rows(Product p, const Weights *w, int64_t first) {                        \
        find_outputs(w, first, p.outputs);                                                        \
        p.ahead = p.outputs[0] + LANES * w->row_bytes, p.block_weights = w->block_weights;        \
        p.stream_bytes = LANES / STREAMS * w->row_bytes;                                          \
        for (int64_t at = 0, end = w->row_bytes; at < end;) at += block(&p, at);                  \
        if (p.is_lone) *(floats *)p.sums = p.lone_sum;                                            \
    }                                                                                             \
    static void block##_product(const Weights *w, int64_t first, const Rounded *x, int rows,      \
                                float *sums) {                                                    \
        ints block_sums[rows];                                                                    \
        if (IS_K_QUANT(format)) memset(block_sums, 0, sizeof block_sums);                         \
        if (rows == 1) block##_rows((Product){{0}, x, 1, sums, .is_lone = 1}, w, first);          \
        else block##_rows((Product){{0}, x, rows, sums, block_sums}, w, first);                   \
    }
#define ENTRY(format, block) [format] = block##_product,
#define FORMATS(X)                                                                                \
    X(Q4_0, q4_0) X(Q4_1, q4_1) X(Q5_0, q5_0) X(Q5_1, q5_1) X(Q8_0, q8_0) X(Q4_K, q4_k)           \
    X(Q5_K, q5_k) X(Q6_K, q6_k) X(IQ4_NL, iq4_nl) X(IQ4_XS, iq4_xs) X(MXFP4, mxfp4) X(U4, u4)     \
    X(U8, u8)

FORMATS(PRODUCT)

void multiply_integers(const Weights *w, int64_t first, const Rounded *x, int rows, float *sums) {
    static __typeof__(multiply_integers) *const products[] = {FORMATS(ENTRY)};
    for (int r = 0; r < rows; r++) *(floats *)(sums + r * CHUNK) = (floats){0};
    products[w->format](w, first, x, rows, sums);
}
