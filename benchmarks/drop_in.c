// Measures the host's time to enqueue a call through the drop-in, beside that through our own C
// API. It fails if the drop-in takes 1 µs more. It needs an NVIDIA GPU, but no CUDA toolkit:
//
//   cc -O2 benchmarks/drop_in.c -o drop_in -ldl
//   icclrun --nccl -n 2 ./drop_in PREFIX/lib/libinfiniccl.so

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { COUNT = 256, CALLS = 16, TURNS = 201, SUM = 0 };
enum Form { ALL_REDUCE, SEND_RECV, FORMS };

#define OK(call)                             \
  if (call) {                                \
    fprintf(stderr, "%s has failed\n", #call); \
    exit(1);                                 \
  }

typedef struct {
  char bytes[128];
} UniqueId;

// The two libraries differ only in their prefix and in their number for a type.
typedef struct {
  void *comm;
  int float32;
  int (*all_reduce)(const void *, void *, size_t, int, int, void *, void *);
  int (*send)(const void *, size_t, int, int, void *, void *);
  int (*recv)(void *, size_t, int, int, void *, void *);
  int (*group_start)(void), (*group_end)(void);
} Api;

static void *driver, *stream;
static float *input, *output;
static int rank;

static void *find(void *library, const char *prefix, const char *name) {
  char symbol[64];
  snprintf(symbol, sizeof symbol, "%s%s", prefix, name);
  void *address = library ? dlsym(library, symbol) : NULL;
  if (address) return address;
  fprintf(stderr, "cannot load %s\n", symbol);
  exit(1);
}

#define CALL(library, name, types, ...) OK(((int(*) types)find(library, "", #name))(__VA_ARGS__))

static Api load(void *library, const char *prefix, int float32) {
  return (Api){.float32 = float32,
               .all_reduce = find(library, prefix, "AllReduce"),
               .send = find(library, prefix, "Send"),
               .recv = find(library, prefix, "Recv"),
               .group_start = find(library, prefix, "GroupStart"),
               .group_end = find(library, prefix, "GroupEnd")};
}

static double micros(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return 1e6 * now.tv_sec + 1e-3 * now.tv_nsec;
}

static void enqueue(const Api *api, enum Form form) {
  if (form == ALL_REDUCE) {
    OK(api->all_reduce(input, output, COUNT, api->float32, SUM, api->comm, stream));
    return;
  }
  OK(api->group_start());
  OK(api->send(input, COUNT, api->float32, 1 - rank, api->comm, stream));
  OK(api->recv(output, COUNT, api->float32, 1 - rank, api->comm, stream));
  OK(api->group_end());
}

// The first call is not timed, since it finds the caches cold after the wait.
static double measure(const Api *api, enum Form form) {
  enqueue(api, form);
  const double start = micros();
  for (int made = 0; made < CALLS; made++) enqueue(api, form);
  const double each = (micros() - start) / CALLS;
  CALL(driver, cuStreamSynchronize, (void *), stream);
  return each;
}

static int ascending(const void *a, const void *b) {
  return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double times[TURNS]) {
  qsort(times, TURNS, sizeof *times, ascending);
  return times[TURNS / 2];
}

// Returns how much longer the drop-in takes. The two take turns at going first.
static double compare(const Api apis[2], enum Form form) {
  double own[TURNS], extra[TURNS];
  for (int turn = 0; turn < TURNS; turn++) {
    double times[2];
    for (int each = turn; each < turn + 2; each++) times[each % 2] = measure(&apis[each % 2], form);
    own[turn] = times[0];
    extra[turn] = times[1] - times[0];
  }
  const char *name = form == ALL_REDUCE ? "all-reduce" : "send and receive";
  if (rank == 0) printf("result: %s %.2f µs, the drop-in %+.2f\n", name, median(own), median(extra));
  return median(extra);
}

int main(int argc, char **argv) {
  if (argc != 2) return fprintf(stderr, "usage: icclrun --nccl -n 2 %s LIBINFINICCL\n", *argv), 2;
  void *ours = dlopen(argv[1], RTLD_NOW), *drop_in = dlopen("libnccl.so.2", RTLD_NOW);
  driver = dlopen("libcuda.so.1", RTLD_NOW);
  find(drop_in, "infiniccl", "NcclDropIn");
  Api apis[] = {load(ours, "infiniccl", 10), load(drop_in, "nccl", 7)};

  UniqueId id;
  CALL(ours, infinicclGetRank, (int *), &rank);
  // This also makes the device current.
  CALL(ours, infinicclCommInitAll, (void **, int, int *), &apis[0].comm, 2, NULL);
  if (rank == 0) {
    CALL(drop_in, ncclGetUniqueId, (UniqueId *), &id);
    OK(apis[0].send(&id, sizeof id / sizeof(float), apis[0].float32, 1, apis[0].comm, NULL));
  } else {
    OK(apis[0].recv(&id, sizeof id / sizeof(float), apis[0].float32, 0, apis[0].comm, NULL));
  }
  CALL(drop_in, ncclCommInitRank, (void **, int, UniqueId, int), &apis[1].comm, 2, id, rank);
  CALL(driver, cuMemAlloc_v2, (float **, size_t), &input, 2 * COUNT * sizeof *input);
  CALL(driver, cuStreamCreate, (void **, unsigned), &stream, 1);
  output = input + COUNT;

  int is_slow = 0;
  for (enum Form form = 0; form < FORMS; form++) is_slow |= compare(apis, form) >= 1;
  CALL(drop_in, ncclCommDestroy, (void *), apis[1].comm);
  CALL(ours, infinicclCommDestroy, (void *), apis[0].comm);
  fflush(stdout);
  return rank == 0 && is_slow;
}
