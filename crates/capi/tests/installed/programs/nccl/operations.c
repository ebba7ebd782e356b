// The collectives and messages, with every type and operator.

#include "device.h"

static ncclComm_t comm;

static ncclCollConfig_t *config;
static bool has_config_argument;

#define CALL(name, ...)                                                   \
  OK(has_config_argument ? name##Config(__VA_ARGS__, comm, stream, config) \
                         : name(__VA_ARGS__, comm, stream))

// A buffer that only the root needs is null on the other ranks.
static void collectives(void) {
  const float first = 10 * rank;
  float *in = PUT(first, first + 1, first + 2), *out = PUT(0, 0, 0, 0);
  CALL(ncclAllReduce, in, out, 3, ncclFloat, ncclSum);
  HOLDS(out, 30, 33, 36, 0);
  CALL(ncclBroadcast, rank == 1 ? in : NULL, out, 2, ncclFloat, 1);
  HOLDS(out, 10, 11, 36, 0);
  CALL(ncclReduce, in, rank == 2 ? out : NULL, 3, ncclFloat, ncclMax, 2);
  if (rank == 2) HOLDS(out, 20, 21, 22, 0);
  CALL(ncclAllGather, in + 1, out, 1, ncclFloat);
  HOLDS(out, 1, 11, 21, 0);
  CALL(ncclReduceScatter, in, out, 1, ncclFloat, ncclSum);
  HOLDS(out, 30 + 3 * rank, 11, 21, 0);
  CALL(ncclAlltoAll, in, out, 1, ncclFloat);
  HOLDS(out, rank, 10 + rank, 20 + rank, 0);
  CALL(ncclGather, in + 2, rank == 1 ? out : NULL, 1, ncclFloat, 1);
  if (rank == 1) HOLDS(out, 2, 12, 22, 0);
  CALL(ncclScatter, rank == 2 ? in : NULL, out + 3, 1, ncclFloat, 2);
  HOLDS(out + 3, 20 + rank);
  HOLDS(in, first, first + 1, first + 2);
}

static void collectives_with_a_config(void) {
  ncclCollConfig_t tuned = NCCL_COLLCONFIG_INITIALIZER;
  tuned.minCTAs = tuned.maxCTAs = 2;
  // XLA rules out some of NCCL's algorithms like this.
  tuned.algSelection = "^symk";
  has_config_argument = true;
  collectives();
  config = &tuned;
  collectives();
}

static void in_place(void) {
  float *all = PUT(rank, rank, rank);
  OK(ncclBcast(all + 1, 1, ncclFloat, 2, comm, stream));
  HOLDS(all, rank, 2, rank);
  OK(ncclAllGather(all + rank, all, 1, ncclFloat, comm, stream));
  HOLDS(all, 0, 2, 2);
  OK(ncclReduceScatter(all, all + rank, 1, ncclFloat, ncclSum, comm, stream));
  HOLDS(all + rank, rank ? 6 : 0);
  all = PUT(rank, 10 + rank, 20 + rank);
  OK(ncclAlltoAll(all, all, 1, ncclFloat, comm, stream));
  HOLDS(all, 10 * rank, 10 * rank + 1, 10 * rank + 2);
  // nccl-tests does this, and ignores the result.
  OK(ncclGroupStart());
  OK(ncclSend(all, 3, ncclFloat, right(), comm, stream));
  OK(ncclRecv(all, 3, ncclFloat, left(), comm, stream));
  OK(ncclGroupEnd());
  IS_WORLD(comm);
}

typedef struct {
  ncclDataType_t code;
  size_t size;
  bool is_signed;
  int exponent_bits;
} Type;

static const Type TYPES[ncclNumTypes] = {
    {ncclInt8, 1, true, 0},       {ncclUint8, 1, false, 0},     {ncclInt32, 4, true, 0},
    {ncclUint32, 4, false, 0},    {ncclInt64, 8, true, 0},      {ncclUint64, 8, false, 0},
    {ncclFloat16, 2, true, 5},    {ncclFloat32, 4, true, 8},    {ncclFloat64, 8, true, 11},
    {ncclBfloat16, 2, true, 8},   {ncclFloat8e4m3, 1, true, 4}, {ncclFloat8e5m2, 1, true, 5},
};

// Writes a small integer other than 0 as element `index` of an array of `type`.
static void store(void *array, size_t index, Type type, int64_t value) {
  uint64_t bits = value;
  if (type.exponent_bits) {
    const int width = 8 * type.size, mantissa_bits = width - 1 - type.exponent_bits;
    const uint64_t magnitude = llabs(value), power = 63 - __builtin_clzll(magnitude);
    const uint64_t exponent = power + (1 << (type.exponent_bits - 1)) - 1;
    const uint64_t mantissa = (magnitude - (1 << power)) << mantissa_bits >> power;
    bits = (uint64_t)(value < 0) << (width - 1) | exponent << mantissa_bits | mantissa;
  }
  memcpy((char *)array + index * type.size, &bits, type.size);
}

// With these, every float holds the partial results exactly, and no two operators agree. An
// unsigned sum wraps, and as in NCCL it does so before an average divides it.
static const int INPUTS[][RANKS] = {{1, 1, 4}, {-2, 2, 3}, {3, -2, 2}, {2, 2, 2}, {4, 1, 1}};
static const int SCALES[RANKS] = {-1, 1, 2};

static int64_t input(size_t index, int of_rank) {
  return INPUTS[index % (sizeof INPUTS / sizeof *INPUTS)][of_rank];
}

static int64_t reduced(Type type, ncclRedOp_t op, size_t index) {
  int64_t result = op == ncclProd;
  for (int each = 0; each < RANKS; each++) {
    const int64_t value = input(index, each);
    const bool is_above = type.is_signed ? value > result : (uint64_t)value > (uint64_t)result;
    if (op == ncclProd) result *= value;
    else if (op == ncclSum || op == ncclAvg) result += value;
    else if (op >= ncclNumOps) result += SCALES[each] * value;
    else if (each == 0 || is_above == (op == ncclMax)) result = value;
  }
  return op == ncclAvg ? result / RANKS : result;
}

static void every_type_and_operator(void) {
  // Smaller calls would bypass the vendor library. The last element must stay as it is.
  enum { BYTES = 4200 };
  static char values[BYTES + 8], wanted[BYTES + 8], name[64];
  void *buffer = upload(values, sizeof values);
  running = name;
  for (const Type *type = TYPES; type < TYPES + ncclNumTypes; type++) {
    const size_t count = BYTES / type->size;
    uint64_t scale;
    ncclRedOp_t ops[] = {ncclSum, ncclProd, ncclMax, ncclMin, ncclAvg, ncclSum};
    store(&scale, 0, *type, SCALES[rank]);
    OK(ncclRedOpCreatePreMulSum(&ops[5], &scale, type->code, ncclScalarHostImmediate, comm));
    EXPECT(ops[5] >= ncclNumOps);
    scale = 0;
    for (const ncclRedOp_t *op = ops; op <= &ops[5]; op++) {
      snprintf(name, sizeof name, "type %d, operator %d", type->code, *op);
      for (size_t index = 0; index <= count; index++) {
        const int64_t own = input(index, rank);
        store(values, index, *type, own);
        store(wanted, index, *type, index < count ? reduced(*type, *op, index) : own);
      }
      copy(buffer, values, sizeof values);
      OK(ncclAllReduce(buffer, buffer, count, type->code, *op, comm, stream));
      EXPECT(holds(buffer, wanted, BYTES + type->size));
    }
    OK(ncclRedOpDestroy(ops[5], comm));
  }
}

static void a_signed_average_wraps(void) {
  int8_t *values = upload((int8_t[]){70, -70, -rank / 2}, 3);
  OK(ncclAllReduce(values, values, 3, ncclInt8, ncclAvg, comm, stream));
  EXPECT(holds(values, (int8_t[]){(210 - 256) / 3, (256 - 210) / 3, 0}, 3));
}

static void a_scale_on_the_device(void) {
  if (vendor == CPU) return;
  float *scale = PUT(0), *in = PUT(1, 2, 3), *out = PUT(0, 0, 0, 0);
  ncclRedOp_t op;
  OK(ncclRedOpCreatePreMulSum(&op, scale, ncclFloat, ncclScalarDevice, comm));
  copy(scale, FLOATS(rank + 0.5));
  OK(ncclGroupStart());
  OK(ncclReduceScatter(in, out, 1, ncclFloat, op, comm, stream));
  OK(ncclReduce(in, out + 1, 3, ncclFloat, op, 1, comm, stream));
  // torch destroys the operator before it ends its group.
  OK(ncclRedOpDestroy(op, comm));
  OK(ncclGroupEnd());
  HOLDS(out, 4.5 * (rank + 1));
  if (rank == 1) HOLDS(out + 1, 4.5, 9, 13.5);
}

static void groups(void) {
  float *own = PUT(rank), *from = PUT(-1, -1, -1), *sum = PUT(1);
  OK(ncclGroupStart());
  OK(ncclGroupEnd());
  OK(ncclGroupStart());
  for (int peer = 0; peer < RANKS; peer++) {
    OK(ncclGroupStart());
    OK(ncclRecv(from + peer, 1, ncclFloat, peer, comm, stream));
    OK(ncclSend(own, 1, ncclFloat, peer, comm, stream));
    OK(ncclGroupEnd());
  }
  OK(add_up(sum, comm));
  HOLDS(from, -1, -1, -1);
  OK(ncclGroupEnd());
  HOLDS(from, 0, 1, 2);
  HOLDS(sum, 3);

  if (rank == 0) OK(ncclSend(sum, 1, ncclFloat, 2, comm, stream));
  if (rank == 2) OK(ncclRecv(own, 1, ncclFloat, 0, comm, stream));
  HOLDS(own, rank == 2 ? 3 : rank);
}

// The second call reads what the first writes. Calls on host memory would run concurrently.
static void two_communicators_on_one_stream(void) {
  if (vendor == CPU) return;
  ncclComm_t comms[] = {comm, new_world()};
  for (int turn = 0; turn < 10; turn++) {
    float *values = PUT(turn + 1, 0, 0);
    OK(ncclGroupStart());
    for (int step = 0; step < 2; step++) {
      ncclComm_t on = comms[(turn + step) % 2];
      OK(ncclAllReduce(values + step, values + step + 1, 1, ncclFloat, ncclSum, on, stream));
    }
    OK(ncclGroupEnd());
    HOLDS(values, turn + 1, 3 * (turn + 1), 9 * (turn + 1));
  }
  OK(ncclCommDestroy(comms[1]));
}

// They need no buffer, and no call of another rank.
static void empty_calls(void) {
  if (rank == 0) {
    OK(ncclAllReduce(NULL, NULL, 0, ncclFloat, ncclSum, comm, stream));
    OK(ncclAllGather(NULL, NULL, 0, ncclInt8, comm, stream));
    OK(ncclRecv(NULL, 0, ncclFloat, 1, comm, stream));
  }
  IS_WORLD(comm);
}

static void write_late(void *value) {
  usleep(50 * 1000);
  *(float *)value = 1 << rank;
}

static void pinned_memory_that_the_stream_is_writing(void) {
  if (vendor == CPU) return;
  float *value;
  OK(EITHER(cuMemHostAlloc, mcMallocHost)(&value, sizeof *value, 0));
  *value = 0;
  on_stream(write_late, value);
  OK(add_up(value, comm));
  synchronize(stream);
  EXPECT(*value == 7);
  OK(EITHER(cuMemFreeHost, mcFreeHost)(value));
}

static void wait_until_set(void *flag) { AWAIT(__atomic_load_n((bool *)flag, __ATOMIC_SEQ_CST)); }

// An event that has never been recorded counts as complete.
static void a_launch_event_is_recorded(void) {
  static bool is_released;
  float *value = PUT(1);
  ncclCollConfig_t with_event = NCCL_COLLCONFIG_INITIALIZER;
  cudaEvent_t *event = &with_event.launchCompletionEvent;
  if (vendor == NVIDIA) {
    OK(RUNTIME(cuEventCreate)(event, cudaEventDisableTiming));
    on_stream(wait_until_set, &is_released);
  }
  OK(ncclAllReduceConfig(value, value, 1, ncclFloat, ncclSum, comm, stream, &with_event));
  if (*event) EXPECT(RUNTIME(cuEventQuery)(*event) == cudaErrorNotReady);
  __atomic_store_n(&is_released, true, __ATOMIC_SEQ_CST);
  HOLDS(value, 3);
  if (*event) OK(RUNTIME(cuEventQuery)(*event));
}

static void memory_is_on_the_current_device(void) {
  enum { DEVICE_ORDINAL = 9 };
  int device;
  if (vendor != NVIDIA) return;
  OK(RUNTIME(cuPointerGetAttribute)(&device, DEVICE_ORDINAL, PUT(0)));
  EXPECT(device == own_device);
}

int main(int argc, char **argv) {
  start(argc, argv);
  comm = new_world();
  RUN(collectives);
  RUN(collectives_with_a_config);
  RUN(in_place);
  RUN(every_type_and_operator);
  RUN(a_signed_average_wraps);
  RUN(a_scale_on_the_device);
  RUN(groups);
  RUN(two_communicators_on_one_stream);
  RUN(empty_calls);
  RUN(pinned_memory_that_the_stream_is_writing);
  RUN(a_launch_event_is_recorded);
  RUN(memory_is_on_the_current_device);
  OK(ncclCommDestroy(comm));
  return 0;
}
