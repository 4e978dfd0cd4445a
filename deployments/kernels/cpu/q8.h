// The product with Q8 weights, for linear.c. It is done in integers, which take half the
// instructions: each GROUP of a row of x is first rounded to 16 bits, with a scale of its own.

#define GROUP CHUNK
#define Q8_TILE_ROWS 6 // each row has integer sums as well as float ones

typedef struct __attribute__((may_alias)) {
    union {
        int16_t codes[GROUP];
        int32_t pairs[GROUP / 2];
    };
    float scale;
} Group;

static void round_groups(const float *restrict x, int64_t count, Group *restrict to) {
    for (; count; count--, x += GROUP, to++) {
        // Compared as integers, a NaN is the largest, and so it reaches the result.
        union { uint32_t bits[GROUP]; float values[GROUP]; } all;
        union { uint32_t bits; float value; } largest = {0};
        memcpy(&all, x, sizeof all);
#pragma GCC unroll 1 // unrolled, it would not be vectorised
        for (int i = 0; i < GROUP; i++) largest.bits = MAX(largest.bits, all.bits[i] & INT32_MAX);
        float inverse = INT16_MAX / MAX(largest.value, 1e-30f);
        for (int i = 0; i < GROUP; i++) to->codes[i] = (int32_t)__builtin_rintf(x[i] * inverse);
        to->scale = largest.value / INT16_MAX;
    }
}

// `to_pairs` widens two codes for each lane. `add_products` adds both products to each lane's sum.
#if defined(__AVX512BW__)
INLINE ints to_pairs(const void *from) { return (ints)_mm512_cvtepi8_epi16(_mm256_loadu_si256(from)); }
INLINE ints add_products(ints sums, ints a, ints b) {
#ifdef __AVX512VNNI__
    return (ints)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
#else
    return sums + (ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#endif
}
#elif defined(__AVX2__) && LANES == 8
INLINE ints to_pairs(const void *from) { return (ints)_mm256_cvtepi8_epi16(_mm_loadu_si128(from)); }
INLINE ints add_products(ints sums, ints a, ints b) {
    sums += (ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
    __asm__("" : "+x"(sums)); // or gcc regroups the additions, and runs out of registers
    return sums;
}
#else
typedef int8_t narrow __attribute__((vector_size(2 * LANES), aligned(1), may_alias));
typedef int16_t halves __attribute__((vector_size(4 * LANES)));
INLINE ints to_pairs(const void *from) { return (ints)__builtin_convertvector(*(narrow *)from, halves); }
INLINE ints add_products(ints sums, ints a, ints b) {
    return sums + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
}
#endif

// The tile's x is [row][group], its panel [pair of inputs][column][2], and `scales` [group][column].
INLINE void q8_tile(int rows, const Tile *t, const floats *scales) {
    const Group *x = (const Group *)t->x;
    const int8_t *codes = t->panel;
    const char *ahead = t->ahead;
    int64_t groups = t->chunks;
    floats out[Q8_TILE_ROWS][2];
    for (int r = 0; r < rows; r++) out[r][0] = out[r][1] = (floats){0};
    for (const Group *end = x + groups; x < end; x++, scales += 2) {
        ints low[Q8_TILE_ROWS], high[Q8_TILE_ROWS];
        for (int r = 0; r < rows; r++) low[r] = high[r] = (ints){0};
        __builtin_prefetch(scales + 16, 0, 2), __builtin_prefetch(scales + 17, 0, 2);
        for (int k = 0; k < GROUP / 2; k++, codes += 2 * COLUMNS, ahead += 2 * t->ahead_step) {
            __builtin_prefetch(ahead, 0, 2);
            ints first = to_pairs(codes), second = to_pairs(codes + COLUMNS);
            for (int r = 0; r < rows; r++) {
                ints pair = (ints){0} + x[r * groups].pairs[k];
                low[r] = add_products(low[r], first, pair);
                high[r] = add_products(high[r], second, pair);
            }
        }
        for (int r = 0; r < rows; r++) {
            out[r][0] += __builtin_convertvector(low[r], floats) * scales[0] * x[r * groups].scale;
            out[r][1] += __builtin_convertvector(high[r], floats) * scales[1] * x[r * groups].scale;
        }
    }
    for (int r = 0; r < rows; r++) memcpy(t->sums[r], out[r], sizeof out[r]);
}

static void multiply_q8_tile(int rows, const Tile *t, const floats *scales) {
    switch (rows) { // compiled once for each
    case 1: q8_tile(1, t, scales); break;
    case 2: q8_tile(2, t, scales); break;
    case 3: q8_tile(3, t, scales); break;
    case 4: q8_tile(4, t, scales); break;
    case 5: q8_tile(5, t, scales); break;
    default: q8_tile(6, t, scales);
    }
}
