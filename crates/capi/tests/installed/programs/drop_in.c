// Creates a unique id with the library that the argument names: NCCL, or libinfiniccl.

#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

int main(int argc, char **argv) {
    void *library = argc == 2 ? dlopen(argv[1], RTLD_NOW) : NULL;
    if (!library) {
        puts("not found");
        return 0;
    }
    const char *name = strstr(argv[1], "libnccl") ? "ncclGetUniqueId" : "infinicclGetUniqueId";
    int (*get_unique_id)(void *);
    *(void **)&get_unique_id = dlsym(library, name);
    char id[128];
    printf("result %d\n", get_unique_id(id));
    return 0;
}
