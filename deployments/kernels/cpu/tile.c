// The register tile of kernels.h, compiled once for each format and number of rows.
#include "kernels.h"

#ifdef dot_pairs
#define HAS_DOT_PAIRS
int has_bfloat16_dot = 1;
#else
int has_bfloat16_dot = 0;
#define dot_pairs(sums, a, b) ((void)(a), sums) // never reached
#endif

#ifdef add_pairs
int has_int16_dot = 1;
#else
int has_int16_dot = 0;
#define add_pairs(sums, a, b) ((ints)((uints)(sums) + (uints)pair_products(a, b)))
#endif

#define PAIR_BYTES(format) (2 * COLUMNS * ELEMENT_BYTES(format))

// The weights of input 0 or 1 of a pair, for one half of the panel's columns.
INLINE floats widen(Format format, const void *pair, int input, int half) {
    const ints *words = pair;
    if (format == F32) return (floats)words[2 * input + half];
    if (format == F16) return float16s(words[half], input);
    if (format == BF16) return bfloat16s(words[half], input);
    return widen_int8s((const int8_t *)pair + (2 * input + half) * LANES);
}

INLINE void widen_pairs(Format format, const char *pair, int64_t inputs, floats *to) {
    for (int64_t k = 0; k < inputs; k += 2, pair += PAIR_BYTES(format)) {
        floats wide[4];
        UNROLLED for (int i = 0; i < 4; i++) wide[i] = widen(format, pair, i / 2, i % 2);
        UNROLLED for (int i = 0; i < 4; i++) *to++ = wide[i];
    }
}

void widen_panel(Format format, const void *panel, int64_t inputs, floats *to) {
    if (format == F16) widen_pairs(F16, panel, inputs, to);
    if (format == BF16) widen_pairs(BF16, panel, inputs, to);
    if (format == INT8) widen_pairs(INT8, panel, inputs, to);
}

// All but `t` are constants after inlining, so the sums live in registers.
INLINE void tile(Format format, int rows, int panels, int lines, const Tile *t) {
    const char *pair = t->panel, *ahead = t->ahead;
    floats low[TILE_ROWS], high[TILE_ROWS];
    UNROLLED for (int r = 0; r < rows * panels; r++) low[r] = high[r] = (floats){0};
    if (t->kept) {
        UNROLLED for (int r = 0; r < rows; r++) {
            low[r] = ((floats *)t->sums[r])[0] * t->kept[r];
            high[r] = ((floats *)t->sums[r])[1] * t->kept[r];
        }
    }
    for (int64_t chunk = 0; chunk < t->chunks; chunk++) {
        const float *x = t->x + chunk * t->chunk_stride;
        for (int64_t at = 0; at < t->later.bytes; at += LINE_BYTES)
            __builtin_prefetch(t->later.start + chunk * t->later.bytes + at, 0, 2);
#pragma GCC unroll 1
        for (int k = 0; k < CHUNK / 2; k++, pair += PAIR_BYTES(format), ahead += t->ahead_step) {
            UNROLLED for (int i = 0; i < lines * panels; i++)
                __builtin_prefetch(ahead + i / lines * t->twin + i % lines * LINE_BYTES, 0, 2);
            if (rows > 6 && format != BF16_DOT) // so tall a tile would wait for x's next chunk
                UNROLLED for (int i = 0; i < 2; i++)
                    __builtin_prefetch(x + t->chunk_stride + (2 * k + i) * LINE_BYTES / sizeof(float));
            UNROLLED for (int i = 0; i < 2 * panels; i++) {
                if (format == BF16_DOT) continue;
                int input = i % 2, top = i / 2 * rows;
                const char *from = pair + i / 2 * t->twin;
                floats first = widen(format, from, input, 0), second = widen(format, from, input, 1);
                UNROLLED for (int r = top; r < top + rows; r++) {
                    floats own = splat(x[(r - top) * CHUNK + 2 * k + input]);
                    low[r] = fused_in_place(own, first, low[r]);
                    high[r] = fused_in_place(own, second, high[r]);
                }
            }
            if (format != BF16_DOT) continue;
            UNROLLED for (int r = 0; r < rows; r++) {
                ints both = (ints){0} + ((const word *)x)[r * STAGED_WORDS(format) + k];
                low[r] = dot_pairs(low[r], both, ((const ints *)pair)[0]);
                high[r] = dot_pairs(high[r], both, ((const ints *)pair)[1]);
            }
        }
    }
    floats *sums = (floats *)t->sums;
    UNROLLED for (int r = 0; r < rows * panels; r++)
        sums[r * CHUNK / LANES] = low[r], sums[r * CHUNK / LANES + 1] = high[r];
}

// Both operands are scaled so that no whole sum overflows. One may wrap around on its way there.
INLINE void int16_tile(int rows, const Tile *t) {
    const ints *pair = t->panel;
    const char *ahead = t->ahead;
    ints low[TILE_ROWS], high[TILE_ROWS];
    UNROLLED for (int r = 0; r < rows; r++) low[r] = high[r] = (ints){0};
    for (int64_t chunk = 0; chunk < t->chunks; chunk++) {
        const float *x = t->x + chunk * t->chunk_stride;
#pragma GCC unroll 1
        for (int k = 0; k < CHUNK / 2; k++, pair += 2, ahead += t->ahead_step) {
            __builtin_prefetch(ahead, 0, 2);
            UNROLLED for (int r = 0; r < rows; r++) {
                ints both = broadcast(x + r * STAGED_WORDS(INT16) + k);
                low[r] = add_pairs(low[r], both, pair[0]), high[r] = add_pairs(high[r], both, pair[1]);
            }
        }
    }
    UNROLLED for (int r = 0; r < rows; r++) {
        floats *sums = (floats *)t->sums[r];
        sums[0] = to_floats(low[r]) * t->scales[r], sums[1] = to_floats(high[r]) * t->scales[r];
    }
}

#define ROWS(n)                                                                     \
    case n:                                                                         \
        if (format == INT16) int16_tile(MIN(n, TILE_ROWS), t);                      \
        else if (n <= TWIN_ROWS && t->twin) tile(format, MIN(n, TWIN_ROWS), 2, lines, t); \
        else if (n <= TILE_ROWS) tile(format, MIN(n, TILE_ROWS), 1, lines, t);      \
        break;

// `lines` of memory are prefetched for each pair of inputs.
INLINE void tile_of_any_rows(Format format, int rows, int lines, const Tile *t) {
    switch (rows) {
        ROWS(1) ROWS(2) ROWS(3) ROWS(4) ROWS(5) ROWS(6)
        ROWS(7) ROWS(8) ROWS(9) ROWS(10) ROWS(11) ROWS(12)
    }
}

#define FORMAT(name) \
    case name: return tile_of_any_rows(name, rows, CEIL_DIV(PAIR_BYTES(name), LINE_BYTES), t);

void multiply_tile(Format format, int rows, const Tile *t) {
    if (format == F32 && t->ahead_step <= LINE_BYTES) return tile_of_any_rows(F32, rows, 1, t);
    switch (format) {
        FORMAT(F32) FORMAT(F16) FORMAT(BF16) FORMAT(INT16) FORMAT(INT8)
#ifdef HAS_DOT_PAIRS
        FORMAT(BF16_DOT)
#endif
    default: break;
    }
}
