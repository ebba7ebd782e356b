// The ranks of a test program for NCCL, and how they check results and meet outside the library.

#include <nccl.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define RANKS 3

static int rank;
static const char *directory;
static const char *running = "the start";

static inline void expect(bool holds, const char *what, int line) {
  if (holds) return;
  fprintf(stderr, "rank %d, %s, line %d: %s\nlast error: %s\n", rank, running, line, what,
          ncclGetLastError(NULL));
  _exit(1);
}

static inline bool last_error_has(const char *text) {
  return strstr(ncclGetLastError(NULL), text) != NULL;
}

#define EXPECT(condition) expect(condition, #condition, __LINE__)
#define OK(call) expect((call) == 0, #call, __LINE__)
#define FAILS(call, code, text) expect((call) == (code) && last_error_has(text), #call, __LINE__)
#define REJECTED(call, text) FAILS(call, ncclInvalidArgument, text)
// The test's own deadline ends a wait that would last for ever.
#define AWAIT(condition) while (!(condition)) usleep(1000)

static inline int left(void) { return (rank + RANKS - 1) % RANKS; }
static inline int right(void) { return (rank + 1) % RANKS; }

// Copies `data` from the rank `from` to the others through a file. They wait for it.
static inline void share(void *data, size_t size, int from) {
  static int step;
  char draft[4096], path[4096];
  snprintf(draft, sizeof draft, "%s/draft-%d", directory, rank);
  snprintf(path, sizeof path, "%s/%d", directory, step++);
  FILE *file;
  if (rank == from) {
    EXPECT((file = fopen(draft, "w")) && fwrite(data, size, 1, file) == 1);
    OK(fclose(file) || rename(draft, path));
  } else {
    AWAIT(file = fopen(path, "r"));
    EXPECT(fread(data, size, 1, file) == 1);
    OK(fclose(file));
  }
}

// Holds the other ranks here until `first` has come.
static inline void after(int first) { share(&(char){0}, 1, first); }

static inline void meet(void) {
  for (int each = 0; each < RANKS; each++) after(each);
}

static inline ncclUniqueId shared_id(void) {
  ncclUniqueId id;
  if (rank == 0) OK(ncclGetUniqueId(&id));
  share(&id, sizeof id, 0);
  return id;
}

static inline ncclComm_t new_world(void) {
  ncclComm_t made;
  OK(ncclCommInitRank(&made, RANKS, shared_id(), rank));
  return made;
}

static inline ncclResult_t state_of(ncclComm_t comm) {
  ncclResult_t state;
  OK(ncclCommGetAsyncError(comm, &state));
  return state;
}

static inline void start_job(int argc, char **argv) {
  EXPECT(argc == 2 && getenv("INFINICCL_RANK"));
  directory = argv[1];
  rank = atoi(getenv("INFINICCL_RANK"));
}
