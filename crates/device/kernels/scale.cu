// Computes the products of a scaled sum on a CUDA device, with results bit-identical to those of
// `crates/reduce`.
//
// After a change, run `scripts/compile_kernels.py`.

#include "formats.cuh"

// The loads that a thread has in flight. One would not cover the latency of memory.
constexpr u32 BATCH = 8, THREADS = 256;

struct Args {
    char* out;
    const char* in;
    u64 count, scale;
    const char* scale_address;
};

// The bits of the scale, which is an element of `W`.
template <typename W> __device__ typename W::Word scale_bits(const Args& args) {
    using Stored = typename W::Stored;
    return args.scale_address ? *reinterpret_cast<const Stored*>(args.scale_address)
                              : Stored(args.scale);
}

// Writes `product` of each element. Neighbouring threads take neighbouring elements, so their
// accesses are coalesced at any alignment.
template <typename In, typename Out, typename Product>
__device__ __forceinline__ void run(const Args& args, Product product) {
    const auto* in = reinterpret_cast<const typename In::Stored*>(args.in);
    auto* out = reinterpret_cast<typename Out::Stored*>(args.out);
    const u64 step = u64(gridDim.x) * BATCH * THREADS;
#pragma unroll 1
    for (u64 at = u64(blockIdx.x) * BATCH * THREADS + threadIdx.x; at < args.count; at += step) {
        typename In::Word values[BATCH];
#pragma unroll
        for (u32 i = 0; i < BATCH; i++) {
            values[i] = at + i * THREADS < args.count ? in[at + i * THREADS] : 0;
        }
#pragma unroll
        for (u32 i = 0; i < BATCH; i++) {
            const auto bits = typename Out::Stored(product(values[i]));
            if (at + i * THREADS < args.count) out[at + i * THREADS] = bits;
        }
    }
}

// A product wraps to the same bits for either sign.
template <typename W> __device__ __forceinline__ void run_integers(const Args& args) {
    const typename W::Word scale = scale_bits<W>(args);
    run<W, W>(args, [=](typename W::Word bits) { return bits * scale; });
}

template <typename In, typename Out>
__device__ __forceinline__ void run_floats(const Args& args, bool is_scale_wide, In format = {}) {
    const auto scale =
        is_scale_wide ? Out::widen(scale_bits<Out>(args)) : format.widen(scale_bits<In>(args));
    run<In, Out>(args, [=](typename In::Word bits) {
        const auto product = format.widen(bits) * scale;
        return product != product ? quiet_nan(Out::INF) : Out::round(product);
    });
}

// Multiplies `count` elements of `dtype` at `in` by a scale, and writes the products to `out`. They
// are F32 if `dtype` is a narrower float, and otherwise have that type.
//
// The scale is an element of `scale_dtype`, which is one of those two types. It is read from
// `scale_address`, or is the low bits of `scale` if that is null. All addresses are aligned for
// their elements, and `out` overlaps neither of the others. Blocks have 256 threads; any grid will
// do.
extern "C" __global__ void __launch_bounds__(THREADS)
iccl_scale(char* out, const char* in, u64 count, u32 dtype, u64 scale, const char* scale_address,
           u32 scale_dtype) {
    const Args args = {out, in, count, scale, scale_address};
    const bool is_wide = scale_dtype != dtype;
    switch (dtype) {
    case I8:
    case U8: return run_integers<W8>(args);
    case I16:
    case U16: return run_integers<W16>(args);
    case I32:
    case U32: return run_integers<W32>(args);
    case I64:
    case U64: return run_integers<W64>(args);
    case F8E4M3:
    case F8E5M2: return run_floats<Fp8, Single>(args, is_wide, Fp8(dtype));
    case F16: return run_floats<Half, Single>(args, is_wide);
    case BF16: return run_floats<Bfloat, Single>(args, is_wide);
    case F32: return run_floats<Single, Single>(args, false);
    case F64: return run_floats<Double, Double>(args, false);
    }
}
