// The element types, and how floats are widened and rounded. Any crate's kernel may include this.

#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

// The discriminants of `DataType`.
enum Type : u32 { I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64 };

// An element's bits, in a `Word` that suits a register.
template <typename Stored_, typename Word_> struct Width {
    using Stored = Stored_;
    using Word = Word_;
    static constexpr u32 BITS = 8 * sizeof(Stored), LANES = 128 / BITS;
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
