// libinfiniccl: collective communication for C99 and C++11.
//
// Generated from crates/capi by `ICCL_UPDATE_HEADER=1 cargo test -p iccl-capi --test header`.

#ifndef INFINICCL_H_
#define INFINICCL_H_

#include <stddef.h>
#include <stdint.h>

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

#define INFINICCL_MAJOR 0
#define INFINICCL_MINOR 1
#define INFINICCL_PATCH 0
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

// The size of an `infinicclUniqueId`, in bytes.
#define INFINICCL_UNIQUE_ID_BYTES 128

// The color of a rank that wants no communicator from `infinicclCommSplit`.
#define INFINICCL_SPLIT_NOCOLOR -1

// A flag for `infinicclCommShrink` that leaves the parent communicator unchanged.
#define INFINICCL_SHRINK_DEFAULT 0

// A flag for `infinicclCommShrink` that aborts the parent communicator first.
#define INFINICCL_SHRINK_ABORT 1

// The size of an `infinicclMemberHandle`, in bytes.
#define INFINICCL_MEMBER_HANDLE_BYTES 400

// An opaque type, which exists only to give requests a pointer type of their own.
typedef struct infinicclRequest infinicclRequest;

// A communicator: one rank's handle on a set of ranks that communicate with each other.
typedef void *infinicclComm_t;

// Identifies a communicator that has yet to be created, and holds the secret with which its ranks
// authenticate.
typedef struct {
  char internal[INFINICCL_UNIQUE_ID_BYTES];
} infinicclUniqueId;

// Options for a new communicator. Initialise this with `INFINICCL_CONFIG_INIT`. A field that is
// zero has its default.
typedef struct {
  // The size of this struct as the program was compiled, which lets later versions add fields.
  size_t struct_size;
  // How long joining, or a call, may wait without progress before it fails. The default is the
  // variable `INFINICCL_TIMEOUT`, or else 600 seconds. `INFINITY` turns the timeout off.
  double timeout_seconds;
  // If nonzero, the rank uses no device. By default it follows the variable `INFINICCL_DEVICE`,
  // or else uses whichever device is present.
  int host_only;
  // If nonzero, reductions on devices are deterministic, and bitwise identical to those on CPUs.
  // Every rank must pass the same value. The default is the variable `INFINICCL_REPRODUCIBLE`.
  int reproducible;
} infinicclConfig_t;

// A member: a process's place in one communicator after another, whoever the other ranks are.
typedef void *infinicclMember_t;

// The addresses, the identity and the secret of a member. Treat it like a password.
typedef struct {
  // One word that ends in a NUL, and is the same in Rust and Python. It may be surrounded by
  // whitespace, so `fgets` can read it.
  char text[INFINICCL_MEMBER_HANDLE_BYTES];
} infinicclMemberHandle;

// What is known of a message besides its elements, as in an `MPI_Status`.
typedef struct {
  // The number of its elements.
  size_t count;
  // Their type.
  infinicclDataType_t datatype;
  // The rank that sent it.
  int sender;
  // The tag that it was sent with.
  int tag;
} infinicclEnvelope_t;

// A request: the calls of a group that are in flight, from `infinicclGroupEndAsync` until
// `infinicclWait`.
typedef infinicclRequest *infinicclRequest_t;

// A window for one-sided communication (RMA). Each rank contributes a region of host memory,
// called its part, which all ranks can access without any call by its owner.
typedef void *infinicclWindow_t;

// A context: a sequence of one-sided operations. `infinicclFence` orders the operations of one
// context, and `infinicclQuiet` completes them, as in OpenSHMEM. Operations are otherwise
// unordered. A context can access every window of its communicator, and threads may share it.
typedef void *infinicclContext_t;

// The sizes of a token permutation between a `[tokens, hidden]` array and a `[rows, hidden]`
// array, in which the tokens are sorted by expert. A token has one row for each of its experts,
// and a map records which rows those are.
typedef struct {
  // The number of tokens.
  size_t tokens;
  // The number of experts, for a row id map. Probabilities are then `[tokens, experts]`.
  size_t experts;
  // The number of selections per token for an index map, or 0 for a row id map. With an index
  // map, probabilities are `[tokens, top_k]`.
  size_t top_k;
  // The number of permuted rows, with any padding.
  size_t rows;
  // The number of elements in a row.
  size_t hidden;
} infinicclPermuteShape_t;

// An expert group: one rank's handle on the experts of a mixture-of-experts model, which are
// spread over a communicator. Dispatch sends each token to the experts that it selects, where each
// selection becomes one row of a receive buffer. Combine sums those rows on the token's rank.
typedef void *infinicclEpGroup_t;

// The settings of an expert group, which must be the same on all ranks. Initialise this with
// `INFINICCL_EP_GROUP_CONFIG_INIT`.
typedef struct {
  // The size of this struct as the program was compiled. 0 means that it ends with `zero_copy`.
  size_t struct_size;
  // The number of ranks in the communicator.
  int ep_size;
  // The total number of experts, which are divided evenly over the ranks in order.
  int num_experts;
  // The maximum number of tokens that a rank dispatches at once.
  int max_tokens_per_rank;
  // The capacity: the number of rows in every receive buffer, including padding. If it is 0, the
  // group is eager, and `infinicclEpPlanRows` tells after each prepare how many rows are needed.
  int max_recv_tokens_per_rank;
  // The number of elements in a token.
  int hidden_dim;
  // The maximum number of a GPU's multiprocessors that the library's kernels use, or 0 for no
  // limit.
  int num_comm_sms;
  // The widest element type that any token has.
  infinicclDataType_t max_token_dtype;
  // If nonzero, combine sends rows without packing them, and peers read them directly if they
  // were allocated with `infinicclMemAlloc`. This requires a capacity.
  int zero_copy;
  // The maximum number of experts that a token selects in any layer, or 0. An eager group must
  // set this.
  int num_topk;
  // If nonzero, selections whose rows exceed the capacity are dropped, as if they were -1.
  // Otherwise they are an error. This requires a capacity.
  int drop_on_overflow;
} infinicclEpGroupConfig_t;

// The settings of a plan, which must be the same on all ranks. Initialise this with
// `INFINICCL_EP_LAYER_CONFIG_INIT`.
typedef struct {
  // The size of this struct as the program was compiled, or 0.
  size_t struct_size;
  // The number of experts that each token selects.
  int top_k;
  // Padding, which is ignored.
  int unused;
  // Each expert's rows are padded to a multiple of this power of two. 0 means 1.
  size_t dispatch_output_per_expert_alignment;
} infinicclEpLayerConfig_t;

// A plan: the routing of one batch through one layer, which is valid from one prepare to the next.
// Each microbatch in flight needs its own plan.
typedef void *infinicclEpPlan_t;

// The working memory of a counted all-to-all: one whose counts are in the same memory as its data,
// which may be a device's.
typedef void *infinicclCounted_t;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Returns the version of the loaded library in `*version`, in the form of
// `INFINICCL_VERSION_CODE`.
infinicclResult_t infinicclGetVersion(int *version);

// Returns a short, static description of a result code. The result is never null.
const char *infinicclGetErrorString(infinicclResult_t result);

// Returns the message of this thread's most recent error, or "" if there has been none. The
// message names the argument or the rank to look at, and stays valid until the thread's next
// error. `comm` is ignored, and may be null.
const char *infinicclGetLastError(infinicclComm_t comm);

// Returns the rank that this thread's most recent error tells you to look at, or -1 if it names
// none. That is the rank which died, left, aborted, made another call or came too late, or one end
// of a connection that broke. It is numbered within the communicator of the call that failed.
int infinicclGetLastErrorRank(void);

// Initialises the library in a process that a launcher, such as `icclrun`, `mpirun` or `srun`, has
// started. Those processes are called the world. Without a launcher, the world has one rank. The
// arguments are not changed, and may be null. A second call does nothing.
infinicclResult_t infinicclInit(int *argc, char ***argv);

// Leaves the world, without waiting for any rank. Destroy its communicators first.
infinicclResult_t infinicclFinalize(void);

// Returns this process's rank within the world in `*rank`.
infinicclResult_t infinicclGetRank(int *rank);

// Returns the number of processes of the world in `*size`.
infinicclResult_t infinicclGetSize(int *size);

// Creates one communicator of all the processes that the launcher started. This differs from
// `ncclCommInitAll`, which creates a communicator for each device. Every rank must call it.
//
// `devlist` is null, or gives the devices of the first `ndev` ranks on each host. Any other rank
// uses its local rank modulo the number of devices. A rank that has no device ignores its entry.
// The rank's device becomes this thread's current device.
infinicclResult_t infinicclCommInitAll(infinicclComm_t *comm, int ndev, const int *devlist);

// Creates a new id, which the program passes to every rank by any means. The process that created
// it must stay alive until all ranks have joined. This does not require `infinicclInit`.
infinicclResult_t infinicclGetUniqueId(infinicclUniqueId *id);

// Creates a communicator of the `nranks` processes or threads that pass the same `id`, in which
// the caller is `rank`. This does not require `infinicclInit`, and uses the thread's current
// device. Inside a group, one thread can join as several ranks, and `*comm` is set by the call
// that ends the group.
infinicclResult_t infinicclCommInitRank(infinicclComm_t *comm,
                                        int nranks,
                                        infinicclUniqueId id,
                                        int rank);

// Does what `infinicclCommInitRank` does, with options. `config` must not be null.
infinicclResult_t infinicclCommInitRankConfig(infinicclComm_t *comm,
                                              int nranks,
                                              infinicclUniqueId id,
                                              int rank,
                                              const infinicclConfig_t *config);

// Creates a communicator of the ranks that pass the same `color`, ordered by `key` and then by
// their rank in `comm`. Every rank of `comm` must call this. A rank that passes
// `INFINICCL_SPLIT_NOCOLOR` gets null. The new communicator inherits the options of `comm`, so
// `config` must be null or set no option.
infinicclResult_t infinicclCommSplit(infinicclComm_t comm,
                                     int color,
                                     int key,
                                     infinicclComm_t *newcomm,
                                     const infinicclConfig_t *config);

// Does an `infinicclCommSplit` into the ranks of each host, which are those that can share memory.
// This is `MPI_Comm_split_type` with `MPI_COMM_TYPE_SHARED`. A rank that wants no communicator
// calls `infinicclCommSplit` with `INFINICCL_SPLIT_NOCOLOR` instead.
infinicclResult_t infinicclCommSplitByHost(infinicclComm_t comm,
                                           int key,
                                           infinicclComm_t *newcomm,
                                           const infinicclConfig_t *config);

// Creates a communicator of the ranks of `comm` that are not in `excludeRanksList`, in the same
// order. Every remaining rank must call this with the same list. The excluded ranks need not be
// alive, and this works after a failure.
//
// With `INFINICCL_SHRINK_ABORT`, `comm` is aborted first, which releases ranks that are still
// waiting in it. The handle `comm` stays valid. The new communicator inherits its options, so
// `config` must be null or set no option.
infinicclResult_t infinicclCommShrink(infinicclComm_t comm,
                                      const int *excludeRanksList,
                                      int excludeRanksCount,
                                      infinicclComm_t *newcomm,
                                      const infinicclConfig_t *config,
                                      int shrinkFlags);

// Returns the number of ranks of `comm` in `*count`.
infinicclResult_t infinicclCommCount(infinicclComm_t comm, int *count);

// Returns this rank's number within `comm` in `*rank`.
infinicclResult_t infinicclCommUserRank(infinicclComm_t comm, int *rank);

// Returns in `*device` the number of this rank's device in its vendor's runtime, or -1 if the rank
// has none.
infinicclResult_t infinicclCommDevice(infinicclComm_t comm, int *device);

// Blocks until all calls of `comm` on device memory have completed on their streams, and returns
// the communicator's first failure, if any.
//
// A call that fails fills its outputs with 0xFF bytes before its stream continues, which is NaN in
// every floating-point type. Integers have no NaN, so a program that synchronizes a stream by
// itself must check `infinicclCommGetAsyncError` before it trusts an integer result.
infinicclResult_t infinicclCommSynchronize(infinicclComm_t comm);

// Returns in `*asyncError` the first failure of `comm`, or `infinicclSuccess`, without waiting for
// any rank. After a failure, `infinicclGetLastError` describes it.
infinicclResult_t infinicclCommGetAsyncError(infinicclComm_t comm, infinicclResult_t *asyncError);

// Makes `comm` fail on every rank, without waiting for any of them. Calls that are blocked in
// other threads return. Unlike in NCCL, the handle stays valid until `infinicclCommDestroy`.
infinicclResult_t infinicclCommAbort(infinicclComm_t comm);

// Destroys the handle. This waits only for calls that are still enqueued on streams. Calls that
// are running in other threads or as requests run to completion, and the rank leaves the
// communicator after the last of them.
infinicclResult_t infinicclCommDestroy(infinicclComm_t comm);

// Agrees with the other survivors on which ranks of `comm` are gone, and creates a communicator of
// the rest, in the same order. Every rank that is still running must call this. It aborts `comm`,
// whose handle stays valid until `infinicclCommDestroy`.
//
// `lostRanks` gets the ranks of `comm` that are gone, in ascending order, and must have room for
// as many ranks as `comm` has. `*lostCount` gets their number, which is 0 if only a connection had
// broken. `*completed` gets the lowest `infinicclCommCompleted` of any survivor. All survivors get
// the same values, and each of these three pointers may be null.
//
// A rank that has been cut off from the others gets `infinicclRemoteError`.
infinicclResult_t infinicclCommRecover(infinicclComm_t comm,
                                       infinicclComm_t *newcomm,
                                       int *lostRanks,
                                       int *lostCount,
                                       uint64_t *completed);

// Returns in `*completed` how many collectives this rank has completed on `comm`, with valid
// outputs. This does not wait for any rank or stream, and works after a failure.
infinicclResult_t infinicclCommCompleted(infinicclComm_t comm, uint64_t *completed);

// Creates a member, which has a thread and a TCP port until it is destroyed. This does not require
// `infinicclInit`.
infinicclResult_t infinicclMemberCreate(infinicclMember_t *member);

// Returns in `*handle` what other processes need in order to connect with `member`. It never
// changes, and the program passes it to them by any means.
infinicclResult_t infinicclMemberGetHandle(infinicclMember_t member, infinicclMemberHandle *handle);

// Creates a communicator of the `nranks` members in `handles`, in which each one's rank is the
// place of its handle. It uses the thread's current device. `config` may be null.
//
// Each of them must call this with the same list and the same `epoch`. A call that differs is never
// matched with this one, and does not disturb it. Epochs need not ascend, and one may be used
// again, as after a failure. A member that is late or stopped gets the whole timeout, but one that
// has exited or been destroyed makes this fail within about a second.
infinicclResult_t infinicclMemberConnect(infinicclMember_t member,
                                         const infinicclMemberHandle *handles,
                                         int nranks,
                                         uint64_t epoch,
                                         infinicclComm_t *comm,
                                         const infinicclConfig_t *config);

// Destroys the member, once its calls in other threads have returned. Its communicators stay
// usable.
infinicclResult_t infinicclMemberDestroy(infinicclMember_t member);

// Waits for another job to call `infinicclCommMerge`, and creates a communicator of both. The ranks
// of `comm` keep their numbers, options and devices, and those of the other job follow.
//
// Every rank of `comm` must call this. One passes a member whose handle the other job has, and the
// others pass null. The member can be used again. `comm` stays usable, even if no job comes.
infinicclResult_t infinicclCommGrow(infinicclComm_t comm,
                                    infinicclMember_t member,
                                    infinicclComm_t *newcomm);

// Joins the job that calls `infinicclCommGrow` with the member of `handle`, and creates the
// communicator of both. Every rank of `comm` must call this, and all but one may pass null.
infinicclResult_t infinicclCommMerge(infinicclComm_t comm,
                                     const infinicclMemberHandle *handle,
                                     infinicclComm_t *newcomm);

// Aborts `comm`, and creates a communicator of all the job's ranks, including the replacements
// that `icclrun --max-restarts` has started. Every surviving rank must call this, and matches a
// replacement's `infinicclCommInitAll`. The ranks keep their numbers. The new communicator has
// the options and the timeout of `comm`, whose handle stays valid until it is destroyed.
//
// This fails at once if some rank has finished or is not replaced. In a job without
// `--max-restarts`, it returns `infinicclInvalidUsage` and leaves `comm` unchanged.
infinicclResult_t infinicclCommRejoin(infinicclComm_t comm, infinicclComm_t *newcomm);

// Reduces the `count` elements of every rank's `sendbuff` with `op`, and stores the result in
// every rank's `recvbuff`. The call is in place if `sendbuff == recvbuff`.
infinicclResult_t infinicclAllReduce(const void *sendbuff,
                                     void *recvbuff,
                                     size_t count,
                                     infinicclDataType_t datatype,
                                     infinicclRedOp_t op,
                                     infinicclComm_t comm,
                                     void *stream);

// Reduces like `infinicclAllReduce`, but only `root` receives the result. On the other ranks,
// `recvbuff` may be null.
infinicclResult_t infinicclReduce(const void *sendbuff,
                                  void *recvbuff,
                                  size_t count,
                                  infinicclDataType_t datatype,
                                  infinicclRedOp_t op,
                                  int root,
                                  infinicclComm_t comm,
                                  void *stream);

// Reduces the `count` elements of the `sendbuff` of ranks 0 to this one with `op`, from left to
// right, and stores the result in `recvbuff`. `op` may not be infinicclAvg. The call is in place if
// `sendbuff == recvbuff`.
infinicclResult_t infinicclScan(const void *sendbuff,
                                void *recvbuff,
                                size_t count,
                                infinicclDataType_t datatype,
                                infinicclRedOp_t op,
                                infinicclComm_t comm,
                                void *stream);

// Reduces like `infinicclScan`, but only the ranks before this one. Rank 0 gets the identity of
// `op`: 0, 1 for a product, all ones for infinicclAnd, and the type's least value for a maximum and
// its greatest for a minimum. Those are infinities if it has them, and have the greatest index.
infinicclResult_t infinicclExclusiveScan(const void *sendbuff,
                                         void *recvbuff,
                                         size_t count,
                                         infinicclDataType_t datatype,
                                         infinicclRedOp_t op,
                                         infinicclComm_t comm,
                                         void *stream);

// Copies `count` elements from the root's `sendbuff` to every rank's `recvbuff`. On the other
// ranks, `sendbuff` may be null. The call is in place if `sendbuff == recvbuff`.
infinicclResult_t infinicclBroadcast(const void *sendbuff,
                                     void *recvbuff,
                                     size_t count,
                                     infinicclDataType_t datatype,
                                     int root,
                                     infinicclComm_t comm,
                                     void *stream);

// Copies `count` elements from the root's `buff` to every other rank's `buff`.
infinicclResult_t infinicclBcast(void *buff,
                                 size_t count,
                                 infinicclDataType_t datatype,
                                 int root,
                                 infinicclComm_t comm,
                                 void *stream);

// Copies the `count` elements of rank i's `sendbuff` to `recvbuff + i * count` on every rank. The
// call is in place if `sendbuff == recvbuff + rank * count`.
infinicclResult_t infinicclAllGather(const void *sendbuff,
                                     void *recvbuff,
                                     size_t count,
                                     infinicclDataType_t datatype,
                                     infinicclComm_t comm,
                                     void *stream);

// Gathers like `infinicclAllGather`, but only `root` receives the result. On the other ranks,
// `recvbuff` may be null.
infinicclResult_t infinicclGather(const void *sendbuff,
                                  void *recvbuff,
                                  size_t count,
                                  infinicclDataType_t datatype,
                                  int root,
                                  infinicclComm_t comm,
                                  void *stream);

// Copies the `count` elements at the root's `sendbuff + i * count` to rank i's `recvbuff`. On the
// other ranks, `sendbuff` may be null. The call is in place if `recvbuff == sendbuff + root *
// count`.
infinicclResult_t infinicclScatter(const void *sendbuff,
                                   void *recvbuff,
                                   size_t count,
                                   infinicclDataType_t datatype,
                                   int root,
                                   infinicclComm_t comm,
                                   void *stream);

// Reduces every rank's `sendbuff` with `op`. Rank i receives the `recvcount` elements of the
// result that start at `i * recvcount`. The call is in place if `recvbuff == sendbuff + rank *
// recvcount`.
infinicclResult_t infinicclReduceScatter(const void *sendbuff,
                                         void *recvbuff,
                                         size_t recvcount,
                                         infinicclDataType_t datatype,
                                         infinicclRedOp_t op,
                                         infinicclComm_t comm,
                                         void *stream);

// Sends the `count` elements at `sendbuff + i * count` to rank i, and receives those from rank i
// at `recvbuff + i * count`. The call is in place if `sendbuff == recvbuff`.
infinicclResult_t infinicclAllToAll(const void *sendbuff,
                                    void *recvbuff,
                                    size_t count,
                                    infinicclDataType_t datatype,
                                    infinicclComm_t comm,
                                    void *stream);

// Completes once every rank has entered the barrier.
infinicclResult_t infinicclBarrier(infinicclComm_t comm, void *stream);

// Copies the `sendcount` elements of rank i's `sendbuff` to `recvbuff + displs[i]` on every rank.
// `recvcounts[i]` must equal rank i's `sendcount`. The call is in place if `sendbuff == recvbuff +
// displs[rank]`.
infinicclResult_t infinicclAllGatherv(const void *sendbuff,
                                      size_t sendcount,
                                      void *recvbuff,
                                      const size_t *recvcounts,
                                      const size_t *displs,
                                      infinicclDataType_t datatype,
                                      infinicclComm_t comm,
                                      void *stream);

// Gathers like `infinicclAllGatherv`, but only `root` receives the result. On the other ranks,
// `recvbuff`, `recvcounts` and `displs` may be null.
infinicclResult_t infinicclGatherv(const void *sendbuff,
                                   size_t sendcount,
                                   void *recvbuff,
                                   const size_t *recvcounts,
                                   const size_t *displs,
                                   infinicclDataType_t datatype,
                                   int root,
                                   infinicclComm_t comm,
                                   void *stream);

// Copies the `sendcounts[i]` elements at the root's `sendbuff + displs[i]` to rank i, whose
// `recvcount` must be that number. On the other ranks, `sendbuff`, `sendcounts` and `displs` may
// be null. The call is in place if `recvbuff == sendbuff + displs[root]`.
infinicclResult_t infinicclScatterv(const void *sendbuff,
                                    const size_t *sendcounts,
                                    const size_t *displs,
                                    void *recvbuff,
                                    size_t recvcount,
                                    infinicclDataType_t datatype,
                                    int root,
                                    infinicclComm_t comm,
                                    void *stream);

// Reduces every rank's `sendbuff` with `op`, and divides the result into consecutive blocks. Rank
// i receives block i, which has `recvcounts[i]` elements. Every rank must pass the same counts.
// The call is in place if `recvbuff` is this rank's block of `sendbuff`.
infinicclResult_t infinicclReduceScatterv(const void *sendbuff,
                                          void *recvbuff,
                                          const size_t *recvcounts,
                                          infinicclDataType_t datatype,
                                          infinicclRedOp_t op,
                                          infinicclComm_t comm,
                                          void *stream);

// Sends the `sendcounts[i]` elements at `sendbuff + sdispls[i]` to rank i, and receives the
// `recvcounts[i]` elements from rank i at `recvbuff + rdispls[i]`. The call is in place if both
// sides have the same buffer, counts and displacements.
infinicclResult_t infinicclAllToAllv(const void *sendbuff,
                                     const size_t *sendcounts,
                                     const size_t *sdispls,
                                     void *recvbuff,
                                     const size_t *recvcounts,
                                     const size_t *rdispls,
                                     infinicclDataType_t datatype,
                                     infinicclComm_t comm,
                                     void *stream);

// Creates an operator for the reductions of `comm`, which multiplies this rank's elements by
// `*scalar` and then sums them over the ranks. Each rank creates its own, with any scalar, and
// this call involves no other rank. All ranks of a reduction must pass such an operator, or none.
//
// `datatype` is the scalar's type. It must be that of the reductions, or infinicclFloat32 if they
// are of narrower floats. Those are multiplied and added in 32 bits, and rounded once. Integers
// wrap. A scalar on the device must stay valid, and may not change while a reduction runs.
infinicclResult_t infinicclRedOpCreatePreMulSum(infinicclRedOp_t *op,
                                                const void *scalar,
                                                infinicclDataType_t datatype,
                                                infinicclScalarResidence_t residence,
                                                infinicclComm_t comm);

// Destroys an operator that was created for `comm`. Calls that have been made with it are not
// affected, even if they are in an open group or on a stream. Destroying `comm` destroys its
// operators too.
infinicclResult_t infinicclRedOpDestroy(infinicclRedOp_t op, infinicclComm_t comm);

// Sends `count` elements to `peer`, with tag 0. This may block until `peer` receives them. Two
// ranks that both send before they receive must therefore use a group, and so must a rank that
// sends to itself.
infinicclResult_t infinicclSend(const void *sendbuff,
                                size_t count,
                                infinicclDataType_t datatype,
                                int peer,
                                infinicclComm_t comm,
                                void *stream);

// Receives the next message with tag 0 from `peer`. The message must have this `count` and
// `datatype`.
infinicclResult_t infinicclRecv(void *recvbuff,
                                size_t count,
                                infinicclDataType_t datatype,
                                int peer,
                                infinicclComm_t comm,
                                void *stream);

// Sends like `infinicclSend`, with a `tag` that must not be negative. Messages from one rank with
// the same tag arrive in order.
infinicclResult_t infinicclSendTagged(const void *sendbuff,
                                      size_t count,
                                      infinicclDataType_t datatype,
                                      int peer,
                                      int tag,
                                      infinicclComm_t comm,
                                      void *stream);

// Receives like `infinicclRecv`, but takes the next message that has `tag`.
infinicclResult_t infinicclRecvTagged(void *recvbuff,
                                      size_t count,
                                      infinicclDataType_t datatype,
                                      int peer,
                                      int tag,
                                      infinicclComm_t comm,
                                      void *stream);

// Receives like `infinicclRecvTagged`, from whichever rank sends first. Unless `sender` is null,
// that rank is stored in `*sender` when the receive finishes. In a group, that happens in
// `infinicclGroupEnd` or `infinicclWait`.
infinicclResult_t infinicclRecvAny(void *recvbuff,
                                   size_t count,
                                   infinicclDataType_t datatype,
                                   int *sender,
                                   int tag,
                                   infinicclComm_t comm,
                                   void *stream);

// Receives a message of at most `count` elements, and leaves the rest of `recvbuff` as it is. `peer`
// may be `INFINICCL_ANY_SOURCE`, and `tag` may be `INFINICCL_ANY_TAG`. A message that is longer, or
// has another type, is never truncated: it fails the communicator with `infinicclInvalidUsage`.
//
// Unless `envelope` is null, the message's length, sender and tag are stored there when the receive
// finishes. In a group, that happens in `infinicclGroupEnd` or `infinicclWait`. In device memory
// too, the elements are there only from then on, and `stream` does not wait for them.
infinicclResult_t infinicclRecvUpTo(void *recvbuff,
                                    size_t count,
                                    infinicclDataType_t datatype,
                                    int peer,
                                    int tag,
                                    infinicclEnvelope_t *envelope,
                                    infinicclComm_t comm,
                                    void *stream);

// Waits for a message that no posted receive takes, and describes it without receiving it. `peer`,
// `tag` and `envelope` are as in `infinicclRecvUpTo`, and this too may be part of a group. The next
// receive with the message's sender and tag gets it, on whichever thread that is.
infinicclResult_t infinicclProbe(int peer,
                                 int tag,
                                 infinicclEnvelope_t *envelope,
                                 infinicclComm_t comm);

// Like `infinicclProbe`, but returns at once, even in a group. It sets `*found` to 1 and fills any
// `*envelope` if such a message has arrived, and otherwise sets `*found` to 0.
infinicclResult_t infinicclTryProbe(int peer,
                                    int tag,
                                    int *found,
                                    infinicclEnvelope_t *envelope,
                                    infinicclComm_t comm);

// Opens a group on this thread. Until the group ends, operations are validated and recorded, but
// nothing is sent. Groups may be nested, and may span several communicators.
infinicclResult_t infinicclGroupStart(void);

// Ends a group. Ending the outermost group runs all its calls concurrently, so that none has to
// wait for an earlier one, and blocks until those on host memory have finished. If any of the
// calls was rejected, this fails with the same code and nothing is sent.
infinicclResult_t infinicclGroupEnd(void);

// Ends the outermost group, and starts its calls without waiting for them. They make progress
// while the program does something else, and own their buffers until `infinicclWait` returns. Any
// number of requests may be in flight. If this fails, there is no request and no buffer is in use.
infinicclResult_t infinicclGroupEndAsync(infinicclRequest_t *request);

// Blocks until the calls of `request` have finished or failed, including those on devices, and
// returns their result. In both cases, their buffers may then be reused and the handle is no
// longer valid. Every request must be waited for exactly once, on any thread and in any order.
infinicclResult_t infinicclWait(infinicclRequest_t request);

// Sets `*done` to 1 if the request has finished or failed, so that `infinicclWait` would not
// block, and otherwise to 0. The request stays valid.
infinicclResult_t infinicclTest(infinicclRequest_t request, int *done);

// Waits like `infinicclWait` for at most `seconds`, which may be 0. If the request has finished or
// failed by then, this sets `*done` to 1 and returns its result, and the handle is no longer valid.
// Otherwise it sets `*done` to 0 and succeeds, and the calls stay in flight.
//
// Such a wait does not count towards the timeout of a send or a receive in host memory, unless
// `seconds` is `INFINITY`. The timeout of any other call always runs.
infinicclResult_t infinicclWaitTimeout(infinicclRequest_t request, double seconds, int *done);

// Waits like `infinicclWaitTimeout` for any of the `count` `requests`, which may be on different
// communicators. Null entries are skipped. This stores the lowest index of a request that has
// finished or failed in `*index`, sets that entry to null, and returns the request's result. If
// `seconds` pass first, or all entries are null, it sets `*index` to -1 and succeeds.
infinicclResult_t infinicclWaitAny(int count,
                                   infinicclRequest_t *requests,
                                   double seconds,
                                   int *index);

// Waits like `infinicclWaitTimeout` for all of the `count` `requests`, which may be on different
// communicators. Null entries are skipped. Once all have finished or failed, this sets `*done` to 1
// and every entry to null, and returns the first failure, if any. If `seconds` pass first, it sets
// `*done` to 0 and succeeds, and all requests stay valid.
infinicclResult_t infinicclWaitAll(int count,
                                   infinicclRequest_t *requests,
                                   double seconds,
                                   int *done);

// Cancels a request that has only receives on one communicator, if no message has matched any of
// them, and sets `*cancelled` to 1. Their messages go to later receives. Otherwise this sets
// `*cancelled` to 0 and changes nothing, as it does for receives that a vendor's library carries.
//
// In both cases the request must still be waited for. A cancelled one succeeds and stores no
// sender or envelope. It leaves host memory unchanged, and may fill device memory with 0xFF. Another thread may be
// waiting for the request meanwhile, in any function but `infinicclWait`.
infinicclResult_t infinicclCancel(infinicclRequest_t request,
                                  int *cancelled);

// Returns in `*seconds` how long this rank's calls on `comm` may wait without progress, or
// `INFINITY` if there is no timeout.
infinicclResult_t infinicclCommGetTimeout(infinicclComm_t comm, double *seconds);

// Raises or lowers the timeout of `comm`, or turns it off with `INFINITY`. The change affects only
// this rank. It also applies to calls that are in flight, and to communicators that are later
// split or shrunk from `comm`. A call that needs a dead rank fails whatever the timeout.
infinicclResult_t infinicclCommSetTimeout(infinicclComm_t comm, double seconds);

// Sets the timeout of all collectives, sends and receives in this thread's outermost open group,
// in place of their communicators' timeouts. It may be longer or shorter, and `INFINITY` turns it
// off. Set a longer timeout on every rank that may have to wait.
infinicclResult_t infinicclGroupSetTimeout(double seconds);

// Allocates `size` bytes of zeroed, page-aligned host memory, which the other ranks on this host
// can read directly. That saves one copy of a large input, but operations accept any other memory
// as well. A forked child shares the memory instead of getting a copy. A size of 0 gives null.
infinicclResult_t infinicclMemAlloc(void **ptr, size_t size);

// Frees memory from `infinicclMemAlloc`. Null is ignored, and any other address is rejected.
infinicclResult_t infinicclMemFree(void *ptr);

// Creates a window in which this rank's part is `bytes` bytes of zeroed, page-aligned memory, and
// stores its address in `*base`. Every rank of `comm` must call this. Their sizes may differ, and
// may be 0.
infinicclResult_t infinicclWindowAllocate(infinicclWindow_t *window,
                                          infinicclComm_t comm,
                                          size_t bytes,
                                          void **base);

// Creates a window like `infinicclWindowAllocate`, with the existing `bytes` bytes at `buff` as
// this rank's part. They must stay valid until the window is released and no rank accesses it. The
// other ranks on this host access them directly only if they come from `infinicclMemAlloc`.
infinicclResult_t infinicclWindowRegister(infinicclWindow_t *window,
                                          infinicclComm_t comm,
                                          void *buff,
                                          size_t bytes);

// Releases this rank's part of the window. No other rank takes part. Call this only when no rank
// accesses that part any more, for example after a barrier, because a later access is an error.
// The rank does not leave the communicator while it has a window.
infinicclResult_t infinicclWindowRelease(infinicclWindow_t window);

// Returns in `*bytes` the size of rank `peer`'s part of the window.
infinicclResult_t infinicclWindowSize(infinicclWindow_t window, int peer, size_t *bytes);

// Blocks until the word at `offset` in this rank's part satisfies `compare` with `*value`, and
// stores the word in `*seen` unless that is null. A word is an aligned 32-bit or 64-bit integer.
// Any data that a signal or a fence ordered before that value can be read afterwards.
infinicclResult_t infinicclWindowWait(infinicclWindow_t window,
                                      size_t offset,
                                      infinicclDataType_t datatype,
                                      infinicclCompare_t compare,
                                      const void *value,
                                      void *seen);

// Reads the word at `offset` in this rank's part into `*seen`, with the same ordering as
// `infinicclWindowWait` but without waiting.
infinicclResult_t infinicclWindowLoad(infinicclWindow_t window,
                                      size_t offset,
                                      infinicclDataType_t datatype,
                                      void *seen);

// Creates a context. No other rank takes part.
infinicclResult_t infinicclContextCreate(infinicclContext_t *context, infinicclComm_t comm);

// Creates a handle on the default context of `comm`. Every barrier on `comm` begins with a quiet
// of that context.
infinicclResult_t infinicclContextDefault(infinicclContext_t *context, infinicclComm_t comm);

// Destroys the handle. For a context from `infinicclContextCreate`, this first waits for its
// operations in flight.
infinicclResult_t infinicclContextDestroy(infinicclContext_t context);

// Copies `bytes` bytes from `sendbuff` to the target, which is `offset` bytes into rank `peer`'s
// part of `window`. When this returns, `sendbuff` may be reused, but the data need not have
// arrived.
infinicclResult_t infinicclPut(const void *sendbuff,
                               size_t bytes,
                               int peer,
                               infinicclWindow_t window,
                               size_t offset,
                               infinicclContext_t context);

// Starts an `infinicclPut`, and returns without waiting for any rank. `sendbuff` may be reused
// after the next `infinicclQuiet`.
infinicclResult_t infinicclPutAsync(const void *sendbuff,
                                    size_t bytes,
                                    int peer,
                                    infinicclWindow_t window,
                                    size_t offset,
                                    infinicclContext_t context);

// Copies `bytes` bytes to `recvbuff` from the source, which is `offset` bytes into rank `peer`'s
// part of `window`. This blocks until the data has arrived.
infinicclResult_t infinicclGet(void *recvbuff,
                               size_t bytes,
                               int peer,
                               infinicclWindow_t window,
                               size_t offset,
                               infinicclContext_t context);

// Starts an `infinicclGet`, and returns without waiting for any rank. `recvbuff` holds the data
// after the next `infinicclQuiet`.
infinicclResult_t infinicclGetAsync(void *recvbuff,
                                    size_t bytes,
                                    int peer,
                                    infinicclWindow_t window,
                                    size_t offset,
                                    infinicclContext_t context);

// Does an `infinicclPut`, and then signals its arrival: `op` sets or adds `value` in the
// `uint64_t` at `word_offset` in the same rank's part of `word_window`. A rank that sees the
// signal also sees this put, and the context's earlier puts to the same rank.
infinicclResult_t infinicclPutSignal(const void *sendbuff,
                                     size_t bytes,
                                     int peer,
                                     infinicclWindow_t window,
                                     size_t offset,
                                     infinicclWindow_t word_window,
                                     size_t word_offset,
                                     infinicclAtomicOp_t op,
                                     uint64_t value,
                                     infinicclContext_t context);

// Starts an `infinicclPutSignal`, and returns without waiting for any rank. `sendbuff` may be
// reused after the next `infinicclQuiet`.
infinicclResult_t infinicclPutSignalAsync(const void *sendbuff,
                                          size_t bytes,
                                          int peer,
                                          infinicclWindow_t window,
                                          size_t offset,
                                          infinicclWindow_t word_window,
                                          size_t word_offset,
                                          infinicclAtomicOp_t op,
                                          uint64_t value,
                                          infinicclContext_t context);

// Applies `op` to the word at `offset` in rank `peer`'s part of `window`. The operation is atomic
// with respect to other atomics of the same width, but not with respect to puts. `operand` and
// `expected` must point to words if `op` uses them. If `old` is null, the call completes like a
// put. Otherwise it blocks, and stores the word's previous value in `*old`.
infinicclResult_t infinicclAtomic(infinicclAtomicOp_t op,
                                  infinicclDataType_t datatype,
                                  const void *operand,
                                  const void *expected,
                                  void *old,
                                  int peer,
                                  infinicclWindow_t window,
                                  size_t offset,
                                  infinicclContext_t context);

// Orders the context's operations: each target sees the earlier puts and atomics before any later
// operation. A fence does not wait, and does not order operations on different targets.
infinicclResult_t infinicclFence(infinicclContext_t context);

// Blocks until all earlier operations of the context have taken effect on their targets, or have
// failed. In both cases, their buffers may then be reused.
infinicclResult_t infinicclQuiet(infinicclContext_t context);

// Builds a row id map from `routing_map`, a `[tokens, experts]` mask. The nonzero entries are
// numbered by expert and then by token, and each number is a permuted row. `map` is `[tokens, 2 *
// experts + 1]`. For a token with m experts, it holds the token's rows in descending order from
// column 0, their experts from column `experts`, and m in the last column. All other entries are
// -1.
//
// The permutation functions take their inputs, then their sizes, and then their outputs. They need
// no communicator, and are never part of a group. Their arrays are row-major, and must be either
// all in host memory or all on one device. No output may overlap another array.
//
// Except on NVIDIA GPUs, the calls block, and reject invalid maps and indices. On NVIDIA GPUs,
// they return once they are enqueued, and all but the first call on a device can be captured in a
// graph. An invalid map or index then poisons all outputs of the call, in stream order: every byte
// becomes 0xFF, which is NaN in every floating-point type, or every entry of an index map becomes
// -2. A poisoned map is itself invalid.
infinicclResult_t infinicclMakeRowIdMap(const unsigned char *routing_map,
                                        size_t tokens,
                                        size_t experts,
                                        int *map,
                                        void *stream);

// Builds an index map from `topk_idx`, a `[tokens, top_k]` array of expert numbers. The selections
// are sorted stably by expert, and the first `rows` of them are kept. `map` is `[top_k, tokens]`,
// and holds each selection's row, or -1 if the selection was dropped or was itself -1.
infinicclResult_t infinicclMakeIndexMap(const int *topk_idx,
                                        size_t tokens,
                                        size_t top_k,
                                        size_t experts,
                                        size_t rows,
                                        int *map,
                                        void *stream);

// Builds a chunk map, which divides `rows` rows into `chunks` consecutive chunks of `split_sizes`
// rows, and moves chunk `sorted_idx[j]` to position j. `map` receives the destination of each row.
// Rows after the last chunk stay where they are.
infinicclResult_t infinicclMakeChunkMap(const int *split_sizes,
                                        const int *sorted_idx,
                                        size_t chunks,
                                        size_t rows,
                                        int *map,
                                        void *stream);

// Copies each token of `input` to each of its rows in `output`, and zeroes all other rows.
//
// The other arrays may be null. Each row's entry of `probs` is copied to `permuted_probs`, and a
// row whose probability is exactly 0 is zeroed. `scales` has `scale_bytes` bytes per token, which
// are copied to the token's rows of `permuted_scales`. With a row id map, the rows of expert e are
// shifted by `pad_offsets[e]`.
infinicclResult_t infinicclPermute(const void *input,
                                   const int *map,
                                   const float *probs,
                                   const void *scales,
                                   const int *pad_offsets,
                                   infinicclPermuteShape_t shape,
                                   size_t scale_bytes,
                                   infinicclDataType_t datatype,
                                   void *output,
                                   float *permuted_probs,
                                   void *permuted_scales,
                                   void *stream);

// Sums each token's rows of `input` into `output`. The elements must be floating-point. Without
// `merging_probs`, this and `infinicclPermute` are each other's backward pass.
//
// The other arrays may be null. Each row is multiplied by its entry of `merging_probs`. Each row's
// entry of `permuted_probs` is copied back to `probs`, whose other entries are zeroed.
// `pad_offsets` is used as in `infinicclPermute`.
infinicclResult_t infinicclUnpermute(const void *input,
                                     const int *map,
                                     const float *merging_probs,
                                     const float *permuted_probs,
                                     const int *pad_offsets,
                                     infinicclPermuteShape_t shape,
                                     infinicclDataType_t datatype,
                                     void *output,
                                     float *probs,
                                     void *stream);

// Computes the gradients of an `infinicclUnpermute` of `input` with `merging_probs`. Rows and
// entries that are not routed become zero. `pad_offsets` may be null.
infinicclResult_t infinicclUnpermuteBackward(const void *output_grad,
                                             const void *input,
                                             const int *map,
                                             const float *merging_probs,
                                             const int *pad_offsets,
                                             infinicclPermuteShape_t shape,
                                             infinicclDataType_t datatype,
                                             void *input_grad,
                                             float *probs_grad,
                                             void *stream);

// Reorders the rows of a `[rows, hidden]` array by a chunk map, so that `output[map[i]] =
// input[i]`. Unless both are null, `probs` has one entry per row, and is reordered into
// `permuted_probs`.
infinicclResult_t infinicclSortChunks(const void *input,
                                      const int *map,
                                      const float *probs,
                                      size_t rows,
                                      size_t hidden,
                                      infinicclDataType_t datatype,
                                      void *output,
                                      float *permuted_probs,
                                      void *stream);

// Reorders rows so that `output[i] = input[map[i]]`. This is the inverse of `infinicclSortChunks`,
// and also its backward pass.
infinicclResult_t infinicclUnsortChunks(const void *input,
                                        const int *map,
                                        const float *probs,
                                        size_t rows,
                                        size_t hidden,
                                        infinicclDataType_t datatype,
                                        void *output,
                                        float *permuted_probs,
                                        void *stream);

// Creates an expert group. Every rank of `comm` must call this, so an invalid `config` makes
// `comm` fail.
infinicclResult_t infinicclEpGroupCreate(infinicclEpGroup_t *group,
                                         infinicclComm_t comm,
                                         const infinicclEpGroupConfig_t *config);

// Destroys the handle. The group itself lasts as long as its plans, and the rank does not leave
// the communicator before then.
infinicclResult_t infinicclEpGroupDestroy(infinicclEpGroup_t group);

// Returns in `*bytes` the size of a plan for `layer`, not counting the buffers that the group's
// plans share.
infinicclResult_t infinicclEpPlanSize(infinicclEpGroup_t group,
                                      const infinicclEpLayerConfig_t *layer,
                                      size_t *bytes);

// Allocates a plan and all the memory that its steps need. No other rank takes part.
infinicclResult_t infinicclEpPlanCreate(infinicclEpPlan_t *plan,
                                        infinicclEpGroup_t group,
                                        const infinicclEpLayerConfig_t *layer);

// Returns in `*rows` how many rows a receive buffer must have. That is the capacity or, in an
// eager group, the total from the latest prepare.
infinicclResult_t infinicclEpPlanRows(infinicclEpPlan_t plan, size_t *rows);

// Frees a plan, after waiting until the device has finished with it. A graph that uses the plan
// must not be replayed afterwards.
infinicclResult_t infinicclEpPlanDestroy(infinicclEpPlan_t plan);

// Computes the routing of `plan` from `topk_idx`, a `[tokens, top_k]` array of expert numbers of
// `index_type`, in which -1 means no expert.
//
// `rows_per_expert` receives the number of rows of each of this rank's experts, including padding
// and limited by the capacity. `counts` receives how often each of them was selected, and `total`
// receives the number of rows routed to this rank before any were dropped. These two may be null.
// All three have `count_type`. Both types must be 32-bit or 64-bit integers.
//
// This function and the next four are collectives, and cannot be called between
// `infinicclGroupStart` and `infinicclGroupEnd`. Their arrays are row-major, and must be on the
// rank's device if it has one. Any error makes the communicator fail, except an invalid handle or
// a rejected graph capture. An optional array must be null on all ranks or on none, even where it
// is empty. `rows` is the number of rows that the caller's receive buffers hold.
infinicclResult_t infinicclEpPrepare(const void *topk_idx,
                                     size_t tokens,
                                     infinicclDataType_t index_type,
                                     infinicclDataType_t count_type,
                                     void *rows_per_expert,
                                     void *counts,
                                     void *total,
                                     infinicclEpPlan_t plan,
                                     void *stream);

// Copies each of `tokens` to its rows of `recv_tokens` on its experts' ranks, and zeroes the
// padding. Rows are ordered by expert, then by source rank, and then by token.
//
// Optionally, `recv_weights` receives each row's entry of `topk_weights`, and `recv_scales`
// receives the `scale_bytes` bytes that the row's token has in `scales`.
infinicclResult_t infinicclEpDispatch(const void *tokens,
                                      const float *topk_weights,
                                      const void *scales,
                                      size_t rows,
                                      size_t scale_bytes,
                                      infinicclDataType_t datatype,
                                      void *recv_tokens,
                                      float *recv_weights,
                                      void *recv_scales,
                                      infinicclEpPlan_t plan,
                                      void *stream);

// Returns the rows of `expert_out` to their tokens' ranks, and sums them into `result`. Each sum
// follows the order of the token's selections, is accumulated in 32 bits (64 for doubles), and is
// rounded once. Unless `topk_weights` is null, each row is first multiplied by its weight.
infinicclResult_t infinicclEpCombine(const void *expert_out,
                                     const float *topk_weights,
                                     size_t rows,
                                     infinicclDataType_t datatype,
                                     void *result,
                                     infinicclEpPlan_t plan,
                                     void *stream);

// Runs the backward pass of an unweighted combine, which dispatches `grad` and optionally its
// `scales`.
infinicclResult_t infinicclEpCombineBwd(const void *grad,
                                        const void *scales,
                                        size_t rows,
                                        size_t scale_bytes,
                                        infinicclDataType_t datatype,
                                        void *grad_expert_out,
                                        void *recv_scales,
                                        infinicclEpPlan_t plan,
                                        void *stream);

// Runs the backward pass of a dispatch, which combines `grad`. Optionally, each row's entry of
// `grad_recv_weights` is returned to its selection's entry of `grad_topk_weights`. A selection
// without a row gets 0.
infinicclResult_t infinicclEpDispatchBwd(const void *grad,
                                         const float *grad_recv_weights,
                                         size_t rows,
                                         infinicclDataType_t datatype,
                                         void *grad_tokens,
                                         float *grad_topk_weights,
                                         infinicclEpPlan_t plan,
                                         void *stream);

// Creates a counted all-to-all for blocks of up to `max_bytes` bytes. Every rank of `comm` must
// call this, with the same value.
infinicclResult_t infinicclCountedCreate(infinicclCounted_t *counted,
                                         infinicclComm_t comm,
                                         size_t max_bytes);

// Destroys the handle, after waiting until the device has finished with it.
infinicclResult_t infinicclCountedDestroy(infinicclCounted_t counted);

// Sends `send_counts[rank]` rows of `row_len` elements to each rank. The buffers hold `send_len`
// and `recv_len` elements. Counts and offsets are in rows, and must be in the same memory as the
// buffers. They are read when the call runs on its stream, so each replay of a graph reads them
// again.
//
// `send_offsets`, `recv_offsets`, `recv_counts` and `received` may be null. Without offsets, the
// blocks are contiguous. `recv_counts` gives the number of rows that must arrive from each rank,
// and `received` is set to the number that did. Errors are handled as in `infinicclEpPrepare`.
infinicclResult_t infinicclCountedAllToAllv(const void *sendbuff,
                                            const int64_t *send_counts,
                                            const int64_t *send_offsets,
                                            const int64_t *recv_counts,
                                            const int64_t *recv_offsets,
                                            size_t send_len,
                                            size_t recv_len,
                                            size_t row_len,
                                            infinicclDataType_t datatype,
                                            void *recvbuff,
                                            int64_t *received,
                                            infinicclCounted_t counted,
                                            void *stream);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* INFINICCL_H_ */
