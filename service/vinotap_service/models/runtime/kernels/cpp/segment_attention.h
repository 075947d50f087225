// Attention among the tokens of one text, for a text encoder. A batch's texts lie end to end with no padding, so a
// text's result does not depend on the others. Texts are too short for full_attention.h's packing to pay.
#pragma once

#include <memory>

#include "attention.h"
#include "packing.h"

namespace vinotap {

// One head of one text. Its tokens lie `stride` apart.
class SegmentHead {
public:
    // Keys become panels of [head size][kPanel tokens], and values panels of [tokens][kPanel of the head size].
    SegmentHead(int length, int size, int stride, const float* keys, const float* values)
        : length_(length),
          padded_(ceil_div(length, kPanel) * kPanel),
          size_(size),
          stride_(stride),
          memory_(new Floats[(2 * size + kRows) * padded_ / kLanes]),
          keys_(reinterpret_cast<float*>(memory_.get())),
          values_(keys_ + size * padded_),
          scores_(values_ + size * padded_) {
        std::fill_n(keys_ + (padded_ - kPanel) * size, kPanel * size, 0.0f);
        for (int token = 0; token < length; ++token, keys += stride, values += stride) {
            float* column = keys_ + token / kPanel * kPanel * size + token % kPanel;
            UNROLLED for (int at = 0; at < size; ++at) column[at * kPanel] = keys[at];
            for (int at = 0; at < size; at += kPanel)
                std::memcpy(values_ + at * length + token * kPanel, values + at, kPanel * sizeof(float));
        }
    }

    // `bias`, if any, is added to the scores. It points at the entry for a key at the query's own position.
    void attend(const float* queries, int count, float scale, const float* bias, float* results) {
        for (int first = 0; first < count; first += kRows) {
            with_constant<kRows>(std::min(kRows, count - first), [&](auto rows) {
                for (int key = 0; key < padded_; key += kPanel)
                    product<rows>(queries + first * stride_, stride_, keys_ + key * size_, size_, scores_ + key, padded_);
                float factors[rows];
                for (int row = 0; row < rows; ++row)
                    factors[row] = 1 / exponentiate(scores_ + row * padded_, scale, bias ? bias - first - row : bias);
                float* to = results + first * stride_;
                for (int at = 0; at < size_; at += kPanel)
                    product<rows>(scores_, padded_, values_ + at * length_, length_, to + at, stride_, factors);
            });
        }
    }

private:
    static constexpr int kRows = VECTOR_BITS == 512 ? 12 : 6;  // their sums take three quarters of the registers

    template <int kHeight>
    static void product(const float* rows, int stride, const float* panel, int depth, float* to, int to_stride,
                        const float* factors = nullptr) {
        Floats sums[kHeight][2] = {};
        for (int at = 0; at < depth; ++at, panel += kPanel) {
            const Floats low = load<Floats>(panel), high = load<Floats>(panel + kLanes);
            UNROLLED for (int row = 0; row < kHeight; ++row) {
                const Floats value = splat(rows[row * stride + at]);
                sums[row][0] = fma(value, low, sums[row][0]);
                sums[row][1] = fma(value, high, sums[row][1]);
            }
        }
        UNROLLED for (int row = 0; row < kHeight; ++row) {
            UNROLLED for (int half = 0; half < 2; ++half)
                store(to + row * to_stride + half * kLanes, factors ? sums[row][half] * factors[row] : sums[row][half]);
        }
    }

    // In place, relative to the largest. Returns the sum.
    float exponentiate(float* scores, float scale, const float* bias) const {
        Floats peaks = splat(-INFINITY), sums = {};
        for (int at = 0; at < length_; at += kLanes) {
            Floats own = load<Floats>(scores + at) * scale;
            if (bias) own += load<Floats>(bias + at);
            if (at + kLanes > length_) own = kLaneNumbers < length_ - at ? own : splat(-INFINITY);
            store(scores + at, own);
            peaks = larger(peaks, own);
        }
        const float peak = max_of(peaks);
        for (int at = 0; at < length_; at += kLanes) {
            const Floats weights = weight_of(load<Floats>(scores + at) - peak);
            store(scores + at, weights);
            sums += weights;
        }
        return sum_of(sums);
    }

    const int length_, padded_, size_, stride_;
    const std::unique_ptr<Floats[]> memory_;
    float *const keys_, *const values_, *const scores_;
};

}  // namespace vinotap
