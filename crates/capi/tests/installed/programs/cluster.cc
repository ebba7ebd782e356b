// A program as InfiniCCL's users write it: it includes that library's headers, never chooses a
// device, and calls each of its operations on device memory.

#include <infiniccl/comm.h>
#include <infiniccl/data_type.h>
#include <infiniccl/return_status.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

extern "C" {
int cuCtxGetDevice(int *device);
int cuMemAlloc_v2(float **address, size_t bytes);
int cuMemcpy(void *to, const void *from, size_t bytes);
}

#define EXPECT(condition)                                \
  if (!(condition)) {                                    \
    std::printf("line %d: %s\n", __LINE__, #condition);  \
    std::exit(1);                                        \
  }
#define OK(call) EXPECT((call) == 0)

constexpr size_t kCount = 1000;
constexpr infinicclDataType_t kType = infinicclFloat32;

// A block of `kCount` elements for each value.
static float *Blocks(const std::vector<float> &values) {
  std::vector<float> all;
  for (float value : values) all.insert(all.end(), kCount, value);
  float *address;
  OK(cuMemAlloc_v2(&address, all.size() * sizeof(float)));
  OK(cuMemcpy(address, all.data(), all.size() * sizeof(float)));
  return address;
}

static bool Holds(const float *address, const std::vector<float> &values) {
  std::vector<float> block(kCount);
  for (float value : values) {
    OK(cuMemcpy(block.data(), address, kCount * sizeof(float)));
    if (block != std::vector<float>(kCount, value)) return false;
    address += kCount;
  }
  return true;
}

int main(int argc, char **argv) {
  int rank, size, device;
  infinicclComm_t comm = nullptr;
  OK(infinicclInit(&argc, &argv));
  OK(infinicclGetRank(&rank));
  OK(infinicclGetSize(&size));
  OK(infinicclCommInitAll(&comm, size, nullptr));
  OK(cuCtxGetDevice(&device));

  const int last = size - 1;
  const float own = rank + 1, sum = size * (size + 1) / 2;
  std::vector<float> each;
  for (int other = 0; other < size; other++) each.push_back(other + 1);
  const float *mine = Blocks({own}), *all = Blocks(each);
  const auto fresh = [&] { return Blocks(std::vector<float>(size, 0)); };
  float *out;

  OK(infinicclAllReduce(mine, out = fresh(), kCount, kType, infinicclSum, comm, nullptr));
  EXPECT(Holds(out, {sum}));
  OK(infinicclReduce(mine, out = fresh(), kCount, kType, infinicclSum, last, comm, nullptr));
  EXPECT(rank != last || Holds(out, {sum}));
  OK(infinicclBroadcast(mine, out = fresh(), kCount, kType, last, comm, nullptr));
  EXPECT(Holds(out, {each[last]}));
  OK(infinicclAllGather(mine, out = fresh(), kCount, kType, comm, nullptr));
  EXPECT(Holds(out, each));
  OK(infinicclGather(mine, out = fresh(), kCount, kType, 0, comm, nullptr));
  EXPECT(rank != 0 || Holds(out, each));
  OK(infinicclScatter(all, out = fresh(), kCount, kType, 0, comm, nullptr));
  EXPECT(Holds(out, {own}));
  OK(infinicclReduceScatter(all, out = fresh(), kCount, kType, infinicclSum, comm, nullptr));
  EXPECT(Holds(out, {own * size}));
  OK(infinicclAllToAll(all, out = fresh(), kCount, kType, comm, nullptr));
  EXPECT(Holds(out, std::vector<float>(size, own)));
  if (rank == 0) OK(infinicclSend(mine, kCount, kType, last, comm, nullptr));
  if (rank == last) {
    OK(infinicclRecv(out = fresh(), kCount, kType, 0, comm, nullptr));
    EXPECT(Holds(out, {1}));
  }

  OK(infinicclCommDestroy(comm));
  OK(infinicclFinalize());
  std::printf("rank %d of %d passed on device %d\n", rank, size, device);
}
