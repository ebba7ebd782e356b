
/*
 * A program runs as several processes, called ranks, which form a communicator and call operations
 * on it. The interface follows NCCL's. A program that a launcher has started looks like this:
 *
 *   infinicclInit(&argc, &argv);
 *   infinicclCommInitAll(&comm, 0, NULL);
 *   infinicclAllReduce(sendbuff, recvbuff, count, infinicclFloat, infinicclSum, comm, NULL);
 *   infinicclCommDestroy(comm);
 *   infinicclFinalize();
 *
 * These rules apply to every function, and all functions may be called from any thread.
 *
 * Errors     A function that fails returns a code other than infinicclSuccess, and
 *            infinicclGetLastError then explains why. A call with an invalid argument sends
 *            nothing, and leaves the communicator usable. Any other failure of an operation is
 *            permanent: every later operation on that communicator returns it.
 * Handles    A handle that is null, invalid or already destroyed gives infinicclInvalidArgument.
 * Pointers   A pointer to a result is written only on success, and is never read. Null is rejected
 *            unless the function allows it, and any other pointer must be valid.
 * Buffers    A call's buffers must either both be in host memory, with any alignment, or both be
 *            on the rank's device, aligned for their type. An empty buffer may be null. Counts and
 *            offsets are in elements. `sendbuff` and `recvbuff` may overlap only as the function's
 *            in-place form describes. The buffers belong to the call until it has finished or
 *            failed or, on a device, until it has completed on its stream.
 * Streams    A call on device memory is enqueued on `stream`, and returns without waiting for it.
 *            A call on host memory ignores `stream` and, outside a group, blocks until it is done.
 * Order      All ranks must call the same collectives in the same order, with the same data type,
 *            operator and root.
 */

#define INFINICCL_MAJOR @MAJOR@
#define INFINICCL_MINOR @MINOR@
#define INFINICCL_PATCH @PATCH@
#define INFINICCL_VERSION(major, minor, patch) ((major) * 10000 + (minor) * 100 + (patch))
#define INFINICCL_VERSION_CODE INFINICCL_VERSION(INFINICCL_MAJOR, INFINICCL_MINOR, INFINICCL_PATCH)

// As the peer or the tag of infinicclRecvUpTo or of a probe, these match any.
#define INFINICCL_ANY_SOURCE (-1)
#define INFINICCL_ANY_TAG (-1)

// An `infinicclConfig_t` with every option at its default.
#define INFINICCL_CONFIG_INIT { sizeof(infinicclConfig_t), 0, 0, 0 }

// Initialisers for the configs of expert parallelism, which set `struct_size` and zero the rest.
#define INFINICCL_EP_GROUP_CONFIG_INIT \
  { sizeof(infinicclEpGroupConfig_t), 0, 0, 0, 0, 0, 0, infinicclInt8, 0, 0, 0 }
#define INFINICCL_EP_LAYER_CONFIG_INIT { sizeof(infinicclEpLayerConfig_t), 0, 0, 0 }

// The result of a call.
typedef enum {
  infinicclSuccess = 0,
  infinicclUnhandledError = 1,   // None of the others.
  infinicclSystemError = 2,      // A call to the operating system or to another library failed.
  infinicclInternalError = 3,    // A bug in this library.
  infinicclInvalidArgument = 4,  // An argument or an INFINICCL_* variable is wrong.
  infinicclInvalidUsage = 5,     // The call is not allowed here, or the ranks' calls disagree.
  infinicclRemoteError = 6,      // A rank died, left or aborted, a connection broke, or a wait
                                 // reached its deadline.
  infinicclInProgress = 7,       // Never returned.
  infinicclNotSupported = 8,     // This build cannot do what was asked.
  infinicclNumResults = 9
} infinicclResult_t;

// The type of a buffer's elements.
typedef enum {
  infinicclInt8 = 0,
  infinicclChar = 0,
  infinicclInt16 = 1,
  infinicclInt32 = 2,
  infinicclInt = 2,
  infinicclInt64 = 3,
  infinicclUInt8 = 4,
  infinicclUInt16 = 5,
  infinicclUInt32 = 6,
  infinicclUInt64 = 7,
  infinicclFloat16 = 8,
  infinicclHalf = 8,
  infinicclBFloat16 = 9,
  infinicclFloat32 = 10,
  infinicclFloat = 10,
  infinicclFloat64 = 11,
  infinicclDouble = 11,
  infinicclFloat8e4m3 = 12,  // Reaches 448, and has no infinity. Reductions saturate.
  infinicclFloat8e5m2 = 13,  // Reaches 57344. Reductions saturate, but keep an infinity.
  infinicclNumTypes = 14,    // It counts the types above, which are numbers.
  // A value with its index, as in the structs below.
  infinicclIndexedInt32 = 15,
  infinicclIndexedInt64 = 16,
  infinicclIndexedFloat32 = 17,
  infinicclIndexedFloat64 = 18
} infinicclDataType_t;

// The elements of the indexed types, whose only operators are infinicclMax and infinicclMin. These
// give the greatest or least value and the lowest index that comes with it, like MPI_MAXLOC and
// MPI_MINLOC. On a device, an element must be aligned to its size.
typedef struct { int32_t value; int32_t index; } infinicclIndexedInt32_t;
typedef struct { int64_t value; int64_t index; } infinicclIndexedInt64_t;
typedef struct { float value; int32_t index; } infinicclIndexedFloat32_t;
typedef struct { double value; int64_t index; } infinicclIndexedFloat64_t;

// How a reduction combines the ranks' elements. Reductions are deterministic: the order is fixed,
// so a result has the same bits on every rank and in every run. Narrow floats are accumulated in 32
// bits and rounded once. Inside a vendor's library, this requires the option `reproducible`.
typedef enum {
  infinicclSum = 0,   // Integers wrap.
  infinicclProd = 1,  // Integers wrap.
  infinicclMax = 2,   // NaN propagates, and +0 is above -0.
  infinicclMin = 3,   // NaN propagates, and -0 is below +0.
  infinicclAvg = 4,   // For integers it is exact, then truncated toward zero.
  infinicclNumOps = 5,  // It counts the operators above, which suit every type of number.
  infinicclAnd = 6,     // These three are bitwise, and suit only integers.
  infinicclOr = 7,
  infinicclXor = 8,
  // The operators from infinicclRedOpCreatePreMulSum have numbers up to this.
  infinicclMaxRedOp = 0x7fffffff
} infinicclRedOp_t;

// Which memory the scalar of infinicclRedOpCreatePreMulSum is in.
typedef enum {
  infinicclScalarDevice = 0,        // The device's. It is read each time that a reduction runs.
  infinicclScalarHostImmediate = 1  // The host's. It is read when the operator is created.
} infinicclScalarResidence_t;

// An atomic operation on a word, which is an aligned 32-bit or 64-bit integer in a window.
typedef enum {
  infinicclAtomicLoad = 0,
  infinicclAtomicSet = 1,
  infinicclAtomicAdd = 2,  // It wraps.
  infinicclAtomicAnd = 3,
  infinicclAtomicOr = 4,
  infinicclAtomicXor = 5,
  infinicclAtomicCompareSwap = 6  // Sets the word only if it is as expected.
} infinicclAtomicOp_t;

// The comparison that a wait makes, with the word on the left and the given value on the right.
typedef enum {
  infinicclEqual = 0,
  infinicclNotEqual = 1,
  infinicclLess = 2,
  infinicclLessOrEqual = 3,
  infinicclGreater = 4,
  infinicclGreaterOrEqual = 5
} infinicclCompare_t;
