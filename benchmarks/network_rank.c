// A rank of network.py, on this library or on MPI. network_jobs.py describes its commands.
//
// The argument is the path of the socket from which they come.

#define _GNU_SOURCE
#include <errno.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "distance.h"
#include "calls.h"

#ifdef WITH_MPI
// With btl_tcp_links above 1, Open MPI 4.1 can hang in a first call in which both ranks of a pair send.
// So one of them opens all their connections before, with a message that is striped over them.
static void open_connections(void) {
  enum { COUNT = 1 << 19 };
  static float message[COUNT];
  for (int peer = 0; peer < ranks; peer++)
    if (peer != rank) must(peer < rank ? receive_from(message, COUNT, peer) : send_to(message, COUNT, peer));
}

static void all_reduce_group(size_t count, int calls) {
  MPI_Request requests[calls];
  for (int index = 0; index < calls; index++)
    must(MPI_Iallreduce(buffers[0] + index * count, buffers[1] + index * count, count, MPI_FLOAT, MPI_SUM,
                        MPI_COMM_WORLD, &requests[index]));
  must(MPI_Waitall(calls, requests, MPI_STATUSES_IGNORE));
}
#else
static void all_reduce_group(size_t count, int calls) {
  must(infinicclGroupStart());
  for (int index = 0; index < calls; index++)
    must(CALL(AllReduce, buffers[0] + index * count, buffers[1] + index * count, count, infinicclFloat, infinicclSum));
  must(infinicclGroupEnd());
}
#endif

// Returns the time at which this rank has finished.
static double run(int kind, size_t n, int calls, long long start_ns, long repeats) {
  const struct timespec start = {start_ns / 1000000000, start_ns % 1000000000};
  while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &start, NULL) == EINTR) continue;
  for (long repeat = 0; repeat < repeats; repeat++) {
    if (calls > 1) all_reduce_group(n * ranks / calls, calls);
    else call(kind, n, 0);
  }
  const double finished = now();
  // A library may still hold data for the other ranks, and send it only from within a call.
  maximum(&(double){0});
  return finished;
}

int main(int argc, char **argv) {
  if (argc != 2) return fputs("usage: network_rank SOCKET\n", stderr), 2;
  start();
#ifdef WITH_MPI
  open_connections();
#endif
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  snprintf(address.sun_path, sizeof address.sun_path, "%s", argv[1]);
  const int driver = socket(AF_UNIX, SOCK_STREAM, 0);
  if (connect(driver, (struct sockaddr *)&address, sizeof address) != 0) return perror(argv[1]), 1;

  FILE *commands = fdopen(driver, "r");
  int kind = KINDS, calls = 0;
  size_t n = 0;
  for (char line[128]; fgets(line, sizeof line, commands);) {
    char name[32];
    size_t bytes;
    long long start_ns;
    long repeats;
    double answer = 0;
    if (sscanf(line, "prepare %31s %zu %d", name, &bytes, &calls) == 3 && (kind = kind_of(name)) < KINDS) {
      release_buffers();
      create_buffers(n = bytes * calls / sizeof(float) / ranks);
    } else if (sscanf(line, "run %lld %ld", &start_ns, &repeats) == 2) {
      answer = run(kind, n, calls, start_ns, repeats);
    } else if (strcmp(line, "clear\n") == 0) {
      clear_output(n);
    } else if (strcmp(line, "check\n") == 0) {
      check_output(kind, n);
    } else {
      return fprintf(stderr, "rank %d: unknown command: %s", rank, line), 2;
    }
    dprintf(driver, "%.9f\n", answer);
  }
  end();
  return 0;
}
