// What a kernel has against its buffers' contents. `src/verdict.rs` reads it.

#pragma once

#include "formats.cuh"

enum Complaint : u64 {
    UNKNOWN_EXPERT = 1,
    REPEATED_EXPERT,
    OVERFLOW,
    OTHER_ALIGNMENT,
    BAD_SEND,
    BAD_RECEIVE,
    OTHER_COUNT,
};

// `verdict` is in host memory, so it takes plain stores. Of threads that race, any one will do.
__device__ inline void file(Complaint complaint, u64 rank, u64 detail, volatile u64* verdict) {
    if (*verdict == 0) *verdict = complaint << 60 | rank << 44 | min(detail, (1ull << 44) - 1);
}
