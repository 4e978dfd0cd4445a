// Products with quantised weights, in integers, straight from the blocks that a file has.
//
// Each lane computes one output. `load_words` transposes the blocks of LANES rows, so that a
// format's bit fields are taken apart for all of them at once. The codes of CHUNK inputs then stay
// in registers while every row of x passes by. That is the one path for any number of rows.
#include "kernels.h"

#define WORDS (CHUNK / 4)
#define EACH_BYTE(value) ((int32_t)(0x01010101u * (value)))
#define SIGNED 128 // as the largest code: the codes are int8s

void round_chunk(const float *restrict from, Rounded *restrict to) {
    // Compared as integers, a NaN is the largest, and so it reaches the result.
    union { int32_t bits; float value; } most = {0};
#pragma GCC unroll 1 // unrolled, these loops would not be vectorised
    for (int i = 0; i < CHUNK; i++) most.bits = MAX(most.bits, ((const word *)from)[i] & INT32_MAX);
    float inverse = INT8_MAX / MAX(most.value, 1e-30f);
    int32_t codes[CHUNK], sum = 0, first_sum = 0;
#pragma GCC unroll 1
    for (int i = 0; i < CHUNK; i++) {
        sum += codes[i] = __builtin_rintf(from[i] * inverse);
        first_sum += i < CHUNK / 2 ? codes[i] : 0;
    }
#pragma GCC unroll 1
    for (int i = 0; i < CHUNK; i++) to->codes[i] = codes[i];
    to->scale = most.value / INT8_MAX, to->sum = sum;
    to->half_sums[0] = first_sum, to->half_sums[1] = sum - first_sum;
}

// CHUNK weights of each lane's output: code × scale + offset. Q6_K has both for each half.
typedef struct {
    ints codes[WORDS];
    floats scale[2], offset[2];
} Group;

typedef struct {
    const uint8_t *outputs[LANES];
    const Rounded *x; // of the next group
    int rows;
    float *sums;
    floats lone_sum; // stands in for `sums` if there is one row
    const uint8_t *ahead;
    int64_t block_weights;
} Product;

// Some words of codes times those of x, exactly. No code is above `most`.
INLINE floats dot(const ints *codes, const int8_t *x, int words, int most) {
    ints sums = {0};
#ifdef add_quads
    UNROLLED for (int i = 0; i < words; i++) sums = add_quads(sums, codes[i], broadcast(x + 4 * i));
#else
    int run = MIN(words, most <= 16 ? 8 : most <= 32 ? 4 : most <= 64 ? 2 : 1); // fits in 16 bits
    UNROLLED for (int first = 0; first < words; first += run) {
        shorts pairs = {0};
        UNROLLED for (int i = first; i < first + run; i++) {
            ints a = codes[i], b = broadcast(x + 4 * i);
            if (most == SIGNED) b = with_signs(b, a), a = magnitudes(a);
            pairs += byte_pairs(a, b);
        }
        sums += sum_pairs(pairs);
    }
#endif
    return to_floats(sums);
}

// Adds the group's part to every row's sums. `bytes` is its size in a row of the file.
INLINE void add_group(Product *p, Group g, int most, int parts, int has_offset, int bytes) {
    UNROLLED for (int at = 0; at < LANES * bytes; at += LINE_BYTES)
        __builtin_prefetch(p->ahead + at, 0, 2);
    p->ahead += LANES * bytes;
#ifdef add_quads // it takes unsigned codes
    if (most == SIGNED) {
        UNROLLED for (int i = 0; i < WORDS; i++) g.codes[i] ^= EACH_BYTE(0x80);
        g.offset[0] = fused(g.scale[0], splat(-128), g.offset[0]), has_offset = 1;
    }
#endif
    for (int r = 0; r < p->rows; r++, p->x++) {
        const Rounded *x = p->x;
        floats sum = dot(g.codes, x->codes, WORDS / parts, most) * g.scale[0];
        if (parts == 2) {
            floats second = dot(g.codes + WORDS / 2, x->codes + CHUNK / 2, WORDS / 2, most);
            sum = fused(g.offset[0], splat(x->half_sums[0]), fused(second, g.scale[1], sum));
            sum = fused(g.offset[1], splat(x->half_sums[1]), sum);
        } else if (has_offset) {
            sum = fused(g.offset[0], splat(x->sum), sum);
        }
        floats *total = p->sums ? (floats *)(p->sums + r * CHUNK) : &p->lone_sum;
        *total = fused(sum, splat(x->scale), *total);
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
    Group g = {.scale = {d}, .offset = {-8 * d}};
    load_nibbles(p, at + 2, &g);
    return add_group(p, g, 15, 1, 1, 18), 18;
}

// d, m, nibbles
INLINE int q4_1(Product *p, int64_t at) {
    ints head = load_word(p, at, 0);
    Group g = {.scale = {float16s(head, 0)}, .offset = {float16s(head, 1)}};
    load_nibbles(p, at + 4, &g);
    return add_group(p, g, 15, 1, 1, 20), 20;
}

// d, 32 fifth bits, nibbles
INLINE int q5_0(Product *p, int64_t at) {
    ints head = load_word(p, at, 0);
    floats d = float16s(head, 0);
    Group g = {.scale = {d}, .offset = {-16 * d}};
    load_nibbles(p, at + 6, &g);
    add_fifth_bits((ints)((uints)head >> 16) | load_word(p, at, 1) << 16, &g);
    return add_group(p, g, 31, 1, 1, 22), 22;
}

// d, m, fifth bits, nibbles
INLINE int q5_1(Product *p, int64_t at) {
    ints head = load_word(p, at, 0);
    Group g = {.scale = {float16s(head, 0)}, .offset = {float16s(head, 1)}};
    load_nibbles(p, at + 8, &g);
    add_fifth_bits(load_word(p, at, 1), &g);
    return add_group(p, g, 31, 1, 1, 24), 24;
}

// d, 32 int8s
INLINE int q8_0(Product *p, int64_t at) {
    Group g = {.scale = {float16s(load_word(p, at, 0), 0)}};
    load_chunk(p, at + 2, g.codes);
    return add_group(p, g, SIGNED, 1, 0, 34), 34;
}

// d, dmin, 12 bytes with a 6-bit scale and minimum for each of 8 groups, in Q5_K 32 bytes with a
// fifth bit for each group, and 32 bytes of nibbles for each two groups.
INLINE int k_quant(Product *p, int64_t at, int bits) {
    ints head[4], fifths[WORDS], nibbles[WORDS];
    load_words(p->outputs, at, head);
    if (bits == 5) load_chunk(p, at + 16, fifths);
    floats d = float16s(head[0], 0), dmin = -float16s(head[0], 1);
    ints scales = field(head[1], 0, 6), minimums = field(head[2], 0, 6);
#pragma GCC unroll 1
    for (int pair = 0; pair < 4; pair++) {
        if (pair == 2) {
            scales = field(head[3], 0, 4) | field(head[1], 6, 2) << 4;
            minimums = field(head[3], 4, 4) | field(head[2], 6, 2) << 4;
        }
        load_chunk(p, at + (bits == 5 ? 48 : 16) + 32 * pair, nibbles);
        UNROLLED for (int second = 0; second < 2; second++, scales >>= 8, minimums >>= 8) {
            Group g = {.scale = {d * to_floats(scales & 63)}};
            g.offset[0] = dmin * to_floats(minimums & 63);
            UNROLLED for (int i = 0; i < WORDS; i++) {
                g.codes[i] = field(nibbles[i], 4 * second, 4);
                if (bits == 5) g.codes[i] |= field(fifths[i], 0, 1) << 4, fifths[i] >>= 1;
            }
            add_group(p, g, (1 << bits) - 1, 1, 1, 2 + 4 * bits);
        }
    }
    return 16 + 32 * bits;
}

INLINE int q4_k(Product *p, int64_t at) { return k_quant(p, at, 4); }
INLINE int q5_k(Product *p, int64_t at) { return k_quant(p, at, 5); }

// For each four groups 64 bytes of nibbles; for each four 32 bytes of upper bits; an int8 scale for
// each half of a group; d.
INLINE int q6_k(Product *p, int64_t at) {
    ints scales[4], nibbles[2][WORDS], upper[WORDS];
    load_words(p->outputs, at + 192, scales);
    floats d = float16s(load_word(p, at + 194, 3), 1);
#pragma GCC unroll 1
    for (int four = 0; four < 2; four++) {
        load_chunk(p, at + 64 * four, nibbles[0]), load_chunk(p, at + 64 * four + 32, nibbles[1]);
        load_chunk(p, at + 128 + 32 * four, upper);
        UNROLLED for (int index = 0; index < 4; index++) {
            Group g;
            UNROLLED for (int half = 0; half < 2; half++) {
                ints scale = signed_byte_of(scales[2 * four + index / 2], index % 2 * 2 + half);
                g.scale[half] = d * to_floats(scale), g.offset[half] = -32 * g.scale[half];
            }
            UNROLLED for (int i = 0; i < WORDS; i++) {
                ints high = upper[i] << MAX(0, 4 - 2 * index) >> MAX(0, 2 * index - 4);
                g.codes[i] = field(nibbles[index % 2][i], index / 2 * 4, 4) | (high & EACH_BYTE(48));
            }
            add_group(p, g, 63, 2, 1, 27);
        }
    }
    return 210;
}

static const int8_t IQ4_VALUES[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                      1,    13,   25,  38,  53,  69,  89,  113};

// d, nibbles that index IQ4_VALUES
INLINE int iq4_nl(Product *p, int64_t at) {
    Group g = {.scale = {float16s(load_word(p, at, 0), 0)}};
    load_nibbles(p, at + 2, &g), look_up_codes(IQ4_VALUES, &g);
    return add_group(p, g, SIGNED, 1, 0, 18), 18;
}

// d, the upper 2 bits of 8 scales, their lower 4 bits, and 8 groups of such nibbles
INLINE int iq4_xs(Product *p, int64_t at) {
    ints head = load_word(p, at, 0), upper = head >> 12, lower = load_word(p, at, 1);
    floats d = float16s(head, 0);
#pragma GCC unroll 1
    for (int index = 0; index < 8; index++, upper >>= 2, lower >>= 4) {
        Group g = {.scale = {d * to_floats(((upper & 48) | (lower & 15)) - 32)}};
        load_nibbles(p, at + 8 + 16 * index, &g), look_up_codes(IQ4_VALUES, &g);
        add_group(p, g, SIGNED, 1, 0, 17);
    }
    return 136;
}

// A byte of exponent, nibbles that are E2M1 floats. Here those are doubled, and raised by 12.
INLINE int mxfp4(Product *p, int64_t at) {
    static const int8_t values[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    ints exponent = byte_of(load_word(p, at, 0), 0);
    floats scale = (floats)((exponent - 1) << 23 & (exponent > 0));
    Group g = {.scale = {scale}, .offset = {-12 * scale}};
    load_nibbles(p, at + 1, &g), look_up_codes(values, &g);
    return add_group(p, g, 24, 1, 1, 17), 17;
}

// A float32 scale whose last 9 bits are the zero point, then any number of groups.
INLINE int zero_point(Product *p, int64_t at, int bits) {
    ints head = load_word(p, at, 0);
    floats scale = (floats)(head & ~511);
    Group g = {.scale = {scale}, .offset = {scale * to_floats((bits == 8) * 128 - (head & 511))}};
    int64_t groups = p->block_weights / CHUNK;
    for (int64_t index = 0; index < groups; index++) {
        if (bits == 4) load_nibbles(p, at + 4 + 16 * index, &g);
        else load_chunk(p, at + 4 + 32 * index, g.codes);
        UNROLLED for (int i = 0; i < WORDS; i++) g.codes[i] ^= EACH_BYTE(bits == 8 ? 0x80 : 0);
        add_group(p, g, bits == 4 ? 15 : SIGNED, 1, 1, 4 * bits + 1);
    }
    return 4 + groups * 4 * bits;
}

INLINE int u4(Product *p, int64_t at) { return zero_point(p, at, 4); }
INLINE int u8(Product *p, int64_t at) { return zero_point(p, at, 8); }

// The next LANES rows are fetched while these are multiplied.
#define PRODUCT(format, block)                                                                    \
    INLINE floats block##_rows(const Weights *w, int64_t first, const Rounded *x, int rows,       \
                               float *sums) {                                                     \
        Product p = {.x = x, .rows = rows, .sums = sums, .block_weights = w->block_weights};      \
        find_outputs(w, first, p.outputs);                                                        \
        p.ahead = p.outputs[0] + LANES * w->row_bytes;                                            \
        for (int64_t at = 0, end = w->row_bytes; at < end;) at += block(&p, at);                  \
        return p.lone_sum;                                                                        \
    }                                                                                             \
    __attribute__((nonnull)) static void block##_product(const Weights *w, int64_t first,         \
                                                         const Rounded *x, int rows, float *sums) { \
        if (rows == 1) *(floats *)sums = block##_rows(w, first, x, 1, NULL);                      \
        else block##_rows(w, first, x, rows, sums);                                               \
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
