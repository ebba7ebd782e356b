// Packs and unpacks the parcels of an all-to-all whose counts are on the device. The structs are
// those of `src/blocks.rs`. No block waits for another. After a change, run `scripts/compile_kernels.py`.

#include "verdict.cuh"
#include "warps.cuh"

struct Label {
    i64 count, bytes;
};

struct Stack {
    char* first;
    u64 len;
    const i64 *counts, *offsets;
    u64 unit, room, ranks, rank;
    u64* verdict;

    __device__ u64 parcel_bytes() const { return sizeof(Label) + (room + 15) / 16 * 16; }

    // Calls `use(peer, address, count)` for each block. A bad one is filed, and is empty.
    template <typename Count, typename Use>
    __device__ void each_block(Count count_of, Complaint complaint, Use use) const {
        for (u64 peer = 0, end = 0; peer < ranks; peer++) {
            const u64 count = count_of(peer), units = len / unit;
            const u64 start = offsets && count ? offsets[peer] : end;
            const bool is_bad = count > room / unit || count > units || start > units - count;
            if (is_bad && is_leader()) file(complaint, rank, peer, verdict);
            if (!is_bad) end = start + count;
            use(peer, first + start * unit, is_bad ? 0 : count);
        }
    }

    __device__ static bool is_leader() { return blockIdx.x == 0 && threadIdx.x == 0; }
};

template <typename Unit> __device__ void copy_units(char* to, const char* from, u64 bytes) {
    for (u64 i = thread_in_grid(); i < bytes / sizeof(Unit); i += threads_in_grid()) {
        reinterpret_cast<Unit*>(to)[i] = reinterpret_cast<const Unit*>(from)[i];
    }
}

__device__ void copy(char* to, const char* from, u64 bytes) {
    const u64 bits = u64(to) | u64(from) | bytes;
    if (bits % 16 == 0) copy_units<uint4>(to, from, bytes);
    else if (bits % 4 == 0) copy_units<u32>(to, from, bytes);
    else copy_units<u8>(to, from, bytes);
}

struct Wrap {
    Stack stack;
    char* parcels;
};

extern "C" __global__ void iccl_wrap(const Wrap job) {
    const Stack& stack = job.stack;
    const auto count_of = [&](u64 peer) { return stack.counts[peer]; };
    stack.each_block(count_of, BAD_SEND, [&](u64 peer, const char* block, u64 count) {
        char* const parcel = job.parcels + peer * stack.parcel_bytes();
        // A refused block must not pass for an empty one.
        const Label label = {i64(count), count == count_of(peer) ? i64(count * stack.unit) : -1};
        if (Stack::is_leader()) *reinterpret_cast<Label*>(parcel) = label;
        copy(parcel + sizeof(Label), block, count * stack.unit);
    });
}

struct Unwrap {
    Stack stack;
    const char* parcels;
    i64* counts;
};

extern "C" __global__ void iccl_unwrap(const Unwrap job) {
    const Stack& stack = job.stack;
    const auto parcel = [&](u64 peer) { return job.parcels + peer * stack.parcel_bytes(); };
    const auto count_of = [&](u64 peer) -> u64 {
        const Label label = *reinterpret_cast<const Label*>(parcel(peer));
        const bool is_expected = !stack.counts || stack.counts[peer] == label.count;
        if (is_expected && label.count * stack.unit == label.bytes) return label.count;
        if (Stack::is_leader()) file(OTHER_COUNT, peer, stack.rank, stack.verdict);
        return 0;
    };
    stack.each_block(count_of, BAD_RECEIVE, [&](u64 peer, char* block, u64 count) {
        if (job.counts && Stack::is_leader()) job.counts[peer] = count;
        for (u64 other = 0; stack.offsets && count && Stack::is_leader() && other < peer; other++) {
            const u64 start = stack.offsets[peer], theirs = stack.offsets[other], len = count_of(other);
            const bool overlaps = len && start < theirs + len && theirs < start + count;
            if (overlaps) file(BAD_RECEIVE, stack.rank, peer, stack.verdict);
        }
        copy(block, parcel(peer) + sizeof(Label), count * stack.unit);
    });
}
