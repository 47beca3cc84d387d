# cutlass-gen build examples/deploy/model.toml -o out
# cmake -S examples/deploy -B build -DMODEL_DIR=$PWD/out && cmake --build build && build/deploy
#
# To compile the kernels too, add -Dmodel_FROM_SOURCE=ON -DCUTLASS_DIR=<a checkout of CUTLASS>.
cmake_minimum_required(VERSION 3.18)
project(deploy C CXX)

add_subdirectory("${MODEL_DIR}" model)

# For the program's own CUDA calls; the kernels need no toolkit. FindCUDAToolkit would refuse NVIDIA's wheels.
find_path(CUDA_INCLUDE cuda_runtime_api.h HINTS "${CUDA_HOME}" ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES include REQUIRED)
find_library(CUDA_RUNTIME cudart_static HINTS "${CUDA_INCLUDE}/.." PATH_SUFFIXES lib64 lib REQUIRED)

add_executable(deploy main.c)
target_include_directories(deploy SYSTEM PRIVATE "${CUDA_INCLUDE}")
target_link_libraries(deploy PRIVATE model "${CUDA_RUNTIME}" stdc++ dl m pthread rt)
