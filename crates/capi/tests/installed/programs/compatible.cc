// A C++11 program in the manner of InfiniCCL's own, which pins what their binaries rely on.

#include <cstdio>
#include <type_traits>
#include <vector>

#include "infiniccl.h"

using Type = infinicclDataType_t;
using Op = infinicclRedOp_t;
using Size = std::size_t;
using In = const void *;
using Out = void *;

#define PIN(name, ...) \
  static_assert(std::is_same<decltype(infiniccl##name), infinicclResult_t(__VA_ARGS__)>::value, #name)

PIN(Init, int *, char ***);
PIN(Finalize, void);
PIN(GetRank, int *);
PIN(GetSize, int *);
PIN(GetUniqueId, infinicclUniqueId *);
PIN(CommInitAll, void **, int, const int *);
PIN(CommInitRank, void **, int, infinicclUniqueId, int);
PIN(CommDestroy, void *);
PIN(AllReduce, In, Out, Size, Type, Op, void *, void *);
PIN(Reduce, In, Out, Size, Type, Op, int, void *, void *);
PIN(Broadcast, In, Out, Size, Type, int, void *, void *);
PIN(Bcast, Out, Size, Type, int, void *, void *);
PIN(AllGather, In, Out, Size, Type, void *, void *);
PIN(Gather, In, Out, Size, Type, int, void *, void *);
PIN(Scatter, In, Out, Size, Type, int, void *, void *);
PIN(ReduceScatter, In, Out, Size, Type, Op, void *, void *);
PIN(AllToAll, In, Out, Size, Type, void *, void *);
PIN(Send, In, Size, Type, int, void *, void *);
PIN(Recv, Out, Size, Type, int, void *, void *);

constexpr bool CountsFrom(int) { return true; }
template <typename... Rest>
constexpr bool CountsFrom(int wanted, int first, Rest... rest) {
  return first == wanted && CountsFrom(wanted + 1, rest...);
}

static_assert(CountsFrom(0, infinicclSuccess, infinicclUnhandledError, infinicclSystemError,
                         infinicclInternalError, infinicclInvalidArgument, infinicclInvalidUsage,
                         infinicclRemoteError, infinicclInProgress, infinicclNotSupported,
                         infinicclNumResults), "results");
static_assert(CountsFrom(0, infinicclInt8, infinicclInt16, infinicclInt32, infinicclInt64,
                         infinicclUInt8, infinicclUInt16, infinicclUInt32, infinicclUInt64,
                         infinicclFloat16, infinicclBFloat16, infinicclFloat32, infinicclFloat64,
                         infinicclFloat8e4m3, infinicclFloat8e5m2, infinicclNumTypes), "types");
static_assert(CountsFrom(0, infinicclSum, infinicclProd, infinicclMax, infinicclMin, infinicclAvg,
                         infinicclNumOps), "operators");
static_assert(sizeof(infinicclUniqueId) == 128 && alignof(infinicclUniqueId) == 1, "id");

int main(int argc, char **argv) {
  const infinicclConfig_t config = INFINICCL_CONFIG_INIT;
  infinicclComm_t comm = nullptr;
  int rank = 0, size = 0;
  if (infinicclInit(&argc, &argv) || infinicclGetRank(&rank) || infinicclGetSize(&size) ||
      infinicclCommInitAll(&comm, size, nullptr)) {
    return 1;
  }
  std::vector<double> data(100000, rank + 1);
  if (infinicclAllReduce(data.data(), data.data(), data.size(), infinicclDouble, infinicclSum, comm,
                         nullptr) ||
      infinicclCommDestroy(comm) || infinicclFinalize()) {
    return 2;
  }
  if (data != std::vector<double>(100000, 6) || config.struct_size != sizeof config) return 3;
  std::puts("passed");
}
