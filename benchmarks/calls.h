// One library's operations on floats, with their inputs and expected results.
//
//   -DWITH_MPI      calls MPI instead of libinfiniccl
//   -DSTAGED        with MPI: its non-blocking calls, with one copy in and one out
//   -DBARE          calls no library, and makes its own two ranks (see bare.h)
//   -DMEM_ALLOC     without MPI: buffers come from infinicclMemAlloc

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { ALL_REDUCE, REDUCE, REDUCE_SCATTER, ALL_GATHER, GATHER, SCATTER, ALL_TO_ALL, BROADCAST, PING_PONG, KINDS };
static const char *const names[KINDS] = {"all_reduce", "reduce",     "reduce_scatter", "all_gather", "gather",
                                         "scatter",    "all_to_all", "broadcast",      "ping_pong"};

static int rank, ranks;

static void must(int code) {
  if (code == 0) return;
  fprintf(stderr, "rank %d: a call failed with %d\n", rank, code);
  exit(1);
}

// The number of elements that this rank reads and writes, for blocks of n elements.
static size_t read_by(int kind, size_t n, int root) {
  if (kind == ALL_GATHER || kind == GATHER) return n;
  return (kind == SCATTER || kind == BROADCAST) && rank != root ? 0 : n * ranks;
}

static size_t written_by(int kind, size_t n, int root) {
  if (kind == REDUCE_SCATTER || kind == SCATTER) return n;
  if (kind == BROADCAST) return rank == root ? 0 : n * ranks;
  return (kind == REDUCE || kind == GATHER) && rank != root ? 0 : n * ranks;
}

#ifdef WITH_MPI
#include <mpi.h>

#ifdef STAGED
static MPI_Request request;
#define CALL(name, Iname, ...) (must(MPI_##Iname(__VA_ARGS__, MPI_COMM_WORLD, &request)), MPI_Wait(&request, MPI_STATUS_IGNORE))
#else
#define CALL(name, Iname, ...) MPI_##name(__VA_ARGS__, MPI_COMM_WORLD)
#endif

static void start(void) {
  must(MPI_Init(NULL, NULL));
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
}

static void end(void) { must(MPI_Finalize()); }
static void maximum(double *value) { MPI_Allreduce(MPI_IN_PLACE, value, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD); }
static int send_to(float *in, size_t n, int peer) { return CALL(Send, Isend, in, n, MPI_FLOAT, peer, 0); }

static int receive_from(float *out, size_t n, int peer) {
  return MPI_Recv(out, n, MPI_FLOAT, peer, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

static int collective(int kind, float *in, float *out, size_t n, int root) {
  const MPI_Datatype t = MPI_FLOAT;
  switch (kind) {
    case ALL_REDUCE: return CALL(Allreduce, Iallreduce, in, out, n * ranks, t, MPI_SUM);
    case REDUCE: return CALL(Reduce, Ireduce, in, out, n * ranks, t, MPI_SUM, root);
    case REDUCE_SCATTER: return CALL(Reduce_scatter_block, Ireduce_scatter_block, in, out, n, t, MPI_SUM);
    case ALL_GATHER: return CALL(Allgather, Iallgather, in, n, t, out, n, t);
    case GATHER: return CALL(Gather, Igather, in, n, t, out, n, t, root);
    case SCATTER: return CALL(Scatter, Iscatter, in, n, t, out, n, t, root);
    case ALL_TO_ALL: return CALL(Alltoall, Ialltoall, in, n, t, out, n, t);
    default: return CALL(Bcast, Ibcast, rank == root ? in : out, n * ranks, t, root);
  }
}
#elif defined(BARE)
#include "bare.h"
#else
#include <infiniccl/infiniccl.h>

static infinicclComm_t comm;
#define CALL(name, ...) infiniccl##name(__VA_ARGS__, comm, NULL)

static void start(void) {
  must(infinicclInit(NULL, NULL));
  must(infinicclGetRank(&rank));
  must(infinicclGetSize(&ranks));
  must(infinicclCommInitAll(&comm, ranks, NULL));
}

static void end(void) { must(infinicclCommDestroy(comm)); }
static void maximum(double *value) { must(CALL(AllReduce, value, value, 1, infinicclDouble, infinicclMax)); }
static int send_to(float *in, size_t n, int peer) { return CALL(Send, in, n, infinicclFloat, peer); }
static int receive_from(float *out, size_t n, int peer) { return CALL(Recv, out, n, infinicclFloat, peer); }

static int collective(int kind, float *in, float *out, size_t n, int root) {
  const infinicclDataType_t t = infinicclFloat;
  switch (kind) {
    case ALL_REDUCE: return CALL(AllReduce, in, out, n * ranks, t, infinicclSum);
    case REDUCE: return CALL(Reduce, in, out, n * ranks, t, infinicclSum, root);
    case REDUCE_SCATTER: return CALL(ReduceScatter, in, out, n, t, infinicclSum);
    case ALL_GATHER: return CALL(AllGather, in, out, n, t);
    case GATHER: return CALL(Gather, in, out, n, t, root);
    case SCATTER: return CALL(Scatter, in, out, n, t, root);
    case ALL_TO_ALL: return CALL(AllToAll, in, out, n, t);
    default: return CALL(Bcast, rank == root ? in : out, n * ranks, t, root);
  }
}
#endif

#ifdef MEM_ALLOC
static float *allocate(size_t n) {
  void *memory;
  must(infinicclMemAlloc(&memory, n * sizeof(float)));
  return memory;
}
#define release infinicclMemFree
#else
static float *allocate(size_t n) { return malloc(n * sizeof(float)); }
#define release free
#endif

// The caller's input and output, and their two staging buffers.
static float *buffers[4];

static void call(int kind, size_t n, int root) {
  float *in = buffers[0], *out = buffers[1];
#ifdef STAGED
  in = memcpy(buffers[2], in, read_by(kind, n, root) * sizeof *in);
  out = buffers[3];
#endif
  if (kind != PING_PONG) {
    must(collective(kind, in, out, n, root));
  } else if ((rank ^ 1) < ranks) {
    if (rank % 2) must(receive_from(out, n * ranks, rank ^ 1));
    must(send_to(in, n * ranks, rank ^ 1));
    if (rank % 2 == 0) must(receive_from(out, n * ranks, rank ^ 1));
  }
  if (out != buffers[1]) memcpy(buffers[1], out, written_by(kind, n, root) * sizeof *out);
}

static float element(int of, size_t at) { return (float)(at % 509 + 3 * of); }

static float expected(int kind, size_t n, int root, size_t at) {
  const size_t own = rank * n + at % n;
  switch (kind) {
    case ALL_GATHER: case GATHER: return element(at / n, at % n);
    case SCATTER: return element(root, own);
    case ALL_TO_ALL: return element(at / n, own);
    case BROADCAST: return element(root, at);
    case PING_PONG: return (rank ^ 1) < ranks ? element(rank ^ 1, at) : 0;
    default: return ranks * element(0, kind == REDUCE_SCATTER ? own : at) + 1.5f * ranks * (ranks - 1);
  }
}

// Returns KINDS if no operation has this name.
static int kind_of(const char *name) {
  int kind = 0;
  while (kind < KINDS && strcmp(name, names[kind]) != 0) kind++;
  return kind;
}

static void create_buffers(size_t n) {
  for (int which = 0; which < 4; which++) must((buffers[which] = allocate(n * ranks)) == NULL);
  for (size_t at = 0; at < n * ranks; at++) buffers[0][at] = element(rank, at);
}

static void release_buffers(void) {
  for (int which = 0; which < 4; which++) release(buffers[which]);
}

static void clear_output(size_t n) { memset(buffers[1], 0, n * ranks * sizeof(float)); }

// Exits unless the output is that of a call whose root was rank 0.
static void check_output(int kind, size_t n) {
  for (size_t at = 0; at < written_by(kind, n, 0); at++) {
    if (buffers[1][at] == expected(kind, n, 0, at)) continue;
    fprintf(stderr, "rank %d: %s is wrong at element %zu\n", rank, names[kind], at);
    exit(1);
  }
}
