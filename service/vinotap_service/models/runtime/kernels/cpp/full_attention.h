// Attention of all rows to each other, as in an image encoder. Arithmetic is its limit, so it is done in 8 bits: one
// head's keys and values are packed as weights, and linear.h multiplies by them.
#pragma once

#include <memory>
#include <vector>

#include "attention.h"
#include "linear.h"

namespace vinotap {

class PackedHead {
public:
    // `keys` and `values` point at this head in the first of `rows` rows.
    void fill(const Heads& heads, int rows, const float* keys, const float* values) {
        const int size = heads.size, stride = heads.keys * size;
        by_keys_ = {8, rows, size, 64};
        by_values_ = {8, size, rows, 64};
        std::vector<int8_t> codes(int64_t(rows) * size), transposed(codes.size());
        std::vector<float> scales(std::max(rows, size)), centred(size);

        // A key has one scale. What all keys have in common changes no softmax, and would only take up range.
        means_ = means_of(keys, rows, size, stride);
        for (int row = 0; row < rows; ++row) {
            Floats peaks = splat(kLeast);
            for (int at = 0; at < size; at += kLanes) {
                const Floats key = load<Floats>(keys + int64_t(row) * stride + at) - load<Floats>(&means_[at]);
                store(&centred[at], key);
                peaks = larger(peaks, larger(key, -key));
            }
            const float peak = max_of(peaks);
            for (int at = 0; at < size; at += kLanes)
                store_bytes(&codes[row * size + at], to_nearest(load<Floats>(&centred[at]) * (127 / peak)));
            scales[row] = peak / 127 * heads.scale;
        }
        keys_ = packed(by_keys_, codes, scales);

        // A column of the values has one scale. Its mean is added back to the result.
        means_ = means_of(values, rows, size, stride);
        for (int at = 0; at < size; at += kLanes) {
            const auto value = [&](int row) {
                return load<Floats>(values + int64_t(row) * stride + at) - load<Floats>(&means_[at]);
            };
            Floats peaks = splat(kLeast);
            for (int row = 0; row < rows; ++row) peaks = larger(peaks, larger(value(row), -value(row)));
            const Floats factors = 127 / peaks;
            for (int row = 0; row < rows; ++row) store_bytes(&codes[row * size + at], to_nearest(value(row) * factors));
            store(&scales[at], peaks / 127);
        }
        for (int at = 0; at < size; ++at) {
            for (int row = 0; row < rows; ++row) transposed[at * rows + row] = codes[row * size + at];
        }
        values_ = packed(by_values_, transposed, scales);
    }

    // For `count` rows, at most kTileRows, that lie `stride` apart.
    void attend(const float* queries, float* results, int count, int stride) const {
        const int size = by_keys_.inputs, length = by_keys_.outputs;
        const std::unique_ptr<Quantized[]> quantized(
            new Quantized[kTileRows * std::max(by_keys_.groups(), by_values_.groups())]);
        const std::unique_ptr<float[]> scores(new float[count * (length + size) + kLanes]);
        float *mixed = &scores[count * length + kLanes], totals[kTileRows];
        for (int row = 0; row < count; ++row) quantize(by_keys_, queries + row * stride, &quantized[row]);
        multiply(by_keys_, keys_, quantized.get(), count, scores.get());
        for (int row = 0; row < count; ++row) {
            exponentiate(&scores[row * length], length);
            quantize(by_values_, &scores[row * length], &quantized[row]);
            totals[row] = 0;  // of the rounded weights, so that they add up to one
            for (int group = 0; group < by_values_.groups(); ++group)
                totals[row] -= quantized[group * kTileRows + row].negated_sum;
        }
        multiply(by_values_, values_, quantized.get(), count, mixed);
        for (int row = 0; row < count; ++row) {
            for (int at = 0; at < size; at += kLanes) {
                store(results + row * stride + at,
                      load<Floats>(mixed + row * size + at) / totals[row] + load<Floats>(&means_[at]));
            }
        }
    }

private:
    static constexpr float kLeast = 1e-20f;

    static std::vector<float> means_of(const float* from, int rows, int size, int stride) {
        std::vector<float> means(size);
        for (int row = 0; row < rows; ++row) {
            for (int at = 0; at < size; at += kLanes)
                store(&means[at], fma(load<Floats>(from + int64_t(row) * stride + at), splat(1.0f / rows),
                                      load<Floats>(&means[at])));
        }
        return means;
    }

    static std::vector<Floats> packed(const Matrix& matrix, const std::vector<int8_t>& codes,
                                      const std::vector<float>& scales) {
        const std::vector<uint8_t> zeros(matrix.outputs, 128);
        std::vector<Floats> result(ceil_div(matrix.panels() * matrix.panel_bytes(), sizeof(Floats)));
        const Compressed source{reinterpret_cast<const uint8_t*>(codes.data()), scales.data(), zeros.data(), true};
        pack(matrix, source, reinterpret_cast<uint8_t*>(result.data()));
        return result;
    }

    static void multiply(const Matrix& matrix, const std::vector<Floats>& weights, const Quantized* rows, int count,
                         float* results) {
        for (int panel = 0; panel < matrix.panels(); ++panel) {
            multiply_panel(matrix, reinterpret_cast<const uint8_t*>(weights.data()), panel, rows, count, results);
        }
    }

    // In place, relative to the largest. It reads up to a vector past the end, and leaves that as it is.
    static void exponentiate(float* scores, int length) {
        Floats peaks = splat(-INFINITY);
        for (int at = 0; at < length; at += kLanes)
            peaks = kLaneNumbers < length - at ? larger(peaks, load<Floats>(scores + at)) : peaks;
        const float peak = max_of(peaks);
        for (int at = 0; at < length; at += kLanes) {
            const Floats own = load<Floats>(scores + at);
            store(scores + at, kLaneNumbers < length - at ? weight_of(own - peak) : own);
        }
    }

    Matrix by_keys_, by_values_;
    std::vector<Floats> keys_, values_;
    std::vector<float> means_;
};

}  // namespace vinotap
