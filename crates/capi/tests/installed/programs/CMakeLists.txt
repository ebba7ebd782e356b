cmake_minimum_required(VERSION 3.18)
project(Consumer LANGUAGES C CXX)

find_package(InfiniCCL 999 QUIET)
if(InfiniCCL_FOUND)
  message(FATAL_ERROR "the package claims a version from the future")
endif()
find_package(InfiniCCL REQUIRED)

add_executable(compatible compatible.cc)
target_link_libraries(compatible PRIVATE InfiniCCL::infiniccl_static)

# The example finds the package once more, and links the shared library.
add_subdirectory(../../../../../examples/c example)
