// Rank 2 is a CPU rank on libinfiniccl, and the others are on the drop-in.

#include <infiniccl/infiniccl.h>

#include "device.h"

// The two libraries have different numbers for this type.
enum { COUNT = 2000 };
static double values[COUNT], sums[COUNT];

static void on_libinfiniccl(void) {
  infinicclUniqueId id;
  infinicclComm_t comm;
  float message = 5;
  share(&id, sizeof id, 0);
  OK(infinicclCommInitRank(&comm, RANKS, id, rank));
  OK(infinicclAllReduce(values, values, COUNT, infinicclFloat64, infinicclSum, comm, NULL));
  OK(memcmp(values, sums, sizeof sums));
  OK(infinicclSend(&message, 1, infinicclFloat, 0, comm, NULL));
  OK(infinicclCommDestroy(comm));
}

static void on_the_drop_in(void) {
  ncclComm_t comm = new_world();
  void *buffer = upload(values, sizeof values);
  float *message = PUT(0);
  OK(ncclAllReduce(buffer, buffer, COUNT, ncclFloat64, ncclSum, comm, stream));
  EXPECT(holds(buffer, sums, sizeof sums));
  if (rank == 0) OK(ncclRecv(message, 1, ncclFloat, 2, comm, stream));
  HOLDS(message, rank == 0 ? 5 : 0);
  OK(ncclCommDestroy(comm));
}

int main(int argc, char **argv) {
  start(argc, argv);
  for (int index = 0; index < COUNT; index++) {
    values[index] = index << rank;
    sums[index] = 7 * index;
  }
  if (rank == 2) RUN(on_libinfiniccl);
  else RUN(on_the_drop_in);
  return 0;
}
