// Times one library's operations, and checks their results. compare.py builds it, with the flags
// of calls.h.
//
// The arguments are an operation, then sizes in bytes of its larger buffer. For each size, rank 0
// prints the microseconds per call: the median of several rounds, each timed on its slowest rank.
// The second column is the median core-to-core latency in nanoseconds (see distance.h).

#define _GNU_SOURCE
#include "distance.h"
// After distance.h, whose includes bare.h needs too.
#include "calls.h"

enum { ROUNDS = 9 };
static const double ROUND_SECONDS = 0.005;

// Returns the seconds per call. The root rotates, so that no rank can run ahead.
static double round_of(int kind, size_t n, long iterations) {
  double seconds = 0;
  maximum(&seconds);
  const double from = now();
  for (long iteration = 0; iteration < iterations; iteration++)
    for (int root = 0; root < ranks; root++) call(kind, n, root);
  seconds = (now() - from) / iterations / ranks;
  maximum(&seconds);
  return seconds;
}

static int ascending(const void *left, const void *right) {
  const double a = *(const double *)left, b = *(const double *)right;
  return (a > b) - (a < b);
}

static double median(double *samples) {
  qsort(samples, ROUNDS, sizeof *samples, ascending);
  return samples[ROUNDS / 2];
}

static void measure(int kind, size_t n) {
  round_of(kind, n, 1);
  const long iterations = 1 + ROUND_SECONDS / ranks / round_of(kind, n, 2);
  double times[ROUNDS], distances[ROUNDS];
  for (int round = 0; round < ROUNDS; round++) {
    times[round] = round_of(kind, n, iterations) / (kind == PING_PONG ? 2 : 1);
    distances[round] = distance(rank);
  }
  clear_output(n);
  call(kind, n, 0);
  check_output(kind, n);
  if (rank == 0) printf("%.4f %.1f\n", median(times) * 1e6, median(distances) * 1e9);
}

int main(int argc, char **argv) {
  const int kind = argc < 3 ? KINDS : kind_of(argv[1]);
  if (kind == KINDS) return fputs("usage: timing OPERATION BYTES...\n", stderr), 2;
  start();
  for (int index = 2; index < argc; index++) {
    const size_t n = 1 + (strtoull(argv[index], NULL, 10) - 1) / sizeof(float) / ranks;
    create_buffers(n);
    measure(kind, n);
    release_buffers();
  }
  end();
  return 0;
}
