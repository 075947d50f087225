// Multiplies rows of activations by packed weights, in 8-bit integers. A row's result does not depend on the others.
#pragma once

#include "packing.h"

namespace vinotap {

constexpr int kTileRows = VECTOR_BITS == 512 ? 8 : 4;  // their sums take half of the registers
constexpr int kPrefetchBytes = 4096;

// One group of a row's activations.
struct Quantized {
    int8_t codes[64];
    float scale;
    float negated_sum;  // of the values that the codes stand for; times a zero point, it corrects the product
};

// Rows are laid out by tiles: [tile][group][row], so that a tile is one stream.
template <class Group>
Group* first_group(Group* rows, int64_t row, int groups) {
    return rows + row / kTileRows * kTileRows * groups + row % kTileRows;
}

inline void quantize(const Matrix& matrix, const float* values, Quantized* to) {
    float padded[64] = {};
    for (int start = 0; start < matrix.inputs; start += matrix.group, to += kTileRows) {
        const float* from = values + start;
        if (start + matrix.group > matrix.inputs) {
            std::copy(from, values + matrix.inputs, padded);
            from = padded;
        }
        // Magnitudes are compared as integers, where a NaN is the largest. So it spreads to the result.
        Ints largest = Ints(splat(1e-30f)), sums = {};
        for (int at = 0; at < matrix.group; at += kLanes) largest = larger(largest, load<Ints>(from + at) & INT32_MAX);
        const int32_t bits = max_of(largest);
        const float peak = load<float>(&bits);
        for (int at = 0; at < matrix.group; at += kLanes) {
            const Ints codes = to_nearest(load<Floats>(from + at) * (127 / peak));
            store_bytes(to->codes + at, codes);
            sums = Ints(INTRINSIC(add_epi32)(Raw(sums), Raw(codes)));
        }
        to->scale = peak / 127;
        to->negated_sum = -to->scale * float(sum_of(sums));
    }
}

// Asks for the weights that come next, at a steady pace, so that memory stays busy during the arithmetic.
struct Prefetcher {
    uintptr_t address;
    int pace;  // bytes for each vector of weights that is read

    // Called once for every two vectors of weights that are read.
    ALWAYS_INLINE void advance() {
        UNROLLED for (int at = 0; at < 2 * kVectorBytes; at += kCacheLine) {
            __builtin_prefetch(reinterpret_cast<const void*>(address + at), 0, kToSecondLevel);
        }
        address += 2 * pace;
    }

    ALWAYS_INLINE void advance_by_less(int bytes) {
        advance();
        address -= pace * (2 * kVectorBytes - bytes) / kVectorBytes;
    }
};

// Adds the products of 32 inputs.
template <int kBits, int kRows>
ALWAYS_INLINE void accumulate(Ints (&sums)[kRows][2], const uint8_t* weights, const int8_t* codes, Prefetcher& ahead) {
    [[maybe_unused]] Shorts narrow[kRows][2] = {};  // 16 products of 4-bit codes fit in 16 bits
    UNROLLED for (int step = 0; step < 8; ++step, weights += kBits / 4 * kVectorBytes) {
        Ints halves[2] = {load<Ints>(weights)};
        if constexpr (kBits == 8) {
            halves[1] = load<Ints>(weights + kVectorBytes);
            ahead.advance();
        } else {
            halves[1] = halves[0] >> 4 & 0x0F0F0F0F;
            halves[0] &= 0x0F0F0F0F;
            if (step % 2) ahead.advance();
        }
        UNROLLED for (int row = 0; row < kRows; ++row) {
            const Ints four = splat(load<int32_t>(codes + row * sizeof(Quantized) + 4 * step));
            UNROLLED for (int half = 0; half < 2; ++half) {
#if HAS_VNNI
                sums[row][half] = dot(sums[row][half], halves[half], four);
#else
                if constexpr (kBits == 4) {
                    narrow[row][half] += pair_products(halves[half], four);
                    asm("" : "+v"(narrow[row][half]));  // or GCC reorders the additions, and runs out of registers
                    if (step == 7) sums[row][half] += pair_sums(narrow[row][half]);
                } else {
                    sums[row][half] +=
                        pair_sums(pair_products(magnitudes(halves[half]), four ^ Ints(Bytes(halves[half]) < 0)));
                    asm("" : "+v"(sums[row][half]));
                }
#endif
            }
        }
    }
}

template <int kBits, int kGroup, int kRows>
void multiply_tile(int groups, const uint8_t* weights, const Quantized* rows, Prefetcher& prefetcher,
                   Floats (*totals)[2]) {
    Prefetcher ahead = prefetcher;
    float negated_sums[kRows] = {};
    for (; groups; --groups, rows += kTileRows) {
        asm("" ::: "memory");  // keeps the totals in memory, and the registers free for the sums
        Ints sums[kRows][2] = {};
        if constexpr (kBits == 8 && kHasSignedCodes) {
            UNROLLED for (auto& row : sums)
                row[0] = load_shorts(weights), row[1] = load_shorts(weights + 2 * kLanes);
            weights += kCorrectionBytes * kPanel;
            ahead.advance_by_less(kCorrectionBytes * kPanel);
        }
        UNROLLED for (int at = 0; at < kGroup; at += 32, weights += kPanel * 32 * kBits / 8) {
            accumulate<kBits>(sums, weights, rows->codes + at, ahead);
        }
        UNROLLED for (int half = 0; half < 2; ++half) {
            if constexpr (kBits == 4) {
                const Floats scales = load_halves(weights + 2 * half * kLanes);
                const Floats zeros = load_bytes(weights + 2 * kPanel + half * kLanes);
                UNROLLED for (int row = 0; row < kRows; ++row) {
                    const Floats centred =
                        fma(to_floats(sums[row][half]), splat(rows[row].scale), zeros * rows[row].negated_sum);
                    totals[row][half] = fma(centred, scales, totals[row][half]);
                }
            } else {
                UNROLLED for (int row = 0; row < kRows; ++row) {
                    totals[row][half] = fma(to_floats(sums[row][half]), splat(rows[row].scale), totals[row][half]);
                    if (half) negated_sums[row] += rows[row].negated_sum;
                }
            }
        }
        if constexpr (kBits == 4) {
            weights += 3 * kPanel;
            ahead.advance_by_less(3 * kPanel);
        }
    }
    for (int row = 0; kBits == 8 && row < kRows; ++row) {
        for (int half = 0; half < 2; ++half) {
            const Floats zeros = load<Floats>(weights + (2 + half) * kVectorBytes);
            totals[row][half] = fma(zeros, splat(negated_sums[row]), totals[row][half]);
            totals[row][half] *= load<Floats>(weights + half * kVectorBytes);
        }
    }
    prefetcher = ahead;
}

// Computes one panel's columns of `results`, which is [count, outputs].
inline void multiply_panel(const Matrix& matrix, const uint8_t* packed, int panel, const Quantized* rows, int64_t count,
                           float* results) {
    const uint8_t* weights = packed + panel * matrix.panel_bytes();
    const int tiles = ceil_div(count, kTileRows), columns = std::min(kPanel, matrix.outputs - panel * kPanel);
    // Several tiles read this panel from the cache, and meanwhile fetch the next one between them.
    Prefetcher ahead{uintptr_t(weights) + (tiles > 1 ? matrix.panel_bytes() : kPrefetchBytes),
                     int(ceil_div(kVectorBytes, tiles))};
    for (int64_t first = 0; first < count; first += kTileRows) {
        const int height = std::min<int64_t>(kTileRows, count - first);
        with_constant<kTileRows>(height, [&](auto constant) {
            Floats totals[constant][2] = {};
            for (int row = 0; row < constant; ++row) {
                const float* to = results + (first + row) * matrix.outputs + panel * kPanel;
                for (int at = 0; at < kPanel; at += kCacheLine / 4) __builtin_prefetch(to + at, 1);
            }
            const auto multiply = matrix.bits == 8     ? multiply_tile<8, 64, constant>
                                  : matrix.group == 64 ? multiply_tile<4, 64, constant>
                                                       : multiply_tile<4, 32, constant>;
            multiply(matrix.groups(), weights, first_group(rows, first, matrix.groups()), ahead, totals);
            for (int row = 0; row < constant; ++row) {
                float* to = results + (first + row) * matrix.outputs + panel * kPanel;
                if (columns == kPanel) {
                    std::memcpy(to, totals[row], sizeof totals[row]);
                } else {
                    std::memcpy(to, totals[row], columns * sizeof(float));
                }
            }
        });
    }
}

}  // namespace vinotap
