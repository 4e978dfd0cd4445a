// The register tile of kernels.h, compiled once for each format and number of rows.
#include "kernels.h"

#ifdef dot_pairs
const int has_bfloat16_dot = 1;
#else
const int has_bfloat16_dot = 0;
#define dot_pairs(sums, a, b) ((void)(a), sums) // never reached
#endif

typedef int8_t codes __attribute__((vector_size(LANES), aligned(1), may_alias));

// The weights of input 0 or 1 of a pair, for one half of the panel's columns.
INLINE floats widen(Format format, const void *pair, int input, int half) {
    const ints *words = pair;
    if (format == FLOAT32) return (floats)words[2 * input + half];
    if (format == BFLOAT16) return input ? high_bfloat16s(words[half]) : low_bfloat16s(words[half]);
    const void *from = (const codes *)pair + 2 * input + half;
#if defined(__AVX512F__) // gcc converts them one by one if left to itself
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from)));
#elif defined(__AVX2__)
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from)));
#else
    return __builtin_convertvector(*(const codes *)from, floats);
#endif
}

// `format` and `rows` are constants after inlining, so the sums live in registers.
INLINE void tile(Format format, int rows, const Tile *t) {
    const int64_t pair_bytes = 2 * COLUMNS * (format == FLOAT32 ? 4 : format == INT8 ? 1 : 2);
    const char *pair = t->panel, *ahead = t->ahead;
    floats low[TILE_ROWS], high[TILE_ROWS];
    UNROLLED for (int r = 0; r < rows; r++) low[r] = high[r] = (floats){0};
    if (t->kept) {
        UNROLLED for (int r = 0; r < rows; r++) {
            low[r] = ((floats *)t->sums[r])[0] * t->kept[r];
            high[r] = ((floats *)t->sums[r])[1] * t->kept[r];
        }
    }
    for (int64_t chunk = 0; chunk < t->chunks; chunk++) {
        const float *x = t->x + chunk * t->chunk_stride;
#pragma GCC unroll 1
        for (int k = 0; k < CHUNK / 2; k++, pair += pair_bytes) {
            UNROLLED for (int input = 0; input < 2; input++) {
                __builtin_prefetch(ahead, 0, 2);
                if (format == FLOAT32) __builtin_prefetch(ahead + t->ahead_step / 2, 0, 2);
                ahead += t->ahead_step;
                if (format == BFLOAT16_DOT) continue;
                floats first = widen(format, pair, input, 0), second = widen(format, pair, input, 1);
                UNROLLED for (int r = 0; r < rows; r++) {
                    low[r] += x[r * CHUNK + 2 * k + input] * first;
                    high[r] += x[r * CHUNK + 2 * k + input] * second;
                }
            }
            if (format != BFLOAT16_DOT) continue;
            UNROLLED for (int r = 0; r < rows; r++) {
                ints both = (ints){0} + ((const word *)x)[r * STAGED_WORDS(format) + k];
                low[r] = dot_pairs(low[r], both, ((const ints *)pair)[0]);
                high[r] = dot_pairs(high[r], both, ((const ints *)pair)[1]);
            }
        }
    }
    floats *sums = (floats *)t->sums;
    UNROLLED for (int r = 0; r < rows; r++)
        sums[r * CHUNK / LANES] = low[r], sums[r * CHUNK / LANES + 1] = high[r];
}

#define ROWS(n) case n: if (n <= TILE_ROWS) tile(format, MIN(n, TILE_ROWS), t); break;

INLINE void tile_of_any_rows(Format format, int rows, const Tile *t) {
    switch (rows) {
        ROWS(1) ROWS(2) ROWS(3) ROWS(4) ROWS(5) ROWS(6)
        ROWS(7) ROWS(8) ROWS(9) ROWS(10) ROWS(11) ROWS(12)
    }
}

void multiply_tile(Format format, int rows, const Tile *t) {
    if (format == FLOAT32) tile_of_any_rows(FLOAT32, rows, t);
    if (format == BFLOAT16) tile_of_any_rows(BFLOAT16, rows, t);
    if (format == INT8) tile_of_any_rows(INT8, rows, t);
    if (format == BFLOAT16_DOT && has_bfloat16_dot) tile_of_any_rows(BFLOAT16_DOT, rows, t);
}
