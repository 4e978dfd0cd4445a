// The operations of vectors.h for AVX2, with AVX-VNNI where there is that too.
#include <immintrin.h>

INLINE floats maximum(floats a, floats b) { return _mm256_max_ps(a, b); }
INLINE floats fused(floats a, floats b, floats c) { return _mm256_fmadd_ps(a, b, c); }
#define fused_in_place fused
INLINE ints broadcast(const void *from) { return (ints)_mm256_broadcast_ss(from); }

INLINE ints load_quads(const uint8_t *const *rows, int64_t at) {
    __m256 low = _mm256_castps128_ps256(_mm_loadu_ps((const float *)(rows[0] + at)));
    return (ints)_mm256_insertf128_ps(low, _mm_loadu_ps((const float *)(rows[4] + at)), 1);
}

INLINE floats widen_int8s(const void *from) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from)));
}

INLINE floats float16s(ints pairs, int half) {
    __m128i apart = _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
    __m256i both = _mm256_shuffle_epi8((__m256i)pairs, _mm256_broadcastsi128_si256(apart));
    both = _mm256_permute4x64_epi64(both, 0xd8);
    return _mm256_cvtph_ps(half ? _mm256_extracti128_si256(both, 1) : _mm256_castsi256_si128(both));
}

INLINE ints look_up(const int8_t table[16], ints nibbles) {
    __m256i both = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table));
    return (ints)_mm256_shuffle_epi8(both, (__m256i)nibbles);
}

INLINE ints pair_products(ints a, ints b) { return (ints)_mm256_madd_epi16((__m256i)a, (__m256i)b); }

#ifdef __AVXVNNI__
#define add_quads(sums, a, b) (ints) _mm256_dpbusd_avx_epi32((__m256i)(sums), (__m256i)(a), (__m256i)(b))
#define add_pairs(sums, a, b) (ints) _mm256_dpwssd_avx_epi32((__m256i)(sums), (__m256i)(a), (__m256i)(b))
#else
#define add_pairs(sums, a, b) ((ints)((uints)(sums) + (uints)pair_products(a, b)))
#define byte_pairs(a, b) (shorts) _mm256_maddubs_epi16((__m256i)(a), (__m256i)(b))
#define magnitudes(a) (ints) _mm256_abs_epi8((__m256i)(a))
#define with_signs(a, signs) (ints) _mm256_sign_epi8((__m256i)(a), (__m256i)(signs))
#endif
