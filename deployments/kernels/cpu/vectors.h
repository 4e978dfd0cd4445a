// The widest vectors of the processor, and the operations that gcc's vector extension lacks.
#include <stdint.h>
#include <string.h>
#ifdef __SSE2__
#include <immintrin.h>
#endif

#if defined(__AVX512F__)
#pragma GCC target("prefer-vector-width=512")
#define LANES 16
#define LANE_INDEXES 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
#elif defined(__AVX__)
#define LANES 8
#define LANE_INDEXES 0, 1, 2, 3, 4, 5, 6, 7
#else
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
typedef int32_t ints __attribute__((vector_size(4 * LANES), aligned(2), may_alias));
typedef int32_t word __attribute__((may_alias)); // a float, or a pair of 16-bit numbers

// sums + a.high × b.high + a.low × b.low, for a pair of bfloat16s in each lane. Processors with AMX
// have the instruction too, but run it at half the rate of float32 multiply-adds.
#if defined(__AVX512BF16__) && !defined(__AMX_BF16__) && !defined(dot_pairs)
#define dot_pairs(sums, a, b) _mm512_dpbf16_ps(sums, (__m512bh)(a), (__m512bh)(b))
#endif

INLINE floats splat(float x) { return x - (floats){0}; }
INLINE floats low_bfloat16s(ints pairs) { return (floats)(pairs << 16); }
INLINE floats high_bfloat16s(ints pairs) { return (floats)(pairs & ~0xffff); }
INLINE floats choose(ints mask, floats yes, floats no) {
    return (floats)((mask & (ints)yes) | (~mask & (ints)no));
}

// b, where either is NaN.
INLINE floats maximum(floats a, floats b) {
#if LANES == 16
    return _mm512_max_ps(a, b);
#elif LANES == 8
    return _mm256_max_ps(a, b);
#else
    return choose(a > b, a, b);
#endif
}

// The largest lane, in every lane.
INLINE floats largest(floats x) {
    UNROLLED for (int step = LANES / 2; step; step /= 2)
        x = maximum(x, __builtin_shuffle(x, (ints){LANE_INDEXES} ^ step));
    return x;
}

// a0 b0 a1 b1 ..., from the first or the second half of both.
INLINE ints interleave(ints a, ints b, int half) {
    ints lane = {LANE_INDEXES};
    return __builtin_shuffle(a, b, (lane >> 1) + (lane & 1) * LANES + half * LANES / 2);
}

INLINE void transpose(ints rows[LANES]) {
    UNROLLED for (int round = 1; round < LANES; round *= 2) {
        ints next[LANES];
        UNROLLED for (int i = 0; i < LANES; i++)
            next[i] = interleave(rows[i / 2], rows[i / 2 + LANES / 2], i % 2);
        UNROLLED for (int i = 0; i < LANES; i++) rows[i] = next[i];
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

// Rounds to nearest even, as torch does.
INLINE void to_bfloat16(const float *restrict from, int64_t count, void *restrict to) {
    typedef uint16_t bfloat16 __attribute__((may_alias));
#pragma omp simd
    for (int64_t i = 0; i < count; i++) {
        uint32_t bits = ((const word *)from)[i], rounded = bits + 0x7fff + (bits >> 16 & 1);
        ((bfloat16 *)to)[i] = ((bits & INT32_MAX) > 0x7f800000 ? 0x7fc00000 : rounded) >> 16;
    }
}
