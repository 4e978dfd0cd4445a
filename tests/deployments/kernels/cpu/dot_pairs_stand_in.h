// VDPBF16PS in software, as Intel's manual defines it: the odd pair's product is added first, each
// sum is rounded to nearest even, and subnormal inputs and results are zero.
#include <stdint.h>
#include <string.h>

static inline float flushed(float x) { return __builtin_fabsf(x) < 0x1p-126f ? 0 * x : x; }

static inline float element(uint32_t pair, int odd) {
    uint32_t bits = odd ? pair & 0xffff0000u : pair << 16;
    float x;
    memcpy(&x, &bits, sizeof x);
    return flushed(x);
}

static __attribute__((noinline, unused)) void dot_lanes(void *sums, void *a, void *b, int lanes) {
    for (int i = 0; i < lanes; i++) {
        float sum;
        uint32_t x, y;
        memcpy(&sum, (char *)sums + 4 * i, 4);
        memcpy(&x, (char *)a + 4 * i, 4), memcpy(&y, (char *)b + 4 * i, 4);
        for (int odd = 1; odd >= 0; odd--)
            sum = flushed(__builtin_fmaf(element(x, odd), element(y, odd), flushed(sum)));
        memcpy((char *)sums + 4 * i, &sum, 4);
    }
}

#define dot_pairs(sums, a, b)           \
    ({                                  \
        floats s_ = sums;               \
        ints a_ = a, b_ = b;            \
        dot_lanes(&s_, &a_, &b_, LANES); \
        s_;                             \
    })
