// What the library says about itself, what it refuses, and bad arguments. Together these read or
// write each field of NVIDIA's structs that we rely on.

#include "device.h"

#include <nccl_device/host.h>
#include <stddef.h>

#define REFUSED(call, what) FAILS(call, ncclInvalidUsage, "InfiniCCL"), EXPECT(last_error_has(what))

static ncclComm_t comm;

static void version_and_result_codes(void) {
  int version;
  OK(ncclGetVersion(&version));
  EXPECT(version == NCCL_VERSION_CODE);
  for (int code = 0; code < ncclNumResults; code++) {
    for (int other = code + 1; other <= ncclNumResults; other++) {
      EXPECT(strcmp(ncclGetErrorString(code), ncclGetErrorString(other)) != 0);
    }
  }
  EXPECT(strstr(ncclGetErrorString(ncclTimeout), "timeout"));
}

static void properties(void) {
  const ncclCommProperties_t initial = NCCL_COMM_PROPERTIES_INITIALIZER;
  ncclCommProperties_t found, wanted;
  memset(&found, 0xAA, sizeof found);
  memset(&wanted, 0, sizeof wanted);
  memcpy(&found, &initial, offsetof(ncclCommProperties_t, rank));
  memcpy(&wanted, &initial, offsetof(ncclCommProperties_t, rank));
  ncclCommProperties_t older = found;

  OK(ncclCommQueryProperties(comm, &found));
  wanted.rank = rank;
  wanted.nRanks = wanted.nLsaTeams = RANKS;
  wanted.cudaDev = reported(own_device);
  wanted.nvmlDev = -1;
  wanted.commHash = found.commHash;
  share(&wanted.commHash, sizeof wanted.commHash, 0);
  EXPECT(found.commHash != 0 && memcmp(&found, &wanted, sizeof found) == 0);

  older.size = offsetof(ncclCommProperties_t, nLsaTeams);
  OK(ncclCommQueryProperties(comm, &older));
  EXPECT(older.nRanks == RANKS && older.ginType == NCCL_GIN_TYPE_NONE);
  for (size_t at = older.size; at < sizeof older; at++) EXPECT(((uint8_t *)&older)[at] == 0xAA);
}

static void teams(void) {
  const ncclTeam_t world = ncclTeamWorld(comm), alone = ncclTeamLsa(comm);
  EXPECT(world.nRanks == RANKS && world.rank == rank && world.stride == 1);
  EXPECT(alone.nRanks == 1 && alone.rank == 0 && ncclTeamRail(comm).nRanks == RANKS);
  EXPECT(ncclTeamCft(comm, NCCL_CFT_TEAM_FLAT).nRanks == 1);
  EXPECT(ncclTeamCftMultimem(comm).nRanks == 1);
  EXPECT(ncclTeamRankToWorld(comm, alone, 0) == rank && ncclTeamRankToWorld(comm, world, 2) == 2);
  EXPECT(ncclTeamRankToLsa(comm, world, rank) == 0);
}

// Each function is called by both its names. None looks at its arguments.
static void refuses(const char *what, char *names) {
  for (char *name = strtok(names, " "); name; name = strtok(NULL, " ")) {
    char symbol[64];
    snprintf(symbol, sizeof symbol, "pnccl%s", name);
    for (int skipped = 0; skipped < 2; skipped++) {
      REFUSED(function_in(RTLD_DEFAULT, symbol + skipped)(NULL, NULL, NULL), what);
      EXPECT(last_error_has(symbol + 1));
    }
  }
}

static void refusals(void) {
  refuses("device API",
          (char[]){"DevCommCreate DevCommDestroy GetLsaDevicePointer GetLsaMultimemDevicePointer "
                   "GetMultimemDevicePointer GetPeerDevicePointer GetCftDeviceLeInfo "
                   "GetMultimemDeviceLeInfo GetPeerDeviceLeInfo GinBarrierCreateRequirement "
                   "GinInboxA2ACreateRequirement GinOutboxCreateRequirement "
                   "LLA2ACreateRequirement LsaBarrierCreateRequirement"});
  refuses("one-sided", (char[]){"WinGetUserPtr PutSignal Signal WaitSignal"});
  refuses("parameter API",
          (char[]){"ParamBind ParamGet ParamGetAllParameterKeys ParamGetParameter ParamGetStr "
                   "ParamGetI8 ParamGetI16 ParamGetI32 ParamGetI64 "
                   "ParamGetU8 ParamGetU16 ParamGetU32 ParamGetU64"});
  EXPECT(ncclLLA2ACalcSlots(1, 1) == 0 && last_error_has("device API"));
  ncclParamDumpAll();
  EXPECT(last_error_has("parameter API"));

  ncclEncryptionConfig_t encryption = NCCL_ENCRYPTION_CONFIG_INITIALIZER;
  OK(ncclSetEncryption(&encryption));
  encryption.mode = NCCL_ENCRYPTION_MODE_PSK;
  encryption.psk = "a key";
  REFUSED(ncclSetEncryption(&encryption), "encryption");

  uint64_t bytes;
  FAILS(ncclCommMemStats(comm, ncclStatGpuMemTotal, &bytes), ncclInvalidUsage, "not counted");

  // The simulated call must not run, and no group may stay open.
  ncclSimInfo_t estimate = NCCL_SIM_INFO_INITIALIZER;
  OK(ncclGroupStart());
  if (rank == 0) OK(add_up(PUT(1), comm));
  REFUSED(ncclGroupSimulateEnd(&estimate), "estimate");
  IS_WORLD(comm);
}

static void a_forced_algorithm(void) {
  float *value = PUT(1);
  ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
  config.algSelection = "ring";
  REJECTED(ncclAllReduceConfig(value, value, 1, ncclFloat, ncclSum, comm, stream, &config),
           "algSelection");
  config.forceAlgSelection = 0;
  OK(ncclAllReduceConfig(value, value, 1, ncclFloat, ncclSum, comm, stream, &config));

  // The fields beyond an older struct's size are not read.
  config.forceAlgSelection = 1;
  config.size = offsetof(ncclCollConfig_t, algSelection);
  OK(ncclAllReduceConfig(value, value, 1, ncclFloat, ncclSum, comm, stream, &config));
  HOLDS(value, 9);
}

static void bad_operations(void) {
  float *values = PUT(1, 2, 3), scale = 1;
  ncclRedOp_t op;
  REJECTED(add_up(values, NULL), "`comm` is null");
  REJECTED(add_up(values, (ncclComm_t)&scale), "`comm`");
  REJECTED(add_up(NULL, comm), "`sendbuff` is null");
  REJECTED(ncclAllReduce(values, values + 1, 2, ncclFloat, ncclSum, comm, stream), "overlaps");
  REJECTED(ncclAllReduce(values, values, 1, ncclNumTypes, ncclSum, comm, stream), "`datatype`");
  REJECTED(ncclAllReduce(values, values, 1, ncclFloat, ncclMaxRedOp, comm, stream), "`op`");
  REJECTED(ncclAllGather(values, values, SIZE_MAX / 4, ncclFloat, comm, stream), "`sendcount`");
  REJECTED(ncclBcast(values, 1, ncclFloat, RANKS, comm, stream), "`root`");
  REJECTED(ncclSend(values, 1, ncclFloat, -1, comm, stream), "`peer`");

  REJECTED(ncclRedOpCreatePreMulSum(&op, NULL, ncclFloat, ncclScalarHostImmediate, comm), "`scalar`");
  REJECTED(ncclRedOpCreatePreMulSum(&op, &scale, ncclFloat, 2, comm), "`residence`");
  OK(ncclRedOpCreatePreMulSum(&op, &scale, ncclFloat, ncclScalarHostImmediate, comm));
  EXPECT(ncclAllReduce(values, values, 1, ncclInt, op, comm, stream) == ncclInvalidArgument);
  OK(ncclRedOpDestroy(op, comm));
  REJECTED(ncclAllReduce(values, values, 1, ncclFloat, op, comm, stream), "`op`");
  REJECTED(ncclRedOpDestroy(op, comm), "`op`");
  REJECTED(ncclRedOpDestroy(ncclSum, comm), "`op`");

  FAILS(ncclGroupEnd(), ncclInvalidUsage, "no open group");
  OK(ncclGroupStart());
  if (rank == 0) OK(add_up(values, comm));
  REJECTED(add_up(NULL, comm), "`sendbuff`");
  REJECTED(ncclGroupEnd(), "the group sends nothing");
  HOLDS(values, 1, 2, 3);
  IS_WORLD(comm);
}

static void bad_management_calls(void) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  ncclUniqueId id = {"not an id"};
  ncclComm_t made;
  REJECTED(ncclGetVersion(NULL), "`version`");
  REJECTED(ncclCommCount(comm, NULL), "`count`");
  REJECTED(ncclMemFree(&id), "ncclMemAlloc");
  REJECTED(ncclCommInitRank(&made, 1, id, 0), "id");
  OK(ncclGetUniqueId(&id));
  REJECTED(ncclCommInitRank(NULL, 1, id, 0), "`comm`");
  REJECTED(ncclCommInitRank(&made, 1, id, 1), "`rank`");
  REJECTED(ncclCommInitRankScalable(&made, 1, 0, 0, &id, NULL), "`nId`");
  REJECTED(ncclCommInitAll(&made, 1, (int[]){-1}), "`devlist`");
  config.blocking = 2;
  REJECTED(ncclCommInitRankConfig(&made, 1, id, 0, &config), "blocking");
  config.magic = 0;
  REJECTED(ncclCommSplit(comm, 0, 0, &made, &config), "`config`");
  REJECTED(ncclCommShrink(comm, &rank, 1, &made, NULL, NCCL_SHRINK_ABORT), "`excludeRanksList`");
  REJECTED(ncclCommShrink(comm, (int[]){right()}, 1, &made, NULL, 2), "`shrinkFlags`");
  REJECTED(ncclCommGrow(comm, RANKS, &id, -1, &made, NULL), "`nRanks`");
  REJECTED(ncclCommRevoke(comm, 1), "`revokeFlags`");
  FAILS(ncclCommResume(comm), ncclInvalidUsage, "not suspended");
  OK(ncclCommAbort(NULL) || ncclCommFinalize(NULL) || ncclMemFree(NULL));
  IS_WORLD(comm);
}

int main(int argc, char **argv) {
  start(argc, argv);
  comm = new_world();
  RUN(version_and_result_codes);
  RUN(properties);
  RUN(teams);
  RUN(refusals);
  RUN(a_forced_algorithm);
  RUN(bad_operations);
  RUN(bad_management_calls);
  OK(ncclCommDestroy(comm));
  return 0;
}
