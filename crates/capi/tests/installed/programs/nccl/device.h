// A rank's memory and stream: on a stand-in for NVIDIA's or MetaX's runtime, or on the CPU.

#include <dlfcn.h>

#include "job.h"

static enum { CPU, NVIDIA, METAX } vendor;
static void *runtime;
static int own_device;
static cudaStream_t stream;

static void *allocations[256];
static int allocated;

typedef int (*Function)();

static inline Function function_in(void *library, const char *name) {
  union {
    void *address;
    Function function;
  } symbol = {dlsym(library, name)};
  expect(symbol.address != NULL, name, __LINE__);
  return symbol.function;
}

#define RUNTIME(name) function_in(runtime, #name)
#define EITHER(nvidia, metax) (vendor == NVIDIA ? RUNTIME(nvidia) : RUNTIME(metax))

static inline void use(int device) {
  void *context;
  if (vendor == METAX) OK(RUNTIME(mcSetDevice)(device));
  if (vendor != NVIDIA) return;
  OK(RUNTIME(cuDevicePrimaryCtxRetain)(&context, device));
  OK(RUNTIME(cuCtxSetCurrent)(context));
}

// The number that the library must report for a rank on `device`.
static inline int reported(int device) { return vendor == CPU ? -1 : device; }

static inline cudaStream_t new_stream(void) {
  cudaStream_t made = NULL;
  if (vendor != CPU) OK(EITHER(cuStreamCreate, mcStreamCreateWithFlags)(&made, 1));
  return made;
}

static inline void synchronize(cudaStream_t which) {
  if (vendor != CPU) OK(EITHER(cuStreamSynchronize, mcStreamSynchronize)(which));
}

// Runs `function` when the stream gets there.
static inline void on_stream(void (*function)(void *), void *argument) {
  if (vendor == CPU) function(argument);
  else OK(EITHER(cuLaunchHostFunc, mcLaunchHostFunc)(stream, function, argument));
}

static inline void copy(void *to, const void *from, size_t size) {
  if (vendor == CPU) memcpy(to, from, size);
  if (vendor == NVIDIA) OK(RUNTIME(cuMemcpy)(to, from, size));
  if (vendor == METAX) OK(RUNTIME(mcMemcpy)(to, from, size, cudaMemcpyDefault));
}

// The copy lasts until the end of the case.
static inline void *upload(const void *data, size_t size) {
  EXPECT(allocated < (int)(sizeof allocations / sizeof *allocations));
  OK(ncclMemAlloc(&allocations[allocated], size));
  copy(allocations[allocated], data, size);
  return allocations[allocated++];
}

// Waits for the stream, and compares.
static inline bool holds(const void *buffer, const void *wanted, size_t size) {
  void *found = malloc(size);
  synchronize(stream);
  copy(found, buffer, size);
  bool is_equal = memcmp(found, wanted, size) == 0;
  free(found);
  return is_equal;
}

#define FLOATS(...) (const float[]){__VA_ARGS__}, sizeof((const float[]){__VA_ARGS__})
#define PUT(...) ((float *)upload(FLOATS(__VA_ARGS__)))
#define HOLDS(buffer, ...) expect(holds(buffer, FLOATS(__VA_ARGS__)), #__VA_ARGS__, __LINE__)

static inline ncclResult_t add_up(float *value, ncclComm_t comm) {
  return ncclAllReduce(value, value, 1, ncclFloat, ncclSum, comm, stream);
}

// Checks this rank's place in `comm`, and that the job's ranks in it are the bits of `members`.
#define JOINS(comm, place, members)                                          \
  do {                                                                       \
    int found_place, found_size;                                             \
    float *bits = PUT(1 << rank);                                            \
    OK(ncclCommUserRank(comm, &found_place));                                \
    OK(ncclCommCount(comm, &found_size));                                    \
    EXPECT(found_place == (place) && found_size == __builtin_popcount(members)); \
    OK(add_up(bits, comm));                                                  \
    HOLDS(bits, members);                                                    \
  } while (0)

#define IS_WORLD(comm) JOINS(comm, rank, 7)

#define RUN(test_case)                                                \
  do {                                                                \
    running = #test_case;                                             \
    test_case();                                                      \
    while (allocated > 0) OK(ncclMemFree(allocations[--allocated]));  \
  } while (0)

// A rank uses the device with its own number, unless INFINICCL_DEVICE has one.
static inline void start(int argc, char **argv) {
  start_job(argc, argv);
  const char *name = getenv("INFINICCL_DEVICE"), *index = strchr(name, ':');
  char path[4096] = "libcuda.so.1";
  vendor = name[0] == 'n' ? NVIDIA : name[0] == 'm' ? METAX : CPU;
  if (vendor == METAX) snprintf(path, sizeof path, "%s/lib/libmcruntime.so", getenv("MACA_PATH"));
  if (vendor != CPU) EXPECT((runtime = dlopen(path, RTLD_NOW)) != NULL);
  if (vendor == NVIDIA) OK(RUNTIME(cuInit)(0));
  own_device = index ? atoi(index + 1) : rank;
  use(own_device);
  stream = new_stream();
}
