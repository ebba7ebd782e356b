// Communicators: making them, losing them, and living in a program's process.

#include "check.h"

#include <pthread.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

static int is_place(infinicclComm_t in, int wanted_rank, int wanted_count) {
  int own, count;
  OK(infinicclCommUserRank(in, &own));
  OK(infinicclCommCount(in, &count));
  return own == wanted_rank && count == wanted_count;
}

static infinicclResult_t status_of(infinicclComm_t of) {
  infinicclResult_t status;
  OK(infinicclCommGetAsyncError(of, &status));
  return status;
}

CASE(queries) {
  int size, version;
  OK(infinicclGetSize(&size));
  OK(infinicclGetVersion(&version));
  EXPECT(size == RANKS && version == INFINICCL_VERSION_CODE && is_place(comm, rank, RANKS));
  OK(status_of(comm));
  for (int code = -1; code <= infinicclNumResults; code++) {
    const int is_known = code >= 0 && code < infinicclNumResults;
    EXPECT(is_known == !strstr(infinicclGetErrorString((infinicclResult_t)code), "unknown"));
  }
}

CASE(an_id_joins_processes) {
  // What the variable held before is neither read nor destroyed.
  infinicclComm_t made = comm;
  OK(infinicclCommInitRank(&made, RANKS, shared_id(), right()));
  EXPECT(is_place(made, right(), RANKS));
  in_step(made);
  in_step(comm);
  OK(infinicclCommDestroy(made));
}

CASE(split) {
  infinicclComm_t part = comm;
  OK(infinicclCommSplit(comm, rank == 1 ? INFINICCL_SPLIT_NOCOLOR : 4, -rank, &part, NULL));
  EXPECT(rank == 1 ? part == NULL : is_place(part, rank == 0, 2));
  if (part) {
    int members[2];
    OK(infinicclAllGather(&rank, members, 1, I32, part, NULL));
    HOLDS(members, 2, 0);
    OK(infinicclCommDestroy(part));
  }
  const infinicclConfig_t config = INFINICCL_CONFIG_INIT;
  OK(infinicclCommSplit(comm, rank, 0, &part, &config));
  EXPECT(is_place(part, 0, 1));
  OK(infinicclCommDestroy(part));
  OK(infinicclCommSplitByHost(comm, -rank, &part, NULL));
  EXPECT(is_place(part, 2 - rank, 3));
  OK(infinicclCommDestroy(part));
}

CASE(a_config_is_read_no_further_than_it_goes) {
  const size_t page = (size_t)sysconf(_SC_PAGESIZE), claims[] = {0, 16, 64};
  char *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  EXPECT(pages != MAP_FAILED && mprotect(pages + page, page, PROT_NONE) == 0);
  for (int i = 0; i < 3; i++) {
    infinicclConfig_t *config = (infinicclConfig_t *)(pages + page - (claims[i] ? claims[i] : 16));
    infinicclUniqueId id;
    infinicclComm_t made;
    config->struct_size = claims[i];
    config->timeout_seconds = 0.05;
    OK(infinicclGetUniqueId(&id));
    FAILS(infinicclCommInitRankConfig(&made, 2, id, 0, config), infinicclRemoteError, "rank 1");
    EXPECT(last_error_has("ms"));
  }
}

CASE(calls_that_disagree) {
  int data[2] = {0, 0};
  const size_t count = rank == 2 ? 2 : 1;
  FAILS(infinicclAllReduce(data, data, count, I32, infinicclSum, comm, NULL), infinicclInvalidUsage,
        "disagree");
  FAILS(infinicclBarrier(comm, NULL), infinicclInvalidUsage, "disagree");
  FAILS(status_of(comm), infinicclInvalidUsage, "disagree");
}

CASE(shrink_after_an_abort) {
  infinicclComm_t old = another_world(), left_over;
  int out[] = {1}, own[] = {rank}, stray[] = {RANKS}, sum = rank;
  REJECTED(infinicclCommShrink(old, own, 1, &left_over, NULL, INFINICCL_SHRINK_ABORT), "this rank");
  REJECTED(infinicclCommShrink(old, stray, 1, &left_over, NULL, 0), "`excludeRanksList` is 3");
  REJECTED(infinicclCommShrink(old, NULL, 1, &left_over, NULL, 0), "`excludeRanksList` is null");
  REJECTED(infinicclCommShrink(old, NULL, 0, &left_over, NULL, 2), "`shrinkFlags` is 2");
  in_step(old);
  in_step(comm);
  if (rank == 1) {
    FAILS(infinicclBarrier(old, NULL), infinicclRemoteError, "aborted");
    return;
  }
  OK(infinicclCommShrink(old, out, 1, &left_over, NULL, INFINICCL_SHRINK_ABORT));
  EXPECT(is_place(left_over, rank / 2, 2));
  OK(infinicclAllReduce(&sum, &sum, 1, I32, infinicclSum, left_over, NULL));
  EXPECT(sum == 2);
  OK(infinicclCommDestroy(left_over));
  OK(infinicclCommDestroy(old));
}

CASE(a_rank_that_left) {
  infinicclComm_t other = another_world();
  in_step(comm);
  if (rank != 2) FAILS(infinicclBarrier(other, NULL), infinicclRemoteError, "rank 2");
  OK(infinicclCommDestroy(other));
}

static void *receive_until_aborted(void *on) {
  int value;
  FAILS(infinicclRecv(&value, 1, I32, left(), on, NULL), infinicclRemoteError, "rank 0 aborted");
  return NULL;
}

CASE(abort_frees_blocked_callers) {
  infinicclComm_t other = another_world();
  infinicclRequest_t request;
  pthread_t thread;
  int value;
  OK(infinicclGroupStart());
  OK(infinicclRecv(&value, 1, I32, right(), other, NULL));
  OK(infinicclGroupEndAsync(&request));
  EXPECT(pthread_create(&thread, NULL, receive_until_aborted, other) == 0);
  in_step(comm);
  usleep(50000);
  if (rank == 0) OK(infinicclCommAbort(other));
  EXPECT(pthread_join(thread, NULL) == 0);
  FAILS(infinicclWait(request), infinicclRemoteError, "rank 0 aborted");
  FAILS(status_of(other), infinicclRemoteError, "rank 0 aborted");
  EXPECT(is_place(other, rank, RANKS));
  OK(infinicclCommAbort(other));
  OK(infinicclCommDestroy(other));
}

static void *call_until_destroyed(void *on) {
  infinicclResult_t result;
  do {
    int value = 1;
    result = infinicclAllReduce(&value, &value, 1, I32, infinicclSum, on, NULL);
  } while (result == infinicclSuccess || result == infinicclRemoteError);
  REJECTED(result, "`comm`");
  return NULL;
}

CASE(destroy_races_with_calls) {
  for (int round = 0; round < 40; round++) {
    infinicclComm_t alone;
    pthread_t threads[2];
    OK(infinicclCommSplit(comm, rank, 0, &alone, NULL));
    for (int i = 0; i < 2; i++) {
      EXPECT(pthread_create(&threads[i], NULL, call_until_destroyed, alone) == 0);
    }
    usleep(50 * round);
    if (round % 2) OK(infinicclCommAbort(alone));
    OK(infinicclCommDestroy(alone));
    for (int i = 0; i < 2; i++) EXPECT(pthread_join(threads[i], NULL) == 0);
  }
}

CASE(a_forked_child_is_rejected) {
  int status;
  const pid_t child = fork();
  if (child == 0) {
    FAILS(infinicclBarrier(comm, NULL), infinicclInvalidUsage, "forked child");
    OK(infinicclCommDestroy(comm));
    exit(0);
  }
  EXPECT(waitpid(child, &status, 0) == child && status == 0);
  in_step(comm);
}

static infinicclComm_t kept;

static void use_at_exit(void) {
  REJECTED(infinicclBarrier(comm, NULL), "`comm`");
  OK(infinicclGroupStart());
  OK(infinicclBarrier(kept, NULL));
  OK(infinicclGroupEnd());
  OK(infinicclCommDestroy(kept));
}

CASE(exit_handlers_may_call) {
  // A thread's destructors run before these handlers, so give it its state now.
  REJECTED(infinicclGetRank(NULL), "`rank`");
  OK(infinicclGroupStart());
  OK(infinicclGroupEnd());
  kept = another_world();
  EXPECT(atexit(use_at_exit) == 0);
}

// InfiniCCL's own examples leave a communicator open as they exit.
CASE(a_rank_may_exit_without_destroying) {
  infinicclComm_t other = another_world();
  int value = rank;
  in_step(comm);
  if (rank == 0) {
    OK(infinicclSend(&value, 1, I32, 1, other, NULL));
    return;
  }
  usleep(300000);
  if (rank == 1) {
    OK(infinicclRecv(&value, 1, I32, 0, other, NULL));
    usleep(300000);
    OK(infinicclSend(&value, 1, I32, 2, other, NULL));
  } else {
    OK(infinicclRecv(&value, 1, I32, 1, other, NULL));
  }
  EXPECT(value == 0);
}

MAIN
