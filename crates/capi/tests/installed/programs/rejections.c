// Bad input is rejected by its C name and value, and the communicator stays in step.

#include "check.h"

#include <math.h>

static int in[12], out[12];

// Only one rank errs, so a rejected call that took a place in the sequence would show.
#define ON_ONE_RANK(name)         \
  static void name##_body(void);  \
  static void name(void) {        \
    if (rank == 1) name##_body(); \
    in_step(comm);                \
  }                               \
  static void name##_body(void)
#undef CASE
#define CASE ON_ONE_RANK

CASE(enums_and_ranks) {
  REJECTED(infinicclAllReduce(in, out, 1, infinicclNumTypes, infinicclSum, comm, NULL),
          "infinicclAllReduce: `datatype` is 14, but must be 0 to 13");
  REJECTED(infinicclSend(in, 0, (infinicclDataType_t)-1, 0, comm, NULL), "`datatype` is -1");
  REJECTED(infinicclAllReduce(in, out, 1, I32, infinicclNumOps, comm, NULL), "`op` is 5");
  REJECTED(infinicclReduce(in, out, 1, I32, infinicclSum, 3, comm, NULL), "`root` is 3");
  REJECTED(infinicclBcast(in, 1, I32, -1, comm, NULL), "`root` is -1");
  REJECTED(infinicclGatherv(in, 1, NULL, NULL, NULL, I32, 3, comm, NULL), "`root` is 3");
  REJECTED(infinicclSend(in, 1, I32, 3, comm, NULL), "`peer` is 3");
  REJECTED(infinicclRecv(out, 1, I32, -2, comm, NULL), "`peer` is -2");
  REJECTED(infinicclRecvAny(out, 1, I32, NULL, -1, comm, NULL), "`tag` is -1");
  REJECTED(infinicclRecvUpTo(out, 1, I32, 0, -2, NULL, comm, NULL), "`tag` is -2");
  REJECTED(infinicclProbe(3, INFINICCL_ANY_TAG, NULL, comm), "`peer` is 3");
  REJECTED(infinicclTryProbe(0, 0, NULL, NULL, comm), "`found` is null");
}

CASE(buffers) {
  REJECTED(infinicclAllReduce(NULL, out, 2, I32, infinicclSum, comm, NULL), "`sendbuff` is null");
  REJECTED(infinicclGather(in, NULL, 2, I32, 1, comm, NULL), "`recvbuff` is null");
  REJECTED(infinicclBcast(NULL, 2, I32, 0, comm, NULL), "`buff` is null");
  REJECTED(infinicclRecv(NULL, 2, I32, 0, comm, NULL), "`recvbuff` is null");
  REJECTED(infinicclAllReduce(in, in + 1, 2, I32, infinicclSum, comm, NULL), "overlaps");
  REJECTED(infinicclAllGather(in, in, 2, I32, comm, NULL), "`recvbuff` at 0x");
  REJECTED(infinicclAllToAll(in, in + 2, 2, I32, comm, NULL), "overlaps");
}

CASE(counts_that_overflow) {
  REJECTED(infinicclAllReduce(in, out, SIZE_MAX, I32, infinicclSum, comm, NULL),
          "`count` asks for 18446744073709551615 x i32");
  REJECTED(infinicclSend(in, (size_t)1 << 62, I32, 0, comm, NULL), "`count`");
  REJECTED(infinicclAllGather(in, out, SIZE_MAX / 3 + 1, infinicclInt8, comm, NULL),
          "`count` asks for 6148914691236517206 x i8 for each rank");
  REJECTED(infinicclReduceScatter(in, out, (size_t)1 << 60, I32, infinicclSum, comm, NULL),
          "`recvcount`");
}

CASE(layouts) {
  const size_t twos[] = {2, 2, 2}, apart[] = {0, 2, 4}, tight[] = {0, 1, 4}, ones[] = {1, 1, 1};
  const size_t far[] = {0, 2, SIZE_MAX}, huge[] = {1, 1, SIZE_MAX / 4};
  REJECTED(infinicclAllGatherv(in, 2, out, NULL, apart, I32, comm, NULL), "`recvcounts` is null");
  REJECTED(infinicclAllGatherv(in, 2, out, twos, NULL, I32, comm, NULL), "`displs` is null");
  REJECTED(infinicclAllGatherv(in, 2, out, twos, tight, I32, comm, NULL), "`displs` overlaps");
  REJECTED(infinicclAllGatherv(in, 2, out, twos, far, I32, comm, NULL), "`recvcounts` gives rank 2");
  REJECTED(infinicclGatherv(in, 3, out, twos, apart, I32, 1, comm, NULL),
          "`sendcount` is 3, but `recvcounts[1]` is 2");
  REJECTED(infinicclScatterv(in, twos, apart, out, 1, I32, 1, comm, NULL),
          "`recvcount` is 1, but `sendcounts[1]` is 2");
  REJECTED(infinicclReduceScatterv(in, out, huge, I32, infinicclSum, comm, NULL), "`recvcounts`");
  REJECTED(infinicclAllToAllv(in, twos, apart, out, twos, tight, I32, comm, NULL), "`rdispls`");
  REJECTED(infinicclAllToAllv(in, twos, NULL, out, twos, apart, I32, comm, NULL), "`sdispls`");
  REJECTED(infinicclAllToAllv(in, ones, apart, out, twos, apart, I32, comm, NULL),
          "is 1, but `recvcounts[1]` is 2");
}

static infinicclComm_t alone(void) {
  infinicclUniqueId id;
  infinicclComm_t made;
  OK(infinicclGetUniqueId(&id));
  OK(infinicclCommInitRank(&made, 1, id, 0));
  return made;
}

CASE(handles) {
  infinicclRequest_t request;
  OK(infinicclGroupStart());
  OK(infinicclGroupEndAsync(&request));
  infinicclComm_t destroyed = alone(), made;
  OK(infinicclCommDestroy(destroyed));
  infinicclComm_t successor = alone();

  const infinicclComm_t bad[] = {NULL, in, (void *)1, (void *)UINTPTR_MAX, destroyed, request};
  for (size_t i = 0; i < sizeof bad / sizeof *bad; i++) {
    infinicclResult_t status;
    const char *named = bad[i] ? "`comm` is 0x" : "`comm` is null";
    REJECTED(infinicclAllReduce(in, out, 1, I32, infinicclSum, bad[i], NULL), named);
    REJECTED(infinicclCommCount(bad[i], out), named);
    REJECTED(infinicclCommUserRank(bad[i], out), named);
    REJECTED(infinicclCommGetAsyncError(bad[i], &status), named);
    REJECTED(infinicclCommSplit(bad[i], 0, 0, &made, NULL), named);
    REJECTED(infinicclCommAbort(bad[i]), named);
    REJECTED(infinicclCommDestroy(bad[i]), named);
    EXPECT(infinicclGetLastError(bad[i]) == infinicclGetLastError(comm));
  }
  OK(infinicclCommDestroy(successor));

  REJECTED(infinicclTest(request, NULL), "`done` is null");
  OK(infinicclWait(request));
  REJECTED(infinicclWait(request), "`request` is 0x");
  REJECTED(infinicclTest(request, out), "`request` is 0x");
  REJECTED(infinicclWait((infinicclRequest_t)comm), "`request` is 0x");
  REJECTED(infinicclWait(NULL), "`request` is null");
}

CASE(pointers_to_results) {
  REJECTED(infinicclGetRank(NULL), "`rank` is null");
  REJECTED(infinicclGetSize(NULL), "`size` is null");
  REJECTED(infinicclGetSize((int *)((char *)out + 1)), "must be aligned to 4");
  REJECTED(infinicclGetVersion(NULL), "`version` is null");
  REJECTED(infinicclGetUniqueId(NULL), "`id` is null");
  REJECTED(infinicclCommInitAll(NULL, RANKS, NULL), "`comm` is null");
  REJECTED(infinicclCommCount(comm, NULL), "`count` is null");
  REJECTED(infinicclCommGetAsyncError(comm, NULL), "`asyncError` is null");
  REJECTED(infinicclCommSplit(comm, 0, 0, NULL, NULL), "`newcomm` is null");
  REJECTED(infinicclCommSplitByHost(comm, 0, NULL, NULL), "`newcomm` is null");
}

// InfiniCore's function of this name takes a type of device, and then our three arguments.
CASE(a_call_for_infinicore) {
  typedef infinicclResult_t (*Theirs)(int, infinicclComm_t *, int, const int *);
  volatile Theirs init_all = (Theirs)(void (*)(void))infinicclCommInitAll;
  infinicclComm_t made[2];
  const int devices[] = {0, 1};
  for (int type = 1; type < 12; type++) REJECTED(init_all(type, made, 2, devices), "InfiniCore");
}

CASE(new_communicators) {
  infinicclUniqueId id, blank = {{0}};
  infinicclComm_t made = comm;
  OK(infinicclGetUniqueId(&id));
  REJECTED(infinicclCommInitAll(&made, -1, NULL), "`ndev` is -1");
  REJECTED(infinicclCommInitRank(&made, 0, id, 0), "`nranks` is 0");
  REJECTED(infinicclCommInitRank(&made, -3, id, 0), "`nranks` is -3");
  REJECTED(infinicclCommInitRank(&made, INT32_MAX, id, 0), "`nranks` is 2147483647");
  REJECTED(infinicclCommInitRank(&made, 2, id, 2), "`rank` is 2");
  REJECTED(infinicclCommInitRank(&made, 2, id, -1), "`rank` is -1");
  REJECTED(infinicclCommInitRank(&made, 1, blank, 0), "`id` is not a unique id");
  REJECTED(infinicclCommSplit(comm, -2, 0, &made, NULL), "`color` is -2");

  infinicclConfig_t config = INFINICCL_CONFIG_INIT;
  REJECTED(infinicclCommInitRankConfig(&made, 1, id, 0, NULL), "`config` is null");
  config.timeout_seconds = -1;
  REJECTED(infinicclCommInitRankConfig(&made, 1, id, 0, &config), "timeout_seconds` is -1");
  config.timeout_seconds = NAN;
  REJECTED(infinicclCommInitRankConfig(&made, 1, id, 0, &config), "timeout_seconds` is NaN");
  config.struct_size = 15;
  REJECTED(infinicclCommInitRankConfig(&made, 1, id, 0, &config), "`config->struct_size` is 15");
  REJECTED(infinicclCommSplit(comm, 0, 0, &made, &config), "`config->struct_size` is 15");
  EXPECT(made == comm);
}

CASE(variables) {
  infinicclUniqueId id;
  infinicclComm_t made;
  OK(infinicclGetUniqueId(&id));
  setenv("INFINICCL_TIMEOUT", "soon", 1);
  REJECTED(infinicclCommInitRank(&made, 1, id, 0), "INFINICCL_TIMEOUT=\"soon\"");
  EXPECT(last_error_has("seconds"));
  setenv("INFINICCL_LOG", "loud", 1);
  REJECTED(infinicclInit(NULL, NULL), "INFINICCL_LOG=\"loud\"");
}

CASE(memory) {
  void *memory;
  REJECTED(infinicclMemAlloc(NULL, 8), "`ptr` is null");
  REJECTED(infinicclMemAlloc(&memory, SIZE_MAX), "`size` is 18446744073709551615");
  FAILS(infinicclMemAlloc(&memory, (size_t)1 << 60), infinicclSystemError, "out of memory");
  OK(infinicclMemAlloc(&memory, 64));
  REJECTED(infinicclMemFree((char *)memory + 8), "`ptr` is 0x");
  REJECTED(infinicclMemFree(in), "`ptr` is 0x");
  OK(infinicclMemFree(memory));
  REJECTED(infinicclMemFree(memory), "`ptr` is 0x");
}

MAIN
