// The operations of vectors.h for AVX-512, with VNNI and bfloat16 where there are those too.
#include <immintrin.h>
#pragma GCC target("prefer-vector-width=512")

INLINE floats maximum(floats a, floats b) { return _mm512_max_ps(a, b); }
INLINE floats fused(floats a, floats b, floats c) { return _mm512_fmadd_ps(a, b, c); }

// Left to itself, gcc writes a tile's sums to other registers and copies them back.
INLINE floats fused_in_place(floats a, floats b, floats sum) {
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

INLINE ints broadcast(const void *from) { return (ints){0} + *(const word *)from; }

INLINE ints load_quads(const uint8_t *const *rows, int64_t at) {
    __m512i all = _mm512_castsi128_si512(_mm_loadu_si128((const void *)(rows[0] + at)));
    all = _mm512_inserti32x4(all, _mm_loadu_si128((const void *)(rows[4] + at)), 1);
    all = _mm512_inserti32x4(all, _mm_loadu_si128((const void *)(rows[8] + at)), 2);
    return (ints)_mm512_inserti32x4(all, _mm_loadu_si128((const void *)(rows[12] + at)), 3);
}

INLINE floats widen_int8s(const void *from) {
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from)));
}

INLINE floats float16s(ints pairs, int half) {
    return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)(pairs >> 16 * half)));
}

INLINE ints look_up(const int8_t table[16], ints nibbles) {
    __m512i all = _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table));
    return (ints)_mm512_shuffle_epi8(all, (__m512i)nibbles);
}

INLINE ints pair_products(ints a, ints b) { return (ints)_mm512_madd_epi16((__m512i)a, (__m512i)b); }

#ifdef __AVX512VNNI__
#define add_quads(sums, a, b) (ints) _mm512_dpbusd_epi32((__m512i)(sums), (__m512i)(a), (__m512i)(b))
#define add_pairs(sums, a, b) (ints) _mm512_dpwssd_epi32((__m512i)(sums), (__m512i)(a), (__m512i)(b))
#else
#define byte_pairs(a, b) (shorts) _mm512_maddubs_epi16((__m512i)(a), (__m512i)(b))
#define magnitudes(a) (ints) _mm512_abs_epi8((__m512i)(a))
INLINE ints with_signs(ints a, ints signs) {
    bytes is_negative = (bytes)signs < 0;
    return (ints)(((bytes)a ^ is_negative) - is_negative);
}
#endif

// Processors with AMX have this instruction too, but run it at half the rate of float32.
#if defined(__AVX512BF16__) && !defined(__AMX_BF16__) && !defined(dot_pairs)
#define dot_pairs(sums, a, b) _mm512_dpbf16_ps(sums, (__m512bh)(a), (__m512bh)(b))
#endif
