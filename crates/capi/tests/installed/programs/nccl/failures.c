// Abort, revoke, and a rank that dies. Rank 2 ends by a signal.

#include <pthread.h>
#include <signal.h>

#include "device.h"

static void *abort_after_rank_2(void *comm) {
  after(2);
  OK(ncclCommAbort(comm));
  return NULL;
}

// A call on a device has returned before it fails.
static bool has_failed_or_is_queued(ncclResult_t result) {
  return result == ncclRemoteError || (result == ncclSuccess && vendor != CPU);
}

// Rank 0 makes a call that sends to rank 2, and waits for a message that never comes. Once rank 2
// has received, the call is known to be in flight.
static void leave_rank_0_waiting(ncclComm_t comm) {
  float *value = PUT(rank);
  // A stream that has failed to produce integers is held until the abort.
  int *never = upload(&(int){0}, sizeof(int));
  if (rank == 0) {
    OK(ncclGroupStart());
    OK(ncclSend(value, 1, ncclFloat, 2, comm, stream));
    OK(ncclRecv(never, 1, ncclInt, 2, comm, stream));
    EXPECT(has_failed_or_is_queued(ncclGroupEnd()));
    EXPECT(holds(never, &(int){vendor == CPU ? 0 : -1}, sizeof(int)));
  } else {
    if (rank == 2) OK(ncclRecv(value, 1, ncclFloat, 0, comm, stream));
    HOLDS(value, rank % 2);
    after(2);
  }
}

// cudarc and vLLM close every communicator like this.
static void an_abort_when_idle_fails_nobody(void) {
  enum { COUNT = 1 << 16 };
  static float values[COUNT];
  ncclComm_t comm = new_world();
  values[COUNT - 1] = rank + 1;
  float *buffer = upload(values, sizeof values);
  OK(ncclBcast(buffer, COUNT, ncclFloat, 0, comm, stream));
  if (rank == 0) {
    synchronize(stream);
    OK(ncclCommAbort(comm));
    REJECTED(add_up(buffer, comm), "`comm`");
  }
  after(0);
  HOLDS(buffer + COUNT - 1, 1);
  if (rank != 0) OK(state_of(comm) || ncclCommAbort(comm));
}

static void an_abort_from_another_thread_ends_a_call(void) {
  ncclComm_t comm = new_world();
  pthread_t thread;
  if (rank == 0) OK(pthread_create(&thread, NULL, abort_after_rank_2, comm));
  leave_rank_0_waiting(comm);
  if (rank == 0) {
    OK(pthread_join(thread, NULL));
    return;
  }
  AWAIT(state_of(comm) != ncclSuccess);
  FAILS(state_of(comm), ncclRemoteError, "rank 0");
  OK(ncclCommAbort(comm));
}

static void *revoke_after_rank_2(void *comm) {
  after(2);
  OK(ncclCommRevoke(comm, NCCL_REVOKE_DEFAULT));
  return NULL;
}

static void a_revoked_communicator_can_be_split_and_shrunk(void) {
  ncclComm_t comm = new_world(), child;
  pthread_t thread;
  if (rank == 0) OK(pthread_create(&thread, NULL, revoke_after_rank_2, comm));
  leave_rank_0_waiting(comm);
  OK(rank == 0 ? pthread_join(thread, NULL) : (int)ncclCommRevoke(comm, NCCL_REVOKE_DEFAULT));
  OK(state_of(comm));
  FAILS(add_up(PUT(1), comm), ncclInvalidUsage, "revoked");
  OK(ncclCommSplit(comm, 0, -rank, &child, NULL));
  JOINS(child, RANKS - 1 - rank, 7);
  OK(ncclCommDestroy(child));
  if (rank != 1) {
    OK(ncclCommShrink(comm, (int[]){1}, 1, &child, NULL, NCCL_SHRINK_DEFAULT));
    JOINS(child, rank / 2, 5);
    OK(ncclCommDestroy(child));
  }
  OK(ncclCommDestroy(comm));
}

static void *watch(void *comm) {
  use(own_device);
  EXPECT(has_failed_or_is_queued(add_up(PUT(1), comm)));
  AWAIT(state_of(comm) == ncclRemoteError);
  return NULL;
}

static void a_killed_rank_is_named(void) {
  ncclComm_t comm = new_world(), survivors;
  float *buffer = PUT(0);
  void *early, *late;
  ncclWindow_t window;
  pthread_t thread;
  OK(ncclCommRegister(comm, buffer, sizeof *buffer, &early));
  IS_WORLD(comm);
  meet();
  if (rank == 2) raise(SIGKILL);
  EXPECT(!last_error_has("rank 2"));
  OK(pthread_create(&thread, NULL, watch, comm) || pthread_join(thread, NULL));
  EXPECT(last_error_has("rank 2"));

  // torch does these before it aborts, and throws if they fail.
  OK(ncclCommRegister(comm, buffer, sizeof *buffer, &late));
  OK(ncclCommDeregister(comm, early) || ncclCommDeregister(comm, late));
  OK(ncclCommWindowRegister(comm, buffer, sizeof *buffer, &window, NCCL_WIN_COLL_SYMMETRIC));
  OK(ncclCommWindowDeregister(comm, window));

  OK(ncclCommShrink(comm, (int[]){2}, 1, &survivors, NULL, NCCL_SHRINK_ABORT));
  OK(ncclCommAbort(comm));
  JOINS(survivors, rank, 3);
  OK(ncclCommDestroy(survivors));
}

int main(int argc, char **argv) {
  start(argc, argv);
  RUN(an_abort_when_idle_fails_nobody);
  RUN(an_abort_from_another_thread_ends_a_call);
  RUN(a_revoked_communicator_can_be_split_and_shrunk);
  RUN(a_killed_rank_is_named);
  return 0;
}
