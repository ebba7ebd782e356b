# cmake -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build
cmake_minimum_required(VERSION 3.18)
project(AllReduce LANGUAGES C)

find_package(InfiniCCL 0.1 REQUIRED)

add_executable(all_reduce all_reduce.c)
target_compile_features(all_reduce PRIVATE c_std_99)
target_link_libraries(all_reduce PRIVATE InfiniCCL::infiniccl)
