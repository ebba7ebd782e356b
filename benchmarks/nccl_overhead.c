// The microseconds that one rank's all-reduce takes to queue, directly on NCCL and through us.
// Prints a line for each turn and form: the form, and the two times.

#include <cuda_runtime.h>
#include <infiniccl/infiniccl.h>
#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { COUNT = 256, CALLS = 200, TURNS = 101 };

#define OK(call)                                                  \
  if (call) {                                                     \
    fprintf(stderr, "%s: %s\n", #call, infinicclGetLastError(0)); \
    exit(1);                                                      \
  }

static double micros(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return 1e6 * now.tv_sec + 1e-3 * now.tv_nsec;
}

int main(void) {
  ncclComm_t direct;
  infinicclComm_t ours;
  cudaStream_t stream;
  float *input;
  OK(cudaMalloc((void **)&input, 2 * COUNT * sizeof *input));
  OK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  OK(ncclCommInitAll(&direct, 1, NULL));
  OK(infinicclCommInitAll(&ours, 1, NULL));

  for (int turn = 0; turn < 2 * TURNS; turn++) {
    float *output = input + turn % 2 * COUNT;
    double start = micros();
    for (int call = 0; call < CALLS; call++) {
      OK(ncclAllReduce(input, output, COUNT, ncclFloat, ncclSum, direct, stream));
    }
    OK(cudaStreamSynchronize(stream));
    double middle = micros();
    for (int call = 0; call < CALLS; call++) {
      OK(infinicclAllReduce(input, output, COUNT, infinicclFloat, infinicclSum, ours, stream));
    }
    OK(cudaStreamSynchronize(stream));
    printf("%s %f %f\n", turn % 2 ? "out-of-place" : "in-place", (middle - start) / CALLS,
           (micros() - middle) / CALLS);
  }
  OK(infinicclCommDestroy(ours));
  OK(ncclCommDestroy(direct));
  return 0;
}
