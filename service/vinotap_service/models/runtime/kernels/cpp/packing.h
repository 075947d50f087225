// The layout of compressed weights. They are repacked once, into the order in which linear.h reads them.
//
// A panel is two vectors of outputs. A lane holds four consecutive inputs of one output, as the dot product wants.
//   int8: for every four inputs, two vectors of codes. Then each output's scale and zero point, as floats.
//         Without VNNI, each group of inputs starts with a 16-bit correction for each output.
//   int4: for every four inputs, one vector, whose high nibbles are the second half of the outputs.
//         After each group of inputs, its scales as halves and its zero points as bytes.
#pragma once

#include <algorithm>

#include "simd.h"

namespace vinotap {

constexpr int kPanel = 2 * kLanes;

// Without VNNI, the products of unsigned 8-bit codes would saturate. So codes are signed, and their magnitudes multiply
// the activations, inverted where a code is negative. That is cheaper than negating, but ~a is -a - 1, which
// leaves a group's sum short by the magnitudes of its negative codes, which is its correction.
constexpr bool kHasSignedCodes = !HAS_VNNI;
constexpr int kCorrectionBytes = 2 * kHasSignedCodes;

struct Matrix {
    int32_t bits;
    int32_t outputs, inputs;  // with 4 bits, `inputs` is a multiple of `group`
    int32_t group;            // how many activations share a scale: 64, or with 4 bits also 32

    int groups() const { return ceil_div(inputs, group); }
    int panels() const { return ceil_div(outputs, kPanel); }
    int64_t panel_bytes() const {
        return kPanel *
               (bits == 4 ? int64_t(groups()) * (group / 2 + 3) : int64_t(groups()) * (group + kCorrectionBytes) + 8);
    }
};

// A matrix as a graph stores it: a row for each output, and 4-bit codes with the low nibble first.
struct Compressed {
    const uint8_t* codes;
    const float* scales;   // [outputs], or with 4 bits [outputs, groups]
    const uint8_t* zeros;  // likewise
    int32_t is_signed;     // signed codes are shifted to unsigned ones, which `zeros` must allow for
};

inline void pack_int8(const Matrix& matrix, const Compressed& source, int first, int count, uint8_t* to) {
    const uint32_t flip = (source.is_signed != 0) != kHasSignedCodes ? 0x80808080 : 0;
    for (int start = 0; start < matrix.inputs;
         start += matrix.group, to += kPanel * (kCorrectionBytes + matrix.group)) {
        const int size = std::min(matrix.group, matrix.inputs - start);
        for (int lane = 0; lane < count; ++lane) {
            const uint8_t* from = source.codes + int64_t(first + lane) * matrix.inputs + start;
            uint8_t padded[64];
            if (size < 64) from = static_cast<uint8_t*>(std::memcpy(std::memset(padded, 0, 64), from, size));
            int16_t correction = 0;
            UNROLLED for (int at = 0; at < 64; at += 4)
                store(to + kPanel * (kCorrectionBytes + at) + 4 * lane, load<uint32_t>(from + at) ^ flip);
            if constexpr (kHasSignedCodes) {
                for (int at = 0; at < 64; ++at) correction -= std::min<int8_t>(from[at] ^ flip, 0);
                store(to + 2 * lane, correction);
            }
        }
    }
    for (int lane = 0; lane < count; ++lane) {
        store(to + 4 * lane, source.scales[first + lane]);
        store(to + 4 * (kPanel + lane), float(source.zeros[first + lane] - 128 * kHasSignedCodes));
    }
}

inline void pack_int4(const Matrix& matrix, const Compressed& source, int first, int count, uint8_t* to) {
    const auto spread = [&](int lane, int input) -> uint32_t {
        if (lane >= count) return 0;
        uint32_t codes = load<uint16_t>(source.codes + (int64_t(first + lane) * matrix.inputs + input) / 2);
        codes = (codes | codes << 8) & 0x00FF00FF;
        return ((codes | codes << 4) & 0x0F0F0F0F) ^ (source.is_signed ? 0x08080808 : 0);
    };
    for (int group = 0, groups = matrix.groups(); group < groups; ++group, to += 3 * kPanel) {
        for (int input = group * matrix.group; input < (group + 1) * matrix.group; input += 4) {
            for (int lane = 0; lane < kLanes; ++lane, to += 4) {
                store(to, spread(lane, input) | spread(kLanes + lane, input) << 4);
            }
        }
        for (int lane = 0; lane < count; ++lane) {
            const int64_t at = int64_t(first + lane) * groups + group;
            store<Half>(to + 2 * lane, _cvtss_sh(source.scales[at], _MM_FROUND_TO_NEAREST_INT));
            to[2 * kPanel + lane] = source.zeros[at];
        }
    }
}

// `to` starts as zeros, which pad the last panel and the last group.
inline void pack(const Matrix& matrix, const Compressed& source, uint8_t* to) {
    for (int first = 0; first < matrix.outputs; first += kPanel, to += matrix.panel_bytes()) {
        (matrix.bits == 4 ? pack_int4 : pack_int8)(matrix, source, first, std::min(kPanel, matrix.outputs - first), to);
    }
}

}  // namespace vinotap
