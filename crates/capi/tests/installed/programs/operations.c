// Each operation passes its arguments on as the header says.

#include "check.h"

CASE(reductions) {
  const int mine[2] = {rank + 2, -rank};
  const infinicclRedOp_t ops[] = {infinicclSum, infinicclProd, infinicclMax, infinicclMin,
                                  infinicclAvg};
  const int results[][2] = {{9, -3}, {24, 0}, {4, 0}, {2, -2}, {3, -1}};
  for (int i = 0; i < infinicclNumOps; i++) {
    int out[2] = {7, 7};
    OK(infinicclAllReduce(mine, out, 2, I32, ops[i], comm, NULL));
    HOLDS(out, results[i][0], results[i][1]);
    memcpy(out, mine, sizeof out);
    OK(infinicclReduce(out, rank == 1 ? out : NULL, 2, I32, ops[i], 1, comm, NULL));
    if (rank == 1) HOLDS(out, results[i][0], results[i][1]);
    else HOLDS(out, mine[0], mine[1]);
  }
}

CASE(bitwise_and_indexed_reductions) {
  const int bits = 8 | 3 << rank;
  int out[3];
  OK(infinicclAllReduce(&bits, &out[0], 1, I32, infinicclAnd, comm, NULL));
  OK(infinicclAllReduce(&bits, &out[1], 1, I32, infinicclOr, comm, NULL));
  OK(infinicclAllReduce(&bits, &out[2], 1, I32, infinicclXor, comm, NULL));
  HOLDS(out, 8, 15, 9);
  REJECTED(infinicclAllReduce(out, out, 1, F32, infinicclOr, comm, NULL), "needs integers");

  // Ranks 1 and 2 tie, and rank 2 has the lower index.
#define CHECK_INDEXED(type)                                                                      \
  {                                                                                              \
    const type##_t own = {rank == 0 ? -2 : -1, 9 - rank};                                        \
    type##_t most, least;                                                                        \
    OK(infinicclAllReduce(&own, &most, 1, type, infinicclMax, comm, NULL));                      \
    OK(infinicclAllReduce(&own, &least, 1, type, infinicclMin, comm, NULL));                     \
    EXPECT(most.value == -1 && most.index == 7 && least.value == -2 && least.index == 9);        \
    REJECTED(infinicclAllReduce(&own, &most, 1, type, infinicclSum, comm, NULL), "min and max"); \
  }
  CHECK_INDEXED(infinicclIndexedInt32)
  CHECK_INDEXED(infinicclIndexedInt64)
  CHECK_INDEXED(infinicclIndexedFloat32)
  CHECK_INDEXED(infinicclIndexedFloat64)
}

CASE(scans) {
  const int through[RANKS] = {2, 6, 24}, before[RANKS] = {1, 2, 6};
  int mine = rank + 2, product;
  OK(infinicclScan(&mine, &product, 1, I32, infinicclProd, comm, NULL));
  OK(infinicclExclusiveScan(&mine, &mine, 1, I32, infinicclProd, comm, NULL));
  EXPECT(product == through[rank] && mine == before[rank]);
  REJECTED(infinicclScan(&mine, &product, 1, I32, infinicclAvg, comm, NULL), "no average");
}

CASE(scaled_sums) {
  const int mine[RANKS] = {1, rank, -2};
  const size_t counts[RANKS] = {1, 1, 1};
  int scalar = rank + 2, all[RANKS], at_root[RANKS], own[2];
  infinicclRedOp_t op;
  OK(infinicclRedOpCreatePreMulSum(&op, &scalar, I32, infinicclScalarHostImmediate, comm));
  scalar = 0;
  OK(infinicclAllReduce(mine, all, RANKS, I32, op, comm, NULL));
  HOLDS(all, 9, 11, -18);
  REJECTED(infinicclAllReduce(mine, all, 1, F32, op, comm, NULL), "`scalar` is i32");
  infinicclComm_t other = another_world();
  REJECTED(infinicclAllReduce(mine, all, 1, I32, op, other, NULL), "created for `comm`");
  OK(infinicclCommDestroy(other));

  OK(infinicclGroupStart());
  OK(infinicclReduce(mine, at_root, RANKS, I32, op, 1, comm, NULL));
  OK(infinicclReduceScatter(mine, &own[0], 1, I32, op, comm, NULL));
  OK(infinicclReduceScatterv(mine, &own[1], counts, I32, op, comm, NULL));
  OK(infinicclRedOpDestroy(op, comm));
  OK(infinicclGroupEnd());
  HOLDS(own, all[rank], all[rank]);
  if (rank == 1) HOLDS(at_root, 9, 11, -18);

  REJECTED(infinicclAllReduce(mine, all, 1, I32, op, comm, NULL), "has not been destroyed");
  REJECTED(infinicclRedOpDestroy(infinicclSum, comm), "`op` is 0");
  REJECTED(infinicclRedOpCreatePreMulSum(&op, NULL, I32, infinicclScalarDevice, comm),
           "`scalar` is null");
  in_step(comm);
}

// No other type gives `want` as the result of these three, nor leaves the next element alone.
#define TYPE(dtype, type, op, a, b, c, want)                              \
  do {                                                                    \
    const type all[] = {(type)(a), (type)(b), (type)(c), 1};              \
    type out[2] = {9, 9};                                                 \
    OK(infinicclAllReduce(&all[rank], out, 1, dtype, op, comm, NULL));    \
    EXPECT(out[0] == (type)(want) && out[1] == 9);                        \
  } while (0)

CASE(types) {
  TYPE(infinicclInt8, int8_t, infinicclAvg, -9, 1, 2, -2);
  TYPE(infinicclChar, int8_t, infinicclAvg, -9, 1, 2, -2);
  TYPE(infinicclInt16, int16_t, infinicclAvg, -9, 1, 2, -2);
  TYPE(infinicclInt32, int32_t, infinicclAvg, -9, 1, 2, -2);
  TYPE(infinicclInt, int32_t, infinicclAvg, -9, 1, 2, -2);
  TYPE(infinicclInt64, int64_t, infinicclAvg, -9, 1, 2, -2);
  TYPE(infinicclUInt8, uint8_t, infinicclMax, -9, 1, 2, -9);
  TYPE(infinicclUInt16, uint16_t, infinicclMax, -9, -8, 2, -8);
  TYPE(infinicclUInt32, uint32_t, infinicclMax, -9, -8, 2, -8);
  TYPE(infinicclUInt64, uint64_t, infinicclMax, -9, -8, 2, -8);
  TYPE(infinicclFloat16, uint16_t, infinicclSum, 0x3C00, 0x3C00, 0x3C00, 0x4200);
  TYPE(infinicclHalf, uint16_t, infinicclSum, 0x3C00, 0x3C00, 0x3C00, 0x4200);
  TYPE(infinicclBFloat16, uint16_t, infinicclSum, 0x3F80, 0x3F80, 0x3F80, 0x4040);
  TYPE(infinicclFloat32, float, infinicclSum, 0.5, 1, 2, 3.5);
  TYPE(infinicclFloat, float, infinicclSum, 0.5, 1, 2, 3.5);
  TYPE(infinicclFloat64, double, infinicclSum, 0.5, 1, 2, 3.5);
  TYPE(infinicclDouble, double, infinicclSum, 0.5, 1, 2, 3.5);
  TYPE(infinicclFloat8e4m3, uint8_t, infinicclSum, 0x38, 0x38, 0x38, 0x44);
  TYPE(infinicclFloat8e5m2, uint8_t, infinicclSum, 0x3C, 0x3C, 0x3C, 0x42);
}

CASE(broadcasts) {
  int in[2] = {rank, 10 + rank}, out[2] = {0, 0};
  OK(infinicclBroadcast(rank == 2 ? in : NULL, out, 2, I32, 2, comm, NULL));
  HOLDS(out, 2, 12);
  OK(infinicclBcast(in, 2, I32, 1, comm, NULL));
  HOLDS(in, 1, 11);
  in[0] = rank;
  OK(infinicclBroadcast(in, in, 1, I32, 2, comm, NULL));
  HOLDS(in, 2, 11);
}

CASE(even_blocks) {
  for (int in_place = 0; in_place < 2; in_place++) {
    int all[6], apart[6];
    int *own = in_place ? all + 2 * rank : apart;
    int *on_root = rank == 1 ? all : NULL;
    for (int everywhere = 0; everywhere < 2; everywhere++) {
      memset(all, 0, sizeof all);
      own[0] = rank, own[1] = 10 + rank;
      OK(everywhere ? infinicclAllGather(own, all, 2, I32, comm, NULL)
                    : infinicclGather(own, on_root, 2, I32, 1, comm, NULL));
      if (everywhere || on_root) HOLDS(all, 0, 10, 1, 11, 2, 12);
    }

    for (int i = 0; i < 6; i++) all[i] = 10 * rank + i;
    OK(infinicclScatter(on_root, own, 2, I32, 1, comm, NULL));
    HOLDS(own, 10 + 2 * rank, 11 + 2 * rank);

    for (int i = 0; i < 6; i++) all[i] = 10 * rank + i;
    OK(infinicclReduceScatter(all, own, 2, I32, infinicclSum, comm, NULL));
    HOLDS(own, 30 + 6 * rank, 33 + 6 * rank);

    int *out = in_place ? all : apart;
    for (int i = 0; i < 6; i++) all[i] = 10 * rank + i - 2 * (i / 2) + 100 * (i / 2);
    OK(infinicclAllToAll(all, out, 2, I32, comm, NULL));
    const int base = 100 * rank;
    HOLDS(out, base, base + 1, base + 10, base + 11, base + 20, base + 21);
  }
}

CASE(vector_blocks) {
  const size_t counts[] = {2, 0, 1}, displs[] = {2, 0, 0}, packed[] = {0, 2, 2};
  const size_t count = counts[rank];
  const int is_root = rank == 2;
  const size_t *root_counts = is_root ? counts : NULL, *root_displs = is_root ? displs : NULL;
  for (int in_place = 0; in_place < 2; in_place++) {
    int all[4], apart[2];
    int *own = in_place ? all + displs[rank] : apart;
    int *on_root = is_root ? all : NULL;
    for (int everywhere = 0; everywhere < 2; everywhere++) {
      memset(all, -1, sizeof all);
      for (size_t i = 0; i < count; i++) own[i] = 10 * rank + (int)i;
      OK(everywhere
             ? infinicclAllGatherv(own, count, all, counts, displs, I32, comm, NULL)
             : infinicclGatherv(own, count, on_root, root_counts, root_displs, I32, 2, comm, NULL));
      if (everywhere || is_root) HOLDS(all, 20, -1, 0, 1);
    }

    for (int i = 0; i < 4; i++) all[i] = 10 * rank + i;
    OK(infinicclScatterv(on_root, root_counts, root_displs, own, count, I32, 2, comm, NULL));
    for (size_t i = 0; i < count; i++) EXPECT(own[i] == 20 + (int)(displs[rank] + i));

    own = in_place ? all + packed[rank] : apart;
    for (int i = 0; i < 4; i++) all[i] = 10 * rank + i;
    OK(infinicclReduceScatterv(all, own, counts, I32, infinicclSum, comm, NULL));
    for (size_t i = 0; i < count; i++) EXPECT(own[i] == 30 + 3 * (int)(packed[rank] + i));
  }
}

CASE(vector_all_to_all) {
  // Rank i sends its first i elements to everybody.
  const size_t n = (size_t)rank, sendcounts[] = {n, n, n}, sdispls[] = {0, 0, 0};
  const size_t recvcounts[] = {0, 1, 2}, rdispls[] = {0, 3, 0};
  int in[2] = {10 * rank, 10 * rank + 1}, out[4] = {-1, -1, -1, -1};
  OK(infinicclAllToAllv(in, sendcounts, sdispls, out, recvcounts, rdispls, I32, comm, NULL));
  HOLDS(out, 20, 21, -1, 10);

  const size_t ones[] = {1, 1, 1}, reversed[] = {2, 1, 0};
  int both[3] = {10 * rank + 2, 10 * rank + 1, 10 * rank};
  OK(infinicclAllToAllv(both, ones, reversed, both, ones, reversed, I32, comm, NULL));
  HOLDS(both, 20 + rank, 10 + rank, rank);
}

CASE(nothing_needs_no_buffer) {
  const size_t none[] = {0, 0, 0};
  OK(infinicclAllReduce(NULL, NULL, 0, I32, infinicclSum, comm, NULL));
  OK(infinicclReduce(NULL, NULL, 0, I32, infinicclSum, 1, comm, NULL));
  OK(infinicclBroadcast(NULL, NULL, 0, I32, 1, comm, NULL));
  OK(infinicclAllGather(NULL, NULL, 0, I32, comm, NULL));
  OK(infinicclGather(NULL, NULL, 0, I32, 1, comm, NULL));
  OK(infinicclScatter(NULL, NULL, 0, I32, 1, comm, NULL));
  OK(infinicclReduceScatter(NULL, NULL, 0, I32, infinicclSum, comm, NULL));
  OK(infinicclAllToAll(NULL, NULL, 0, I32, comm, NULL));
  OK(infinicclAllToAllv(NULL, none, none, NULL, none, none, I32, comm, NULL));
  if (rank == 0) OK(infinicclSend(NULL, 0, I32, 1, comm, NULL));
  if (rank == 1) OK(infinicclRecv(NULL, 0, I32, 0, comm, NULL));
  OK(infinicclBarrier(comm, NULL));
  in_step(comm);
}

CASE(messages) {
  int value = 10 + rank, sender = -1;
  if (rank > 0) {
    OK(infinicclSendTagged(&value, 1, I32, 0, 7, comm, NULL));
    OK(infinicclRecvTagged(&value, 1, I32, 0, 0, comm, NULL));
    EXPECT(value == 10 + rank);
    OK(infinicclSendTagged(&rank, 1, I32, 0, 0, comm, NULL));
    return;
  }
  for (int i = 1; i < RANKS; i++) {
    OK(infinicclRecvAny(&value, 1, I32, &sender, 7, comm, NULL));
    EXPECT(value == 10 + sender);
    OK(infinicclSend(&value, 1, I32, sender, comm, NULL));
  }
  OK(infinicclRecv(&value, 1, I32, 2, comm, NULL));
  EXPECT(value == 2);
  OK(infinicclRecvAny(&value, 1, I32, NULL, 0, comm, NULL));
  EXPECT(value == 1);
}

CASE(messages_of_unknown_length_and_tag) {
  int out[3] = {rank, rank, rank}, in[4] = {-1, -1, -1, -1}, found = -1;
  int next = (rank + 1) % RANKS, previous = (rank + RANKS - 1) % RANKS;
  infinicclEnvelope_t first, second;
  OK(infinicclTryProbe(INFINICCL_ANY_SOURCE, 9, &found, NULL, comm));
  EXPECT(found == 0);
  OK(infinicclSendTagged(out, 3, I32, next, 8, comm, NULL));
  OK(infinicclSendTagged(out, 1, I32, next, 7, comm, NULL));
  OK(infinicclProbe(INFINICCL_ANY_SOURCE, 7, &second, comm));
  EXPECT(second.sender == previous && second.tag == 7 && second.count == 1);
  OK(infinicclTryProbe(previous, INFINICCL_ANY_TAG, &found, &first, comm));
  EXPECT(found == 1 && first.tag == 8 && first.count == 3 && first.datatype == I32);

  OK(infinicclRecvUpTo(in, 4, I32, INFINICCL_ANY_SOURCE, INFINICCL_ANY_TAG, &second, comm, NULL));
  EXPECT(second.sender == previous && second.tag == 8 && second.count == 3);
  HOLDS(in, previous, previous, previous, -1);
  OK(infinicclGroupStart());
  OK(infinicclRecvUpTo(in, 2, I32, previous, INFINICCL_ANY_TAG, NULL, comm, NULL));
  OK(infinicclRecvUpTo(in + 2, 2, I32, previous, INFINICCL_ANY_TAG, &first, comm, NULL));
  OK(infinicclSendTagged(out, 2, I32, next, 6, comm, NULL));
  OK(infinicclGroupEnd());
  EXPECT(first.tag == 6 && first.count == 2 && in[3] == previous);
}

CASE(allocated_and_unaligned_buffers) {
  enum { COUNT = 300001 };
  void *memory;
  OK(infinicclMemAlloc(&memory, COUNT * sizeof(int) + 1));
  EXPECT((uintptr_t)memory % 4096 == 0);
  char *odd = (char *)memory + 1;
  for (int i = 0; i < COUNT; i++) memcpy(odd + i * sizeof i, &i, sizeof i);
  OK(infinicclAllReduce(odd, odd, COUNT, I32, infinicclSum, comm, NULL));
  for (int i = 0; i < COUNT; i++) HOLDS(odd + i * sizeof i, RANKS * i);
  OK(infinicclMemFree(memory));
  OK(infinicclMemAlloc(&memory, 0));
  EXPECT(memory == NULL);
  OK(infinicclMemFree(NULL));
}

MAIN
