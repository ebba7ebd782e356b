// Reduces the ranks' parts on a CUDA device, with results bit-identical to those of
// `crates/reduce`.
//
//
// There is one loop, `reduce_vector`, in which a thread takes 16 bytes of every part, or 8 to add
// or multiply 8-bit floats. A *lane* is the accumulator of one element. Each reduction defines how
// an element becomes a lane, how lanes combine, and how a lane becomes an element again. The driver
// compiles all of this on first use, so reductions that differ only in a constant share their code.
//
//
// After a change, run `scripts/compile_kernels.py`.

#include "formats.cuh"

// The discriminants of `ReduceOp`.
enum Op : u32 { SUM, PROD, MAX, MIN, AVG, WRAPPING_AVG, AND, OR, XOR };

// The discriminants of `DataType` that pair a value with an index, which only this kernel takes.
enum IndexedType : u32 { INDEXED_I32 = F8E5M2 + 1, INDEXED_I64, INDEXED_F32, INDEXED_F64 };

// An entry of `order` has a rank, whether its value is pushed on a stack or reduced into the top,
// and how many times the top two values are then combined.
constexpr u32 RANK_MASK = 0xffff, PUSH = 1 << 16, JOINS_SHIFT = 17;
constexpr u32 MAX_DEPTH = 17;

// The loads that a thread has in flight. One would not cover the latency of memory.
constexpr u32 BATCH = 4;

// What most reductions have in common.
template <typename W, typename Lane_ = typename W::Word> struct Reduction : W {
    using Lane = Lane_;
    // Whether `order` is followed. It makes no difference where nothing is rounded.
    static constexpr bool ORDERED = false;
    // Unrolling saves a few moves and costs code, so only the common case gets it.
    static constexpr u32 UNROLL = 1;
    // Whether the output may have another type than the parts.
    static constexpr bool CONVERTS = false;
};

// A sum or product of integers of either sign.
template <typename W, Op OP> struct Wrapping : Reduction<W> {
    using Word = typename W::Word;
    __device__ Word identity() const { return OP == PROD; }
    __device__ Word start(Word bits) const { return bits; }
    __device__ Word combine(Word a, Word b) const { return OP == PROD ? a * b : a + b; }
    __device__ Word finish(Word lane) const { return lane & W::ONES; }
};

// A bitwise operator, on the bytes of any integers. An or is the xor of the other two operators.
struct Bitwise : Reduction<W8> {
    Word with_and, with_xor;
    __device__ explicit Bitwise(Op op)
        : with_and(op == XOR ? 0 : ONES), with_xor(op == AND ? 0 : ONES) {}
    __device__ Word identity() const { return with_xor ^ ONES; }
    __device__ Word start(Word bits) const { return bits; }
    __device__ Word combine(Word a, Word b) const { return (a & b & with_and) ^ ((a ^ b) & with_xor); }
    __device__ Word finish(Word lane) const { return lane; }
};

// A minimum or maximum of integers, as the greatest of unsigned keys.
template <typename W> struct MinMax : Reduction<W> {
    using Word = typename W::Word;
    Word flip;
    __device__ MinMax(bool is_signed, Op op)
        : flip((is_signed ? W::SIGN : 0) ^ (op == MIN ? W::ONES : 0)) {}
    __device__ Word identity() const { return 0; }
    __device__ Word start(Word bits) const { return bits ^ flip; }
    __device__ Word combine(Word a, Word b) const { return a > b ? a : b; }
    __device__ Word finish(Word key) const { return key ^ flip; }
};

// A minimum or maximum of floats, which sort as signed integers once negative magnitudes are
// inverted. Every NaN gets the greatest key.
template <typename W> struct FloatMinMax : MinMax<W> {
    using Word = typename W::Word;
    Word infinity;
    __device__ FloatMinMax(Word infinity, Op op) : MinMax<W>(true, op), infinity(infinity) {}
    __device__ static Word mirror(Word bits) { return bits & W::SIGN ? bits ^ W::ONES / 2 : bits; }
    __device__ Word start(Word bits) const {
        return (bits & ~W::SIGN) > infinity ? W::ONES : MinMax<W>::start(mirror(bits));
    }
    __device__ Word finish(Word key) const {
        return key == W::ONES ? quiet_nan(infinity) : mirror(MinMax<W>::finish(key));
    }
};

// A sum of 64-bit integers, as the sums of their halves.
struct WideSum {
    u64 high, low;
    WideSum() = default;
    __device__ WideSum(u64 value) : high(value >> 32), low(u32(value)) {}
    __device__ WideSum operator+(WideSum other) const {
        other.high += high;
        other.low += low;
        return other;
    }
};

// Rounds down, and tells whether there was a remainder.
template <typename Sum> __device__ Sum divide(Sum sum, u32 ranks, bool& is_inexact) {
    Sum quotient = sum / ranks;
    is_inexact = quotient * ranks != sum;
    return quotient;
}

__device__ u64 divide(WideSum sum, u32 ranks, bool& is_inexact) {
    u64 high = sum.high / ranks, carried = sum.high - high * ranks;
    return (high << 32) + divide((carried << 32) + sum.low, ranks, is_inexact);
}

// The exact mean of integers. `Sum` has 16 bits to spare, which is enough for 65536 ranks. Signed
// values are shifted up by `bias`, so that sums and the division are unsigned.
template <typename W, typename Sum> struct Mean : Reduction<W, Sum> {
    using Word = typename W::Word;
    Word bias;
    u32 ranks;
    __device__ Mean(bool is_signed, u32 ranks) : bias(is_signed ? W::SIGN : 0), ranks(ranks) {}
    __device__ Sum identity() const { return Sum(0); }
    __device__ Sum start(Word bits) const { return Sum(bits ^ bias); }
    __device__ Sum combine(Sum a, Sum b) const { return a + b; }
    __device__ Word finish(Sum sum) const {
        bool is_inexact;
        Word mean = Word(divide(sum, ranks, is_inexact));
        // Toward zero is upward for a negative mean.
        return (mean + (is_inexact && mean < bias)) ^ bias;
    }
};

// A sum of integers that wraps, and is then divided toward zero.
template <typename W> struct WrappingMean : Wrapping<W, SUM> {
    using Word = typename W::Word;
    Word sign;
    u32 ranks;
    __device__ WrappingMean(bool is_signed, u32 ranks)
        : sign(is_signed ? W::SIGN : 0), ranks(ranks) {}
    __device__ Word finish(Word sum) const {
        const bool is_negative = sum & sign;
        const Word magnitude = ((is_negative ? -sum : sum) & W::ONES) / ranks;
        return (is_negative ? -magnitude : magnitude) & W::ONES;
    }
};

// A sum or product of floats, which is then divided by `divisor`.
template <typename Format, Op OP, bool ORDERED_>
struct Rounding : Reduction<Format, typename Format::Float> {
    using Word = typename Format::Word;
    using Float = typename Format::Float;
    static constexpr bool ORDERED = ORDERED_;
    static constexpr u32 UNROLL = ORDERED ? 1 : BATCH;
    static constexpr bool CONVERTS = sizeof(Float) == sizeof(float);
    u32 divisor;
    __device__ explicit Rounding(u32 divisor, Format format = {})
        : Reduction<Format, Float>{format}, divisor(divisor) {}
    // Adding +0 would turn -0 into +0.
    __device__ Float identity() const { return OP == PROD ? 1.0 : -0.0; }
    __device__ Float start(Word bits) const { return this->widen(bits); }
    __device__ Float combine(Float a, Float b) const { return OP == PROD ? a * b : a + b; }
    __device__ Word finish(Float lane) const {
        if (divisor != 1) lane /= Float(divisor);
        Word bits = this->round(lane);
        return lane != lane ? quiet_nan(this->INF) : bits;
    }
};

// Up to sixteen bytes of elements.
struct alignas(16) Vector {
    u32 words[4];

    template <typename W> __device__ typename W::Word get(u32 lane) const {
        if constexpr (W::BITS == 64) return u64(words[2 * lane + 1]) << 32 | words[2 * lane];
        else return words[lane * W::BITS / 32] >> lane * W::BITS % 32 & W::ONES;
    }

    // The lane must still be zero.
    template <typename W> __device__ void set(u32 lane, typename W::Word bits) {
        words[lane * W::BITS / 32] |= u32(bits) << lane * W::BITS % 32;
        if constexpr (W::BITS == 64) words[2 * lane + 1] = u32(bits >> 32);
    }
};

// A `Vector` while it is being reduced.
template <typename R> struct alignas(16) Lanes {
    typename R::Lane at[R::LANES];
};

// Room for the widest `Lanes` that are stacked. It is in local memory, which only a push touches.
struct alignas(16) StackEntry {
    char bytes[sizeof(Lanes<Rounding<Half, SUM, true>>)];
};

struct Args {
    char* out;
    const char* parts;
    u64 stride, count;
    u32 ranks;
    const u32* order;
    const char* own;
    u32 own_rank, divisor, out_dtype;
    bool converts;
    StackEntry* stack;
};

template <typename W> __device__ __forceinline__ Vector load(const char* from) {
    if constexpr (W::LANES * W::BITS == 64) {
        const uint2 loaded = *reinterpret_cast<const uint2*>(from);
        return {{loaded.x, loaded.y, 0, 0}};
    } else {
        const uint4 loaded = *reinterpret_cast<const uint4*>(from);
        return {{loaded.x, loaded.y, loaded.z, loaded.w}};
    }
}

// Reduces the vector at `offset` of every part.
template <typename R>
__device__ __forceinline__ Lanes<R> reduce_vector(const Args& args, R r, u64 offset) {
    Lanes<R> identity;
    for (auto& lane : identity.at) lane = r.identity();
    Lanes<R> top = identity, *below = reinterpret_cast<Lanes<R>*>(args.stack);

#pragma unroll 1
    for (u32 first = 0; first < args.ranks; first += BATCH) {
        const u32 remaining = args.ranks - first;
        u32 steps[BATCH];
        Vector values[BATCH];
#pragma unroll
        for (u32 i = 0; i < BATCH; i++) {
            steps[i] = first + i;
            if (R::ORDERED && args.order && i < remaining) steps[i] = __ldg(args.order + first + i);
        }
#pragma unroll
        for (u32 i = 0; i < BATCH; i++) {
            const u32 rank = R::ORDERED ? steps[i] & RANK_MASK : steps[i];
            const char* part = rank == args.own_rank ? args.own : args.parts + rank * args.stride;
            // This cannot be `__ldg`, since the own part may be the output.
            values[i] = i < remaining ? load<R>(part + offset) : Vector{};
        }

#pragma unroll R::UNROLL
        for (u32 i = 0; i < BATCH; i++) {
            if (i >= remaining) continue;
            // Registers need constant indices, so without unrolling the batch is shifted down.
            const u32 next = R::UNROLL == BATCH ? i : 0;
            if (R::ORDERED && steps[next] & PUSH && first + i > 0) {
                *below++ = top;
                top = identity;
            }
#pragma unroll
            for (u32 l = 0; l < R::LANES; l++) {
                top.at[l] = r.combine(top.at[l], r.start(values[next].template get<R>(l)));
            }
#pragma unroll 1
            for (u32 joins = R::ORDERED ? steps[next] >> JOINS_SHIFT : 0; joins > 0; joins--) {
                const Lanes<R> lower = *--below;
#pragma unroll
                for (u32 l = 0; l < R::LANES; l++) top.at[l] = r.combine(lower.at[l], top.at[l]);
            }
            if constexpr (R::UNROLL < BATCH) {
#pragma unroll
                for (u32 j = 1; j < BATCH; j++) {
                    steps[j - 1] = steps[j];
                    values[j - 1] = values[j];
                }
            }
        }
    }
    return top;
}

// Writes the first `count` elements of `vector`, or all of them.
template <typename W> __device__ __forceinline__ void store(char* to, Vector vector, u64 count) {
    const u32* words = vector.words;
    constexpr u32 BYTES = W::LANES * W::BITS / 8;
    if (count >= W::LANES && reinterpret_cast<u64>(to) % BYTES == 0) {
        if constexpr (BYTES == 8) *reinterpret_cast<uint2*>(to) = {words[0], words[1]};
        else *reinterpret_cast<uint4*>(to) = {words[0], words[1], words[2], words[3]};
        return;
    }
    auto* elements = reinterpret_cast<typename W::Stored*>(to);
    u64 low = vector.get<W64>(0), high = vector.get<W64>(1);
#pragma unroll 1
    for (u32 l = 0; l < W::LANES && l < count; l++) {
        elements[l] = typename W::Stored((l < 64 / W::BITS ? low : high) >> l * W::BITS % 64);
    }
}

// Finishes `lanes` as the reduction `to` does, and writes them from element `at` on.
template <typename To, typename R>
__device__ __forceinline__ void write(const Args& args, To to, const Lanes<R>& lanes, u64 at) {
    constexpr u32 EACH = To::LANES < R::LANES ? To::LANES : R::LANES;
#pragma unroll
    for (u32 first = 0; first < R::LANES; first += EACH) {
        if (at + first >= args.count) break;
        Vector result = {};
#pragma unroll
        for (u32 l = 0; l < EACH; l++) result.set<To>(l, to.finish(lanes.at[first + l]));
        const u64 remaining = args.count - at - first;
        store<To>(args.out + (at + first) * sizeof(typename To::Stored), result,
                  EACH < To::LANES && remaining > EACH ? EACH : remaining);
    }
}

// Writes narrower floats as `float`s, or the reverse.
template <typename R>
__device__ __forceinline__ void convert(const Args& args, R r, const Lanes<R>& lanes, u64 at) {
    const u32 to = args.out_dtype;
    if constexpr (R::BITS < 32) write(args, Rounding<Single, SUM, false>(r.divisor), lanes, at);
    else if (to == F16) write(args, Rounding<Half, SUM, false>(r.divisor), lanes, at);
    else if (to == BF16) write(args, Rounding<Bfloat, SUM, false>(r.divisor), lanes, at);
    else write(args, Rounding<Fp8, SUM, false>(r.divisor, Fp8(to)), lanes, at);
}

template <typename R> __device__ __forceinline__ void run(const Args& args, R r) {
    u64 thread = u64(blockIdx.x) * blockDim.x + threadIdx.x, threads = u64(gridDim.x) * blockDim.x;
#pragma unroll 1
    for (u64 at = thread * R::LANES; at < args.count; at += threads * R::LANES) {
        const Lanes<R> lanes = reduce_vector(args, r, at * sizeof(typename R::Stored));
        if constexpr (R::CONVERTS) {
            if (args.converts) {
                convert(args, r, lanes, at);
                continue;
            }
        }
        write(args, r, lanes, at);
    }
}

template <typename W, typename Sum>
__device__ __forceinline__ void run_integers(const Args& args, bool is_signed, Op op) {
    if (op == SUM) run(args, Wrapping<W, SUM>());
    else if (op == PROD) run(args, Wrapping<W, PROD>());
    else if (op == AVG) run(args, Mean<W, Sum>(is_signed, args.divisor));
    else if (op == WRAPPING_AVG) run(args, WrappingMean<W>(is_signed, args.divisor));
    else run(args, MinMax<W>(is_signed, op));
}

template <typename Format>
__device__ __forceinline__ void run_floats(const Args& args, Op op, Format format = {}) {
    const u32 divisor = op >= AVG ? args.divisor : 1;
    if (op == PROD) run(args, Rounding<Format, PROD, true>(1, format));
    // Beside the conversions of 8-bit floats, an unrolled loop would save too little.
    else if (args.order || Format::BITS == 8) run(args, Rounding<Format, SUM, true>(divisor, format));
    else run(args, Rounding<Format, SUM, false>(divisor, format));
}

// A minimum or maximum `r` of values, each of which is followed by its index. A thread takes one
// pair at a time.
template <typename R> __device__ __forceinline__ void run_indexed(const Args& args, R r) {
    using Word = typename R::Word;
    u64 thread = u64(blockIdx.x) * blockDim.x + threadIdx.x, threads = u64(gridDim.x) * blockDim.x;
#pragma unroll 1
    for (u64 at = thread; at < args.count; at += threads) {
        // With its sign flipped, an index sorts as an unsigned integer.
        Word best = r.identity(), lowest = R::ONES;
#pragma unroll 1
        for (u32 rank = 0; rank < args.ranks; rank++) {
            const char* part = rank == args.own_rank ? args.own : args.parts + rank * args.stride;
            const Word* pair = reinterpret_cast<const Word*>(part) + 2 * at;
            const Word key = r.start(pair[0]), index = pair[1] ^ R::SIGN;
            if (key > best || (key == best && index < lowest)) {
                best = key;
                lowest = index;
            }
        }
        Word* result = reinterpret_cast<Word*>(args.out) + 2 * at;
        result[0] = r.finish(best);
        result[1] = lowest ^ R::SIGN;
    }
}

// Reduces `count` elements of each of `ranks` parts, at most 65536, into `out`.
//
// Part `own_rank` starts at `own`, and any other part r at `parts + r * stride_bytes`. Each starts
// at a multiple of 16, and is readable up to the next multiple of 16 bytes. `order` names each rank
// once, or is null to reduce from left to right. An average is divided by `divisor`, which for
// integers is `ranks`. The operator suits the type.
//
// `out_dtype` is `dtype`, except that a sum, product or average may turn a narrower float into
// F32, or the reverse. `out` is aligned for an element. It overlaps no part, but it may be `own` if
// the types are the same. Blocks have 256 threads; any grid will do.
extern "C" __global__ void __launch_bounds__(256, 4)
iccl_fold(char* out, const char* parts, u64 stride_bytes, u64 count, u32 dtype, u32 op, u32 ranks,
          const u32* order, const char* own, u32 own_rank, u32 divisor, u32 out_dtype) {
    StackEntry stack[MAX_DEPTH - 1];
    const Args args = {out, parts, stride_bytes, count, ranks, order, own, own_rank, divisor,
                       out_dtype, out_dtype != dtype, stack};
    const Op reduce_op = Op(op);
    const bool is_signed = dtype < U8, compares = reduce_op == MAX || reduce_op == MIN;
    if (reduce_op >= AND) {
        // The integers of each sign are numbered in the order of their sizes.
        Args bytes = args;
        bytes.count <<= dtype % U8;
        return run(bytes, Bitwise(reduce_op));
    }
    switch (dtype) {
    case I8:
    case U8: return run_integers<W8, u32>(args, is_signed, reduce_op);
    case I16:
    case U16: return run_integers<W16, u32>(args, is_signed, reduce_op);
    case I32:
    case U32: return run_integers<W32, u64>(args, is_signed, reduce_op);
    case I64:
    case U64: return run_integers<W64, WideSum>(args, is_signed, reduce_op);
    case F8E4M3:
    case F8E5M2:
        if (compares) return run(args, FloatMinMax<W8>(Fp8(dtype).INF, reduce_op));
        return run_floats(args, reduce_op, Fp8(dtype));
    case F16:
    case BF16:
        if (compares) {
            return run(args, FloatMinMax<W16>(dtype == F16 ? Half::INF : Bfloat::INF, reduce_op));
        }
        return dtype == F16 ? run_floats<Half>(args, reduce_op)
                            : run_floats<Bfloat>(args, reduce_op);
    case F32:
        if (compares) return run(args, FloatMinMax<W32>(Single::INF, reduce_op));
        return run_floats<Single>(args, reduce_op);
    case F64:
        if (compares) return run(args, FloatMinMax<W64>(Double::INF, reduce_op));
        return run_floats<Double>(args, reduce_op);
    case INDEXED_I32: return run_indexed(args, MinMax<W32>(true, reduce_op));
    case INDEXED_I64: return run_indexed(args, MinMax<W64>(true, reduce_op));
    case INDEXED_F32: return run_indexed(args, FloatMinMax<W32>(Single::INF, reduce_op));
    case INDEXED_F64: return run_indexed(args, FloatMinMax<W64>(Double::INF, reduce_op));
    }
}

// Writes `vectors` copies of the 16 bytes that `low` and `high` make up. `out` is a multiple of 16.
// Any grid will do.
extern "C" __global__ void iccl_fill(ulonglong2* out, u64 vectors, u64 low, u64 high) {
    u64 thread = u64(blockIdx.x) * blockDim.x + threadIdx.x, threads = u64(gridDim.x) * blockDim.x;
#pragma unroll 1
    for (u64 at = thread; at < vectors; at += threads) out[at] = {low, high};
}
