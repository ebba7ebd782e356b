// Two ranks on a host with eight devices.

#include <infiniccl/infiniccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int cuInit(unsigned flags);
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuCtxSetCurrent(void *context);
int cuCtxGetDevice(int *device);
int cuMemAlloc_v2(float **address, size_t bytes);
int cuMemcpy(void *to, const void *from, size_t bytes);
int cuStreamCreate(void **stream, unsigned flags);
int cuStreamSynchronize(void *stream);

#define EXPECT(condition)                                                              \
  if (!(condition)) {                                                                  \
    printf("line %d: %s; %s\n", __LINE__, #condition, infinicclGetLastError(NULL));    \
    exit(1);                                                                           \
  }
#define OK(call) EXPECT((call) == 0)

static void use(int device) {
  void *context;
  OK(cuDevicePrimaryCtxRetain(&context, device));
  OK(cuCtxSetCurrent(context));
}

static float *put(float value) {
  float *address;
  OK(cuMemAlloc_v2(&address, sizeof value));
  OK(cuMemcpy(address, &value, sizeof value));
  return address;
}

static float get(const float *address) {
  float value;
  OK(cuMemcpy(&value, address, sizeof value));
  return value;
}

// As InfiniCCL's examples do, this allocates without choosing a device.
static void the_device_becomes_current(int rank, int ndev, const int *devices) {
  infinicclComm_t comm;
  int device;
  use(7);
  OK(infinicclCommInitAll(&comm, ndev, devices));
  OK(cuCtxGetDevice(&device));
  EXPECT(device == (devices && rank < ndev ? devices[rank] : rank));
  float *value = put(rank + 1);
  OK(infinicclAllReduce(value, value, 1, infinicclFloat, infinicclSum, comm, NULL));
  EXPECT(get(value) == 3);
  OK(infinicclCommDestroy(comm));
}

static void a_list_of_devices(int rank) {
  const int devices[] = {5, 3}, wrong[] = {8, 8};
  infinicclComm_t comm;
  int device;
  EXPECT(infinicclCommInitAll(&comm, -1, devices) == infinicclInvalidArgument);
  EXPECT(infinicclCommInitAll(&comm, 2, wrong) == infinicclInvalidArgument);
  OK(infinicclCommInitAll(&comm, 2, devices));
  OK(infinicclCommDevice(comm, &device));
  EXPECT(device == devices[rank]);

  void *stream;
  use(device);
  OK(cuStreamCreate(&stream, 1));
  float *value = put(rank + 1), on_host = 0;
  use(0);
  float *elsewhere = put(0);
  EXPECT(infinicclAllReduce(value, elsewhere, 1, infinicclFloat, infinicclSum, comm, stream) ==
         infinicclInvalidArgument);
  EXPECT(strstr(infinicclGetLastError(NULL), "`recvbuff`"));
  EXPECT(infinicclAllReduce(&on_host, value, 1, infinicclFloat, infinicclSum, comm, stream) ==
         infinicclInvalidArgument);
  EXPECT(strstr(infinicclGetLastError(NULL), "`sendbuff` is in host memory"));
  OK(infinicclAllReduce(value, value, 1, infinicclFloat, infinicclSum, comm, stream));
  OK(cuCtxGetDevice(&device));
  EXPECT(device == 0);

  use(devices[rank]);
  OK(cuStreamSynchronize(stream));
  EXPECT(get(value) == 3);
  OK(infinicclCommDestroy(comm));
}

// One thread is two ranks, on the devices that are current as it joins.
static void one_thread_for_two_devices(infinicclConfig_t config) {
  infinicclUniqueId id;
  infinicclComm_t comms[2];
  float *values[2];
  OK(infinicclGetUniqueId(&id));
  OK(infinicclGroupStart());
  for (int rank = 0; rank < 2; rank++) {
    use(7 - rank);
    values[rank] = put(rank + 4);
    OK(infinicclCommInitRankConfig(&comms[rank], 2, id, rank, &config));
  }
  OK(infinicclGroupEnd());
  for (int is_async = 0; is_async < 2 && !config.host_only; is_async++) {
    infinicclRequest_t request;
    OK(infinicclGroupStart());
    for (int rank = 0; rank < 2; rank++) {
      float *value = values[rank];
      OK(infinicclAllReduce(value, value, 1, infinicclFloat, infinicclSum, comms[rank], NULL));
    }
    OK(is_async ? infinicclGroupEndAsync(&request) || infinicclWait(request) : infinicclGroupEnd());
  }
  for (int rank = 0; rank < 2; rank++) {
    int device;
    OK(infinicclCommSynchronize(comms[rank]));
    OK(infinicclCommDevice(comms[rank], &device));
    use(7 - rank);
    EXPECT(config.host_only ? device == -1 : device == 7 - rank && get(values[rank]) == 18);
  }
  for (int rank = 0; rank < 2; rank++) OK(infinicclCommDestroy(comms[rank]));
}

int main(void) {
  infinicclConfig_t plain = INFINICCL_CONFIG_INIT, reproducible = plain, host_only = plain;
  reproducible.reproducible = host_only.host_only = 1;
  int rank;
  OK(cuInit(0));
  OK(infinicclGetRank(&rank));
  the_device_becomes_current(rank, 2, NULL);
  for (int ndev = 0; ndev <= 2; ndev++) the_device_becomes_current(rank, ndev, (const int[]){4, 2});
  a_list_of_devices(rank);
  one_thread_for_two_devices(plain);
  one_thread_for_two_devices(reproducible);
  one_thread_for_two_devices(host_only);
  puts("passed");
  return 0;
}
