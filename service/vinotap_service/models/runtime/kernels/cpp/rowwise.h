// What lies between the matrix products. Each works on one row, whose sizes are multiples of 16, and may do so in
// place.
#pragma once

#include <cmath>

#include "simd.h"

namespace vinotap {

// `others` has `period` values, and is repeated along the row.
template <class Operation>
void combine(float* to, const float* values, int width, const float* others, int period, Operation operation) {
    for (int start = 0; start < width; start += period) {
        for (int at = 0; at < period; at += kLanes) {
            store(to + start + at, operation(load<Floats>(values + start + at), load<Floats>(others + at)));
        }
    }
}

inline void swish(float* to, const float* values, int width) {
    for (int at = 0; at < width; at += kLanes) {
        const Floats x = load<Floats>(values + at);
        store(to + at, x / (1.0f + exp(-x)));
    }
}

// The tanh form, written with an exponential.
inline void gelu(float* to, const float* values, int width) {
    for (int at = 0; at < width; at += kLanes) {
        const Floats x = load<Floats>(values + at);
        store(to + at, x / (1.0f + exp(x * fma(x * x, splat(-0.0713548163f), splat(-1.5957691216f)))));
    }
}

// The exact form, by formula 7.1.28 of Abramowitz and Stegun, which has erfc to within 3e-7.
inline void gelu_erf(float* to, const float* values, int width) {
    for (int at = 0; at < width; at += kLanes) {
        const Floats x = load<Floats>(values + at), size = Floats(Ints(x) & INT32_MAX);
        const Floats z = -larger(size * -0.707106781f, splat(-5.0f));  // beyond that, erfc is below 1e-11
        Floats series = splat(0.0000430638f);
        UNROLLED for (float term : {0.0002765672f, 0.0001520143f, 0.0092705272f, 0.0422820123f, 0.0705230784f, 1.0f})
            series = fma(series, z, splat(term));
        UNROLLED for (int squarings = 0; squarings < 4; ++squarings) series *= series;
        store(to + at, 0.5f * (x + size) - 0.707106781f * z / series);
    }
}

// Each run of `size` values gets a root mean square of 1.
inline void rms_norm(float* to, const float* values, int width, int size, float epsilon) {
    for (int start = 0; start < width; start += size) {
        Floats squares = {};
        for (int at = start; at < start + size; at += kLanes) {
            squares = fma(load<Floats>(values + at), load<Floats>(values + at), squares);
        }
        const float factor = 1 / std::sqrt(sum_of(squares) / size + epsilon);
        for (int at = start; at < start + size; at += kLanes) store(to + at, load<Floats>(values + at) * factor);
    }
}

// Each run of `size` values gets a mean of 0.
inline void centre(float* to, const float* values, int width, int size) {
    for (int start = 0; start < width; start += size) {
        Floats sums = {};
        for (int at = start; at < start + size; at += kLanes) sums += load<Floats>(values + at);
        const float mean = sum_of(sums) / size;
        for (int at = start; at < start + size; at += kLanes) store(to + at, load<Floats>(values + at) - mean);
    }
}

// Rotary position embedding: each head of `size` values has its first half turned against its second.
inline void rotate(float* to, const float* values, int width, int size, const float* cosines, const float* sines) {
    for (int start = 0; start < width; start += size) {
        for (int low = 0, high = size / 2; high < size; low += kLanes, high += kLanes) {
            const Floats x = load<Floats>(values + start + low), y = load<Floats>(values + start + high);
            store(to + start + low, fma(x, load<Floats>(cosines + low), -y * load<Floats>(sines + low)));
            store(to + start + high, fma(y, load<Floats>(cosines + high), x * load<Floats>(sines + high)));
        }
    }
}

}  // namespace vinotap
