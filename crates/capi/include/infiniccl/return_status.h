// InfiniCCL has a header of this name. What that declares is in infiniccl.h.

#include "infiniccl.h"
