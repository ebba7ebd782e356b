// Poisons the outputs of failed calls, and makes the tokens by which hosts confirm a call.
// The structs are those of `src/guard.rs`. After a change, run `scripts/compile_kernels.py`.
//
// Each kernel runs as one block, so a call's outputs are poisoned either all or not at all.

#include "formats.cuh"

struct Token {
    u64 value, expected;
};

enum Role : u64 { SEND, RECEIVE, SUM };

struct Stamp {
    const volatile u64* failed;
    u64* sums;
    Token* tokens;
    u64 count, ranks;
    struct {
        Role role;
        u64 digest;
    } entries[32];
};

extern "C" __global__ void iccl_stamp(const Stamp job) {
    if (threadIdx.x >= job.count) return;
    const Role role = job.entries[threadIdx.x].role;
    u64 digest = job.entries[threadIdx.x].digest;
    if (role == SUM) digest = (digest + ++*job.sums * 0x9e3779b97f4a7c16) | 1;
    const u64 value = role == RECEIVE || *job.failed ? 0 : digest;
    job.tokens[threadIdx.x] = {value, role == SEND ? value : role == SUM ? digest * job.ranks : digest};
}

struct Check {
    volatile u64* failed;
    const volatile u64* error;
    const Token* tokens;
    u64 count;
    u64* has_poisoned;
    u64 continues;
    volatile u64* hold;
    struct {
        u8* first;
        u64 len;
    } outputs[8];
};

__device__ void fill(u8* first, u64 len) {
    const u64 head = min(len, -u64(first) % 16), vectors = (len - head) / 16;
    for (u64 i = threadIdx.x; i < head; i += blockDim.x) first[i] = 0xff;
    for (u64 i = threadIdx.x; i < vectors; i += blockDim.x) {
        reinterpret_cast<uint4*>(first + head)[i] = {~0u, ~0u, ~0u, ~0u};
    }
    for (u64 i = head + 16 * vectors + threadIdx.x; i < len; i += blockDim.x) first[i] = 0xff;
}

extern "C" __global__ void iccl_check(const Check job) {
    if (!job.failed) return;
    bool is_bad = false;
    if (threadIdx.x == 0) is_bad = job.continues ? *job.has_poisoned : *job.failed;
    if (threadIdx.x == 32 && job.error) is_bad = *job.error;
    for (u64 i = threadIdx.x; i < job.count; i += blockDim.x) {
        is_bad |= job.tokens[i].value != job.tokens[i].expected;
    }
    if (!__syncthreads_or(is_bad)) return;

    if (threadIdx.x == 0) {
        if (!*job.failed) *job.failed = job.error ? 2 : 1;
        *job.has_poisoned = 1;
        __threadfence_system();
    }
#pragma unroll
    for (const auto& output : job.outputs) fill(output.first, output.len);
    if (threadIdx.x == 0 && job.hold) {
        job.hold[0] = 1;
        while (!job.hold[1]) __nanosleep(100000);
    }
}
