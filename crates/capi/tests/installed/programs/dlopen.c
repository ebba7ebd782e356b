// Opens the library privately, as a plug-in host does, and closes it with a communicator open.

#include <dlfcn.h>
#include <infiniccl/infiniccl.h>
#include <stdio.h>

#define FIND(name) __typeof__(&name) name##_found = (__typeof__(&name))dlsym(library, #name)

int main(int argc, char **argv) {
  void *library = argc == 2 ? dlopen(argv[1], RTLD_NOW | RTLD_LOCAL) : NULL;
  if (!library) return 1;
  FIND(infinicclCommInitAll);
  FIND(infinicclBarrier);
  FIND(infinicclCommDestroy);

  infinicclComm_t comm;
  if (infinicclCommInitAll_found(&comm, 3, NULL) != infinicclSuccess) return 2;
  if (dlclose(library) != 0 || !dlopen(argv[1], RTLD_NOW | RTLD_NOLOAD)) return 3;
  if (infinicclBarrier_found(comm, NULL) != infinicclSuccess) return 4;
  if (infinicclCommDestroy_found(comm) != infinicclSuccess) return 5;
  printf("passed\n");
  return 0;
}
