// The element types, and how floats are widened and rounded. Any crate's kernel may include this.

#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

// The discriminants of `DataType`.
enum Type : u32 { I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64, F8E4M3, F8E5M2 };

// An element's bits, in a `Word` that suits a register. A thread takes `BYTES` at a time.
template <typename Stored_, typename Word_, u32 BYTES = 16> struct Width {
    using Stored = Stored_;
    using Word = Word_;
    static constexpr u32 BITS = 8 * sizeof(Stored), LANES = BYTES / sizeof(Stored);
    static constexpr Word ONES = Stored(~0ull), SIGN = ONES / 2 + 1;
};
using W8 = Width<u8, u32>;
using W16 = Width<u16, u32>;
using W32 = Width<u32, u32>;
using W64 = Width<u64, u64>;

// The positive quiet NaN without payload, in the format that has this infinity.
template <typename Word> __device__ constexpr Word quiet_nan(Word infinity) {
    return infinity | infinity >> 1;
}

struct Half : W16 {
    using Float = float;
    static constexpr Word INF = 0x7c00;
    __device__ static float widen(Word bits) {
        float value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(bits)));
        return value;
    }
    __device__ static Word round(float value) {
        u16 bits;
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
        return bits;
    }
};

// The instruction that rounds to it needs compute capability 8.0.
struct Bfloat : W16 {
    using Float = float;
    static constexpr Word INF = 0x7f80;
    __device__ static float widen(Word bits) { return __uint_as_float(bits << 16); }
    __device__ static Word round(float value) {
        u32 bits = __float_as_uint(value);
        return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
};

// Either 8-bit float. Which one is a value and not a type, so that the driver compiles their code
// once. The instructions that convert them need compute capability 8.9. A thread takes only eight,
// so that their `float`s need no more registers and stack than those of halves.
struct Fp8 : Width<u8, u32, 8> {
    using Float = float;
    bool is_e4m3;
    // The greatest number, which in e4m3 is finite.
    Word INF;
    __device__ explicit Fp8(u32 dtype) : is_e4m3(dtype == F8E4M3), INF(is_e4m3 ? 0x7e : 0x7c) {}

    // An e5m2 is the high byte of a half. The half with an e4m3's exponent and fraction is 256 times
    // too small, and only the next value after a NaN carries into the top bit of its exponent.
    __device__ float widen(Word bits) const {
        const Word magnitude = bits & 0x7f, top = (magnitude + is_e4m3) & 0x80;
        const Word half = (bits & 0x80) << 8 | (magnitude | top) << (is_e4m3 ? 7 : 8);
        return Half::widen(half) * (is_e4m3 ? 256.0f : 1.0f);
    }

    // Saturates, except that an infinity becomes `INF`. The caller deals with NaN.
    __device__ Word round(float value) const {
        const u32 extra_bits = is_e4m3 ? 20 : 21;
        const u32 min_normal = __float_as_uint(is_e4m3 ? 0x1p-6f : 0x1p-14f);
        const float clamped = fminf(fabsf(value), is_e4m3 ? 448.0f : 57344.0f);
        // Subnormals are as far apart as the smallest normals.
        const u32 exponent = max(__float_as_uint(clamped), min_normal) & 0x7f800000;
        // `float`s from here up are as far apart as our values at that exponent. So the addition
        // rounds, and leaves the significand in the low bits.
        const u32 base = exponent + (extra_bits << 23);
        const u32 significand = __float_as_uint(clamped + __uint_as_float(base)) - base;
        const u32 finite = ((exponent - min_normal) >> extra_bits) + significand;
        return (isinf(value) ? INF : finite) | (__float_as_uint(value) >> 24 & 0x80);
    }
};

struct Single : W32 {
    using Float = float;
    static constexpr Word INF = 0x7f800000;
    __device__ static float widen(Word bits) { return __uint_as_float(bits); }
    __device__ static Word round(float value) { return __float_as_uint(value); }
};

struct Double : W64 {
    using Float = double;
    static constexpr Word INF = 0x7ffull << 52;
    __device__ static double widen(Word bits) { return __longlong_as_double(bits); }
    __device__ static Word round(double value) { return __double_as_longlong(value); }
};
