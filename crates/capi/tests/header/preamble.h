
/*
 * Every function that returns an infinicclResult_t leaves the reason for a failure in
 * infinicclGetLastError. All may be called from any thread.
 *
 * Handles    are checked: one that is null, made up or destroyed gives infinicclInvalidArgument.
 * Pointers   to results are written only on success, and never read. Null is refused unless the
 *            function allows it; any other pointer must be valid.
 * Buffers    are both in host memory, with any alignment, or both on the rank's device, aligned for
 *            their type. They may be null if they hold nothing. Counts and offsets are in elements.
 *            `sendbuff` and `recvbuff` may overlap only as the in-place form has them. They belong
 *            to a call until it has finished or failed, or until its stream has passed it.
 * Streams    order calls on device memory, which return once they are queued. Calls on host memory
 *            ignore `stream`, and outside a group they have finished on return.
 * Refusals   for a bad argument send nothing, and leave the communicator usable. Any other failure
 *            of an operation stays: every later operation on that communicator returns it.
 *
 * All ranks call the same collectives in the same order, with the same type, operator and root.
 */

#define INFINICCL_MAJOR @MAJOR@
#define INFINICCL_MINOR @MINOR@
#define INFINICCL_PATCH @PATCH@
#define INFINICCL_VERSION(major, minor, patch) ((major) * 10000 + (minor) * 100 + (patch))
#define INFINICCL_VERSION_CODE INFINICCL_VERSION(INFINICCL_MAJOR, INFINICCL_MINOR, INFINICCL_PATCH)

// An `infinicclConfig_t` with every option at its default.
#define INFINICCL_CONFIG_INIT { sizeof(infinicclConfig_t), 0, 0, 0 }

// The configs of expert parallelism, with their sizes and otherwise zeros.
#define INFINICCL_EP_GROUP_CONFIG_INIT \
  { sizeof(infinicclEpGroupConfig_t), 0, 0, 0, 0, 0, 0, infinicclInt8, 0, 0, 0 }
#define INFINICCL_EP_LAYER_CONFIG_INIT { sizeof(infinicclEpLayerConfig_t), 0, 0, 0 }

// How a call ended.
typedef enum {
  infinicclSuccess = 0,
  infinicclUnhandledError = 1,   // None of the others.
  infinicclSystemError = 2,      // The operating system or a library underneath refused something.
  infinicclInternalError = 3,    // A bug in this library.
  infinicclInvalidArgument = 4,  // An argument or an INFINICCL_* variable is wrong.
  infinicclInvalidUsage = 5,     // The call is not allowed here, or the ranks' calls disagree.
  infinicclRemoteError = 6,      // A rank died, left or aborted, or a wait reached its deadline.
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
  infinicclNumTypes = 12
} infinicclDataType_t;

// How a reduction combines the ranks' elements. The order is fixed, so a result has the same bits
// on every rank and in every run. 16-bit floats are accumulated in 32 bits and rounded once.
// Inside a vendor's library that holds only with the option `reproducible`.
typedef enum {
  infinicclSum = 0,   // Integers wrap.
  infinicclProd = 1,  // Integers wrap.
  infinicclMax = 2,   // NaN propagates, and +0 is above -0.
  infinicclMin = 3,   // NaN propagates, and -0 is below +0.
  infinicclAvg = 4,   // For integers it is exact, then truncated toward zero.
  infinicclNumOps = 5
} infinicclRedOp_t;

// What an atomic does to a word of a window.
typedef enum {
  infinicclAtomicLoad = 0,
  infinicclAtomicSet = 1,
  infinicclAtomicAdd = 2,  // It wraps.
  infinicclAtomicAnd = 3,
  infinicclAtomicOr = 4,
  infinicclAtomicXor = 5,
  infinicclAtomicCompareSwap = 6  // Sets the word only if it is as expected.
} infinicclAtomicOp_t;

// How a word of a window, on the left, has to relate to a value.
typedef enum {
  infinicclEqual = 0,
  infinicclNotEqual = 1,
  infinicclLess = 2,
  infinicclLessOrEqual = 3,
  infinicclGreater = 4,
  infinicclGreaterOrEqual = 5
} infinicclCompare_t;
