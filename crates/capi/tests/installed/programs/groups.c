// Groups and requests.

#include <math.h>
#include <pthread.h>
#include <unistd.h>

#include "check.h"

// More than any buffer between two ranks holds.
enum { LARGE = 1 << 21 };
static int sent[LARGE], got[2][LARGE];

static void fill(void) {
  for (int i = 0; i < LARGE; i++) sent[i] = RANKS * i + rank;
}

static int is_from(const int *data, int sender) {
  for (int i = 0; i < LARGE; i++) {
    if (data[i] != RANKS * i + sender) return 0;
  }
  return 1;
}

CASE(everybody_sends_first) {
  fill();
  OK(infinicclGroupStart());
  OK(infinicclSend(sent, LARGE, I32, right(), comm, NULL));
  OK(infinicclSend(sent, LARGE, I32, rank, comm, NULL));
  OK(infinicclRecv(got[0], LARGE, I32, left(), comm, NULL));
  OK(infinicclRecv(got[1], LARGE, I32, rank, comm, NULL));
  OK(infinicclGroupEnd());
  EXPECT(is_from(got[0], left()) && is_from(got[1], rank));
}

CASE(only_the_outermost_runs) {
  int sum = rank;
  OK(infinicclGroupStart());
  OK(infinicclGroupStart());
  OK(infinicclAllReduce(&sum, &sum, 1, I32, infinicclSum, comm, NULL));
  OK(infinicclGroupEnd());
  EXPECT(sum == rank);
  OK(infinicclGroupEnd());
  EXPECT(sum == 3);
  FAILS(infinicclGroupEnd(), infinicclInvalidUsage, "no open group");
  OK(infinicclGroupStart());
  OK(infinicclGroupEnd());
}

CASE(communicators_in_any_order) {
  const infinicclComm_t comms[] = {comm, another_world()};
  int senders[] = {-1, -1};
  fill();
  OK(infinicclGroupStart());
  for (int step = 0; step < 2; step++) {
    const int i = (step + rank) % 2;
    OK(infinicclSend(sent, LARGE, I32, i ? left() : right(), comms[i], NULL));
    OK(infinicclRecvAny(got[i], LARGE, I32, &senders[i], 0, comms[i], NULL));
    OK(infinicclBarrier(comms[i], NULL));
  }
  OK(infinicclGroupEnd());
  HOLDS(senders, left(), right());
  EXPECT(is_from(got[0], left()) && is_from(got[1], right()));
  OK(infinicclCommDestroy(comms[1]));
}

// Opens a group that would put this rank out of step if any of it were sent.
static void open_stray_group(void) {
  OK(infinicclGroupStart());
  OK(infinicclBarrier(comm, NULL));
}

CASE(a_rejection_sends_nothing) {
  infinicclComm_t destroyed = another_world(), aborted = another_world(), made;
  infinicclRequest_t request;
  in_step(comm);
  if (rank == 1) {
    open_stray_group();
    OK(infinicclGroupStart());
    REJECTED(infinicclSend(sent, 1, I32, 9, comm, NULL), "`peer` is 9");
    REJECTED(infinicclSend(sent, 1, I32, 0, NULL, NULL), "`comm` is null");
    REJECTED(infinicclGroupEnd(), "infinicclSend: `peer` is 9");
    REJECTED(infinicclGroupEndAsync(&request), "infinicclSend: `peer` is 9");

    open_stray_group();
    REJECTED(infinicclGroupEndAsync(NULL), "`request` is null");

    open_stray_group();
    OK(infinicclGroupStart());
    FAILS(infinicclGroupEndAsync(&request), infinicclInvalidUsage, "inner group");
    FAILS(infinicclGroupEnd(), infinicclInvalidUsage, "inner group");

    open_stray_group();
    FAILS(infinicclCommSplit(comm, 0, 0, &made, NULL), infinicclInvalidUsage, "part of a group");
    FAILS(infinicclGroupEnd(), infinicclInvalidUsage, "infinicclCommSplit");

    open_stray_group();
    OK(infinicclBarrier(destroyed, NULL));
    OK(infinicclCommDestroy(destroyed));
    REJECTED(infinicclGroupEnd(), "destroyed");

    open_stray_group();
    OK(infinicclBarrier(aborted, NULL));
    OK(infinicclCommAbort(aborted));
    FAILS(infinicclGroupEnd(), infinicclRemoteError, "rank 1 aborted");
  }
  in_step(comm);
}

static void *call_without_a_group(void *unused) {
  EXPECT(*infinicclGetLastError(NULL) == 0);
  in_step(comm);
  FAILS(infinicclGroupEnd(), infinicclInvalidUsage, "no open group");
  return unused;
}

CASE(a_group_belongs_to_its_thread) {
  pthread_t thread;
  REJECTED(infinicclGetRank(NULL), "`rank`");
  OK(infinicclGroupStart());
  EXPECT(pthread_create(&thread, NULL, call_without_a_group, NULL) == 0);
  EXPECT(pthread_join(thread, NULL) == 0);
  OK(infinicclGroupEnd());
  EXPECT(last_error_has("`rank`"));
}

CASE(many_requests_in_any_order) {
  enum { MANY = 300 };
  infinicclRequest_t requests[MANY];
  for (int i = 0; i < MANY; i++) {
    sent[i] = i + rank;
    OK(infinicclGroupStart());
    OK(infinicclAllReduce(&sent[i], &sent[i], 1, I32, infinicclSum, comm, NULL));
    OK(infinicclGroupEndAsync(&requests[i]));
  }
  for (int step = 0; step < MANY; step++) {
    const int i = rank ? MANY - 1 - step : step;
    OK(infinicclWait(requests[i]));
    EXPECT(sent[i] == 3 * i + 3);
  }
}

CASE(a_request_is_tested_and_outlives_its_handle) {
  infinicclComm_t other = another_world();
  infinicclRequest_t request;
  int value = -1, sender = -1, done = -1;
  if (rank == 0) {
    OK(infinicclGroupStart());
    OK(infinicclRecvAny(&value, 1, I32, &sender, 5, other, NULL));
    OK(infinicclGroupEndAsync(&request));
    OK(infinicclCommDestroy(other));
    OK(infinicclTest(request, &done));
    EXPECT(done == 0);
  }
  in_step(comm);
  if (rank == 2) OK(infinicclSendTagged(&rank, 1, I32, 0, 5, other, NULL));
  if (rank == 0) {
    while (!done) OK(infinicclTest(request, &done));
    OK(infinicclWait(request));
    EXPECT(done == 1 && value == 2 && sender == 2);
  }
  in_step(comm);
}

static infinicclRequest_t start_receive(int *value, int *sender, int tag, infinicclComm_t on) {
  infinicclRequest_t request;
  OK(infinicclGroupStart());
  OK(infinicclRecvAny(value, 1, I32, sender, tag, on, NULL));
  OK(infinicclGroupEndAsync(&request));
  return request;
}

CASE(waits_for_any_and_all_requests) {
  const infinicclComm_t other = another_world();
  int values[] = {-1, -1, -1}, sender = -1, index = 0, done = -1;
  infinicclRequest_t requests[] = {start_receive(&values[0], NULL, 5, comm), NULL,
                                   start_receive(&values[2], &sender, 5, other)};
  infinicclRequest_t twice[] = {requests[0], requests[0]};
  REJECTED(infinicclWaitAll(2, twice, 0, &done), "same request at 0 and at 1");
  REJECTED(infinicclWaitAny(3, requests, -1, &index), "`seconds` is -1");
  REJECTED(infinicclWaitAny(-1, requests, 0, &index), "`count` is -1");
  REJECTED(infinicclWaitAll(3, NULL, 0, &done), "`requests` is null");
  REJECTED(infinicclWaitTimeout(requests[0], NAN, &done), "`seconds` is NaN");
  OK(infinicclWaitAny(3, requests, 0.01, &index));
  OK(infinicclWaitTimeout(requests[0], 0, &done));
  EXPECT(index == -1 && done == 0);
  in_step(comm);

  OK(infinicclSendTagged(&rank, 1, I32, right(), 5, other, NULL));
  OK(infinicclWaitAny(3, requests, INFINITY, &index));
  EXPECT(index == 2 && requests[2] == NULL && sender == left());
  OK(infinicclWaitAll(3, requests, 0.01, &done));
  EXPECT(done == 0 && requests[0] != NULL);
  in_step(comm);

  OK(infinicclSendTagged(&rank, 1, I32, left(), 5, comm, NULL));
  OK(infinicclWaitAll(3, requests, 600, &done));
  EXPECT(done == 1 && requests[0] == NULL);
  HOLDS(values, right(), -1, left());
  OK(infinicclWaitAny(3, requests, INFINITY, &index));
  EXPECT(index == -1);
  in_step(comm);

  requests[1] = start_receive(&values[1], NULL, 5, other);
  in_step(comm);
  if (rank == 1) OK(infinicclCommAbort(other));
  FAILS(infinicclWaitAny(3, requests, INFINITY, &index), infinicclRemoteError, "rank 1 aborted");
  EXPECT(index == 1 && requests[1] == NULL);
  in_step(comm);
}

static void *wait_for_ever(void *request) {
  int done = 0;
  OK(infinicclWaitTimeout(request, INFINITY, &done));
  EXPECT(done == 1);
  return NULL;
}

CASE(a_cancelled_receive_leaves_its_message_to_the_next) {
  int value = -1, sender = -1, cancelled = -1, done = 0;
  pthread_t thread;
  infinicclRequest_t request = start_receive(&value, &sender, 5, comm);
  EXPECT(pthread_create(&thread, NULL, wait_for_ever, request) == 0);
  OK(infinicclWaitTimeout(request, 0.01, &done));
  OK(infinicclCancel(request, &cancelled));
  EXPECT(pthread_join(thread, NULL) == 0);
  EXPECT(cancelled == 1 && value == -1 && sender == -1);
  REJECTED(infinicclCancel(request, &cancelled), "`request`");
  in_step(comm);

  OK(infinicclSendTagged(&rank, 1, I32, right(), 5, comm, NULL));
  request = start_receive(&value, &sender, 5, comm);
  while (!done) OK(infinicclTest(request, &done));
  OK(infinicclCancel(request, &cancelled));
  OK(infinicclWait(request));
  EXPECT(cancelled == 0 && value == left() && sender == left());
  in_step(comm);
}

CASE(timeouts) {
  double seconds = 0;
  int never = 0;
  REJECTED(infinicclCommSetTimeout(comm, 0), "`seconds` is 0");
  REJECTED(infinicclCommSetTimeout(comm, NAN), "`seconds` is NaN");
  FAILS(infinicclGroupSetTimeout(1), infinicclInvalidUsage, "no open group");
  OK(infinicclCommSetTimeout(comm, INFINITY));
  OK(infinicclCommGetTimeout(comm, &seconds));
  EXPECT(isinf(seconds));
  in_step(comm);

  OK(infinicclCommSetTimeout(comm, 0.5));
  OK(infinicclCommGetTimeout(comm, &seconds));
  EXPECT(seconds == 0.5);
  if (rank == 1) sleep(2);
  OK(infinicclGroupStart());
  OK(infinicclBarrier(comm, NULL));
  OK(infinicclGroupSetTimeout(3600));
  OK(infinicclGroupEnd());
  // No rank may fail the barrier for another that is still in it.
  const infinicclComm_t other = another_world();
  OK(infinicclCommDestroy(other));
  FAILS(infinicclRecv(&never, 1, I32, left(), comm, NULL), infinicclRemoteError, "timed out");
}

CASE(one_thread_drives_several_ranks) {
  infinicclUniqueId id;
  infinicclComm_t comms[4];
  int values[] = {1, 2, 3, 4};
  OK(infinicclGetUniqueId(&id));
  OK(infinicclGroupStart());
  for (int i = 0; i < 4; i++) OK(infinicclCommInitRank(&comms[i], 4, id, i));
  OK(infinicclGroupEnd());
  OK(infinicclGroupStart());
  for (int i = 0; i < 4; i++) {
    OK(infinicclAllReduce(&values[i], &values[i], 1, I32, infinicclSum, comms[i], NULL));
  }
  OK(infinicclGroupEnd());
  HOLDS(values, 10, 10, 10, 10);
  for (int i = 0; i < 4; i++) OK(infinicclCommDestroy(comms[i]));
}

MAIN
