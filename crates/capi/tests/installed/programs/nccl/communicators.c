// The ways to create a communicator, and to close one that has not failed.

#include <glob.h>

#include "device.h"

static ncclComm_t world;
static ncclConfig_t non_blocking = NCCL_CONFIG_INITIALIZER;

static void await_success(ncclComm_t comm) {
  AWAIT(state_of(comm) != ncclInProgress);
  OK(state_of(comm));
}

// Checks that this thread has both ranks of a communicator, on `devices`, and destroys them.
static void drive_both(const ncclComm_t comms[2], const int devices[2]) {
  float *values[2];
  cudaStream_t streams[2];
  for (int each = 0; each < 2; each++) {
    int device;
    OK(ncclCommCuDevice(comms[each], &device));
    EXPECT(device == reported(devices[each]));
    use(devices[each]);
    values[each] = PUT(each + 4);
    streams[each] = new_stream();
  }
  use(own_device);
  OK(ncclGroupStart());
  for (int each = 0; each < 2; each++) {
    OK(ncclAllReduce(values[each], values[each], 1, ncclFloat, ncclSum, comms[each], streams[each]));
  }
  OK(ncclGroupEnd());
  for (int each = 0; each < 2; each++) {
    float sum;
    use(devices[each]);
    synchronize(streams[each]);
    copy(&sum, values[each], sizeof sum);
    EXPECT(sum == 9);
  }
  use(own_device);
  for (int each = 0; each < 2; each++) OK(ncclCommDestroy(comms[each]));
}

static void start_up_in_a_group(void) {
  const int devices[] = {7, 4};
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  ncclComm_t comms[2];
  ncclUniqueId id;
  OK(ncclGetUniqueId(&id));
  OK(ncclGroupStart());
  for (int each = 0; each < 2; each++) {
    use(devices[each]);
    OK(ncclCommInitRankConfig(&comms[each], 2, id, each, &config));
  }
  use(own_device);
  OK(ncclGroupEnd());
  drive_both(comms, devices);
}

static void all_devices_at_once(void) {
  const int devices[] = {5, 3};
  ncclComm_t comms[2];
  OK(ncclCommInitAll(comms, 2, rank == 0 ? NULL : devices));
  drive_both(comms, rank == 0 ? (const int[]){0, 1} : devices);
}

static void several_ids(void) {
  ncclUniqueId ids[2];
  ncclComm_t comm;
  for (int each = 0; each < 2; each++) ids[each] = shared_id();
  OK(ncclCommInitRankScalable(&comm, RANKS, rank, 2, ids, NULL));
  IS_WORLD(comm);
  OK(ncclCommDestroy(comm));
}

static void split(void) {
  ncclComm_t part = world;
  OK(ncclCommSplit(world, rank == 1 ? NCCL_SPLIT_NOCOLOR : 5, -rank, &part, NULL));
  EXPECT((part == NULL) == (rank == 1));
  if (part) JOINS(part, rank == 0, 5);
  OK(ncclCommDestroy(part));
}

static void split_in_a_group_with_a_collective(void) {
  float *sum = PUT(1);
  ncclComm_t part;
  OK(ncclGroupStart());
  OK(add_up(sum, world));
  OK(ncclCommSplit(world, rank / 2, 0, &part, NULL));
  OK(ncclGroupEnd());
  HOLDS(sum, 3);
  JOINS(part, rank % 2, rank == 2 ? 4 : 3);
  OK(ncclCommDestroy(part));
}

// Rank 0 is ahead, so its calls return although they cannot have finished.
static void non_blocking_calls(void) {
  const ncclUniqueId id = shared_id();
  ncclComm_t comm, child;
  if (rank != 0) after(0);
  EXPECT(ncclCommInitRankConfig(&comm, RANKS, id, rank, &non_blocking) == ncclInProgress);
  if (rank == 0) EXPECT(state_of(comm) == ncclInProgress), after(0);
  await_success(comm);
  IS_WORLD(comm);

  // Without a config, the child is as its parent.
  if (rank != 0) after(0);
  OK(ncclGroupStart());
  OK(ncclCommSplit(comm, 0, rank, &child, NULL));
  EXPECT(ncclGroupEnd() == ncclInProgress);
  if (rank == 0) EXPECT(state_of(comm) == ncclInProgress), after(0);
  await_success(comm);
  await_success(child);
  IS_WORLD(child);

  EXPECT(ncclCommFinalize(child) == ncclInProgress);
  await_success(child);
  OK(ncclCommDestroy(child));
  OK(ncclCommDestroy(comm));
}

static bool has_thread(const char *name) {
  bool is_found = false;
  glob_t files;
  OK(glob("/proc/self/task/*/comm", 0, NULL, &files));
  for (size_t index = 0; index < files.gl_pathc; index++) {
    char line[32];
    FILE *file = fopen(files.gl_pathv[index], "r");
    if (!file) continue;
    is_found |= fgets(line, sizeof line, file) && strncmp(line, name, strlen(name)) == 0;
    fclose(file);
  }
  globfree(&files);
  return is_found;
}

// The second rank never comes, and there is no timeout.
static void an_abort_ends_a_start_up(void) {
  ncclUniqueId id;
  ncclComm_t comm;
  AWAIT(!has_thread("iccl-job"));
  OK(ncclGetUniqueId(&id));
  EXPECT(ncclCommInitRankConfig(&comm, 2, id, rank % 2, &non_blocking) == ncclInProgress);
  AWAIT(has_thread("iccl-job"));
  EXPECT(state_of(comm) == ncclInProgress);
  OK(ncclCommAbort(comm));
  AWAIT(!has_thread("iccl-job"));
}

static void shrink_and_grow(void) {
  ncclComm_t small = NULL, grown;
  ncclUniqueId id;
  if (rank != 0) {
    OK(ncclCommShrink(world, (int[]){0}, 1, &small, NULL, NCCL_SHRINK_DEFAULT));
    JOINS(small, rank - 1, 6);
  }
  if (rank == 2) OK(ncclCommGetUniqueId(small, &id));
  share(&id, sizeof id, 2);
  OK(ncclCommGrow(small, RANKS, rank == 1 ? NULL : &id, small ? -1 : 2, &grown, NULL));
  JOINS(grown, left(), 7);
  OK(ncclCommDestroy(small));
  OK(ncclCommDestroy(grown));
  IS_WORLD(world);
}

static void suspend(void) {
  uint64_t is_suspended;
  OK(ncclCommSuspend(world, NCCL_SUSPEND_MEM));
  OK(ncclCommMemStats(world, ncclStatGpuMemSuspended, &is_suspended));
  EXPECT(is_suspended == 1);
  FAILS(add_up(PUT(1), world), ncclInvalidUsage, "suspended");
  OK(ncclCommResume(world));
  OK(ncclCommMemStats(world, ncclStatGpuMemSuspended, &is_suspended));
  EXPECT(is_suspended == 0);
  IS_WORLD(world);
}

static void finalize(void) {
  float *sum = PUT(1), found;
  OK(add_up(sum, world));
  OK(ncclCommFinalize(world));
  // This copy does not wait for the stream.
  copy(&found, sum, sizeof found);
  EXPECT(found == 3);
  OK(state_of(world));
  FAILS(add_up(sum, world), ncclInvalidUsage, "finalized");
  REJECTED(ncclCommFinalize(world), "already");
  OK(ncclCommDestroy(world));
}

int main(int argc, char **argv) {
  start(argc, argv);
  non_blocking.blocking = 0;
  world = new_world();
  RUN(start_up_in_a_group);
  RUN(all_devices_at_once);
  RUN(several_ids);
  RUN(split);
  RUN(split_in_a_group_with_a_collective);
  RUN(non_blocking_calls);
  RUN(an_abort_ends_a_start_up);
  RUN(shrink_and_grow);
  RUN(suspend);
  RUN(finalize);
  return 0;
}
