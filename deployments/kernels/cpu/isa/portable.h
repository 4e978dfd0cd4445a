// The operations of vectors.h for any other processor, in gcc's vector extension alone.

INLINE floats maximum(floats a, floats b) { return choose(a > b, a, b); }

INLINE floats fused(floats a, floats b, floats c) {
#ifdef __FP_FAST_FMAF
    UNROLLED for (int i = 0; i < LANES; i++) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
    return c;
#else
    return a * b + c;
#endif
}

#define fused_in_place fused
INLINE ints broadcast(const void *from) { return (ints){0} + *(const word *)from; }
INLINE ints load_quads(const uint8_t *const *rows, int64_t at) { return *(const ints *)(rows[0] + at); }

INLINE floats widen_int8s(const void *from) {
    typedef int8_t codes __attribute__((vector_size(LANES), aligned(1), may_alias));
    return __builtin_convertvector(*(const codes *)from, floats);
}

INLINE floats float16s(ints pairs, int half) {
    ints bits = pairs >> 16 * half, size = bits & 0x7fff;
    ints normal = ((size << 13) + (112 << 23)) | ((size >= 0x7c00) & 0x7f800000);
    floats value = choose(size < 0x400, to_floats(size) * 0x1p-24f, (floats)normal);
    return (floats)((ints)value | (bits & 0x8000) << 16);
}

INLINE ints look_up(const int8_t table[16], ints nibbles) {
    return (ints)__builtin_shuffle(*(const bytes *)table, (bytes)nibbles);
}

INLINE ints pair_products(ints a, ints b) {
    return (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
}

INLINE ints portable_add_quads(ints sums, ints a, ints b) {
    UNROLLED for (int i = 0; i < 4; i++) sums += byte_of(a, i) * signed_byte_of(b, i);
    return sums;
}
#define add_quads portable_add_quads
