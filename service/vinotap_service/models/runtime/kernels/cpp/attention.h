// Causal attention over a paged cache of halves. A token's result does not depend on what shares its step.
//
// In each block, a key head has its keys as [head size][32 tokens] and then its values as [32 tokens][head size].
// So both products are the same small kernel, and neither needs a sum across lanes.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "simd.h"

namespace vinotap {

constexpr int kBlock = 32, kBlockVectors = kBlock / kLanes;
constexpr int kQueryRows = VECTOR_BITS == 512 ? 12 : 3;  // their sums take three quarters of the registers

struct Heads {
    int32_t queries, keys, size;  // the size is a multiple of 32
    float scale;
    int32_t is_paged;
};

// One sequence's share of a step, as one key head of one layer sees it.
struct Span {
    int first_row, rows, past;
    const int32_t* blocks;
    Half* cache;  // this head's keys in block 0
    int64_t block_stride;

    Half* keys(int block) const { return cache + blocks[block] * block_stride; }
};

inline void remember(const Heads& heads, const Span& span, int head, const float* keys, const float* values) {
    for (int row = 0; row < span.rows; ++row) {
        const int64_t from = (int64_t(span.first_row + row) * heads.keys + head) * heads.size;
        Half* block = span.keys((span.past + row) / kBlock);
        const int token = (span.past + row) % kBlock;
        for (int at = 0; at < heads.size; at += kLanes) {
            Half halves[kLanes];
            store_halves(halves, load<Floats>(keys + from + at));
            for (int lane = 0; lane < kLanes; ++lane) block[(at + lane) * kBlock + token] = halves[lane];
            store_halves(block + (kBlock + token) * heads.size + at, load<Floats>(values + from + at));
        }
    }
}

template <int kRows>
using Tile = Floats[kRows][kBlockVectors];

// sums += left × right, where `left` is [kRows, depth] and `right` [depth, 32]. It prefetches as much of `next`.
template <int kRows>
ALWAYS_INLINE void multiply_halves(Tile<kRows>& sums, const Tile<kRows>& left, const Half* right, int right_stride,
                                   int depth, const Half* next) {
    Tile<kRows> tile;
    UNROLLED for (int row = 0; row < kRows; ++row) {
        UNROLLED for (int part = 0; part < kBlockVectors; ++part)
            tile[row][part] = sums[row][part];
    }
    for (int at = 0; at < depth; ++at) {
        __builtin_prefetch(next + at * kBlock);
        UNROLLED for (int part = 0; part < kBlockVectors; ++part) {
            const Floats column = load_halves(right + at * right_stride + part * kLanes);
            UNROLLED for (int row = 0; row < kRows; ++row) {
                tile[row][part] = fma(splat(reinterpret_cast<const float*>(left[row])[at]), column, tile[row][part]);
            }
        }
    }
    UNROLLED for (int row = 0; row < kRows; ++row) {
        UNROLLED for (int part = 0; part < kBlockVectors; ++part)
            sums[row][part] = tile[row][part];
    }
}

// Weights that could become denormal are dropped, since arithmetic on those is slow.
ALWAYS_INLINE Floats weight_of(Floats below_peak) { return below_peak < -60.0f ? Floats{} : exp_in_range(below_peak); }

// Turns a row's first `length` scores into unnormalized weights, and the rest into zeros. Returns their sum.
inline float soften(Floats* scores, int block_stride, int blocks, int length) {
    Floats peaks = splat(-INFINITY), sums = {};
    for (int block = 0; block < blocks; ++block) {
        for (int part = 0; part < kBlockVectors; ++part) {
            Floats& own = scores[block * block_stride + part];
            own = kLaneNumbers < length - block * kBlock - part * kLanes ? own : splat(-INFINITY);
            peaks = larger(peaks, own);
        }
    }
    const float peak = max_of(peaks);
    for (int block = 0; block < blocks; ++block) {
        for (int part = 0; part < kBlockVectors; ++part) {
            Floats& own = scores[block * block_stride + part];
            sums += own = weight_of(own - peak);
        }
    }
    return sum_of(sums);
}

// A key head's queries are numbered by token, and within a token by query head. This attends for some from `first`.
template <int kRows>
void attend(const Heads& heads, const Span& span, int head, int first, const float* queries, float* results) {
    const int sharing = heads.queries / heads.keys, parts = heads.size / kBlock;
    const auto length_of = [&](int row) { return span.past + (first + row) / sharing + 1; };
    const auto offset_of = [&](int row) {
        const int64_t token = span.first_row + (first + row) / sharing;
        return (token * heads.queries + head * sharing + (first + row) % sharing) * heads.size;
    };
    const int length = length_of(kRows - 1), blocks = ceil_div(length, kBlock);
    // Keys and then values are read as one series of blocks.
    const auto block_at = [&](int index) {
        index = std::min(index, 2 * blocks - 1);
        return index < blocks ? span.keys(index) : span.keys(index - blocks) + kBlock * heads.size;
    };

    std::vector<Floats> memory((blocks + 2 * parts) * kRows * kBlockVectors);
    auto *scaled = reinterpret_cast<Tile<kRows>*>(memory.data()), *mixed = scaled + parts, *scores = mixed + parts;
    for (int row = 0; row < kRows; ++row) {
        for (int at = 0; at < heads.size; at += kLanes) {
            scaled[at / kBlock][row][at % kBlock / kLanes] = load<Floats>(queries + offset_of(row) + at) * heads.scale;
        }
    }
    for (int block = 0; block < blocks; ++block) {
        for (int part = 0, at = 0; part < parts; ++part, at += kBlock * kBlock) {
            multiply_halves<kRows>(scores[block], scaled[part], block_at(block) + at, kBlock, kBlock,
                                   block_at(block + 1) + at);
        }
    }
    float totals[kRows];
    for (int row = 0; row < kRows; ++row)
        totals[row] = soften(scores[0][row], kRows * kBlockVectors, blocks, length_of(row));
    for (int block = 0; block < blocks; ++block) {
        const Half *values = block_at(blocks + block), *next = block_at(blocks + block + 1);
        const int filled = std::min(kBlock, length - block * kBlock);  // the rest of the block may hold anything
        for (int part = 0; part < parts; ++part) {
            multiply_halves<kRows>(mixed[part], scores[block], values + part * kBlock, heads.size, filled,
                                   next + part * kBlock * kBlock);
        }
    }
    for (int row = 0; row < kRows; ++row) {
        for (int at = 0; at < heads.size; at += kLanes) {
            store(results + offset_of(row) + at, mixed[at / kBlock][row][at % kBlock / kLanes] / totals[row]);
        }
    }
}

}  // namespace vinotap
