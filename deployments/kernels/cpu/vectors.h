// The widest vectors of the processor, and the operations that gcc's vector extension lacks.
//
// The file for its instruction set, in isa/, defines these:
//   maximum(a, b)           b, where either is NaN
//   fused(a, b, c)          a × b + c, where gcc must not choose which product to round
//   fused_in_place(a, b, c) the same, for a sum that is to stay in c's register
//   broadcast(from)         four bytes, in every lane
//   load_quads(rows, at)    16 bytes each from rows[0], rows[4] and so on
//   widen_int8s(from)       a float for each of LANES bytes
//   float16s(pairs, half)   each lane's low or high float16
//   look_up(table, nibbles) for each byte
//   pair_products(a, b)     a.low × b.low + a.high × b.high, for a pair of int16s in each lane
// For each lane's four unsigned bytes times four signed ones, it has `add_quads`, or else
// `byte_pairs`, `magnitudes` and `with_signs`. It may have `dot_pairs`, which is
// sums + a.high × b.high + a.low × b.low for a pair of bfloat16s in each lane. It has `add_pairs`,
// which is sums + pair_products(a, b), if that is faster than two multiply-adds of floats.
#include <stdint.h>
#include <string.h>

#if defined(__AVX512BW__)
#define ISA "isa/avx512.h"
#define LANES 16
#define LANE_INDEXES 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
#elif defined(__AVX2__) && defined(__F16C__) && defined(__FMA__)
#define ISA "isa/avx2.h"
#define LANES 8
#define LANE_INDEXES 0, 1, 2, 3, 4, 5, 6, 7
#else
#define ISA "isa/portable.h"
#define LANES 4
#define LANE_INDEXES 0, 1, 2, 3
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define LOG2_E 1.44269504f

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ints __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef uint32_t uints __attribute__((vector_size(4 * LANES)));
typedef int16_t shorts __attribute__((vector_size(4 * LANES)));
typedef int8_t bytes __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
typedef int32_t word __attribute__((may_alias)); // a float, or a pair of 16-bit numbers

INLINE floats splat(float x) { return x - (floats){0}; }
INLINE floats to_floats(ints x) { return __builtin_convertvector(x, floats); }
INLINE floats bfloat16s(ints pairs, int half) { return half ? (floats)(pairs & ~0xffff) : (floats)(pairs << 16); }
INLINE ints byte_of(ints x, int index) { return (ints)((uints)x >> 8 * index) & 0xff; }
INLINE ints signed_byte_of(ints x, int index) { return x << (24 - 8 * index) >> 24; }
INLINE floats choose(ints mask, floats yes, floats no) {
    return (floats)((mask & (ints)yes) | (~mask & (ints)no));
}

#include ISA

INLINE floats minimum(floats a, floats b) { return -maximum(-a, -b); }

// The largest lane, in every lane.
INLINE floats largest(floats x) {
    UNROLLED for (int step = LANES / 2; step; step /= 2)
        x = maximum(x, __builtin_shuffle(x, (ints){LANE_INDEXES} ^ step));
    return x;
}

// The sum of the lanes, in every lane.
INLINE floats lane_sum(floats x) {
    UNROLLED for (int step = LANES / 2; step; step /= 2)
        x += __builtin_shuffle(x, (ints){LANE_INDEXES} ^ step);
    return x;
}

// a0 b0 a1 b1 ..., from the first or the second half of both.
INLINE ints interleave(ints a, ints b, int half) {
    ints lane = {LANE_INDEXES};
    return __builtin_shuffle(a, b, (lane >> 1) + (lane & 1) * LANES + half * LANES / 2);
}

// Transposes 16 bytes of each of LANES rows: words[i] has word i of row r in lane r.
INLINE void load_words(const uint8_t *const *rows, int64_t at, ints words[4]) {
    ints lane = {LANE_INDEXES}, quad = lane & ~3, pairs[4];
    UNROLLED for (int i = 0; i < 4; i++) {
        ints a = load_quads(rows + (i & 2), at), b = load_quads(rows + (i & 2) + 1, at);
        pairs[i] = __builtin_shuffle(a, b, quad + (lane >> 1 & 1) + (lane & 1) * LANES + i % 2 * 2);
    }
    UNROLLED for (int i = 0; i < 4; i++) {
        ints mask = quad + (lane & 1) + (lane >> 1 & 1) * LANES + i % 2 * 2;
        words[i] = __builtin_shuffle(pairs[i / 2], pairs[2 + i / 2], mask);
    }
}

// 2^x to float32's precision, for finite x up to 127. Below 2^-72 it is 0, which keeps later
// products from becoming slow subnormals.
INLINE floats power_of_two(floats x) {
    const float shift = 12582912 + 127; // adding it leaves the biased exponent in the low bits
    floats shifted = x + shift, whole = shifted - shift, r = x - whole;
    floats tail = 0.05550411f + r * (0.00961813f + r * (0.00133336f + r * 0.00015404f));
    floats part = 1 + r * (0.69314718f + r * (0.24022651f + r * tail));
#if LANES == 16
    return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(-72), _CMP_NLE_UQ), part, whole);
#else
    return part * (floats)(((ints)shifted << 23) & (x > -72));
#endif
}

// x times the sigmoid of `gate`.
INLINE floats gated(floats x, floats gate) {
    return x / (1 + power_of_two(maximum(splat(-80), -maximum(splat(-72), gate * LOG2_E))));
}

// Up to LANES floats of the `count` that are left.
INLINE floats load_some(const float *from, int64_t count) {
    floats x = {0};
    if (count >= LANES) return *(const floats *)from;
    memcpy(&x, from, count * sizeof(float));
    return x;
}

INLINE void store_some(float *to, int64_t count, floats x) {
    if (count >= LANES) *(floats *)to = x;
    else memcpy(to, &x, count * sizeof(float));
}

typedef uint16_t half_word __attribute__((may_alias));

// These two round to nearest even, as torch does.
INLINE void to_bfloat16(const float *restrict from, int64_t count, void *restrict to) {
#pragma omp simd
    for (int64_t i = 0; i < count; i++) {
        uint32_t bits = ((const word *)from)[i], rounded = bits + 0x7fff + (bits >> 16 & 1);
        ((half_word *)to)[i] = ((bits & INT32_MAX) > 0x7f800000 ? 0x7fc00000 : rounded) >> 16;
    }
}

INLINE void to_float16(const float *restrict from, int64_t count, void *restrict to) {
#pragma omp simd
    for (int64_t i = 0; i < count; i++) {
        int32_t bits = ((const word *)from)[i], size = bits & INT32_MAX;
        int32_t normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
        int32_t subnormal = __builtin_rintf(MIN(__builtin_fabsf(from[i]), 1) * 0x1p24f);
        int32_t finite = size < 113 << 23 ? subnormal : MIN(normal, 0x7c00);
        ((half_word *)to)[i] = (bits >> 16 & 0x8000) | (size > 0x7f800000 ? 0x7e00 : finite);
    }
}
