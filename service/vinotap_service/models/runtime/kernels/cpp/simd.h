// Vectors of 256 or 512 bits. All that differs between instruction sets is here, and the compiler's flags select it.
#pragma once

#pragma GCC diagnostic push
#ifndef __clang__  // GCC 12 warns about its own AVX-512 header
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <type_traits>

#define ALWAYS_INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

namespace vinotap {

#if VECTOR_BITS == 512
#define INTRINSIC(name) _mm512_##name
using Raw = __m512i;
#else
#define INTRINSIC(name) _mm256_##name
using Raw = __m256i;
#endif

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
#define HAS_VNNI 1
#else
#define HAS_VNNI 0
#endif

constexpr int kVectorBytes = VECTOR_BITS / 8, kLanes = kVectorBytes / 4, kCacheLine = 64;

constexpr int kToSecondLevel = 2;  // a prefetch's locality; the first level has too few slots for pending reads

using Floats = float __attribute__((vector_size(kVectorBytes)));
using Ints = int32_t __attribute__((vector_size(kVectorBytes)));  // also holds four bytes in each lane
using Shorts = int16_t __attribute__((vector_size(kVectorBytes)));
using Bytes = int8_t __attribute__((vector_size(kVectorBytes)));
using Half = uint16_t;

template <class T>
ALWAYS_INLINE T load(const void* from) {
    T value;
    std::memcpy(&value, from, sizeof value);
    return value;
}

template <class T>
ALWAYS_INLINE void store(void* to, T value) {
    std::memcpy(to, &value, sizeof value);
}

ALWAYS_INLINE Floats splat(float value) { return INTRINSIC(set1_ps)(value); }
ALWAYS_INLINE Ints splat(int32_t value) { return Ints(INTRINSIC(set1_epi32)(value)); }
ALWAYS_INLINE Floats fma(Floats a, Floats b, Floats c) { return INTRINSIC(fmadd_ps)(a, b, c); }
ALWAYS_INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }
ALWAYS_INLINE Ints to_nearest(Floats values) { return Ints(INTRINSIC(cvtps_epi32)(values)); }

#if VECTOR_BITS == 512
constexpr Ints kLaneNumbers = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

ALWAYS_INLINE Ints load_shorts(const void* from) { return Ints(_mm512_cvtepi16_epi32(load<__m256i>(from))); }
ALWAYS_INLINE Floats load_halves(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
ALWAYS_INLINE Floats load_bytes(const void* from) { return to_floats(Ints(_mm512_cvtepu8_epi32(load<__m128i>(from)))); }
ALWAYS_INLINE void store_bytes(void* to, Ints values) { store(to, _mm512_cvtsepi32_epi8(Raw(values))); }
ALWAYS_INLINE Ints permute(Ints values, Ints lanes) { return Ints(_mm512_permutexvar_epi32(Raw(lanes), Raw(values))); }
#else
constexpr Ints kLaneNumbers = {0, 1, 2, 3, 4, 5, 6, 7};

ALWAYS_INLINE Ints load_shorts(const void* from) { return Ints(_mm256_cvtepi16_epi32(load<__m128i>(from))); }
ALWAYS_INLINE Floats load_halves(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
ALWAYS_INLINE Floats load_bytes(const void* from) {
    return to_floats(Ints(_mm256_cvtepu8_epi32(_mm_loadu_si64(from))));
}
ALWAYS_INLINE void store_bytes(void* to, Ints values) {
    const __m128i shorts =
        _mm_packs_epi32(_mm256_castsi256_si128(Raw(values)), _mm256_extracti128_si256(Raw(values), 1));
    _mm_storeu_si64(to, _mm_packs_epi16(shorts, shorts));
}
ALWAYS_INLINE Ints permute(Ints values, Ints lanes) {
    return Ints(_mm256_permutevar8x32_epi32(Raw(values), Raw(lanes)));
}
#endif

ALWAYS_INLINE void store_halves(void* to, Floats values) {
    store(to, INTRINSIC(cvtps_ph)(values, _MM_FROUND_TO_NEAREST_INT));
}

// Adds the four products of unsigned and signed bytes in each lane.
#if HAS_VNNI
ALWAYS_INLINE Ints dot(Ints sums, Ints unsigned_bytes, Ints signed_bytes) {
    return Ints(INTRINSIC(dpbusd_epi32)(Raw(sums), Raw(unsigned_bytes), Raw(signed_bytes)));
}
#endif

// The same in two halves, for CPUs without VNNI. The first saturates at 16 bits.
ALWAYS_INLINE Shorts pair_products(Ints unsigned_bytes, Ints signed_bytes) {
    return Shorts(INTRINSIC(maddubs_epi16)(Raw(unsigned_bytes), Raw(signed_bytes)));
}
ALWAYS_INLINE Ints pair_sums(Shorts values) { return Ints(INTRINSIC(madd_epi16)(Raw(values), Raw(splat(0x00010001)))); }
ALWAYS_INLINE Ints magnitudes(Ints bytes) { return Ints(INTRINSIC(abs_epi8)(Raw(bytes))); }

template <class Vector>
ALWAYS_INLINE Vector larger(Vector a, Vector b) {
    return a > b ? a : b;
}

template <class Vector>
ALWAYS_INLINE auto max_of(Vector values) {
    UNROLLED for (int gap = kLanes / 2; gap; gap /= 2) {
        values = larger(values, Vector(permute(Ints(values), kLaneNumbers ^ gap)));
    }
    return values[0];
}

template <class Vector>
ALWAYS_INLINE auto sum_of(Vector values) {
    UNROLLED for (int gap = kLanes / 2; gap; gap /= 2)
        values += Vector(permute(Ints(values), kLaneNumbers ^ gap));
    return values[0];
}

// Within 3e-7 of e^x, from -87 to 88.
ALWAYS_INLINE Floats exp_in_range(Floats x) {
    const Ints twos = to_nearest(x * 1.44269504f);
    const Floats rest = fma(to_floats(twos), splat(2.12194440e-4f), fma(to_floats(twos), splat(-0.693359375f), x));
    Floats series = splat(1.0f / 720);
    UNROLLED for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
        series = fma(series, rest, splat(term));
    return series * Floats(INTRINSIC(slli_epi32)(Raw(twos + 127), 23));
}

ALWAYS_INLINE Floats exp(Floats x) {
    return exp_in_range(larger(splat(-88.0f), -larger(splat(-88.0f), -x)));  // in this order, a NaN stays one
}

constexpr int64_t ceil_div(int64_t above, int64_t below) { return (above + below - 1) / below; }

// Calls `function` with `count` as a compile-time constant, so that a tile's sums can live in registers.
template <int kMost, class Function>
ALWAYS_INLINE void with_constant(int count, Function function) {
    if (count == kMost) return function(std::integral_constant<int, kMost>());
    if constexpr (kMost > 1) with_constant<kMost - 1>(count, function);
}

}  // namespace vinotap
