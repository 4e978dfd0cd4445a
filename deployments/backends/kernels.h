// What the CPU kernels share.
#include <stdint.h>
#include <string.h>

typedef struct {
    const void *panels;
    const float *bias, *scales; // padded to whole panels; only one-byte weights have scales
    int64_t inputs, outputs, weight_bytes;
} Weights;

// y = x W^T + bias, shared among the threads of a parallel region. They leave without waiting.
void multiply(const Weights *w, const float *x, float *y, int64_t rows);

// e^x to float32's precision, for x in [-87, 87]. Unlike expf, it vectorises.
static inline float exponential(float x) {
    x = x < -87 ? -87 : x > 87 ? 87 : x;
    float shifted = x * 1.44269504f + 12582912.f; // its low bits are now x / ln 2, rounded
    float n = shifted - 12582912.f, r = x - n * 0.693359375f + n * 2.12194440e-4f;
    float tail = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)));
    uint32_t bits;
    memcpy(&bits, &shifted, sizeof bits);
    bits = (bits + 127) << 23;
    float power_of_two;
    memcpy(&power_of_two, &bits, sizeof bits);
    return power_of_two * (1 + r * (1 + r * (0.5f + r * (1.f / 6 + r * tail))));
}

// Of scale × row, in place. The scale is positive.
static inline void softmax(float *row, int64_t length, float scale) {
    float peak = row[0], total = 0;
#pragma omp simd reduction(max : peak)
    for (int64_t i = 0; i < length; i++) peak = row[i] > peak ? row[i] : peak;
#pragma omp simd reduction(+ : total)
    for (int64_t i = 0; i < length; i++) {
        // The floor is far below rounding, and keeps later products from becoming slow subnormals.
        float x = (row[i] - peak) * scale;
        total += row[i] = exponential(x < -50 ? -50 : x);
    }
    for (int64_t i = 0; i < length; i++) row[i] *= 1 / total;
}
